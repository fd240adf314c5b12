"""Which column names the asset, which numbers are dates, and whether a table is in long format."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.names import LABEL, key, label_key
from securefed.rul.data.table import MAX_COLUMNS, Sheet
from securefed.rul.data.timestamps import COMPACT, holds_timestamps, writes_dates
from securefed.rul.drafting.clocks import clocks_of
from securefed.rul.drafting.failures import FAILURE_WORDS
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.inputs import REGIME
from securefed.rul.drafting.sites import Site
from securefed.rul.drafting.survey import Groups, Survey, is_named

_NUMBER = r"[ -]?(id|no\.?|nr\.?|num|number|name|#)"
ASSET = rf"(unit|asset|engine|device|dut|machine|serial|equipment|component|cell|bearing|pump)({_NUMBER})?|id"
PATTERNS = (*COMPACT, "%Y%m%d%H", "%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y", "%Y%m")
FEWEST_DATES = 8  # different numbers, before they count as dates by a pattern other than the usual ones
MOST_LONG_NUMBERS = 5  # columns of numbers in a long table


def asset_column(table: Sheet) -> str:
    """A column whose values repeat and whose name tells, or else one of the first three with runs
    of names.
    """
    names = [name for name in table.names if key(name) not in ("", LABEL)]
    telling = [name for name in names if is_named(name, ASSET)]
    if not table.part:
        telling += [name for name in names if is_named(name, r".* (id|serial)")]
    repeating = [name for name in telling if cells.few_labels(table, name, max(len(table.rows) - 1, 1))]
    if repeating or table.part:
        return (repeating or ["asset"])[0]
    for name in names[:3]:
        if not holds_timestamps(table, name) and (
            found := cells.few_labels(table, name, len(table.rows) // 3)
        ):
            codes, texts = found
            fractional = any(re.fullmatch(r"-?\d+\.\d+", label_key(text)) for text in texts[:100])
            if not fractional and 3 * (1 + np.count_nonzero(np.diff(codes))) <= len(codes):
                return name
    if telling:
        return telling[0]
    raise table.header_error("no column looks like the asset's name: give it with --asset")


def declare_compact_dates(site: Site, asset: str, notes: list[str]) -> None:
    """Give the site's form the pattern of any column whose numbers are all dates, and change within
    an asset.
    """
    first = site.sheets[0]
    for name in filter(None, first.names) if not site.spelling.form.dates else ():
        head = cells.few_labels(first.head(20), name, 20)
        if (
            key(name) == key(asset)
            or not head
            or not all(re.fullmatch(r"\d{5,14}", text) for text in head[1])
        ):
            continue
        try:
            values = np.concatenate([next(cells.numbers(table, [name])) for table in site.sheets])
        except InputError:
            continue
        values = pd.unique(values[~np.isnan(values)])
        fitting = [
            own
            for own in PATTERNS
            if (own in COMPACT or len(values) >= FEWEST_DATES) and writes_dates(values, own)
        ]
        if fitting and fitting[0] in COMPACT:
            fitting = fitting[:1]
        if len(fitting) > 1 and len(head[1]) > 1:
            raise first.header_error(
                f"column {name!r} may hold dates: give --dates {' or '.join(fitting)}, or none if it does not"
            )
        if len(fitting) == 1:
            site.declare(dates=fitting[0])
            notes.append(f"the numbers in {name!r} are dates, written as {fitting[0]}")
            return


def long_format(tables: Sequence[Sheet], asset: str, given: Given) -> tuple[str, str, str] | None:
    """If one site's `tables` are in long format, the columns with the time, a sensor's name and its
    reading.
    """
    first = tables[0]
    names = [name for name in first.names if key(name) not in ("", key(asset))]
    numeric = [name for name in names if cells.share_of_numbers(first, name) >= 0.5]
    words = [name for name in names if name not in numeric and cells.holds_words(first, name)]
    if given.long:
        if not all(name in first for name in given.long):
            return None
    elif len(numeric) > MOST_LONG_NUMBERS or not words:
        return None
    survey = Survey([tables], asset)
    survey.check_dates()
    for name in [survey.find(given.long[0])] if given.long else words:
        found = survey.labels(name, MAX_COLUMNS) if name in survey.names else None
        if found is None or (not given.long and ("" in found[1] or survey.assets.holds_constant(found[0]))):
            continue
        sensors = Groups.of(survey.asset * len(found[1]) + found[0])
        clocks = [
            own.name
            for own in clocks_of(survey, sensors)
            if own.is_distinct and (key(own.name) == key(given.time) if given.time else own.is_good)
        ]
        if given.long and given.time:
            clocks = [given.time]
        if given.long and clocks:
            return clocks[0], given.long[0], given.long[1]
        values = [
            own
            for own, numbers in survey.numbers.items()
            if own not in (*clocks, *survey.dates)
            and not sensors.holds_constant(numbers)
            and not survey.labels(own, 3)
        ]
        if not clocks or len(values) != 1 or clocks[0] not in survey.numbers:
            continue
        in_time = Groups.of(survey.asset, survey.numbers[clocks[0]])
        if np.mean(np.equal(*in_time.pairs(survey.numbers[clocks[0]]))) > 0.2:
            return clocks[0], name, values[0]
        is_regime = is_named(name, REGIME) or key(name) in map(key, given.regime)
        is_state = bool(FAILURE_WORDS & set(map(label_key, found[1])))
        if not (is_regime or is_state) and np.mean(np.not_equal(*in_time.pairs(found[0]))) > 0.2:
            raise survey.doubt(
                name,
                f"may name the sensor whose reading is in {values[0]!r}: give --long '{name},{values[0]}', "
                f"or --regime '{name}' if it is an operating condition",
            )
    if given.long:
        raise first.header_error("no column looks like the time: give it with --time")
    return None
