"""The plan's columns from all the tables of one source, as arrays in the order of asset and time."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.columns import (
    BLANK,
    MARKS,
    UNLISTED,
    Columns,
    check_no_timestamps,
    input_columns,
    listed_labels,
    marks,
    read_inputs,
    read_times,
)
from securefed.rul.data.layout import arranged
from securefed.rul.data.names import LABEL, key, label_key, names_a_label, natural, side_named
from securefed.rul.data.side_tables import Log, attribute_columns, ends_log, owners
from securefed.rul.data.spelling import Spelling, read_each
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import (
    COMPACT,
    are_whole_days,
    gives_zones,
    timestamps,
    with_whole_days,
    writes_dates,
)
from securefed.rul.plan import Data
from securefed.rul.site_tables import NO_DATES, SideTable

Role = Literal["train", "test", "predict"]
MAX_ASSETS, MANY_ASSETS = 1_000_000, 5
GAP_BY_KIND: dict[str, Any] = {"f": np.nan, "u": 0, "i": BLANK, "b": False, "M": np.datetime64("NaT", "us")}


class Records:
    """All rows of one site's readings, read by the plan's `data` table for this `role`.

    Each array of `columns` has an entry for every row, and a gap is as in `GAP_BY_KIND`. `ends` has the logs
    of the failures and the repairs, and `events` a log for each of the plan's columns of events.

    Args:
        tables: the readings.
        beside: the side tables that were given. One without rows is None.
        spelling: that of the site.
        listed: is false where the plan left the features to the files, which must then agree on them.
    """

    def __init__(
        self,
        tables: Iterable[Sheet],
        beside: Mapping[SideTable, Sheet | None],
        data: Data,
        role: Role,
        spelling: Spelling,
        *,
        listed: bool,
    ) -> None:
        self.data, self.role, self.spelling = data, role, spelling
        self.columns: Columns = {}
        self.notes: dict[str, None] = {}  # each once, in order
        self.ends: dict[SideTable, Log] = {}
        self.events: dict[str, Log] = {}
        self._beside, self._listed = beside, listed
        self._attributes: list[str] | None = None  # the plan's columns that the attributes give
        self._order: NDArray[np.int64] | None = None
        self._has_zones = False
        self._assets: dict[str, int] = {}
        read = read_each((arranged(table, data.asset, data.time) for table in tables), self._read)
        self._tables = [table for table, _, _ in read]
        self.names = sorted(self._assets, key=natural)  # of the assets
        asset = np.argsort([self._assets[name] for name in self.names])[
            np.concatenate([own[1] for own in read])
        ]
        self.starts: NDArray[np.int64] = np.r_[0, np.cumsum(np.bincount(asset))]  # with the end
        self._sort(asset, [values for _, _, values in read])
        self._join()

    @property
    def has_failures_table(self) -> bool:
        """Whether a side table gives the failures."""
        return "failures" in self._beside

    def where(self, row: int, column: str | None = None) -> str:
        """The file, row and column from which a sorted row came."""
        row = int(row if self._order is None else self._order[row])
        for table in self._tables:
            if row < len(table.rows):
                break
            row -= len(table.rows)
        if column and column in table:
            return table.where(row, column)
        return f"{table.source}, row {table.rows[row]}" + (f", for column {column!r}" if column else "")

    def refuse(self, bad: NDArray[np.bool_], column: str, cause: str) -> None:
        """Raise an error with this `cause` about `column` in the first row where `bad` is true, if any."""
        if bad.any():
            raise self.error(int(bad.argmax()), column, cause)

    def error(self, row: int, column: str, cause: str) -> InputError:
        """An error with this `cause` about `column` in a sorted row."""
        asset = self.names[int(np.searchsorted(self.starts, row, "right")) - 1]
        return InputError(f"{self.where(row, column)}: asset {asset!r} {cause}")

    def _read(self, table: Sheet) -> tuple[Sheet, NDArray[np.int64], Columns]:
        self._check_features(table)
        values, (local, names) = self._values(table), self._asset_names(table)
        codes = np.array([self._assets.setdefault(name, len(self._assets)) for name in names])[local]
        if len(self._assets) > MAX_ASSETS:
            raise InputError(f"{table.source}: over {MAX_ASSETS:,} assets, which is the limit")
        table.columns.clear()
        self.notes |= dict.fromkeys(table.notes)
        for title in table.unread:
            if side_named(title) not in self._beside:
                self.notes[f"left out the sheet {title!r} of {table.source}, which has other columns"] = None
        return table, codes, values

    def _check_features(self, table: Sheet) -> None:
        if not self.data.count_rows:
            table.place(self.data.time)
        attributes = self._beside.get("attributes")
        with_columns = [table, attributes] if attributes else [table]
        if not self.data.features:
            sensors = (
                name for own in with_columns for name in self._extra(own) if not cells.holds_words(own, name)
            )
            self.data = self.data.model_copy(update={"features": tuple(dict.fromkeys(sensors))})
            if not self.data.features:
                raise table.header_error("no column is left for a sensor")
        if label := next(filter(names_a_label, self.data.features), None):
            raise table.header_error(
                f"column {label!r} is a label, not a feature: leave it out of data.features"
            )
        if self._attributes is None:
            names = [*input_columns(self.data), *filter(None, [self.data.failed])]
            self._attributes = [
                name for name in names if attributes and name in attributes and name not in table
            ]
        if self._listed or self.role != "train":
            return
        for own in with_columns:
            for name in self._extra(own):
                if not cells.holds_words(own, name):
                    raise own.header_error(
                        f"{name!r} is no sensor in the first training file: list data.features"
                    )
                remedy = ": list its values in data.categories to use it" if own is attributes else ""
                self.notes[f"left out {name!r}, which holds no numbers{remedy}"] = None

    def _extra(self, table: Sheet) -> list[str]:
        """The named columns to which the plan gives no part, in an order that is the same for all."""
        data = self.data
        parts = [data.asset, data.time, data.stop or "", *(data.events or ()), LABEL, ""]
        parts += [mark.column for mark in data.marks.values()]
        parts += [name for name in input_columns(data) if name != data.failed or name in data.features]
        taken = set(map(key, parts))
        return sorted((name for name in table.names if key(name) not in taken), key=natural)

    def _asset_names(self, table: Sheet) -> tuple[NDArray[np.int64], list[str]]:
        column = self.data.asset
        # A spare column might be the asset's under another name.
        if column not in table and (table.part or (self.role == "predict" and not self._extra(table))):
            return np.zeros(len(table.rows), np.int64), [table.part or table.stem]
        codes, names = cells.labels(table, column)
        table.refuse(np.array([not name for name in names])[codes], column, "names no asset")
        return codes, names

    def _values(self, table: Sheet) -> Columns:
        data, blank = self.data, np.broadcast_to(np.nan, len(table.rows))
        times = [name for name in (data.time, data.stop) if name and (name in table or not data.count_rows)]
        numeric = [LABEL] if self.role != "predict" and LABEL in table else []
        if data.time_unit:
            values: Columns = {name: timestamps(table, name, allow_gaps=name == data.stop) for name in times}
            self._has_zones = gives_zones(table, data.time)
        else:
            values, numeric = {data.time: blank}, numeric + times
            for name in times:
                check_no_timestamps(table, name)
        elsewhere = self._attributes or []
        values |= read_inputs(
            table, data, [name for name in input_columns(data) if name not in elsewhere], numeric
        )
        if data.time in times:
            table.refuse(np.isnan(values[data.time]), data.time, "is not a time")
        for name, codes in (data.events or {}).items():
            if name in table:
                values[name] = _event_codes(table, name, codes)
            elif "events" not in self._beside:
                raise table.header_error(
                    f"there is no column {name!r} of events here, and no table of events"
                )

        is_marked = bool(data.failed) and (data.failed in elsewhere or str(data.failed) in table)
        if LABEL in values:
            table.refuse(values[LABEL] < 0, LABEL, "is negative")
        elif self.role == "test" and not (is_marked or self.has_failures_table):
            raise table.header_error(
                f"a test file needs a column {LABEL!r}, with the true remaining life on the rows to score"
            )
        else:  # a failed asset's record is its own truth
            values[LABEL] = blank
        for side, mark in data.marks.items():
            if mark.column not in elsewhere:
                is_needed = self.role == "train" and side not in self._beside
                values[MARKS[side]] = marks(table, mark) if is_needed or mark.column in table else blank
        return values

    def _sort(self, asset: NDArray[np.int64], parts: list[Columns]) -> None:
        column = self.data.time
        time = np.concatenate([values.pop(column) for values in parts])
        if self.data.count_rows:
            time = np.where(np.isnan(time), pd.Series(asset).groupby(asset).cumcount() + 1, time)
        if not ((asset[1:] > asset[:-1]) | ((asset[1:] == asset[:-1]) & (time[1:] >= time[:-1]))).all():
            self._order = np.lexsort((time, asset))
        self.columns[column] = time = time if self._order is None else time[self._order]
        for name in dict.fromkeys(name for values in parts for name in values):
            # Only a column of events may be missing from some tables.
            pieces = [
                values.pop(name) if name in values else np.full(len(table.rows), BLANK, np.int8)
                for values, table in zip(parts, self._tables, strict=True)
            ]
            joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            self.columns[name] = joined if self._order is None else joined[self._order]

        first: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if (twin := first.setdefault(label_key(name), index)) != index:
                raise InputError(
                    f"{self.where(self.starts[index], self.data.asset)}: {name!r} and {self.names[twin]!r} "
                    "may be one asset or two: spell them alike, or apart"
                )
        twice = np.r_[False, time[1:] == time[:-1]]
        twice[self.starts[:-1]] = False
        if twice.any():
            earlier = self.where(int(twice.argmax()) - 1)
            remedy = (
                "drop a row, or see --long for long format and --count-rows for a count that starts again"
            )
            self.refuse(twice, column, f"has this time twice (also {earlier}): {remedy}")
        is_open = self.role == "train" and not self.data.time_unit and self.spelling.form.dates != NO_DATES
        if is_open and any(writes_dates(time, pattern) for pattern in COMPACT):
            raise InputError(
                f"{self.where(0, column)}: these numbers look like dates: give data.time_unit, "
                f'or dates = "{NO_DATES}" in the form if they are none'
            )

    def _join(self) -> None:
        data, count = self.data, len(self.names)
        time = self.columns[data.time]
        for name in data.events or ():
            if name in self.columns:
                self._add_events(
                    name, np.arange(count).repeat(np.diff(self.starts)), time, self.columns.pop(name)
                )
        for side, table in self._beside.items():
            if table is None:
                continue
            is_readings = (table.source, table.names) == (self._tables[0].source, self._tables[0].names)
            if is_readings and side in ("failures", "repairs") and side not in data.marks:
                raise table.header_error(f"these are the readings, and there is no sheet or table of {side}")
            owner = self._owners(table)
            if side == "attributes":
                self._add_attributes(table, owner)
            elif side == "events":
                if not data.events:
                    raise table.header_error("the plan lists no events: give their codes in data.events")
                for name, codes in data.events.items():
                    if name not in self.events:
                        every = np.zeros(len(owner), np.int8)
                        found = _event_codes(table, name, codes) if codes or name in table else every
                        self._add_events(name, owner, read_times(table, data.time, data), found)
            else:
                self.ends[side] = ends_log(table, side, data, owner, count)
            self.notes |= dict.fromkeys(table.notes)
        if data.time_unit:
            self._check_times()

    def _check_times(self) -> None:
        """A life that ends some hours early or late would leave readings on the wrong side of its end."""
        time, logs = self.data.time, {side: log.times for side, log in self.ends.items() if len(log.times)}
        is_open = self.role == "train" and self.spelling.form.whole_days is None
        unsettled = with_whole_days(logs, self.columns[time]) if is_open else []
        for side, table in self._beside.items():
            if table is None or side not in logs:
                continue
            if side in unsettled:
                raise table.header_error(
                    f"{time!r} has no time of day, as other tables have: put whole_days = {unsettled} into "
                    "the form, or whole_days = [] if those were at midnight"
                )
            if gives_zones(table, time) != self._has_zones and not are_whole_days(logs[side]):
                raise table.header_error(f"{time!r} and the readings should both give time zones, or neither")

    def _owners(self, table: Sheet) -> NDArray[np.int64]:
        owner = owners(table, self.data, self.names)
        # A few assets may well have had no failure or repair.
        if (owner < 0).all() and (self.role == "train" or len(self.names) >= MANY_ASSETS):
            raise InputError(
                f"{table.where(0, self.data.asset)}: no row names an asset of the readings, "
                f"such as {self.names[0]!r}: spell them alike, or leave only the header"
            )
        if (owner < 0).any():
            row = int((owner < 0).argmax())
            table.notes.append(
                f"left out {(owner < 0).sum():,} rows of {table.source} whose assets have no readings, "
                f"such as {str(table[self.data.asset][row].as_py())!r}"
            )
        return owner

    def _add_attributes(self, table: Sheet, owner: NDArray[np.int64]) -> None:
        data, names = self.data, self._attributes or []
        values, rows = attribute_columns(table, data, names, owner, self.starts, self.columns[data.time])
        for name, own in values.items():
            self.columns[name] = np.append(own, own.dtype.type(GAP_BY_KIND[own.dtype.kind]))[rows]
        if (lacking := np.flatnonzero(rows[self.starts[:-1]] < 0)).size:
            table.notes.append(
                f"{len(lacking):,} assets have no row in {table.source} that holds at their first reading, "
                f"such as {self.names[lacking[0]]!r}"
            )

    def _add_events(
        self, name: str, owner: NDArray[np.int64], times: NDArray[Any], codes: NDArray[np.int8]
    ) -> None:
        self.events[name] = Log.of(owner, times, codes, len(self.names))
        if unlisted := int(((codes == UNLISTED) & (owner >= 0)).sum()):
            self.notes[f"left out {unlisted:,} events whose {name!r} is not in data.events"] = None


def _event_codes(table: Sheet, name: str, codes: tuple[str, ...]) -> NDArray[np.int8]:
    """Without any listed `codes`, all events are of one kind."""
    found = listed_labels(table, name, codes)
    return found if codes else np.where(found == BLANK, found, 0).astype(np.int8)
