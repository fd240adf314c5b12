"""Scores of predictions against the truth."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError, cause_of
from securefed.rul.alarms import FALSE_ALARMS, Alarms
from securefed.rul.intervals import LEVEL
from securefed.rul.outcomes import Lives
from securefed.rul.plan import Plan
from securefed.rul.survival import survival_metrics
from securefed.rul.targets import Column, life_fraction

# The field caps turbofan labels at 130 cycles for training and at 125 for scoring, and the PHM08 score's
# constants are in cycles. All three scale with the horizon, so that they mean the same in any time unit.
REFERENCE_HORIZON, CAP, EARLY, LATE = 130, 125, 13, 10


class Meaning(NamedTuple):
    """A metric's `label` for people, and its `best` value: the lowest, the highest, a number, or none.

    With `is_floor`, values above that number are sound too.
    """

    label: str
    best: Literal["lower", "higher"] | float | None = None
    is_floor: bool = False


ERRORS = {  # on the rows whose truth is known
    "rmse": Meaning("RMSE", "lower"),
    "rmse_capped": Meaning("capped RMSE", "lower"),
    "mae": Meaning("MAE", "lower"),
    "score": Meaning("PHM08 score", "lower"),
    "fraction_rmse": Meaning("life-fraction RMSE", "lower"),
    "fraction_loss": Meaning("MSE + max error", "lower"),
}
COUNTS = {"assets": Meaning("failed assets"), "running": Meaning("running assets")}
BUILT_IN = {
    **ERRORS,
    "crps": Meaning("CRPS", "lower"),
    "concordance": Meaning("concordance", "higher"),
    "brier": Meaning("Brier score", "lower"),
    "auc": Meaning("AUC", "higher"),
    "expected_share": Meaning("expected share of failures"),
    "real_share": Meaning("real share of failures"),
    "expected_over_real": Meaning("expected over real failures", 1.0),
    "coverage": Meaning(f"{LEVEL:.0%} coverage", LEVEL, is_floor=True),
    "width": Meaning(f"{LEVEL:.0%} width", "lower"),
    "warning_time": Meaning(f"warning time at {FALSE_ALARMS:.0%} false alarms", "higher"),
    **COUNTS,
}

Scores = dict[str, Any]  # "mean", and by name "clients" and "groups"

# From the true and the predicted RUL of the scored rows, in scikit-learn's order, one number
Metric = Callable[[Column, Column], float]


class OwnMetrics:
    """A user's metric `functions` by name. Each is tried at once, so that a mistake costs no training.

    One that later fails, or is not finite, is left out there, and `failures` keeps the reason by its name.
    One that is named like a metric that counts running assets takes its place.
    """

    def __init__(self, functions: Mapping[str, Metric] | None = None) -> None:
        if not isinstance(functions, Mapping | None):
            raise InputError('metrics must be a dict such as {"name": function}')
        self.functions = dict(functions or {})
        self.failures: dict[str, str] = {}
        truth = np.geomspace(1, 1e3, 20)
        for name, function in self.functions.items():
            if not isinstance(name, str) or not name or name in (*ERRORS, "assets"):
                raise InputError(f"a metric cannot be named {name!r}: give it a name of its own")
            try:
                float(function(truth.copy(), truth * np.tile([0.9, 1.1], 10)))
            except Exception as error:
                raise InputError(
                    f"the metric {name!r} must give one number from the arrays (truth, prediction): "
                    f"{cause_of(error)}"
                ) from error

    def added_to(self, scores: Scores, plan: Plan, rows: pd.DataFrame) -> Scores:
        """The built-in `scores` of a run under this `plan`, and these metrics on its predictions `rows`."""
        if not self.functions:
            return scores

        def joined(built_in: dict[str, float], own: dict[str, float]) -> dict[str, float]:
            return {name: value for name, value in built_in.items() if name not in self.functions} | own

        clients, groups = _by_client_and_group(plan, rows, "truth", self._of)
        return {
            "mean": joined(scores["mean"], pd.DataFrame(groups.values()).dropna(axis=1).mean().to_dict()),
            "clients": {name: joined(own, clients.get(name, {})) for name, own in scores["clients"].items()},
            "groups": {name: joined(own, groups.get(name, {})) for name, own in scores["groups"].items()},
        }

    def _of(self, rows: pd.DataFrame) -> dict[str, float]:
        rows, values = rows[rows["truth"].notna()], {}
        for name, function in self.functions.items():
            try:
                value = float(function(*(rows[column].to_numpy(copy=True) for column in ("truth", "rul"))))
                if not math.isfinite(value):
                    raise ValueError(f"it gave {value}")
                values[name] = value
            except Exception as error:
                self.failures[name] = f"the metric {name!r} is left out where it failed: {cause_of(error)}"
        return values


def metrics_of(plan: Plan, rows: pd.DataFrame) -> dict[str, float]:
    """The built-in metrics of `rows`, a table of predictions. One that cannot be computed is left out."""
    lives = Lives.of(rows)
    known = rows["truth"].notna().to_numpy()
    metrics = _errors(plan, rows, known, lives.asset[known]) if known.any() else {}
    metrics |= survival_metrics(plan, rows, lives) | Alarms(plan, rows, lives).metrics()
    running = ~lives.failed & ~np.isnan(lives.end)
    return metrics | {"assets": int(lives.failed.sum()), "running": int(running.sum())}


def _errors(
    plan: Plan, rows: pd.DataFrame, known: NDArray[np.bool_], assets: NDArray[np.intp]
) -> dict[str, float]:
    cycle = plan.data.horizon / REFERENCE_HORIZON
    rul, truth = rows["rul"].to_numpy()[known], rows["truth"].to_numpy()[known]
    errors = rul - truth
    capped = np.minimum(rul, CAP * cycle) - np.minimum(truth, CAP * cycle)
    exponents = np.where(errors < 0, -errors / EARLY, errors / LATE) / cycle
    metrics = {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "rmse_capped": float(np.sqrt(np.mean(capped**2))),
        "mae": float(np.mean(np.abs(errors))),
        "score": float(np.sum(np.expm1(np.minimum(exponents, 600)))),  # finite, for JSON
    }
    if plan.training.target == "fraction":
        errors = rows["output"].to_numpy()[known] - life_fraction(truth, rows["age"].to_numpy()[known])
        by_asset = pd.Series(np.abs(errors)).groupby(assets)
        squared = pd.Series(errors**2).groupby(assets).mean()
        metrics["fraction_rmse"] = float(np.sqrt(squared.mean()))
        metrics["fraction_loss"] = float((squared + by_asset.max()).mean())
    return metrics


def summarise(plan: Plan, rows: pd.DataFrame, metrics: OwnMetrics | None = None) -> Scores | None:
    """The built-in and own `metrics` by client and by group of clients, and their mean over the groups.

    `rows` is a table of predictions. The result is None if none of them is scored.
    """
    if rows["survived"].isna().all():
        return None
    clients, groups = _by_client_and_group(plan, rows, "survived", partial(metrics_of, plan))
    table = pd.DataFrame(groups.values())
    mean = table[[name for name in BUILT_IN if name in table and name not in COUNTS]].mean().to_dict()
    if mean.get("real_share"):  # a group without failures has no ratio, but its expected ones count
        mean["expected_over_real"] = mean["expected_share"] / mean["real_share"]
    scores = {"mean": mean, "clients": clients, "groups": groups}
    return metrics.added_to(scores, plan, rows) if metrics else scores


def _by_client_and_group(
    plan: Plan, rows: pd.DataFrame, needed: str, score: Callable[[pd.DataFrame], dict[str, float]]
) -> tuple[dict[str, dict[str, float]], dict[str, dict[str, float]]]:
    """The `score` of each client and each group that has a value in the column `needed`."""
    group_of = {member.name: member.group or member.name for member in plan.clients}
    clients, members = {}, defaultdict(list)
    for name, own in rows.groupby("client", sort=False):
        if own[needed].notna().any():
            clients[name] = score(own)
            members[group_of[name]].append(name)
    groups = {
        group: score(rows[rows["client"].isin(names)]) if len(names) > 1 else dict(clients[names[0]])
        for group, names in members.items()
    }
    return clients, groups
