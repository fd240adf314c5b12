"""Whether a table has a row for each sensor's reading, and not a column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from securefed.rul.data import cells
from securefed.rul.data.names import key, label_key
from securefed.rul.data.table import MAX_COLUMNS, Sheet
from securefed.rul.drafting.clocks import clocks_of
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.inputs import REGIME
from securefed.rul.drafting.survey import Groups, Labels, Survey, is_named
from securefed.rul.drafting.suspects import FAILURE_WORDS

MOST_NUMBERS = 5  # columns of numbers in a long table
MOST_TAGS = 25  # numbered sensors in a long table, for `init` to see them
OFTEN = 0.2  # of the steps between rows


class Long(NamedTuple):
    """The columns of a long table: the `time`, the name of a `sensor` and its `reading`."""

    time: str
    sensor: str
    reading: str


def long_format(tables: Sequence[Sheet], asset: str, given: Given) -> Long | None:
    """The columns of one site's `tables`, if they are in long format."""
    first = tables[0]
    if given.long:
        return _as_given(tables, asset, given) if all(name in first for name in given.long) else None
    names = [name for name in first.names if key(name) not in ("", key(asset))]
    numeric = [name for name in names if cells.share_of_numbers(first, name) >= 0.5]
    if len(numeric) > MOST_NUMBERS:
        return None
    words = [name for name in names if name not in numeric and cells.holds_words(first, name)]
    if not (candidates := words + [name for name in numeric if _holds_tags(first, name)]):
        return None
    survey = Survey([tables], asset)
    survey.check_dates()
    for name in filter(survey.names.__contains__, candidates):
        labels = survey.labels(name, MAX_COLUMNS)
        if labels is None or "" in labels[1] or survey.assets.holds_constant(labels[0]):
            continue
        sensors = _by_sensor(survey, labels)
        times = _times(survey, sensors, given)
        readings = [
            own
            for own, numbers in survey.numbers.items()
            if own not in (name, *times, *survey.dates)
            and not (sensors.holds_constant(numbers) or survey.labels(own, 3))
        ]
        if not times or len(readings) != 1:
            continue
        in_time = Groups.of(survey.asset, time := survey.numbers[times[0]])
        if name in words and np.equal(*in_time.pairs(time)).mean() > OFTEN:
            return Long(times[0], name, readings[0])
        is_regime = is_named(name, REGIME) or key(name) in map(key, given.regime)
        is_state = bool(FAILURE_WORDS & set(map(label_key, labels[1])))
        if not (is_regime or is_state) and np.not_equal(*in_time.pairs(labels[0])).mean() > OFTEN:
            raise survey.doubt(
                name,
                f"may name the sensor whose reading is in {readings[0]!r}: give --long "
                f"'{name},{readings[0]}', or --regime '{name}' if it is an operating condition",
            )
    return None


def _as_given(tables: Sequence[Sheet], asset: str, given: Given) -> Long:
    if given.time:
        return Long(given.time, *given.long)
    survey = Survey([tables], asset, unread=given.long)
    survey.check_dates()
    labels = survey.labels(survey.find(given.long[0]), MAX_COLUMNS)
    if not labels or not (times := _times(survey, _by_sensor(survey, labels), given)):
        raise tables[0].header_error("no column looks like the time: give it with --time")
    return Long(times[0], *given.long)


def _holds_tags(table: Sheet, name: str) -> bool:
    """Whether a column has a few whole numbers, and is no switch."""
    texts = cells.few_values(table, name, MOST_TAGS)
    return len(texts) > 1 and all(map(str.isdigit, texts)) and bool(set(texts) - {"0", "1"})


def _by_sensor(survey: Survey, labels: Labels) -> Groups:
    return Groups.of(survey.asset * len(labels[1]) + labels[0])


def _times(survey: Survey, sensors: Groups, given: Given) -> list[str]:
    """The columns that could be the time of each of the `sensors`' readings."""
    clocks = [own for own in clocks_of(survey, sensors) if own.is_distinct]
    return [own.name for own in clocks if (key(own.name) == key(given.time) if given.time else own.is_good)]
