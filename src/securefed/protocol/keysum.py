"""The set-up of ckks: one masked sum of the clients' secret keys, which only clients can open."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from securefed.crypto import ckks, keys, masking
from securefed.crypto.masking import Mask
from securefed.crypto.randomness import KEY_BYTES
from securefed.crypto.ring import Buffer, Shape, Tally
from securefed.crypto.seal import DEGREE
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import NOTHING, Statement
from securefed.protocol.refusals import Fork
from securefed.protocol.session import Session

BOX_BYTES = KEY_BYTES + keys.SEAL_OVERHEAD


def shape(manifest: Manifest) -> Shape:
    """The shape of the sum of keys, which holds one key for each cohort."""
    return Shape(DEGREE * manifest.rules.cohorts)


@dataclass(repr=False)
class Keyring:
    """A client's ckks keys: its own `secret`, and once `open` has run, the keys that open the sums.

    `pad_seed` gives a pad that only peers can take off, so that the coordinator never has the sum of keys.
    """

    secret: bytes = field(default_factory=lambda: ckks.new_secret().tobytes())
    pad_seed: bytes = field(default_factory=keys.new_secret)
    # Once the sum of the secrets is open
    own: bytes = b""
    sums: tuple[bytes, ...] = ()  # for each cohort
    group_key: bytes = b""  # known to the clients and not to the coordinator

    @property
    def coefficients(self) -> NDArray[np.int8]:
        """The client's secret as a polynomial."""
        return np.frombuffer(self.secret, np.int8)

    def summed(self, round: int) -> bytes:
        """The key that opens the sum of this `round`."""
        return self.sums[round % len(self.sums)]

    def offer(self, session: Session) -> tuple[bytes, bytes]:
        """The subject and the payload of this client's setup message.

        The subject is a commitment to the pad's seed. The payload is the secret under masks and that pad,
        followed by the seed, sealed for each peer.
        """
        tally, cohort = Tally(shape(session.manifest)), session.index % session.manifest.rules.cohorts
        tally.narrow.view(np.int32).reshape(-1, DEGREE)[cohort] = self.coefficients
        pairs = masking.pairwise(session.index, session.pair_secrets, session.pad_context(NOTHING))
        masking.apply(tally, [Mask(self.pad_seed), *pairs])
        commitment = keys.digest("pad seed", self.pad_seed)
        boxes = [session.seal(peer, commitment, self.pad_seed) for peer in session.pair_secrets]
        return commitment, b"".join([tally.payload(), *boxes])

    def open(self, session: Session, offers: list[Statement], masked_sum: Buffer, sealed: bytes) -> None:
        """Take the pads off `masked_sum`, with the seeds that peers have `sealed` and signed in `offers`.

        The sum is not checked, because the outcome of a check would tell the coordinator about it.
        """
        boxes = iter(messages.pieces(sealed, BOX_BYTES, len(offers) - 1))
        seeds = []
        for offer in offers:
            seeds.append(
                self.pad_seed if offer.sender == session.index else session.unseal(offer, next(boxes))
            )
            if keys.digest("pad seed", seeds[-1]) != offer.subject:
                raise Fork(f"{session.manifest.names[offer.sender]!r} sealed another seed than it signed")
        tally = Tally(shape(session.manifest))
        tally.add(masked_sum)
        masking.apply(tally, [Mask(seed, subtract=True) for seed in seeds])
        self.sums = tuple(map(ckks.key_of, tally.narrow.view(np.int32).reshape(-1, DEGREE)))
        self.own, self.group_key = ckks.key_of(self.coefficients), keys.digest("group key", *seeds)
