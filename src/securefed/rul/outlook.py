"""A planner's view of a fleet: its assets by urgency, and the failures to expect among them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.rul.checks.profile import Profile
from securefed.rul.checks.ranges import outside
from securefed.rul.data.timestamps import MICROSECONDS
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

LATE_ROWS, LATE_SHARE = (
    3,
    0.05,
)  # A record is stale once it lags by both this many steps and this many horizons.


@dataclass(frozen=True, eq=False)
class Outlook:
    """All that the fleet page shows. Arrays have a row for each asset, in the order of `assets`.

    Args:
        plan: that of the model.
        assets: the records.
        rows: a prediction for each row of theirs, with its `age`, distribution and `problem`.
        level: that of the intervals.
        within: the period of the risks, or None for a model without a distribution.
        inputs: the names of the sensors, and then of the categories and events.
        costs: the remaining life that each input costs.
        profiles: those of the sites that the model serves.
        notes: what the reader noticed.
    """

    plan: Plan
    assets: Sequence[Asset]
    rows: pd.DataFrame
    level: float
    within: float | None
    inputs: list[str]
    costs: NDArray[np.float64]
    profiles: Sequence[Profile]
    notes: Sequence[str]

    def lags(self) -> NDArray[np.float64]:
        """How far each stale record's last row lies behind the newest of all, and 0 for the others.

        Only timestamps can tell, and only where rows come whether or not anything changes.
        """
        data = self.plan.data
        if not data.time_unit or data.changes_only:
            return np.zeros(len(self.assets))
        last = np.array([asset.stamps[-1] for asset in self.assets])
        lags = (last.max() - last).astype(np.int64) / MICROSECONDS[data.time_unit]
        for index in np.flatnonzero(lags > LATE_SHARE * data.horizon).tolist():
            steps = np.diff(self.assets[index].stamps[-100:]).astype(np.int64) / MICROSECONDS[data.time_unit]
            if not data.stop and len(steps) and lags[index] <= LATE_ROWS * np.median(steps):
                lags[index] = 0
        return np.where(lags > LATE_SHARE * data.horizon, lags, 0)

    def readings(
        self,
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
        """The last readings, the lowest and highest in training, and which lie well outside those."""
        latest = np.array([asset.sensors[-1] for asset in self.assets])
        regime = np.array([asset.regime[-1] for asset in self.assets])
        lowest = highest = np.full(latest.shape, np.nan)
        for profile in self.profiles:
            if profile.ranges:
                low, high = profile.ranges.at(regime)
                lowest, highest = np.fmin(lowest, low), np.fmax(highest, high)
        return latest, lowest, highest, outside(latest, lowest, highest)


def failure_count(risks: NDArray[np.float64], level: float) -> tuple[float, int, int]:
    """The mean number of failures under these independent `risks`, and its central range of this `level`."""
    chances = np.column_stack([1 - risks, risks]) if len(risks) else np.ones((1, 1))
    while len(chances) > 1:  # Each pass joins pairs of distributions, so the work is n log^2 n.
        length = 2 * chances.shape[1] - 1
        spectra = np.fft.rfft(chances, length + 1)
        if len(spectra) % 2:
            spectra = np.vstack([spectra, np.ones(spectra.shape[1])])
        chances = np.fft.irfft(spectra[::2] * spectra[1::2])[:, :length]
    low, high = chances[0].clip(0).cumsum().searchsorted([(1 - level) / 2, (1 + level) / 2])
    return float(risks.sum()), int(low), min(int(high), len(risks))
