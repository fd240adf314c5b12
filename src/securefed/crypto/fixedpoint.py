"""Real vectors as integers on power-of-two grids, with room for the sum over all clients."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.ring import Shape, Tally
from securefed.errors import InputError

MAX_EXPONENT = 450  # of a bound or a step; their ratio then stays within float64
_BLOCK = 2**15


class Grid(NamedTuple):
    """`length` multiples of 2^`exponent`, whose sums need `limbs` words."""

    length: int
    exponent: int
    limbs: int


def choose_grid(length: int, bound: float, precision: float | None, clients: int) -> Grid:
    """The finest grid that fits one word or, if that is coarser than `precision`, a wider one.

    It holds `length` values, each a sum over `clients` of numbers that are at most `bound` in size.
    """
    for size in (bound or 1.0, 1.0 if precision is None else precision):
        if not 2.0**-MAX_EXPONENT <= size <= 2.0**MAX_EXPONENT:
            raise InputError(
                f"a bound or precision must lie between 2^-{MAX_EXPONENT} and 2^{MAX_EXPONENT}, not {size}"
            )
    # One step is kept back for rounding.
    exponent = math.frexp(bound / ((2**31 - 1) // clients - 1))[1]
    if precision is None or 2.0**exponent <= precision:
        return Grid(length, exponent, 1)
    exponent = math.frexp(precision)[1] - 1
    largest_sum = clients * (math.ceil(math.ldexp(bound, -exponent)) + 1)
    return Grid(length, exponent, largest_sum.bit_length() // 32 + 1)


@dataclass(frozen=True)
class Layout:
    """How a vector maps to integers: one grid for each of its consecutive segments."""

    grids: tuple[Grid, ...]

    @cached_property
    def shape(self) -> Shape:
        """How many values take one word, how many take more, and how many words each of the latter takes."""
        narrow = sum(grid.length for grid in self.grids if grid.limbs == 1)
        wide = [grid for grid in self.grids if grid.limbs > 1 and grid.length]
        return Shape(narrow, sum(grid.length for grid in wide), max((grid.limbs for grid in wide), default=0))

    def encode(self, vector: NDArray[np.floating], tag_bytes: int = 0) -> Tally:
        """Round `vector`, which must be within its bounds, into a tally with room for a tag."""
        tally = Tally(self.shape, tag_bytes)
        for grid, source, part in self._slices():
            scale = 2.0**-grid.exponent
            if grid.limbs == 1:
                words = tally.narrow[part].view(np.int32)
                # Scaling by a power of two is exact in float32 as well, if that can hold the scale.
                exact = (
                    vector.dtype if vector.dtype == np.float32 and abs(grid.exponent) < 100 else np.float64
                )
                for start in range(0, grid.length, _BLOCK):
                    block = np.multiply(vector[source][start : start + _BLOCK], scale, dtype=exact)
                    words[start : start + _BLOCK] = np.rint(block, out=block)
            else:
                rest = np.rint(np.multiply(vector[source], scale, dtype=np.float64))
                for limb in tally.wide:
                    above = np.floor(rest / 2**32)
                    limb[part], rest = rest - above * 2**32, above
        return tally

    def shift(self, tally: Tally, steps: Iterable[NDArray[np.int64]]) -> None:
        """Move the values of `tally` by whole `steps`, which are given for each grid."""
        for (grid, _, part), own in zip(self._slices(), steps, strict=True):
            words = tally.narrow[part].view(np.int32) if grid.limbs == 1 else tally.wide[0, part]
            words += own

    def decode(self, tally: Tally) -> NDArray[np.float64]:
        """The real vector that `tally` stands for."""
        vector = np.empty(self.shape.narrow + self.shape.wide)
        limbs = tally.carried()
        for grid, target, part in self._slices():
            if grid.limbs == 1:
                steps = tally.narrow[part].view(np.int32)
            else:
                steps = limbs[-1, part].view(np.int32).astype(np.float64)
                for limb in limbs[-2::-1]:
                    steps = steps * 2**32 + limb[part]
            np.multiply(steps, 2.0**grid.exponent, out=vector[target])
        return vector

    def _slices(self) -> Iterator[tuple[Grid, slice, slice]]:
        """Where each grid's values lie in the vector, and among the narrow or the wide values."""
        narrow = wide = 0
        for grid in self.grids:
            in_vector = slice(narrow + wide, narrow + wide + grid.length)
            if grid.limbs == 1 or not grid.length:
                yield grid._replace(limbs=1), in_vector, slice(narrow, narrow := narrow + grid.length)
            else:
                yield grid, in_vector, slice(wide, wide := wide + grid.length)
