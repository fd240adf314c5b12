"""The default model's features: an asset's drift from its own past, and where it stands in the fleet."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.learning.trainer import Tensors
from securefed.rul.features.own_past import LARGEST, Floats
from securefed.rul.features.readings import with_held_rows, without_strays
from securefed.rul.features.references import references_at
from securefed.rul.features.trend import GAINS, moving_average, trend, trend_names
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

RECENT, MIDDLE, LONG = 0.02, 0.1, 0.5  # memories, in horizons
YOUNG = 0.05  # in horizons: it is added to the age, to keep its logarithm finite
OLDEST = 1e12  # in horizons
FARTHEST = 1e4  # in spreads
AGE, SHARES = len(GAINS), slice(len(GAINS) + 1, None)  # among the columns of `trend`

# Without differential privacy and with it, where they decide what the budget is spent on
AGE_GAINS, LOG_AGE_GAINS, SUMMARY_GAINS = (1.0, 3.5), (1.0, 0.5), (1.0, 1.0)
LEVEL_GAINS = (2.5, 2.5, 2.5), (2.0, 1.5, 0.5)  # for all sensors together


def wear(plan: Plan, fitted: Tensors, asset: Asset) -> NDArray[np.float32]:
    """What needs no reference values: `trend` on readings without strays, and two more measures of time."""
    steady, rows = with_held_rows(without_strays(asset), plan.data.horizon)
    return _wear(plan, steady)[rows]


def levels(plan: Plan, fitted: Tensors, asset: Asset) -> NDArray[np.float32]:
    """`wear`, then two summaries of the levels, then each sensor's level and two measures of its change."""
    steady, rows = with_held_rows(without_strays(asset), plan.data.horizon)
    own, private = _wear(plan, steady), bool(plan.privacy)
    typical, spread = references_at(fitted, steady.regime)
    away = (steady.sensors.clip(-LARGEST, LARGEST) - typical).clip(-FARTHEST * spread, FARTHEST * spread)
    scores = np.divide(away, spread, out=np.zeros_like(away), where=(spread > 0) & ~np.isnan(away))
    squashed = np.arcsinh(scores, dtype=np.float32).astype(np.float64)
    gaps = np.diff(_age(plan, steady), prepend=0)
    recent, middle, long = (moving_average(squashed, gaps / memory) for memory in (RECENT, MIDDLE, LONG))
    root = max(scores.shape[1], 1) ** 0.5
    along = np.einsum("ij,ij->i", recent, own[:, SHARES][:, :-2]) / root
    size = np.sqrt(np.einsum("ij,ij->i", recent, recent)) / root - 0.7
    by_sensor = (recent + middle) / 2, recent - long, recent - middle
    columns = [
        own,
        *(SUMMARY_GAINS[private] * summary for summary in (along, size)),
        *(gain / root * part for gain, part in zip(LEVEL_GAINS[private], by_sensor, strict=True)),
    ]
    return np.column_stack([column.astype(np.float32, copy=False) for column in columns])[rows]


def _age(plan: Plan, asset: Asset) -> Floats:
    return np.minimum(asset.age, OLDEST * plan.data.horizon) / plan.data.horizon


def _wear(plan: Plan, asset: Asset) -> NDArray[np.float32]:
    trends, age, private = trend(asset, plan.data.horizon, "fraction"), _age(plan, asset), bool(plan.privacy)
    trends[:, AGE] *= AGE_GAINS[private]
    earlier, later = asset.sensors[:-1], asset.sensors[1:]
    has_changed = np.append(True, ((later != earlier) & ~np.isnan(later)).any(axis=1))
    silence = np.arcsinh(4 * (age - np.maximum.accumulate(np.where(has_changed, age, 0))))
    times = np.column_stack([LOG_AGE_GAINS[private] * np.log(age + YOUNG), silence]).astype(np.float32)
    return np.hstack([trends, times])


def wear_names(sensors: Sequence[str]) -> list[str]:
    return [*trend_names(sensors), "log age", "silence"]


def level_names(sensors: Sequence[str]) -> list[str]:
    by_sensor = [f"{sensor} {kind}" for kind in ("level", "rise", "recent rise") for sensor in sensors]
    return [*wear_names(sensors), "level along the drift", "size of the levels", *by_sensor]
