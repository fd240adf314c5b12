"""What a client knows of a run, and the checks that it puts its peers' statements through."""

import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from cryptography.exceptions import InvalidTag

from securefed.crypto import hybrid, keys
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import NOTHING, SETUP, VERSION, Kind, Statement
from securefed.protocol.refusals import Forgery, Fork, Malformed, Replay, TooFewClients


@dataclass(repr=False)
class Memory:
    """All that a client must remember across a restart, apart from its learner and its replies."""

    index: int
    version: int = VERSION  # of the protocol
    nonce: bytes = field(default_factory=keys.new_secret)
    run: bytes = NOTHING
    members: tuple[int, ...] = ()  # those who signed the run id
    roll: bytes = NOTHING  # a digest of their signatures
    round: int = SETUP
    head: bytes = NOTHING
    previous_head: bytes = NOTHING
    next_head: bytes = NOTHING  # once the learner may have seen this round's sum
    largest_total: int = 0
    finished: bool = False
    ended: tuple[str, str] | None = None  # the refusal's name and text

    secret: bytes = field(
        default_factory=keys.new_secret
    )  # which gives its offers and its part of the group key
    round_secret: bytes = field(default_factory=keys.new_secret)  # which gives a round's noise and sample
    pair_secrets: dict[int, bytes] = field(default_factory=dict)  # with each member, and one with itself
    group_key: bytes = b""  # known to the members and not to the coordinator

    # Until the pairs have their secrets
    key_seed: bytes = field(default_factory=lambda: secrets.token_bytes(hybrid.SEED_BYTES))
    curve_keys: dict[int, bytes] = field(default_factory=dict)  # of all who said hello

    # This round's, with dropout recovery
    offered: tuple[int, ...] = ()
    survivors: tuple[int, ...] = ()

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        """The memory whose fields were `saved`. One of protocol 1 keeps what it takes to end its run."""
        if "version" in saved:
            return cls(**saved)
        kept = {name: saved[name] for name in ("nonce", "run", "round", "finished", "ended")}
        return cls(
            saved["place" if "place" in saved else "index"], version=1, secret=saved["exchange_key"], **kept
        )


