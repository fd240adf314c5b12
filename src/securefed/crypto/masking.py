"""Masks that cancel in the sum (Bonawitz et al., "Practical Secure Aggregation", 2017)."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.keys import derive
from securefed.crypto.randomness import BLOCK_BYTES, KeyStream
from securefed.crypto.ring import WORD, Tally


class Mask(NamedTuple):
    """A pseudorandom vector, given by its 32-byte `seed`. It is added, unless `subtract` is true."""

    seed: bytes
    subtract: bool = False


def pairwise(owner: int, pair_secrets: Mapping[int, bytes], context: bytes) -> list[Mask]:
    """The masks of the client at index `owner`, from the secret that it shares with each peer's index.

    Of each pair, the client that stands first in the roster adds the mask and the other subtracts it.
    `context` binds the masks to one sum.
    """
    return [Mask(derive(secret, context), peer < owner) for peer, secret in pair_secrets.items()]


def apply(tally: Tally, masks: Iterable[Mask], *, wide_only: bool = False) -> None:
    """Put `masks` on `tally` in place, or with `wide_only` on its wide values alone.

    Each seed is expanded with AES-CTR, one block of the vector at a time so that it stays in the cache.
    """
    streams = [(KeyStream(mask.seed), np.subtract if mask.subtract else np.add) for mask in masks]
    buffer = np.empty(BLOCK_BYTES // WORD.itemsize, WORD)
    wide: NDArray[np.integer] = tally.wide.ravel()
    for words in [wide] if wide_only else [tally.narrow, wide]:
        for start in range(0, len(words), len(buffer)):
            block = words[start : start + len(buffer)]
            pad = buffer[: len(block)]
            raw = pad.view(np.uint8).data
            for stream, combine in streams:
                stream.write(raw)
                combine(block, pad, block)
