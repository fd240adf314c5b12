"""Hashing, key agreement between two clients, and short secrets sealed from one to the other."""

import hashlib
import secrets
import struct

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from securefed.crypto.randomness import KEY_BYTES

_NUMBER = struct.Struct(">Qq")
_NONCE_BYTES = 12
SEAL_OVERHEAD = _NONCE_BYTES + 16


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


def derive(secret: bytes, context: bytes) -> bytes:
    """A key for the one use of a uniform `secret` that `context` names."""
    return HKDFExpand(SHA256(), KEY_BYTES, context).derive(secret)


class ExchangeKey:
    """An X25519 key, made from 32 `secret` bytes, of the client at index `owner` in the roster."""

    def __init__(self, secret: bytes, owner: int) -> None:
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self._owner = owner
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, peer: int, peer_key: bytes, run: bytes) -> bytes:
        """The secret shared in this `run` with the client at index `peer`, whose public key is given.

        A key of small order raises ValueError. Both indices go into the secret: a client that copied
        another's key could otherwise make two masks cancel.
        """
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(peer_key))
        pair = struct.pack(">II", *sorted((self._owner, peer)))
        return HKDF(SHA256(), KEY_BYTES, salt=run, info=b"securefed 1 pair" + pair).derive(shared)


def seal(pair_secret: bytes, context: bytes, content: bytes) -> bytes:
    """Encrypt `content` with AES-GCM, so that it opens only with the same `pair_secret` and `context`."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(derive(pair_secret, context)).encrypt(nonce, content, None)


def unseal(pair_secret: bytes, context: bytes, box: bytes) -> bytes:
    """The content of `box`. Raises `InvalidTag` unless it was sealed with this secret and `context`."""
    return AESGCM(derive(pair_secret, context)).decrypt(box[:_NONCE_BYTES], box[_NONCE_BYTES:], None)
