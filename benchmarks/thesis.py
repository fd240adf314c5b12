"""Chan's 2021 thesis beside securefed, on FD001: python benchmarks/thesis.py [SECTION ...] [--seeds N]

Errors are uncapped test RMSE over all 100 engines, as means over the seeds.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

import securefed
from securefed.experiments.run import prepare
from securefed.rul.data.federations import load_federation
from securefed.rul.features.pipelines import pipeline_of
from securefed.rul.fleet import Federation
from securefed.rul.models.gbdt import rows_of
from securefed.rul.targets import to_rul
from securefed.transport.inprocess import Simulation

SPLITS = [{"clients": clients, "split": split} for clients in (3, 5) for split in ("balanced", "dtw")]
CENTRAL = {"strategy": "central"}
# Table 6.1, and section 6.2.1.2 for the two results without feature engineering.
PUBLISHED = [
    ("km", CENTRAL, 31.86, None),
    ("cox", CENTRAL, 36.95, None),
    ("forest", CENTRAL, 16.63, 27.80),
    ("mlp", CENTRAL, 20.80, 24.77),
    *(("gbdt", split, rmse, None) for split, rmse in zip(SPLITS, (19.15, 23.36, 17.58, 25.32), strict=True)),
    *(("mlp", split, rmse, None) for split, rmse in zip(SPLITS, (20.74, 17.37, 20.47, 19.28), strict=True)),
]
THESIS_SETTINGS = {"gbdt": {"rounds": 30, "depth": 5, "learning_rate": 0.11, "feature_share": 1.0}}


@cache
def turbofan(subset: str | None = "FD001") -> Federation:
    return load_federation("turbofan", subset=subset)


def rmse(seeds: int, subset: str | None = "FD001", **options: Any) -> float:
    results = (securefed.run(turbofan(subset), seed=seed, **options) for seed in range(seeds))
    return float(np.mean([result.metrics["mean"]["rmse"] for result in results]))


def show(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    header = list(header)
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell or "") for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def table(seeds: int, models: Iterable[str]) -> None:
    def row(model: str, where: dict[str, Any], engineered: float, raw: float | None) -> list[Any]:
        its_own = {"model": model, "label_cap": 150, **where, **THESIS_SETTINGS.get(model, {})}
        return [
            f"{model}, {' '.join(map(str, where.values()))}",
            engineered,
            rmse(seeds, features="thesis", **its_own),
            raw,
            rmse(seeds, features="fleet", **its_own),
            rmse(seeds, model=model, **where),
        ]

    header = ["model", "thesis", "ours, its features", "thesis, raw", "ours, raw", "ours, defaults"]
    show(header, (row(*published) for published in PUBLISHED if published[0] in models))


def baselines(seeds: int) -> None:
    table(seeds, ["km", "cox", "forest"])
    forest = rmse(seeds, model="forest", features="thesis", **CENTRAL)
    print(f"\nThe forest on the thesis's features, with labels capped at 130: {forest:.2f}.")
    age, truth = last_cycles()
    lives, caps = np.ogrid[100:400, 50:400]
    errors = np.clip(lives[..., None] - age, 0, caps[..., None]) - truth
    least = np.sqrt(np.mean(errors**2, axis=-1)).min()
    print(f"Mean life less age, with the life and the cap that best fit the test labels: {least:.2f}.")


def networks(seeds: int) -> None:
    table(seeds, ["mlp"])
    names = [f"{split['clients']} {split['split']}" for split in SPLITS]
    show(["model", *names], [["trend", *(rmse(seeds, model="trend", **split) for split in SPLITS)]])


def last_cycles() -> Any:
    """Each test engine's age and true RUL."""
    return np.array([(asset.age[-1], asset.rul[-1]) for asset in turbofan().fleets["FD001"].test]).T


def grid(seeds: int) -> None:
    def row(clients: int) -> list[Any]:
        fleets = prepare(turbofan(), clients=clients, split="dtw").federation.fleets.values()
        errors = [rmse(seeds, model=model, clients=clients, split=split) for model, split in columns]
        return [clients, *errors, max(len(fleet.train) for fleet in fleets)]

    columns = [(model, split) for model in ("mlp", "trend") for split in ("balanced", "dtw")]
    show(["clients", *map(", ".join, columns), "largest dtw client"], map(row, (3, 5, 10, 20, 50)))


