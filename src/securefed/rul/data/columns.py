"""A table's columns as the arrays that their parts in the plan call for."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.names import label_key, value_key
from securefed.rul.data.regimes import label_hashes
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import holds_timestamps, timestamps
from securefed.rul.plan import Data, Mark

MAX_REGIME_LABELS = 100
BLANK, UNLISTED = -1, -2  # in place of a label's index
MARKS = {"failures": " failures", "repairs": " repairs"}  # among columns, whose names have no such space
LIMITS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

type Columns = dict[str, NDArray[Any]]


def input_columns(data: Data) -> list[str]:
    """The columns that describe an asset at a time. Each may stand among the readings or the attributes."""
    limit = [data.limit.column] if data.limit else []
    age = [data.age] if data.age and data.age != data.time else []
    return list(dict.fromkeys([*data.features, *data.regime, *(data.categories or ()), *limit, *age]))


def read_inputs(table: Sheet, data: Data, names: Sequence[str], numeric: Sequence[str] = ()) -> Columns:
    """These `names` from `input_columns`, and further `numeric` columns, which share their decimal mark."""
    values: Columns = {}
    for name in names:
        if name in (data.optional or ()) and name not in table:
            values[name] = np.full(len(table.rows), np.nan)
        elif name in data.regime and name not in data.bins:
            values[name] = _regime_labels(table, name)
        elif name in (data.categories or ()):
            values[name] = listed_labels(table, name, (data.categories or {})[name])
        elif name == data.age and data.time_unit and holds_timestamps(table, name):
            values[name] = timestamps(table, name, allow_gaps=True)
    sensors = [name for name in names if name not in values]
    everything = list(dict.fromkeys([*sensors, *numeric]))
    return values | dict(zip(everything, cells.numbers(table, everything, sensors), strict=True))


def read_times(table: Sheet, name: str, data: Data) -> NDArray[Any]:
    """A column of times: timestamps if the plan has a `time_unit`, and otherwise numbers."""
    if data.time_unit:  # a bare number would be a spreadsheet's days, or seconds, or hours
        return timestamps(table, name)
    check_no_timestamps(table, name)
    (times,) = cells.numbers(table, [name])
    table.refuse(np.isnan(times), name, "is not a time")
    return times


def check_no_timestamps(table: Sheet, name: str) -> None:
    """Refuse dates in a time column that the plan takes for numbers."""
    if holds_timestamps(table, name):
        raise InputError(f"{table.where(0, name)}: timestamps need data.time_unit, the horizon's unit")


def listed_labels(table: Sheet, name: str, listed: Sequence[str]) -> NDArray[np.int8]:
    """Each cell's index among the `listed` values, or `BLANK` or `UNLISTED`."""
    codes, texts = cells.labels(table, name)
    places = dict.fromkeys(cells.GAPS, BLANK) | {
        label_key(label): index for index, label in enumerate(listed)
    }
    return np.array([places.get(value_key(text), UNLISTED) for text in texts], np.int8)[codes]


def marks(table: Sheet, mark: Mark) -> NDArray[np.bool_]:
    """Where a column says so, in words or by its condition. A gap says no."""
    if not mark.condition:
        return cells.flags(table, mark.column)
    sign, values = mark.condition
    places = listed_labels(table, mark.column, [value for value in values.split(",") if value.strip()])
    return places >= 0 if sign == "=" else places == UNLISTED


def _regime_labels(table: Sheet, name: str) -> NDArray[np.uint64]:
    codes, texts = cells.labels(table, name)
    if len(texts) > MAX_REGIME_LABELS:
        raise InputError(
            f"{table.where(int((codes == MAX_REGIME_LABELS).argmax()), name)}: "
            f"over {MAX_REGIME_LABELS} different regimes; a measured setting needs edges in data.bins"
        )
    keys = [label_key(text) for text in texts]
    return np.where([text in ("", "nan") for text in keys], np.uint64(0), label_hashes(keys))[codes]
