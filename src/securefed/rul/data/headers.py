"""Which of a table's first rows is its header, if any is."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from securefed.errors import InputError
from securefed.rul.data.cells import GAPS
from securefed.rul.data.names import key

HEAD_ROWS = 200  # the header lies among them
_VALUE = re.compile(r"[-+.,\u2212]*\d[\d\s.,:/+-]*([eET][\d:.+Z-]+)?")


class NoHeader(InputError):
    """The table `source` has no header. It has `width` columns, or 0 if it has no data either."""

    def __init__(self, source: str, width: int) -> None:
        remedy = f": list its {width} columns with --header, or as header in its form" if width else ""
        super().__init__(f"{source} has no header row that names its columns{remedy}")
        self.width = width


def is_word(cell: str) -> bool:
    """Whether a cell holds something other than a number, a date or a gap."""
    return cell.strip().lower() not in GAPS and not _VALUE.fullmatch(key(cell).upper())


def header_score(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> tuple[tuple[int, bool, int], int]:
    """How well the best of `rows` would serve as the header, and its index.

    A header holds the most of the `wanted` keys, is as wide as the rows below it, and has the most words.
    """
    width, best, place = _usual_width(rows), (0, False, 0), 0
    for index, row in enumerate(rows):
        cells = [cell for cell in map(str.strip, row) if cell]
        words = sum(not _VALUE.fullmatch(cell) for cell in cells)
        if best[0] > 0 and 2 * words < len(cells) and index > place + 3:
            break  # well into the data
        if words:
            found = len({key(cell) for cell in cells}.intersection(wanted))
            if (score := (found, len(cells) > 1 and len(cells) <= width <= len(row) + 1, words)) > best:
                best, place = score, index
    return best, place


def may_be_data(score: tuple[int, bool, int], row: Sequence[str]) -> bool:
    """Whether the `row` that got this `header_score` leaves doubt that the table has a header."""
    found, fits, _ = score
    return not found and (not fits or _values(row) >= 2)


def start_without_header(rows: Sequence[Sequence[str]]) -> int | None:
    """The index of the first row of data, if at most titles lie above it."""
    width = _usual_width(rows)
    for index, row in enumerate(rows):
        if len(row) == width and _values(row) >= 2:
            below = next(filter(any, rows[index + 1 :]), [])
            is_alike = all(is_word(other) for cell, other in zip(row, below, strict=False) if is_word(cell))
            return index if is_alike else None
        if 2 * sum(bool(cell.strip()) for cell in row) > width:
            return None
    return None


def _values(row: Sequence[str]) -> int:
    return sum(bool(_VALUE.fullmatch(cell.strip())) for cell in row)


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    widths = [len(row) for row in rows if any(row)]
    return Counter(widths[len(widths) // 2 :]).most_common(1)[0][0] if widths else 0
