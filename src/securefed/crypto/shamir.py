"""Shamir's secret sharing over a small field, so that one product of matrices gives all shares.

A secret or a share is a row of `ELEMENTS` field elements, each shared on its own. The client at index i in
the roster holds the value at i + 1. Every sum stays below 2^53, so float64 computes it exactly.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.randomness import KeyStream

PRIME = 65521  # the last below 2^16
ELEMENTS = 17  # so a secret has 271 bits
SHARE_BYTES = 2 * ELEMENTS
_ELEMENT = np.dtype("<u2")


def secret(seed: bytes) -> bytes:
    """The uniform secret that `split` shares for this `seed`."""
    return _coefficients(seed, 1).tobytes()


def split(seed: bytes, holders: Sequence[int], threshold: int) -> list[bytes]:
    """One share of `secret(seed)` for each index in `holders`. Fewer than `threshold` reveal nothing."""
    values = _powers(tuple(holders), threshold) @ _coefficients(seed, threshold)
    return [share.tobytes() for share in _reduced(values)]


def combine(holders: Sequence[int], shares: Sequence[bytes]) -> list[bytes]:
    """The secrets behind `shares`, which has each holder's shares of all the secrets, one after another.

    Wrong shares give wrong secrets, which the caller must notice.
    """
    points = np.array(holders) + 1
    above, below = np.ones((2, len(points)), np.int64)
    for point in points:
        above = above * np.where(points == point, 1, point) % PRIME
        below = below * np.where(points == point, 1, point - points) % PRIME
    weights = above * [pow(int(value), -1, PRIME) for value in below] % PRIME  # Lagrange's, at zero
    total = np.zeros(len(shares[0]) // _ELEMENT.itemsize)
    for weight, own in zip(weights.astype(np.float64), shares, strict=True):
        total += weight * np.frombuffer(own, _ELEMENT)
    return [row.tobytes() for row in _reduced(total).reshape(-1, ELEMENTS)]


def _coefficients(seed: bytes, count: int) -> NDArray[np.uint16]:
    """The first `count` rows of coefficients, from the constant ones up."""
    stream, kept = KeyStream(seed), np.empty(0, _ELEMENT)
    while len(kept) < count * ELEMENTS:
        drawn = stream.words(count * ELEMENTS, np.uint16)
        kept = np.concatenate([kept, drawn[drawn < PRIME]])
    return kept[: count * ELEMENTS].reshape(count, ELEMENTS)


@lru_cache(maxsize=8)
def _powers(holders: tuple[int, ...], count: int) -> NDArray[np.float64]:
    points, powers = np.array(holders) + 1, np.ones((count, len(holders)), np.int64)
    for degree in range(1, count):
        powers[degree] = powers[degree - 1] * points % PRIME
    return powers.T.astype(np.float64)


def _reduced(values: NDArray[np.float64]) -> NDArray[np.uint16]:
    return (values.astype(np.int64) % PRIME).astype(_ELEMENT)
