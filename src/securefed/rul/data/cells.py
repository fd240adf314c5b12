"""Columns as numbers, labels and yes-or-no values. What could be read in two ways is refused."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data.names import label_key, value_key
from securefed.rul.data.spelling import Undecided
from securefed.rul.data.table import Sheet, is_text

GAPS = (
    "",
    "nan",
    "-nan",
    "na",
    "n/a",
    "#n/a",
    "#nv",
    "<na>",
    "null",
    "none",
    "\\n",
    "-",
    "--",
    "?",
    "\u2013",
    "\u2014",
)
YES = ("1", "true", "t", "yes", "y", "failed", "failure", "fail")
NO = ("0", "false", "f", "no", "n", "running", "censored", "suspended", "ok")
MAX_MAGNITUDE = 1e30  # instruments write 9.9e37 for an overload, and models compute in single precision
MAX_LABEL_CHARACTERS = 200
_SPACERS = " '\xa0\u202f\u2019"  # between thousands


def _number_pattern(decimal: str) -> str:
    thousands = "," if decimal == "." else "."
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_SPACERS}]\d{{3}})+)"
    return rf"^[-+\x{{2212}}]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


def numbers(
    table: Sheet, names: Sequence[str], sensors: Collection[str] = ()
) -> Iterator[NDArray[np.float64]]:
    """Each of these columns in turn, with NaN for a gap. They share one decimal mark.

    In those that are `sensors`, the site's codes for a missing value are gaps too.
    """
    codes = _missing_codes(table, sensors)
    plain = {name: _plain(table, name) for name in names}
    unsure = [name for name in names if is_text(table[name]) and (plain[name] is None or table.semicolons)]
    if unsure and _decimal_mark(table, unsure, [name for name in names if is_text(table[name])]) == ",":
        plain |= {name: _spelled(table, name, ",") for name in names if is_text(table[name])}
    for name in names:
        values = plain.pop(name)
        if values is None:
            values = _spelled(table, name, ".")
        if codes and name in sensors:
            values = np.where(np.isin(values, codes) | np.isin(values, np.float32(codes)), np.nan, values)
        table.refuse(np.abs(values) > MAX_MAGNITUDE, name, "is too large for a reading: leave the cell empty")
        yield values


def _missing_codes(table: Sheet, sensors: Collection[str]) -> list[float]:
    """Empty the cells of the `sensors` that spell a code for a missing value.

    Gives the codes that are numbers.
    """
    codes = table.spelling.form.missing or ()
    if words := [code.lower() for code in codes if isinstance(code, str)]:
        for name in sensors:
            if is_text(column := table[name]):
                is_missing = pc.is_in(pc.utf8_lower(column), pa.array(words))
                table.columns[table.place(name)] = pc.if_else(is_missing, "", column)
    return [code for code in codes if not isinstance(code, str)]


def share_of_numbers(table: Sheet, name: str) -> float:
    """The share of a column's first filled cells that are numbers, and 0 for an empty column."""
    column = table[name]
    if not is_text(column):
        return float(_is_numeric(column) and column.null_count < len(column))
    cells = _without_gaps(column).drop_null()[:10_000]
    either = pc.match_substring_regex(cells, f"{_number_pattern('.')}|{_number_pattern(',')}")
    return float(np.mean(np.asarray(either))) if len(cells) else 0.0


def holds_words(table: Sheet, name: str) -> bool:
    """Whether a column is remarks or the like, and not readings with a fault or a unit in them."""
    column = table[name]
    if not is_text(column):
        return False
    if any(pc.any(pc.match_substring_regex(cells, r"^\W*\d")).as_py() for cells in (column[:100], column)):
        return False
    return len(_without_gaps(column).drop_null()) > 0


def _is_numeric(column: Any) -> bool:
    kinds = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_boolean,
        pa.types.is_null,
    )
    return any(is_kind(column.type) for is_kind in kinds)


def _floats(column: Any) -> NDArray[np.float64]:
    return np.asarray(pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False))


@cache
def _gap_spellings() -> Any:
    return pa.array({spelling for gap in GAPS for spelling in (gap, gap.upper(), gap.title())} | {"NaN"})


def is_gap(column: Any) -> Any:
    """Which cells of an Arrow `column` are empty, or spell a gap."""
    return pc.is_in(column, _gap_spellings()) if is_text(column) else pc.is_null(column, nan_is_null=True)


def _without_gaps(column: Any) -> Any:
    return pc.if_else(is_gap(column), None, column)


def _plain(table: Sheet, name: str) -> NDArray[np.float64] | None:
    """The column's values if they are stored as numbers, or written as programs write them."""
    column = table[name]
    if not is_text(column) and not _is_numeric(column):
        table.refuse(pc.is_valid(column), name, "is not a number")
        return np.full(len(column), np.nan)
    try:
        if is_text(column):
            _floats(_without_gaps(column[:100]))  # a failing cast is slow, so most should fail here
            column = _without_gaps(column)
        return _floats(column)
    except pa.ArrowInvalid:
        return None


