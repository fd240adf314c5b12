"""Sums under one RLWE key for each client. The keys follow from the pairs' secrets and the group's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.crypto import ckks, keys, masking, tags
from securefed.crypto.masking import Mask
from securefed.crypto.ring import WORD, Buffer, Shape, Tally, wrapped
from securefed.protocol.manifest import Manifest
from securefed.protocol.schemes.mask import Masked, check_tag, pads_of, tag_of
from securefed.protocol.session import Session

_TAG_BYTES = tags.size(limbs=2)


class Encrypted(Masked):
    """`ckks`. The tag covers the plaintext with its error, so no change to a ciphertext goes unnoticed."""

    hidden_as = "ciphertext"

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._openings: dict[bytes, NDArray[np.int64]] = {}  # by the round's context

    def tag_bytes(self, shape: Shape) -> int:
        return _TAG_BYTES

    def vector_bytes(self, shape: Shape) -> int:
        return ckks.coefficients(shape) * ckks.COEFFICIENT_BYTES

    def running_sum(self, shape: Shape, tag_bytes: int) -> ckks.EncryptedTally:
        return ckks.EncryptedTally(shape, tag_bytes)

    def hide(self, session: Session, tally: Tally, layout: bytes) -> Buffer:
        context = session.round_context(layout)
        if tally.shape.wide:  # Masks keep the carries between half words out of the sum.
            masking.apply(tally, self.masks(session, b"wide" + context), wide_only=True)
        # An upload that is made again has the same error. Fresh ones could be averaged away.
        plaintext = ckks.encode(
            tally, keys.checksum(tally.payload(), key=session.round_key(b"error", context))
        )
        covers = [*pads_of(session, context, [session.index]), *self.masks(session, context)]
        tag = tag_of_plaintext(session, context, plaintext) + masking.on_tag(covers, _TAG_BYTES)
        # SEAL multiplies two keys for the price of one, so the product that opens the sum is kept for later.
        own, opening = ckks.products(
            [self.own_key(session), self.summed_key(session)], context, len(plaintext)
        )
        self._openings = {context: opening.copy()}  # without the product that opens this upload
        return ckks.encrypt(plaintext, own) + wrapped(tag, _TAG_BYTES)

    def open(
        self, session: Session, shape: Shape, payload: Buffer, layout: bytes, contributors: Sequence[int]
    ) -> Tally:
        context = session.round_context(layout)
        if (opening := self._openings.pop(context, None)) is None:
            (opening,) = ckks.products([self.summed_key(session)], context, ckks.coefficients(shape))
        plaintext = ckks.decrypt(payload[:-_TAG_BYTES], opening)
        pads = masking.on_tag(pads_of(session, context, contributors), _TAG_BYTES)
        received = int.from_bytes(payload[-_TAG_BYTES:], "little") - pads
        check_tag(received, tag_of_plaintext(session, context, plaintext), _TAG_BYTES)
        return ckks.decode(shape, plaintext)

    def erase_keys(self) -> None:
        self._openings = {}

    def own_key(self, session: Session) -> bytes:
        """The client's key. The pairs' parts cancel in a cohort's sum, and leave what its first adds."""
        parts = self.masks(session, b"ckks key")
        if session.index == session.cohort(session.memory.round)[0]:
            parts.append(self._group_part(session))
        return ckks.key_of(parts)

    def summed_key(self, session: Session) -> bytes:
        """The key that opens this round's sum."""
        return ckks.key_of([self._group_part(session)])

    def _group_part(self, session: Session) -> Mask:
        cohort = session.memory.round % self.manifest.rules.cohorts
        return Mask(keys.derive(session.memory.group_key, b"ckks key" + cohort.to_bytes(4)))


def tag_of_plaintext(session: Session, context: bytes, plaintext: ckks.Plaintext) -> int:
    """The tag of a `plaintext` in the round with this `context`. Its coefficients count as wide values."""
    return tag_of(session, context, np.empty(0, WORD), plaintext.view(WORD).reshape(-1, 2).T)
