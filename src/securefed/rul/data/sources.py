"""Files, folders and DataFrames as tables."""

import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from securefed.errors import InputError
from securefed.quiet import ignoring_warnings
from securefed.rul.data.names import natural
from securefed.rul.data.table import MAX_COLUMNS, MAX_FILES, Sheet, check_size
from securefed.rul.data.text import HEAD_ROWS, header_score, read_text

PARQUET = (".parquet", ".pq")
EXCEL = (".xlsx", ".xlsm")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat")
MAX_EXCEL_BYTES = 2**30  # unpacked
MAX_EXCEL_ROWS = 2**20
# What pandas calls a column that had no name, which is mostly its own index.
_NO_NAME = re.compile(r"Unnamed: \d+|__index_level_\d+__")


def tables(
    source: Path | pd.DataFrame,
    wanted: Collection[str],
    headerless: Sequence[str] = (),
    title: str = "the DataFrame",
) -> Iterator[Sheet]:
    """One table for each file. The keys in `wanted` tell a header from the rows above it."""
    if isinstance(source, pd.DataFrame):
        yield _from_frame(source, title)
        return
    try:
        paths = files(source)
        check_size(str(source), size=sum(path.stat().st_size for path in paths))
        rows = 0
        for path in paths:
            table = _from_file(path, wanted, headerless)
            rows += len(table.rows)
            check_size(str(source), rows=rows, columns=len(table.names))
            table.names = ["" if _NO_NAME.fullmatch(name) else name for name in table.names]
            yield table
    except OSError as error:
        raise InputError(f"{error.filename or source}: {error.strerror or error}") from None


def files(source: Path) -> list[Path]:
    """The file itself, or a folder's files. Nothing that may hold an asset is passed over."""
    if not source.is_dir():
        if not source.is_file():
            raise InputError(f"{source}: no such file or folder")
        return [source]
    entries = list(islice(source.iterdir(), MAX_FILES + 1))
    check_size(str(source), files=len(entries))
    clutter = re.compile(
        r"[._].*|~\$.*|thumbs\.db|desktop\.ini|readme.*|licen[cs]e.*|.*\.(md|toml|pdf|png|jpg)", re.I
    )
    paths = []
    for path in sorted(entries, key=lambda path: natural(path.name)):
        is_table = path.suffix.lower() in TEXT + PARQUET + EXCEL and path.is_file()
        if clutter.fullmatch(path.name) and not (is_table and path.name[0] == "_"):
            continue
        if not is_table:
            raise InputError(
                f"{path} is not a table ({', '.join(TEXT + PARQUET + EXCEL)}): move it out of the folder"
            )
        paths.append(path)
    if not paths:
        raise InputError(f"{source} holds no tables")
    return paths


def _from_file(path: Path, wanted: Collection[str], headerless: Sequence[str]) -> Sheet:
    suffix = path.suffix.lower()
    if suffix not in PARQUET + EXCEL:
        return read_text(path, wanted, headerless)
    try:
        return _from_parquet(path) if suffix in PARQUET else _from_excel(path, wanted)
    except InputError, PermissionError, MemoryError:
        raise
    except Exception as error:  # a damaged file fails in these libraries in a dozen ways
        raise InputError(f"{path} cannot be read as {suffix}: {error!r:.120}") from None


def _from_frame(frame: pd.DataFrame, title: str) -> Sheet:
    check_size(title, rows=len(frame), columns=frame.shape[1])
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    series = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    columns = []
    for _, values in series:
        try:
            columns.append(pa.array(values, from_pandas=True))
        except pa.ArrowException, OverflowError:  # numbers and text in one column
            columns.append(pa.array(values.astype("string")))
    names = ["" if _NO_NAME.fullmatch(str(name)) else str(name) for name, _ in series]
    return Sheet.tidy(title, names, columns, np.arange(1, len(frame) + 1))


def _from_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        about = file.metadata
        unpacked = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        check_size(str(path), size=unpacked, rows=about.num_rows, columns=about.num_columns)
        table = file.read(use_threads=False)
    return Sheet.tidy(str(path), table.column_names, table.columns, np.arange(1, len(table) + 1))


def _from_excel(path: Path, wanted: Collection[str]) -> Sheet:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_EXCEL_BYTES:
            raise InputError(f"{path} unpacks to over {MAX_EXCEL_BYTES:,} bytes: save it as CSV or Parquet")
    # openpyxl warns of styles and extensions that have no bearing on the cells.
    with path.open("rb") as file, ignoring_warnings("openpyxl"):
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        scores = [header_score(list(islice(_sheet_rows(sheet), HEAD_ROWS)), wanted) for sheet in sheets]
        best, header = max(scores, key=lambda score: score[0])
        if not best[2]:
            raise InputError(f"{path} has no header row that names its columns")
        # Sheets that hold the same columns would each be a fair choice.
        rivals = [
            sheet
            for sheet, (score, _) in zip(sheets, scores, strict=True)
            if score == best or score[0] == best[0] > 1
        ]
        if len(rivals) > 1:
            raise InputError(
                f"{path}: sheets {rivals[0].title!r} and {rivals[1].title!r} both hold data; keep one"
            )
        names, *rows = islice(_sheet_rows(rivals[0]), header, MAX_EXCEL_ROWS)
    check_size(str(path), rows=len(rows), columns=len(names))
    columns = [
        pa.array([row[i] if i < len(row) else "" for row in rows], pa.string()) for i in range(len(names))
    ]
    return Sheet.tidy(str(path), names, columns, header + 2 + np.arange(len(rows)), header_row=header + 1)


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
    for row in sheet.iter_rows(values_only=True):
        cells = ["" if cell is None else str(cell) for cell in row[: MAX_COLUMNS + 1]]
        while cells and not cells[-1]:
            cells.pop()
        yield cells
