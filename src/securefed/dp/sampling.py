"""Random choices about an asset that do not depend on which other assets exist."""

import hashlib
import hmac
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


def asset_ids(names: Sequence[str]) -> NDArray[np.uint64]:
    """A 64-bit id for each name. Assets that share a name share their draws, so names must differ."""
    digests = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in names)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def content_names(contents: Iterable[bytes]) -> list[str]:
    """A name for each asset that has none, from a hash of its bytes in `contents`.

    Removing one asset renames no other, unless that is a copy of it.
    """
    copies: Counter[str] = Counter()
    names = []
    for content in contents:
        digest = hashlib.sha256(content).hexdigest()
        names.append(f"{digest} {copies[digest]}")
        copies[digest] += 1
    return names


class AssetRandomness:
    """A pseudorandom function of asset, step and purpose, under a `key` that is fresh unless given.

    Sampling hides nothing from someone who knows the key.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._key = secrets.token_bytes(32) if key is None else key
        self._is_given = key is not None

    def bind(self, key: bytes) -> None:
        """Make the coming draws follow from a secret `key`, unless a key was given at the start."""
        if not self._is_given:
            self._key = key

    def uniform(self, assets: NDArray[np.uint64], step: int, purpose: str, count: int) -> NDArray[np.float64]:
        """`count` numbers in [0, 1) for each id in `assets`, as an array [len(assets), count].

        The same `step` and `purpose` give an asset the same numbers again.
        """
        key = hmac.digest(self._key, f"{step} {purpose}".encode(), "sha256")
        # This is counter mode with the asset as the nonce, laid out so that one call serves all assets.
        blocks = np.empty((len(assets), (count + 1) // 2, 2), "<u8")
        blocks[..., 0] = assets[:, None]
        blocks[..., 1] = np.arange(blocks.shape[1])
        stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(blocks.tobytes())
        words = np.frombuffer(stream, "<u8").reshape(len(assets), 2 * blocks.shape[1])
        return (words[:, :count] >> np.uint64(11)) * 2.0**-53
