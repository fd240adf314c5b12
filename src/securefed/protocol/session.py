"""What a client knows of a run, and the checks that it puts its peers' statements through."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from cryptography.exceptions import InvalidTag

from securefed.crypto import keys
from securefed.crypto.keys import ExchangeKey
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import NOTHING, SETUP, Kind, Statement
from securefed.protocol.refusals import Forgery, Fork, Malformed, Replay, TooFewClients


@dataclass(repr=False)
class Memory:
    """All that a client must remember across a restart, apart from its learner and its replies."""

    index: int
    nonce: bytes = field(default_factory=keys.new_secret)
    exchange_key: bytes = field(default_factory=keys.new_secret)
    run: bytes = NOTHING
    round: int = SETUP
    head: bytes = NOTHING
    previous_head: bytes = NOTHING
    next_head: bytes = NOTHING  # once the learner may have seen this round's sum
    largest_total: int = 0
    finished: bool = False
    ended: tuple[str, str] | None = None  # the refusal's name and text

    # This round's, with dropout recovery
    mask_key: bytes = b""
    self_seed: bytes = b""
    key_set: bytes = NOTHING
    held_shares: dict[int, bytes] = field(default_factory=dict)
    survivors: tuple[int, ...] = ()

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        """The memory whose fields were `saved`, in any format."""
        if "place" in saved:  # the index's name in format 1
            saved["index"] = saved.pop("place")
        return cls(**saved)


class Session:
    """A client's keys and position in a run. `hellos` are those of all clients, or empty until it joins."""

    def __init__(self, manifest: Manifest, memory: Memory, hellos: bytes) -> None:
        self.manifest = manifest
        self.memory = memory
        self.index = memory.index
        self.hellos = hellos
        self.verified: set[bytes] = set()  # statements of this round that need no second check

    @cached_property
    def exchange_key(self) -> ExchangeKey:
        """This client's X25519 key for the whole run."""
        return ExchangeKey(self.memory.exchange_key, self.index)

    @cached_property
    def pair_secrets(self) -> dict[int, bytes]:
        """The secret shared with each peer for the whole run. None of them is ever revealed."""
        hellos = messages.read_statements(self.hellos, self.manifest)
        return self.agree(self.exchange_key, hellos, self.memory.run)

    def join(self, hellos: bytes) -> None:
        """Check that all clients signed `hellos` and that this client's is fresh, and take their run id."""
        manifest, memory = self.manifest, self.memory
        signed = self._verify(hellos, "hello", manifest.digest, manifest.everyone, len(manifest.names))
        if (signed[self.index].head, signed[self.index].subject) != (memory.nonce, self.exchange_key.public):
            raise Replay("the coordinator shows this client's hello from another run")
        run = messages.run_id(manifest, signed)
        self.pair_secrets = self.agree(self.exchange_key, signed, run)
        self.hellos, memory.run, memory.head = hellos, run, run

    def agree(self, key: ExchangeKey, offers: list[Statement], run: bytes) -> dict[int, bytes]:
        """The secret that `key` shares in this `run` with each peer's key in `offers`, by index."""
        try:
            peers = (offer for offer in offers if offer.sender != self.index)
            return {peer.sender: key.agree(peer.sender, peer.subject, run) for peer in peers}
        except ValueError:
            raise Malformed("a client has signed a key that cannot be used") from None

    def check(
        self,
        statements: bytes,
        kind: Kind,
        members: Collection[int],
        least: int,
        subject: bytes | None = None,
    ) -> list[Statement]:
        """Decode and verify `statements` of this `kind` and round, by at least `least` of `members`.

        Each sender must have seen the same sums as this client, and signed `subject` if that is given.
        """
        signed = self._verify(statements, kind, self.memory.run, members, least)
        for statement in signed:
            name = self.manifest.names[statement.sender]
            if statement.head != self.memory.head:
                raise Fork(f"{name!r} was shown other sums than this client before round {statement.round}")
            if subject not in (None, statement.subject):
                what = "another list of clients or " if kind == "confirm" else ""
                raise Fork(f"{name!r} signed {what}another description of round {statement.round}")
        return signed

    def seal(self, recipient: int, subject: bytes, content: bytes) -> bytes:
        """Encrypt `content` for the peer at index `recipient`, bound to this round and to `subject`."""
        return keys.seal(self.pair_secrets[recipient], self._box(self.index, subject), content)

    def unseal(self, sender: Statement, box: bytes) -> bytes:
        """Open the `box` that came with the statement `sender`. Raises `Forgery` if it was altered."""
        try:
            return keys.unseal(
                self.pair_secrets[sender.sender], self._box(sender.sender, sender.subject), box
            )
        except InvalidTag:
            name = self.manifest.names[sender.sender]
            raise Forgery(f"what {name!r} sealed for this client has been altered") from None

    def pad_context(self, layout: bytes) -> bytes:
        """What this round's masks are bound to, given the digest of the sum's `layout`."""
        memory = self.memory
        return messages.pad_context(memory.run, memory.round, memory.head, layout, memory.key_set)

    def next_round(self, head: bytes) -> None:
        """Move on to the next round, with `head` as the chain's head, and erase this round's keys."""
        memory = self.memory
        memory.round, memory.previous_head, memory.head = memory.round + 1, memory.head, head
        memory.next_head, memory.key_set, memory.survivors = NOTHING, NOTHING, ()
        self._erase_round_keys()
        self.verified.clear()

    def erase_keys(self) -> None:
        """Forget every secret of the run."""
        self.memory.exchange_key = b""
        self._erase_round_keys()
        for cached in ("exchange_key", "pair_secrets"):
            vars(self).pop(cached, None)

    def _erase_round_keys(self) -> None:
        self.memory.mask_key, self.memory.self_seed, self.memory.held_shares = b"", b"", {}

    def _box(self, sender: int, subject: bytes) -> bytes:
        return keys.digest("box", self.memory.run, self.memory.round, self.memory.head, sender, subject)

    def _verify(
        self, statements: bytes, kind: Kind, run: bytes, members: Collection[int], least: int
    ) -> list[Statement]:
        signed, last = messages.read_statements(statements, self.manifest), -1
        for statement in signed:
            name = self.manifest.names[statement.sender]
            if statement.sender <= last or statement.sender not in members:
                raise Malformed(f"{name!r} is listed twice, out of order or out of turn")
            last = statement.sender
            if statement.raw not in self.verified:
                messages.check_signature(statement, self.manifest)
            if (statement.kind, statement.run, statement.round) != (kind, run, self.memory.round):
                raise Replay(f"a message of {name!r} belongs to another run, round or stage")
            self.verified.add(statement.raw)
        if len(signed) < least:
            raise TooFewClients(f"only {len(signed)} clients signed a {kind} message, and {least} must")
        return signed
