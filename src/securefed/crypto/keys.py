"""Hashing, key derivation, and short secrets sealed under a key that is used once."""

import hashlib
import secrets
import struct

from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from securefed.crypto.randomness import KEY_BYTES
from securefed.crypto.ring import Buffer

SEAL_OVERHEAD = 16
_NUMBER = struct.Struct(">Qq")
_NONCE = bytes(12)


def new_secret() -> bytes:
    """32 random bytes from the operating system."""
    return secrets.token_bytes(KEY_BYTES)


def digest(label: str, *parts: bytes | int) -> bytes:
    """SHA-256 over a label and parts, each after its length, so that no two lists hash the same bytes."""
    encoded = [
        _NUMBER.pack(8, part) if isinstance(part, int) else len(part).to_bytes(8) + part
        for part in (b"securefed 1 " + label.encode(), *parts)
    ]
    return hashlib.sha256(b"".join(encoded)).digest()


def checksum(*parts: Buffer, key: bytes | None = None) -> bytes:
    """The BLAKE3 hash of the `parts` laid end to end. With a secret `key` it is a pseudorandom function."""
    hasher = blake3(key=key) if key else blake3()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def derive(secret: bytes, context: bytes, size: int = KEY_BYTES) -> bytes:
    """A key of `size` bytes for the one use of a uniform `secret` that `context` names."""
    return HKDFExpand(SHA256(), size, context).derive(secret)


def seal(secret: bytes, context: bytes, content: bytes) -> bytes:
    """Encrypt `content` with AES-GCM, so that it opens only with the same `secret` and `context`.

    There is no nonce, so a secret and a context must never seal two different contents.
    """
    return AESGCM(derive(secret, context)).encrypt(_NONCE, content, None)


def unseal(secret: bytes, context: bytes, box: bytes) -> bytes:
    """The content of `box`. Raises `InvalidTag` unless it was sealed with this `secret` and `context`."""
    return AESGCM(derive(secret, context)).decrypt(_NONCE, box, None)
