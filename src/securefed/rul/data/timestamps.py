"""A column of dates and times, in the spellings of programs and spreadsheets."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from securefed.rul.data import cells
from securefed.rul.data.spelling import Undecided
from securefed.rul.data.table import Sheet, is_text
from securefed.rul.site_tables import DAY_FIRST, ISO_WEEKS, MONTH_FIRST

MICROSECONDS = {"seconds": 1e6, "minutes": 6e7, "hours": 3.6e9, "days": 8.64e10}
COMPACT = ("%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S")  # numbers that can hardly be anything but dates
YEARS = (1970, 2069)  # of a number that counts as a date

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_SHORT_YEAR = r"^(\d\d?[/.]\d\d?[/.])(\d\d)\b"
_NAMED = rf"^([a-z]+,? )?(\d\d?[-. ]+{_MONTH}[-, ]+(\d\d|\d{{4}})|{_MONTH} \d\d?,? \d{{4}})"
_ZONE = r" ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)"
_CLOCK = r"[t, ]+\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?"
_TIMESTAMP = rf"({_YEAR_FIRST}|{_YEAR_LAST}|{_SHORT_YEAR}|{_NAMED})({_CLOCK}({_ZONE})?)?$"


def _matches(texts: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern, ignore_case=True))


def _width(pattern: str) -> int:
    return len(datetime(2024, 12, 31).strftime(pattern))


def _by_pattern(texts: Sequence[str], pattern: str) -> NDArray[np.datetime64]:
    """NaT for a text that does not fit. A number may have lost its leading zero."""
    series = pd.Series(texts, dtype=str)
    if is_digits := datetime(2024, 12, 31).strftime(pattern).isdigit():
        series = series.str.replace(
            r"\.0+$|[ ,.'\xa0\u202f]", "", regex=True
        )  # as a spreadsheet shows numbers
        series = series.where(series.str.len().between(_width(pattern) - 1, _width(pattern)), "").str.zfill(
            _width(pattern)
        )
    if pattern == ISO_WEEKS:
        series, pattern = series + "1", pattern + "%u"
    times = pd.to_datetime(series, format=pattern, errors="coerce", utc=True).dt.tz_localize(None)
    return np.asarray(times.where(times.dt.year.between(*YEARS)) if is_digits else times, "datetime64[us]")


def writes_dates(numbers: NDArray[Any], pattern: str) -> bool:
    """Whether all these `numbers` are dates, written by this `pattern` without separators."""
    if not len(numbers) or not 10 ** (_width(pattern) - 2) <= numbers.min() <= numbers.max() < 10 ** _width(
        pattern
    ):
        return False
    return all(
        (own == np.floor(own)).all()
        and not np.isnat(_by_pattern(pd.unique(own).astype(np.int64).astype(str).tolist(), pattern)).any()
        for own in (numbers[:1000], numbers)
    )


def _pattern(table: Sheet, name: str, others: Sequence[str] = ()) -> str | None:
    """The site's pattern for dates or else the first of the `others`, if it fits the column's first cells."""
    declared = table.spelling.form.dates or ""
    if patterns := [declared] * ("%" in declared) + list(others):
        texts = [text for text in cells.labels(table.head(100), name)[1] if text]
        return next(
            (own for own in patterns if texts and np.isnat(_by_pattern(texts, own)).mean() <= 0.5), None
        )
    return None


def _spells_timestamps(column: Any) -> bool:
    if is_text(column):
        head = column[:10_000].filter(pc.invert(cells.is_gap(column[:10_000])))[:100]
        return bool(len(head) and _matches(head, _TIMESTAMP).mean() >= 0.5)
    return bool(pa.types.is_timestamp(column.type) or pa.types.is_date(column.type))


def holds_timestamps(table: Sheet, name: str) -> bool:
    """Whether column `name` holds dates: by its type, or in at least half of its first 100 filled cells."""
    return _spells_timestamps(table[name]) or (
        not cells.holds_words(table, name) and _pattern(table, name) is not None
    )


def are_whole_days(times: NDArray[np.datetime64]) -> bool:
    """Whether all these `times` are at midnight."""
    return bool(((times == times.astype("datetime64[D]")) | np.isnat(times)).all())


def with_whole_days[Log](
    logs: Mapping[Log, NDArray[np.datetime64]], readings: NDArray[np.datetime64]
) -> list[Log]:
    """Those of the `logs` that give no time of day, if the `readings` or another log give one."""
    days = [name for name, times in logs.items() if are_whole_days(times)]
    return days if days and (len(days) < len(logs) or not are_whole_days(readings)) else []


def gives_zones(table: Sheet, name: str) -> bool:
    """Whether a column of timestamps has time zones."""
    column = table[name]
    if is_text(column):
        return bool(_matches(column[:100], f"{_CLOCK}{_ZONE}$").any())
    return bool(pa.types.is_timestamp(column.type) and column.type.tz)


def timestamps(table: Sheet, name: str, *, allow_gaps: bool = False) -> NDArray[np.datetime64]:
    """The column in microseconds, and in UTC where it gives time zones. A gap that is allowed is NaT."""
    column = table[name]
    if allow_gaps and (gaps := np.asarray(cells.is_gap(column))).any():
        times = np.full(len(gaps), np.datetime64("NaT", "us"))
        times[~gaps] = timestamps(table.only(~gaps), name) if not gaps.all() else []
        return times
    is_spelled = _spells_timestamps(column)
    if (is_text(column) or not is_spelled) and (
        pattern := _pattern(table, name, () if is_spelled else COMPACT)
    ):
        codes, texts = cells.labels(table, name)
        times = _by_pattern(texts, pattern)[codes]
        table.refuse(np.isnat(times), name, f"is not a date as {pattern} writes it")
        return times
    if not is_spelled:
        cause = (
            "is not a date and time: give its pattern as dates in the form, "
            "or for numbers leave data.time_unit out"
        )
        table.refuse(~_matches(column[:100], _TIMESTAMP) if is_text(column) else [True], name, cause)
    if not is_text(column):
        table.refuse(pc.is_null(column), name, "is not a time")
        return np.asarray(pc.cast(column, pa.timestamp("us"), safe=False))
    for iso in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            pc.cast(column[:100], iso)
            return np.asarray(pc.cast(column, iso))
        except pa.ArrowInvalid:
            continue

    not_a_time = "is not a date and time, such as 2024-12-31 23:59"
    table.refuse(~_matches(column, _TIMESTAMP), name, not_a_time)
    zoned = _matches(column, f"{_CLOCK}{_ZONE}$")
    table.refuse(zoned != zoned[0], name, "and the first time should both give a time zone, or neither")
    dashed = pc.replace_substring_regex(_year_first(table, name), _YEAR_FIRST, r"\1-\2-\3")
    written = pc.replace_substring_regex(dashed, r"(:\d\d),(\d)", r"\1.\2").to_pandas()
    found = pd.Series(pd.NaT, written.index, "datetime64[ns, UTC]")
    for spelling in ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "mixed"):  # the last is slow
        left = found.isna()
        found[left] = pd.to_datetime(written[left], format=spelling, utc=True, errors="coerce")
    # pandas would swap day and month sooner than fail.
    table.refuse(found.isna().to_numpy() | _matches(dashed, r"^\d{4}-(1[3-9]|[2-9]\d)"), name, not_a_time)
    return np.asarray(found.dt.tz_localize(None), "datetime64[us]")


def _year_first(table: Sheet, name: str) -> Any:
    """The column with 31/12/24 and 12/31/2024 as 2024-12-31."""
    texts = pc.replace_substring_regex(table[name], _SHORT_YEAR, r"\1@\2")
    texts = pc.replace_substring(pc.replace_substring_regex(texts, r"@([7-9])", r"19\1"), "@", "20")
    over_12, order = r"(1[3-9]|[23]\d)", None
    if _matches(texts, rf"^({over_12}[-/]|\d\d?\.)").any():  # nobody writes month.day.year
        order = DAY_FIRST
    elif _matches(texts, rf"^\d\d?[-/]{over_12}[-/]").any():
        order = MONTH_FIRST
    if order:
        table.spelling.show("dates", order, table.source)
    elif (order := table.spelling.settled("dates")) not in (DAY_FIRST, MONTH_FIRST):
        cause = (
            f"may have the day or the month first: give --dates {DAY_FIRST} or {MONTH_FIRST}, "
            "or dates in the form"
        )
        table.refuse(_matches(texts, _YEAR_LAST), name, cause, Undecided)
    return pc.replace_substring_regex(texts, _YEAR_LAST, r"\3-\2-\1" if order == DAY_FIRST else r"\3-\1-\2")
