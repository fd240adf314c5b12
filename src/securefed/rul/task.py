"""The task of training a RUL model on one client's fleet."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import cast

import numpy as np
import pandas as pd

from securefed.learning.budget import Budget
from securefed.learning.task import Task
from securefed.learning.trainer import Tensors, Trainer
from securefed.rul.calibrated import Calibrated
from securefed.rul.features.pipelines import on_features
from securefed.rul.fleet import Asset
from securefed.rul.held_out import Mask, all_but, held_out
from securefed.rul.models import Model
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor
from securefed.rul.site_tables import NO_TABLES, SiteTables


@dataclass(frozen=True, eq=False)
class FleetTask(Task[Plan, Asset, Predictor]):
    """Trains `model`, from the weights in `start` if there are any, on the torch `device`.

    `has_tests` says that the site has test assets. Without any, a private run with intervals keeps some of
    the training assets out of every sum, so that `unseen` has something to score. `tables` are
    those of the fleet, which its result remembers.
    """

    model: Model
    start: Tensors = field(default_factory=dict)
    device: str = "cpu"
    has_tests: bool = True
    tables: SiteTables = NO_TABLES

    @property
    def stages(self) -> Calibrated:
        """The learner, with its training and its calibration."""
        return cast(Calibrated, self.learner)

    @property
    def _set_aside(self) -> Mask:
        plan = self.configuration
        if self.has_tests or not (plan.privacy and plan.training.intervals):
            return np.zeros(len(self.assets), bool)
        return held_out(plan, self.assets)

    def _build_learner(self, budget: Budget | None) -> Trainer:
        self.model.check(self)
        assets = all_but(self.assets, self._set_aside)
        return Calibrated(self.configuration, self.model, assets, budget, self._train)

    def _train(self, assets: Sequence[Asset], budget: Budget | None) -> Trainer:
        task = replace(self, assets=assets)
        return on_features(
            self.configuration,
            assets,
            budget,
            lambda compute, left: self.model.learner(task, compute, left),
        )

    def unseen(self) -> pd.DataFrame:
        """`Predictor.table` for those of the task's assets that some model of the run did not train on.

        That model gives the predictions, which are calibrated like the final model's. Call it once the
        learner is done. The table is empty if there are no such assets.
        """
        predictor = Predictor(self.configuration, self.model, self.client, self.learner.export())
        if aside := list(compress(self.assets, self._set_aside)):
            return predictor.table(aside)
        assets, outputs = self.stages.unseen()
        if not assets:
            return predictor.table([self.assets[0].until(1)], [np.zeros(1)])[:0]
        return predictor.table(assets, outputs)

    def digest(self) -> bytes:
        state = hashlib.sha256(b"some are held out" if self._set_aside.any() else b"")
        for asset in self.assets:
            state.update(repr((asset.name, len(asset), bool(asset.failed))).encode())
            sensors = asset.sensors
            if asset.gaps is not None:  # Stored digests have each gap filled from the row before it.
                sensors = pd.DataFrame(sensors).mask(asset.gaps).ffill().to_numpy()
            for column in (asset.age, sensors, asset.regime, asset.rul):
                state.update(column.tobytes())
            state.update(asset.further_bytes())
        return state.digest()

    def result(self) -> Predictor:
        return Predictor.trained(
            self.configuration, self.model, self.client, self.learner.export(), self.assets, self.tables
        )
