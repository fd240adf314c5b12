"""The columns of several tables side by side, with their rows grouped by asset."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.names import LABEL, key, label_key, names_a_label
from securefed.rul.data.spelling import read_each
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import holds_timestamps, timestamps

type Floats = NDArray[np.float64]
type Labels = tuple[NDArray[np.int64], list[str]]


def is_named(name: str, pattern: str) -> bool:
    """Whether `name` matches the regular expression `pattern`, whatever its letter case."""
    return bool(re.fullmatch(pattern, key(name)))


@dataclass(frozen=True, eq=False)
class Groups:
    """Rows in groups, such as assets.

    `order` puts each group's rows together, and `starts` has their first.
    """

    order: NDArray[np.intp]
    starts: NDArray[np.intp]

    @classmethod
    def of(cls, codes: NDArray[np.int64], times: Floats | None = None) -> Self:
        """A group for each code, with its rows in the order of their `times`, or else of the tables."""
        order = np.argsort(codes, kind="stable") if times is None else np.lexsort((times, codes))
        return cls(order, np.flatnonzero(np.diff(codes[order], prepend=-1)))

    @cached_property
    def is_last(self) -> NDArray[np.bool_]:
        """Which of the ordered rows ends its group."""
        is_last = np.zeros(len(self.order), bool)
        is_last[self.starts - 1] = True
        return is_last

    def pairs(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The `values` on each row but a group's last, and on the row after it."""
        rows = np.flatnonzero(~self.is_last)
        return values[self.order[rows]], values[self.order[rows + 1]]

    def reduce(self, function: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """The `values` of each group, folded by a `function` such as `np.fmax`."""
        return function.reduceat(values[self.order], self.starts)

    def holds_constant(self, values: NDArray[Any]) -> bool:
        """Whether no group has two different `values`. NaN is none."""
        return not (self.reduce(np.fmax, values) > self.reduce(np.fmin, values)).any()


class Survey:
    """The tables of each of the `sites`, whose assets the column `asset` or else their files name.

    Arrays have an entry for each row of all tables. `numbers` has the columns of numbers, and those that are
    `dates` in microseconds. Columns that are `unread` stay out of it.
    """

    def __init__(self, sites: Sequence[Sequence[Sheet]], asset: str, unread: Collection[str] = ()) -> None:
        self.tables = [table for site in sites for table in site]
        spelled = {key(name): name for table in self.tables[::-1] for name in table.names}
        keys = dict.fromkeys(key(name) for table in self.tables for name in table.names)
        self.names = [spelled[own] for own in keys if own not in ("", LABEL, key(asset))]
        self.site = np.arange(len(sites)).repeat([sum(len(table.rows) for table in site) for site in sites])
        self.asset_names: list[dict[str, int]] = [{} for _ in sites]
        codes = []
        for site, known in zip(sites, self.asset_names, strict=True):
            for table in site:
                whole = np.zeros(len(table.rows), np.int64), [table.part]
                local, names = cells.labels(table, asset) if asset in table else whole
                codes.append(np.array([known.setdefault(name, len(known)) for name in names])[local])
        self.asset = np.concatenate(codes) + np.cumsum([0, *map(len, self.asset_names)])[self.site]
        self.assets = Groups.of(self.asset)
        filled = {name: first for name in self.names if (first := self._first_filled(name))}
        self.empty = [name for name in self.names if name not in filled]
        read = [name for name in filled if not names_a_label(name) and key(name) not in map(key, unread)]
        self.dates = [name for name in read if holds_timestamps(filled[name], name)]
        numeric = [
            name
            for name in read
            if name not in self.dates and cells.share_of_numbers(filled[name], name) >= 0.5
        ]
        parts = read_each(self.tables, lambda table: _numbers(table, numeric))
        self.numbers = {name: np.concatenate([own.pop(name) for own in parts]) for name in numeric}
        self._faults: dict[str, InputError] = {}
        for name in self.dates:
            try:
                self.numbers[name] = np.concatenate(read_each(self.tables, partial(_dates, name=name)))
            except InputError as error:  # It matters only if the column may be the time.
                self._faults[name] = error
        self.numbers = {name: self.numbers[name] for name in self.names if name in self.numbers}

    def _first_filled(self, name: str) -> Sheet | None:
        return next(
            (own for own in self.tables if name in own and not np.asarray(cells.is_gap(own[name])).all()),
            None,
        )

    def find(self, name: str) -> str:
        """The column `name`, as `names` spells it."""
        if found := next((own for own in self.names if key(own) == key(name)), None):
            return found
        self.tables[0].place(name)
        raise self.tables[0].header_error(
            f"column {name!r} names the asset or the label, and can have no other part"
        )

    def check_dates(self) -> None:
        """Refuse a column of dates that cannot be read, unless it is the same on all rows of an asset."""
        for name, error in self._faults.items():
            if (
                found := self.labels(name, len(self.assets.starts) + 1)
            ) is None or not self.assets.holds_constant(found[0]):
                raise error

    def labels(self, name: str, most: int) -> Labels | None:
        """Each row's index among a column's values, and those values, if there are at `most` that many.

        A gap is "", and so is every row of a table that lacks the column.
        """
        places: dict[str, int] = {}
        values, codes = list[str](), []
        for table in self.tables:
            found = (
                cells.few_labels(table, name, most + 2)
                if name in table
                else (np.zeros(len(table.rows), np.int64), [""])
            )
            if found is None:
                return None
            texts = ["" if label_key(text) in cells.GAPS else text for text in found[1]]
            for text in texts:
                if places.setdefault(label_key(text), len(places)) == len(values):
                    values.append(text)
            if len(values) > most:
                return None
            codes.append(np.array([places[label_key(text)] for text in texts])[found[0]])
        return np.concatenate(codes), values

    def filled(self, name: str) -> NDArray[np.bool_]:
        """Which rows have a value in the column `name`."""
        if name in self.numbers:
            return ~np.isnan(self.numbers[name])
        gaps = [
            np.asarray(cells.is_gap(own[name])) if name in own else np.ones(len(own.rows), bool)
            for own in self.tables
        ]
        return ~np.concatenate(gaps)

    def doubt(self, name: str, cause: str) -> InputError:
        """An error about the column `name`, in the first table that has it."""
        return next(table for table in self.tables if name in table).header_error(f"column {name!r} {cause}")


def _numbers(table: Sheet, names: Sequence[str]) -> dict[str, Floats]:
    own = [name for name in names if name in table]
    return dict.fromkeys(names, np.full(len(table.rows), np.nan)) | dict(
        zip(own, cells.numbers(table, own, own), strict=True)
    )


def _dates(table: Sheet, name: str) -> Floats:
    if name not in table:
        return np.full(len(table.rows), np.nan)
    times = timestamps(table, name, allow_gaps=True)
    return np.where(pd.isna(times), np.nan, times.astype(np.int64))