def _fits(table: Sheet, name: str, decimal: str, rows: int | None = None) -> NDArray[np.bool_]:
    matches = pc.match_substring_regex(_without_gaps(table[name][:rows]), _number_pattern(decimal))
    return np.asarray(pc.fill_null(matches, True))


def _decimal_mark(table: Sheet, unsure: Sequence[str], names: Sequence[str]) -> str:
    """The mark of the first number that allows only one. `_spelled` then holds all others to it."""
    for rows in (100, None):
        point = comma = 0
        for name in names:
            with_point, with_comma = _fits(table, name, ".", rows), _fits(table, name, ",", rows)
            point += int((with_point > with_comma).sum())
            comma += int((with_comma > with_point).sum())
        if point or comma:
            return table.spelling.show("decimal", "," if comma > point else ".", table.source)
    if settled := table.spelling.settled("decimal"):
        return settled
    for name in unsure:
        marked = np.asarray(pc.match_substring_regex(table[name], "[,.]" if table.semicolons else ","))
        cause = (
            "may hold decimals or thousands: give the decimal mark with --decimal, or as decimal in the form"
        )
        table.refuse(marked & _fits(table, name, "."), name, cause, Undecided)
    return "."


def _spelled(table: Sheet, name: str, decimal: str) -> NDArray[np.float64]:
    other = "," if decimal == "." else "."
    if not (fits := _fits(table, name, decimal)).all():
        if _fits(table, name, other)[fits.argmin()]:
            table.refuse(~fits, name, f"has the decimal mark {other!r}, where other numbers have {decimal!r}")
        table.refuse(~fits, name, "is not a number: correct it, or leave the cell empty")
    cells = _without_gaps(table[name])
    if pc.any(pc.match_substring_regex(cells, f"[{other}{_SPACERS}\u2212]")).as_py():
        cells = pc.replace_substring(
            pc.replace_substring_regex(cells, f"[{other}{_SPACERS}]", ""), "\u2212", "-"
        )
    return _floats(pc.replace_substring(cells, decimal, "."))


def labels(table: Sheet, name: str) -> tuple[NDArray[np.int64], list[str]]:
    """The column's different values as text, and each row's index into them. An empty cell is ""."""
    column = table[name]
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        distinct = pc.unique(column)
        texts = pc.fill_null(pc.cast(distinct, pa.large_string()), "").to_pylist()
    except pa.ArrowException:
        raise InputError(
            f"{table.where(0, name)}: values of type {column.type} cannot name anything"
        ) from None
    if pa.types.is_floating(column.type):  # an integer column turns to floats at its first gap
        texts = [str(int(float(text))) if text and float(text).is_integer() else text for text in texts]
    codes = np.asarray(pc.index_in(column, distinct), np.int64)
    too_long = np.array([len(text) > MAX_LABEL_CHARACTERS or "\n" in text for text in texts])
    table.refuse(too_long[codes], name, f"is not one line of at most {MAX_LABEL_CHARACTERS} characters")
    return codes, [" ".join(text.split()) for text in texts]


def few_labels(table: Sheet, name: str, most: int) -> tuple[NDArray[np.int64], list[str]] | None:
    """The column's `labels`, or None if it has over `most` values, or holds no labels."""
    try:
        if any(len(pc.unique(own)) > most for own in (table[name][: 20 * most], table[name])):
            return None
        return labels(table, name)
    except InputError, pa.ArrowException:
        return None


def few_values(table: Sheet, name: str, most: int) -> list[str]:
    """The different values among the column's `few_labels`, or none."""
    return found[1] if (found := few_labels(table, name, most)) else []


def holds(table: Sheet, name: str, label: str) -> NDArray[np.bool_]:
    """Which cells hold this `label`. Any other text may stand in the column."""
    column = table[name]
    if not (is_text(column) or _is_numeric(column)):
        return np.zeros(len(column), bool)
    distinct = pc.unique(column)
    fits = [label_key(str(value)) == label_key(label) for value in distinct.to_pylist()]
    return np.array(fits, bool)[np.asarray(pc.index_in(column, distinct))]


def flags(table: Sheet, name: str) -> NDArray[np.bool_]:
    """Where the column says yes. An empty cell says no."""
    codes, texts = labels(table, name)
    words = np.array([value_key(text) for text in texts])
    cause = (
        "should be 1 or 0, true or false, yes or no; "
        "or give the values that mean a failure in data.failed_when"
    )
    table.refuse(~np.isin(words, YES + NO + GAPS)[codes], name, cause)
    return np.isin(words, YES)[codes]
