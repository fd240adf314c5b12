"""What every client of an embedded run does to open: its checks, its folder and its witness."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from securefed.crypto.identity import Identity
from securefed.dp.ledger import Ledger
from securefed.embedding.agreement import Agreement
from securefed.embedding.configurations import (
    ArrayConfiguration,
    MemberConfiguration,
    ModuleConfiguration,
    StatisticsConfiguration,
)
from securefed.errors import InputError, RunError
from securefed.learning.client import TaskClient
from securefed.learning.task import Task
from securefed.protocol.learner import Query
from securefed.protocol.refusals import Outdated
from securefed.protocol.witness import default_witness

_CLIENTS = {
    ModuleConfiguration: "Client",
    ArrayConfiguration: "ArrayClient",
    StatisticsConfiguration: "StatisticsClient",
}


def settings_of[Kind: MemberConfiguration](
    agreement: Agreement, identity: Identity, kind: type[Kind]
) -> Kind:
    """The settings in `agreement`, if they are of this `kind` and `identity` is a private key."""
    for given, expected in ((agreement, Agreement), (identity, Identity)):
        if not isinstance(given, expected):
            raise InputError(f"expected a securefed.{expected.__name__}, not a {type(given).__name__}")
    if not isinstance(settings := agreement.configuration, kind):
        raise InputError(f"this agreement is for a securefed.{_CLIENTS[type(settings)]}")
    return settings


class Member(TaskClient):
    """Carries out a `task` under an `agreement`. The other arguments are those of `securefed.Client`."""

    def __init__(
        self,
        agreement: Agreement,
        identity: Identity,
        task: Task[Any, Any, Any],
        *,
        folder: Path | str | None,
        witness: Path | str | None,
        ledger: Ledger | None,
        allow: Collection[str],
        on_round: Callable[[int, Query], None] | None = None,
    ) -> None:
        if folder is not None and witness is None:
            witness = default_witness(identity.public)
        super().__init__(
            agreement.manifest,
            identity,
            task,
            folder=None if folder is None else Path(folder),
            witness=None if witness is None else Path(witness),
            ledger=ledger,
            allow=allow,
            on_round=on_round,
        )

    def _check_is_over(self) -> None:
        if not self.done and not isinstance(self.ended, Outdated):
            raise RunError("the run has not ended, so the other clients have not confirmed its result")
