"""Long-lived Ed25519 identities, by which the members of a federation know each other."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from securefed.errors import InputError
from securefed.files import write_atomically

_PREFIX = "sf1-"
_CHECK_BYTES = 3  # catch a key that was mistyped or cut short


@dataclass(frozen=True)
class PublicIdentity:
    """The public half of an `Identity`. `key` is its Ed25519 public key, in 32 raw bytes."""

    key: bytes

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read the `text` of an identity. One that is mistyped or cut short raises `InputError`."""
        text = text.strip().lower()
        try:
            identity = cls(base64.b32decode(text.removeprefix(_PREFIX), casefold=True)[:-_CHECK_BYTES])
            if len(identity.key) == 32 and identity.text == text:
                return identity
        except ValueError:
            pass
        raise InputError(f"{text[:12]!r}... is not a public identity: it is mistyped, cut short or no key")

    @property
    def text(self) -> str:
        """The key as text that starts with `sf1-`, which is the form that goes into a plan."""
        check = hashlib.sha256(self.key).digest()[:_CHECK_BYTES]
        return _PREFIX + base64.b32encode(self.key + check).decode().lower()

    @property
    def fingerprint(self) -> str:
        """128 bits of the key's hash, in groups that members can read to each other."""
        return hashlib.sha256(self.key).digest()[:16].hex(" ", 2)

    def verify(self, signature: bytes, message: bytes) -> None:
        """Raise `cryptography.exceptions.InvalidSignature` unless this identity signed the message."""
        self._verifier.verify(signature, message)

    @cached_property
    def _verifier(self) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(self.key)


class Identity:
    """A member's private signing key, made by `generate` or `load`.

    Its attribute `public` is the `PublicIdentity` that the other members get.
    """

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public = PublicIdentity(key.public_key().public_bytes_raw())

    @classmethod
    def generate(cls) -> Self:
        """A new identity, from the operating system's randomness."""
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read the file that `save` wrote to `path`. A missing or unusable file raises `InputError`."""
        try:
            key = serialization.load_pem_private_key(Path(path).read_bytes(), password=None)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except ValueError, TypeError, UnsupportedAlgorithm:
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(f"{path} is not an unencrypted Ed25519 private key in PEM form")
        return cls(key)

    def save(self, path: Path | str) -> None:
        """Write the key, unencrypted, to a new PKCS #8 file at `path` that only its owner can read."""
        if (path := Path(path)).exists():
            raise InputError(f"{path} exists, and a private key is never overwritten")
        pem = self._key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        write_atomically(path, pem)

    def sign(self, message: bytes) -> bytes:
        """The Ed25519 signature of `message`, in 64 bytes."""
        return self._key.sign(message)
