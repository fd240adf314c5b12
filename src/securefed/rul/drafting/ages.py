"""Whether a column tells an asset's age, so that its record may start in mid-life."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from securefed.errors import InputError
from securefed.rul.data.timestamps import MICROSECONDS
from securefed.rul.drafting.clocks import AGE, EARLY, MOSTLY, TIME, counts_rows
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.survey import Survey, is_named
from securefed.rul.fleet import Asset

CLEARLY_LESS = 0.7  # of a spread
FEWEST_FAILURES = 6  # whose spreads can be compared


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
        # Beside a count of cycles, any other clock may be a calendar.
        is_clock = is_named(name, TIME) or ("time_unit" in data and not counts_rows(survey, values))
        is_candidate = is_clock and name not in (data["time"], data.get("stop"), *survey.dates)
        if not (is_candidate or name == given.age):
            continue
        first = groups.reduce(np.fmin, values)
        grown = groups.reduce(np.fmax, values) - first
        for unit, length in units.items():
            keeps_pace = grown.any() and np.allclose(grown, spans / length, rtol=0.05, atol=0.5)
            if name == given.age:  # It may start again with each life.
                steps, passed = (np.subtract(*groups.pairs(own)) for own in (values, times))
                keeps_pace |= np.mean(np.isclose(steps, passed / length, rtol=0.05)) >= MOSTLY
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
    if is_named(time, AGE):
        return True
    # On a calendar the lengths of the failed assets' records are alike, and by age their ends are.
    if (failed := failed > 0).sum() >= FEWEST_FAILURES:
        of_lengths, of_ends = lengths[failed].std(), (starts + lengths)[failed].std()
        if min(of_lengths, of_ends) < CLEARLY_LESS * max(of_lengths, of_ends):
            return bool(of_ends < of_lengths)
    if np.quantile(starts, MOSTLY) <= early:
        return True
    raise InputError(
        f"the records start at {time!r} {starts.min():g} to {starts.max():g}: give --age '{time}' if that "
        "is an asset's age, or --whole-histories if each was new on its first row"
    )
