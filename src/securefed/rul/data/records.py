"""The plan's columns from all the tables of one source, as arrays in the order of asset and time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.names import LABEL, key, label_key, names_a_label, natural
from securefed.rul.data.regimes import label_hashes
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import holds_timestamps, timestamps
from securefed.rul.plan import Data

Role = Literal["train", "test", "predict"]
MAX_ASSETS = 1_000_000
MAX_REGIME_LABELS = 100


class Records:
    """All rows of the `tables` of one source, read by the plan's `data` table for this `role`.

    Each array of `columns` has an entry for every row, and NaN for a gap. A regime's gap is 0 or NaN. With
    `folder`, the tables are a folder's files, whose names may name the assets.
    """

    def __init__(
        self, tables: Iterable[Sheet], data: Data, role: Role, *, folder: bool, listed: bool
    ) -> None:
        """`listed` is false where the plan left the features to the files, which must then agree on them."""
        self.data, self.role = data, role
        self.columns: dict[str, NDArray[Any]] = {}
        self.notes: dict[str, None] = {}  # each once, in order
        self._tables: list[Sheet] = []
        self._order: NDArray[np.int64] | None = None
        assets: dict[str, int] = {}
        parts: dict[str, list[NDArray[Any]]] = {}
        codes = []
        for table in tables:
            self._check_features(table, listed)
            local, names = self._asset_names(table, folder)
            codes.append(np.array([assets.setdefault(name, len(assets)) for name in names])[local])
            if len(assets) > MAX_ASSETS:
                raise InputError(f"{table.source}: over {MAX_ASSETS:,} assets, which is the limit")
            for name, values in self._values(table).items():
                parts.setdefault(name, []).append(values)
            table.columns.clear()
            self._tables.append(table)
        self.names = sorted(assets, key=natural)  # of the assets
        asset = np.argsort([assets[name] for name in self.names])[np.concatenate(codes)]
        self.starts: NDArray[np.int64] = np.r_[0, np.cumsum(np.bincount(asset))]  # with the end
        self._sort(asset, parts)

    def where(self, row: int, column: str | None = None) -> str:
        """The file, row and column from which a sorted row came."""
        row = int(row if self._order is None else self._order[row])
        for table in self._tables:
            if row < len(table.rows):
                break
            row -= len(table.rows)
        if column and column in table:
            return table.where(row, column)
        return f"{table.source}, row {table.rows[row]}"

    def refuse(self, bad: NDArray[np.bool_], column: str, cause: str) -> None:
        """Raise an error with this `cause` about `column` in the first row where `bad` is true, if any."""
        if bad.any():
            row = int(bad.argmax())
            asset = self.names[int(np.searchsorted(self.starts, row, "right")) - 1]
            raise InputError(f"{self.where(row, column)}: asset {asset!r} {cause}")

    def _check_features(self, table: Sheet, listed: bool) -> None:
        table.place(self.data.time)
        if not self.data.features:
            sensors = [name for name in self._extra(table) if not cells.holds_words(table, name)]
            self.data = self.data.model_copy(update={"features": tuple(sensors)})
            if not self.data.features:
                raise table.header_error("no column is left for a sensor")
        if label := next(filter(names_a_label, self.data.features), None):
            raise table.header_error(
                f"column {label!r} is a label, not a feature: leave it out of data.features"
            )
        if listed or self.role != "train":
            return
        for name in self._extra(table):
            if not cells.holds_words(table, name):
                raise table.header_error(
                    f"{name!r} is no sensor in the first training file: list data.features"
                )
            self.notes[f"left out {name!r}, which holds no numbers"] = None

    def _extra(self, table: Sheet) -> list[str]:
        """The named columns to which the plan gives no part, in an order that is the same for all."""
        data = self.data
        taken = set(
            map(key, (data.asset, data.time, *data.features, *data.regime, data.failed or "", LABEL, ""))
        )
        return sorted((name for name in table.names if key(name) not in taken), key=natural)

    def _asset_names(self, table: Sheet, folder: bool) -> tuple[NDArray[np.int64], list[str]]:
        column = self.data.asset
        # A spare column might be the asset's under another name.
        if column not in table and (folder or (self.role == "predict" and not self._extra(table))):
            return np.zeros(len(table.rows), np.int64), [Path(table.source).stem]
        codes, names = cells.labels(table, column)
        table.refuse(np.array([not name for name in names])[codes], column, "names no asset")
        return codes, names

    def _values(self, table: Sheet) -> dict[str, NDArray[Any]]:
        data = self.data
        values: dict[str, NDArray[Any]] = {}
        numeric = [*data.features, *(name for name in data.regime if name in data.bins)]
        if data.time_unit:  # a bare number would be a spreadsheet's days, or seconds, or hours
            values[data.time] = timestamps(table, data.time)
        elif holds_timestamps(table, data.time):
            raise InputError(
                f"{table.where(0, data.time)}: timestamps need data.time_unit, the horizon's unit"
            )
        else:
            numeric.append(data.time)
        if self.role != "predict" and LABEL in table:
            numeric.append(LABEL)
        numeric = list(dict.fromkeys(numeric))
        values |= zip(numeric, cells.numbers(table, numeric), strict=True)
        table.refuse(np.isnan(values[data.time]), data.time, "is not a time")
        for name in data.regime:
            if name not in data.bins:
                values[name] = _regime_labels(table, name)

        if LABEL in values:
            table.refuse(values[LABEL] < 0, LABEL, "is negative")
        elif self.role == "test" and not (data.failed and data.failed in table):
            raise table.header_error(
                f"a test file needs a column {LABEL!r}, with the true remaining life on the rows to score"
            )
        elif self.role != "predict":  # a failed asset's record is its own truth
            values[LABEL] = np.broadcast_to(np.nan, len(table.rows))
        if data.failed and (self.role == "train" or (self.role == "test" and data.failed in table)):
            values[data.failed] = cells.flags(table, data.failed)
        elif data.failed:
            values[data.failed] = np.broadcast_to(np.nan, len(table.rows))  # the table does not say
        return values

    def _sort(self, asset: NDArray[np.int64], parts: dict[str, list[NDArray[Any]]]) -> None:
        column = self.data.time
        time = np.concatenate(parts[column])
        if not ((asset[1:] > asset[:-1]) | ((asset[1:] == asset[:-1]) & (time[1:] >= time[:-1]))).all():
            self._order = np.lexsort((time, asset))
        for name in list(parts):
            pieces = parts.pop(name)
            values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            self.columns[name] = values if self._order is None else values[self._order]

        first: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if (twin := first.setdefault(label_key(name), index)) != index:
                raise InputError(
                    f"{self.where(self.starts[index], self.data.asset)}: {name!r} and {self.names[twin]!r} "
                    "may be one asset or two: spell them alike, or apart"
                )
        time = self.columns[column]
        twice = np.r_[False, time[1:] == time[:-1]]
        twice[self.starts[:-1]] = False
        if twice.any():
            earlier = self.where(int(twice.argmax()) - 1)
            self.refuse(twice, column, f"has this time twice (also {earlier})")


def _regime_labels(table: Sheet, name: str) -> NDArray[np.uint64]:
    codes, texts = cells.labels(table, name)
    if len(texts) > MAX_REGIME_LABELS:
        raise InputError(
            f"{table.where(int((codes == MAX_REGIME_LABELS).argmax()), name)}: over {MAX_REGIME_LABELS} "
            "different regimes; a measured setting needs edges in data.bins"
        )
    keys = [label_key(text) for text in texts]
    return np.where([text in ("", "nan") for text in keys], np.uint64(0), label_hashes(keys))[codes]
