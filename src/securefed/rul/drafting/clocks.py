"""Which column is the time, and how long a row holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from securefed.errors import InputError
from securefed.rul.data.timestamps import MICROSECONDS
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.survey import Floats, Groups, Survey, is_named

_UNIT = r"( ?(in \w+|count|index|number|no\.?|[\[(].*))?"
PLAIN_TIME = rf"(cycles?|time|time ?stamp|date|date ?time|hours?|minutes?|days?|age){_UNIT}"
TIME = rf"(\w+ )?{PLAIN_TIME}"
MOSTLY = 0.9  # of the steps: the reader then names the faults in the rest
AGE = rf"(\w+ )?age{_UNIT}"
EARLY = 0.25  # of a typical record
SAMPLE = 2000  # rows in which to look for spans


@dataclass(frozen=True)
class Clock:
    """How a column of numbers or dates moves through each asset's rows.

    Args:
        rising: the share of its steps that go up, in the order of the files.
        falling: the share that go down.
        is_regular: most steps between its sorted values are equal.
        is_distinct: few of those steps are zero.
        least: an asset's usual least value.
        from_zero: an asset's least value is small beside its span.
    """

    name: str
    is_date: bool
    rising: float
    falling: float
    is_regular: bool
    is_distinct: bool
    least: float
    from_zero: bool

    @property
    def tells(self) -> bool:
        """Whether its type or its name says that it is a time. A duration's name does too."""
        return self.is_date or is_named(self.name, TIME)

    @property
    def is_good(self) -> bool:
        """Whether it behaves as a time does."""
        is_plain = is_named(self.name, PLAIN_TIME)
        if self.rising >= MOSTLY:
            return self.is_date or self.is_regular or is_plain or (self.tells and self.from_zero)
        if self.is_date or not self.is_distinct:  # The reader then names the times that come twice.
            return self.is_date or (is_plain and not self.falling)
        return (self.tells and self.is_regular) or (is_plain and self.from_zero and self.falling < MOSTLY)


def clocks_of(survey: Survey, groups: Groups) -> list[Clock]:
    """The columns that change within the `groups`, with the likeliest time first."""
    clocks = []
    for name, values in survey.numbers.items():
        before, after = groups.pairs(values)
        if np.isnan(values).mean() > 1 - MOSTLY or groups.holds_constant(values):
            continue
        is_date, steps = name in survey.dates, after - before
        rising, falling = float(np.mean(steps > 0)), float(np.mean(steps < 0))
        tells = is_date or is_named(name, TIME)
        if not tells and (max(rising, falling) < MOSTLY or counts_rows(survey, values)):
            continue
        lowest, highest = groups.reduce(np.fmin, values), groups.reduce(np.fmax, values)
        if not tells and not highest.any():  # a countdown, with the sign turned
            continue
        if rising < 1:
            owner = np.empty(len(values), np.int64)
            owner[groups.order] = np.append(0, groups.is_last[:-1].cumsum())
            before, after = Groups.of(owner, values).pairs(values)
            steps = after - before
        usual = np.nanmedian(steps)
        is_regular = usual > 0 and np.mean(np.abs(steps - usual) <= 1e-3 * usual) >= 0.6
        from_zero = np.nanmedian(np.abs(lowest)) <= EARLY * np.nanmedian(highest - lowest)
        is_distinct = np.mean(steps > 0) >= MOSTLY
        clocks.append(
            Clock(
                name,
                is_date,
                rising,
                falling,
                bool(is_regular),
                bool(is_distinct),
                float(np.nanmedian(lowest)),
                bool(from_zero),
            )
        )
    return sorted(
        clocks,
        key=lambda own: (
            not own.is_good,
            not own.is_distinct,
            not own.tells,
            is_named(own.name, AGE),
            own.rising < MOSTLY and not own.is_date,
        ),
    )


def counts_rows(survey: Survey, values: Floats) -> bool:
    """Whether a column only numbers the rows of its table, from one asset into the next."""
    is_other = np.diff(survey.asset) != 0
    return bool(is_other.any() and np.mean(np.diff(values)[is_other] == 1) > 0.5)


