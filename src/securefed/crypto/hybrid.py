"""A secret for each pair of clients, which holds as long as either X25519 or ML-KEM-768 does."""

import struct

from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from securefed.crypto.randomness import KEY_BYTES

CURVE_BYTES = 32  # of an X25519 key. In a seed and in a public key, it stands before the ML-KEM key.
SEED_BYTES = CURVE_BYTES + 64
PUBLIC_BYTES = CURVE_BYTES + 1184
CIPHERTEXT_BYTES = 1088


class HybridKey:
    """An X25519 and an ML-KEM-768 key, made from a secret `seed`, of the client at index `owner`.

    Of each pair, the client that stands first in the roster encapsulates. In both methods `run` is the run
    id, which hashes all public keys, and a public key that cannot be used raises ValueError.
    """

    def __init__(self, seed: bytes, owner: int) -> None:
        self._curve = X25519PrivateKey.from_private_bytes(seed[:CURVE_BYTES])
        self._lattice = MLKEM768PrivateKey.from_seed_bytes(seed[CURVE_BYTES:])
        self._owner = owner
        self.public = b"".join(key.public_key().public_bytes_raw() for key in (self._curve, self._lattice))

    def encapsulate(self, peer: int, public: bytes, run: bytes) -> tuple[bytes, bytes]:
        """A fresh secret shared with the `peer` who has this `public` key, and the ciphertext to send it."""
        shared, ciphertext = MLKEM768PublicKey.from_public_bytes(public[CURVE_BYTES:]).encapsulate()
        return combine(shared, self._exchange(public), run, self._owner, peer, ciphertext), ciphertext

    def decapsulate(self, peer: int, public: bytes, run: bytes, ciphertext: bytes) -> bytes:
        """The secret in a `ciphertext` from `peer`. Only the X25519 part of its `public` key is read."""
        shared = self._lattice.decapsulate(ciphertext)
        return combine(shared, self._exchange(public), run, peer, self._owner, ciphertext)

    def _exchange(self, public: bytes) -> bytes:
        return self._curve.exchange(X25519PublicKey.from_public_bytes(public[:CURVE_BYTES]))


def combine(lattice: bytes, curve: bytes, run: bytes, first: int, second: int, ciphertext: bytes) -> bytes:
    """The pair's secret, from the shared secrets of ML-KEM (`lattice`) and X25519 (`curve`).

    The indices `first` and `second` go into it: a client that copied another's key could otherwise make two
    masks cancel.
    """
    info = b"securefed 2 pair" + struct.pack(">II", first, second) + ciphertext
    return HKDF(SHA256(), KEY_BYTES, salt=run, info=info).derive(lattice + curve)
