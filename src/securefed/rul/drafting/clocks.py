"""Which column is the time, and what it counts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from securefed.errors import InputError
from securefed.rul.data.timestamps import MICROSECONDS
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.survey import Floats, Groups, Survey, is_named
from securefed.rul.fleet import Asset

_UNIT = r"( ?(in \w+|count|index|number|no\.?|[\[(].*))?"
PLAIN_TIME = rf"(cycles?|time|time ?stamp|date|date ?time|hours?|minutes?|days?|age){_UNIT}"
TIME = rf"(\w+ )?{PLAIN_TIME}"
MOSTLY = 0.9  # of the steps: the reader then names the faults in the rest
EARLY = 0.25  # of a typical record
CLEARLY_LESS = 0.7  # of a spread
FEWEST_FAILURES = 6  # whose spreads can be compared


@dataclass(frozen=True)
class Clock:
    """How a column of numbers or dates moves through each asset's rows.

    Args:
        rising: the share of its steps that go up, in the order of the files.
        falling: the share that go down.
        is_regular: most steps between its sorted values are equal.
        is_distinct: few of those steps are zero.
        from_zero: an asset's least value is small beside its span.
    """

    name: str
    is_date: bool
    rising: float
    falling: float
    is_regular: bool
    is_distinct: bool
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
        if not tells and (rising < MOSTLY or _counts_rows(survey, values)):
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
            Clock(name, is_date, rising, falling, bool(is_regular), bool(is_distinct), bool(from_zero))
        )
    return sorted(
        clocks,
        key=lambda own: (
            not own.is_good,
            not own.is_distinct,
            not own.tells,
            own.rising < MOSTLY and not own.is_date,
        ),
    )


def _counts_rows(survey: Survey, values: Floats) -> bool:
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
    rising = [own.name for own in clocks if own.rising >= MOSTLY]
    time = survey.find(given.time) if given.time else None
    spans = [
        pair for pair in permutations(rising, 2) if time in (None, pair[0]) and _are_spans(survey, *pair)
    ]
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
        is_daily = (survey.tables[0].spelling.form.dates or "%H").count("%") == 3 or survey.tables[
            0
        ].spelling.form.dates == "%Y%m"
        data["time_unit"] = given.time_unit or ("days" if is_daily else "hours")
    return data


def _are_spans(survey: Survey, start: str, stop: str) -> bool:
    starts, stops = survey.numbers[start], survey.numbers[stop]
    meet = survey.assets.pairs(stops)[0] == survey.assets.pairs(starts)[1]
    return bool(np.mean(stops > starts) >= MOSTLY and meet.mean() >= 0.5)


def _likeliest(survey: Survey, clocks: list[Clock]) -> str | None:
    """None says that the rows of each asset's file are its steps."""
    good = [own for own in clocks if own.is_good]
    rising = [own for own in clocks if own.rising == 1]
    if good and not good[0].is_date and good[0].falling >= MOSTLY and rising:
        doubtful = [good[0], rising[0]]  # One of them counts down to the failure.
    elif good:
        return good[0].name
    elif len(rising) == 1 and rising[0].from_zero and not survey.tables[0].part:
        return rising[0].name
    else:
        doubtful = rising or [own for own in clocks if is_named(own.name, PLAIN_TIME)]
    if not doubtful and survey.tables[0].part:
        return None
    which = (
        f"{' or '.join(repr(own.name) for own in doubtful[:3])} may be"
        if doubtful
        else "no column looks like"
    )
    raise survey.tables[0].header_error(
        f"{which} the time: give it with --time, or --count-rows if each row is one step"
    )


def age_column(survey: Survey, data: dict[str, Any], given: Given) -> dict[str, str]:
    """A column beside the time that keeps its pace, and starts at another value for each asset."""
    if given.whole_histories or data["time"] not in survey.numbers:
        return {}
    groups, times = survey.assets, survey.numbers[data["time"]]
    units = {"": 1.0}
    if "time_unit" in data:
        units = {given.time_unit: MICROSECONDS.get(given.time_unit, 1.0)} if given.time_unit else MICROSECONDS
    spans = groups.reduce(np.fmax, times) - groups.reduce(np.fmin, times)
    for name, values in survey.numbers.items():
        is_candidate = is_named(name, TIME) and name not in (data["time"], data.get("stop"), *survey.dates)
        if not (is_candidate or name == given.age):
            continue
        first = groups.reduce(np.fmin, values)
        grown = groups.reduce(np.fmax, values) - first
        for unit, length in units.items():
            keeps_pace = grown.any() and np.allclose(grown, spans / length, rtol=0.05, atol=0.5)
            if keeps_pace and (
                name == given.age or np.nanmax(first) - np.nanmin(first) > EARLY * np.median(grown)
            ):
                return {"age": name} | ({"time_unit": unit} if unit else {})
    return {}


def time_is_age(time: str, fleets: Mapping[str, Sequence[Asset]], scales: Mapping[str, float]) -> bool:
    """Whether a column of numbers is each asset's age. If records start apart, it may be a calendar too."""
    firsts = [(asset.lives[0], scales.get(name, 1)) for name, fleet in fleets.items() for asset in fleet]
    starts, lengths, failed = np.array(
        [(life.stamps[0] * scale, life.life, life.failed) for life, scale in firsts]
    ).T
    early = EARLY * np.median(lengths)
    if np.ptp(starts) <= early or not 0 <= starts.min() <= 10 * lengths.max():
        return False
    if is_named(time, rf"(\w+ )?age{_UNIT}"):
        return True
    # On a calendar the lengths of the failed assets' records are alike, and by age their ends are.
    if (failed := failed > 0).sum() >= FEWEST_FAILURES:
        of_lengths, of_ends = lengths[failed].std(), (starts + lengths)[failed].std()
        if min(of_lengths, of_ends) < CLEARLY_LESS * max(of_lengths, of_ends):
            return bool(of_ends < of_lengths)
    if np.quantile(starts, MOSTLY) <= early:
        return True
    raise InputError(
        f"the records start at {time!r} {starts.min():g} to {starts.max():g}: "
        f"give --age '{time}' if that is an "
        "asset's age, or --whole-histories if each was new on its first row"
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
