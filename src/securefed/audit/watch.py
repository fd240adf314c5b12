"""The real protocol in this process, with a record of the secrets that a run never stores.

This is the one place that looks inside clients.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.fixedpoint import Layout
from securefed.crypto.keys import ExchangeKey
from securefed.dp.noise import Noise
from securefed.errors import RunError
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Learner, Query, Vector
from securefed.protocol.messages import STATEMENT_BYTES
from securefed.protocol.transcript import Entry
from securefed.transport.inprocess import Away, Simulation


@dataclass(eq=False)
class Sum:
    """One round. Clients are known by their place in the roster."""

    round: int = 0
    query: Query = field(init=False)
    layout: Layout = field(init=False)
    total: Vector = field(init=False)
    vectors: dict[int, Vector] = field(default_factory=dict)  # as the learners gave them
    noise: dict[int, Vector] = field(default_factory=dict)  # that the protocol drew for them
    own_noise: list[Vector] = field(default_factory=list)  # that learners added to what they keep or step on
    entries: list[Entry] = field(default_factory=list)
    # What each client would hand the coordinator if it colluded
    mask_keys: dict[int, ExchangeKey] = field(default_factory=dict)
    ckks_keys: dict[int, list[bytes]] = field(default_factory=dict)


class NoiseSpy(Noise):
    """Notes what passes through another source of noise."""

    def __init__(self, source: Noise) -> None:
        self._source = source
        self.draws: list[NDArray[np.int64]] = []
        self.noised: list[tuple[Vector, Vector]] = []  # before and after

    def integers(self, length: int, deviation_in_steps: float) -> NDArray[np.int64]:
        self.draws.append(self._source.integers(length, deviation_in_steps))
        return self.draws[-1]

    def take(self) -> list[tuple[Vector, Vector]]:
        """What was noised since the last call, before and after."""
        noised, self.noised = self.noised, []
        return noised

    def add(self, values: NDArray[np.floating], clip: float, noise_multiplier: float) -> Vector:
        self.noised.append((np.array(values, np.float64), self._source.add(values, clip, noise_multiplier)))
        return self.noised[-1][1]


class Unsaved:
    """For the audit's stand-in learners, whose runs never restart."""

    def save(self) -> bytes:
        return b""

    def restore(self, state: bytes) -> None:
        pass


class _Watched(Unsaved):
    def __init__(self, learner: Learner, place: int, sums: dict[int, Sum], spy: NoiseSpy | None) -> None:
        self._spy = spy
        self._learner, self._place, self._sums, self._round = learner, place, sums, 0
        self.describe = learner.describe

    def contribute(self) -> Vector:
        vector = self._learner.contribute()
        noised = self._spy.take() if self._spy else []
        self._sums[self._round].vectors[self._place] = np.array(vector, np.float64)
        self._sums[self._round].own_noise += [after - before for before, after in noised]
        return vector

    def absorb(self, total: Vector) -> None:
        if self._round in self._sums:  # unless this client is catching up
            self._sums[self._round].total = total.copy()
        self._learner.absorb(total)
        self._round += 1


def watch(
    rules: Aggregation,
    learners: Mapping[str, Learner],
    *,
    away: Away | None = None,
    wire: bool = False,
    own_noise: NoiseSpy | None = None,
) -> Iterator[Sum]:
    """Run the learners and give each round as it ends. With `wire` it has the messages and keys too.

    `own_noise` is the source that the learners were given for noise of their own.
    """
    sums: dict[int, Sum] = defaultdict(Sum)
    places = {name: place for place, name in enumerate(learners)}
    spies = {name: NoiseSpy(Noise()) for name in learners}
    hellos: list[Entry] = []
    ended: list[int] = []

    def tap(name: str, _: bytes, reply: bytes) -> None:
        client = simulation.clients[name]
        statement = messages.read_statement(reply[:STATEMENT_BYTES], client.manifest)
        if wire and statement.kind in ("hello", "keys", "upload", "reveal"):
            frame = messages.read_frame(reply[STATEMENT_BYTES:])
            entry = Entry(
                statement.round, statement.kind, name, statement, frame.fields, b"", bytes(frame.payload)
            )
            (hellos if statement.kind == "hello" else sums[statement.round].entries).append(entry)
        if statement.kind != "upload":
            return
        seen, place, release = sums[statement.round], places[name], client._replica.release
        assert release
        seen.round, seen.query, seen.layout = statement.round, release.query, release.layout
        draws, spies[name].draws = spies[name].draws, []
        scaled = [draw * 2.0**grid.exponent for draw, grid in zip(draws, seen.layout.grids, strict=False)]
        seen.noise[place] = np.concatenate(scaled) if scaled else np.zeros(seen.query.length)
        if wire:
            memory, keyring = client._memory, client._replica.keyring
            seen.mask_keys[place] = ExchangeKey(memory.mask_key or memory.exchange_key, place)
            if keyring:
                seen.ckks_keys[place] = [keyring.own, keyring.summed(seen.round)]

    with Simulation(
        rules,
        {name: _Watched(learner, places[name], sums, own_noise) for name, learner in learners.items()},
        noise=spies.__getitem__,
        on_round=lambda round, _: ended.append(round),
        tap=tap,
    ) as simulation:
        while simulation.exchange(away):
            while ended:
                seen = sums.pop(ended.pop(0))
                seen.entries += hellos
                yield seen
        if not simulation.coordinator.done:
            raise RunError(f"round {simulation.coordinator.round} of the simulation is paused")
