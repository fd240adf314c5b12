"""The sheets of an Excel workbook that hold its data."""

import io
import zipfile
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from securefed.errors import InputError
from securefed.quiet import ignoring_warnings
from securefed.rul.data.headers import HEAD_ROWS, NoHeader, header_score, may_be_data, start_without_header
from securefed.rul.data.names import key, side_named
from securefed.rul.data.table import MAX_COLUMNS, Sheet, check_size

MAX_EXCEL_BYTES = 2**30  # unpacked
MAX_EXCEL_ROWS = 2**20

type Rows = list[list[str]]


def read_workbook(
    source: str, content: bytes, wanted: Collection[str], header: Sequence[str], side: str | None
) -> list[Sheet]:
    """The sheet with the most `wanted` columns, or else the most rows, and those that go on from it.

    For a `side` table, it is the sheet that is named so, if there is one.
    """
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_EXCEL_BYTES:
            raise InputError(f"{source} unpacks to over {MAX_EXCEL_BYTES:,} bytes: save it as CSV or Parquet")
    # openpyxl warns of styles and extensions that have no bearing on the cells.
    with ignoring_warnings("openpyxl"):
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        named = [sheet for sheet in book.worksheets if side and side_named(sheet.title) == side]
        sheets = {sheet.title: rows for sheet in named or book.worksheets if any(rows := list(_rows(sheet)))}
    if not sheets:
        raise NoHeader(source, 0)
    found = {title: _header(rows, wanted) for title, rows in sheets.items()}
    best = max(sheets, key=lambda title: (found[title][0], bool(found[title][2]), len(sheets[title])))
    names = found[best][2]
    if not names and (width := max(map(len, sheets[best][:HEAD_ROWS]))) != len(header):
        raise NoHeader(source, width)
    names = names or list(header)
    keys, tables, unread = {key(name) for name in names if name}, [], []
    for title, (_, first, own) in found.items():
        rows, own_keys = sheets[title][first:], {key(name) for name in own if name}
        if own_keys == keys or (not own and max(map(len, rows)) <= len(names)):
            if any(rows):
                tables.append((title, own or names, rows, first))
        elif 2 * len(own_keys & keys) > len(keys) and len(own_keys & keys) > 2:
            raise InputError(
                f"{source}: sheets {best!r} and {title!r} differ in the column {min(own_keys ^ keys)!r}: "
                "give them the same columns, or keep one"
            )
        else:
            unread.append(title)
    read = [
        _sheet(source if len(tables) == 1 else f"{source}, sheet {title!r}", names, rows, first)
        for title, names, rows, first in tables or [(best, names, [], 0)]
    ]
    for table, (title, *_) in zip(read, tables, strict=True):
        table.part = title if len(read) > 1 else ""
    read[0].unread = unread
    return read


def _header(rows: Rows, wanted: Collection[str]) -> tuple[int, int, list[str]]:
    """How many `wanted` columns a sheet has, the index of its first row of data, and its header, if any."""
    width = max(map(len, rows[:HEAD_ROWS]))
    head = [row + [""] * (width - len(row)) for row in rows[:HEAD_ROWS]]
    score, index = header_score(head, wanted)
    start = start_without_header(head) if may_be_data(score, head[index]) else None
    if start is not None or not score[2]:
        return 0, start or 0, []
    return score[0], index + 1, rows[index]


def _sheet(source: str, names: list[str], rows: Rows, first: int) -> Sheet:
    check_size(source, rows=len(rows), columns=len(names))
    columns = [
        pa.array([row[i] if i < len(row) else "" for row in rows], pa.string()) for i in range(len(names))
    ]
    return Sheet.tidy(source, names, columns, first + 1 + np.arange(len(rows)), header_row=first or None)


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
    for row in islice(sheet.iter_rows(values_only=True), MAX_EXCEL_ROWS):
        cells = ["" if cell is None else str(cell) for cell in row[: MAX_COLUMNS + 1]]
        while cells and not cells[-1]:
            cells.pop()
        yield cells
