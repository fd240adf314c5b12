"""Leakage measurements in which a fair coin decides a secret, and each observer guesses it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.audit.evidence import CannotCheck
from securefed.audit.fleets import FleetSimulator
from securefed.audit.leakage import MOST_POSITIONS, Measurement, Score, accuracy
from securefed.audit.simulator import Simulator
from securefed.audit.views import COLLUDER, TARGET, View, best_positions
from securefed.learning.configuration import Configuration
from securefed.protocol.learner import Vector
from securefed.rul.fleet import Asset
from securefed.transport.inprocess import simulate

TRIALS = 200
SMALL_FLEET, GROWTH = 2, 3  # assets, and how many times more a large fleet has
FLEETS_A_KIND = 10  # With fewer, some of the many entries of a histogram tell them apart by chance.
FEATURES = 32  # that a guess rests on
CANDIDATES = 4
TRAININGS, SHORT_ROUNDS = 24, 2

Coins = NDArray[np.bool_]


def tell_regime(simulator: Simulator) -> Measurement:
    """Guess in which of two patterns of operating regimes a client's fleet runs."""
    if not isinstance(simulator, FleetSimulator):
        raise CannotCheck("the items of an embedded run have no operating regimes")
    profiles: tuple[Callable[[Asset], Hashable], ...] = (
        lambda asset: tuple(np.unique(asset.regime)),
        lambda asset: Counter(asset.regime.tolist()).most_common(1)[0][0],
    )
    for profile in profiles:
        kinds = [profile(asset) for asset in simulator.assets]
        common = [kind for kind, count in Counter(kinds).most_common(2) if count >= 2 * SMALL_FLEET]
        if len(common) == 2:
            groups = [
                [a for a, own in zip(simulator.assets, kinds, strict=True) if own == kind] for kind in common
            ]
            size = simulator.most_assets(min(SMALL_FLEET * GROWTH, *(len(group) // 2 for group in groups)))
            secret = "Each client's fleet runs in one of the two commonest patterns of operating regimes."
            return _tell_apart(simulator, groups, (size, size), secret)
    raise CannotCheck("the assets at hand do not fall into two patterns of operating regimes")


def tell_size(simulator: Simulator) -> Measurement:
    """Guess whether a client's fleet is small or large."""
    large = simulator.most_assets(min(SMALL_FLEET * GROWTH, len(simulator.assets) // 2))
    if large < 2:
        raise CannotCheck("too few assets are at hand for fleets of two sizes")
    small = max(1, large // GROWTH)
    secret = f"Each client's fleet is small, or {large / small:.2g} times as large."
    return _tell_apart(simulator, [simulator.assets, simulator.assets], (small, large), secret)


def _tell_apart(
    simulator: Simulator, groups: Sequence[list[Any]], sizes: tuple[int, int], secret: str
) -> Measurement:
    """The observer practises on federations made of one half of the assets, and is tested on the other."""
    random, queries, privacy = simulator.random, simulator.opening[0], simulator.configuration.privacy

    def fleet(assets: list[Any], size: int) -> Vector:
        return simulator.opening_vector([assets[index] for index in random.permutation(len(assets))[:size]])

    kinds = list(zip(groups, sizes, strict=True))
    pool = np.array(
        [
            [[fleet(own[half::2], size) for _ in range(FLEETS_A_KIND)] for own, size in kinds]
            for half in (0, 1)
        ]
    )
    if privacy and privacy.unit == "asset":
        # Clipped assets add up, and it takes fleets of the real size to stand out of the real noise.
        pool *= np.mean(simulator.sizes) / np.mean(sizes)
    worth = _separation(pool[0].reshape(2 * FLEETS_A_KIND, -1), np.arange(2).repeat(FLEETS_A_KIND) == 1)
    positions = best_positions(queries, worth, MOST_POSITIONS // 8)
    shape = (simulator.testbed.clients, 2 * TRIALS)
    coins, halves = random.integers(2, size=shape), np.arange(2).repeat(TRIALS)
    vectors = pool[..., positions][halves, coins, random.integers(FLEETS_A_KIND, size=shape)]
    practice, truth = np.split(coins[TARGET] == 1, 2)
    scores = {
        view: accuracy(truth, _guess(seen[:TRIALS], practice, seen[TRIALS:]))
        for view, seen in simulator.testbed.observe(queries, positions, vectors).items()
    }
    method = f"{secret} The observer practises on other assets, then guesses from the opening sums."
    return Measurement("right guesses", 0.5, scores, method)


def _separation(values: Vector, coins: Coins) -> Vector:
    gap = np.abs(values[coins].mean(axis=0) - values[~coins].mean(axis=0))
    return gap / np.maximum(values.std(axis=0), np.finfo(float).tiny)


def _guess(practice: Vector, coins: Coins, tests: Vector) -> Coins:
    """Ridge regression on the entries, and sizes of entries, that told most in practice."""
    both = np.vstack([practice, tests])
    both = both / np.maximum(np.abs(both).mean(axis=0), np.finfo(float).tiny)
    both = np.column_stack([both, np.abs(both), np.abs(both).mean(axis=1)])
    both = both[:, np.argsort(-_separation(both[: len(coins)], coins))[:FEATURES]]
    known = both[: len(coins)]
    middle = (known[coins].mean(axis=0) + known[~coins].mean(axis=0)) / 2
    known, asked = np.split((both - middle) / np.maximum(known.std(axis=0), 1e-9), [len(coins)])
    ridge = known.T @ known + 0.1 * len(coins) * np.eye(known.shape[1])
    return asked @ np.linalg.solve(ridge, known.T @ (coins - 0.5)) > 0


def _others_and_candidates(simulator: Simulator) -> tuple[list[Any], list[Any]]:
    others = simulator.most_assets(min(4, len(simulator.assets))) - 1
    if not others:
        raise CannotCheck("a client may have only one asset")
    return simulator.assets[:others], simulator.assets[others : others + CANDIDATES]


def tell_membership_from_sums(simulator: Simulator) -> Measurement:
    """Guess from the opening sums whether a known asset took part."""
    queries, (others, candidates) = simulator.opening[0], _others_and_candidates(simulator)
    without = simulator.opening_vector(others)
    shifts = np.array([simulator.opening_vector([*others, candidate]) - without for candidate in candidates])
    positions = best_positions(queries, np.abs(shifts).mean(axis=0), MOST_POSITIONS)
    without, shifts = without[positions], shifts[:, positions][np.arange(TRIALS) % len(shifts)]
    coins = simulator.random.integers(2, size=TRIALS) == 1
    vectors = np.tile(without, (simulator.testbed.clients, TRIALS, 1))
    vectors[TARGET] += coins[:, None] * shifts
    scores = {}
    for view, seen in simulator.testbed.observe(queries, positions, vectors).items():
        beyond_halfway = seen - simulator.testbed.terms(view) * without - shifts / 2
        scores[view] = accuracy(coins, (beyond_halfway * shifts).sum(axis=1) > 0)
    method = "The observer knows the asset and all other assets, and guesses from the opening sums."
    return Measurement("right guesses", 0.5, scores, method)


def tell_membership_from_model(simulator: Simulator) -> Measurement:
    """Guess from the model of a short training whether a known asset took part."""
    others, (candidate, *_) = _others_and_candidates(simulator)
    clients = min(simulator.testbed.clients, 3)
    rules = {"dropouts": 0, "cohorts": 1, "colluders": min(simulator.testbed.rules.colluders, clients - 2)}
    rounds = min(SHORT_ROUNDS, simulator.configuration.training.rounds)
    options = {"rounds": rounds, "validation": 0.0, "sampling_rate": 1.0, **rules}
    plan = simulator.for_small_fleets(**options)
    control = simulator.for_small_fleets(aggregation="plain", zero_noise=True, noise_seed=0, **options)

    def predictions(plan: Configuration, takes_part: bool) -> Vector:
        fleets = [[*others, candidate] if takes_part else others, *[others[:2]] * (clients - 1)]
        tasks = [simulator.task(plan, fleet, client=str(index)) for index, fleet in enumerate(fleets)]
        simulate(plan.aggregation, {task.client: task.learner for task in tasks})
        return simulator.model_output(tasks[COLLUDER], candidate)

    # Without noise a training repeats itself exactly, and every scheme gives the same model.
    exact = {coin: predictions(control, coin) for coin in (False, True)}
    coins = simulator.random.permutation(TRAININGS) % 2 == 1

    def guess(models: Sequence[Vector]) -> Score:
        scores = np.array([model @ (exact[True] - exact[False]) for model in models])
        return accuracy(coins, scores > np.median(scores))

    score = guess([predictions(plan, coin) if plan.privacy else exact[coin] for coin in coins.tolist()])
    scores: dict[View, Score] = {
        "control": guess([exact[coin] for coin in coins.tolist()]),
        "allied_sums": score,
    }
    if not simulator.testbed.rules.is_blind:
        scores["sums"] = score
    method = (
        "The observer knows the asset and all other assets, and sees only the trained model. "
        f"It guesses {TRAININGS} times, each on a small federation after {rounds} rounds, "
        "so the figure is good to about ten points."
    )
    return Measurement("right guesses", 0.5, scores, method)
