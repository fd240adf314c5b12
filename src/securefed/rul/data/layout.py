"""Rows that are no readings, and readings in long format."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.headers import is_word
from securefed.rul.data.names import key
from securefed.rul.data.table import Sheet, check_size, is_text

MOST_SUMMARIES = 6  # at a table's end
_SUMMARY = re.compile(
    r"((grand |sub)?totals?|sum|average|avg|mean|median|min(imum)?|max(imum)?|count|std"
    r"|summe|gesamt(summe|ergebnis)?|somme|totale|summa|totaal)\W*"
)
_SUBTOTAL = re.compile(r"(.+ )?((sub)?total|ergebnis)")


def _texts(table: Sheet, row: int) -> list[str]:
    values = (column[row].as_py() for column in table.columns)
    return ["" if value is None else str(value) for value in values]


def without_units(table: Sheet, *, is_side: bool = False) -> Sheet:
    """The table without a first row that has no number, and has words above the numbers of the second."""
    if len(table.rows) < 2:
        return table
    first = _texts(table, 0)
    if is_side and first[0].lower() not in cells.GAPS:  # A side table's rows need have no number.
        return table
    if any(re.match(r"[-+.]?\d", cell) and not re.fullmatch(r"1(/.+)?|10\^.+", cell) for cell in first):
        return table
    pairs = [
        (cell, below)
        for cell, below in zip(first, _texts(table, 1), strict=True)
        if re.match(r"\W?\d", below)
    ]
    is_dashes = all(cell.lower() in cells.GAPS for cell in first)  # for units that are none
    if not is_dashes and 2 * sum(is_word(cell) for cell, _ in pairs) <= sum(
        cell.lower() not in cells.GAPS for cell, _ in pairs
    ):
        return table
    rest = table.only(np.arange(len(table.rows)) > 0)
    rest.units = {key(name): unit.strip("[]() ") for name, unit in zip(table.names, first, strict=True)}
    rest.notes.append("left out a row of units under the header")
    return rest


def without_summary(table: Sheet) -> Sheet:
    """The table without last rows that call themselves a total or the like.

    One that only holds sums is refused, since no asset's rows may be read by what other assets have.
    """
    keep = np.ones(len(table.rows), bool)
    for row in reversed(range(max(len(keep) - MOST_SUMMARIES, 2), len(keep))):
        texts = _texts(table, row)
        labels = [
            text
            for text, column in zip(texts, table.columns, strict=True)
            if is_word(text) and is_text(column) and pc.index(column, text).as_py() == row
        ]
        if not labels:
            break
        if labels[0] == next(filter(None, texts)) and _SUMMARY.fullmatch(key(labels[0])):
            keep[row] = False
            table.notes.append(f"left out row {table.rows[row]} of {table.source}, which sums it up")
        elif _sums_up(table, row):
            raise InputError(
                f"{table.source}, row {table.rows[row]}: {labels[0]!r:.60} holds the sums or the means of "
                "the rows above it: delete it, or call it Total"
            )
    return table if keep.all() else table.only(keep)


def _sums_up(table: Sheet, row: int) -> bool:
    """Whether most numbers in a row are the sums or the means of those above them."""
    matches = []
    for name, text in zip(table.names, _texts(table, row), strict=True):
        if not name or not re.match(r"\W?\d", text):
            continue
        try:
            (values,) = cells.numbers(table, [name])
        except InputError:
            continue
        above = values[:row][~np.isnan(values[:row])]
        if len(above) > 2 and above.std() > 0:
            is_sum = np.isclose(values[row], above.sum(), rtol=1e-4)
            matches.append(is_sum or abs(values[row] - above.mean()) < 0.005 * above.std())
    return sum(matches) > max(1, len(matches) / 2)


def arranged(table: Sheet, asset: str, time: str | None) -> Sheet:
    """The table without subtotals, and with a column for each sensor if it is in its site's long format."""
    if asset in table and is_text(column := table[asset]):
        counted = pc.value_counts(column.filter(pc.match_substring_regex(column, "(?i)(total|ergebnis)$")))
        totals = [
            label
            for label, count in (own.values() for own in counted.to_pylist())
            if _SUMMARY.fullmatch(key(label)) or (count == 1 and _SUBTOTAL.fullmatch(key(label)))
        ]
        if totals and not (is_total := np.asarray(pc.is_in(column, pa.array(totals)))).all():
            table = table.only(~is_total)
            table.notes.append(f"left out rows of totals, such as {totals[0]!r}")
    long, clock = table.spelling.form.long, table.spelling.form.clock
    if time and clock and time in table and clock in table:
        table = _with_clock(table, time, clock)
    if time and long and all(name in table for name in long):
        return _wide(table, [name for name in (asset, time) if name in table], *long)
    return table


