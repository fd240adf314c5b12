"""The task of training a RUL model on one client's fleet."""

import hashlib
from dataclasses import dataclass, field

import pandas as pd

from securefed.learning.budget import Budget
from securefed.learning.task import Task
from securefed.learning.trainer import Tensors, Trainer
from securefed.rul.features.pipelines import on_features
from securefed.rul.fleet import Asset
from securefed.rul.models import Model
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor


@dataclass(frozen=True, eq=False)
class FleetTask(Task[Plan, Asset, Predictor]):
    """Trains `model`, from the weights in `start` if there are any, on the torch `device`."""

    model: Model
    start: Tensors = field(default_factory=dict)
    device: str = "cpu"

    def _build_learner(self, budget: Budget | None) -> Trainer:
        self.model.check(self)
        return on_features(
            self.configuration,
            self.assets,
            budget,
            lambda features, left: self.model.learner(self, features, left),
        )

    def digest(self) -> bytes:
        state = hashlib.sha256()
        for asset in self.assets:
            state.update(repr((asset.name, len(asset), bool(asset.failed))).encode())
            sensors = asset.sensors
            if asset.gaps is not None:  # Stored digests have each gap filled from the row before it.
                sensors = pd.DataFrame(sensors).mask(asset.gaps).ffill().to_numpy()
            for column in (asset.age, sensors, asset.regime, asset.rul):
                state.update(column.tobytes())
        return state.digest()

    def result(self) -> Predictor:
        return Predictor.trained(
            self.configuration, self.model, self.client, self.learner.export(), self.assets
        )
