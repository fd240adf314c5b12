"""The rows of a record at which a prediction would be wrong, each with its cause."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from securefed.learning.trainer import Tensors
from securefed.rul.checks.frozen import CERTAIN, SHORTEST, UNUSUAL, Flags, frozen_readings, usual
from securefed.rul.checks.profile import MISSABLE, Profile, change_rates
from securefed.rul.data.federations import BUILT_IN
from securefed.rul.data.gaps import fill_gaps
from securefed.rul.features.fleet_scaled import statistics_of
from securefed.rul.features.references import TYPICAL, references_at
from securefed.rul.features.trend import LONG_MEMORY, SHORT_MEMORY
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

MOST_NAMED = 3  # sensors in one cause


@dataclass(frozen=True, eq=False)
class Examined:
    """An asset's record, with what the `Examiner` found wrong in it."""

    asset: Asset  # with each stuck reading treated as a gap
    faults: NDArray[np.object_]  # for each row the cause, or "" if its prediction is sound
    doubt: str  # what the record cannot show, or ""


@dataclass(frozen=True, eq=False)
class Examiner:
    """Judges records by a site's `profile`, or without one by the plan and each record's own past.

    With `whole_histories` the user vouches that each record starts when its asset was new.
    """

    plan: Plan
    learnt: Tensors
    profile: Profile | None
    whole_histories: bool

    @property
    def period(self) -> float:
        """The time by which gaps are judged: the horizon, or the site's median life if that is shorter."""
        return self.profile.period if self.profile else self.plan.data.horizon

    def examine(self, asset: Asset) -> Examined:
        """Find the rows of `asset` at which a prediction would be wrong, and the cause for each."""
        lives = [self._examine(life, is_first=not number) for number, life in enumerate(asset.lives)]
        if len(lives) == 1:
            return lives[0]
        faults = np.concatenate([life.faults for life in lives])
        return Examined(Asset.of_lives([life.asset for life in lives]), faults, lives[-1].doubt)

    def _examine(self, asset: Asset, *, is_first: bool) -> Examined:
        faults, doubts = np.full(len(asset), "", object), []
        if self.plan.training.model != "km":  # which goes by age alone
            holds = self.plan.data.rows_hold  # A reading that stays the same is then no fault.
            frozen = np.zeros(asset.sensors.shape, bool) if holds else frozen_readings(asset, self.profile)
            if frozen.any():
                asset = fill_gaps(replace(asset, sensors=asset.sensors.copy()), frozen | ~asset.read)
            doubts += [self._mark_unknown_regimes(asset, faults), self._unknown_inputs(asset)]
            if not holds:
                self._mark_stale_sensors(asset, frozen, faults)
            elif np.isnan(asset.sensors[0]).all():
                faults[np.isnan(asset.sensors).all(axis=1)] = "blank sensors: none has given a reading yet"
            if (
                not (self.profile or holds)
                and len(asset) >= CERTAIN
                and (change_rates(asset) == 0).mean() >= 0.5
            ):
                doubts.append(
                    "half of the sensors or more never change; the number is too high if they are frozen: "
                    "a model with its site's profile can tell"
                )
        if self.plan.data.age or asset.age[0] or not is_first:
            self._mark_known_late_start(asset, faults)
        elif not self.whole_histories:
            doubts.append(self._mark_late_start(asset, faults))
        if asset.ended_later:
            doubts.append(
                "it has failed or been repaired since its last reading, which the number does not know"
            )
        return Examined(asset, faults, "; ".join(filter(None, doubts)))

    def _unknown_inputs(self, asset: Asset) -> str:
        """A doubt about the inputs that the asset's last row lacks, where the model goes by an average."""
        data, profile, unknown, first = self.plan.data, self.profile, [], 0
        for name, values in (data.categories or {}).items():
            if asset.context is None or not asset.context[-1, first : first + len(values)].any():
                unknown.append(name)
            first += len(values)
        if profile and profile.ranges and (lacking := np.isnan(asset.sensors[-1])).any():
            matters = (profile.ranges.highest > profile.ranges.lowest).any(axis=0) & np.isfinite(
                profile.longest_gap
            )
            is_unchecked = profile.constant | data.rows_hold  # by `_mark_stale_sensors`
            unknown += [data.features[column] for column in np.flatnonzero(lacking & matters & is_unchecked)]
        names = ", ".join(map(repr, unknown[:MOST_NAMED]))
        return names and f"it has no value that the model knows in {names}, and counts as average there"

    def _mark_known_late_start(self, asset: Asset, faults: NDArray[np.object_]) -> None:
        is_understood = self.plan.data.starts_late and self.plan.training.model in ("lifetime", "km")
        if not is_understood and asset.age[0] > MISSABLE * self.period:
            faults[:] = (
                f"late start: its record starts at the age {asset.age[0]:g}; give its earlier rows, "
                "or train the model lifetime with data.late_starts = true"
            )

    def _mark_late_start(self, asset: Asset, faults: NDArray[np.object_]) -> str:
        """Wear counts from a record's first row, so the last rows of a dying asset look like a new one."""
        profile, data = self.profile, self.plan.data
        missable = MISSABLE * self.period / (profile.tables.time_scale if profile else 1)
        # The time column of a built-in data set is known to be an age.
        start = 0.0 if self.plan.name in BUILT_IN else np.nan
        if profile:
            start = profile.start
        first = np.inf if data.time_unit or data.count_rows else asset.stamps[0]
        remedy = "give its earlier rows, or --whole-histories if there are none"
        if not np.isnan(start):
            if first > start + missable:
                faults[:] = f"late start: its record starts at {data.time} {first}, in mid-life; {remedy}"
        elif asset.age[-1] < self.period and abs(first) > missable:
            if not (profile and profile.wear and profile.wear.starts_worn(asset)):
                return (
                    f"a short record, whose column {data.time!r} cannot show that it is whole; "
                    f"the number is too high if it is not: {remedy}"
                )
            faults[:] = f"late start: its first readings are those of a worn asset; {remedy}"
        return ""

    def _in_unknown_regime(self, asset: Asset) -> Flags:
        """The rows that a model with exact fleet statistics cannot scale."""
        if "mean" in self.learnt:
            statistics = statistics_of(asset, self.learnt)
        elif TYPICAL in self.learnt and not self.plan.privacy:  # Noise also hides regimes that training met.
            statistics = references_at(self.learnt, asset.regime)
        else:
            return np.zeros(len(asset), bool)
        # A regime in which every sensor reads zero has statistics of zero too.
        return np.asarray(~np.hstack(statistics).any(axis=1) & np.nan_to_num(asset.sensors).any(axis=1))

    def _mark_unknown_regimes(self, asset: Asset, faults: NDArray[np.object_]) -> str:
        unknown = self._in_unknown_regime(asset)
        if not unknown.any():
            return ""
        recent = asset.age - _latest(unknown, asset.age) <= SHORT_MEMORY * self.period
        frequent = unknown.cumsum() > MISSABLE * np.arange(1, len(asset) + 1)
        faults[recent | frequent] = (
            f"unknown regime: training never met the one at {self._time(asset, unknown.argmax())}; "
            "check its spelling, or train with it"
        )
        return "some rows are in a regime that training never met, and count as average: train with it"

    def _mark_stale_sensors(self, asset: Asset, frozen: Flags, faults: NDArray[np.object_]) -> None:
        read, age = asset.read, asset.age
        if read.all():
            return
        profile, features = self.profile, self.plan.data.features
        constant = profile.constant if profile else (change_rates(asset) == 0) & (read.sum(0) >= SHORTEST)
        if not profile:
            constant |= np.isin(features, self.plan.data.optional or ()) & ~read.any(axis=0)
        stale = np.zeros_like(read)
        for column in np.flatnonzero(~read.all(axis=0) & ~constant):
            tolerated = 2 * profile.longest_gap[column] if profile and not frozen[:, column].any() else 0
            stale[:, column] = self._outages(read[:, column], age, tolerated)
        stale[age - _latest(np.asarray(read.any(axis=1)), age) > MISSABLE * self.period] = True
        # Rows with the same sensors out share one cause, which is worded once.
        edges = np.flatnonzero(np.diff(stale, axis=0, prepend=False, append=False).any(axis=1))
        for start, end in pairwise(edges):
            if len(columns := np.flatnonzero(stale[start])):
                names = ", ".join(repr(features[column]) for column in columns[:MOST_NAMED])
                if len(columns) > MOST_NAMED:
                    names += f" and {len(columns) - MOST_NAMED} more"
                kind = "frozen" if frozen[: start + 1, columns].any() else "blank"
                when = f"by {self._time(asset, start)}"
                faults[start:end] = f"{kind} sensors: {names} had given no new reading for too long {when}"
        # Features measure against early life, so an asset whose sensors missed it never recovers.
        early = age.searchsorted(age[0] + MISSABLE * self.period, "right")
        if early < len(asset):
            missed = stale[early] & ~read[1 : early + 1].any(axis=0)
            if 2 * missed.sum() > (~constant).sum():
                faults[early:][faults[early:] == ""] = (
                    "late start: most sensors gave no reading in its early life"
                )

    def _outages(self, read: Flags, age: NDArray[np.float64], tolerated: float) -> Flags:
        """The rows at which one sensor has been silent for too long, and those that still feel it."""
        readings, out = read.nonzero()[0], np.zeros(len(read), bool)
        rows = max(UNUSUAL * usual(np.diff(readings)) - 1, tolerated)
        last, following = np.append(-1, readings), np.append(readings, len(read))
        long = following - last - 1 > rows
        for before, after in zip(last[long], following[long], strict=True):
            since, until = age[max(before, 0)], age[after - 1]
            start = max(before + 1 + int(rows), age.searchsorted(since + SHORT_MEMORY * self.period, "right"))
            if start < after:
                recovery = min((until - since) / 2, LONG_MEMORY * self.period)
                out[start : age.searchsorted(until + recovery, "right")] = True
        return out

    def _time(self, asset: Asset, row: int | np.intp) -> str:
        stamp = asset.stamps[row]
        return str(stamp.item()) if self.plan.data.time_unit else f"{self.plan.data.time} {stamp}"


def _latest(flags: Flags, age: NDArray[np.float64]) -> NDArray[np.float64]:
    """At each row, the age of the latest row that is flagged, or minus infinity."""
    return np.maximum.accumulate(np.where(flags, age, -np.inf))
