"""Sums under one RLWE key for each client (after Bell et al., "ACORN", 2023, section 3.2).

Client i sends a * s_i + e_i + SCALE * x_i, where all clients derive the same a and use it once. Only the
sum of all uploads opens, under the sum of the keys. Integers are CKKS's coefficient encoding, and the
coefficients beyond the vector's end are not sent.
"""

import math
import sys
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from securefed.crypto import seal
from securefed.crypto.randomness import KeyStream
from securefed.crypto.ring import WORD, Buffer, Shape, Tally
from securefed.crypto.seal import DEGREE, MODULUS
from securefed.errors import InputError

SCALE_BITS = 12
MARGIN = 2 ** (SCALE_BITS - 2)  # a summed error beyond this counts as tampering
COEFFICIENT_BYTES = 6
_HALF_WORD = np.dtype("<u2")


class DecryptionError(Exception):
    """The ciphertext is not a sum of honest uploads. The error never says which coefficient showed it."""


def check(clients: int) -> None:
    """Refuse a system that cannot run ckks, or so many `clients` that their errors might near the margin."""
    if sys.platform != "linux":
        raise InputError("ckks needs Linux, where keys can reach SEAL without touching a disk; use mask")
    if 8 * seal.ERROR_DEVIATION * math.sqrt(clients) >= MARGIN:
        raise InputError(f"ckks cannot add {clients} clients exactly; use mask")


def coefficients(shape: Shape) -> int:
    """The number of coefficients that a vector of this `shape` takes.

    A wide value's limbs travel as half words, which leaves room for their carries.
    """
    return shape.narrow + 2 * shape.wide * shape.limbs


def new_secret() -> NDArray[np.int8]:
    """A fresh secret: `DEGREE` coefficients, each -1, 0 or 1."""
    with seal.ring() as ring:
        return ring.new_secret()


def key_of(secret: NDArray[np.integer]) -> bytes:
    """The key that `encrypt` and `decrypt` take, for a `secret` or for a sum of secrets."""
    with seal.ring() as ring:
        return ring.transformed(secret)


def encrypt(tally: Tally, key: bytes, public_seed: bytes) -> bytes:
    """Encrypt `tally` under the client's own `key`.

    All clients derive the polynomials a from `public_seed`, which must serve for one sum only.
    """
    values = np.concatenate([tally.narrow.view(np.int32), tally.carried().ravel().view(_HALF_WORD)])
    hidden = np.empty(len(values), np.int64)
    for part, pad in _pads(len(values), key, public_seed, with_error=True):
        hidden[part] = (pad + (values[part].astype(np.int64) << SCALE_BITS)) % MODULUS
    return _pack(hidden)


def decrypt(shape: Shape, payload: Buffer, summed_key: bytes, public_seed: bytes) -> Tally:
    """Open `payload`, the sum of all clients' uploads, with the key of the sum of their secrets.

    `public_seed` is the one that they encrypted with. A sum whose errors are too large raises
    `DecryptionError`. That is no proof of integrity, since a ciphertext can be altered on purpose.
    """
    hidden = _unpack(payload)
    values = np.empty(len(hidden), np.int32)
    sound = True
    for part, pad in _pads(len(hidden), summed_key, public_seed, with_error=False):
        noisy = (hidden[part] - pad + MODULUS // 2) % MODULUS - MODULUS // 2
        values[part] = (noisy + 2 ** (SCALE_BITS - 1)) >> SCALE_BITS
        # A value too large for a word shows here as a large error. No early exit tells where it was.
        sound &= bool(np.abs(noisy - (values[part].astype(np.int64) << SCALE_BITS)).max() <= MARGIN)
    if not sound:
        raise DecryptionError
    tally = Tally(shape)
    tally.narrow = values[: shape.narrow].view(WORD)
    halves = values[shape.narrow :].astype(np.int64)
    tally.wide += (halves[::2] + (halves[1::2] << 16)).reshape(tally.wide.shape)
    return tally


class EncryptedTally:
    """The coordinator's running sum of encrypted vectors of one `shape`. It needs no key and no SEAL."""

    def __init__(self, shape: Shape) -> None:
        self._sum = np.zeros(coefficients(shape), np.int64)

    def add(self, payload: Buffer) -> None:
        """Add one client's upload, as `encrypt` gave it."""
        self._sum += _unpack(payload)

    def payload(self) -> Buffer:
        """The sum so far, in the form that `decrypt` takes."""
        return _pack(self._sum % MODULUS)


def _pads(
    length: int, key: bytes, public_seed: bytes, *, with_error: bool
) -> Iterator[tuple[slice, NDArray[np.int64]]]:
    with seal.ring() as ring:
        starts = range(0, length, DEGREE)
        factors = islice(_uniform_polynomials(public_seed), len(starts))
        for start, product in zip(starts, ring.products(key, factors, with_error=with_error), strict=True):
            yield slice(start, start + DEGREE), product[: length - start]


def _uniform_polynomials(seed: bytes) -> Iterator[NDArray[np.uint64]]:
    stream = KeyStream(seed)
    while True:
        polynomial = stream.words(DEGREE, np.uint64)
        polynomial >>= 16
        if polynomial.max() < MODULUS:  # fails once in four million tries
            yield polynomial


def _pack(values: NDArray[np.int64]) -> bytes:
    """The low 32 bits of every coefficient, then the high 16."""
    return b"".join([values.astype(WORD).data, (values >> 32).astype(_HALF_WORD).data])


def _unpack(payload: Buffer) -> NDArray[np.int64]:
    count = len(payload) // COEFFICIENT_BYTES
    values = np.frombuffer(payload, _HALF_WORD, count, count * WORD.itemsize).astype(np.int64)
    values <<= 32
    values |= np.frombuffer(payload, WORD, count)
    return values
