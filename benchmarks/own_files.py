"""C-MAPSS as a user's own files, beside the built-in `turbofan`: python benchmarks/own_files.py

The files have other column names and units, and `securefed init` drafts their plan.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import securefed
from securefed.rul.data.federations import load_federation
from securefed.rul.drafting.draft import draft_plan

HOURS_A_CYCLE = 2.5
METRES = 304.8 * np.array([0, 10, 20, 25, 35, 42])


def export(assets, path, *, truth):
    """Every sensor gets its own scale and offset, and the regime becomes a noisy altitude."""
    units, noise = np.random.default_rng(0), np.random.default_rng(1)
    scale, offset = 10 ** units.uniform(-2, 2, 21), units.uniform(-300, 300, 21)
    frames = [
        pd.DataFrame(
            asset.sensors * scale + offset, columns=[f"Probe {letter}" for letter in "UTSRQPONMLKJIHGFEDCBA"]
        )
        .assign(Engine=f"E-{asset.name}", Hours=asset.stamps * HOURS_A_CYCLE)
        .assign(Altitude=METRES[asset.regime] + noise.normal(0, 1, len(asset)))
        .assign(**{"rul": asset.rul * HOURS_A_CYCLE} if truth else {})
        for asset in assets
    ]
    path.parent.mkdir(exist_ok=True)
    pd.concat(frames).to_csv(path, index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    turbofan = load_federation("turbofan")
    federations = {"turbofan": (turbofan, 1)}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in turbofan.fleets]
        for folder, fleet in zip(folders, turbofan.fleets.values(), strict=True):
            export(fleet.train, folder / "train.csv", truth=False)
            export(fleet.test, folder / "test.csv", truth=True)
        for name, horizon in (("same", turbofan.plan.data.horizon * HOURS_A_CYCLE), ("drafted", None)):
            path = Path(scratch, f"{name}.toml")
            plan = draft_plan(folders, path, horizon=horizon, epsilon=3).plan
            title = f"CSV, {name} horizon ({plan.data.horizon:g} hours)"
            federations[title] = (load_federation(path), HOURS_A_CYCLE)

    table = pd.DataFrame(index=list(federations))
    for column, epsilon in (("no DP", float("inf")), ("epsilon 3", 3)):
        for name, (federation, unit) in federations.items():
            runs = [
                securefed.run(federation, epsilon=epsilon, seed=seed, rounds=options.rounds, evidence=False)
                for seed in range(options.seeds)
            ]
            table.loc[name, column] = np.mean([run.metrics["mean"]["rmse"] for run in runs]) / unit
        table[f"{column}, % off"] = 100 * (table[column] / table.loc["turbofan", column] - 1)
    print(f"Mean test RMSE in cycles, over {options.seeds} runs\n{table.round(2).to_string()}")


if __name__ == "__main__":
    main()
