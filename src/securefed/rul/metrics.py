"""Scores of predictions against the truth."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.rul.models.factory import cause_of
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, life_fraction

# The field caps turbofan labels at 130 cycles for training and at 125 for scoring, and the PHM08 score's
# constants are in cycles. All three scale with the horizon, so that they mean the same in any time unit.
REFERENCE_HORIZON, CAP, EARLY, LATE = 130, 125, 13, 10
BUILT_IN = ("rmse", "rmse_capped", "mae", "score", "fraction_rmse", "fraction_loss", "assets")

# From the true and the predicted RUL of the scored rows, in scikit-learn's order, one number
Metric = Callable[[Column, Column], float]


class OwnMetrics:
    """A user's metric `functions` by name. Each is tried at once, so that a mistake costs no training.

    One that later fails, or is not finite, is left out there, and `failures` keeps the reason by its name.
    """

    def __init__(self, functions: Mapping[str, Metric] | None = None) -> None:
        if not isinstance(functions, Mapping | None):
            raise InputError('metrics must be a dict such as {"name": function}')
        self.functions = dict(functions or {})
        self.failures: dict[str, str] = {}
        truth = np.geomspace(1, 1e3, 20)
        for name, function in self.functions.items():
            if not isinstance(name, str) or not name or name in BUILT_IN:
                raise InputError(f"a metric cannot be named {name!r}: give it a name of its own")
            try:
                float(function(truth.copy(), truth * np.tile([0.9, 1.1], 10)))
            except Exception as error:
                raise InputError(
                    f"the metric {name!r} must give one number from the arrays (truth, prediction): "
                    f"{cause_of(error)}"
                ) from error

    def of(self, rows: pd.DataFrame) -> dict[str, float]:
        """Their values on a table of predictions whose rows all have a `truth`."""
        values = {}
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
    """Metrics over the rows that have a `truth`, from a table of predictions."""
    rows = rows[rows["truth"].notna()]
    cycle = plan.data.horizon / REFERENCE_HORIZON
    rul, truth = rows["rul"].to_numpy(), rows["truth"].to_numpy()
    errors = rul - truth
    capped = np.minimum(rul, CAP * cycle) - np.minimum(truth, CAP * cycle)
    exponents = np.where(errors < 0, -errors / EARLY, errors / LATE) / cycle
    assets = rows.groupby(["client", "asset"], sort=False).ngroup().to_numpy()
    metrics = {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "rmse_capped": float(np.sqrt(np.mean(capped**2))),
        "mae": float(np.mean(np.abs(errors))),
        "score": float(np.sum(np.expm1(np.minimum(exponents, 600)))),  # finite, for JSON
    }
    if plan.training.target == "fraction":
        errors = rows["output"].to_numpy() - life_fraction(truth, rows["age"].to_numpy())
        by_asset = pd.Series(np.abs(errors)).groupby(assets)
        squared = pd.Series(errors**2).groupby(assets).mean()
        metrics["fraction_rmse"] = float(np.sqrt(squared.mean()))
        metrics["fraction_loss"] = float((squared + by_asset.max()).mean())
    return metrics | {"assets": int(assets.max()) + 1}


def summarise(
    plan: Plan, rows: pd.DataFrame, metrics: OwnMetrics | None = None
) -> dict[str, dict[str, object]] | None:
    """The built-in and own `metrics` by client and by group of clients, and their mean over the groups."""
    rows = rows[rows["truth"].notna()]
    if rows.empty:
        return None
    group_of = {member.name: member.group or member.name for member in plan.clients}
    clients, groups = (
        {
            name: metrics_of(plan, own) | (metrics.of(own) if metrics else {})
            for name, own in rows.groupby(key, sort=False)
        }
        for key in (rows["client"], rows["client"].map(group_of))
    )
    table = pd.DataFrame(groups.values()).drop(columns="assets")
    lacking = [name for name in table if name not in BUILT_IN and table[name].isna().any()]
    mean = table.drop(columns=lacking).mean().to_dict()
    return {"mean": mean, "clients": {**clients}, "groups": {**groups}}
