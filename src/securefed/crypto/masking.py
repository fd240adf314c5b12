"""Masks that cancel in the sum (Bonawitz et al., 2017), and pads that only clients can take off it."""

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


def pads(key: bytes, positions: Iterable[int]) -> list[Mask]:
    """The summed pads of the clients at these `positions` in a cohort, under a `key` for this one sum.

    Position i has the pad G(i) - G(i + 1), as in FLASHE (Jiang, Wang and Liu, 2021). The pads are
    independent, and yet those of neighbours add up to two streams.
    """
    added = set(positions)
    taken = {position + 1 for position in added}
    return [Mask(derive(key, end.to_bytes(4)), end in taken) for end in added ^ taken]


def undone(masks: Iterable[Mask]) -> list[Mask]:
    """The masks that take these `masks` off again."""
    return [Mask(seed, not subtract) for seed, subtract in masks]


def on_tag(masks: Iterable[Mask], size: int) -> int:
    """What `masks` add to a tag of `size` bytes that travels without its vector."""
    return sum(_tag_part(KeyStream(mask.seed), mask, size) for mask in masks)


def apply(tally: Tally, masks: Iterable[Mask], *, wide_only: bool = False) -> None:
    """Put `masks` on the tag and the values of `tally` in place. `wide_only` spares the narrow values.

    Each seed is expanded with AES-CTR, one block of the vector at a time so that it stays in the cache.
    """
    streams = []
    for mask in masks:
        streams.append((stream := KeyStream(mask.seed), np.subtract if mask.subtract else np.add))
        tally.tag += _tag_part(stream, mask, tally.tag_bytes)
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


def _tag_part(stream: KeyStream, mask: Mask, size: int) -> int:
    part = int.from_bytes(stream.read(size), "little")
    return -part if mask.subtract else part
