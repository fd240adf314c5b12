"""Leakage measurements in which a fair coin decides a secret, and each observer guesses it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.audit.bench import Bench
from securefed.audit.evidence import CannotCheck
from securefed.audit.leakage import MOST_PLACES, Measured, Score, accuracy
from securefed.audit.views import ALLY, TARGET, View, best_places
from securefed.protocol.learner import Vector
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.transport.inprocess import simulate

TRIALS = 200
SMALL_FLEET, GROWTH = 2, 3  # assets, and how many times more a large fleet has
FLEETS_A_KIND = 5
FEATURES = 32  # that a guess rests on
CANDIDATES = 4
TRAININGS, SHORT_ROUNDS = 24, 2

Coins = NDArray[np.bool_]


def tell_regime(bench: Bench) -> Measured:
    profiles: tuple[Callable[[Asset], Hashable], ...] = (
        lambda asset: tuple(np.unique(asset.regime)),
        lambda asset: Counter(asset.regime.tolist()).most_common(1)[0][0],
    )
    for profile in profiles:
        kinds = [profile(asset) for asset in bench.assets]
        common = [kind for kind, count in Counter(kinds).most_common(2) if count >= 2 * SMALL_FLEET]
        if len(common) == 2:
            groups = [
                [a for a, own in zip(bench.assets, kinds, strict=True) if own == kind] for kind in common
            ]
            size = bench.most_assets(min(SMALL_FLEET * GROWTH, *(len(group) // 2 for group in groups)))
            secret = "Each client's fleet runs in one of the two commonest patterns of operating regimes."
            return _tell_apart(bench, groups, (size, size), secret)
    raise CannotCheck("the assets at hand do not fall into two patterns of operating regimes")


def tell_size(bench: Bench) -> Measured:
    large = bench.most_assets(min(SMALL_FLEET * GROWTH, len(bench.assets) // 2))
    if large < 2:
        raise CannotCheck("too few assets are at hand for fleets of two sizes")
    small = max(1, large // GROWTH)
    secret = f"Each client's fleet is small, or {large / small:.2g} times as large."
    return _tell_apart(bench, [bench.assets, bench.assets], (small, large), secret)


def _tell_apart(bench: Bench, groups: Sequence[list[Asset]], sizes: tuple[int, int], secret: str) -> Measured:
    """The observer practises on federations made of one half of the assets, and is tested on the other."""
    random, queries, privacy = bench.random, bench.opening[0], bench.plan.privacy

    def fleet(assets: list[Asset], size: int) -> Vector:
        return bench.opening_vector([assets[index] for index in random.permutation(len(assets))[:size]])

    kinds = list(zip(groups, sizes, strict=True))
    pool = np.array(
        [
            [[fleet(own[half::2], size) for _ in range(FLEETS_A_KIND)] for own, size in kinds]
            for half in (0, 1)
        ]
    )
    if privacy and privacy.unit == "asset":
        # Clipped assets add up, and it takes fleets of the real size to stand out of the real noise.
        pool *= len(bench.assets) / len(bench.plan.clients) / np.mean(sizes)
    worth = _separation(pool[0].reshape(2 * FLEETS_A_KIND, -1), np.arange(2).repeat(FLEETS_A_KIND) == 1)
    places = best_places(queries, worth, MOST_PLACES // 8)
    shape = (bench.testbed.clients, 2 * TRIALS)
    coins, halves = random.integers(2, size=shape), np.arange(2).repeat(TRIALS)
    vectors = pool[..., places][halves, coins, random.integers(FLEETS_A_KIND, size=shape)]
    practice, truth = np.split(coins[TARGET] == 1, 2)
    scores = {
        view: accuracy(truth, _guess(seen[:TRIALS], practice, seen[TRIALS:]))
        for view, seen in bench.testbed.observe(queries, places, vectors).items()
    }
    method = f"{secret} The observer practises on other assets, then guesses from the opening sums."
    return Measured("right guesses", 0.5, scores, method)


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


def _others_and_candidates(bench: Bench) -> tuple[list[Asset], list[Asset]]:
    others = bench.most_assets(min(4, len(bench.assets))) - 1
    if not others:
        raise CannotCheck("a client may have only one asset")
    return bench.assets[:others], bench.assets[others : others + CANDIDATES]


def tell_membership_from_sums(bench: Bench) -> Measured:
    queries, (others, candidates) = bench.opening[0], _others_and_candidates(bench)
    without = bench.opening_vector(others)
    shifts = np.array([bench.opening_vector([*others, candidate]) - without for candidate in candidates])
    places = best_places(queries, np.abs(shifts).mean(axis=0), MOST_PLACES)
    without, shifts = without[places], shifts[:, places][np.arange(TRIALS) % len(shifts)]
    coins = bench.random.integers(2, size=TRIALS) == 1
    vectors = np.tile(without, (bench.testbed.clients, TRIALS, 1))
    vectors[TARGET] += coins[:, None] * shifts
    scores = {
        view: accuracy(
            coins, ((seen - bench.testbed.terms(view) * without - shifts / 2) * shifts).sum(axis=1) > 0
        )
        for view, seen in bench.testbed.observe(queries, places, vectors).items()
    }
    method = "The observer knows the asset and all other assets, and guesses from the opening sums."
    return Measured("right guesses", 0.5, scores, method)


def tell_membership_from_model(bench: Bench) -> Measured:
    others, (candidate, *_) = _others_and_candidates(bench)
    clients = min(bench.testbed.clients, 3)
    rules = {"dropouts": 0, "cohorts": 1, "colluders": min(bench.testbed.rules.colluders, clients - 2)}
    options = {"rounds": min(SHORT_ROUNDS, bench.plan.training.rounds), "validation": 0.0, **rules}
    plan = bench.variant(sampling_rate=1.0, **options)
    control = bench.variant(sampling_rate=1.0, aggregation="plain", zero_noise=True, noise_seed=0, **options)

    def predictions(plan: Plan, takes_part: bool) -> Vector:
        fleets = [[*others, candidate] if takes_part else others, *[others[:1]] * (clients - 1)]
        learners = {str(place): bench.learner(plan, fleet, str(place)) for place, fleet in enumerate(fleets)}
        simulate(plan.aggregation, learners, plan=b"{}")
        return bench.experiment.model.outputs(plan, learners[str(ALLY)].export(), [candidate])[0]

    shift = predictions(control, True) - predictions(control, False)

    def play(plan: Plan) -> Score:
        coins = bench.random.permutation(TRAININGS) % 2 == 1
        scores = np.array([predictions(plan, coin) @ shift for coin in coins])
        return accuracy(coins, scores > np.median(scores))

    # Every scheme gives the same model, so without noise the plan is its own control.
    score = play(plan)
    scores: dict[View, Score] = {"control": play(control) if plan.privacy else score, "allied_sums": score}
    if plan.aggregation.scheme != "ckks":
        scores["sums"] = score
    method = (
        f"The observer knows the asset and all other assets, and sees only the predictions of the model. "
        f"{TRAININGS} small federations train for {plan.training.rounds} rounds each, "
        "so the figure is good to about ten points."
    )
    return Measured("right guesses", 0.5, scores, method)