def private(seeds: int) -> None:
    """Noise is fresh in every run, so these figures vary a little."""
    epsilons = (1, 3, 8, np.inf)
    fleets = {"all four subsets": {"subset": None}, "FD001, 5 clients": {"clients": 5}}
    rows = (
        [name, model, *(rmse(seeds, model=model, epsilon=epsilon, **fleet) for epsilon in epsilons)]
        for name, fleet in fleets.items()
        for model in ("gbdt", "trend")
    )
    show(["engines", "model", "epsilon 1", "epsilon 3", "epsilon 8", "no DP"], rows)


def scikit_learn(seed: int) -> tuple[float, float]:
    """The RMSE and the CPU time of its fit, on the same rows and features and with the same settings."""
    plan, fleet = prepare(turbofan(), model="gbdt", seed=seed, **CENTRAL).plan, turbofan().fleets["FD001"]
    compute, training = pipeline_of(plan).compute, plan.training
    rows = rows_of(plan, fleet.train, [compute(plan, {}, asset) for asset in fleet.train])
    model = HistGradientBoostingRegressor(
        max_iter=training.rounds,
        max_depth=training.depth,
        max_bins=training.bins,
        max_features=training.feature_share,
        learning_rate=training.learning_rate,
        early_stopping=False,
        random_state=seed,
    )
    seconds = cpu_seconds(lambda: model.fit(rows.features, rows.lowest))
    last = np.array([compute(plan, {}, asset)[-1] for asset in fleet.test])
    age, truth = last_cycles()
    return float(np.sqrt(np.mean((to_rul(plan, model.predict(last), age) - truth) ** 2))), seconds


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def training_time(aggregation: str | None) -> float:
    """Of all five clients and the coordinator together. Each party checks every signature for itself."""
    experiment = prepare(turbofan(), model="gbdt", clients=5, aggregation=aggregation)
    learners = experiment.learners()

    def bare_sums() -> None:
        while all(learner.describe() for learner in learners.values()):
            total = sum(learner.contribute() for learner in learners.values())
            for learner in learners.values():
                learner.absorb(total)

    if aggregation is None:
        return cpu_seconds(bare_sums)
    with Simulation(experiment.plan.aggregation, learners, share_checks=False) as simulation:
        return cpu_seconds(simulation.run)


def peers(seeds: int) -> None:
    def learnt(**options: Any) -> dict[str, Any]:
        return (
            securefed.run(turbofan(), model="gbdt", intervals=False, **options).predictors.popitem()[1].learnt
        )

    print(
        "\nSelected sensors:", *np.flatnonzero(learnt(features="thesis", rounds=1, clients=5)["selected"]) + 1
    )
    pooled = learnt(**CENTRAL)
    equal = [all(np.array_equal(own, pooled[name]) for name, own in learnt(**s).items()) for s in SPLITS]
    print(f"Federated trees equal pooled trees, bit for bit, on {sum(equal)} of {len(equal)} splits.")
    theirs, fit_time = np.mean([scikit_learn(seed) for seed in range(seeds)], axis=0)
    ours = rmse(seeds, model="gbdt", **CENTRAL)
    print(f"RMSE {ours:.2f}, and scikit-learn's {theirs:.2f}: {ours / theirs - 1:+.1%}.")
    schemes = {"5 clients, sums without any protocol": None, "plain": "plain", "mask": "mask"}
    times = np.median([[training_time(scheme) for scheme in schemes.values()] for _ in range(3)], axis=0)
    named = {"scikit-learn, pooled": fit_time, **dict(zip(schemes, times, strict=True))}
    named["ckks"] = training_time("ckks")
    show(["training", "CPU s", "against plain"], ([n, t, t / named["plain"]] for n, t in named.items()))


SECTIONS: dict[str, Callable[[int], None]] = {
    "baselines": baselines,
    "trees": lambda seeds: table(seeds, ["gbdt"]),
    "networks": networks,
    "grid": grid,
    "peers": peers,
    "private": private,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # that FD001 is too small for epsilon 1
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section named {unknown.pop()!r}")
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](arguments.seeds)
