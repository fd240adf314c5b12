"""Learners that end with something to keep, and how two of them run in turn."""

from collections.abc import Callable
from typing import Any, Protocol

import msgpack
from numpy.typing import NDArray

from securefed.protocol.learner import Learner, Query, Vector

Tensors = dict[str, NDArray[Any]]


class Trainer(Learner, Protocol):
    """A learner that ends with something to keep, and can say how far it has come."""

    def progress(self) -> float:
        """From 0 to 1."""

    def export(self) -> Tensors:
        """What was learnt, once `describe` gives None."""

    def curves(self) -> dict[str, list[float]]:
        """Losses by round, for the client's own report. NaN marks a round without one."""


class Staged:
    """Runs `first` to its end, then the learner that `then` builds from what it learnt."""

    def __init__(self, first: Trainer, then: Callable[[Tensors], Trainer]) -> None:
        self._first, self._then = first, then
        self._current = first
        self._first_state = b""
        self._move_on()

    @property
    def current(self) -> Trainer:
        """The learner whose turn it is."""
        return self._current

    def _move_on(self) -> None:
        if self._current is self._first and self._first.describe() is None:
            self._first_state = self._first.save()
            self._current = self._then(self._first.export())

    def describe(self) -> Query | None:
        return self._current.describe()

    def contribute(self) -> Vector:
        return self._current.contribute()

    def absorb(self, total: Vector) -> None:
        self._current.absorb(total)
        self._move_on()

    def save(self) -> bytes:
        finished = [] if self._current is self._first else [self._first_state]
        return bytes(msgpack.packb([*finished, self._current.save()]))

    def restore(self, state: bytes) -> None:
        self._current = self._first
        for stage in msgpack.unpackb(state):
            self._current.restore(stage)
            if self._current is self._first:
                self._move_on()

    def progress(self) -> float:
        return 0.0 if self._current is self._first else self._current.progress()

    def export(self) -> Tensors:
        return self._first.export() | self._current.export()

    def curves(self) -> dict[str, list[float]]:
        return self._current.curves()
