"""What an audit must know to read a transcript of protocol 1, which had no tags and no offers."""

import math
import struct
from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from securefed.audit.unmasking import KnownSecrets, Recovery, revealed_in
from securefed.crypto.keys import digest
from securefed.crypto.seal import DEGREE
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import Statement, Total
from securefed.protocol.transcript import Entry

PRIME, SHARE_BYTES = 2**256 + 297, 33


class _Known(KnownSecrets):
    def context(self, upload: Statement) -> bytes:
        return digest("pad", upload.run, upload.round, upload.head, upload.subject, self.key_set)


class RecoveryOfProtocol1(Recovery):
    """Pairs masked with X25519 keys of one round, and a vanished client's key was put together."""

    def offer_bytes(self, sender: int) -> int:
        return 0

    def known(self, entries: Sequence[Entry], total: Total) -> KnownSecrets:
        known, revealed = _Known(total.key_set), revealed_in(entries)
        if self._scheme.hidden_as != "masked":
            return known
        by_owner = list(zip(*(messages.pieces(own, SHARE_BYTES) for own in revealed.values()), strict=False))
        offered = [entry.statement for entry in entries if entry.kind == "keys" and entry.statement]
        offers = sorted(offered[: len(by_owner)], key=lambda offer: offer.sender)  # the rest came too late
        weights = [_weight(holder, list(revealed)) for holder in revealed]
        for offer, shares in zip(offers, by_owner, strict=False):
            value = sum(int.from_bytes(share) * weight for share, weight in zip(shares, weights, strict=True))
            secret = (value % PRIME % 2**256).to_bytes(32)
            if offer.sender in total.contributors:
                known.seeds[offer.sender] = secret
            else:
                peers = (peer for peer in offers if peer != offer)
                known.pairs[offer.sender] = {peer.sender: _agreed(secret, offer, peer) for peer in peers}
        return known


def is_right_size(kind: str, size: int, manifest: Manifest, round: int) -> bool:
    """Whether the payload of a message of this `kind` and `round`, other than an upload, can have `size`."""
    peers = len(manifest.cohort(round)) - 1
    match kind:
        case "setup":
            return size == 4 * DEGREE * manifest.rules.cohorts + 60 * (len(manifest.names) - 1)
        case "keys":
            return size == peers * (2 * SHARE_BYTES + 28)
        case "reveal":
            return size <= (peers + 1) * SHARE_BYTES
    return not size


def _weight(holder: int, holders: Sequence[int]) -> int:
    others = [other for other in holders if other != holder]
    below = pow(math.prod(other - holder for other in others), -1, PRIME)
    return math.prod(other + 1 for other in others) * below


def _agreed(secret: bytes, owner: Statement, peer: Statement) -> bytes:
    shared = X25519PrivateKey.from_private_bytes(secret).exchange(
        X25519PublicKey.from_public_bytes(peer.subject)
    )
    pair = struct.pack(">II", *sorted((owner.sender, peer.sender)))
    return HKDF(SHA256(), 32, salt=owner.run, info=b"securefed 1 pair" + pair).derive(shared)
