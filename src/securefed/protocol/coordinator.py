"""The server's side of the protocol. It adds opaque vectors, and holds no key and no learner."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import msgpack

from securefed.crypto.ckks import EncryptedTally
from securefed.crypto.ring import WORD, Buffer, Shape, Tally
from securefed.crypto.shamir import SHARE_BYTES
from securefed.errors import RunError
from securefed.protocol import keysum, messages, recovery
from securefed.protocol.manifest import MAX_MANIFEST_BYTES, Manifest
from securefed.protocol.messages import (
    NOTHING,
    SETUP,
    STAGES,
    STATEMENT_BYTES,
    Frame,
    Stage,
    Statement,
    Total,
)
from securefed.protocol.refusals import ClientStopped, Fork, Malformed, PlanMismatch, Refusal, Replay
from securefed.protocol.release import Declaration, payload_bytes
from securefed.protocol.requests import CoordinatorState, write_requests
from securefed.protocol.store import COORDINATOR, COORDINATOR_FILE, Store

PAYLOAD_BUDGET = 2**25  # bytes of payloads that the transcript keeps before it turns to a sample


@dataclass
class _Inbox:
    """The replies of the current stage. After a restart they are asked for again."""

    statements: dict[int, Statement] = field(default_factory=dict)
    payloads: dict[int, bytes] = field(default_factory=dict)  # boxes and shares, never vectors
    tally: Tally | EncryptedTally | None = None
    shape: Shape = Shape(0)  # noqa: RUF009


class ProtocolCoordinator:
    """Send each client its entry of `requests()`, pass the replies to `receive`, and repeat until `done`.

    Several threads may call it at once.

    Args:
        manifest: what all parties have agreed on.
        folder: where it keeps the transcript and its state. Built again there, it goes on where it stopped.
        durable: if false, the folder gets only the transcript, on `close`.
    """

    def __init__(self, manifest: Manifest, *, folder: Path | None, durable: bool = True) -> None:
        self.manifest = manifest
        self._store = Store(folder and folder / COORDINATOR_FILE, manifest, durable=durable)
        if saved := self._store.get("progress"):
            self._progress = CoordinatorState(**msgpack.unpackb(saved))
        else:
            self._progress = CoordinatorState(list(manifest.everyone), [SETUP] * len(manifest.names))
        self._inbox = _Inbox()
        self._lock = threading.RLock()
        self._failure: str | None = None  # why memory and folder may have come apart

    @property
    def round(self) -> int:
        """How many sums are complete."""
        with self._lock:
            return max(self._progress.round, 0)

    @property
    def stage(self) -> Stage:
        """The kind of reply that the coordinator is waiting for, such as "hello" or "upload"."""
        with self._lock:
            return self._progress.stage

    @property
    def missing(self) -> tuple[str, ...]:
        """The names of the clients that were asked in this stage and have not answered."""
        with self._lock:
            return tuple(self.manifest.names[index] for index in self._waiting())

    @property
    def done(self) -> bool:
        """Whether the run is over. A client that is still missing can get its last request at any time."""
        with self._lock:
            return self._progress.done

    @property
    def can_move_on(self) -> bool:
        """Whether the rules allow this stage to end without the missing clients."""
        with self._lock:
            manifest, round, present = self.manifest, self._progress.round, self._inbox.statements
            if self.stage == "finish":
                return not self.done and manifest.can_close(set(manifest.everyone) - set(self._waiting()))
            if self.stage == "close":
                return manifest.can_close(present)
            return round != SETUP and len(present) >= manifest.quorum(round)

    def requests(self) -> dict[str, bytes]:
        """The bytes to send to each missing client, by its name. Sending a request again is always safe."""
        with self._lock:
            self._check_sound()
            return write_requests(self.manifest, self._progress, self._store, self._waiting())

    def receive(self, reply: bytes) -> None:
        """Take a client's `reply`. A repeated or late one is harmless.

        A reply that cannot be used raises a `RunError` that names the cause, and changes nothing.
        """
        # Hashing a large reply needs no lock, so threads do it side by side.
        statement = messages.read_statement(reply[:STATEMENT_BYTES], self.manifest)
        messages.check_signature(statement, self.manifest)
        frame = messages.read_frame(memoryview(reply)[STATEMENT_BYTES:])
        if len(frame.payload) > payload_bytes(Shape(2 * messages.MAX_WORDS), "ckks"):
            raise Malformed(f"a reply of {len(reply):,} bytes is larger than any sum")
        messages.check_body(statement, frame)
        with self._changing():
            self._receive(statement, frame)

    def move_on(self) -> bool:
        """Stop waiting for the missing clients if the rules allow it, and return whether they did.

        Otherwise the run stays paused.
        """
        with self._changing():
            if allowed := self.can_move_on:
                self._end_stage()
            return allowed

    def close(self) -> None:
        """Close the transcript, and release the folder."""
        with self._lock:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """One change at a time. After one that failed halfway, nothing may build on what is in memory."""
        with self._lock:
            self._check_sound()
            try:
                yield
            except Refusal:
                raise
            except BaseException as error:
                self._failure = str(error) or type(error).__name__
                raise

    def _check_sound(self) -> None:
        if self._failure is not None:
            raise RunError(
                f"this coordinator could not save its state ({self._failure}); restart it from its folder"
            )

    def _receive(self, statement: Statement, frame: Frame) -> None:
        progress = self._progress
        kind, sender, name = statement.kind, statement.sender, self.manifest.names[statement.sender]
        if kind == "stop":
            if 0 < len(frame.payload) <= MAX_MANIFEST_BYTES:
                raise PlanMismatch(
                    f"the plan of {name!r} differs: {self.manifest.difference(bytes(frame.payload))}"
                )
            if statement.run == progress.run != NOTHING:  # only a client without state names the run
                then = "it counts as a dropout" if self.manifest.rules.dropouts else "the run cannot go on"
                raise ClientStopped(f"{name!r} has lost its state, and {then} unless its folder is put back")
            raise ClientStopped(f"{name!r} has stopped in round {self.round}; only that site knows why")
        if statement.run != (self.manifest.digest if kind == "hello" else progress.run):
            raise Replay(f"a message of {name!r} belongs to another run")
        if not SETUP <= statement.round <= progress.round:
            raise Replay(f"a message of {name!r} belongs to a round that has not begun")

        current = kind != "sync" and statement.round == progress.round
        if current and kind == "close" and self.stage == self._first_stage and not self._inbox.statements:
            # The coordinator has no learner, so it is the clients who say that no sum is left.
            self._check_head(statement)
            self._enter("close", list(self.manifest.everyone))
        if current and kind != "sync" and STAGES.index(kind) > STAGES.index(self.stage):
            raise Replay(f"{name!r} sent a {kind} message in the {self.stage} stage")
        awaited = (
            current
            and kind == self.stage
            and sender in progress.asked
            and sender not in self._inbox.statements
        )
        if awaited:
            self._take(statement, frame)
        self._log(statement.round, kind, sender, statement.raw + frame.header, frame.payload)
        progress.positions[sender] = max(progress.positions[sender], statement.round)

        if awaited and kind == "finish":
            if len(progress.asked) == 1:
                progress.done = True
            self._enter("finish", self._waiting())
        elif awaited and (
            len(self._inbox.statements) == len(progress.asked)
            or (kind in ("confirm", "reveal") and self.can_move_on)  # more of these would add nothing
        ):
            self._end_stage()

    @property
    def _first_stage(self) -> Stage:
        return "keys" if self.manifest.rules.dropouts else "upload"

    def _waiting(self) -> list[int]:
        return [index for index in self._progress.asked if index not in self._inbox.statements]

    def _check_head(self, statement: Statement) -> None:
        if statement.kind != "hello" and statement.head != self._progress.head:
            raise Fork(
                f"{self.manifest.names[statement.sender]!r} has seen other sums than this coordinator's"
            )

    def _take(self, statement: Statement, frame: Frame) -> None:
        progress, inbox, scheme = self._progress, self._inbox, self.manifest.rules.scheme
        name, peers = self.manifest.names[statement.sender], len(progress.asked) - 1
        self._check_head(statement)
        shape, vector, rest = None, 0, 0
        if self.stage == "setup":
            shape = keysum.shape(self.manifest)
            vector, rest = shape.words * WORD.itemsize, peers * keysum.BOX_BYTES
        elif self.stage == "keys":
            rest = peers * recovery.BOX_BYTES
        elif self.stage == "upload":
            shape = Shape(*messages.validated(Declaration, frame.fields).shape)
            vector = payload_bytes(shape, scheme)
            if shape.words > messages.MAX_WORDS or bool(shape.wide) != bool(shape.limbs):
                raise Malformed(f"{name!r} describes a sum of a size that is not allowed")
            if inbox.statements and (statement.subject, shape) != (progress.layout, inbox.shape):
                first = self.manifest.names[next(iter(inbox.statements))]
                raise PlanMismatch(f"{name!r} and {first!r} describe different sums in round {self.round}")
        elif self.stage in ("confirm", "reveal"):
            if statement.subject != messages.survivors_digest(
                progress.layout, progress.key_set, progress.asked
            ):
                raise Fork(f"{name!r} signed another list of survivors than this coordinator's")
            rest = len(self._store["keys"]) // STATEMENT_BYTES * SHARE_BYTES if self.stage == "reveal" else 0
        if len(frame.payload) != vector + rest:
            raise Malformed(f"the {self.stage} message of {name!r} has the wrong size")

        if shape is not None:
            if inbox.tally is None:
                encrypted = scheme == "ckks" and self.stage == "upload"
                inbox.tally = EncryptedTally(shape) if encrypted else Tally(shape)
                inbox.shape, progress.layout = shape, statement.subject
            inbox.tally.add(frame.payload[:vector])
        inbox.statements[statement.sender] = statement
        inbox.payloads[statement.sender] = bytes(frame.payload[vector:])

    def _end_stage(self) -> None:
        progress, inbox, store, stage = self._progress, self._inbox, self._store, self.stage
        present = sorted(inbox.statements)
        statements = [inbox.statements[index] for index in present]
        if stage in ("setup", "keys"):
            self._deal_boxes(keysum.BOX_BYTES if stage == "setup" else recovery.BOX_BYTES, present)
        if stage == "close":  # a quorum of each cohort is all that clients need to check
            turns = range(self.manifest.rules.cohorts)
            quorums = (
                [i for i in self.manifest.cohort(t) if i in present][: self.manifest.quorum(t)] for t in turns
            )
            statements = [inbox.statements[index] for index in sorted(chain(*quorums))]
        if stage in ("hello", "keys", "confirm", "close"):
            store.put(stage, messages.joined(statements))

        if stage == "hello":
            progress.run = progress.head = messages.run_id(self.manifest, statements)
            if self.manifest.rules.scheme == "ckks":
                self._enter("setup", present)
            else:
                self._next_round()
        elif stage == "keys":
            progress.key_set = messages.key_set_digest(statements)
            self._enter("upload", present)
        elif inbox.tally and self.manifest.rules.dropouts:
            store.put("masked sum", bytes(inbox.tally.payload()))
            progress.shape = list(inbox.shape)
            self._enter("confirm", present)
        elif inbox.tally:
            self._publish(inbox.tally.payload(), present, messages.joined(statements))
        elif stage == "confirm":
            self._enter("reveal", progress.asked)
        elif stage == "reveal":
            self._publish(self._unmasked(), progress.asked, store["confirm"])
        else:
            progress.done = stage == "finish"
            self._enter("finish", self._waiting() if progress.done else list(self.manifest.everyone))

    def _deal_boxes(self, size: int, present: list[int]) -> None:
        """Each sender made a box for every other client that was asked, in the roster's order."""
        for position, recipient in enumerate(self._progress.asked):
            boxes = []
            for sender in present:
                if sender != recipient:
                    start = size * (position - 1 if sender < recipient else position)
                    boxes.append(self._inbox.payloads[sender][start : start + size])
            self._store.put(f"boxes {recipient}", b"".join(boxes))

    def _unmasked(self) -> Buffer:
        progress = self._progress
        tally = Tally(Shape(*progress.shape))
        tally.add(self._store["masked sum"])
        if self.manifest.rules.scheme == "mask":
            offers = messages.read_statements(self._store["keys"], self.manifest)
            context = messages.pad_context(
                progress.run, progress.round, progress.head, progress.layout, progress.key_set
            )
            recovery.unmask(tally, offers, progress.asked, self._inbox.payloads, context)
        self._store.delete("masked sum")
        return tally.payload()

    def _publish(self, payload: Buffer, contributors: list[int], statements: bytes) -> None:
        progress = self._progress
        total = Total(
            round=progress.round,
            contributors=tuple(contributors),
            key_set=progress.key_set,
            statements=statements,
            payload=messages.sha256(payload),
        )
        header = messages.header(total.model_dump())
        self._log(total.round, "total", COORDINATOR, header, payload)
        self._store.put(f"total {total.round}", b"".join([header, payload]))
        progress.head = messages.next_head(progress.head, total)
        self._next_round()

    def _next_round(self) -> None:
        progress = self._progress
        progress.round, progress.key_set = progress.round + 1, NOTHING
        if progress.kept > PAYLOAD_BUDGET:
            progress.sampling_from = min(progress.sampling_from, progress.round)
        while progress.oldest < min(progress.positions):  # every client has absorbed it
            self._store.delete(f"total {progress.oldest}")
            progress.oldest += 1
        self._enter(self._first_stage, list(self.manifest.cohort(progress.round)))

    def _enter(self, stage: Stage, asked: list[int]) -> None:
        """Commit before any request of the new stage exists, so that a restart asks the same again."""
        self._progress.stage, self._progress.asked, self._inbox = stage, asked, _Inbox()
        if self._store.durable:
            self._store.put("progress", msgpack.packb(vars(self._progress)))
            self._store.commit()

    def _log(self, round: int, kind: str, sender: int, header: bytes, payload: Buffer) -> None:
        rules, turn = self.manifest.rules, round // self.manifest.rules.cohorts
        # The sample is of pairs of turns, 2^k and 2^k + 1, in which an audit can look for a reused mask.
        sampled = turn.bit_count() == 1 or (turn - 1).bit_count() == 1
        keep = rules.transcript == "all" or round < self._progress.sampling_from or sampled or not payload
        if self._store.log(round, kind, sender, header, payload if keep else None) and keep:
            self._progress.kept += len(payload)
