"""Sensor readings as z-scores within each operating regime, by statistics of all clients' fleets."""

from collections.abc import Sequence

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from securefed.learning import union
from securefed.learning.moments import Moments
from securefed.learning.trainer import Tensors
from securefed.protocol.learner import Query, Vector
from securefed.rul.data.regimes import numbered_regimes, places_among
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

REGIMES = "regimes"  # the sum that lists their codes, and the tensor that keeps the list
LIMIT = 8.0


def fleet_moments(plan: Plan, assets: Sequence[Asset]) -> Moments:
    """Each sensor's `mean` and `deviation`, in a row of its own for each regime."""
    sensors = np.concatenate([asset.sensors for asset in assets])
    codes = np.concatenate([asset.regime for asset in assets])
    if count := numbered_regimes(plan.data):
        return Moments(sensors, codes, count)
    return _ListedMoments(sensors, codes)


class _ListedMoments(Moments):
    """Only the clients know their regimes, so a sum that lists the codes of all comes first."""

    def __init__(self, sensors: NDArray[np.float64], codes: NDArray[np.int64]) -> None:
        super().__init__(sensors, codes, 0)
        self._sensors, self._codes = sensors, codes
        self._own_list = union.encode(np.unique(codes), REGIMES)

    def describe(self) -> Query | None:
        return super().describe() if self._found else union.union_query(REGIMES)

    def contribute(self) -> Vector:
        return super().contribute() if self._found else self._own_list

    def absorb(self, total: Vector) -> None:
        if self._found:
            super().absorb(total)
        else:
            self.restore(safetensors.numpy.save({REGIMES: union.decode(total, REGIMES)}))

    def restore(self, state: bytes) -> None:
        super().restore(state)
        if self._found:
            self._groups = len(self._found[REGIMES if REGIMES in self._found else "mean"])
            self._group, listed = rows_of_regimes(self._codes, self._found, self._groups)
            # A client that missed the first sum may have a regime that is not listed.
            self._values = np.where(listed[:, None], self._sensors, np.nan)


def rows_of_regimes(
    codes: NDArray[np.int64], fitted: Tensors, count: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each regime's row in statistics of `count` rows, and whether it has one."""
    if REGIMES not in fitted:  # the plan numbers the regimes, or format 1 folded their codes into its rows
        return codes % count, np.ones(codes.shape, bool)
    return places_among(fitted[REGIMES], codes)


def statistics_of(asset: Asset, fitted: Tensors) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The means and the deviations for each row. Both are zero in a regime that training never met."""
    rows, listed = rows_of_regimes(asset.regime, fitted, len(fitted["mean"]))
    return fitted["mean"][rows] * listed[:, None], fitted["deviation"][rows] * listed[:, None]


def z_scores(asset: Asset, fitted: Tensors) -> NDArray[np.float64]:
    """Zero where a reading is missing, or the fleets never varied in that sensor and regime."""
    mean, deviation = statistics_of(asset, fitted)
    varies = deviation > 1e-10 * np.abs(mean)  # anything less is rounding in the mean
    scores = np.divide(asset.sensors - mean, deviation, out=np.zeros_like(mean), where=varies)
    return np.clip(np.nan_to_num(scores), -LIMIT, LIMIT)


def fleet_scaled(plan: Plan, fitted: Tensors, asset: Asset) -> NDArray[np.float32]:
    age = np.arcsinh(asset.age / plan.data.horizon)
    return np.column_stack([z_scores(asset, fitted), age]).astype(np.float32)
