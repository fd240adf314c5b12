"""Failures, repairs, events and attributes from tables of their own, joined to the readings' assets."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.columns import MARKS, Columns, input_columns, marks, read_inputs, read_times
from securefed.rul.data.names import key, label_key
from securefed.rul.data.sources import Source, tables
from securefed.rul.data.spelling import Spelling
from securefed.rul.data.table import NoRows, Sheet
from securefed.rul.plan import Data
from securefed.rul.site_tables import SideTable


def side_table(
    source: Source, side: SideTable, wanted: Collection[str], spelling: Spelling, title: str = "the DataFrame"
) -> Sheet | None:
    """The one table in `source`, or None if it has only a header."""
    try:
        table, *others = tables(source, wanted, spelling, side=side, title=title)
    except NoRows:
        return None
    if others:
        raise InputError(f"{table.source} and {others[0].source} both hold {side}: join them into one table")
    return table


def join_key(name: str) -> str:
    """An asset's name as tables are joined by it. Spreadsheets drop leading zeros."""
    return re.sub(r"^0+(?=\d+$)", "", label_key(name))


def owners(table: Sheet, data: Data, assets: Sequence[str]) -> NDArray[np.int64]:
    """For each row, the index of its asset among `assets`, or -1 for one that has no readings."""
    codes, names = cells.labels(table, data.asset)
    table.refuse(np.array([not name for name in names])[codes], data.asset, "names no asset")
    places: dict[str, int] = {}
    for index, name in enumerate(assets):
        if (twin := places.setdefault(join_key(name), index)) != index:
            raise table.header_error(
                f"it cannot tell the assets {assets[twin]!r} and {name!r} apart: rename one"
            )
    return np.array([places.get(join_key(name), -1) for name in names], np.int64)[codes]


@dataclass(frozen=True, eq=False)
class Log:
    """Things that happened to assets, in the order of asset and time. `starts` has each asset's first."""

    starts: NDArray[np.intp]
    times: NDArray[Any]
    codes: NDArray[np.int8]

    @classmethod
    def of(cls, owner: NDArray[np.int64], times: NDArray[Any], codes: NDArray[np.int8], assets: int) -> Log:
        """The log of the entries that have an `owner` among so many `assets`, and a listed code."""
        kept = np.flatnonzero((owner >= 0) & (codes >= 0))
        kept = kept[np.lexsort((times[kept], owner[kept]))]
        return cls(owner[kept].searchsorted(np.arange(assets + 1)), times[kept], codes[kept])

    def at(self, asset: int) -> tuple[NDArray[Any], NDArray[np.int8]]:
        """The times and the codes of one asset."""
        rows = slice(self.starts[asset], self.starts[asset + 1])
        return self.times[rows], self.codes[rows]


def ends_log(table: Sheet, side: SideTable, data: Data, owner: NDArray[np.int64], assets: int) -> Log:
    """The failures or the repairs in `table` that count."""
    counts = np.ones(len(owner), bool)
    others = [name for name in table.names if key(name) not in ("", key(data.asset), key(data.time))]
    if (mark := data.marks.get(side)) and mark.column in table:
        counts = marks(table, mark)
    elif side == "failures":
        for name in others:
            words = set(map(label_key, cells.few_values(table, name, 10)))
            if words & set(cells.YES) and words & set(cells.NO) and words <= {*cells.YES, *cells.NO, ""}:
                raise table.header_error(
                    f"column {name!r} may say which rows are failures: name it with --failed, "
                    "or as data.failed, or remove it"
                )
    if data.component:
        named = [cells.holds(table, name, data.component) for name in others]
        counts &= np.any(named, axis=0)
        if not np.any(named):
            table.notes.append(f"no row of {table.source} names the component {data.component!r}")
    if len(np.unique(cells.labels(table, data.asset)[0])) == len(owner):  # one row an asset, so a gap is none
        counts &= ~np.asarray(cells.is_gap(table[data.time]))
    times = read_times(table.only(counts), data.time, data) if counts.any() else np.zeros(0)
    return Log.of(owner[counts], times, np.zeros(len(times), np.int8), assets)


def attribute_columns(
    table: Sheet,
    data: Data,
    names: Sequence[str],
    owner: NDArray[np.int64],
    starts: NDArray[np.int64],
    times: NDArray[Any],
) -> tuple[Columns, NDArray[np.intp]]:
    """These columns of the attributes, and for each reading its row among them, or -1.

    `starts` has each asset's first reading, and `times` each reading's time. If the table has a time column,
    a row holds from its time on, so that no reading sees a later one.
    """
    values = read_inputs(table, data, [name for name in names if name in input_columns(data)])
    if (mark := data.marks.get("failures")) and mark.column in names:
        values[MARKS["failures"]] = marks(table, mark)
    if data.time not in table:
        rows = np.full(len(starts), -1)  # The last is for assets without readings.
        rows[owner] = np.arange(len(owner))
        for name, own in values.items():
            differs = (own != own[rows[owner]]) & ((own == own) | (own == own)[rows[owner]]) & (owner >= 0)
            cause = f"differs from a later row of its asset: keep one, or add a column {data.time!r}"
            table.refuse(differs, name if name in table else data.asset, cause)
        return values, rows[:-1].repeat(np.diff(starts))
    since = read_times(table, data.time, data)
    order = np.lexsort((since, owner))
    firsts, rows = owner[order].searchsorted(np.arange(len(starts))), np.empty(len(times), np.intp)
    for (start, end), (first, last) in zip(pairwise(starts), pairwise(firsts), strict=True):
        own = order[first:last]
        rows[start:end] = np.append(-1, own)[since[own].searchsorted(times[start:end], "right")]
    return values, rows
