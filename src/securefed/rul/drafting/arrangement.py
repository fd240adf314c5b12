"""Which column names the asset, which numbers are dates, and whether a table is in long format."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.names import LABEL, key, label_key
from securefed.rul.data.table import MAX_COLUMNS, Sheet
from securefed.rul.data.timestamps import COMPACT, holds_timestamps, writes_dates
from securefed.rul.drafting.clocks import clocks_of
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.inputs import REGIME
from securefed.rul.drafting.sites import Site
from securefed.rul.drafting.survey import Floats, Groups, Survey, is_named
from securefed.rul.drafting.suspects import FAILURE_WORDS
from securefed.rul.site_tables import ISO_WEEKS

_NUMBER = r"[ -]?(id|no\.?|nr\.?|num|number|name|#)"
ASSET = rf"(unit|asset|engine|device|dut|machine|serial|equipment|component|cell|bearing|pump)({_NUMBER})?|id"
PATTERNS = (*COMPACT, "%Y%m%d%H", "%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y", "%Y%m", "%Y%j", ISO_WEEKS)
CLOCK = r"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?"
FEWEST_DATES = 8  # different numbers, before they count as dates by a pattern other than the usual ones
MOST_TAGS = 25  # numbered sensors in a long table, for `init` to see them
MOST_LONG_NUMBERS = 5  # columns of numbers in a long table


def asset_column(tables: Sequence[Sheet]) -> str:
    """A column whose name tells and whose values repeat, or else an early one with runs of names.

    Where the `tables` are parts of one source and have none, it is "asset", and the parts name the assets.
    """
    table = tables[0]
    names = [name for name in table.names if key(name) not in ("", LABEL)]
    telling = [name for name in names if is_named(name, ASSET) and not _holds_units(table, name)]
    telling += [name for name in names if is_named(name, r".* (id|serial)")]
    if repeating := [name for name in telling if cells.few_labels(table, name, max(len(table.rows) - 1, 1))]:
        return repeating[0]
    if table.part:
        return _asset_column_of_parts(tables, names)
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


def _holds_units(table: Sheet, name: str) -> bool:
    """In a long table, a late column `unit` has the sensors' units."""
    found = cells.few_labels(table, name, 30) if key(name) == "unit" and table.place(name) > 2 else None
    return found is not None and not any(re.search(r"\d", text) for text in found[1])


