"""Accuracy from an engine's last rows alone: python benchmarks/late_starts.py

C-MAPSS FD001 goes through plain tables at three sites. Each test engine is predicted from its last rows.
"""

import argparse
import warnings

import numpy as np
import pandas as pd

import securefed
from securefed.rul.data.federations import load_federation

CAP, LAST_ROWS = 125, (None, 100, 30, 5)


def table(engines, sensors):
    return pd.concat(
        pd.DataFrame(own.sensors, columns=sensors).assign(unit=own.name, cycle=own.stamps) for own in engines
    )


def scores(federation, age, **options):
    fleet, sensors = federation.fleets["FD001"], federation.plan.data.features
    data = {"asset": "unit", "time": "cycle", "horizon": 130, "ends_in_failure": True, "age": age}
    frames = {name: table(fleet.train[site::3], sensors) for site, name in enumerate("abc")}
    plan = securefed.Plan.parse({"data": data, "clients": [{"name": name} for name in frames]})
    model = securefed.run(plan, frames=frames, evidence=False, **options).predictors["a"]
    truth, test, found = np.array([own.rul[-1] for own in fleet.test]), table(fleet.test, sensors), {}
    for count in LAST_ROWS:
        rows = model.predict(test.groupby("unit").tail(count or len(test)), whole_histories=True)
        found[count or "all"] = {
            "RMSE": np.sqrt(np.mean((rows["rul"] - truth) ** 2)),
            "capped": np.sqrt(np.mean((rows["rul"].clip(upper=CAP) - truth.clip(max=CAP)) ** 2)),
            "coverage": np.mean((rows["low"] <= truth.clip(max=130)) & (truth.clip(max=130) <= rows["high"])),
        }
    return pd.DataFrame(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds, federation = range(parser.parse_args().seeds), load_federation("turbofan", subset="FD001")
    warnings.simplefilter("ignore")
    for name, age, options in (
        ("without age", None, {}),
        ("with age", "cycle", {}),
        ("with age, epsilon 8", "cycle", {"epsilon": 8, "assets": 100}),
    ):
        mean = sum(scores(federation, age, seed=seed, **options) for seed in seeds) / len(seeds)
        print(f"{name}, by the number of last rows:\n{mean.round(2)}", flush=True)


if __name__ == "__main__":
    main()
