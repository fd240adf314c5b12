"""One company's side of an embedded run."""

import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from securefed.crypto.identity import Identity
from securefed.dp.ledger import Ledger
from securefed.embedding.agreement import Agreement
from securefed.embedding.task import Loss, ModuleTask
from securefed.errors import InputError, RunError
from securefed.learning.client import TaskClient
from securefed.learning.network import NetworkLearner
from securefed.learning.progress import Progress


class Client(TaskClient):
    """Trains a copy of a torch module. Pass each request to `handle`, and send back what it returns.

    Args:
        agreement: what all members have agreed on.
        identity: this member's private key.
        module: has the agreement's architecture and frozen layers. Its weights are not used or changed.
        loss: gives the mean over a batch from `outputs` and `targets`.
        data: a sequence of (inputs, targets), with one item an asset.
        folder: where the state is kept, so that a client built again after a crash goes on where it stopped.
        witness: a file that stops an old copy of the folder from contradicting what was sent. By default it
            lies beside the folder.
        ledger: the site's record of spent privacy. It refuses a run that does not fit, and is charged.
        allow: the risks that this site accepts, by name, such as "no-dp".
        device: where the module trains.
        on_round: called with the `Progress` after each round. It may call `model()`. An exception from it is
            logged and kept in `on_round_error`, and the run goes on.
    """

    def __init__(
        self,
        agreement: Agreement,
        identity: Identity,
        module: nn.Module,
        loss: Loss,
        data: Sequence[Any],
        *,
        folder: Path | str | None = None,
        witness: Path | str | None = None,
        ledger: Ledger | None = None,
        allow: Collection[str] = (),
        device: torch.device | str = "cpu",
        on_round: Callable[[Progress], None] | None = None,
    ) -> None:
        for given, kind in ((agreement, Agreement), (identity, Identity)):
            if not isinstance(given, kind):
                raise InputError(f"expected a securefed.{kind.__name__}, not a {type(given).__name__}")
        path = None if folder is None else Path(folder)
        if path and witness is None:
            witness = f"{path.resolve()}.sent.sqlite"
        with torch.inference_mode(False), torch.enable_grad():  # whatever the host has set
            self._task = task = ModuleTask(
                agreement.configuration, identity.public.text, data, module, loss, agreement.start, device
            )
            super().__init__(
                agreement.manifest,
                identity,
                task,
                folder=path,
                witness=None if witness is None else Path(witness),
                ledger=ledger,
                allow=allow,
            )
        assert isinstance(task.learner, NetworkLearner)
        self._learner = task.learner
        self.on_round_error: Exception | None = None
        self._on_round, self._reported, self._is_reporting = on_round, task.learner.round, False

    def handle(self, request: bytes) -> bytes:
        with self._lock:
            with torch.inference_mode(False), torch.enable_grad():
                reply = super().handle(request)
            self._report()
            return reply

    def model(self) -> nn.Module:
        """A copy of the trained module, with this client's personal layers, ready to predict.

        Inside `on_round` it is the model so far, which the other clients have yet to confirm.
        """
        with self._lock, torch.inference_mode(False):
            if not (self.done or self._is_reporting):
                raise RunError("the run has not ended, so the other clients have not confirmed this model")
            return self._task.result()

    def _report(self) -> None:
        """The reply is already committed, so nothing that the host does here can spoil the run."""
        learner = self._learner
        while self._on_round and self.error is None and self._reported < learner.round:
            loss = float(learner.losses[0, self._reported])
            self._reported, self._is_reporting = self._reported + 1, True
            try:
                self._on_round(Progress(self._reported, learner.settings.rounds, loss, model=self.model))
            except Exception as error:
                self.on_round_error = error
                logging.getLogger("securefed").exception("on_round failed in round %d", self._reported)
            finally:
                self._is_reporting = False
