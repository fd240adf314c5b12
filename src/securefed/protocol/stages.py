"""The coordinator's stages: whom each asks, what it takes from them, and what follows when it ends."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from securefed.crypto.ckks import EncryptedTally
from securefed.crypto.hybrid import PUBLIC_BYTES
from securefed.crypto.keys import checksum
from securefed.crypto.ring import Tally
from securefed.protocol import messages
from securefed.protocol.handshake import CAPSULE_BYTES, SEED_BOX_BYTES
from securefed.protocol.messages import SETUP, Fields, Frame, Kind, StageName, Statement
from securefed.protocol.progress import CoordinatorRun
from securefed.protocol.refusals import Forgery, Malformed, PlanMismatch
from securefed.protocol.release import Declaration


class Stage:
    """One exchange of a `run`. Its replies stay in memory, and after a restart they are asked for again."""

    kind: StageName  # of the replies that it needs
    ends_at_quorum = False

    def __init__(self, run: CoordinatorRun) -> None:
        self.run, self.state, self.store = run, run.state, run.store
        self.replies: dict[int, Statement] = {}
        self.payloads: dict[int, bytes] = {}  # keys, boxes and shares, never vectors
        self.asked = dict(sorted(self._asked().items()))  # the kind of reply, by index

    @property
    def present(self) -> list[int]:
        """Those who have given the reply that the stage needs."""
        return sorted(index for index, reply in self.replies.items() if reply.kind == self.kind)

    def suffices(self, indices: Iterable[int]) -> bool:
        """Whether the stage could end with the replies of the clients at these `indices`."""
        useful = [index for index in indices if self.asked.get(index) == self.kind]
        if self.kind in self.run.scheme.stages:
            return len(useful) >= self.run.manifest.quorum(self.state.round)
        return self.run.manifest.has_quorums(useful)

    def fields(self, index: int) -> Fields:
        """What the request to the client at `index` brings for this stage."""
        return {}

    def take(self, statement: Statement, frame: Frame) -> None:
        """Keep what the stage needs of an awaited reply, or refuse it and change nothing."""
        self._check_size(statement, frame, self._size(statement.sender))
        self.payloads[statement.sender] = bytes(frame.payload)

    def end(self) -> StageName:
        """Act on the replies, and return the next stage."""
        raise NotImplementedError

    def signed(self) -> bytes:
        """The statements of those who are `present`."""
        return messages.joined(self.replies[index] for index in self.present)

    def _asked(self) -> dict[int, Kind]:
        return dict.fromkeys(self._needed(), self.kind)

    def _needed(self) -> Collection[int]:
        return self.state.members

    def _size(self, sender: int) -> int:
        return 0

    def _check_size(self, statement: Statement, frame: Frame, size: int) -> None:
        if len(frame.payload) != size:
            name = self.run.manifest.names[statement.sender]
            raise Malformed(f"the {statement.kind} message of {name!r} has the wrong size")


class Hello(Stage):
    """Gathers fresh keys. Whoever is missing at its end stays out of the run."""

    kind: StageName = "hello"

    def take(self, statement: Statement, frame: Frame) -> None:
        if checksum(frame.payload) != statement.subject:
            name = self.run.manifest.names[statement.sender]
            raise Forgery(f"the keys of {name!r} are not those that it signed")
        super().take(statement, frame)

    def _size(self, sender: int) -> int:
        return PUBLIC_BYTES

    def end(self) -> StageName:
        present = self.present
        self.store.put("hellos", self.signed())
        self.store.put("public keys", b"".join(self.payloads[index] for index in present))
        hellos = [self.replies[index] for index in present]
        self.state.run = self.state.head = messages.run_id(self.run.manifest, hellos)
        self.run.keep_only(present)
        return "setup"


class Setup(Stage):
    """Gathers signatures on the run id, and each client's capsules for those that stand after it."""

    kind: StageName = "setup"

    @cached_property
    def _introductions(self) -> Fields:
        return {"hellos": self.store["hellos"], "public_keys": self.store["public keys"]}

    def fields(self, index: int) -> Fields:
        return self._introductions

    def _size(self, sender: int) -> int:
        return (len(self.state.members) - 1 - self.state.members.index(sender)) * CAPSULE_BYTES

    def end(self) -> StageName:
        present, places = self.present, {index: place for place, index in enumerate(self.state.members)}
        for count, recipient in enumerate(present):
            starts = {own: (places[recipient] - places[own] - 1) * CAPSULE_BYTES for own in present[:count]}
            capsules = (self.payloads[own][start : start + CAPSULE_BYTES] for own, start in starts.items())
            self.store.put(f"capsules {recipient}", b"".join(capsules))
        self.store.put("setups", self.signed())
        self.state.head = messages.roll_digest(self.state.run, (self.replies[index] for index in present))
        self.run.keep_only(present)
        return "group"