def _with_clock(table: Sheet, time: str, clock: str) -> Sheet:
    """The table with the time of day joined to the date."""
    days, hours = (pc.cast(table[name], pa.string()) for name in (time, clock))
    days = pc.replace_substring_regex(days, r"[ T]00:00(:00(\.0+)?)?$", "")
    columns = list(table.columns)
    columns[table.place(time)] = pc.fill_null(pc.binary_join_element_wise(days, hours, " "), "")
    del columns[place := table.place(clock)]
    return replace(table, names=table.names[:place] + table.names[place + 1 :], columns=columns)


def _wide(table: Sheet, keys: list[str], sensor_column: str, value_column: str) -> Sheet:
    sensor, sensors = cells.labels(table, sensor_column)
    table.refuse(np.array([not name for name in sensors])[sensor], sensor_column, "names no sensor")
    merged, keyed = pd.factorize(np.array([key(name).rstrip(".") for name in sensors], object))
    sensor, sensors = merged[sensor], [sensors[index] for index in np.unique(merged, return_index=True)[1]]
    moment = np.zeros(len(sensor), np.int64)
    for name in keys:
        moment = pd.factorize(moment * len(moment) + _codes(table[name]))[0]
    count = int(moment.max()) + 1
    check_size(table.source, rows=count, columns=len(keyed))
    source = np.full((len(keyed), count), -1, np.int32)
    source[sensor, moment] = np.arange(len(moment))
    twice = source[sensor, moment] != np.arange(len(moment))
    table.refuse(twice, sensor_column, f"comes twice for one {' and '.join(map(repr, keys))}")
    names, columns, cell_rows = [], [], {}
    for name, column in zip(table.names, table.columns, strict=True):
        if key(name) not in (key(sensor_column), key(value_column)):
            names.append(name)
            columns.append(column.take(_most_telling(column, moment, count)))
    for name, rows in zip(sensors, source, strict=True):
        column = table[value_column].take(pa.array(rows, mask=rows < 0))
        names.append(name)
        columns.append(pc.fill_null(column, "") if is_text(column) else column)
        cell_rows[key(name)] = table.rows[rows].astype(np.int32)
    firsts = table.rows[np.unique(moment, return_index=True)[1]]
    return replace(table, names=names, columns=columns, rows=firsts, cell_rows=cell_rows)


def _codes(column: Any) -> Any:
    return np.asarray(pc.index_in(column, pc.unique(column)), np.int64)


def _most_telling(column: Any, moment: Any, count: int) -> Any:
    """For each moment its first row with a value, and one that is no "no" if there is any.

    A failure may be marked on the row of one sensor only.
    """
    rank = 2 * np.asarray(cells.is_gap(column), np.int64)
    if not (pa.types.is_temporal(column.type) or pa.types.is_nested(column.type)):
        rank += np.asarray(
            pc.is_in(pc.utf8_lower(pc.cast(column, pa.string())), pa.array([*cells.NO, "0.0"]))
        )
    best = np.full(count, 4 * len(rank))
    np.minimum.at(best, moment, rank * len(rank) + np.arange(len(rank)))
    return best % len(rank)
