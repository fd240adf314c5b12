"""The offer with which a client lets its masks of one round be taken off without it.

An offer holds the seeds of the client's pairwise masks, sealed under a key of that round. Then come a
box for each member of its cohort, with a share of its self mask's seed and a share of that key.
"""

from collections.abc import Mapping, Sequence

from cryptography.exceptions import InvalidTag

from securefed.crypto import keys, shamir
from securefed.crypto.masking import Mask
from securefed.crypto.randomness import KEY_BYTES
from securefed.crypto.shamir import SHARE_BYTES
from securefed.errors import RunError
from securefed.protocol import messages
from securefed.protocol.session import Session

BOX_BYTES = 2 * SHARE_BYTES + keys.SEAL_OVERHEAD
_ESCROW = b"escrow"


def offer_bytes(cohort_size: int) -> int:
    """The size of an offer in a cohort of so many members."""
    return _escrow_bytes(cohort_size) + cohort_size * BOX_BYTES


def offer(session: Session, round: int) -> bytes:
    """This client's offer for `round`. It follows from the run's secrets, so nothing of it is stored."""
    cohort, threshold = session.cohort(round), session.manifest.quorum(round)
    of_seed, of_key = (session.own_key(label, round) for label in ("self mask", "escrow key"))
    escrow = keys.seal(shamir.secret(of_key), _ESCROW, b"".join(seeds(session, round, cohort).values()))
    pairs = zip(*(shamir.split(seed, cohort, threshold) for seed in (of_seed, of_key)), strict=True)
    return escrow + session.seal(cohort, _purpose(session, round), (b"".join(pair) for pair in pairs))


def self_mask(session: Session, context: bytes) -> Mask:
    """The mask of this round that only the client's own shares take off, bound to `context`."""
    return Mask(keys.derive(shamir.secret(session.own_key("self mask", session.memory.round)), context))


def seeds(session: Session, round: int, peers: Sequence[int]) -> dict[int, bytes]:
    """The seed of the client's mask against each of its `peers` in `round`.

    Seeds of one round say nothing of another's, so they can be given away where pair secrets cannot.
    """
    context = keys.digest("seed", session.memory.roll, round)
    return {peer: keys.derive(secret, context) for peer, secret in session.peers(peers).items()}


def key_set_of(offered: Sequence[int]) -> bytes:
    """The indices of the clients that have `offered` for a round, as the bytes that are signed."""
    return b"".join(index.to_bytes(2) for index in offered)


def offered_in(key_set: bytes) -> list[int]:
    """The indices in a `key_set`."""
    return [int.from_bytes(index) for index in messages.pieces(key_set, 2)]


def mask_context(context: bytes, key_set: bytes) -> bytes:
    """What the masks of a round with this `context` and `key_set` are bound to."""
    return keys.digest("masks", context, key_set)


def box_for(offer: bytes, position: int, cohort_size: int) -> bytes:
    """The box in an `offer` for the member at this `position` in a cohort of so many members."""
    start = _escrow_bytes(cohort_size) + position * BOX_BYTES
    return offer[start : start + BOX_BYTES]


def reveal(session: Session, survivors: Sequence[int], boxes: bytes) -> bytes:
    """One share from each of the `boxes`: of the self mask for `survivors`, and otherwise of the key."""
    memory, shares = session.memory, []
    staying, purpose = set(survivors), _purpose(session, memory.round)
    for owner, box in zip(
        memory.offered, messages.pieces(boxes, BOX_BYTES, len(memory.offered)), strict=True
    ):
        both = session.unseal(owner, purpose, box)
        shares.append(both[:SHARE_BYTES] if owner in staying else both[SHARE_BYTES:])
    return b"".join(shares)


def put_together(offered: Sequence[int], revealed: Mapping[int, bytes]) -> dict[int, bytes]:
    """The secret of each client that has `offered`, from the shares that each holder has `revealed`."""
    return dict(zip(offered, shamir.combine(list(revealed), list(revealed.values())), strict=True))


def escrowed(owner: int, offer: bytes, key: bytes, cohort: Sequence[int]) -> dict[int, bytes]:
    """The seed that `owner` shares with each other member of its `cohort`, from its `offer` and its `key`."""
    try:
        opened = keys.unseal(key, _ESCROW, offer[: _escrow_bytes(len(cohort))])
    except InvalidTag:
        raise RunError(
            "a client has revealed or dealt a wrong share, so this round cannot be summed"
        ) from None
    peers = (peer for peer in cohort if peer != owner)
    return dict(zip(peers, messages.pieces(opened, KEY_BYTES), strict=True))


def _escrow_bytes(cohort_size: int) -> int:
    return (cohort_size - 1) * KEY_BYTES + keys.SEAL_OVERHEAD


def _purpose(session: Session, round: int) -> bytes:
    return keys.digest("shares", session.memory.roll, round)
