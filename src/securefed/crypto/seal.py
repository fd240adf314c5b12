"""Microsoft SEAL's ring arithmetic, through TenSEAL, on NumPy arrays."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

DEGREE = 4096
MODULUS = 2**48 - 2**14 + 1  # prime; SEAL allows up to 109 bits at this degree for 128-bit security

_HEADER = struct.Struct("<HBBBBHQ")  # magic, header size, version (2), compression, reserved, size
_POLYNOMIAL_BYTES = 8 * DEGREE
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class Ring:
    """Polynomials modulo X^DEGREE + 1 and MODULUS, on SEAL's objects.

    The bindings load and save only through a path. That path is a file in memory, so no key reaches a disk.
    """

    def __init__(self, file: int) -> None:
        import pyarrow
        from tenseal import sealapi

        self._api, self._context = sealapi, context()
        self._file, self._path = file, f"/proc/self/fd/{file}"
        self._codec = pyarrow.Codec("zstd")
        self._evaluator = sealapi.Evaluator(self._context)
        self._parameters = struct.pack("<4Q", *self._context.key_parms_id())
        header = sealapi.Serialization.SEALHeader()
        self._version = header.magic, header.header_size, header.version_major, header.version_minor
        # Form, polynomials, degree, primes, scale and correction factor
        self._pair_head = self._parameters + struct.pack("<?QQQdQ", True, 2, DEGREE, 1, 1.0, 1)

    def products(
        self, keys: Sequence[bytes], factors: Iterable[NDArray[np.uint64]]
    ) -> Iterator[NDArray[np.int64]]:
        """For each a in `factors`, the coefficients of a times each of one or two `keys`, all in NTT form."""
        # SEAL works only on pairs of polynomials, as ciphertexts. A lone key is paired with itself.
        both = self._array(*(np.frombuffer(key, np.uint64) for key in (keys[0], keys[-1])))
        pair, product = self._load(self._api.Ciphertext(), self._pair_head + both), self._api.Ciphertext()
        for factor in factors:
            body = self._parameters + struct.pack("<Qd", DEGREE, 1.0) + self._array(factor)
            self._evaluator.multiply_plain(pair, self._load(self._api.Plaintext(), body), product)
            self._evaluator.transform_from_ntt_inplace(product)
            yield self._read(product).reshape(2, DEGREE)[: len(keys)]

    def _read(self, pair: Any) -> NDArray[np.int64]:
        pair.save(self._path)
        saved = os.pread(self._file, os.fstat(self._file).st_size, _HEADER.size)
        start = len(self._pair_head + self._array())
        body = self._codec.decompress(saved, start + 2 * _POLYNOMIAL_BYTES, asbytes=True)
        return np.frombuffer(body, np.int64, 2 * DEGREE, start)

    def _array(self, *polynomials: NDArray[np.integer]) -> bytes:
        count = struct.pack("<Q", DEGREE * len(polynomials))
        return self._framed(b"".join([count, *(polynomial.data for polynomial in polynomials)]))

    def _framed(self, body: bytes) -> bytes:
        return _HEADER.pack(*self._version, 0, 0, _HEADER.size + len(body)) + body

    def _load(self, target: Any, body: bytes) -> Any:
        os.pwrite(self._file, self._framed(body), 0)
        target.load(self._context, self._path)
        return target


@cache
def context() -> Any:
    """SEAL's context for this ring. SEAL checks that its parameters give 128-bit security."""
    from tenseal import sealapi

    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus([sealapi.Modulus(MODULUS)])
    return sealapi.SEALContext(parameters, False, sealapi.SEC_LEVEL_TYPE.TC128)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@contextmanager
def ring() -> Iterator[Ring]:
    """A `Ring` whose file in memory is closed at the end of the block."""
    # Portable builds of Python lack os.memfd_create.
    file = _libc().memfd_create(b"securefed", _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield Ring(file)
    finally:
        os.close(file)
