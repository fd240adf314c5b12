"""Delimited text: which mark parts the cells, and the cells."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from charset_normalizer import from_bytes

from securefed.errors import InputError
from securefed.rul.data.files import File
from securefed.rul.data.headers import HEAD_ROWS, NoHeader, header_score, may_be_data, start_without_header
from securefed.rul.data.table import Sheet, check_size

DELIMITERS = ("\t", ";", ",", "|", " ")
HEAD_CHARACTERS = 2**17


def read_text(file: File, wanted: Collection[str], header: Sequence[str]) -> Sheet:
    """The `wanted` keys tell the header.

    `header` names the columns of a file that has that many and no header.
    """
    path, text = file.path, _decode(file)
    heads = {mark: _head(text, mark) for mark in DELIMITERS if mark == " " or mark in text[:HEAD_CHARACTERS]}
    scores = {mark: header_score(rows, wanted) for mark, rows in heads.items()}
    spaces, row = scores[" "]
    if any(
        score[:2] >= spaces[:2] and index <= row for mark, (score, index) in scores.items() if mark != " "
    ):
        del scores[" "]  # its header has more words only because cells hold spaces
    delimiter = max(scores, key=lambda mark: scores[mark][0])
    score, index = scores[delimiter]
    header_row: int | None = index + 1
    # Commas and spaces also stand inside cells, so they part those of a bare table only if its
    # header is in doubt.
    is_in_doubt = not score[2] or may_be_data(score, heads[delimiter][index])
    starts = {
        mark: start_without_header(rows)
        for mark, rows in heads.items()
        if is_in_doubt or not (score[0] or mark in ", ")
    }
    bare = {mark: (start, len(heads[mark][start])) for mark, start in starts.items() if start is not None}
    if fitting := [mark for mark, (_, width) in bare.items() if width == len(header)]:
        delimiter, names, skip, header_row = fitting[0], list(header), bare[fitting[0]][0], None
    elif bare or not score[2]:
        raise NoHeader(str(path), next((width for _, width in bare.values()), 0))
    else:
        names, skip = heads[delimiter][index], index + 1
        below = next(filter(any, heads[delimiter][skip:]), names)
        if not any(cell.strip() for cell in names[len(below) :] + below[len(names) :]):
            names = (names + [""] * len(below))[: len(below)]  # delimiters trail one row and not the other
    check_size(str(path), rows=text.count("\n"), columns=len(names))
    content = "".join(_lines(text, delimiter) if delimiter == " " else [text]).encode()
    del text
    columns, rows = _parse(str(path), content, delimiter, len(names), skip)
    del content
    return Sheet.tidy(str(path), names, columns, rows, header_row=header_row, semicolons=delimiter == ";")


def _decode(file: File) -> str:
    """The file's text, with a line feed at the end of every line."""
    decoded = from_bytes(file.content(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(f"{file.path} is not text: save it as CSV in UTF-8, as .xlsx or as .parquet")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


def _lines(text: str, delimiter: str) -> Iterator[str]:
    lines = (match[0] for match in re.finditer(".*\n", text))
    return (" ".join(line.split()) + "\n" for line in lines) if delimiter == " " else lines


def _head(text: str, delimiter: str) -> list[list[str]]:
    head = text[: text.rfind("\n", 0, HEAD_CHARACTERS) + 1]
    reader = csv.reader(_lines(head, delimiter), delimiter=delimiter, skipinitialspace=True)
    return list(islice(reader, HEAD_ROWS))


def _parse(source: str, content: bytes, delimiter: str, width: int, skip: int) -> tuple[list[Any], Any]:
    """Every cell below the first `skip` rows as text, and the rows' numbers."""
    left_out: list[int] = []
    ragged: list[Any] = []

    def uneven(row: Any) -> str:
        if row.number > skip and row.text.strip(f'{delimiter} \t"\x1a'):
            ragged.append(row)
            return "error"
        left_out.append(row.number)
        return "skip"

    names = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**22),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=uneven,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise InputError(f"{source} has a quote that is never closed, or a row of over 4 MB") from None
        row = ragged[0]
        raise InputError(
            f"{source}, row {row.number}: {row.actual_columns} cells where the header has {width}: "
            f"{row.text[:60]!r}"
        ) from None
    rows = np.delete(np.arange(1, len(table) + len(left_out) + 1), np.array(left_out, np.int64) - 1)
    if len(rows) and table[-1][-1].as_py().endswith("\n") and not content[-80:].rstrip().endswith(b'"'):
        raise InputError(f"{source}, row {rows[-1]}: a quote is never closed")
    first = int(np.searchsorted(rows, skip + 1))
    return table.slice(first).columns, rows[first:]