class Group(Stage):
    """Gathers the members' parts of the group key, and their offers for their first turns."""

    kind: StageName = "group"

    def take(self, statement: Statement, frame: Frame) -> None:
        sender, boxes = statement.sender, len(self.state.members) * SEED_BOX_BYTES
        self._check_size(statement, frame, boxes + self.run.offer_bytes(sender))
        self.payloads[sender] = bytes(frame.payload[:boxes])
        self.run.keep_offer(sender, frame.payload[boxes:])

    def end(self) -> StageName:
        state = self.state
        state.dealers = self.present
        for place, recipient in enumerate(state.members):
            box = slice(place * SEED_BOX_BYTES, (place + 1) * SEED_BOX_BYTES)
            self.store.put(f"seeds {recipient}", b"".join(self.payloads[own][box] for own in state.dealers))
        state.head, state.round = messages.first_head(state.head, state.dealers), SETUP + 1
        return next(iter(self.run.scheme.stages))


class Upload(Stage):
    """Adds the cohort's uploads as they come."""

    kind: StageName = "upload"
    tally: Tally | EncryptedTally | None = None
    _description: object = None  # which all uploads must share

    def _needed(self) -> Collection[int]:
        return self.run.cohort

    def take(self, statement: Statement, frame: Frame) -> None:
        run, state, name = self.run, self.state, self.run.manifest.names[statement.sender]
        declared = messages.validated(Declaration, frame.fields)
        shape, description = declared.vector_shape, (statement.subject, declared.shape, declared.grids)
        if shape.words > messages.MAX_WORDS or bool(shape.wide) != bool(shape.limbs):
            raise Malformed(f"{name!r} describes a sum of a size that is not allowed")
        if self.tally and description != self._description:
            first = run.manifest.names[self.present[0]]
            raise PlanMismatch(f"{name!r} and {first!r} describe different sums in round {state.round}")
        vector = run.scheme.total_bytes(shape)
        self._check_size(statement, frame, vector + run.offer_bytes(statement.sender))
        if self.tally is None:
            self.tally, self._description = (
                run.scheme.running_sum(shape, run.scheme.tag_bytes(shape)),
                description,
            )
            state.layout, state.declaration = statement.subject, frame.header
        self.tally.add(frame.payload[:vector])
        run.keep_offer(statement.sender, frame.payload[vector:])

    def end(self) -> StageName:
        assert self.tally
        self.run.publish(self.tally.payload(), self.present, self.signed())
        return "upload"


class Close(Stage):
    """Gathers signatures on the chain's last head."""

    kind: StageName = "close"

    def end(self) -> StageName:
        manifest, present = self.run.manifest, self.present
        # A quorum of each cohort is all that clients need to check.
        quorums = (
            manifest.among(present, own)[: manifest.quorum(own)] for own in range(manifest.rules.cohorts)
        )
        indices = sorted(index for quorum in quorums for index in quorum)
        self.store.put("close", messages.joined(self.replies[index] for index in indices))
        return "finish"


class Finish(Stage):
    """Shows each member those signatures. It begins anew after each reply, with the members that are left."""

    kind: StageName = "finish"

    def suffices(self, indices: Iterable[int]) -> bool:
        state, manifest = self.state, self.run.manifest
        told = set(manifest.everyone).difference(state.members, state.left_out)
        return not state.done and manifest.has_quorums(told.union(indices))

    def fields(self, index: int) -> Fields:
        return {"statements": self.store["close"]}

    def end(self) -> StageName:
        self.state.members = [index for index in self.state.members if index not in self.replies]
        self.state.done |= not self.replies or not self.state.members
        return "finish"


AROUND_ROUNDS: Mapping[StageName, type[Stage]] = {
    stage.kind: stage for stage in (Hello, Setup, Group, Close, Finish)
}
