"""Each of NASA's 11 MOSFETs, predicted from the other ten: python benchmarks/mosfet_leave_one_out.py"""

import argparse

import numpy as np
import pandas as pd
from sklearn.isotonic import IsotonicRegression

import securefed
from securefed.rul.data.mosfet_nasa import leave_one_out
from securefed.rul.targets import life_fraction


def age_alone(federation):
    """The error of a falling curve in age, fitted to the pooled devices with each weighing the same."""
    train = [asset for fleet in federation.fleets.values() for asset in fleet.train]
    (test,) = (asset for fleet in federation.fleets.values() for asset in fleet.test)
    curve = IsotonicRegression(increasing=False, out_of_bounds="clip").fit(
        np.concatenate([asset.age for asset in train]),
        np.concatenate([life_fraction(asset.rul, asset.age) for asset in train]),
        np.concatenate([np.full(len(asset), 1 / len(asset)) for asset in train]),
    )
    return np.sqrt(np.mean((curve.predict(test.age) - life_fraction(test.rul, test.age)) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="lifetime")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rounds", type=int)
    options = vars(parser.parse_args()) | {"evidence": False}
    seeds, errors = range(options.pop("seeds")), {}
    for device, federation in leave_one_out():
        errors[device] = {"age alone": age_alone(federation)}
        for strategy in ("central", "local", "fedavg", "fedper"):
            runs = [securefed.run(federation, strategy=strategy, seed=seed, **options) for seed in seeds]
            errors[device][strategy] = np.mean([run.metrics["mean"]["fraction_rmse"] for run in runs])
    table = pd.DataFrame(errors).T
    table = pd.concat(
        [table, pd.DataFrame({"mean": table.mean(), "root mean square": (table**2).mean() ** 0.5}).T]
    )
    print(f"RMSE of the remaining life fraction on the device left out, {options['model']}")
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
