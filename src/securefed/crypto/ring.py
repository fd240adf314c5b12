"""Vectors of integers that wrap around, in which every sum is taken."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Buffer = bytes | memoryview
WORD = np.dtype("<u4")


class Shape(NamedTuple):
    """`narrow` values modulo 2^32, then `wide` values modulo 2^(32 * limbs)."""

    narrow: int
    wide: int = 0
    limbs: int = 0

    @property
    def words(self) -> int:
        """The size of the vector in 32-bit words."""
        return self.narrow + self.wide * self.limbs


class Tally:
    """A running sum. As bytes: the narrow words, then each limb of all wide values, lowest limb first.

    A wide value is one integer, and its carries are passed on before it is sent. Limbs that were summed
    apart would show the carries, which say more about the clients' values than their sum does.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.narrow: NDArray[np.uint32] = np.zeros(shape.narrow, WORD)
        self.wide: NDArray[np.int64] = np.zeros((shape.limbs, shape.wide), np.int64)

    @classmethod
    def read(cls, shape: Shape, payload: Buffer) -> Self:
        """A read-only view of `payload` as a tally of this `shape`. Its narrow words are not copied."""
        tally = cls(shape._replace(narrow=0))
        words = np.frombuffer(payload, WORD)
        tally.shape, tally.narrow = shape, words[: shape.narrow]
        tally.wide += words[shape.narrow :].reshape(tally.wide.shape)
        return tally

    def add(self, payload: Buffer) -> None:
        """Add the `payload` of another tally of the same shape."""
        other = self.read(self.shape, payload)
        self.narrow += other.narrow
        self.wide += other.wide

    def carried(self) -> NDArray[np.uint32]:
        """Pass on the carries, and return the limbs of the wide values, each within one word."""
        for limb in range(1, self.shape.limbs):
            self.wide[limb] += self.wide[limb - 1] >> 32
        self.wide &= 2**32 - 1
        return self.wide.astype(WORD)

    def payload(self) -> Buffer:
        """The tally as the bytes that are sent."""
        words = np.concatenate([self.narrow, self.carried().ravel()]) if self.shape.wide else self.narrow
        return words.view(np.uint8).data
