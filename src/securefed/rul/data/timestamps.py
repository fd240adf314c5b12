"""A column of dates and times, in the spellings of programs and spreadsheets."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from securefed.rul.data.table import Sheet, is_text

MICROSECONDS = {"seconds": 1e6, "minutes": 6e7, "hours": 3.6e9, "days": 8.64e10}

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_SHORT_YEAR = r"^(\d\d?[/.]\d\d?[/.])(\d\d)\b"
_NAMED = rf"^([a-z]+,? )?(\d\d?[-. ]+{_MONTH}[-, ]+(\d\d|\d{{4}})|{_MONTH} \d\d?,? \d{{4}})"
_ZONE = r" ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)"
_CLOCK = r"[t, ]+\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?"
_TIMESTAMP = rf"({_YEAR_FIRST}|{_YEAR_LAST}|{_SHORT_YEAR}|{_NAMED})({_CLOCK}({_ZONE})?)?$"


def _matches(cells: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True))


def holds_timestamps(table: Sheet, name: str) -> bool:
    """Whether column `name` holds dates: by its type, or in at least half of its first 100 cells."""
    column = table[name]
    if is_text(column):
        return bool(_matches(column[:100], _TIMESTAMP).mean() >= 0.5)
    return bool(pa.types.is_timestamp(column.type) or pa.types.is_date(column.type))


def timestamps(table: Sheet, name: str) -> NDArray[np.datetime64]:
    """The column in microseconds, and in UTC where it gives time zones."""
    column = table[name]
    if not holds_timestamps(table, name):
        cause = "is not a date and time; for a column of numbers, leave data.time_unit out"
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
    cells = pc.replace_substring_regex(_year_first(table, name), _YEAR_FIRST, r"\1-\2-\3")
    texts = pc.replace_substring_regex(cells, r"(:\d\d),(\d)", r"\1.\2").to_pandas()
    times = pd.Series(pd.NaT, texts.index, "datetime64[ns, UTC]")
    for spelling in ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "mixed"):  # the last is slow
        left = times.isna()
        times[left] = pd.to_datetime(texts[left], format=spelling, utc=True, errors="coerce")
    # pandas would swap day and month sooner than fail.
    table.refuse(times.isna().to_numpy() | _matches(cells, r"^\d{4}-(1[3-9]|[2-9]\d)"), name, not_a_time)
    return np.asarray(times.dt.tz_localize(None), "datetime64[us]")


def _year_first(table: Sheet, name: str) -> Any:
    """The column with 31/12/24 and 12/31/2024 as 2024-12-31."""
    cells = pc.replace_substring_regex(table[name], _SHORT_YEAR, r"\1@\2")
    cells = pc.replace_substring(pc.replace_substring_regex(cells, r"@([7-9])", r"19\1"), "@", "20")
    over_12 = r"(1[3-9]|[23]\d)"
    day_first = _matches(cells, rf"^({over_12}[-/]|\d\d?\.)").any()  # nobody writes month.day.year
    if not day_first and not _matches(cells, rf"^\d\d?[-/]{over_12}[-/]").any():
        cause = "may have the day or the month first: write dates as 2024-12-31"
        table.refuse(_matches(cells, _YEAR_LAST), name, cause)
    return pc.replace_substring_regex(cells, _YEAR_LAST, r"\3-\2-\1" if day_first else r"\3-\1-\2")
