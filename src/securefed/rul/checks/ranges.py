"""The range of each sensor's readings in a site's training records."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.rul.data.regimes import places_among
from securefed.rul.features.readings import MISSING_CODES
from securefed.rul.fleet import Asset

MOST_ASSETS, MOST_ROWS = 3000, 128  # that are looked at
STRAY_ASSETS = 0.005  # the share whose extremes set no standard
MARGIN = 0.25  # of a range's width, by which a reading must lie outside it


@dataclass(frozen=True, eq=False)
class Ranges:
    """The `lowest` and the `highest` readings as [regimes, sensors], which are NaN without any reading."""

    range_regimes: NDArray[np.int64]  # in rising order
    lowest: NDArray[np.float64]
    highest: NDArray[np.float64]

    @classmethod
    def of(cls, assets: list[Asset]) -> Self:
        """The ranges of these training `assets`."""
        sample = [(asset, asset.spread(MOST_ROWS)) for asset in assets[:: -(-len(assets) // MOST_ASSETS)]]
        readings = np.concatenate([asset.sensors[rows] for asset, rows in sample])
        readings[np.isin(readings, MISSING_CODES)] = np.nan
        regime = np.concatenate([asset.regime[rows] for asset, rows in sample])
        owner = np.arange(len(sample)).repeat([len(rows) for _, rows in sample])
        by_asset = pd.DataFrame(readings).groupby([regime, owner])
        lowest = by_asset.min().groupby(level=0).quantile(STRAY_ASSETS, interpolation="nearest")
        highest = by_asset.max().groupby(level=0).quantile(1 - STRAY_ASSETS, interpolation="nearest")
        return cls(lowest.index.to_numpy(), np.ascontiguousarray(lowest), np.ascontiguousarray(highest))

    def at(self, regime: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The lowest and the highest readings for rows in these regimes."""
        places, is_known = places_among(self.range_regimes, regime)
        known = np.where(is_known, 0, np.nan)[:, None]
        return self.lowest[places] + known, self.highest[places] + known


def outside(
    readings: NDArray[np.float64], lowest: NDArray[np.float64], highest: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Which `readings` lie well outside their range."""
    margin = np.maximum(MARGIN * (highest - lowest), 1e-6 * np.abs(highest))
    return (readings < lowest - margin) | (readings > highest + margin)
