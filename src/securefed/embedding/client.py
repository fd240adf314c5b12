"""One company's side of an embedded run."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from securefed.crypto.identity import Identity
from securefed.dp.ledger import Ledger
from securefed.embedding.agreement import Agreement
from securefed.embedding.configurations import ModuleConfiguration
from securefed.embedding.items import Items
from securefed.embedding.member import Member, settings_of
from securefed.embedding.task import Loss, ModuleTask, Penalty
from securefed.embedding.validation import Metric, Validation
from securefed.errors import InputError, RunError
from securefed.learning.network import Checkpoint, NetworkLearner
from securefed.learning.policy import check_policy
from securefed.learning.progress import Progress


class Client(Member):
    """Trains a copy of a torch module. Pass each request to `handle`, and send back what it returns.

    Args:
        agreement: what all members have agreed on.
        identity: this member's private key.
        module: has the agreement's architecture and frozen layers. Its weights are not used or changed.
        loss: gives the mean over a batch from `outputs` and `targets`.
        data: a sequence or map-style data set, with one item an asset. An item is (inputs, targets), each a
            tensor or a tuple or dict of them, or a dict with its targets under a key such as "labels".
        penalty: gives a further term of the loss from the module that is trained. It may read only weights.
        folder: where the state is kept, so that a client built again after a crash goes on where it stopped.
        witness: a file that stops an old copy of the folder from contradicting what was sent. By default it
            lies in the user's folder for state, such as ~/.local/state/securefed.
        ledger: the site's record of spent privacy. It refuses a run that does not fit, and is charged.
        allow: the risks that this site accepts, by name, such as "no-dp".
        device: where the module trains.
        on_round: called with the `Progress` after each round. An exception from it is logged and kept in
            `on_round_error`, and the run goes on.
        validation_data: items like those of `data`, on which each round's model is scored for `on_round`.
            They change nothing that is sent.
        metrics: further scores for `on_round` by name, each a function of all validation items' `outputs`
            and `targets`.
    """

    def __init__(
        self,
        agreement: Agreement,
        identity: Identity,
        module: nn.Module,
        loss: Loss,
        data: Sequence[Any],
        *,
        penalty: Penalty | None = None,
        folder: Path | str | None = None,
        witness: Path | str | None = None,
        ledger: Ledger | None = None,
        allow: Collection[str] = (),
        device: torch.device | str = "cpu",
        on_round: Callable[[Progress], None] | None = None,
        validation_data: Sequence[Any] | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        settings = settings_of(agreement, identity, ModuleConfiguration)
        if on_round is None and (validation_data is not None or metrics):
            raise InputError(
                "validation_data and metrics have no effect without on_round, which gets the scores"
            )
        check_policy(settings, allow, ledger)  # before the trial, which reads all the data
        with torch.inference_mode(False), torch.enable_grad():  # whatever the host has set
            self._task = task = ModuleTask(
                settings,
                identity.public.text,
                data,
                module,
                loss,
                agreement.start,
                device,
                penalty,
            )
            assert isinstance(task.learner, NetworkLearner)
            self._learner = task.learner
            self._validation = self._validation_of(validation_data, metrics or {})
            super().__init__(
                agreement,
                identity,
                task,
                folder=folder,
                witness=witness,
                ledger=ledger,
                allow=allow,
                on_round=self._note_round,
            )
        self.on_round_error: Exception | None = None
        self._on_round, self._noted = on_round, self._learner.round
        self._unreported: dict[int, Checkpoint] = {}  # by round
        self._reporting: int | None = None

    def handle(self, request: bytes) -> bytes:
        with self._lock:
            with torch.inference_mode(False), torch.enable_grad():
                reply = super().handle(request)
            self._report()
            return reply

    def model(self) -> nn.Module:
        """A copy of the trained module, with this client's personal layers, ready to predict.

        Inside `on_round` it is that round's model, which the other clients have yet to confirm. Of a run
        that an earlier release paused, it is the model so far.
        """
        with self._lock, torch.inference_mode(False):
            if self._reporting is not None:
                return self._task.result(self._unreported[self._reporting])
            self._check_is_over()
            return self._task.result()

    def _model_of(self, round: int) -> nn.Module:
        with self._lock:
            if self._reporting != round:
                raise RunError(f"the model of round {round} is gone: call progress.model() inside on_round")
            return self.model()

    def _validation_of(self, data: Sequence[Any] | None, metrics: Mapping[str, Metric]) -> Validation:
        learner, loss = self._learner, self._task.loss
        if data is None and not metrics:
            return Validation(learner.objective.examples, learner.validating, loss, {})
        module = learner.module_at(learner.checkpoint())
        if data is None:
            validation = Validation(learner.objective.examples, learner.validating, loss, metrics)
        else:
            items = Items(data, module, learner.settings.batch_size, "validation data")
            if not len(items):
                raise InputError("the validation data has no items")
            validation = Validation(items, np.arange(len(items)), loss, metrics)
        validation.check(module)
        return validation

    def _note_round(self, *_: object) -> None:
        """Copy the model now: the same request goes on to train its personal layers and buffers."""
        if self._on_round and self._learner.round > self._noted:
            self._noted = self._learner.round
            self._unreported[self._noted] = self._learner.checkpoint()

    def _report(self) -> None:
        """The reply is already committed, so nothing that the host does here can spoil the run."""
        while self._on_round and self.error is None and self._unreported and self._reporting is None:
            self._reporting = round = min(self._unreported)
            try:
                self._on_round(self._progress(round))
            except Exception as error:
                self.on_round_error = error
                logging.getLogger("securefed").exception("on_round failed in round %d", round)
            finally:
                self._reporting = None
                del self._unreported[round]

    def _progress(self, round: int) -> Progress:
        learner, validation_loss, metrics = self._learner, math.nan, dict[str, float]()
        if len(self._validation):
            with torch.inference_mode(False):
                validation_loss, metrics = self._validation.score(learner.module_at(self._unreported[round]))
        loss, model = float(learner.losses[0, round - 1]), partial(self._model_of, round)
        return Progress(round, learner.settings.rounds, loss, validation_loss, metrics, model=model)
