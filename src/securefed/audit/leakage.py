"""Leakage measurements: how they are scored, and those that recover a client's update."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from securefed.audit import chance
from securefed.audit.evidence import CannotCheck
from securefed.audit.simulator import Simulator
from securefed.audit.views import TARGET, Estimates, Positions, View, best_positions
from securefed.audit.watch import RoundRecord
from securefed.errors import InputError
from securefed.protocol.learner import Query, Vector

MOST_TESTS = 20  # of hidden bytes, over all measurements
SAMPLED_SUMS = 8
MOST_POSITIONS = 1024  # of a vector
DRAWN_POSITIONS = 150


class Score(NamedTuple):
    """How well an observer did, in the metric of its measurement."""

    value: float
    chance: float  # of doing so well by guessing

    @property
    def succeeds(self) -> bool:
        """Whether chance does not explain the value."""
        return self.chance < chance.ALARM / MOST_TESTS


@dataclass(frozen=True)
class Measurement:
    """Each view's score by one `method`. A view that is left out has nothing to look at."""

    metric: str
    guessing: float  # the value that guessing gives
    scores: Mapping[View, Score]
    method: str
    picture: dict[str, Any] = field(default_factory=dict)


def correlation(truths: Sequence[Vector], guesses: Sequence[Vector]) -> Score:
    """The mean rank correlation, which neither the scale of a guess nor one large entry can sway."""
    values = []
    for truth, guess in zip(truths, guesses, strict=True):
        first, second = (rankdata(own) - (len(own) + 1) / 2 for own in (truth, guess))
        if first.any():
            values.append(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1))
    value = float(np.mean(values)) if values else 0.0
    return Score(value, chance.of_signs(differences(truths), differences(guesses)))


def differences(series: Sequence[Vector]) -> Vector:
    """Differences within disjoint pairs. In a guess made from uniform bytes, their signs are fair coins."""
    return np.concatenate([own[: len(own) // 2] - own[len(own) - len(own) // 2 :] for own in series])


def accuracy(truth: NDArray[np.bool_], guess: NDArray[np.bool_]) -> Score:
    """The share of fair coins, given in `truth`, that `guess` has right."""
    right = int((truth == guess).sum())
    return Score(right / len(truth), chance.of_successes(right, len(truth)))


def under_each_scheme(
    simulator: Simulator, queries: Sequence[Query], positions: Positions, vectors: Vector, seen: Estimates
) -> dict[str, Vector]:
    """The target's upload as the coordinator reads it, for pictures."""
    testbed = simulator.testbed
    readings = {"plain": seen["uploads" if testbed.rules.scheme == "plain" else "control"]}
    for scheme in ("mask", "ckks"):
        with suppress(InputError):  # ckks does not run everywhere
            other = testbed.under(scheme)
            estimates = seen if other is testbed else other.estimates(queries, positions, vectors)
            readings[scheme] = estimates["uploads"]
    return readings


def by_size(simulator: Simulator) -> list[int]:
    """The indices of the clients whose updates were recorded, those with most assets first."""
    return sorted(simulator.updates[0].vectors, key=lambda index: -simulator.sizes[index])


def _stacked(simulator: Simulator, sums: Sequence[RoundRecord], positions: Positions) -> Vector:
    clients = by_size(simulator)[: simulator.testbed.clients]
    return np.array([[np.hstack([seen.vectors[client] for seen in sums])[positions]] for client in clients])


def _sample(simulator: Simulator, sums: Sequence[RoundRecord]) -> tuple[list[Query], Positions, Positions]:
    """The sums' queries, a random choice of their positions, and where each sum's begin among those."""
    queries = [seen.query for seen in sums]
    ends = np.cumsum([query.length for query in queries])
    positions = best_positions(queries, simulator.random.random(ends[-1]), MOST_POSITIONS * len(sums))
    return queries, positions, positions.searchsorted(ends[:-1])


def _spread(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, SAMPLED_SUMS).astype(int)).tolist()


def _recovered(truth: Vector, starts: Positions, seen: Estimates) -> dict[View, Score]:
    return {
        view: correlation(np.split(truth, starts), np.split(own[0], starts)) for view, own in seen.items()
    }


def recover_update(simulator: Simulator) -> Measurement:
    """Estimate the largest client's real updates in the rerun."""
    sums = [simulator.updates[index] for index in _spread(len(simulator.updates))]
    queries, positions, starts = _sample(simulator, sums)
    vectors = _stacked(simulator, sums, positions)
    seen = simulator.testbed.observe(queries, positions, vectors)
    name = simulator.names[by_size(simulator)[0]]
    drawn = slice(min(DRAWN_POSITIONS, starts[0] if len(starts) else len(positions)) - 1)
    readings = under_each_scheme(simulator, queries, positions, vectors, seen)
    picture = {
        "client": name,
        "round": sums[0].round,
        "truth": vectors[TARGET, 0, drawn].tolist(),
        "seen": {scheme: reading[0, drawn].tolist() for scheme, reading in readings.items()},
    }
    method = f"The real updates of the largest client, {name!r}, in {len(sums)} rounds of the rerun."
    return Measurement("rank correlation", 0.0, _recovered(vectors[TARGET, 0], starts, seen), method, picture)


def isolate_client(simulator: Simulator) -> Measurement:
    """Estimate a client's update from a sum with it and one without."""
    if not simulator.testbed.rules.dropouts:
        raise CannotCheck("the plan allows no dropouts, so no sum can leave a client out")
    pairs = []
    for index in _spread(len(simulator.updates)):
        first = simulator.updates[index]
        alike = (later for later in simulator.updates[index + 1 :] if later.query == first.query)
        if second := next(alike, None):
            pairs.append((first, second))
    if not pairs:
        raise CannotCheck("no two rounds send the same kind of vector")
    present, absent = zip(*pairs, strict=True)
    queries, positions, starts = _sample(simulator, present)
    vectors = _stacked(simulator, present, positions)
    seen = simulator.testbed.observe(queries, positions, vectors)
    changed = _stacked(simulator, absent, positions)
    without = simulator.testbed.estimates(
        queries, positions, changed, away=lambda name, _, stage: name == str(TARGET) and stage == "upload"
    )
    seen |= {view: seen[view] - own for view, own in without.items()}
    method = (
        f"In {len(pairs)} pairs of rounds, the coordinator drops the largest client from the second and "
        "takes one sum from the other. With a colluder it could do better, "
        "by forging sums that hold the model still."
    )
    return Measurement("rank correlation", 0.0, _recovered(vectors[TARGET, 0], starts, seen), method)
