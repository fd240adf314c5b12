"""The server's side of an embedded run. It loads no torch."""

from pathlib import Path

from securefed.embedding.agreement import Agreement
from securefed.protocol import coordinator


class Coordinator(coordinator.ProtocolCoordinator):
    """Send each client its entry of `requests()`, pass the replies to `receive`, and repeat until `done`.

    With a `folder` it keeps the transcript there, and goes on after a crash when it is built again.
    Several threads may call it at once.
    """

    def __init__(self, agreement: Agreement, *, folder: Path | str | None = None) -> None:
        super().__init__(agreement.manifest, folder=None if folder is None else Path(folder))
