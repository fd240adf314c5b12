"""The default model on real fleets, beside pooled boosting: python benchmarks/real_fleets.py [FLEET ...]

Cells and filters are scored in three folds by asset, on every row whose capped truth is known. Of the drives
a fifth trains, and the others are asked at hour 10,000 which of them fail within a year. public_fleets.py
names the sources.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from lifelines import KaplanMeierFitter
from public_fleets import drives, filters, severson
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score

import securefed
from securefed.rul.data.assets import read_assets
from securefed.rul.intervals import with_intervals

FOLDS, ASKED_AT = 3, 10_000
# A rough typical value and spread of each of a cell's summaries. They were read off the data to a few digits,
# and stand in for what a data sheet or a public cell would give.
CELL_REFERENCE = {
    "voltage mean": (3.47, 0.02),
    "voltage std": (0.044, 0.003),
    "voltage kurtosis": (0.4, 0.9),
    "voltage skewness": (1, 0.4),
    "CC Q": (0.13, 0.03),
    "CC charge time": (430, 100),
    "voltage slope": (0.0018, 0.0005),
    "voltage entropy": (4.3, 0.4),
    "current mean": (0.22, 0.01),
    "current std": (0.11, 0.006),
    "current kurtosis": (-0.3, 0.4),
    "current skewness": (0.9, 0.15),
    "CV Q": (0.012, 0.004),
    "CV charge time": (200, 40),
    "current slope": (-0.005, 0.001),
    "current entropy": (3.5, 0.3),
    "capacity": (1.05, 0.03),
}


def boosting_inputs(fleet, rows):
    """Raw sensors, their means over 5, 25 and 100 rows, and age."""
    by_asset = rows.groupby("asset")
    means = [by_asset[fleet.sensors].rolling(n, min_periods=1).mean().droplevel(0) for n in (5, 25, 100)]
    age = rows["time"] - by_asset["time"].transform("first")
    return pd.concat([rows[fleet.sensors], *means, age], axis=1).loc[rows.index].to_numpy()


def predicted(fleet, training, rows, reference=None, **options):
    """Trains, and predicts all the `rows`, also those that `predict` would leave empty for a blank sensor."""
    # A site has one of its own assets as a test, so that a private run holds none out.
    frames = {
        site: (own, own[own["asset"] == own["asset"].iloc[0]]) for site, own in fleet.frames(training).items()
    }
    if "epsilon" in options:
        options["assets"] = training["asset"].nunique()
    with warnings.catch_warnings(action="ignore"):
        result = securefed.run(fleet.plan(reference=reference), frames=frames, evidence=False, **options)
    tables = [
        result.predictors[site].table(read_assets(own, result.plan.data, role="predict")[0])
        for site, own in fleet.frames(rows).items()
    ]
    table = with_intervals(result.plan, pd.concat(tables, ignore_index=True), within=fleet.horizon)
    return rows[["asset", "time"]].merge(table, how="left").set_index(rows.index)


def boosted_lives(fleet, training, rows, seed):
    truth = capped_lives(fleet, training)
    trees = HistGradientBoostingRegressor(random_state=seed)
    trees.fit(boosting_inputs(fleet, training)[truth.notna()], truth.dropna())
    rul = trees.predict(boosting_inputs(fleet, rows)).clip(0, fleet.horizon)
    return pd.DataFrame({"rul": rul}, rows.index)


def capped_lives(fleet, rows):
    """Each row's capped remaining life, or NaN where it is not known."""
    by_asset = rows.groupby("asset")
    rul = by_asset["time"].transform("last") - rows["time"]
    is_known = (by_asset["failed"].transform("last") == 1) | (rul >= fleet.horizon)
    return rul.clip(upper=fleet.horizon).where(is_known)


