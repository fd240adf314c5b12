"""Sums under one RLWE key for each client (after Bell et al., "ACORN", 2023, section 3.2).

Client i sends a * s_i + e_i + SCALE * x_i, where all clients derive the same a and use it once. Only the
sum of all uploads opens, under the sum of the keys. Integers are CKKS's coefficient encoding, and the
coefficients beyond the vector's end are not sent. A plaintext here is SCALE * x + e, with its error.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from securefed.crypto import seal
from securefed.crypto.masking import Mask
from securefed.crypto.randomness import KeyStream
from securefed.crypto.ring import WORD, Buffer, Shape, Tally, wrapped
from securefed.crypto.seal import DEGREE, MODULUS
from securefed.errors import InputError

SCALE_BITS = 12
ERROR_COINS = 21  # an error is the heads of so many coins, less those of as many more, as in SEAL
ERROR_DEVIATION = math.sqrt(ERROR_COINS / 2)
COEFFICIENT_BYTES = 6
_HALF_WORD = np.dtype("<u2")

Plaintext = NDArray[np.int64]


def check(clients: int) -> None:
    """Refuse a system that cannot run ckks, or so many `clients` that their errors might reach a value."""
    if sys.platform != "linux":
        raise InputError("ckks needs Linux, where keys can reach SEAL without touching a disk; use mask")
    if 16 * ERROR_DEVIATION * math.sqrt(clients) >= 2 ** (SCALE_BITS - 1):
        raise InputError(f"ckks cannot add {clients} clients exactly; use mask")


def coefficients(shape: Shape) -> int:
    """The number of coefficients that a vector of this `shape` takes.

    A wide value's limbs travel as half words, which leaves room for their carries.
    """
    return shape.narrow + 2 * shape.wide * shape.limbs


def key_of(parts: Iterable[Mask]) -> bytes:
    """A secret key in NTT form: the sum of the uniform polynomials that these `parts` give."""
    key = np.zeros(DEGREE, np.int64)
    for seed, subtract in parts:
        polynomial = next(_uniform_polynomials(seed)).view(np.int64)
        key += -polynomial if subtract else polynomial
    return _reduced(key).tobytes()


def encode(tally: Tally, error_seed: bytes) -> Plaintext:
    """The plaintext for the values of `tally`. The secret `error_seed` must serve for no other values."""
    values = np.concatenate([tally.narrow.view(np.int32), tally.carried().ravel().view(_HALF_WORD)])
    coins = KeyStream(error_seed).words(2 * len(values), np.uint32)
    heads = np.bitwise_count(coins & (2**ERROR_COINS - 1)).view(np.int8)
    return (values.astype(np.int64) << SCALE_BITS) + (heads[::2] - heads[1::2])


def decode(shape: Shape, plaintext: Plaintext) -> Tally:
    """The values of this `shape` in a `plaintext`, or in a sum of plaintexts."""
    values, tally = (plaintext + 2 ** (SCALE_BITS - 1)) >> SCALE_BITS, Tally(shape)
    tally.narrow[:], halves = values[: shape.narrow], values[shape.narrow :]
    tally.wide += (halves[::2] + (halves[1::2] << 16)).reshape(tally.wide.shape)
    return tally


def products(keys: Sequence[bytes], public_seed: bytes, length: int) -> NDArray[np.int64]:
    """The first `length` coefficients of a * key, as a row for each of one or two `keys`.

    All clients derive the polynomials a from `public_seed`, which must serve for one sum only.
    """
    rows, starts = np.empty((len(keys), length), np.int64), range(0, length, DEGREE)
    with seal.ring() as ring:
        factors = islice(_uniform_polynomials(public_seed), len(starts))
        for start, chunk in zip(starts, ring.products(keys, factors), strict=True):
            rows[:, start : start + DEGREE] = chunk[:, : length - start]
    return rows


def encrypt(plaintext: Plaintext, product: NDArray[np.int64]) -> bytes:
    """Encrypt `plaintext`, given the `product` with the client's own key."""
    return _pack(_reduced(product + plaintext))


def decrypt(ciphertext: Buffer, product: NDArray[np.int64]) -> Plaintext:
    """Open `ciphertext`, the sum of all clients' uploads, given the `product` with the sum of their keys."""
    return centred(unpack(ciphertext) - product)


def centred(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """The remainders of `values` by the modulus that lie nearest to zero."""
    return _reduced(values + MODULUS // 2) - MODULUS // 2


class EncryptedTally:
    """A running sum of ciphertexts of one `shape`, each followed by a tag of `tag_bytes`. It needs no key."""

    def __init__(self, shape: Shape, tag_bytes: int = 0) -> None:
        self._sum = np.zeros(coefficients(shape), np.int64)
        self._tag, self._tag_bytes = 0, tag_bytes

    def add(self, payload: Buffer) -> None:
        """Add one client's upload."""
        end = len(payload) - self._tag_bytes
        self._sum += unpack(payload[:end])
        self._tag += int.from_bytes(payload[end:], "little")

    def payload(self) -> Buffer:
        """The sum so far, in the form of an upload."""
        return _pack(_reduced(self._sum)) + wrapped(self._tag, self._tag_bytes)


def unpack(ciphertext: Buffer) -> NDArray[np.int64]:
    """The coefficients of a `ciphertext`, which has the low 32 bits of each and then the high 16."""
    count = len(ciphertext) // COEFFICIENT_BYTES
    values = np.frombuffer(ciphertext, _HALF_WORD, count, count * WORD.itemsize).astype(np.int64)
    values <<= 32
    values |= np.frombuffer(ciphertext, WORD, count)
    return values


def _pack(values: NDArray[np.int64]) -> bytes:
    return b"".join([values.astype(WORD).data, (values >> 32).astype(_HALF_WORD).data])


def _reduced(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """NumPy divides by a constant several times faster than it takes a remainder."""
    return values - values // MODULUS * MODULUS


def _uniform_polynomials(seed: bytes) -> Iterator[NDArray[np.uint64]]:
    stream = KeyStream(seed)
    while True:
        polynomial = stream.words(DEGREE, np.uint64)
        polynomial >>= 16
        if polynomial.max() < MODULUS:  # fails once in four million tries
            yield polynomial
