"""Which inputs shorten a prediction: the life that the model would give if one of them showed nothing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.learning.trainer import Tensors
from securefed.rul.estimates import estimates_of
from securefed.rul.features.context import recorded_names
from securefed.rul.features.levels import USUAL_SIZE
from securefed.rul.features.pipelines import Features, feature_names, pipeline_of
from securefed.rul.features.trend import GAINS, USUAL_DRIFT
from securefed.rul.fleet import Asset
from securefed.rul.models import Model
from securefed.rul.plan import Plan

# For each feature that is a norm over the sensors: the kind of feature that gives a sensor's part,
# and its zero
SUMMARIES = {
    "drift": ("share", -USUAL_DRIFT * GAINS["drift"]),
    "growth": ("share", 0.0),
    "spread": ("share", 0.0),
    "level along the drift": ("level", 0.0),
    "size of the levels": ("level", -USUAL_SIZE),
}
VALUES_A_PASS = 2**22


class Drivers:
    """Takes one input at a time out of the features of a plan's model. `inputs` has their names."""

    def __init__(self, plan: Plan, model: Model, learnt: Tensors) -> None:
        self._plan, self._model, self._learnt = plan, model, learnt
        sensors, recorded = plan.data.features, [name for name, _ in recorded_names(plan.data)]
        self.inputs = [*sensors, *dict.fromkeys(recorded)]
        # Numbers stand in for the sensors' names, since one name may begin with another.
        names = pipeline_of(plan).names(tuple(map(str, range(len(sensors)))))
        places = {name: column for column, name in enumerate(names)}
        self._is_kept = np.ones((len(self.inputs), len(feature_names(plan))), np.float32)
        for column, name in enumerate(names):
            if (sensor := name.partition(" ")[0]).isdigit():
                self._is_kept[int(sensor), column] = 0
        for column, name in enumerate(recorded, len(names)):
            self._is_kept[self.inputs.index(name, len(sensors)), column] = 0
        self._summaries = [
            (places[name], [places[f"{sensor} {kind}"] for sensor in range(len(sensors))], zero)
            for name, (kind, zero) in SUMMARIES.items()
            if name in places
        ]
        self._needs_history = plan.training.is_network and not getattr(model, "rowwise", False)

    def needed(self, features: Features) -> Features:
        """The rows of an asset's `features` on which its last prediction rests."""
        return features if self._needs_history else features[-1:].copy()

    def costs(self, assets: Sequence[Asset], features: Sequence[Features]) -> NDArray[np.float64]:
        """As [assets, inputs], the remaining life that each input costs, from each asset's `needed` rows."""
        if self._plan.training.model == "km":  # which goes by age alone
            return np.zeros((len(assets), len(self.inputs)))
        plan, learnt, lives = self._plan, self._learnt, []
        size = 1 if self._needs_history else max(1, VALUES_A_PASS // self._is_kept.size)
        for start in range(0, len(assets), size):
            variants = self._variants(np.concatenate(features[start : start + size]))
            found = self._model.outputs(plan, learnt, [assets[start]] * len(variants), iter(variants))
            age = np.array([asset.age[-1] for asset in assets[start : start + size]])
            outputs = np.concatenate([own[-len(age) :] for own in found])
            lives.append(
                estimates_of(plan, learnt, outputs, np.tile(age, len(found))).rul.reshape(len(found), -1)
            )
        rul = np.hstack(lives)
        return (rul[1:] - rul[0]).T

    def _variants(self, rows: Features) -> Features:
        """The `rows` as they are, and then without each input."""
        variants = np.concatenate([rows[None], rows * self._is_kept[:, None]])
        for column, parts, zero in self._summaries:
            squares = np.square(rows[:, parts].T)
            left = np.sqrt(1 - squares / np.maximum(squares.sum(axis=0), 1e-20))
            variants[1 : 1 + len(parts), :, column] = zero + (rows[:, column] - zero) * left
        return variants
