"""Cryptographic randomness in bulk: AES-256 in counter mode."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

KEY_BYTES = 32
BLOCK_BYTES = 2**17  # small enough to stay in the processor's cache
BYTES_PER_NONCE = 2**35  # half of what GCM's counter reaches
_ZEROS = memoryview(bytes(BLOCK_BYTES))


class KeyStream:
    """Uniform words from one key, fresh from the operating system unless given. Calls continue the stream.

    The stream is AES-CTR from counter 2. It is made by encrypting zeros with GCM and dropping the tag,
    which gives the same bytes twice as fast, since OpenSSL uses wider instructions there.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._cipher = algorithms.AES256(secrets.token_bytes(KEY_BYTES) if key is None else key)
        self._nonce = -1
        self._next_nonce()

    def words[Word: np.integer](self, count: int, dtype: type[Word]) -> NDArray[Word]:
        """The next `count` integers, uniform over the whole range of `dtype`."""
        words = np.empty(count, dtype)
        raw = words.view(np.uint8).data
        for start in range(0, len(raw), BLOCK_BYTES):
            self.write(raw[start : start + BLOCK_BYTES])
        return words

    def read(self, size: int) -> bytes:
        """The next `size` bytes, at most BLOCK_BYTES."""
        self.write(memoryview(block := bytearray(size)))
        return bytes(block)

    def write(self, block: memoryview) -> None:
        """Overwrite a block of at most BLOCK_BYTES with the next bytes."""
        if self._written >= BYTES_PER_NONCE:
            self._next_nonce()
        self._written += self._encryptor.update_into(_ZEROS[: len(block)], block)

    def _next_nonce(self) -> None:
        self._nonce, self._written = self._nonce + 1, 0
        self._encryptor = Cipher(self._cipher, modes.GCM(self._nonce.to_bytes(12))).encryptor()
