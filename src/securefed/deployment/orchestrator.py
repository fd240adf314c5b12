"""Takes a coordinator through its run over any link: whom to ask, how long to wait, and what to say."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from securefed.deployment.declared import DeclaredCharges
from securefed.deployment.journal import Journal, Say, open_run
from securefed.deployment.stops import Stop, describe_outlook, describe_stops, listed
from securefed.protocol import messages
from securefed.protocol.coordinator import ProtocolCoordinator
from securefed.protocol.messages import NOTHING, STATEMENT_BYTES, Statement
from securefed.protocol.refusals import ClientStopped, Refusal
from securefed.protocol.transcript import Transcript
from securefed.rul.plan import Plan
from securefed.transport import pace

PATIENCE_SECONDS = 60.0
START_PATIENCE = 5  # times as long, since a site that misses the start is out of the whole run
SLOW_SECONDS = 2.0  # a wait that is worth a word
RETRY_SECONDS = 3.0  # before a site whose reply was refused is asked again


class Link(Protocol):
    """Holds one request for each site, and delivers it until the site has answered."""

    def offer(self, requests: Mapping[str, bytes | None]) -> None:
        """Replace these sites' requests. None withdraws one."""

    def is_asked(self, name: str) -> bool:
        """Whether the answer to the site's request has yet to be collected."""

    def collect(self, timeout: float) -> list[tuple[str, bytes]]:
        """Replies by site. One is empty if the site sent an error or something else.

        A reply withdraws the site's request, even if it answers an earlier one.
        """

    def connected(self) -> set[str]:
        """The names of the sites that are in touch with the coordinator."""

    def transferring(self) -> set[str]:
        """The sites to or from which a large message is on its way."""

    def announce(self, stopped: Iterable[str]) -> None:
        """Tell waiting sites which members hold up the run."""

    def release(self, name: str) -> None:
        """Tell a site that it may leave."""


@dataclass
class _Stage:
    """What the orchestrator has seen of the coordinator's current stage."""

    step: tuple[int, str]
    began: float
    transferred: float = 0.0  # when a missing site was last seen to send or receive a large message
    request_bytes: int = 0  # the largest so far
    reply_bytes: int = 0

    def patience_from(self) -> float:
        """Time on the wire does not count, up to what this stage's messages take at the least rate."""
        longest = (self.request_bytes + self.reply_bytes) / pace.LEAST_RATE
        return min(max(self.began, self.transferred), self.began + longest)


