"""One round's uploads, stripped of every mask that an observer can work out."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.crypto import ckks, keys, masking, shamir
from securefed.crypto.keys import ExchangeKey
from securefed.crypto.masking import Mask
from securefed.crypto.ring import WORD, Buffer, Shape, Tally
from securefed.crypto.seal import MODULUS
from securefed.protocol import messages
from securefed.protocol.messages import NOTHING, Statement
from securefed.protocol.transcript import Entry


class KnownSecrets:
    """The secrets of one round that an observer holds, by the index of their owner in the roster.

    `public` has each contributor's key that masks are agreed with.
    """

    def __init__(self, public: Mapping[int, bytes], key_set: bytes = NOTHING) -> None:
        self.public, self.key_set = public, key_set
        self.keys: dict[int, ExchangeKey] = {}
        self.seeds: dict[int, bytes] = {}

    @classmethod
    def revealed(cls, entries: Sequence[Entry], survivors: Collection[int]) -> KnownSecrets:
        """What recovery from dropouts shows the coordinator: survivors' self masks, and the others' keys."""
        shares = {
            entry.statement.sender: messages.pieces(entry.payload, shamir.SHARE_BYTES)
            for entry in entries
            if entry.kind == "reveal" and entry.statement and entry.payload
        }
        by_owner = list(zip(*shares.values(), strict=False))
        offered = [entry.statement for entry in entries if entry.kind == "keys" and entry.statement]
        offers = sorted(offered[: len(by_owner)], key=lambda offer: offer.sender)  # the rest came too late
        known = cls({offer.sender: offer.subject for offer in offers}, messages.key_set_digest(offers))
        weights = shamir.weights(list(shares))
        for offer, of_owner in zip(offers, by_owner, strict=False):
            secret = shamir.combine(of_owner, weights)
            if offer.sender in survivors:
                known.seeds[offer.sender] = secret
            else:
                known.keys[offer.sender] = ExchangeKey(secret, offer.sender)
        return known

    def context(self, upload: Statement) -> bytes:
        """What binds the masks of an `upload` to its run and round."""
        return messages.pad_context(upload.run, upload.round, upload.head, upload.subject, self.key_set)

    def strip(self, tally: Tally, upload: Statement, *, wide_only: bool = False) -> Tally:
        """The `tally` of an `upload`, less every mask that these secrets give."""
        owner, context, secrets = upload.sender, self.context(upload), {}
        for peer in self.public.keys() - {owner} if owner in self.public else ():
            for holder, other in ((owner, peer), (peer, owner)):
                if holder in self.keys:
                    secrets[peer] = self.keys[holder].agree(other, self.public[other], upload.run)
        masks = masking.pairwise(owner, secrets, context)
        if owner in self.seeds:
            masks.append(Mask(keys.derive(self.seeds[owner], context)))
        masking.apply(tally, [Mask(seed, not subtract) for seed, subtract in masks], wide_only=wide_only)
        return tally


def tally_of(shape: Shape, payload: Buffer) -> Tally:
    """The integers in a `payload` of this `shape`."""
    tally = Tally(shape)
    tally.add(payload)
    return tally


def coefficients(ciphertext: Buffer) -> NDArray[np.int64]:
    """Integers of 48 bits, which travel as the low 32 bits of each and then the high 16."""
    count = len(ciphertext) // ckks.COEFFICIENT_BYTES
    high = np.frombuffer(ciphertext, "<u2", count, count * WORD.itemsize).astype(np.int64)
    return high << 32 | np.frombuffer(ciphertext, WORD, count)


def without_key(shape: Shape, ciphertext: Buffer) -> Tally:
    """What a ciphertext would say if its encryption were missing."""
    centred = (coefficients(ciphertext) + MODULUS // 2) % MODULUS - MODULUS // 2
    values = (centred + 2 ** (ckks.SCALE_BITS - 1)) >> ckks.SCALE_BITS
    halves = values[shape.narrow :].astype("<u2")
    return tally_of(shape, values[: shape.narrow].astype(WORD).tobytes() + halves.tobytes())
