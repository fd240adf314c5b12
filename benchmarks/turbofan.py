"""Accuracy on C-MAPSS beside the published table: python benchmarks/turbofan.py [MODEL ...]

`lstm` trains four times for 200 rounds, which takes about 40 minutes of one core. `--folds 5` instead
cross-validates FedAvg on the training engines, at every cycle where a test record might end.
"""

import argparse
from dataclasses import replace

import pandas as pd

import securefed
from securefed.rul.data.federations import load_federation
from securefed.rul.fleet import Fleet

# Söderkvist Vermelin et al. (2024), table 7: test RMSE against uncapped labels, with no privacy protection.
PAPER = {
    "central": (13.38, 23.49, 13.14, 24.72),
    "local": (14.36, 24.20, 12.99, 33.15),
    "fedavg": (13.60, 23.10, 12.71, 24.11),
    "fedper": (13.44, 23.13, 14.24, 24.16),
}
SUBSETS = ["FD001", "FD002", "FD003", "FD004"]
MEANS = ["rmse", "rmse_capped", "coverage", "width"]


def scores(federation, **options):
    result = securefed.run(federation, evidence=False, **options)
    by_subset = {name: own["rmse"] for name, own in result.metrics["groups"].items()}
    means = {name: result.metrics["mean"][name] for name in MEANS}
    return by_subset | means | {"CPU s": result.cost["cpu_seconds"]}


def beside_the_paper(turbofan, models):
    for strategy, errors in PAPER.items():
        by_subset = dict(zip(SUBSETS, errors, strict=True))
        yield {"model": "paper", "strategy": strategy, **by_subset, "rmse": sum(errors) / len(errors)}
    for model in models:
        for strategy in PAPER:
            for seed in range(1 if model == "lstm" else 5):
                setting = {"model": model, "strategy": strategy}
                yield setting | scores(turbofan, seed=seed, **setting)


def with_fold(fleet, fold, folds):
    """The fleet with one fold of its training engines as the test, from a tenth of each one's life on."""
    train = [own for index, own in enumerate(fleet.train) if index % folds != fold]
    test = fleet.train[fold::folds]
    return Fleet(
        train, [replace(own, sampled=(own.age >= 0.1 * own.life) & (own.rul <= 195)) for own in test]
    )


def cross_validated(turbofan, models, folds):
    for model in models:
        for fold in range(folds):
            fleets = {name: with_fold(own, fold, folds) for name, own in turbofan.fleets.items()}
            yield {"model": model, "strategy": "fedavg"} | scores(
                replace(turbofan, fleets=fleets), model=model
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["lifetime"])
    parser.add_argument("--folds", type=int)
    arguments, turbofan = parser.parse_args(), load_federation("turbofan")
    if arguments.folds:
        rows = cross_validated(turbofan, arguments.models, arguments.folds)
    else:
        rows = beside_the_paper(turbofan, arguments.models)
    table = pd.DataFrame(rows).groupby(["model", "strategy"], sort=False).mean()
    print(table.round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()
