"""The server's side of the protocol. It adds opaque vectors, and holds no key and no learner."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from securefed.crypto.fixedpoint import Grid, Layout
from securefed.crypto.ring import Tally
from securefed.errors import InputError, RunError
from securefed.protocol import messages
from securefed.protocol.learner import Vector
from securefed.protocol.manifest import MAX_MANIFEST_BYTES, Manifest
from securefed.protocol.messages import NOTHING, SETUP, STAGES, STATEMENT_BYTES, Frame, StageName, Statement
from securefed.protocol.progress import CoordinatorRun
from securefed.protocol.refusals import ClientStopped, Fork, Malformed, PlanMismatch, Refusal, Replay
from securefed.protocol.release import Declaration
from securefed.protocol.requests import write_requests
from securefed.protocol.schemes import scheme_of
from securefed.protocol.stages import AROUND_ROUNDS
from securefed.protocol.store import COORDINATOR_FILE, Store

MAX_REPLY_BYTES = 13 * messages.MAX_WORDS  # ckks takes up to 12 for a word


class RevealedSum(NamedTuple):
    """The sum of a `round`, counted from 0. `label` names what it holds, and `values` are its entries."""

    round: int
    label: str
    values: Vector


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
        try:
            self._run = CoordinatorRun(manifest, scheme_of(manifest), self._store)
        except InputError:
            self._store.close()
            raise
        self._state, self._stages = self._run.state, {**AROUND_ROUNDS, **self._run.scheme.stages}
        self._stage = self._stages[self._state.stage](self._run)
        self._lock = threading.RLock()
        self._failure: str | None = None  # why memory and folder may have come apart

    @property
    def round(self) -> int:
        """How many sums are complete."""
        with self._lock:
            return max(self._state.round, 0)

    @property
    def stage(self) -> StageName:
        """The kind of reply that the coordinator is waiting for, such as "hello" or "upload"."""
        with self._lock:
            return self._state.stage

    @property
    def missing(self) -> tuple[str, ...]:
        """The names of the clients that were asked in this stage and have not answered."""
        with self._lock:
            return tuple(self.manifest.names[index] for index in self._waiting())

    @property
    def left_out(self) -> tuple[str, ...]:
        """The names of the clients without which the run has started. They get no request and no model."""
        with self._lock:
            return tuple(self.manifest.names[index] for index in self._state.left_out)

    @property
    def done(self) -> bool:
        """Whether the run is over. A client that is still missing can get its last request at any time."""
        with self._lock:
            return self._state.done

    @property
    def can_move_on(self) -> bool:
        """Whether the rules allow this stage to end without the missing clients."""
        with self._lock:
            return self._stage.suffices(self._stage.replies)

    def can_move_on_without(self, names: Collection[str]) -> bool:
        """Whether this stage could end if the clients with these `names` sent nothing more."""
        with self._lock:
            answering = (index for index in self._waiting() if self.manifest.names[index] not in names)
            return self._stage.suffices([*self._stage.replies, *answering])

    def last_sum(self) -> RevealedSum | None:
        """The latest sum, or None before the first. It needs a plan that reveals sums to the coordinator."""
        with self._lock:
            if self.manifest.rules.is_blind:
                raise InputError('the coordinator reads no sum, unless the plan has reveal = "coordinator"')
            if (header := self._store.get("last declaration")) is None:
                return None
            declared, round = (
                messages.validated(Declaration, messages.read_frame(header).fields),
                self.round - 1,
            )
            layout = Layout(tuple(Grid(*grid) for grid in declared.grids or ()))
            if layout.shape != declared.shape:
                raise Malformed(f"the grids that were declared in round {round} do not fit its sum")
            tally = Tally.read(layout.shape, messages.read_frame(self._store[f"total {round}"]).payload)
            return RevealedSum(round, declared.label, layout.decode(tally))

    def requests(self) -> dict[str, bytes]:
        """The bytes to send to each missing client, by its name. Sending a request again is always safe."""
        with self._lock:
            self._check_sound()
            return write_requests(self._stage, self._waiting())

    def receive(self, reply: bytes) -> None:
        """Take a client's `reply`. A repeated or late one is harmless.

        A reply that cannot be used raises a `RunError` that names the cause, and changes nothing.
        """
        # Hashing a large reply needs no lock, so threads do it side by side.
        statement = messages.read_statement(reply[:STATEMENT_BYTES], self.manifest)
        messages.check_signature(statement, self.manifest)
        frame = messages.read_frame(memoryview(reply)[STATEMENT_BYTES:])
        if len(frame.payload) > MAX_REPLY_BYTES:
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
                self._enter(self._stage.end())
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
                f"this coordinator failed in the middle of a step ({self._failure}); "
                "restart it from its folder"
            )

    def _receive(self, statement: Statement, frame: Frame) -> None:
        progress = self._state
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

        if sender in progress.left_out:
            return
        is_current = statement.round == progress.round
        if is_current and kind == "close" and self.stage in ("keys", "upload") and not self._stage.replies:
            # The coordinator has no learner, so it is the clients who say that no sum is left.
            self._check_head(statement)
            self._enter("close")
        stage = self._stage
        if is_current and kind in STAGES[STAGES.index(stage.kind) + 1 :]:
            raise Replay(f"{name!r} sent a {kind} message in the {self.stage} stage")
        is_awaited = is_current and stage.asked.get(sender) == kind and sender not in stage.replies
        if is_awaited:
            self._check_head(statement)
            stage.take(statement, frame)
            stage.replies[sender] = statement
        # Before the first round, the transcript holds just the messages that the run is built on.
        if is_awaited or statement.round != SETUP:
            self._run.log(statement.round, kind, sender, statement.raw + frame.header, frame.payload)
        self._run.advance(sender, statement.round)
        is_enough = kind == "finish" or (stage.ends_at_quorum and self.can_move_on)
        if is_awaited and (is_enough or len(stage.replies) == len(stage.asked)):
            self._enter(stage.end())

    def _waiting(self) -> list[int]:
        return [index for index in self._stage.asked if index not in self._stage.replies]

    def _check_head(self, statement: Statement) -> None:
        if statement.kind != "hello" and statement.head != self._state.head:
            name = self.manifest.names[statement.sender]
            raise Fork(f"{name!r} has seen other sums than this coordinator's")

    def _enter(self, stage: StageName) -> None:
        """Commit before any request of the new stage exists, so that a restart asks the same again."""
        self._state.stage = stage
        self._stage = self._stages[stage](self._run)
        if self._stage.asked or self._state.done:
            self._run.commit()
        else:
            self._enter(self._stage.end())