def time_columns(survey: Survey, given: Given, notes: list[str]) -> dict[str, Any]:
    """The keys of `[data]` that say how time passes."""
    if given.count_rows:
        return {"time": given.time or "row", "count_rows": True}
    if not given.time:
        survey.check_dates()
    clocks = clocks_of(survey, survey.assets)
    time = survey.find(given.time) if given.time else None
    if len(dates := [own for own in clocks if own.is_date]) == 1 and given.age:
        clocks = dates
    spans = [pair for pair in _spans(survey) if time in (None, pair[0])]
    if given.stop and not (time or spans):
        raise InputError("--stop needs --time, the column with the time at which a row starts")
    stop = survey.find(given.stop) if given.stop else spans[0][1] if spans else None
    time = time or (spans[0][0] if spans else _likeliest(survey, clocks))
    if time is None:
        notes.append("no column is a time, so each row counts as one step")
        return {
            "time": "row" if "row" not in map(str.lower, survey.names) else "row number",
            "count_rows": True,
        }
    data: dict[str, Any] = {"time": time}
    if stop:
        data["stop"] = stop
        notes.append(f"a row holds from {time!r} until {stop!r}")
    elif others := [
        own.name for own in clocks if own.is_good and own.tells and own.name != time and not given.time
    ]:
        notes.append(f"{others[0]!r} could be the time too: choose it with --time")
    if given.time_unit or time in survey.dates:
        pattern = survey.tables[0].spelling.form.dates or ""
        is_daily = "%" in pattern and "%H" not in pattern
        data["time_unit"] = given.time_unit or ("days" if is_daily else "hours")
    return data


def _spans(survey: Survey) -> Iterator[tuple[str, str]]:
    """The pairs of columns in which a row mostly stops where the next starts, or one day or step earlier."""
    rows = survey.assets.order[:SAMPLE]
    sample = {name: values[rows] for name, values in survey.numbers.items()}
    for start, starts in sample.items():
        groups = Groups.of(survey.asset[rows], starts)
        before, after = groups.pairs(starts)
        if not len(before) or np.mean(after > before) < MOSTLY:
            continue
        step = MICROSECONDS["days"] if start in survey.dates else 1
        for stop, stops in sample.items():
            own = groups.pairs(stops)[0]
            if (
                np.mean(own > before) >= 0.5
                and max(np.mean(own == after), np.mean(own + step == after)) >= 0.5
            ):
                yield start, stop


def _likeliest(survey: Survey, clocks: list[Clock]) -> str | None:
    """None says that the rows of each asset's file are its steps."""
    good = [own for own in clocks if own.is_good]
    rising = [own for own in clocks if own.rising == 1]
    if good and not good[0].is_date and good[0].falling >= MOSTLY and (rising or not good[0].least):
        doubtful = [
            good[0],
            *rising[:1],
        ]  # It may count down to the failure, or the newest row may come first.
    elif good:
        return good[0].name
    elif len(rising) == 1 and rising[0].from_zero and not survey.tables[0].part:
        return rising[0].name
    else:
        doubtful = rising or [
            own for own in clocks if is_named(own.name, PLAIN_TIME) or (own.is_regular and own.falling == 1)
        ]
    if not doubtful and survey.tables[0].part:
        return None
    which = (
        f"{' or '.join(repr(own.name) for own in doubtful[:3])} may be"
        if doubtful
        else "no column looks like"
    )
    raise survey.tables[0].header_error(
        f"{which} the time: give it with --time, "
        "or --count-rows if each row is one step and the oldest is first"
    )


def marks_only_changes(survey: Survey, data: dict[str, Any], in_time: Groups) -> bool:
    """Whether rows come at uneven times, and each changes some readings and leaves most as they were."""
    if data["time"] not in survey.numbers:
        return False
    before, after = in_time.pairs(survey.numbers[data["time"]])
    if not len(before) or np.mean(np.isclose(after - before, np.median(after - before), rtol=0.1)) > 0.5:
        return False
    changes = _changes(survey, data, in_time)
    is_inner = ~np.roll(in_time.is_last, -1)[~in_time.is_last]
    return bool(
        changes.size
        and is_inner.any()
        and changes.mean() <= 0.6
        and changes.any(axis=0)[is_inner].mean() >= 0.98
    )


def _changes(survey: Survey, data: dict[str, Any], in_time: Groups) -> Any:
    """For each sensor that moves, whether it has a new reading at each step."""
    sensors = [survey.numbers[name] for name in data["features"] if name in survey.numbers]
    pairs = (in_time.pairs(values) for values in sensors if not in_time.holds_constant(values))
    return np.array([(before != after) & ~np.isnan(after) for before, after in pairs])


def has_closing_rows(survey: Survey, data: dict[str, Any], in_time: Groups) -> bool:
    """Whether records whose rows mark changes mostly end with a row that changes nothing."""
    is_final = np.roll(in_time.is_last, -1)[~in_time.is_last]
    changes = _changes(survey, data, in_time)
    return bool(changes.size and changes.any(axis=0)[is_final].mean() < 0.3)
