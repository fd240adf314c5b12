"""The real protocol in this process, with a record of the secrets that a run never stores."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from securefed.audit.colluder import Colluder, Disclosure
from securefed.audit.unmasking import KnownSecrets, Recovery
from securefed.crypto.fixedpoint import Layout
from securefed.crypto.ring import Buffer
from securefed.dp.noise import Noise
from securefed.errors import RunError
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.learner import Learner, Query, Vector
from securefed.protocol.messages import STATEMENT_BYTES, Total
from securefed.protocol.release import plan_release
from securefed.protocol.schemes import scheme_of
from securefed.protocol.transcript import Entry
from securefed.transport.inprocess import Away, Simulation


@dataclass(eq=False)
class RoundRecord:
    """One round. Clients are known by their index in the roster."""

    round: int = 0
    query: Query = field(init=False)
    layout: Layout = field(init=False)
    total: Vector = field(init=False)
    vectors: dict[int, Vector] = field(default_factory=dict)  # as the learners gave them
    noise: dict[int, Vector] = field(default_factory=dict)  # that the protocol drew for them
    own_noise: list[Vector] = field(default_factory=list)  # that learners added to what they keep or step on
    entries: list[Entry] = field(default_factory=list)
    # With the wire: the coordinator's sum, what recovery shows it, and what each client could tell it
    published: bytes = b""
    known: KnownSecrets = field(default_factory=KnownSecrets)
    disclosures: dict[int, Disclosure] = field(default_factory=dict)


class RecordedNoise(Noise):
    """A fresh source of noise that keeps what it draws."""

    def __init__(self) -> None:
        self._source = Noise()
        self.draws: list[NDArray[np.int64]] = []
        self._noised: list[tuple[Vector, Vector]] = []

    def bind(self, key: bytes) -> None:
        self._source.bind(key)

    def prepare(self, rounded: Buffer) -> None:
        self._source.prepare(rounded)

    def integers(self, length: int, deviation_in_steps: float) -> NDArray[np.int64]:
        self.draws.append(self._source.integers(length, deviation_in_steps))
        return self.draws[-1]

    def add(self, values: NDArray[np.floating], clip: float, noise_multiplier: float) -> Vector:
        self._noised.append((np.array(values, np.float64), self._source.add(values, clip, noise_multiplier)))
        return self._noised[-1][1]

    def take(self) -> list[tuple[Vector, Vector]]:
        """What `add` has noised since the last call, before and after."""
        noised, self._noised = self._noised, []
        return noised


class _RecordedLearner:
    def __init__(
        self, learner: Learner, index: int, records: dict[int, RoundRecord], noise: RecordedNoise
    ) -> None:
        self._learner, self._index, self._records, self._noise = learner, index, records, noise
        self._round = 0
        self.describe, self.save, self.restore = learner.describe, learner.save, learner.restore

    def contribute(self) -> Vector:
        seen, query = self._records[self._round], self.describe()
        assert query
        vector = self._learner.contribute()
        seen.query, seen.vectors[self._index] = query, np.array(vector, np.float64)
        seen.own_noise += [after - before for before, after in self._noise.take()]
        return vector

    def absorb(self, total: Vector) -> None:
        if self._round in self._records:  # unless this client is catching up
            self._records[self._round].total = total.copy()
        self._learner.absorb(total)
        self._round += 1


def watch(
    rules: Aggregation,
    learners: Mapping[str, Learner],
    *,
    away: Away | None = None,
    wire: bool = False,
    own_noise: RecordedNoise | None = None,
) -> Iterator[RoundRecord]:
    """Run the learners and give each round as it ends. With `wire` it has the messages and keys too.

    `own_noise` is the source that the learners were given for noise of their own.
    """
    records: dict[int, RoundRecord] = defaultdict(RoundRecord)
    noises = {name: RecordedNoise() for name in learners}
    ended: list[int] = []

    def tap(name: str, request: bytes, reply: bytes) -> None:
        statement = messages.read_statement(reply[:STATEMENT_BYTES], simulation.manifest)
        kind, round, frame = statement.kind, statement.round, messages.read_frame(reply[STATEMENT_BYTES:])
        if wire:
            entry = Entry(round, kind, name, statement, frame.fields, b"", bytes(frame.payload))
            recovery.note(entry)
            if kind in ("upload", "reveal"):
                records[round].entries.append(entry)
            note_totals(messages.read_frame(request))
        if kind != "upload":
            return
        seen, senders = records[round], len(simulation.manifest.cohort(round))
        seen.round, seen.layout = round, plan_release(seen.query, senders, frame.fields["shares"]).layout
        draws, noises[name].draws = noises[name].draws, []
        scaled = [draw * 2.0**grid.exponent for draw, grid in zip(draws, seen.layout.grids, strict=False)]
        seen.noise[statement.sender] = np.concatenate(scaled) if scaled else np.zeros(seen.query.length)
        if isinstance(client := simulation.clients[name], Colluder):
            seen.disclosures[statement.sender] = client.disclose()

    def note_totals(request: messages.Frame) -> None:
        start = 0
        for size in request.fields.get("totals", ()):
            frame = messages.read_frame(request.payload[start : (start := start + size)])
            total = messages.validated(Total, frame.fields)
            if (seen := records.get(total.round)) and not seen.published:
                seen.published, seen.known = bytes(frame.payload), recovery.known(seen.entries, total)

    recorded = {
        name: _RecordedLearner(learner, index, records, own_noise or RecordedNoise())
        for index, (name, learner) in enumerate(learners.items())
    }
    with Simulation(
        rules,
        recorded,
        open_client=Colluder if wire else ProtocolClient,
        noise=noises.__getitem__,
        on_round=lambda round, _: ended.append(round),
        tap=tap,
    ) as simulation:
        recovery = Recovery(scheme_of(simulation.manifest))
        while simulation.exchange(away):
            while ended:
                yield records.pop(ended.pop(0))
        if not simulation.coordinator.done:
            raise RunError(f"round {simulation.coordinator.round} of the simulation is paused")
