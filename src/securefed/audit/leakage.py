"""Leakage measurements: how they are scored, and those that recover a client's update."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from securefed.audit import chance
from securefed.audit.bench import Bench
from securefed.audit.evidence import CannotCheck
from securefed.audit.views import TARGET, Estimates, Places, View, best_places
from securefed.audit.watch import Sum
from securefed.errors import InputError
from securefed.protocol.learner import Query, Vector

MOST_TESTS = 20  # of hidden bytes, over all measurements
SAMPLED_SUMS = 8
MOST_PLACES = 1024  # of a vector
DRAWN_PLACES = 150


class Score(NamedTuple):
    value: float
    chance: float  # of doing so well by guessing

    @property
    def succeeds(self) -> bool:
        return self.chance < chance.ALARM / MOST_TESTS


@dataclass(frozen=True)
class Measured:
    """A view that is left out has nothing to look at."""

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
    return Score(value, chance.of_signs(_steps(truths), _steps(guesses)))


def _steps(series: Sequence[Vector]) -> Vector:
    """Differences within disjoint pairs. In a guess made from uniform bytes, their signs are fair coins."""
    return np.concatenate([own[: len(own) // 2] - own[len(own) - len(own) // 2 :] for own in series])


def accuracy(truth: NDArray[np.bool_], guess: NDArray[np.bool_]) -> Score:
    right = int((truth == guess).sum())
    return Score(right / len(truth), chance.of_successes(right, len(truth)))


def under_each_scheme(
    bench: Bench, queries: Sequence[Query], places: Places, vectors: Vector, seen: Estimates
) -> dict[str, Vector]:
    """The target's upload as the coordinator reads it, for pictures."""
    readings = {"plain": seen["uploads" if bench.testbed.rules.scheme == "plain" else "control"]}
    for scheme in ("mask", "ckks"):
        with suppress(InputError):  # ckks does not run everywhere
            own = scheme == bench.testbed.rules.scheme
            estimates = seen if own else bench.testbed.under(scheme).estimates(queries, places, vectors)
            readings[scheme] = estimates["uploads"]
    return readings


def by_size(bench: Bench) -> list[int]:
    """The places of the clients whose updates were recorded, those with most assets first."""
    fleets = list(bench.experiment.federation.fleets.values())
    return sorted(bench.updates[0].vectors, key=lambda place: -len(fleets[place].train))


def _stacked(bench: Bench, sums: Sequence[Sum], places: Places) -> Vector:
    clients = by_size(bench)[: bench.testbed.clients]
    return np.array([[np.concatenate([seen.vectors[client] for seen in sums])[places]] for client in clients])


def _sample(bench: Bench, sums: Sequence[Sum]) -> tuple[list[Query], Places, Places]:
    """The sums' queries, a random choice of their places, and where each sum's begin among those."""
    queries = [seen.query for seen in sums]
    ends = np.cumsum([query.length for query in queries])
    places = best_places(queries, bench.random.random(ends[-1]), MOST_PLACES * len(sums))
    return queries, places, places.searchsorted(ends[:-1])


def _spread(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, SAMPLED_SUMS).astype(int)).tolist()


def _recovered(truth: Vector, starts: Places, seen: Estimates) -> dict[View, Score]:
    return {
        view: correlation(np.split(truth, starts), np.split(own[0], starts)) for view, own in seen.items()
    }


def recover_update(bench: Bench) -> Measured:
    sums = [bench.updates[index] for index in _spread(len(bench.updates))]
    queries, places, starts = _sample(bench, sums)
    vectors = _stacked(bench, sums, places)
    seen = bench.testbed.observe(queries, places, vectors)
    name = bench.plan.clients[by_size(bench)[0]].name
    drawn = slice(min(DRAWN_PLACES, starts[0] if len(starts) else len(places)) - 1)
    readings = under_each_scheme(bench, queries, places, vectors, seen)
    picture = {
        "client": name,
        "round": sums[0].round,
        "truth": vectors[TARGET, 0, drawn].tolist(),
        "seen": {scheme: reading[0, drawn].tolist() for scheme, reading in readings.items()},
    }
    method = f"The real updates of the largest client, {name!r}, in {len(sums)} rounds of the rerun."
    return Measured("rank correlation", 0.0, _recovered(vectors[TARGET, 0], starts, seen), method, picture)


def isolate_client(bench: Bench) -> Measured:
    if not bench.testbed.rules.dropouts:
        raise CannotCheck("the plan allows no dropouts, so no sum can leave a client out")
    pairs = []
    for index in _spread(len(bench.updates)):
        first = bench.updates[index]
        if second := next(
            (later for later in bench.updates[index + 1 :] if later.query == first.query), None
        ):
            pairs.append((first, second))
    if not pairs:
        raise CannotCheck("no two rounds send the same kind of vector")
    present, absent = zip(*pairs, strict=True)
    queries, places, starts = _sample(bench, present)
    vectors = _stacked(bench, present, places)
    seen = bench.testbed.observe(queries, places, vectors)
    without = bench.testbed.estimates(
        queries,
        places,
        _stacked(bench, absent, places),
        away=lambda name, _, stage: name == str(TARGET) and stage == "upload",
    )
    seen |= {view: seen[view] - own for view, own in without.items()}
    method = (
        f"In {len(pairs)} pairs of rounds, the coordinator drops the largest client from the second and "
        "takes one sum from the other. It could do better by forging sums that hold the model still."
    )
    return Measured("rank correlation", 0.0, _recovered(vectors[TARGET, 0], starts, seen), method)