class Orchestrator:
    """Carries the requests of `coordinator` and the sites' replies, and reports on the run to `journal`."""

    def __init__(self, plan: Plan, coordinator: ProtocolCoordinator, journal: Journal) -> None:
        self._plan, self._manifest = plan, plan.manifest()
        self.coordinator, self._journal = coordinator, journal
        self._transcript = Transcript(journal.folder / "coordinator")
        self._declared = DeclaredCharges(self._transcript)
        self._stage = self._new_stage()
        self._refused: dict[str, tuple[float, str]] = {}  # when and why
        self._stops = journal.status.stops  # which outlast a restart, since a stopped site may not call again
        self._started = time.monotonic()

    def run(self, link: Link, patience: float = PATIENCE_SECONDS) -> None:
        """Take the run to its end over `link`.

        A stage goes on without its missing sites after `patience` seconds, if the plan allows that.
        """
        coordinator, journal = self.coordinator, self._journal
        self._started = time.monotonic()
        while coordinator.missing:
            if self._is_stage_over():
                self._stage = self._new_stage()
                link.offer(dict.fromkeys(self._manifest.names))
            self._ask(link)
            link.announce(self._stops if self._is_blocked() else ())
            journal.report(lambda: self._describe(link, patience))
            for name, reply in link.collect(timeout=0.25):
                self._receive(name, reply)
            if link.transferring().intersection(coordinator.missing):
                self._stage.transferred = time.monotonic()
            if not self._is_stage_over() and self._has_waited(link, patience):
                coordinator.move_on()
                if coordinator.done:
                    break
        self._ask(link)
        journal.status.state = "finished"
        journal.report(self._summary, now=True)

    def _new_stage(self) -> _Stage:
        coordinator = self.coordinator
        return _Stage((coordinator.round, coordinator.stage), time.monotonic())

    def _is_stage_over(self) -> bool:
        return self._stage.step != (self.coordinator.round, self.coordinator.stage)

    def _ask(self, link: Link) -> None:
        missing, now = self.coordinator.missing, time.monotonic()
        is_finishing = self.coordinator.stage == "finish"
        for name in (
            set(self._manifest.names).difference(missing) if is_finishing else self.coordinator.left_out
        ):
            link.release(name)
        resting = {name for name, (when, _) in self._refused.items() if now < when + RETRY_SECONDS}
        if due := [name for name in missing if not link.is_asked(name) and name not in resting]:
            requests = self.coordinator.requests()
            link.offer({name: requests[name] for name in due})
            self._stage.request_bytes = max(self._stage.request_bytes, *(len(requests[name]) for name in due))

    def _receive(self, name: str, reply: bytes) -> None:
        """A bad reply is the site's trouble and never ends the run: the site may be mended and come back."""
        try:
            if not reply:
                raise Refusal(f"{name!r} could not answer; only that site knows why")
            self.coordinator.receive(reply)
        except Refusal as refusal:
            self._refused[name] = time.monotonic(), str(refusal)
            if isinstance(refusal, ClientStopped) and self.coordinator.stage != "hello":
                # Only a site that has no state of the run names the run in its stop.
                statement = self._statement(reply)
                self._note_stop(name, statement, "stopped" if statement.run == NOTHING else "lost")
            return
        statement = self._statement(reply)
        if name in self.coordinator.left_out:
            return
        if self._stage.step[1] == "hello":
            self._stage.began = time.monotonic()  # the wait for the rest counts from the latest arrival
        if statement.kind == "hello" and self._is_second_hello(statement):
            self._refused[name] = time.monotonic(), f"{name!r} asks to join a run that has begun"
            self._note_stop(name, statement, "lost")
            return
        if statement.kind == "upload":
            self._declared.add(statement, messages.read_frame(memoryview(reply)[STATEMENT_BYTES:]).fields)
        self._refused.pop(name, None)
        self._stops.pop(name, None)
        self._stage.reply_bytes = max(self._stage.reply_bytes, len(reply))
        self._journal.status.round = self.coordinator.round

    def _statement(self, reply: bytes) -> Statement:
        return messages.read_statement(reply[:STATEMENT_BYTES], self._manifest)

    def _note_stop(self, name: str, statement: Statement, stop: Stop) -> None:
        if self._manifest.names[statement.sender] == name:  # a stop that another member passes on may be old
            self._stops[name] = stop

    def _is_second_hello(self, hello: Statement) -> bool:
        """Whether the run was built on another hello of this site."""
        if self._stage.step[1] == "hello":
            return False
        return all(entry.statement != hello for entry in self._transcript.entries("hello", payloads=False))

    def _is_blocked(self) -> bool:
        """Whether the run needs one of the members that have stopped."""
        coordinator, manifest = self.coordinator, self._manifest
        if not self._stops or coordinator.stage == "finish":
            return False
        gone = {*self._stops, *coordinator.left_out}
        if not manifest.has_quorums(index for index, name in enumerate(manifest.names) if name not in gone):
            return True
        # A round that has lost sites on its way cannot take them back.
        return not coordinator.can_move_on_without(self._stops)

    def _has_waited(self, link: Link, patience: float) -> bool:
        now, coordinator = time.monotonic(), self.coordinator
        if not (coordinator.can_move_on or coordinator.done):
            return False
        if coordinator.stage in ("hello", "setup"):
            return now > self._stage.patience_from() + START_PATIENCE * patience
        if now > self._stage.patience_from() + patience:
            return True
        # Nobody waits in every stage for a site that is gone. After a start, all get time to connect.
        expected = link.connected().intersection(coordinator.missing).difference(self._refused)
        return not expected and now > self._started + patience and coordinator.stage != "finish"

    def _describe(self, link: Link, patience: float) -> str:
        coordinator = self.coordinator
        stages = dict.fromkeys(("setup", "group"), "Agreeing on keys")
        stages |= {"hello": "Gathering the sites", "close": "Confirming the last sum", "finish": "Finishing"}
        sentences = [f"{stages.get(coordinator.stage, f'Round {coordinator.round + 1}')}, {self._budget()}."]
        sentences += self._left_out()
        if self._stops:
            sentences += [describe_stops(self._stops), self._outlook()]
        if troubles := list(self._troubles(link)):
            sentences.append(f"Waiting: {listed(troubles)}.")
            if coordinator.can_move_on and coordinator.stage in ("hello", "setup"):
                wait = START_PATIENCE * patience
                sentences.append(f"The run starts without them after {wait:g} s, and they cannot join later.")
            elif coordinator.can_move_on or coordinator.done:
                sentences.append(
                    f"The run goes on without them after {patience:g} s of silence, and they can catch up."
                )
            elif not self._is_blocked():
                sentences.append("The run waits, and goes on by itself once they answer.")
        return " ".join(sentences)

    def _left_out(self) -> list[str]:
        names = [repr(name) for name in self.coordinator.left_out]
        return [f"The run began without {listed(names)}."] if names else []

    def _outlook(self) -> str:
        if self.coordinator.stage == "finish":
            return "The other sites get their models all the same. Once they have, this `serve` can be ended."
        return describe_outlook(self._manifest, self._stops, is_blocked=self._is_blocked())

    def _troubles(self, link: Link) -> Iterator[str]:
        connected, transferring = link.connected(), link.transferring()
        is_slow = time.monotonic() > self._stage.began + SLOW_SECONDS
        for name in self.coordinator.missing:
            if name in self._stops:
                continue
            if name in self._refused:
                yield self._refused[name][1]
            elif name not in connected:
                yield f"{name!r} is not connected"
            elif is_slow and name in transferring:
                yield f"{name!r} is sending or receiving a large message"
            elif is_slow:
                yield f"{name!r} is connected, but slow"

    def _summary(self) -> str:
        sentences = [f"Finished after {self.coordinator.round} rounds, {self._budget()}.", *self._left_out()]
        if self._stops:
            sentences.append(describe_stops(self._stops))
        if missing := ", ".join(map(repr, self.coordinator.missing)):
            sentences.append(f"Not yet told: {missing}. Serve this folder again when they are back.")
        return " ".join(sentences)

    def _budget(self) -> str:
        if (privacy := self._plan.privacy) is None:
            return "no differential privacy"
        if (spent := self._declared.epsilon(privacy.delta)) is None:
            return "a site has declared a charge that makes no sense"
        return f"epsilon {spent:.3g} of {privacy.epsilon:g} spent"


@contextmanager
def open_coordinator(plan: Plan, folder: Path, say: Say) -> Iterator[Orchestrator]:
    """Start or resume the coordinator of `plan` in its run `folder`. `say` gets each line of progress."""
    with (
        open_run(folder, plan, None, say) as journal,
        ProtocolCoordinator(plan.manifest(), folder=folder / "coordinator") as coordinator,
    ):
        yield Orchestrator(plan, coordinator, journal)
