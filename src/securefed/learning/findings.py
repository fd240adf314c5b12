"""The simplest learners, whose whole state is a few named arrays."""

from collections.abc import Callable

import msgpack
import numpy as np
import safetensors.numpy

from securefed.learning.trainer import Tensors, Trainer
from securefed.protocol.learner import Query, Vector


class Findings(Trainer):
    """A learner whose state and result are the named arrays in `found`.

    By itself it takes part in no sum, which suits a model that a client has fitted alone. A subclass adds its
    sums, and keeps its state in `_found` so that it is saved and restored.
    """

    def __init__(self, found: Tensors) -> None:
        self._found = found

    def describe(self) -> Query | None:
        return None

    def contribute(self) -> Vector:
        raise AssertionError("there is no sum")

    def absorb(self, total: Vector) -> None:
        raise AssertionError("there is no sum")

    def save(self) -> bytes:
        return safetensors.numpy.save(self._found)

    def restore(self, state: bytes) -> None:
        self._found = {name: array.copy() for name, array in safetensors.numpy.load(state).items()}

    def progress(self) -> float:
        return float(bool(self._found))

    def export(self) -> Tensors:
        return self._found

    def curves(self) -> dict[str, list[float]]:
        return {}


class OneSum(Findings):
    """A learner with one sum, `query`. It sends `vector`, and keeps what `conclude` makes of the total."""

    def __init__(self, query: Query, vector: Vector, conclude: Callable[[Vector], Tensors]) -> None:
        super().__init__({})
        self._query, self._vector, self._conclude = query, vector, conclude

    def describe(self) -> Query | None:
        return None if self._found else self._query

    def contribute(self) -> Vector:
        return self._vector

    def absorb(self, total: Vector) -> None:
        self._found = self._conclude(total)


class OverAllCohorts(Trainer):
    """Repeats each sum of a `learner` for every one of the `cohorts`, and gives it their totals added up."""

    def __init__(self, learner: Findings, cohorts: int) -> None:
        self._learner, self._cohorts = learner, cohorts
        self._turn, self._total = 0, np.zeros(1)

    def describe(self) -> Query | None:
        return self._learner.describe()

    def contribute(self) -> Vector:
        return self._learner.contribute()

    def absorb(self, total: Vector) -> None:
        self._turn, self._total = self._turn + 1, self._total + total
        if self._turn == self._cohorts:
            self._learner.absorb(self._total)
            self._turn, self._total = 0, np.zeros(1)

    def save(self) -> bytes:
        return msgpack.packb([self._learner.save(), self._turn, self._total.astype("<f8").tobytes()])

    def restore(self, state: bytes) -> None:
        own, self._turn, total = msgpack.unpackb(state)
        self._learner.restore(own)
        self._total = np.frombuffer(total, "<f8").copy()

    def progress(self) -> float:
        return self._learner.progress()

    def export(self) -> Tensors:
        return self._learner.export()

    def curves(self) -> dict[str, list[float]]:
        return {}
