"""What became of the assets in a table of predictions, when some of them are still running."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.rul.forecast import Forecast
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap

MOST_ROWS = 100_000  # more are scored on a fixed random sample
LOG_OF_ZERO = -1000.0  # finite, so that sums of logarithms can be subtracted


@dataclass(frozen=True, eq=False)
class Lives:
    """The assets in a table of predictions, numbered in the order in which they first appear.

    Each life of a repaired machine counts as an asset here.

    Args:
        asset: each row's asset.
        end: for each asset, the age at which it failed or was last seen running. NaN if no row is scored.
        failed: for each asset, whether it failed at that age.
    """

    asset: NDArray[np.intp]
    end: Column
    failed: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: pd.DataFrame) -> Self:
        """The assets of `rows`, a table as `Predictor.table` gives it."""
        asset = (
            rows.groupby(["client", "asset", *rows.columns.intersection(["life"])], sort=False)
            .ngroup()
            .to_numpy()
        )
        end = (rows["age"] + rows["survived"]).groupby(asset).last().to_numpy()
        return cls(asset, end, np.bincount(asset[rows["truth"].notna()], minlength=len(end)) > 0)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Scored rows. Every array has one entry a row, and every time is in the horizon's unit.

    Args:
        asset: the number of the row's asset.
        age: its age at that row.
        survived: how long it is known to have lasted from there.
        failed: whether it failed then. Otherwise it is still running.
        rul: the predicted remaining life.
        forecast: the predicted distribution, if the model gives one.
        cap: the label cap.
    """

    asset: NDArray[np.intp]
    age: Column
    survived: Column
    failed: NDArray[np.bool_]
    rul: Column
    forecast: Forecast | None
    cap: float

    @classmethod
    def of(cls, plan: Plan, rows: pd.DataFrame, lives: Lives | None = None, *, ends: bool = False) -> Self:
        """The scored ones of `rows`, a table as `Predictor.table` gives it, whose assets are `lives`.

        The row at which a life or its record ends is left out, unless `ends` is set. It often exists only
        because of that end, so it would count each failure once more than any forecast can expect.
        """
        lives = lives or Lives.of(rows)
        scored = np.flatnonzero(rows["survived"] >= 0 if ends else rows["survived"] > 0)
        if len(scored) > MOST_ROWS:
            scored = np.sort(np.random.default_rng(0).choice(scored, MOST_ROWS, replace=False))
        age, survived, rul, location, scale = (
            rows[name].to_numpy(float)[scored] for name in ("age", "survived", "rul", "location", "scale")
        )
        forecast = None if np.isnan(location).any() else Forecast.of(plan, location, scale, age)
        asset = lives.asset[scored]
        return cls(asset, age, survived, lives.failed[asset], rul, forecast, label_cap(plan))

    def __len__(self) -> int:
        return len(self.age)

    def weights(self, time: Column | float) -> Column:
        """Each row's weight in a score that needs to know what happened within `time`.

        A failure is known at once and a survival only later, so the known rows hold too many failures. A row
        therefore weighs 1 if its asset was seen to last that long, and 0 if its record ends earlier. If the
        asset failed earlier, the row weighs the chance that it would have been watched for the rest of the
        time. These are stabilised inverse-probability-of-censoring weights.
        """
        return np.where(self.survived >= time, 1.0, self.failed * self.still_watched(time))

    def still_watched(self, time: Column | float) -> Column:
        """The chance that an asset which was watched for `survived` would be watched until `time`."""
        ages, logarithms = self._censoring
        until, since = (logarithms[ages.searchsorted(self.age + own)] for own in (time, self.survived))
        return np.exp(np.minimum(until - since, 0))

    @cached_property
    def _censoring(self) -> tuple[Column, Column]:
        """It goes by age, since an old asset is nearer both to its failure and to its record's end."""
        _, first = np.unique(self.asset, return_index=True)
        entries, failed = self.age[first], self.failed[first]
        ends = entries + self.survived[first]
        # Ages that differ by rounding are one age, at which failures come first.
        return kaplan_meier(entries, np.where(failed, ends, ends * (1 + 1e-9)), ~failed)


def kaplan_meier(entries: Column, ends: Column, events: NDArray[np.bool_]) -> tuple[Column, Column]:
    """The ages with an event, and the log of the chance to have had none before each and after the last.

    Each asset is watched from its age in `entries` to that in `ends`, and `events` says if it had one then.
    """
    ages, counts = np.unique(ends[events], return_counts=True)
    watched = np.sort(entries).searchsorted(ages, "right") - np.sort(ends).searchsorted(ages)
    steps = np.log1p(-counts / watched, out=np.full(len(ages), LOG_OF_ZERO), where=counts < watched)
    return ages, np.append(0, steps.cumsum())
