"""What stands in for a missing reading."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset


def fill_gaps(asset: Asset, gaps: NDArray[np.bool_]) -> Asset:
    """The asset with each gap given the last reading in the same regime, or NaN if there is none yet.

    A reading from another regime would look like a huge step, and spoil the features of all later rows.
    The sensors are filled in place, so that a large table is not held twice.
    """
    if not gaps.any():
        return asset
    sensors = asset.sensors
    order, first = asset.by_regime()
    for column in np.flatnonzero(gaps.any(axis=0)):
        missing = gaps[order, column]
        source = np.maximum.accumulate(np.where(missing & ~first, 0, np.arange(len(asset))))
        sensors[order, column] = np.where(missing, np.nan, sensors[order, column])[source]
    return replace(asset, sensors=sensors, gaps=gaps)
