"""A model's training and its calibration as one learner, with a trial training between them if need be."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Protocol, runtime_checkable

import numpy as np

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.findings import Findings
from securefed.learning.trainer import Staged, Tensors, Trainer
from securefed.rul.calibration import Calibration, calibration_share, is_calibrated
from securefed.rul.fleet import Asset
from securefed.rul.held_out import all_but, held_out
from securefed.rul.landmarks import Landmarks
from securefed.rul.models import Model
from securefed.rul.plan import Plan
from securefed.rul.targets import Column
from securefed.rul.training import is_own

CALIBRATION_WORK = 0.02  # as a share of the progress


@runtime_checkable
class SelfScoring(Protocol):
    """A model that judges the assets that it trained on, and so needs no trial training.

    Without differential privacy an asset's outputs come from weights that did not train on it. With it, they
    depend on that asset and the totals alone, and never raise an error.
    """

    def at_landmarks(self, learner: Trainer) -> tuple[Landmarks, list[Column]]:
        """The landmarks of a finished `learner`'s assets, and each life's outputs at them."""

    def unseen(
        self, plan: Plan, learnt: Tensors, learner: Trainer, assets: Sequence[Asset]
    ) -> tuple[list[Asset], list[Column]]:
        """Those of the `learner`'s `assets` that some of its weights did not train on, and their outputs."""


class Calibrated(Staged):
    """Trains a model, and then calibrates it if the plan says so.

    Without differential privacy a model is too sure of its own training assets. So it is calibrated on its
    validation assets, or on those that a second, trial training leaves out.

    Args:
        plan: a resolved plan.
        model: its model.
        assets: this client's training assets.
        budget: the plan's privacy budget.
        train: gives the learner of some assets under a budget, with any sums for their features.
    """

    def __init__(
        self,
        plan: Plan,
        model: Model,
        assets: Sequence[Asset],
        budget: Budget | None,
        train: Callable[[Sequence[Asset], Budget | None], Trainer],
    ) -> None:
        self._plan, self._model, self._assets, self._train = plan, model, assets, train
        if budget and (share := calibration_share(plan)):
            budget = budget.beside(share, plan.training.rounds)
        self.training = train(assets, budget)
        self._trial: Trainer | None = None
        self.calibration: Trainer = Findings({})
        super().__init__(self.training, self._after_training)

    @property
    def fitting(self) -> Trainer:
        """The model's own learner, once the sums for its features are done."""
        return self.training.current if isinstance(self.training, Staged) else self.training

    @property
    def _needs_trial(self) -> bool:
        plan = self._plan
        has_unseen = plan.training.validation or isinstance(self._model, SelfScoring)
        return plan.training.intervals and not (plan.privacy or has_unseen)

    def _after_training(self, _: Tensors) -> Trainer:
        if is_calibrated(self._plan):
            self.calibration = Calibration(self._plan, self._observe)
        if not self._needs_trial:
            return self.calibration
        self._trial = self._train(all_but(self._assets, held_out(self._plan, self._assets)), None)
        return Staged(self._trial, lambda _: self.calibration)

    def _observe(self) -> tuple[Landmarks, list[Column]]:
        if isinstance(self._model, SelfScoring):
            return self._model.at_landmarks(self.fitting)
        assets, outputs = (self._assets, self._private_outputs()) if self._plan.privacy else self.unseen()
        landmarks = Landmarks.of(self._plan, assets)
        return landmarks, [
            outputs[own][rows] for own, rows in zip(landmarks.asset, landmarks.row, strict=True)
        ]

    def _private_outputs(self) -> list[Column]:
        plan, learnt = self._plan, self.training.export()
        if not is_own(plan.training.model):
            return self._model.outputs(plan, learnt, list(self._assets))
        from securefed.dp.eager import uncompiled

        outputs = []
        for asset in self._assets:  # A user's module might keep something of one asset for the next.
            try:
                with uncompiled():
                    outputs += self._model.outputs(plan, learnt, [asset])
            except InputError:  # Stopping here would tell of the data.
                outputs.append(np.full(len(asset), np.nan))
        return outputs

    def unseen(self) -> tuple[list[Asset], list[Column]]:
        """Once it is done, the assets that some model did not train on, and that model's outputs on them."""
        plan, assets, fitting = self._plan, list(self._assets), self.fitting
        if plan.privacy:
            return [], []
        if isinstance(self._model, SelfScoring):
            return self._model.unseen(plan, self.training.export(), fitting, assets)
        if self._trial:
            unseen, learner = list(compress(assets, held_out(plan, assets))), self._trial
        elif plan.training.validation:
            from securefed.learning.network import NetworkLearner

            assert isinstance(fitting, NetworkLearner)
            unseen, learner = [assets[index] for index in np.sort(fitting.validating)], self.training
        else:
            return [], []
        return unseen, self._model.outputs(plan, learner.export(), unseen)

    def save(self) -> bytes:
        return super().save() if is_calibrated(self._plan) else self.training.save()

    def restore(self, state: bytes) -> None:
        self._trial, self.calibration = None, Findings({})
        if is_calibrated(self._plan):
            super().restore(state)
        else:  # Format 1 saved the training's state alone.
            self.training.restore(state)

    def progress(self) -> float:
        trained = self.training.progress()
        if self._needs_trial:
            trained = (trained + (self._trial.progress() if self._trial else 0)) / 2
        work = CALIBRATION_WORK if is_calibrated(self._plan) else 0
        return (1 - work) * trained + work * self.calibration.progress()

    def export(self) -> Tensors:
        return self.training.export() | self.calibration.export()

    def curves(self) -> dict[str, list[float]]:
        return self.training.curves()
