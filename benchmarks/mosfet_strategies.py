"""The four strategies on both MOSFET federations: python benchmarks/mosfet_strategies.py [--model convgru]

`--grid` instead runs FedAvg and FedPer under mask and ckks, with and without differential privacy.
"""

import argparse
import warnings
from itertools import product

import pandas as pd

import securefed
from securefed.rul.data.federations import load_federation

STRATEGIES = ("central", "local", "fedavg", "fedper")
METRICS = {"fraction_loss": "MSE plus maximum error", "fraction_rmse": "RMSE"}


def four_strategies(federation, seeds, options):
    rows = []
    for strategy, seed in product(STRATEGIES, range(seeds)):
        metrics = securefed.run(federation, strategy=strategy, seed=seed, **options).metrics
        for client, scores in (metrics["clients"] | {"mean": metrics["mean"]}).items():
            rows.append({"strategy": strategy, "client": client, **scores})
    for metric, meaning in METRICS.items():
        table = pd.DataFrame(rows).pivot_table(metric, "client", "strategy", sort=False)
        print(f"\n{meaning} of the remaining life fraction\n{table.round(3).to_string()}")


def grid(federation, seeds, options):
    rows = []
    for epsilon, strategy, aggregation, seed in product(
        (float("inf"), 3), STRATEGIES[2:], ("mask", "ckks"), range(seeds)
    ):
        setting = {"epsilon": epsilon, "strategy": strategy, "aggregation": aggregation}
        rows.append(setting | securefed.run(federation, seed=seed, **setting, **options).metrics["mean"])
    table = pd.DataFrame(rows).pivot_table("fraction_rmse", ["strategy", "aggregation"], "epsilon")
    print(f"\nRMSE of the remaining life fraction\n{table.round(3).to_string()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="lifetime")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--grid", action="store_true")
    options = vars(parser.parse_args()) | {"evidence": False}
    seeds, show = options.pop("seeds"), grid if options.pop("grid") else four_strategies
    warnings.simplefilter("ignore", UserWarning)  # that these fleets are too small for epsilon 3
    for name, kind in (("mosfet-sim", "simulated"), ("mosfet-nasa", "measured")):
        print(f"\n== {name} ({kind}), {options['model']}, mean of {seeds} seeds")
        show(load_federation(name), seeds, options)


if __name__ == "__main__":
    main()
