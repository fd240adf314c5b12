"""One secure sum of plain arrays, through the real protocol and without torch."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from securefed.errors import InputError
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation, Reveal, SchemeName
from securefed.protocol.learner import Query, Segment, Vector
from securefed.protocol.refusals import OutOfRange
from securefed.transport.inprocess import Simulation, Summary


@dataclass(frozen=True)
class SecureSum:
    """The outcome of `secure_sum`."""

    total: Vector  # over the clients that stayed, in the shape of one vector
    uploads: list[bytes]  # the message in which each of them sent its vector
    traffic: Summary


class _OneVector:
    def __init__(self, vector: Vector, query: Query, totals: list[Vector]) -> None:
        self._vector, self._totals = vector, totals
        self._query: Query | None = query

    def describe(self) -> Query | None:
        return self._query

    def contribute(self) -> Vector:
        return self._vector.ravel()

    def absorb(self, total: Vector) -> None:
        self._totals[:], self._query = [total], None

    def save(self) -> bytes:
        return b"" if self._query else self._totals[0].tobytes()

    def restore(self, state: bytes) -> None:
        if state:
            self.absorb(np.frombuffer(state))


def secure_sum(
    vectors: Sequence[ArrayLike],
    *,
    scheme: SchemeName = "mask",
    bound: float = 8.0,
    precision: float | None = None,
    dropouts: int = 0,
    drop: Iterable[int] = (),
    colluders: int = 1,
    reveal: Reveal = "clients",
) -> SecureSum:
    """Add one vector for each client: a whole run of one round, with all parties in this process.

    Args:
        vectors: one array, tensor or list of numbers for each client, all of one shape.
        scheme: how they are hidden: "mask", "ckks", or "plain", which hides nothing.
        bound: no entry may exceed it in size.
        precision: the largest step to which entries may be rounded. Without it the step is about clients *
            bound / 2^30.
        dropouts: how many clients the sum may go without.
        drop: the indices of the clients that vanish, at the worst moment: after their peers have masked
            against them, and before they upload.
        colluders: how many clients may side with the coordinator.
        reveal: who can read the sum: the "clients" alone, or the "coordinator" too.
    """
    try:
        # A single sum has no other sum to be compared with, so dropouts expose nobody.
        rules = Aggregation(
            scheme=scheme, dropouts=dropouts, colluders=colluders, reveal=reveal, accept_exposure=True
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}: {first['msg']}") from None
    arrays = [_numbers(vector, index) for index, vector in enumerate(_listed(vectors, "vectors"))]
    rules.check(len(arrays), private=False)
    if odd := next((index for index, array in enumerate(arrays) if array.shape != arrays[0].shape), None):
        raise InputError(f"vector {odd} has shape {arrays[odd].shape}, and vector 0 has {arrays[0].shape}")
    gone = {int(index) if isinstance(index, Integral) else -1 for index in _listed(drop, "drop")}
    if len(gone) > rules.dropouts or not gone <= set(range(len(arrays))):
        raise InputError(f"drop must list at most dropouts = {dropouts} indices from 0 to {len(arrays) - 1}")

    step = None if precision is None else _size(precision, "precision")
    query = Query("sum", (Segment(arrays[0].size, _size(bound, "bound"), step),))
    totals: list[Vector] = []
    uploads: list[bytes] = []
    learners = {str(index): _OneVector(array, query, totals) for index, array in enumerate(arrays)}

    def keep(name: str, request: bytes, reply: bytes) -> None:
        # After the sum, clients answer a request to upload with `close`.
        if messages.read_frame(request).fields["ask"] == "upload" and len(uploads) < len(arrays) - len(gone):
            uploads.append(reply)

    def away(name: str, round: int, stage: messages.StageName) -> bool:
        return int(name) in gone and (round > 0 or stage not in ("hello", "setup", "group"))

    with Simulation(rules, learners, tap=keep) as simulation:
        try:
            traffic = simulation.run(away)
        except OutOfRange as error:
            name = next(name for name, client in simulation.clients.items() if client.error)
            raise InputError(f"vector {name}{str(error).removeprefix(query.label)}") from None
    return SecureSum(totals[0].reshape(arrays[0].shape), uploads, traffic)


def _listed(values: Any, name: str) -> list[Any]:
    # These can be iterated, but not to the values that were meant.
    if not isinstance(values, str | bytes | Mapping):
        with suppress(TypeError):
            return list(values)
    raise InputError(f"{name} should be a list, not {type(values).__name__}")


def _size(value: Any, name: str) -> float:
    if not isinstance(value, Real) or value < 0 or not value <= sys.float_info.max:
        raise InputError(f"{name} should be a finite number that is not negative (got {value!r:.40})")
    return float(value)


def _plain(vector: Any) -> Any:
    """Tensors, also within lists, without their gradient, device or special type. torch is never imported."""
    if hasattr(vector, "detach") and hasattr(vector, "is_complex"):
        tensor = vector.detach().cpu().to_dense()
        return tensor.double() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    if isinstance(vector, list | tuple) and vector and not isinstance(vector[0], int | float):
        return [_plain(part) for part in vector]
    return vector


def _numbers(vector: ArrayLike, index: int) -> Vector:
    if np.ma.isMaskedArray(vector) and np.ma.is_masked(vector):
        raise InputError(f"vector {index} has masked entries: fill them")
    try:
        array = np.asarray(_plain(vector))
    except ValueError, TypeError, RuntimeError:
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise InputError(f"vector {index} is not an array of real numbers")
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
