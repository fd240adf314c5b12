"""The pin by which parties know that they have the same module, without exchanging code.

It has three parts: a hash of the tensors' names and shapes, a sketch of the outputs under made-up weights,
and a sketch of the starting weights. A sketch is a few random projections, and is compared with a tolerance,
since the last bits of a float depend on the hardware and on torch's version.
"""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from securefed.protocol.learner import Vector

PROJECTIONS = 3
TOLERANCE = 1e-4


def made_up(purpose: str, *shape: int) -> Vector:
    """Uniform numbers of mean 0 and variance 1, which depend on no library's random generator."""
    stream = hashlib.shake_128(purpose.encode()).digest(2 * math.prod(shape))
    return (np.frombuffer(stream, "<i2").reshape(-1) / 2**15 * 3**0.5).reshape(shape)


def sketch(parts: Iterable[tuple[str, Vector]]) -> tuple[float, ...]:
    """Projections of named arrays. Each array weighs the same, so a large one cannot hide a small one."""
    total = np.zeros(PROJECTIONS)
    for name, values in parts:
        tamed = np.arcsinh(np.nan_to_num(values.ravel()))
        total += made_up(f"sketch {name}", PROJECTIONS, tamed.size) @ tamed / max(tamed.size, 1) ** 0.5
    return tuple(total.tolist())


@dataclass(frozen=True)
class Architecture:
    """A pin: a hash of the `shapes`, and sketches of the `outputs` and of the weights at the `start`."""

    shapes: str
    outputs: tuple[float, ...]
    start: tuple[float, ...]

    @classmethod
    def from_text(cls, text: str) -> Self:
        """The pin in a plan's `training.architecture`."""
        shapes, *words = text.split()
        numbers = tuple(map(float, words))
        return cls(shapes, numbers[:PROJECTIONS], numbers[PROJECTIONS:])

    @property
    def text(self) -> str:
        """The value of `training.architecture`."""
        return " ".join([self.shapes, *(f"{number:.5f}" for number in (*self.outputs, *self.start))])

    def difference(self, other: Architecture, *, training: bool) -> str | None:
        """What sets the two apart, in words. The starting weights count only for `training`."""
        if self.shapes != other.shapes:
            return "other layers or shapes"
        if not np.allclose(self.outputs, other.outputs, rtol=0, atol=TOLERANCE):
            return "another forward computation"
        if training and not np.allclose(self.start, other.start, rtol=0, atol=TOLERANCE):
            return "other starting weights, frozen layers or dropout rates"
        return None
