"""Dates that are written as numbers, or apart from their time of day."""

import re
from collections.abc import Collection

import numpy as np

from securefed.rul.data import cells
from securefed.rul.data.names import key
from securefed.rul.data.timestamps import COMPACT, holds_timestamps, writes_dates
from securefed.rul.drafting.sites import Site
from securefed.rul.site_tables import ISO_WEEKS

PATTERNS = (*COMPACT, "%Y%m%d%H", "%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y", "%Y%m", "%Y%j", ISO_WEEKS)
DIGITS = r"\d{5,14}(\.0+)?|\d\d?(\W\d{3}){2}"  # also as a spreadsheet shows a number
CLOCK = r"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?"
NOT_MIDNIGHT = r"(?<![\d:])(?!00:00(:00(\.0+)?)?$)\d\d?:\d\d"
FEWEST_DATES = 8  # different numbers, before they count as dates by a pattern other than the usual ones


def declare_clock(site: Site, notes: list[str]) -> str | None:
    """Put a column with the time of day into the site's form. Gives the column with its dates."""
    head = site.sheets[0].head(100)
    columns = {name: found[1] for name in head.names if name and (found := cells.few_labels(head, name, 100))}
    clocks = [name for name, texts in columns.items() if all(re.fullmatch(CLOCK, text) for text in texts)]
    dates = [name for name in columns if holds_timestamps(head, name)]
    if len(clocks) != 1 or len(dates) != 1:
        return None
    if any(re.search(NOT_MIDNIGHT, text) for text in columns[dates[0]]):
        return None
    site.declare(clock=clocks[0])
    notes.append(f"{clocks[0]!r} has the time of day for {dates[0]!r}")
    return dates[0]


def declare_compact_dates(site: Site, asset: str, notes: list[str]) -> None:
    """Put the pattern of a column whose numbers are all dates into the site's form."""
    first = site.sheets[0]
    for name in first.names:
        if site.spelling.form.dates:
            return
        head = cells.few_labels(first.head(20), name, 20) if key(name) not in ("", key(asset)) else None
        if not head or not _patterns(head[1]):
            continue
        texts = {text for table in site.sheets if name in table for text in cells.labels(table, name)[1]} - {
            ""
        }
        fitting = _patterns(texts)
        if fitting and fitting[0] in COMPACT:
            fitting = fitting[:1]
        elif not fitting or len(texts) < FEWEST_DATES:
            continue
        if len(fitting) > 1:
            raise first.header_error(
                f"column {name!r} may hold dates: give --dates {' or '.join(fitting)}, or none if it does not"
            )
        site.declare(dates=fitting[0])
        notes.append(f"the numbers in {name!r} are dates, written as {fitting[0]}")


def _patterns(texts: Collection[str]) -> list[str]:
    """The patterns by which all these `texts` are dates."""
    if not all(re.fullmatch(DIGITS, text) for text in texts):
        return []
    numbers = np.array([re.sub(r"\.0+$|\W", "", text) for text in texts], float)
    return [pattern for pattern in PATTERNS if writes_dates(numbers, pattern)]
