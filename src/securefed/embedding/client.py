"""One company's side of an embedded run."""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from securefed.crypto.identity import Identity
from securefed.dp import accounting
from securefed.dp.ledger import Ledger
from securefed.dp.modules import copy_of, follow_weights
from securefed.embedding.agreement import Agreement
from securefed.embedding.task import Loss, task_of
from securefed.errors import InputError, RunError
from securefed.learning.policy import check_policy
from securefed.learning.strategies import network_learner
from securefed.protocol import client

SETTLING_STEPS = 50  # of spectral normalisation's power iteration, for a model that will take no more


@dataclass(frozen=True)
class Progress:
    """`loss` is on this client's own data, and is NaN for a round that it sat out. It is never sent."""

    round: int
    rounds: int
    loss: float


class Client(client.Client):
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
        self._terms = terms = agreement.terms
        admitted = check_policy(terms, allow, ledger)
        with torch.inference_mode(False), torch.enable_grad():  # whatever the host has set
            task = task_of(agreement, identity.public.text, module, loss, data, device)
            self._learner = network_learner(
                task,
                terms.training,
                terms.privacy,
                clients=len(terms.members),
                cohorts=terms.aggregation.cohorts,
            )
        self._dtypes = {name: tensor.dtype for name, tensor in _tensors(module).items()}
        path = None if folder is None else Path(folder)
        if path and witness is None:
            witness = f"{path.resolve()}.sent.sqlite"
        super().__init__(
            agreement.charter,
            identity,
            self._learner,
            folder=path,
            witness=None if witness is None else Path(witness),
            ledger=ledger,
            terms=admitted,
        )
        self.on_round_error: Exception | None = None
        self._on_round, self._reported, self._is_reporting = on_round, self._learner.round, False
        try:
            self._check_restart(task.examples.ids, ledger)
        except InputError:
            self.close()
            raise

    def handle(self, request: bytes) -> bytes:
        with self._lock:
            with torch.inference_mode(False), torch.enable_grad():
                reply = super().handle(request)
            self._report()
            return reply

    @property
    def epsilon(self) -> float:
        """What this run has spent so far, at the agreement's delta. Infinite without differential privacy."""
        return accounting.epsilon(self.charges, self._terms.privacy.delta) if self._terms.privacy else np.inf

    def model(self) -> nn.Module:
        """A copy of the trained module, with this client's personal layers, ready to predict.

        Inside `on_round` it is the model so far, which the other clients have yet to confirm.
        """
        with self._lock, torch.inference_mode(False):
            if not (self.done or self._is_reporting):
                raise RunError("the run has not ended, so the other clients have not confirmed this model")
            learner = self._learner
            model = copy_of(learner.task.module)
            learner.load(learner.weights if learner.describe() else learner.kept, into=model)
            follow_weights(model, SETTLING_STEPS)
            for name, tensor in _tensors(model).items():
                tensor.data = tensor.data.to(self._dtypes.get(name, tensor.dtype))
            return model.eval()

    def _check_restart(self, items: NDArray[np.uint64], ledger: Ledger | None) -> None:
        """A run goes on with the data that it began with, and with a ledger if it began with one."""
        digest = hashlib.sha256(items.tobytes()).digest()
        if self.done:
            return
        if self.run is not None:
            had_items, had_ledger, *had_digest = msgpack.unpackb(self._store["began with"])
            if len(items) != had_items:
                raise InputError(
                    f"this folder's run began with {had_items} items, and the data has {len(items)}"
                )
            if had_digest and had_digest != [digest]:
                raise InputError(
                    "this folder's run began with other data, or with its items in another order"
                )
            if ledger is None and had_ledger:
                raise InputError("this folder's run is charged to a ledger: pass that ledger again")
        self._store.put("began with", msgpack.packb([len(items), ledger is not None, digest]))
        self._store.commit()

    def _report(self) -> None:
        """The reply is already committed, so nothing that the host does here can spoil the run."""
        learner = self._learner
        while self._on_round and self.error is None and self._reported < learner.round:
            loss = float(learner.losses[0, self._reported])
            self._reported, self._is_reporting = self._reported + 1, True
            try:
                self._on_round(Progress(self._reported, learner.fitting.rounds, loss))
            except Exception as error:
                self.on_round_error = error
                logging.getLogger("securefed").exception("on_round failed in round %d", self._reported)
            finally:
                self._is_reporting = False


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
