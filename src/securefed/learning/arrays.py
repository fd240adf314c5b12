"""FedAvg and FedPer over named arrays that a user's own function trains."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.clipping import clipped
from securefed.learning.findings import Findings
from securefed.learning.trainer import Tensors
from securefed.protocol.learner import Query, Segment, Vector

# A small model can afford several words a value, and so needs no bound from its user.
FEW_VALUES = 10_000
WIDE = Segment(1, 2.0**60, 2.0**-60)
DEFAULT_BOUND = 8.0
RUNNING_STATISTICS = ("running_mean", "running_var")  # torch's names. They are in the units of the data.
LEAST_SHARE = 2**-6  # of the last total of weights, below which a sum is too coarse to use

Fit = Callable[[Tensors, int], tuple[Tensors, float]]


def is_statistic(name: str, array: NDArray[Any]) -> bool:
    """Whether the `array` of this `name` is a counter or a running statistic, and not trained weights."""
    return array.dtype.kind != "f" or name.endswith(RUNNING_STATISTICS)


class ArrayLearner(Findings):
    """Averages what `fit` makes of the `start` for so many `rounds`. Arrays named in `personal` stay here.

    `fit` gives arrays of the right names and shapes, and does not change those that it gets.
    The arrays in `start` are changed in place.
    """

    def __init__(self, start: Tensors, fit: Fit, personal: Collection[str], rounds: int) -> None:
        super().__init__({f"array {name}": array for name, array in start.items()} | {"round": np.array(0)})
        self._fit, self._rounds, self._personal = fit, rounds, personal
        self._names = list(start)
        shared = [name for name in start if name not in personal]
        self._unbounded = {name for name in shared if is_statistic(name, start[name])}
        self._shared = sorted(shared, key=self._unbounded.__contains__)
        self._size = sum(start[name].size for name in shared)

    @property
    def round(self) -> int:
        """How many rounds of training are complete."""
        return int(self._found["round"])

    def progress(self) -> float:
        return self.round / self._rounds

    def export(self) -> Tensors:
        return {name: self._found[f"array {name}"] for name in self._names}

    def _train(self) -> tuple[Tensors, float]:
        arrays, weight = self._fit(self.export(), self.round)
        for name in self._personal:
            self._found[f"array {name}"] = np.array(
                arrays[name], self._found[f"array {name}"].dtype, order="C"
            )
        return arrays, weight

    def _parts(self, vector: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
        """Each shared array's name and values, with its part of `vector` in the same shape."""
        start = 0
        for name in self._shared:
            array = self._found[f"array {name}"]
            yield name, array, vector[start : (start := start + array.size)].reshape(array.shape)

    def _moves(self, trained: Tensors, vector: NDArray[Any]) -> None:
        """Fill `vector` with how far the `trained` arrays lie from the shared ones."""
        for name, array, part in self._parts(vector):
            exact = vector.dtype if array.dtype.kind == "f" else np.float64
            with np.errstate(invalid="ignore", over="ignore"):
                np.subtract(trained[name], array, out=part, dtype=exact, casting="unsafe")
                if not np.isfinite(part.sum()):  # An infinity that stays, as in a mask, has not moved.
                    part[trained[name] == array] = 0

    def _move(self, total: Vector, factor: float) -> None:
        total *= factor
        for _, array, part in self._parts(total):
            step = part if array.dtype.kind == "f" else np.rint(part).astype(np.int64)
            np.add(
                array, step.astype(array.dtype) if array.dtype.kind == "u" else step, array, casting="unsafe"
            )
        self._found["round"] = np.array(self.round + 1)


class WeightedArrays(ArrayLearner):
    """Each client's move counts by the weight that `fit` gives, which only ever travels inside a sum.

    A client sends its move times its share of the last total of weights, so that a value takes one word.
    A first sum gives that total for the first round. No such product may exceed `bound`. A round whose
    total falls far below the last is taken again.
    """

    def __init__(
        self, start: Tensors, fit: Fit, personal: Collection[str], rounds: int, bound: float | None
    ) -> None:
        super().__init__(start, fit, personal, rounds)
        count = sum(start[name].size for name in self._shared if name not in self._unbounded)
        self._is_wide = bound is None and self._size <= FEW_VALUES
        self._bounded = (
            replace(WIDE, length=count) if self._is_wide else Segment(count, bound or DEFAULT_BOUND)
        )
        is_single = not self._is_wide and all(start[name].dtype != np.float64 for name in self._shared)
        self._dtype = np.float32 if is_single else np.float64
        self._query = Query("update", (self._bounded, replace(WIDE, length=self._size - count + 1)))

    def describe(self) -> Query | None:
        if self.round == self._rounds:
            return None
        return self._query if "scale" in self._found else Query("weight", (WIDE,))

    def contribute(self) -> Vector:
        if "waiting" in self._found:
            vector, weight = self._found.pop("waiting"), float(self._found.pop("weight"))
        else:
            trained, weight = self._train()
            self._moves(trained, vector := np.ones(self._size + 1, self._dtype))
        if "scale" not in self._found:
            self._found |= {"waiting": vector, "weight": np.array(weight)}
            return np.array([weight])
        if not weight:  # A site without data may well have no finite mean.
            return np.zeros_like(vector)
        vector *= weight / float(self._found["scale"])
        for name, _, part in self._parts(vector):
            self._check(name, part, WIDE.bound if name in self._unbounded else self._bounded.bound)
        return vector

    def absorb(self, total: Vector) -> None:
        shares = float(total[-1])
        if "scale" not in self._found:
            self._found["scale"] = np.array(shares or 1.0)
            return
        for key in ("waiting", "weight"):  # of a client that has missed the first round
            self._found.pop(key, None)
        scale = self._found.pop("scale") * shares
        if shares:  # or else the next round needs a new total
            self._found["scale"] = np.array(scale)
        if self._is_wide or not 0 < shares < LEAST_SHARE:
            self._move(total, 1 / shares if shares else 0.0)

    def _check(self, name: str, move: NDArray[Any], bound: float) -> None:
        largest = float(np.maximum(move.max(initial=0), -move.min(initial=0)))
        if not math.isfinite(largest):
            raise InputError(f"in round {self.round}, fit gave {name!r} a value that is not finite")
        if largest > bound:
            raise InputError(
                f"in round {self.round}, {name!r} moved by {largest:g} times this client's share of the "
                f"weights, and the bound is {bound:g}: make an agreement with a larger bound"
            )


class ClientPrivateArrays(ArrayLearner):
    """DP-FedAvg (McMahan et al., 2018): each client's whole move is clipped, and all weigh the same."""

    def __init__(
        self, start: Tensors, fit: Fit, personal: Collection[str], rounds: int, budget: Budget
    ) -> None:
        super().__init__(start, fit, personal, rounds)
        self._clip, self._clients = budget.privacy.clip, budget.senders
        self._query = budget.client_query("update", self._size, rounds)

    def describe(self) -> Query | None:
        return self._query if self.round < self._rounds else None

    def contribute(self) -> Vector:
        move = np.zeros(self._size)
        try:
            self._moves(self._train()[0], move)
            if not np.isfinite(move).all():
                raise InputError("fit gave a value that is not finite")
        except Exception:  # Stopping here would tell of the data.
            logging.getLogger("securefed").exception("the update of round %d counts as zero", self.round)
            move[:] = 0
        return clipped(move, self._clip)

    def absorb(self, total: Vector) -> None:
        self._move(total, 1 / self._clients)