def life_scores(fleet, seed, options):
    """The RMSE of the capped remaining life, and the share of it that the 80% intervals cover."""
    lots, truth = fleet.lots(FOLDS, seed), capped_lives(fleet, fleet.rows).dropna()
    model = boosted_lives if options is None else predicted
    scored = pd.concat(
        model(fleet, fleet.rows[lots != fold], fleet.rows[lots == fold], seed=seed, **options or {})
        for fold in range(FOLDS)
    ).loc[truth.index]
    coverage = truth.between(scored["low"], scored["high"]).mean() if "low" in scored else np.nan
    return {"RMSE": np.sqrt(((scored["rul"] - truth) ** 2).mean()), "coverage": coverage}


def asked(fleet, rows, hour):
    """The records up to this `hour` of the drives that reach it, and what became of each.

    `fails` says whether it failed within the horizon, and is NaN if its record ends before that is known.
    """
    ends = rows.groupby("asset").agg(start=("time", "first"), end=("time", "last"), failed=("failed", "last"))
    ends = ends[(ends["start"] < hour) & (ends["end"] > hour)].assign(lasted=lambda own: own["end"] - hour)
    fails = (ends["failed"] == 1) & (ends["lasted"] <= fleet.horizon)
    ends["fails"] = fails.astype(float).where(fails | (ends["lasted"] >= fleet.horizon))
    before = rows[rows["asset"].isin(ends.index) & (rows["time"] < hour)]
    now = before.drop_duplicates("asset", keep="last").assign(time=hour)
    return pd.concat([before, now]).sort_values(["asset", "time"], ignore_index=True), ends


def boosted_risks(fleet, training, rows, seed):
    """It learns from the same question at every thousandth hour."""
    inputs, fails = [], []
    for hour in range(1000, 21_000, 1000):
        records, ends = asked(fleet, training, hour)
        inputs.append(boosting_inputs(fleet, records)[records["time"] == hour][ends["fails"].notna()])
        fails.append(ends["fails"].dropna())
    trees = HistGradientBoostingClassifier(random_state=seed).fit(np.vstack(inputs), pd.concat(fails))
    return pd.DataFrame({"risk": trees.predict_proba(boosting_inputs(fleet, rows))[:, 1]}, rows.index)


def risk_scores(fleet, seed, options):
    """The AUC, and the mean risk over the real one.

    Half of the records end within the year. Leaving those drives out overstates the real risk, since a drive
    that fails always stays in. Kaplan-Meier's estimate counts them.
    """
    lots = fleet.lots(5, seed)
    records, ends = asked(fleet, fleet.rows[lots != 0], ASKED_AT)
    model = boosted_risks if options is None else predicted
    risks = model(fleet, fleet.rows[lots == 0], records, seed=seed, **options or {})["risk"]
    ends["risk"] = risks[records["time"] == ASKED_AT].to_numpy()
    known, real = (
        ends.dropna(),
        1 - KaplanMeierFitter().fit(ends["lasted"], ends["failed"]).predict(fleet.horizon),
    )
    return {
        "AUC": roc_auc_score(known["fails"], known["risk"]),
        "over Kaplan-Meier": ends["risk"].mean() / real,
        "over known outcomes": known["risk"].mean() / known["fails"].mean(),
    }


COMMON = {"pooled boosting": None, "default": {}}
LIVES = COMMON | {name: {"strategy": name} for name in ("central", "local")} | {"trend": {"model": "trend"}}
PRIVATE_CELLS = {
    "epsilon 8, public references": {"epsilon": 8, "reference": CELL_REFERENCE},
    "epsilon 8": {"epsilon": 8},
}
FLEETS = {
    "severson": (severson, life_scores, LIVES | PRIVATE_CELLS),
    "filters": (filters, life_scores, LIVES),
    "drives": (drives, risk_scores, COMMON | {"epsilon 3": {"epsilon": 3}}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleets", nargs="*", default=list(FLEETS))
    parser.add_argument("--seeds", type=int, default=3, help="each gives other folds")
    arguments = parser.parse_args()
    for load, scores, runs in map(FLEETS.__getitem__, arguments.fleets):
        fleet = load()
        for name, options in runs.items():
            means = pd.DataFrame(scores(fleet, seed, options) for seed in range(arguments.seeds)).mean()
            figures = ", ".join(f"{metric} {mean:.3g}" for metric, mean in means.dropna().items())
            print(f"{fleet.name}, {name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
