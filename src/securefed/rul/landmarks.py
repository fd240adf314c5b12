"""The moments of each asset's record at which a model is calibrated, spread evenly in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset, lives_of
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap

MOMENTS = 32  # of an asset
FEWEST_ROWS = 8  # from which the step between an asset's rows can be told
INSTANT = 1e-6  # in label caps


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Moments in time order, as arrays of [lives, `MOMENTS`]. Together they cover each life's record.

    Args:
        asset: for each life, the index of its asset.
        row: the asset's latest row at the moment.
        age: the asset's age at that row.
        duration: the time that the moment stands for, in label caps.
        survived: how long the asset is known to have lasted from then on, or NaN without a label.
        failed: whether it failed after that time.
    """

    asset: NDArray[np.intp]
    row: NDArray[np.intp]
    age: Column
    duration: Column
    survived: Column
    failed: NDArray[np.bool_]

    @classmethod
    def of(cls, plan: Plan, assets: Sequence[Asset]) -> Self:
        """The landmarks of these `assets`. Each asset's depend on that asset alone."""
        owners = np.repeat(np.arange(len(assets)), [len(asset.earlier) + 1 for asset in assets])
        firsts = [first for asset in assets for first, _ in ((0, False), *asset.earlier)]
        row = np.empty((len(owners), MOMENTS), np.intp)
        age, duration, survived = np.empty((3, *row.shape))
        cap, failed = label_cap(plan), np.empty(row.shape, bool)
        for index, life in enumerate(lives_of(assets)):
            rows, waited, duration[index] = spread_in_time(life, cap, MOMENTS)
            row[index], age[index], failed[index] = firsts[index] + rows, life.age[rows], life.failed
            # No distribution fits lives of exactly zero, so the last row stands for up to half a step.
            survived[index] = np.maximum(life.rul[rows] - waited, life.failed * _step(life, cap) / 4)
        return cls(owners, row, age, duration, survived, failed)

    @classmethod
    def joined(cls, parts: Sequence[Self], assets: Sequence[int]) -> Self:
        """The landmarks of all the lives in `parts`, of which each has one. `assets` gives their assets."""
        _, *columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(np.array(assets, np.intp), *map(np.concatenate, columns))


def spread_in_time(asset: Asset, cap: float, count: int) -> tuple[NDArray[np.intp], Column, Column]:
    """For `count` moments: the latest row, the time since it, and the time in caps that each stands for.

    The last `cap` gets at least half of the moments, so that no failure slips between two of them.
    """
    step = _step(asset, cap)
    start, end = asset.age[0], asset.age[-1] + step
    middle = max(end - cap, (start + end) / 2)
    edges = np.interp(np.arange(count + 1), [0, count // 2, count], [start, middle, end])
    times = (edges[:-1] + edges[1:]) / 2
    rows = asset.age.searchsorted(times, "right") - 1
    # A row holds until the next one. In a regular record no whole step passes before then.
    return rows, (times - asset.age[rows]) // step * step, np.diff(edges) / cap


def _step(asset: Asset, cap: float) -> float:
    """The shortest time between two rows."""
    return max(np.diff(asset.age).min() if len(asset) >= FEWEST_ROWS else 0, INSTANT * cap)
