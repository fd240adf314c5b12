"""An app's reply as one vector, and the sum of such vectors as one reply."""

import logging
import math
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from numpy.typing import NDArray

from securefed.crypto.randomness import KeyStream
from securefed.errors import InputError, RunError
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
        """The sum of so many `clients`' weighted values, then of a flag for each part, then of
        their weights.
        """
        length = sum(math.prod(part.shape) + 1 for part in self.parts) + 1
        if length <= FEW_VALUES:
            return Query("update", (Segment(length, WIDE.bound, WIDE.precision),))
        return Query("update", (Segment(length, 2.0 ** (38 - clients.bit_length()), 2.0**-24),))  # two words

    def mean(self, total: Vector) -> RecordDict:
        """The reply that holds the weighted means in `total`, with the total weight as its own."""
        content, start, weight = RecordDict(), 0, float(total[-1])
        for part, is_spoilt in zip(self.parts, total[-1 - len(self.parts) : -1], strict=True):
            if is_spoilt and part.kind == "array":
                raise RunError(
                    f"some node's {part.key!r} is not finite, or too large to sum: its log says so"
                )
            values = total[start : (start := start + math.prod(part.shape))].reshape(part.shape) / weight
            if part.kind == "array":  # Flower's own mean of whole numbers is a float too.
                dtype = part.dtype if np.dtype(part.dtype).kind == "f" else np.float64
                content.array_records.setdefault(part.record, ArrayRecord())[part.key] = Array(
                    np.asarray(values, dtype)
                )
            else:
                record = content.metric_records.setdefault(part.record, MetricRecord())
                record[part.key] = (
                    weight
                    if part.key == self.weighted_by
                    else (values * (np.nan if is_spoilt else 1)).tolist()
                )
        return content


def weighted(content: RecordDict, instruction: str, weighted_by: str, clients: int) -> tuple[Form, Vector]:
    """The form of the reply with this `content`, and its values times its weight. `Form` has the rest."""
    found: list[tuple[Part, NDArray[Any]]] = []
    for kind, records in (("array", content.array_records), ("metric", content.metric_records)):
        for name in sorted(records):
            for key in sorted(records[name]) if kind == "metric" else records[name]:
                value = records[name][key]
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
    bound, weight, vector, flags = form.query(clients).segments[0].bound, float(weights[0]), [], []
    for part, array in found:
        # The weight's own place stays empty, or the server would get the sum of the weights' squares.
        is_empty = array is weights[0] or not weight
        values = np.zeros(array.size) if is_empty else array.astype(np.float64).ravel() * weight
        flags.append(not np.abs(values).max(initial=0) <= bound)
        if flags[-1]:
            # A refusal would let a server that chooses the model find this node's weight by trial. Zeros
            # would show it the sum without this node.
            logging.getLogger("flwr").error(
                "securefed: %r times its weight is not finite, or exceeds %.1e", part.key, bound
            )
            values = KeyStream().words(array.size, np.int64) * (bound / 2**63)
        vector.append(values)
    return form, np.concatenate([*vector, flags, [weight]])
