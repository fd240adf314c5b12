"""Files, folders and DataFrames as tables."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from securefed.errors import InputError
from securefed.rul.data.files import EXCEL, PARQUET, File, files
from securefed.rul.data.layout import without_summary, without_units
from securefed.rul.data.names import key
from securefed.rul.data.spelling import Spelling
from securefed.rul.data.table import Sheet, check_size
from securefed.rul.data.text import read_text
from securefed.rul.data.workbooks import read_workbook
from securefed.rul.site_tables import SideTable

type Source = str | Path | pd.DataFrame

# What pandas calls a column that had no name, which is mostly its own index.
_NO_NAME = re.compile(r"Unnamed: \d+|__index_level_\d+__")


def tables(
    source: Source,
    wanted: Collection[str],
    spelling: Spelling,
    *,
    side: SideTable | None = None,
    title: str = "the DataFrame",
    without: Iterable[Source] = (),
) -> Iterator[Sheet]:
    """One table for each file or sheet, with its columns under the plan's names.

    Args:
        wanted: keys of columns, which tell a header from the rows above it.
        spelling: that of the site.
        side: which side table this is, if it does not hold readings.
        title: names a DataFrame in errors.
        without: the side tables, which may lie in a folder of readings.
    """
    form = spelling.form
    renamed = (form.rename or {}).get(side or "train", {})
    wanted = {*wanted, *map(key, (*renamed, *(form.long or ())))}
    if isinstance(source, pd.DataFrame):
        found = iter([_from_frame(source, title, form.header or ())])
    elif isinstance(source, str | Path):
        others = {Path(own).resolve() for own in without if isinstance(own, str | Path)} - {
            Path(source).resolve()
        }
        found = _from_files(Path(source), others, wanted, form.header or (), side)
    else:
        raise InputError(f"{title} should be a path or a DataFrame, not {type(source).__name__}")
    for table in found:
        table.names = ["" if _NO_NAME.fullmatch(name) else name for name in table.names]
        table.spelling = spelling
        yield without_summary(without_units(table, is_side=bool(side))).renamed(renamed)


def _from_files(
    source: Path, others: set[Path], wanted: Collection[str], header: Sequence[str], side: str | None
) -> Iterator[Sheet]:
    try:
        found, rows = (
            [file for file in files(source) if not (others and Path(file.path).resolve() in others)],
            0,
        )
        if not found:
            raise InputError(f"{source} holds no readings")
        for file in found:
            for table in _from_file(file, wanted, header, side):
                rows += len(table.rows)
                check_size(str(source), rows=rows, columns=len(table.names))
                table.stem = file.unpacked.stem
                if source.is_dir() or len(found) > 1:
                    table.part = table.stem
                yield table
    except OSError as error:
        raise InputError(f"{error.filename or source}: {error.strerror or error}") from None


def _from_file(file: File, wanted: Collection[str], header: Sequence[str], side: str | None) -> list[Sheet]:
    source, suffix = str(file.path), file.unpacked.suffix.lower()
    if suffix not in PARQUET + EXCEL:
        return [read_text(file, wanted, header)]
    try:
        if suffix in EXCEL:
            return read_workbook(source, file.content(), wanted, header, side)
        return [_from_parquet(source, file.content())]
    except InputError, PermissionError, MemoryError:
        raise
    except Exception as error:  # a damaged file fails in these libraries in a dozen ways
        raise InputError(f"{source} cannot be read as {suffix}: {error!r:.120}") from None


def _from_frame(frame: pd.DataFrame, title: str, header: Sequence[str]) -> Sheet:
    check_size(title, rows=len(frame), columns=frame.shape[1])
    if header and list(frame.columns) == list(range(len(header))):
        frame = frame.set_axis(header, axis=1)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    series = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    columns = []
    for _, values in series:
        try:
            columns.append(pa.array(values, from_pandas=True))
        except pa.ArrowException, OverflowError:  # numbers and text in one column
            columns.append(pa.array(values.astype("string")))
    table = Sheet.tidy(title, [str(name) for name, _ in series], columns, np.arange(1, len(frame) + 1))
    table.stem = title
    return table


def _from_parquet(source: str, content: bytes) -> Sheet:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(pa.BufferReader(content)) as file:
        about = file.metadata
        unpacked = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        check_size(source, size=unpacked, rows=about.num_rows, columns=about.num_columns)
        table = file.read(use_threads=False)
    return Sheet.tidy(source, table.column_names, table.columns, np.arange(1, len(table) + 1))
