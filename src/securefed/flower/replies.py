"""An app's reply as one vector, and the sum of such vectors as one reply."""

import math
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.arrays import FEW_VALUES, WIDE
from securefed.learning.settings import Table
from securefed.protocol.learner import Query, Segment, Vector

BEGIN = "securefed-begin"  # the record that marks a message for the app


class Part(Table):
    """One array or metric of a reply, under its `key` in the `record` of that name."""

    kind: Literal["array", "metric"]
    record: str
    key: str
    shape: tuple[int, ...]
    dtype: str


class Form(Table):
    """All that the server learns of one node's reply. `instruction` is a hash of the message it answers."""

    instruction: str
    weighted_by: str
    parts: tuple[Part, ...]

    def query(self, clients: int) -> Query:
        """The sum of so many `clients`' weighted values, and last of their weights."""
        length = sum(math.prod(part.shape) for part in self.parts) + 1
        if length <= FEW_VALUES:
            return Query("update", (Segment(length, WIDE.bound, WIDE.precision),))
        return Query("update", (Segment(length, 2.0 ** (38 - clients.bit_length()), 2.0**-24),))  # two words

    def mean(self, total: Vector) -> RecordDict:
        """The reply that holds the weighted means in `total`, with the total weight as its own."""
        content, start, weight = RecordDict(), 0, float(total[-1])
        for part in self.parts:
            values = total[start : (start := start + math.prod(part.shape))].reshape(part.shape) / weight
            if part.kind == "array":  # Flower's own mean of whole numbers is a float too.
                dtype = part.dtype if np.dtype(part.dtype).kind == "f" else np.float64
                content.array_records.setdefault(part.record, ArrayRecord())[part.key] = Array(
                    np.asarray(values, dtype)
                )
            else:
                record = content.metric_records.setdefault(part.record, MetricRecord())
                record[part.key] = weight if part.key == self.weighted_by else values.tolist()
        return content


def weighted(content: RecordDict, instruction: str, weighted_by: str, clients: int) -> tuple[Form, Vector]:
    """The form of the reply with this `content`, and its values times its weight. `Form` has the rest."""
    found: list[tuple[Part, NDArray[Any]]] = []
    for kind, records in (("array", content.array_records), ("metric", content.metric_records)):
        for name in sorted(records):
            for key, value in records[name].items():
                array = value.numpy() if isinstance(value, Array) else np.array(value, np.float64)
                if array.dtype.kind not in "biuf":
                    raise InputError(f"the reply's {key!r} does not hold real numbers")
                fields = {
                    "kind": kind,
                    "record": name,
                    "key": key,
                    "shape": array.shape,
                    "dtype": array.dtype.name,
                }
                found.append((Part.parse(fields), array))
    weights = [array for part, array in found if (part.kind, part.key) == ("metric", weighted_by)]
    if len(weights) != 1 or weights[0].shape or not weights[0] >= 0:
        raise InputError(f"the reply needs one metric {weighted_by!r} that is not negative, as its weight")
    form = Form(instruction=instruction, weighted_by=weighted_by, parts=tuple(part for part, _ in found))
    bound, weight, vector = form.query(clients).segments[0].bound, float(weights[0]), []
    for part, array in found:
        # The weight's own place stays empty, or the server would get the sum of the weights' squares.
        vector.append(array.astype(np.float64).ravel() * (0.0 if array is weights[0] else weight))
        if not np.abs(vector[-1]).max(initial=0) <= bound:
            raise InputError(
                f"the reply's {part.key!r} times its weight is not finite, or exceeds {bound:.1e}"
            )
    return form, np.concatenate([*vector, [weight]])
