"""The moments of each asset's record at which a model is calibrated, spread evenly in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap

MOMENTS = 32  # of an asset
LONGEST_STEP = 1 / 8  # in label caps: rows that are further apart are taken to mark changes


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Moments in time order, as arrays of [assets, `MOMENTS`]. Together they cover each asset's record.

    Args:
        row: the asset's latest row at the moment.
        age: the asset's age at that row.
        duration: the time that the moment stands for, in label caps.
        survived: how long the asset is known to have lasted from then on, or NaN without a label.
        failed: whether it failed after that time.
    """

    row: NDArray[np.intp]
    age: Column
    duration: Column
    survived: Column
    failed: NDArray[np.bool_]

    @classmethod
    def of(cls, plan: Plan, assets: Sequence[Asset]) -> Self:
        """The landmarks of these `assets`. Each asset's depend on that asset alone."""
        row = np.empty((len(assets), MOMENTS), np.intp)
        age, duration, survived = np.empty((3, *row.shape))
        cap, failed = label_cap(plan), np.empty(row.shape, bool)
        for index, asset in enumerate(assets):
            gaps = np.diff(asset.age)
            step = gaps[gaps > 0].min(initial=LONGEST_STEP * cap)
            edges = _edges(asset.age[0], asset.age[-1] + step, cap)
            times = (edges[:-1] + edges[1:]) / 2
            row[index] = rows = asset.age.searchsorted(times, "right") - 1
            age[index], duration[index], failed[index] = asset.age[rows], np.diff(edges) / cap, asset.failed
            # A row holds until the next one. In a regular record no whole step passes before then.
            survived[index] = np.maximum(asset.rul[rows] - (times - age[index]) // step * step, 0)
        return cls(row, age, duration, survived, failed)


def _edges(start: float, end: float, cap: float) -> Column:
    """The last `cap` gets at least half of the moments, so that no failure slips between two of them."""
    middle = max(end - cap, (start + end) / 2)
    return np.interp(np.arange(MOMENTS + 1), [0, MOMENTS // 2, MOMENTS], [start, middle, end])
