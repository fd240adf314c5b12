"""A table's cells, with what it takes to say where a bad one lies."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data.names import key
from securefed.rul.data.spelling import Spelling

# Each limit holds for one source: a file, a folder's files together, or a DataFrame.
MAX_BYTES = 2**32
MAX_ROWS = 50_000_000
MAX_CELLS = 500_000_000
MAX_COLUMNS = 2000
MAX_FILES = 100_000


def check_size(source: str, *, size: int = 0, rows: int = 0, columns: int = 0, files: int = 0) -> None:
    """Refuse a `source` that passes any limit. `size` is in bytes."""
    for what, count, limit in (
        ("bytes", size, MAX_BYTES),
        ("rows", rows, MAX_ROWS),
        ("columns", columns, MAX_COLUMNS),
        ("cells", rows * columns, MAX_CELLS),
        ("files", files, MAX_FILES),
    ):
        if count > limit:
            raise InputError(f"{source} has {count:,} {what}, and the limit is {limit:,}")


class NoRows(InputError):
    """A table has a header and nothing else."""


@dataclass
class Sheet:
    """The cells of one file or DataFrame, which errors call `source`. `sheet[name]` is a column."""

    source: str
    names: list[str]  # as written, and empty for a column without one
    columns: list[Any]  # Arrow arrays; text has no spaces around it
    rows: NDArray[np.int64]  # each row's number, as a spreadsheet would show it
    header_row: int | None = None
    semicolons: bool = False  # as written where the decimal mark is a comma
    spelling: Spelling = field(default_factory=Spelling)  # of its site
    stem: str = ""  # its file's name without the suffix
    part: str = ""  # its name, if it is one of a source's files or sheets
    units: dict[str, str] = field(default_factory=dict)  # by key, from a row under the header
    cell_rows: dict[str, NDArray[np.int32]] = field(
        default_factory=dict
    )  # by key, where a column has other rows
    unread: list[str] = field(default_factory=list)  # the sheets of its workbook that have other columns
    notes: list[str] = field(default_factory=list)  # for its owner

    @classmethod
    def tidy(
        cls, source: str, names: list[str], columns: list[Any], rows: NDArray[np.int64], **layout: Any
    ) -> Sheet:
        """The table without stray spaces, empty rows, or the header again where files were joined."""
        names = [" ".join(name.split()) for name in names]
        filled, like_header = np.zeros(len(rows), bool), np.ones(len(rows), bool)
        for index, name in enumerate(names):
            if pa.types.is_dictionary(columns[index].type):
                columns[index] = pc.cast(columns[index], columns[index].type.value_type)
            if str(columns[index].type) == "string_view":  # as Polars writes text
                columns[index] = pc.cast(columns[index], pa.large_string())
            if is_text(columns[index]):
                columns[index] = pc.fill_null(pc.utf8_trim(columns[index], " \t\r\n\xa0\u202f\ufeff"), "")
                if not filled.all():
                    filled |= np.asarray(pc.not_equal(columns[index], ""))
                if like_header.any():
                    like_header &= np.asarray(pc.equal(columns[index], name))
            else:
                filled |= ~np.asarray(pc.is_null(columns[index], nan_is_null=True))
                like_header[:] = False
        if not (keep := filled & ~like_header).all():
            for index in range(len(names)):
                columns[index] = columns[index].filter(keep)
        if not keep.any():
            raise NoRows(f"{source} has no rows of data")
        return cls(source, names, columns, rows[keep], **layout)

    def only(self, keep: NDArray[np.bool_]) -> Sheet:
        """The table with the rows where `keep` is true."""
        return replace(self, columns=[column.filter(keep) for column in self.columns], rows=self.rows[keep])

    def renamed(self, names: Mapping[str, str]) -> Sheet:
        """The table with each column among the keys of `names` under its new name, unless that is taken."""
        new = {key(own): name for own, name in names.items() if name not in self}
        return replace(self, names=[new.get(key(name), name) for name in self.names])

    def head(self, rows: int) -> Sheet:
        """The table's first `rows` rows."""
        return replace(self, columns=[column[:rows] for column in self.columns], rows=self.rows[:rows])

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            places.setdefault(key(name), []).append(index)
        return places

    def __contains__(self, name: str) -> bool:
        return key(name) in self._places

    def __getitem__(self, name: str) -> Any:
        return self.columns[self.place(name)]

    def place(self, name: str) -> int:
        """The index of the column `name`. Raises `InputError` unless there is exactly one."""
        places = self._places.get(key(name))
        if not places:
            known = ", ".join(repr(name) for name in self.names if name)
            raise self.header_error(f"there is no column {name!r} among {known:.400}")
        if len(places) > 1:
            raise self.header_error(f"columns {places[0] + 1} and {places[1] + 1} are both named {name!r}")
        return places[0]

    def header_error(self, cause: str) -> InputError:
        """An error that gives `cause`, and points to the header row."""
        return InputError(f"{self.source}{f', row {self.header_row}' if self.header_row else ''}: {cause}")

    def where(self, index: int, name: str) -> str:
        """The source, row and column of the cell at `index` in column `name`, for an error."""
        return (
            f"{self.source}, row {self.cell_rows.get(key(name), self.rows)[index]}, "
            f"column {self.names[self.place(name)]!r}"
        )

    def refuse(self, bad: Any, name: str, cause: str, error: type[InputError] = InputError) -> None:
        """Raise an `error` that quotes the first cell of column `name` at which `bad` is true, if any."""
        if (bad := np.asarray(bad)).any():
            index = int(bad.argmax())
            cell = self[name][index].as_py()
            shown = "an empty cell" if cell in (None, "") else repr(str(cell)[:60])
            raise error(f"{self.where(index, name)}: {shown} {cause}")


def is_text(column: Any) -> bool:
    """Whether an Arrow `column` holds strings."""
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))
