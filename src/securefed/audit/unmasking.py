"""One round's uploads, stripped of every mask that an observer can work out."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from securefed.crypto import ckks, keys, masking
from securefed.crypto.masking import Mask
from securefed.crypto.ring import WORD, Buffer, Shape, Tally
from securefed.crypto.shamir import SHARE_BYTES
from securefed.errors import RunError
from securefed.protocol import messages
from securefed.protocol.messages import NOTHING, SETUP, Statement, Total
from securefed.protocol.refusals import Forgery
from securefed.protocol.schemes import Scheme, escrow
from securefed.protocol.transcript import Entry


class KnownSecrets:
    """The secrets of one round that an observer holds, by the index of their owner in the roster.

    `pairs` has the seeds that an owner shares with its peers, and `seeds` those of self masks. They are
    `complete` if they take off all that the coordinator takes off. `key_set` is that of the round's total.
    """

    def __init__(self, key_set: bytes = NOTHING) -> None:
        self.key_set, self.complete = key_set, True
        self.pairs: dict[int, Mapping[int, bytes]] = {}
        self.seeds: dict[int, bytes] = {}

    def context(self, upload: Statement) -> bytes:
        """What binds the masks of an `upload` to its run and round."""
        context = messages.round_context(upload.run, upload.round, upload.head, upload.subject)
        return context if self.key_set == NOTHING else escrow.mask_context(context, self.key_set)

    def strip(self, tally: Tally, upload: Statement) -> Tally:
        """The `tally` of an `upload`, less every mask that these secrets give."""
        owner, context = upload.sender, self.context(upload)
        secrets = {peer: own[owner] for peer, own in self.pairs.items() if owner in own}
        masks = masking.pairwise(owner, secrets | {**self.pairs.get(owner, {})}, context)
        if owner in self.seeds:
            masks.append(Mask(keys.derive(self.seeds[owner], context)))
        masking.apply(tally, masking.undone(masks))
        return tally


class Recovery:
    """Follows a run under this `scheme`, for what recovery from dropouts shows its coordinator."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme, self._manifest = scheme, scheme.manifest
        self._members: list[int] = []
        self._offers: dict[tuple[int, int], bytes] = {}  # by round and owner

    def offer_bytes(self, sender: int) -> int:
        """The size of the offers of the member at index `sender`."""
        return self._scheme.offer_bytes(len(self._manifest.among(self._members, sender)))

    def note(self, entry: Entry) -> None:
        """Take in the next `entry` of the run."""
        if not (signed := entry.statement):
            return
        if (entry.round, entry.kind) == (SETUP, "setup"):
            self._members = sorted([*self._members, signed.sender])
        size = self.offer_bytes(signed.sender) if entry.kind in ("group", "keys", "offer", "upload") else 0
        if entry.payload and size:
            round = entry.round if entry.kind == "keys" else self._manifest.turn(signed.sender, entry.round)
            self._offers[round, signed.sender] = entry.payload[-size:]

    def known(self, entries: Sequence[Entry], total: Total) -> KnownSecrets:
        """The survivors' self masks and the others' seeds, in the round with these `entries` and `total`."""
        known, revealed = KnownSecrets(total.key_set), revealed_in(entries)
        offers = {owner: self._offers.pop((total.round, owner), None) for owner in self._members}
        if total.key_set == NOTHING:
            return known
        offered, cohort = escrow.offered_in(total.key_set), self._manifest.among(self._members, total.round)
        size = len(offered) * SHARE_BYTES
        revealed = {holder: shares for holder, shares in revealed.items() if len(shares) == size}
        known.complete = len(revealed) >= self._manifest.quorum(total.round)
        for owner, secret in escrow.put_together(offered, revealed).items() if known.complete else ():
            if owner in total.contributors:
                known.seeds[owner] = secret
            elif offer := offers.get(owner):
                try:
                    seeds = escrow.escrowed(owner, offer, secret, cohort)
                except RunError:
                    raise Forgery(f"the shares of round {total.round} do not give its sum") from None
                known.pairs[owner] = {peer: seeds[peer] for peer in offered if peer in seeds}
            else:  # The transcript has kept only the offer's hash.
                known.complete = False
        return known


def revealed_in(entries: Collection[Entry]) -> dict[int, bytes]:
    """The shares that each holder has revealed in a round's `entries`."""
    return {
        e.statement.sender: e.payload for e in entries if e.kind == "reveal" and e.statement and e.payload
    }


def without_key(scheme: Scheme, shape: Shape, payload: Buffer) -> Tally:
    """What an upload or a sum under this `scheme` would say if nothing hid it."""
    if scheme.hidden_as != "ciphertext":
        return Tally.read(shape, payload[: scheme.total_bytes(shape)])
    return ckks.decode(shape, ckks.centred(ckks.unpack(payload[: scheme.vector_bytes(shape)])))


def uniform_words(scheme: Scheme, vector: bytes) -> np.ndarray:
    """The words of a hidden `vector` that should be uniform under this `scheme`."""
    if scheme.hidden_as != "ciphertext":
        return np.frombuffer(vector, WORD)
    # The modulus is so near 2^48 that these are uniform to within 2^-33.
    return (ckks.unpack(vector) >> 16).astype(WORD)
