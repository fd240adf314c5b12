"""Whether a record's first readings are those of a worn asset, where its time column cannot tell."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from securefed.rul.data.regimes import places_among
from securefed.rul.fleet import Asset

ROWS = 5  # at either end of a record
FEWEST_ASSETS = 3
FALSE_ALARM = 1e-4  # for a new asset, if the wear of new assets is normally distributed
LEAST_LIMIT = 0.4


@dataclass(frozen=True, eq=False)
class Wear:
    """Two scales on which the readings of a typical new asset are 0, and those at a typical failure are 1."""

    regimes: NDArray[np.int64]  # in rising order
    new: NDArray[np.float64]  # each sensor's mean in early life, in a row for each regime
    weights: NDArray[np.float64]  # of each sensor's departure from that mean, in a column for each scale
    limits: NDArray[np.float64]  # what a new asset stays below, on each scale

    @classmethod
    def of(cls, assets: list[Asset], early_life: float) -> Self | None:
        """The scales that these training assets give, or None if they are too few or show no wear."""
        if sum(asset.failed for asset in assets) < FEWEST_ASSETS:
            return None
        young = [asset.until(int(asset.age.searchsorted(early_life, "right"))) for asset in assets]
        readings = pd.DataFrame(np.concatenate([asset.sensors for asset in young]))
        new = readings.groupby(np.concatenate([asset.regime for asset in young])).mean()
        wear = cls(new.index.to_numpy(), np.ascontiguousarray(new), np.empty(0), np.empty(0))
        starts = np.array([wear._departures(asset, slice(ROWS)) for asset in assets])
        ends = np.array([wear._departures(asset, slice(-ROWS, None)) for asset in assets if asset.failed])
        varies = starts.std(axis=0) > 1e-9 * new.abs().max().to_numpy()  # by more than rounding
        growth = ends.mean(axis=0)
        if not growth[varies].any():
            return None
        # One scale trusts what varies least among new assets, and the other what all failures have in common.
        at_start, at_end = starts - starts.mean(axis=0), ends - growth
        scatters = at_start, np.concatenate([at_start, at_end])
        weights = np.column_stack([_discriminant(own * varies, growth) for own in scatters])
        scores = starts @ weights
        limits = scores.mean(axis=0) + stdtrit(len(assets) - 1, 1 - FALSE_ALARM) * scores.std(axis=0, ddof=1)
        return replace(wear, weights=np.ascontiguousarray(weights), limits=np.maximum(limits, LEAST_LIMIT))

    def starts_worn(self, asset: Asset) -> bool:
        """Whether the first readings of `asset` are past the limit of a new one, on either scale."""
        return bool((self._departures(asset, slice(ROWS)) @ self.weights > self.limits).any())

    def _departures(self, asset: Asset, rows: slice) -> NDArray[np.float64]:
        """Each sensor's mean departure from new over these rows, as far as their regimes are known."""
        places, is_listed = places_among(self.regimes, asset.regime[rows])
        departures = asset.sensors[rows] - self.new[places]
        known = is_listed[:, None] & ~np.isnan(departures)
        return np.where(known, departures, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)


def _discriminant(scatter: NDArray[np.float64], growth: NDArray[np.float64]) -> NDArray[np.float64]:
    """Fisher's weights for telling `growth` from the rows of `scatter`, scaled so that `growth` scores 1."""
    spread = np.where(scatter.any(axis=0), scatter.std(axis=0), np.inf)
    scatter, growth = scatter / spread, growth / spread
    # Correlations of few assets and many sensors are mostly chance, so they are shrunk.
    direction = np.linalg.solve(scatter.T @ scatter + 4 * len(spread) * np.eye(len(spread)), growth)
    return direction / spread / (direction @ growth)