class Session:
    """A client's keys and position in a run."""

    def __init__(self, manifest: Manifest, memory: Memory) -> None:
        self.manifest = manifest
        self.memory = memory
        self.index = memory.index
        self.verified: set[bytes] = set()  # statements of this round that need no second check

    @cached_property
    def hybrid_key(self) -> hybrid.HybridKey:
        """The client's X25519 and ML-KEM keys, until the pairs have their secrets."""
        return hybrid.HybridKey(self.memory.key_seed, self.index)

    def cohort(self, round: int) -> list[int]:
        """The indices of the members that contribute to `round`."""
        return self.manifest.among(self.memory.members, round)

    def peers(self, indices: Iterable[int]) -> dict[int, bytes]:
        """The secret shared with each of these members, apart from this client. None is ever revealed."""
        return {index: self.memory.pair_secrets[index] for index in indices if index != self.index}

    def own_key(self, label: str, *parts: bytes | int) -> bytes:
        """A key that only this client knows, for the one use that `label` and `parts` name."""
        return keys.derive(self.memory.secret, keys.digest(label, self.memory.run, self.memory.roll, *parts))

    def round_key(self, label: bytes, context: bytes) -> bytes:
        """A key for this round's random choices of the kind `label`, which later state does not give away."""
        return keys.derive(self.memory.round_secret, label + context)

    def round_context(self, layout: bytes) -> bytes:
        """What this round's pads, tags and noise are bound to, given the digest of the sum's `layout`."""
        return messages.round_context(self.memory.run, self.memory.round, self.memory.head, layout)

    def seal(self, recipients: Iterable[int], purpose: bytes, contents: Iterable[bytes]) -> bytes:
        """One box for each of the `recipients`, with its entry of `contents`. A `purpose` serves once."""
        context = purpose + self.index.to_bytes(4)
        pairs = zip(recipients, contents, strict=True)
        return b"".join(keys.seal(self.memory.pair_secrets[to], context, content) for to, content in pairs)

    def unseal(self, sender: int, purpose: bytes, box: bytes, secret: bytes | None = None) -> bytes:
        """Open a `box` from `sender`, under their pair's `secret`. Raises `Forgery` if it was altered."""
        try:
            return keys.unseal(secret or self.memory.pair_secrets[sender], purpose + sender.to_bytes(4), box)
        except InvalidTag:
            name = self.manifest.names[sender]
            raise Forgery(f"what {name!r} sealed for this client has been altered") from None

    def check(
        self,
        statements: bytes,
        kind: Kind,
        members: Collection[int],
        least: int = 0,
        subject: bytes | None = None,
    ) -> list[Statement]:
        """Decode and verify `statements` of this `kind` and round, by at least `least` of `members`.

        Each sender must have seen the same sums as this client, and signed `subject` if that is given.
        """
        signed = self.verify(statements, kind, self.memory.run, members)
        if len(signed) < least:
            raise TooFewClients(f"only {len(signed)} clients signed a {kind} message, and {least} must")
        for statement in signed:
            name = self.manifest.names[statement.sender]
            if statement.head != self.memory.head:
                raise Fork(f"{name!r} was shown other sums than this client before round {statement.round}")
            if subject not in (None, statement.subject):
                what = "another list of clients or " if kind == "confirm" else ""
                raise Fork(f"{name!r} signed {what}another description of round {statement.round}")
        return signed

    def verify(self, statements: bytes, kind: Kind, run: bytes, members: Collection[int]) -> list[Statement]:
        """Decode `statements`, which `members` must have signed for this `kind`, `run` and round."""
        signed, last, allowed = messages.read_statements(statements, self.manifest), -1, set(members)
        for statement in signed:
            name = self.manifest.names[statement.sender]
            if statement.sender <= last or statement.sender not in allowed:
                raise Malformed(f"{name!r} is listed twice, out of order or out of turn")
            last = statement.sender
            if statement.raw not in self.verified:
                messages.check_signature(statement, self.manifest)
            if (statement.kind, statement.run, statement.round) != (kind, run, self.memory.round):
                raise Replay(f"a message of {name!r} belongs to another run, round or stage")
            self.verified.add(statement.raw)
        return signed

    def check_quorums(self, senders: Iterable[int], kind: Kind) -> None:
        """Raise `TooFewClients` unless these `senders` of a `kind` of message hold every cohort's quorum."""
        if not self.manifest.has_quorums(senders):
            raise TooFewClients(f"too few clients have sent a {kind} message")

    def next_round(self, head: bytes) -> None:
        """Move on to the next round, with `head` as the chain's head."""
        memory = self.memory
        memory.round, memory.previous_head, memory.head = memory.round + 1, memory.head, head
        memory.next_head, memory.offered, memory.survivors = NOTHING, (), ()
        memory.round_secret = keys.derive(memory.round_secret, b"next")
        self.verified.clear()

    def erase_hybrid_key(self) -> None:
        """Forget the keys that only the start needs."""
        self.memory.key_seed, self.memory.curve_keys = b"", {}
        vars(self).pop("hybrid_key", None)

    def erase_keys(self) -> None:
        """Forget every secret of the run."""
        memory = self.memory
        memory.secret = memory.round_secret = memory.group_key = b""
        memory.pair_secrets = {}
        self.erase_hybrid_key()


def check_list(indices: tuple[int, ...], allowed: Iterable[int], what: str) -> None:
    """Raise `Malformed` unless the `indices` rise and are all `allowed`. `what` names the list."""
    if list(indices) != sorted(set(indices).intersection(allowed)):
        raise Malformed(f"the list of {what} names a client twice, out of order or out of turn")
