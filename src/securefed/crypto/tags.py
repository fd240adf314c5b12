"""A secret linear hash over the integers, so that the tags of vectors add up to the tag of their sum.

Under a pad that is used once, it is a Wegman-Carter authenticator. Two different vectors have a chosen
difference of tags with a chance of at most 2^-84 + 2^-96. docs/protocol.md gives the argument.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.keys import derive
from securefed.crypto.randomness import KeyStream

ROW = 256  # words of 32 bits times factors of 14 signed bits, so a row's sum is exact in float64
LANES = 6  # in each step: factors of 14 bits for a word, and pieces of 16 bits in a row's factor
_ROWS_A_BLOCK, _SUMS_A_BLOCK = 2**7, 2**12  # which stay in the processor's cache


def size(limbs: int) -> int:
    """The bytes of a tag on values of so many `limbs`. No difference of tags wraps around in them."""
    return 4 * max(limbs, 1) + 16


def tag(key: bytes, narrow: NDArray[np.uint32], limbs: Sequence[NDArray[np.uint32]]) -> int:
    """The tag under `key` of signed values: `narrow` ones, and wide ones given as `limbs`, lowest first."""
    total = _hash(derive(key, b"narrow"), narrow.view(np.int32))
    for number, limb in enumerate(limbs):
        words = limb.view(np.int32) if number == len(limbs) - 1 else limb
        total += _hash(derive(key, b"wide"), words) << 32 * number
    return total


def _hash(key: bytes, words: NDArray[np.integer]) -> int:
    """Shorten each row to `LANES` sums under small factors, then add all sums under large factors."""
    if not len(words):
        return 0
    stream = KeyStream(key)
    factors = (stream.words(ROW * LANES, np.int16) >> 2).reshape(ROW, LANES).astype(np.float64)
    whole = len(words) - len(words) % ROW
    rows, buffer = np.empty((whole // ROW + 1, LANES)), np.empty((_ROWS_A_BLOCK, ROW))
    for start in range(0, whole // ROW, _ROWS_A_BLOCK):
        block = words[:whole].reshape(-1, ROW)[start : start + _ROWS_A_BLOCK]
        buffer[: len(block)] = block
        np.matmul(buffer[: len(block)], factors, out=rows[start : start + len(block)])
    rows[-1] = words[whole:] @ factors[: len(words) - whole]

    sums, total = rows.ravel().astype(np.int64), 0
    for start in range(0, len(sums), _SUMS_A_BLOCK):
        part = sums[start : start + _SUMS_A_BLOCK]
        pieces = part.view(np.uint16).reshape(-1, 4).astype(np.float64)
        pieces[:, -1] = part >> 48  # the top piece carries the sign
        large = stream.words(len(part) * LANES, np.uint16).reshape(-1, LANES).astype(np.float64)
        for lane, products in enumerate((large.T @ pieces).astype(np.int64).tolist()):
            total += sum(product << 16 * (lane + piece) for piece, product in enumerate(products))
    return total
