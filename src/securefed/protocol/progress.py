"""Where a run stands at the coordinator: what outlasts a stage, and the sums that clients have yet to get."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import msgpack

from securefed.crypto.keys import checksum
from securefed.crypto.ring import Buffer
from securefed.errors import InputError
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import NOTHING, SETUP, VERSION, StageName, Total
from securefed.protocol.refusals import OUTDATED
from securefed.protocol.release import Declaration
from securefed.protocol.store import COORDINATOR, Store

if TYPE_CHECKING:
    from securefed.protocol.schemes import Scheme

PAYLOAD_BUDGET = 2**25  # bytes of payloads that the transcript keeps before it turns to a sample
MOST_KEPT = 2**28  # and after which it keeps only their hashes


@dataclass
class CoordinatorState:
    """The coordinator's state as of the start of a stage."""

    members: list[int]  # all who are still in the run; in the last stage, those who have yet to hear its end
    positions: list[int]  # the latest round in which each client has signed something
    version: int = VERSION
    stage: StageName = "hello"
    round: int = SETUP
    run: bytes = NOTHING
    head: bytes = NOTHING
    left_out: list[int] = field(default_factory=list)
    dealers: list[int] = field(default_factory=list)  # of the group key
    layout: bytes = NOTHING
    declaration: bytes = b""  # the header of this round's first upload
    done: bool = False
    oldest: int = 0  # of the totals kept for clients that are behind
    kept: int = 0  # bytes of payloads in the transcript
    sampling_from: int = 2**31

    @classmethod
    def restored(cls, saved: bytes) -> Self:
        """The state that was `saved`. A run of protocol 1 is refused, unless it is over."""
        fields = msgpack.unpackb(saved)
        if "version" in fields:
            return cls(**fields)
        if not fields["done"]:
            raise InputError(f"{OUTDATED}. Each site can give its model so far as the start of a new run")
        return cls([], fields["positions"], 1, "finish", fields["round"], fields["run"], done=True)


class CoordinatorRun:
    """The `state` and the `store` of a coordinator, for a run with this `manifest` under this `scheme`."""

    def __init__(self, manifest: Manifest, scheme: Scheme, store: Store) -> None:
        self.manifest, self.scheme, self.store = manifest, scheme, store
        if saved := store.get("progress"):
            self.state = CoordinatorState.restored(saved)
        else:
            self.state = CoordinatorState(list(manifest.everyone), [SETUP] * len(manifest.names))

    @property
    def cohort(self) -> list[int]:
        """The members that contribute to this round."""
        return self.manifest.among(self.state.members, self.state.round)

    def keep_only(self, present: list[int]) -> None:
        """Leave all members out of the run who are not `present`."""
        self.state.left_out += sorted(set(self.state.members).difference(present))
        self.state.members = present

    def declared(self) -> Declaration:
        """What the uploads of the latest round say of their sum."""
        return messages.validated(Declaration, messages.read_frame(self.state.declaration).fields)

    def offer_bytes(self, sender: int) -> int:
        """The size of an offer of the member at index `sender`."""
        return self.scheme.offer_bytes(len(self.manifest.among(self.state.members, sender)))

    @property
    def offered(self) -> list[int]:
        """The members that have made an offer for this round."""
        return [index for index in self.cohort if self.has_offer(index, self.state.round)]

    def keep_offer(self, sender: int, offer: Buffer, round: int | None = None) -> None:
        """Keep the `offer` of `sender`, if the scheme has any, for `round` or else for its next turn."""
        if offer:
            round = self.manifest.turn(sender, self.state.round) if round is None else round
            self.store.put(f"offer {round} {sender}", bytes(offer))

    def has_offer(self, owner: int, round: int) -> bool:
        """Whether `owner` has made an offer for `round`."""
        return f"offer {round} {owner}" in self.store

    def offer(self, owner: int) -> bytes:
        """The offer of `owner` for this round."""
        return self.store[f"offer {self.state.round} {owner}"]

    def publish(
        self, payload: Buffer, contributors: Sequence[int], statements: bytes, key_set: bytes = NOTHING
    ) -> None:
        """Keep the round's sum in `payload` for the clients, and begin the next. `Total` has the rest."""
        state, store = self.state, self.store
        total = Total(
            round=state.round,
            contributors=tuple(contributors),
            key_set=key_set,
            statements=statements,
            payload=checksum(payload),
        )
        header = messages.header(total.model_dump())
        self.log(total.round, "total", COORDINATOR, header, payload)
        store.put(f"total {total.round}", b"".join([header, payload]))
        store.put("last declaration", state.declaration)
        for index in self.cohort:
            store.delete(f"offer {state.round} {index}")
        state.head, state.round = messages.next_head(state.head, total), state.round + 1
        if state.kept > PAYLOAD_BUDGET:
            state.sampling_from = min(state.sampling_from, state.round)
        while state.oldest < min(state.positions[index] for index in state.members):  # all have absorbed it
            store.delete(f"total {state.oldest}")
            state.oldest += 1

    def advance(self, index: int, round: int) -> None:
        """Note that the client at `index` has reached `round`."""
        if self.state.positions[index] == SETUP < round:
            self.store.delete(f"capsules {index}")
            self.store.delete(f"seeds {index}")
        self.state.positions[index] = max(self.state.positions[index], round)

    def log(self, round: int, kind: str, sender: int, header: bytes, payload: Buffer) -> None:
        """Add a message to the transcript, with its `payload` if that is among those to keep."""
        rules, turn = self.manifest.rules, round // self.manifest.rules.cohorts
        # The sample is of pairs of turns, 2^k and 2^k + 1, in which an audit can look for a reused mask.
        sampled = turn.bit_count() == 1 or (turn - 1).bit_count() == 1
        has_room = self.state.kept < MOST_KEPT and (round < self.state.sampling_from or sampled)
        keep = rules.transcript == "all" or has_room or not payload
        if self.store.log(round, kind, sender, header, payload if keep else None) and keep:
            self.state.kept += len(payload)

    def commit(self) -> None:
        """Save all that has happened, if the store is durable."""
        if self.store.durable:
            self.store.put("progress", msgpack.packb(vars(self.state)))
            self.store.commit()