def _asset_column_of_parts(tables: Sequence[Sheet], names: list[str]) -> str:
    """A file or sheet may hold several assets, or one run of an asset, which must stay one privacy unit."""
    table = tables[0]
    for name in names[:2]:
        found = cells.few_labels(table, name, len(table.rows) // 3)
        if not found or is_named(name, REGIME) or holds_timestamps(table, name) or "" in found[1]:
            continue
        has_runs = 1 < len(found[1]) == 1 + np.count_nonzero(np.diff(found[0]))
        firsts = [str(own[name][0]) for own in tables if name in own]
        is_shared = len(found[1]) == 1 and 1 < len(set(firsts)) < len(firsts)
        is_words = cells.share_of_numbers(table, name) == 0 and not FAILURE_WORDS & set(
            map(label_key, found[1])
        )
        if (is_words or name == names[0]) and (
            has_runs or is_shared or (is_words and name == names[0] and len(found[1]) > 1)
        ):
            if has_runs and ", sheet " in table.source:
                return name
            raise table.header_error(
                f"column {name!r} may name the assets: give --asset '{name}', "
                "or --asset file if each file or sheet is one"
            )
    return "asset"


def declare_clock(site: Site, notes: list[str]) -> str | None:
    """Give the site's form a column with the time of day, if it has one beside one of dates, which
    it gives.
    """
    head = site.sheets[0].head(100)
    columns = {
        name: found[1] for name in filter(None, head.names) if (found := cells.few_labels(head, name, 100))
    }
    clocks = [name for name, texts in columns.items() if all(re.fullmatch(CLOCK, text) for text in texts)]
    dates = [name for name in columns if holds_timestamps(head, name)]
    if (
        len(clocks) != 1
        or len(dates) != 1
        or any(re.search(r"\d:(?!00(:00)?(\.0+)?$)", text) for text in columns[dates[0]])
    ):
        return None
    site.declare(clock=clocks[0])
    notes.append(f"{clocks[0]!r} has the time of day for {dates[0]!r}")
    return dates[0]


def check_one_row_assets(survey: Survey) -> None:
    """Refuse an asset of one row that holds the sums of the asset before it, or those or the means
    of its site.
    """
    groups, names = survey.assets, [name for own in survey.asset_names for name in own]
    lengths, site = np.diff(groups.starts, append=len(groups.order)), survey.site[groups.order[groups.starts]]
    matches = np.zeros(len(lengths), int)
    for name, values in survey.numbers.items() if (lengths == 1).any() else ():
        if name not in survey.dates:
            sums = groups.reduce(np.add, np.nan_to_num(values))
            others = np.bincount(site, sums)[site] - sums
            is_sum = np.isclose(sums, others, rtol=1e-4) | np.isclose(
                sums, np.roll(sums * (lengths > 2), 1), rtol=1e-4
            )
            is_sum &= np.abs(sums) > np.quantile(np.abs(np.nan_to_num(values)), 0.9)
            is_mean = np.abs(
                sums - others / np.maximum(np.bincount(survey.site)[site] - 1, 1)
            ) < 0.005 * np.nanstd(values)
            matches += (is_sum | is_mean) & (lengths == 1) & (sums != 0)
    if matches.max() > max(1, len(survey.numbers) / 2):
        raise InputError(
            f"the row {names[matches.argmax()]!r} holds the sums or the means of other rows: delete it, "
            "or call it Total"
        )


def _digits(texts: Iterable[str]) -> Floats:
    return np.array([re.sub(r"\.0+$|\W", "", text) for text in texts], float)


def declare_compact_dates(site: Site, asset: str, notes: list[str]) -> None:
    """Give the site's form the pattern of any column whose numbers are all dates."""
    first = site.sheets[0]
    for name in filter(None, first.names) if not site.spelling.form.dates else ():
        head = cells.few_labels(first.head(20), name, 20)
        if (
            key(name) == key(asset)
            or not head
            or not all(re.fullmatch(r"\d{5,14}(\.0+)?|\d\d?(\W\d{3}){2}", text) for text in head[1])
        ):
            continue
        if not any(writes_dates(_digits(head[1]), own) for own in PATTERNS):
            continue
        try:
            texts = {text for table in site.sheets for text in cells.labels(table, name)[1] if text}
            values = _digits(texts)
        except ValueError:  # as an `InputError` is too
            continue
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


def _holds_tags(table: Sheet, name: str) -> bool:
    """Whether a column has a few whole numbers, and is no switch."""
    texts = (cells.few_labels(table, name, MOST_TAGS) or (None, []))[1]
    return all(map(str.isdigit, texts)) and bool(set(texts) - {"0", "1"}) and len(texts) > 1


def long_format(tables: Sequence[Sheet], asset: str, given: Given) -> tuple[str, str, str] | None:
    """If one site's `tables` are in long format, the columns with the time, a sensor's name and its
    reading.
    """
    first = tables[0]
    names = [name for name in first.names if key(name) not in ("", key(asset))]
    numeric = [name for name in names if cells.share_of_numbers(first, name) >= 0.5]
    words = [name for name in names if name not in numeric and cells.holds_words(first, name)]
    # Sensors may be numbered too.
    tags = [name for name in numeric if len(numeric) <= MOST_LONG_NUMBERS and _holds_tags(first, name)]
    if given.long:
        if not all(name in first for name in given.long):
            return None
    elif len(numeric) > MOST_LONG_NUMBERS or not (words or tags):
        return None
    survey = Survey([tables], asset)
    survey.check_dates()
    for name in [survey.find(given.long[0])] if given.long else words + tags:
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
            if own not in (name, *clocks, *survey.dates)
            and not sensors.holds_constant(numbers)
            and not survey.labels(own, 3)
        ]
        if not clocks or len(values) != 1 or clocks[0] not in survey.numbers:
            continue
        in_time = Groups.of(survey.asset, survey.numbers[clocks[0]])
        if name in words and np.mean(np.equal(*in_time.pairs(survey.numbers[clocks[0]]))) > 0.2:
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
