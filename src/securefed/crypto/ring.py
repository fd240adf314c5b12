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
    """A running sum of vectors of one `shape`, and of their tags, which have `tag_bytes` each.

    As bytes: the narrow words, then each limb of all wide values, lowest limb first, then the tag.
    A wide value is one integer, and its carries are passed on before it is sent. Limbs that were summed
    apart would show the carries, which say more about the clients' values than their sum does.
    """

    def __init__(self, shape: Shape, tag_bytes: int = 0) -> None:
        self.shape, self.tag_bytes = shape, tag_bytes
        self._words = np.zeros(shape.words + tag_bytes // WORD.itemsize, WORD)
        self.narrow: NDArray[np.uint32] = self._words[: shape.narrow]
        self.wide: NDArray[np.int64] = np.zeros((shape.limbs, shape.wide), np.int64)
        self.tag = 0

    @classmethod
    def read(cls, shape: Shape, payload: Buffer) -> Self:
        """The tally of this `shape` in `payload`. What follows the vector is its tag."""
        tally = cls(shape, len(payload) - shape.words * WORD.itemsize)
        tally._words[:] = words = np.frombuffer(payload, WORD)
        tally.wide[:] = words[shape.narrow : shape.words].reshape(tally.wide.shape)
        tally.tag = int.from_bytes(words[shape.words :].tobytes(), "little")
        return tally

    def add(self, payload: Buffer) -> None:
        """Add the `payload` of another tally of the same shape."""
        words = np.frombuffer(payload, WORD, self.shape.words)
        self.narrow += words[: self.shape.narrow]
        self.wide += words[self.shape.narrow :].reshape(self.wide.shape)
        self.tag += int.from_bytes(payload[words.nbytes :], "little")

    def carried(self) -> NDArray[np.uint32]:
        """Pass on the carries, and return the limbs of the wide values, each within one word."""
        for limb in range(1, self.shape.limbs):
            self.wide[limb] += self.wide[limb - 1] >> 32
        self.wide &= 2**32 - 1
        return self.wide.astype(WORD)

    def payload(self) -> Buffer:
        """The tally as the bytes that are sent. They are a view, which later changes may reach."""
        self._words[self.shape.narrow : self.shape.words] = self.carried().ravel()
        self._words[self.shape.words :] = np.frombuffer(wrapped(self.tag, self.tag_bytes), WORD)
        return self._words.view(np.uint8).data


def wrapped(number: int, size: int) -> bytes:
    """The lowest `size` bytes of a `number` of any sign, lowest first."""
    return (number % 256**size).to_bytes(size, "little")
