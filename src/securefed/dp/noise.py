"""Exact discrete Gaussian noise on a power-of-two grid. docs/privacy.md gives the argument."""

import decimal
import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.keys import checksum
from securefed.crypto.randomness import KEY_BYTES, KeyStream
from securefed.crypto.ring import Buffer
from securefed.errors import InputError

# Noise is this much wider than noise_multiplier * clip. That pays for rounding two parts of one clipped
# vector (sqrt(2) * ROUNDING), for the noise being discrete (0.004%) and for adding in float64 (0.04%).
ALLOWANCE = 0.004
ROUNDING = 0.0025
MIN_WIDTH = 2**10
MAX_WIDTH = 2**52


def share_deviation(clip: float, noise_multiplier: float, shares: int) -> float:
    """The standard deviation of each of `shares` independent draws that add up to the accounted noise.

    `clip` is the largest L2 norm by which one unit moves the vector, and the accounted noise has a deviation
    of `noise_multiplier` times that.
    """
    return noise_multiplier * clip * (1 + ALLOWANCE) / math.sqrt(shares)


def largest_step(clip: float, noise_multiplier: float, length: int, shares: int) -> float:
    """The step of the coarsest grid that the accounting covers, which is a power of two.

    Rounding can move two neighbouring vectors apart by one step in each of their `length` entries. The other
    arguments are those of `share_deviation`.
    """
    limit = ROUNDING * clip / math.sqrt(max(length, 1))
    if noise_multiplier:
        limit = min(limit, share_deviation(clip, noise_multiplier, shares) / MIN_WIDTH)
    return math.ldexp(0.5, math.frexp(limit)[1])


class Noise:
    """A source of secret noise. A `seed` makes it repeatable, and so voids the guarantee."""

    def __init__(self, seed: int | None = None) -> None:
        key = None if seed is None else hashlib.sha256(f"securefed noise {seed}".encode()).digest()
        self._stream, self._is_seeded, self._is_bound = KeyStream(key), seed is not None, False

    def bind(self, key: bytes) -> None:
        """Make the coming draws follow from a secret `key`, so that a repeated round draws them again."""
        if not self._is_seeded:
            self._stream, self._is_bound = KeyStream(key), True

    def prepare(self, rounded: Buffer) -> None:
        """Call this with the `rounded` values before their noise is drawn.

        A repeated round with other values then gets other noise. Under the same noise, their exact difference
        would show.
        """
        if self._is_bound:
            self._stream = KeyStream(checksum(rounded, key=self._stream.read(KEY_BYTES)))

    def integers(self, length: int, deviation_in_steps: float) -> NDArray[np.int64]:
        """`length` independent integers, each x with probability proportional to exp(-x^2 / (2 s^2)).

        s is `deviation_in_steps`, the standard deviation in steps of the grid.
        """
        drawn = np.zeros(length, np.int64)
        if deviation_in_steps == 0:
            return drawn
        if not 2 <= deviation_in_steps <= MAX_WIDTH:
            raise InputError(f"noise must be 2 to 2^52 grid steps wide, not {deviation_in_steps:.3g}")
        filled = 0
        while filled < length:
            # Just over half of the proposals are kept. The limit keeps the work in the processor's cache.
            kept = self._kept(min(2 * (length - filled) + 32, 2**14), deviation_in_steps)[: length - filled]
            drawn[filled : filled + len(kept)] = kept
            filled += len(kept)
        return drawn

    def add(self, values: NDArray[np.floating], clip: float, noise_multiplier: float) -> NDArray[np.float64]:
        """Round `values` to a grid, and add noise with a deviation of `noise_multiplier` times `clip`.

        `clip` is the largest L2 norm by which one unit moves the values.
        """
        step = largest_step(clip, noise_multiplier, values.size, 1)
        on_grid = np.rint(np.asarray(values, np.float64) / step).astype(np.int64)
        self.prepare(on_grid.tobytes())
        noise = self.integers(values.size, share_deviation(clip, noise_multiplier, 1) / step)
        return (on_grid + noise.reshape(values.shape)) * step

    def _kept(self, proposals: int, deviation: float) -> NDArray[np.int64]:
        """Rejection sampling under a staircase whose k-th stair from zero has height e^lift / 2^k."""
        bits = math.floor(math.log2(1.2 * deviation))
        lift = max(k * math.log(2) - (k * 2**bits / deviation) ** 2 / 2 for k in range(4)) + 1e-9

        stair = self._geometric(proposals)
        place = self._stream.words(proposals, np.uint64).view(np.int64)
        # The top bit mirrors x to -x - 1, so that each integer is proposed in exactly one way.
        x = ((stair << bits) | (place & (2**bits - 1))) ^ (place >> 63)

        # Keep x if a uniform number lies below its chance. The number's first 32 bits nearly always
        # settle that, by a margin far above the error of float64.
        chance = np.exp((stair + 32) * math.log(2) - lift - np.square(x / deviation) / 2)
        first_bits = self._stream.words(proposals, np.uint32)
        margin = chance - first_bits
        keep = margin > 0
        for i in np.flatnonzero(np.abs(margin) < 2):
            keep[i] = self._below(int(first_bits[i]), int(x[i]), int(stair[i]), deviation, lift)
        kept: NDArray[np.int64] = x.compress(keep)
        return kept

    def _geometric(self, count: int) -> NDArray[np.int64]:
        """The number of zero bits before the first one: k with probability 2^-(k + 1), without limit."""
        words = self._stream.words(count, np.uint32)
        zeros: NDArray[np.int64] = np.bitwise_count(~words & (words - np.uint32(1))).astype(np.int64)
        if not words.all():
            zeros[words == 0] += self._geometric(int(np.count_nonzero(words == 0)))
        return zeros

    def _below(self, uniform: int, x: int, stair: int, deviation: float, lift: float) -> bool:
        """Settle a close call, drawing more of the uniform number and computing more of the chance."""
        bits = 32
        while True:
            uniform = uniform << 32 | int(self._stream.words(1, np.uint32)[0])
            bits += 32
            with decimal.localcontext(decimal.Context(prec=bits // 3 + 20)):
                exponent = (x / decimal.Decimal(deviation)) ** 2 / 2 + decimal.Decimal(lift)
                margin = (-exponent).exp() * 2 ** (stair + bits) - uniform
                if abs(margin) >= 2:
                    return margin > 0
