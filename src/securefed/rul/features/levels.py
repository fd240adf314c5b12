"""The default model's features: an asset's drift from its own past, and where it stands in the fleet."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.learning.trainer import Tensors
from securefed.rul.features.own_past import LARGEST, Floats, joined_columns
from securefed.rul.features.readings import steadied
from securefed.rul.features.references import references_at
from securefed.rul.features.trend import GAINS, moving_average, trend, trend_names
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

RECENT, MIDDLE, LONG = 0.01, 0.05, 0.3  # memories, in horizons
YOUNG = 0.05  # in horizons: it is added to the age, to keep its logarithm finite
OLDEST = 1e12  # in horizons
FARTHEST = 1e4  # in spreads
AGE, SHARES = len(GAINS), slice(len(GAINS) + 1, -2)  # among the columns of `wear`

# Without differential privacy and with it, where they decide what the budget is spent on
AGE_GAINS, LOG_AGE_GAINS, LEVEL_GAINS = (1.0, 5.0), (1.0, 0.35), (3.0, 4.0)
RISE_GAIN, RECENT_RISE_GAIN = 3.0, 2.5  # for all sensors together, as is that of the levels
USUAL_SIZE = 0.7  # of the levels


def wear(plan: Plan, fitted: Tensors, asset: Asset) -> NDArray[np.float32]:
    """What needs no reference values: `trend` on readings without strays, and two more measures of time."""
    steady, rows = steadied(asset, plan.data.horizon)
    return _wear(plan, steady)[rows]


def levels(plan: Plan, fitted: Tensors, asset: Asset, *, rises: bool = False) -> NDArray[np.float32]:
    """`wear`, two summaries of the levels, and each sensor's level. `rises` adds its change, twice."""
    steady, rows = steadied(asset, plan.data.horizon)
    own = _wear(plan, steady)
    typical, spread = references_at(fitted, steady.regime)
    away = (steady.sensors.clip(-LARGEST, LARGEST) - typical).clip(-FARTHEST * spread, FARTHEST * spread)
    scores = np.divide(away, spread, out=np.zeros_like(away), where=(spread > 0) & ~np.isnan(away))
    squashed = np.arcsinh(scores, dtype=np.float32).astype(np.float64)
    gaps, root = np.diff(_age(plan, steady), axis=0, prepend=0), max(scores.shape[-1], 1) ** 0.5
    recent, middle = (moving_average(squashed, gaps / memory) / root for memory in (RECENT, MIDDLE))
    along = np.einsum("...j,...j->...", recent, own[..., SHARES])
    size = np.sqrt(np.einsum("...j,...j->...", recent, recent)) - USUAL_SIZE
    columns = [own, along, size, LEVEL_GAINS[bool(plan.privacy)] / 2 * (recent + middle)]
    if rises:
        long = moving_average(squashed, gaps / LONG) / root
        columns += [RISE_GAIN * (recent - long), RECENT_RISE_GAIN * (recent - middle)]
    return joined_columns(columns, steady.age)[rows]


def _age(plan: Plan, asset: Asset) -> Floats:
    return np.minimum(asset.age, OLDEST * plan.data.horizon) / plan.data.horizon


def _wear(plan: Plan, asset: Asset) -> NDArray[np.float32]:
    trends, age, private = trend(asset, plan.data.horizon, "fraction"), _age(plan, asset), bool(plan.privacy)
    trends[..., AGE] *= AGE_GAINS[private]
    earlier, later = asset.sensors[:-1], asset.sensors[1:]
    has_changed = np.ones(age.shape, bool)
    has_changed[1:] = ((later != earlier) & ~np.isnan(later)).any(axis=-1)
    silence = np.arcsinh(4 * (age - np.maximum.accumulate(np.where(has_changed, age, 0))))
    return joined_columns([trends, LOG_AGE_GAINS[private] * np.log(age + YOUNG), silence], age)


def wear_names(sensors: Sequence[str]) -> list[str]:
    return [*trend_names(sensors), "log age", "silence"]


def level_names(sensors: Sequence[str], *, rises: bool = False) -> list[str]:
    kinds = ("level", "rise", "recent rise") if rises else ("level",)
    by_sensor = [f"{sensor} {kind}" for kind in kinds for sensor in sensors]
    return [*wear_names(sensors), "level along the drift", "size of the levels", *by_sensor]
