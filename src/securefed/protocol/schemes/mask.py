"""Sums under pairwise masks, with a pad and a tag that keep the coordinator out of the result."""

import hmac
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from securefed.crypto import keys, masking, tags
from securefed.crypto.masking import Mask
from securefed.crypto.ring import Buffer, Shape, Tally, wrapped
from securefed.protocol.messages import FieldClass
from securefed.protocol.refusals import BadSum
from securefed.protocol.schemes.plain import Scheme
from securefed.protocol.session import Session


class Masked(Scheme):
    """`mask` without dropouts. Pairs mask with the secret that they share for the whole run."""

    hidden_as: ClassVar[FieldClass] = "masked"

    def tag_bytes(self, shape: Shape) -> int:
        return tags.size(shape.limbs)

    def hide(self, session: Session, tally: Tally, layout: bytes) -> Buffer:
        context = session.round_context(layout)
        tally.tag = tag_of(session, context, tally.narrow, tally.carried())
        self._pad(tally, pads_of(session, context, [session.index]))
        masking.apply(tally, self.masks(session, context))
        return tally.payload()

    def open(
        self, session: Session, shape: Shape, payload: Buffer, layout: bytes, contributors: Sequence[int]
    ) -> Tally:
        context, tally = session.round_context(layout), Tally.read(shape, payload)
        self._pad(tally, masking.undone(pads_of(session, context, contributors)))
        check_tag(tally.tag, tag_of(session, context, tally.narrow, tally.carried()), tally.tag_bytes)
        return tally

    def pair_seeds(self, session: Session) -> dict[int, bytes]:
        """The secret under this round's mask against each peer."""
        return session.peers(session.cohort(session.memory.round))

    def masks(self, session: Session, context: bytes) -> list[Mask]:
        """This client's masks in the round with this `context`."""
        return masking.pairwise(session.index, self.pair_seeds(session), context)

    def _pad(self, tally: Tally, pads: list[Mask]) -> None:
        """A tag is padded even where the plan reveals the sum, or the coordinator could scale the two."""
        if self.manifest.rules.is_blind:
            masking.apply(tally, pads)
        else:
            tally.tag += masking.on_tag(pads, tally.tag_bytes)


def pads_of(session: Session, context: bytes, clients: Iterable[int]) -> list[Mask]:
    """The summed pads of the `clients` with these indices, in the round with this `context`."""
    key = keys.derive(session.memory.group_key, b"pad" + context)
    return masking.pads(key, (index // session.manifest.rules.cohorts for index in clients))


def tag_of(session: Session, context: bytes, narrow: NDArray[np.uint32], limbs: NDArray[np.uint32]) -> int:
    """The tag of `narrow` values and of wide ones in `limbs`, in the round with this `context`."""
    return tags.tag(keys.derive(session.memory.group_key, b"tag" + context), narrow, list(limbs))


def check_tag(received: int, computed: int, size: int) -> None:
    """Raise `BadSum` unless the two tags of `size` bytes are equal."""
    if not hmac.compare_digest(wrapped(received, size), wrapped(computed, size)):
        raise BadSum("a sum is not that of the clients' uploads, which ends this run")
