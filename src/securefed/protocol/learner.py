"""All that the protocol knows of what is being learnt."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from securefed.dp.events import Gaussian

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Segment:
    """`length` consecutive entries of a vector, each at most `bound` in size at every client.

    They travel on a grid whose step is a power of two, at most `precision`. Without a precision the grid is
    the finest that fits each value into one 32-bit word.
    """

    length: int
    bound: float
    precision: float | None = None


@dataclass(frozen=True)
class Query:
    """The public description of one secure sum. Every client must describe the same one.

    Args:
        label: names the sum in the transcript and in errors.
        segments: the parts of the vector, in order.
        charge: what the upload costs in privacy, or None without differential privacy.
        clip: the largest L2 norm by which one unit moves the vector. With it, the protocol adds the noise. A
            charge without a clip is for a vector that the learner computed from values it had already noised.
        distributed: whether each client adds only a share of the noise, and not all of it.
        norm: the largest L2 norm of an honest total before its noise. With a clip, a total that lies beyond
            this and the noise's reach is scaled down before the learner sees it.
    """

    label: str
    segments: tuple[Segment, ...]
    charge: Gaussian | None = None
    clip: float | None = None
    distributed: bool = False
    norm: float = math.inf

    @property
    def length(self) -> int:
        """The number of entries in the vector."""
        return sum(segment.length for segment in self.segments)


class Learner(Protocol):
    """One client's side of a computation made of secure sums.

    A client that missed a round absorbs its total without having contributed, and a contribution may
    be left out of the total that follows it.
    """

    def describe(self) -> Query | None:
        """The next sum, or None when there is none. It depends on public values and totals alone."""

    def contribute(self) -> Vector:
        """This client's vector for the next sum."""

    def absorb(self, total: Vector) -> None:
        """Take the sum over the clients and move on to the next one."""

    def save(self) -> bytes:
        """All state that `restore` needs, given a learner built from the same plan and data."""

    def restore(self, state: bytes) -> None:
        """Go on from a `state` that `save` gave."""
