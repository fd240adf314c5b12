"""Shamir's sharing of 256-bit secrets. The client at index i in the roster holds the value at i + 1."""

import math
import secrets
from collections.abc import Sequence

from securefed.crypto.randomness import KEY_BYTES

PRIME = 2**256 + 297  # the first above 2^256
SHARE_BYTES = 33


def split(secret: bytes, holders: Sequence[int], threshold: int) -> list[bytes]:
    """One share of `secret` for each index in `holders`. Fewer than `threshold` shares reveal nothing."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)] + [int.from_bytes(secret)]
    shares = []
    for holder in holders:
        value, point = 0, holder + 1
        for coefficient in coefficients:
            value = value * point + coefficient
        shares.append((value % PRIME).to_bytes(SHARE_BYTES))
    return shares


def weights(holders: Sequence[int]) -> list[int]:
    """Lagrange's weights at zero, which serve for every secret that these holders put together."""
    return [
        math.prod(other + 1 for other in holders if other != holder)
        * pow(math.prod(other - holder for other in holders if other != holder), -1, PRIME)
        % PRIME
        for holder in holders
    ]


def combine(shares: Sequence[bytes], weights: Sequence[int]) -> bytes:
    """The secret behind `shares`, given the `weights` of their holders in the same order.

    Wrong shares give a wrong secret, which the caller must notice.
    """
    value = sum(int.from_bytes(share) * weight for share, weight in zip(shares, weights, strict=True))
    return (value % PRIME).to_bytes(SHARE_BYTES)[-KEY_BYTES:]
