"""Masking that survives dropouts (Bonawitz et al., 2017): the client's steps, then the coordinator's.

Shares are sealed under the run's long-lived keys, so a round's fresh mask key and its shares travel together.
"""

from collections.abc import Mapping, Sequence

from securefed.crypto import keys, masking, shamir
from securefed.crypto.keys import ExchangeKey
from securefed.crypto.masking import Mask
from securefed.crypto.ring import Tally
from securefed.crypto.shamir import SHARE_BYTES
from securefed.protocol import messages
from securefed.protocol.messages import Request, Statement
from securefed.protocol.refusals import BothShares, Forgery, Malformed, SecondUpload, TooFewClients
from securefed.protocol.session import Session

BOX_BYTES = 2 * SHARE_BYTES + keys.SEAL_OVERHEAD


def offer_keys(session: Session) -> tuple[bytes, bytes]:
    """A fresh public mask key, and for each peer a sealed share of the self-mask seed and of that key."""
    memory, manifest = session.memory, session.manifest
    cohort, threshold = manifest.cohort(memory.round), manifest.quorum(memory.round)
    memory.self_seed, memory.mask_key = keys.new_secret(), keys.new_secret()
    public = ExchangeKey(memory.mask_key, session.index).public
    of_seed, of_key = (
        shamir.split(secret, cohort, threshold) for secret in (memory.self_seed, memory.mask_key)
    )
    shares = {holder: seed + key for holder, seed, key in zip(cohort, of_seed, of_key, strict=True)}
    memory.held_shares = {session.index: shares.pop(session.index)}
    return public, b"".join(session.seal(holder, public, share) for holder, share in shares.items())


def check_keys(session: Session, request: Request) -> list[Statement]:
    """The signed mask keys in a `request` to upload, if they make a quorum and include this client's."""
    memory, manifest = session.memory, session.manifest
    offers = session.check(
        request.statements, "keys", manifest.cohort(memory.round), manifest.quorum(memory.round)
    )
    if not memory.mask_key or all(offer.sender != session.index for offer in offers):
        raise Malformed("this client is asked to upload, but its key is not among those of the round")
    if memory.key_set not in (messages.NOTHING, messages.key_set_digest(offers)):
        raise SecondUpload(f"asked for a second upload in round {memory.round}, under other clients' keys")
    return offers


def take_keys(session: Session, offers: Sequence[Statement], sealed: bytes, layout: bytes) -> list[Mask]:
    """Keep the shares that peers sealed for this client, and return the masks of its upload."""
    memory = session.memory
    peers = [offer for offer in offers if offer.sender != session.index]
    boxes = messages.pieces(sealed, BOX_BYTES, len(peers))
    shares = {peer.sender: session.unseal(peer, box) for peer, box in zip(peers, boxes, strict=True)}
    secrets = session.agree(ExchangeKey(memory.mask_key, session.index), peers, memory.run)
    memory.held_shares |= shares
    memory.key_set = messages.key_set_digest(offers)
    context = session.pad_context(layout)
    return [Mask(keys.derive(memory.self_seed, context)), *masking.pairwise(session.index, secrets, context)]


def accept_survivors(session: Session, survivors: tuple[int, ...], layout: bytes) -> bytes:
    """Settle on the round's only list of survivors, and return the digest to sign."""
    memory = session.memory
    if memory.survivors not in ((), survivors):
        raise BothShares(f"shown a second list of survivors in round {memory.round}")
    if (
        list(survivors) != sorted(memory.held_shares.keys() & set(survivors))
        or session.index not in survivors
    ):
        raise Malformed("the list of survivors lacks this client, or names one that offered no key")
    if len(survivors) < (quorum := session.manifest.quorum(memory.round)):
        raise TooFewClients(f"only {len(survivors)} clients are said to survive, and {quorum} must")
    memory.survivors = survivors
    return messages.survivors_digest(layout, memory.key_set, survivors)


def reveal(session: Session, confirmations: bytes, subject: bytes) -> bytes:
    """One share for each client that offered a key: of its seed if it survived, otherwise of its key."""
    memory = session.memory
    survivors = set(memory.survivors)
    session.check(confirmations, "confirm", survivors, session.manifest.quorum(memory.round), subject)
    return b"".join(
        shares[:SHARE_BYTES] if owner in survivors else shares[SHARE_BYTES:]
        for owner, shares in sorted(memory.held_shares.items())
    )


def unmask(
    tally: Tally,
    offers: Sequence[Statement],
    survivors: Sequence[int],
    revealed: Mapping[int, bytes],
    context: bytes,
) -> None:
    """Take off the survivors' self masks, and add the masks that the others would have added."""
    weights = shamir.weights(list(revealed))
    shares = zip(*(messages.pieces(payload, SHARE_BYTES) for payload in revealed.values()), strict=True)
    staying = {offer.sender: offer for offer in offers if offer.sender in survivors}
    masks = []
    for offer, of_offer in zip(offers, shares, strict=True):
        secret = shamir.combine(of_offer, weights)
        if offer.sender in staying:
            masks.append(Mask(keys.derive(secret, context), subtract=True))
            continue
        key = ExchangeKey(secret, offer.sender)
        if key.public != offer.subject:
            raise Forgery("the revealed shares do not give the key that a vanished client signed")
        secrets = {peer: key.agree(peer, theirs.subject, offer.run) for peer, theirs in staying.items()}
        masks += masking.pairwise(offer.sender, secrets, context)
    masking.apply(tally, masks)
