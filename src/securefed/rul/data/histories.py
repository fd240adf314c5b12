"""What became of each asset in a site's records: when its lives began, and when and how they ended."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.rul.data.columns import LIMITS, MARKS
from securefed.rul.data.lives import Clock, End, Span, Times, life_in, marked_ends, spans
from securefed.rul.data.names import LABEL
from securefed.rul.data.records import Records
from securefed.rul.data.timestamps import MICROSECONDS
from securefed.rul.features.readings import SILENCE
from securefed.rul.fleet import Asset, lives_of

AGE_SLACK = 0.2  # the share of the time by which a column of ages may run ahead of it, or behind


class Histories:
    """Cuts the assets of `records` into lives. Make it before the sensors are taken out of them."""

    def __init__(self, records: Records) -> None:
        self._records, self._data = records, records.data
        data, columns, form = records.data, records.columns, records.spelling.form
        self.stamps = _whole_if_possible(columns[data.time])
        self._unit, self._scale = MICROSECONDS[data.time_unit or "seconds"], form.time_scale or 1.0
        self._limited = columns[data.limit.column] if data.limit else None
        self._newest, self._until = self.stamps.max(keepdims=True), None
        if form.until and data.time_unit and data.changes_only:
            self._until = self._newest[0] if records.role == "predict" else np.datetime64(form.until, "us")
        self._too_late = self._unseen = 0
        if data.stop:
            stops, is_last = columns[data.stop], np.isin(np.arange(1, len(self.stamps) + 1), records.starts)
            records.refuse(np.isnan(stops) & ~is_last, data.stop, "has no stop, though a later row follows")
            self._stops = stops = np.where(np.isnan(stops), self.stamps, stops)  # The last row may be open.
            records.refuse(stops < self.stamps, data.stop, f"stops before its {data.time!r}")
            records.refuse(
                (stops > np.roll(self.stamps, -1)) & ~is_last, data.stop, "stops after its next row starts"
            )

    def clock(self, asset: int) -> Clock:
        """The clock of the asset with this index."""
        return Clock(self.stamps[self._records.starts[asset]], self._unit, self._scale)

    def lives(self, asset: int, record: Asset) -> Iterator[tuple[Asset, float, float]]:
        """Each life in an asset's `record`, with the clock's times at its birth and at the end before."""
        records, data, clock, times = self._records, self._data, self.clock(asset), record.age
        rows = slice(*records.starts[asset : asset + 2])
        stops = clock.since_first(self._stops[rows]) if data.stop else times
        watched = stops[-1]
        if self._until is not None:
            watched = max(watched, clock.since_first(np.array([self._until]))[0])
        ends = self._marked(rows, stops) + self._logged(asset, record, watched)
        first_life = slice(
            rows.start, rows.start + min((end.rows for end in ends if end.rows), default=len(times))
        )
        birth = -self._first_age(first_life, clock, times) if data.age else 0.0
        since = max((end.time for end in ends if not end.rows), default=-np.inf)
        found = list(spans(times, ends, birth, watched))
        if records.ends:
            logged = {end.time for end in ends if end.rows and end.is_logged and not end.is_repair}
            self._unseen += len(logged - {span.end for span in found if span.failed})
        for span in found:
            life = life_in(record, span, clock, rows_hold=data.rows_hold)
            yield self._labelled(life, span, rows.start + span.stop - 1), span.birth, since
            since = span.end

    def _marked(self, rows: slice, stops: Times) -> list[End]:
        """The failures and the repairs that the readings themselves show."""
        records, data, ends = self._records, self._data, []
        has_failed = bool(data.ends_in_failure) and records.role == "train"
        if self._limited is not None and data.limit and (condition := data.limit.condition):
            readings = self._limited[rows][~np.isnan(self._limited[rows])]
            has_failed = LIMITS[condition[0]](readings[-1:], float(condition[1])).any()
        if has_failed:
            ends.append(End(len(stops), stops[-1], False))
        for side, name in MARKS.items():
            if name in records.columns and (marks := records.columns[name][rows] == 1).any():
                ends += marked_ends(marks, stops, is_repair=side == "repairs", each=bool(data.stop))
        if not data.downtime and (run := next((end for end in ends if end.down and not end.is_repair), None)):
            raise records.error(
                rows.start + run.rows - 1,
                str(data.failed),
                "is marked on several rows in a row: mark only the row of a failure, or give --downtime "
                "(data.downtime = true) if it failed at the first and was out of service for the others",
            )
        return ends

    def _logged(self, asset: int, record: Asset, watched: float) -> list[End]:
        """The failures and the repairs in the side tables."""
        records, data, clock, times, ends = self._records, self._data, self.clock(asset), record.age, []
        for side, log in records.ends.items():
            if not len(stamps := log.at(asset)[0]):
                continue
            if side in (records.spelling.form.whole_days or ()) and data.time_unit:
                stamps = _within_the_day(stamps, record.stamps, is_repair=side == "repairs")
            when = clock.since_first(stamps)
            if records.role == "predict" and data.time_unit:  # What lies beyond today is only planned.
                watched = max(watched, clock.since_first(self._newest)[0])
            if not (data.changes_only and self._until is None):
                # Nobody knows how long the others lasted after their readings stop, so a late failure
                # would bias.
                longest_gap = 0 if data.rows_hold else np.diff(times).max(initial=0)
                in_time = when <= watched + max(longest_gap, SILENCE * data.horizon)
                self._too_late += side == "failures" and not in_time.all()
                when = when[in_time]
            # A reading at the very moment is the old life's, unless a span or the whole record
            # starts with it.
            rows = times.searchsorted(when, "left" if data.stop else "right")
            rows[(when == 0) & (side == "repairs")] = 0
            ends += [
                End(row, time, side == "repairs", is_logged=True)
                for row, time in zip(rows.tolist(), when.tolist(), strict=True)
            ]
        return ends

    def _first_age(self, rows: slice, clock: Clock, times: Times) -> float:
        """The asset's age at its first row, from the `rows` of its first life."""
        records, name = self._records, str(self._data.age)
        given = records.columns[name][rows]
        if not len(known := np.flatnonzero(~np.isnan(given))):
            raise records.error(rows.start, name, "has no age on any row")
        if given.dtype.kind == "M":  # the day on which it was new
            age = -clock.since_first(given[known[:1]])[0]
        else:
            ages, times = given[known] * self._scale, times[known]
            age, drift = ages[0] - times[0], np.abs(ages - ages[0] - (times - times[0]))
            if np.ptp(ages) and (apart := drift > AGE_SLACK * np.ptp(times) + self._scale).any():
                cause = (
                    f"does not age at the pace of {self._data.time!r}: make this the time column, "
                    "or use one unit"
                )
                raise records.error(rows.start + known[apart.argmax()], name, cause)
        if age < 0 and known[0] == 0:
            raise records.error(rows.start, name, "has an age below zero")
        return max(float(age), 0.0)

    def _labelled(self, life: Asset, span: Span, last_row: int) -> Asset:
        """The `life` with the `rul` of its role, in place of the labels in the file."""
        records, labels = self._records, life.rul
        rul = (span.end - span.birth) - life.age
        if records.role == "predict":
            return replace(life, rul=np.full(len(life), np.nan))
        if records.role == "train":
            # Some count the last row as one step from failure.
            if (
                span.failed
                and len(life) > 1
                and labels[-1] * self._scale > rul[-1] + 1.001 * (life.age[-1] - life.age[-2])
            ):
                raise records.error(
                    last_row, LABEL, "has life left on its last row, where a training asset fails"
                )
            return replace(life, rul=rul)
        # A label is exact. Without any, the record is its own truth or bound, if something says which.
        if not np.isnan(labels).all():
            return replace(life, rul=labels * self._scale, failed=True)
        is_marked = (marks := records.columns.get(MARKS["failures"])) is not None and not np.isnan(
            marks[last_row]
        )
        return (
            replace(life, rul=rul)
            if is_marked or records.has_failures_table or self._limited is not None
            else life
        )

    def notes(self, assets: list[Asset]) -> Iterator[str]:
        """What the owner of these `assets`, all of which have been cut, should know of their lives."""
        if self._too_late:
            yield f"left out failures of {self._too_late:,} assets that came long after their last readings"
        if self._records.role != "train":
            return
        if self._unseen:
            yield f"left out {self._unseen:,} failures that had no reading since the failure or repair before"
        lives = lives_of(assets)
        if len(lives) > len(assets):
            failures = sum(life.failed for life in lives)
            yield f"{len(assets):,} assets have {len(lives):,} lives, of which {failures:,} end in a failure"
        elif running := sum(not life.failed for life in lives):
            yield f"{running:,} of {len(assets):,} assets are still running, and teach a lower bound"
        if infants := [life.name for life in lives if life.failed and life.rul[0] == 0]:
            yield f"{len(infants):,} assets fail on their first row, such as {infants[0]!r}"


def _within_the_day(days: NDArray[Any], readings: NDArray[Any], *, is_repair: bool) -> NDArray[Any]:
    """A repair at the end of its day, and a failure at the day's last reading, or else at the end too.

    No reading of a worn asset then counts towards its next life.
    """
    days = days.astype("datetime64[D]")
    ends = days + np.timedelta64(1, "D") - np.timedelta64(1, "us")
    last = readings[np.maximum(readings.searchsorted(ends, "right") - 1, 0)]
    return ends if is_repair else np.where(last.astype("datetime64[D]") == days, last, ends)


def _whole_if_possible(stamps: NDArray[Any]) -> NDArray[Any]:
    if stamps.dtype.kind == "M" or not (
        (np.abs(stamps) < 2**53).all() and (stamps == np.floor(stamps)).all()
    ):
        return stamps
    return stamps.astype(np.int64)
