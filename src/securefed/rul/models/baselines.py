"""The baselines of Chan (2021), fitted by lifelines and scikit-learn and kept as plain arrays."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.findings import Findings
from securefed.learning.trainer import Tensors, Trainer
from securefed.learning.trees.ensemble import Ensemble
from securefed.protocol.learner import Vector
from securefed.quiet import ignoring_warnings
from securefed.rul.features.pipelines import Compute, Features, features_of
from securefed.rul.fleet import Asset, lives_of
from securefed.rul.models.gbdt import rows_of, tree_outputs
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, to_target
from securefed.rul.task import FleetTask

COX_PENALTY = 0.1
FOREST_LEAF_ROWS = 5


@dataclass(frozen=True)
class Baseline:
    """A model that `fit` learns in one place, with the default `settings`."""

    fit: Callable[[Plan, list[Asset], list[Features]], Tensors]
    outputs: Callable[..., list[Column]]  # as `Model.outputs`
    settings: dict[str, Any]
    needs_failures: bool = True

    def defaults(self, plan: Plan) -> dict[str, Any]:
        name = plan.training.model
        if plan.training.federated:
            raise InputError(
                f"{name} is a baseline that needs the data in one place: use strategy central or local"
            )
        if plan.privacy:
            raise InputError(
                f"{name} is a baseline without differential privacy: leave out epsilon, or use gbdt"
            )
        return self.settings

    def weights(self, plan: Plan) -> int:
        return 0

    def check(self, task: FleetTask) -> None:
        if self.needs_failures and not any(asset.failures for asset in task.assets):
            name = task.configuration.training.model
            raise InputError(f"{name} needs an asset that failed, and {task.client!r} has none")

    def learner(self, task: FleetTask, compute: Compute, budget: Budget | None) -> Trainer:
        lives = lives_of(task.assets)
        return Findings(self.fit(task.configuration, lives, list(compute(lives))))


def _fit_km(plan: Plan, assets: list[Asset], features: list[Features]) -> Tensors:
    """The restricted mean survival time: the area under the survival curve, up to the longest life seen."""
    from lifelines import KaplanMeierFitter

    entries = [asset.age[0] for asset in assets]
    lives, failed = [asset.life for asset in assets], [asset.failed for asset in assets]
    fitter = KaplanMeierFitter().fit(lives, failed, entry=entries if any(entries) else None)
    survival = fitter.survival_function_.iloc[:, 0]
    # The curve is a staircase, so this is exact where lifelines would integrate numerically.
    return {"mean_life": np.array([survival.to_numpy()[:-1] @ np.diff(survival.index)])}


def _km_outputs(
    plan: Plan, learnt: Tensors, assets: list[Asset], features: Iterable[Features] | None = None
) -> list[Column]:
    return [to_target(plan, np.maximum(learnt["mean_life"] - asset.age, 0), asset.age) for asset in assets]


def _fit_cox(plan: Plan, assets: list[Asset], features: list[Features]) -> Tensors:
    """Hazards proportional to each row's covariates, then an exponential from log hazard to target."""
    from lifelines import CoxTimeVaryingFitter
    from lifelines.exceptions import ConvergenceError
    from scipy.optimize import least_squares

    rows = rows_of(plan, assets, features)
    weights = np.zeros(rows.features.shape[1])
    varies = rows.features.std(axis=0, dtype=np.float64) > 1e-6
    if varies.any():
        spells = [_spells(plan, asset, own[:, varies]) for asset, own in zip(assets, features, strict=True)]
        try:
            with ignoring_warnings("lifelines"), np.errstate(all="ignore"):
                fitter = CoxTimeVaryingFitter(penalizer=COX_PENALTY).fit(
                    pd.concat(spells, ignore_index=True), "event"
                )
        except ConvergenceError, np.linalg.LinAlgError:
            raise InputError(
                "the Cox model does not converge on these assets: choose another model"
            ) from None
        weights[varies] = fitter.params_.to_numpy()
    hazard = rows.features @ weights
    centre, scale = hazard.mean(), hazard.std() or 1.0

    def errors(curve: Vector) -> Vector:
        outputs = _exponential(curve, (hazard - centre) / scale)
        return outputs - np.clip(outputs, rows.lowest, rows.highest)

    level, rate = least_squares(errors, [-0.5, 0.5]).x
    return {"cox.weights": weights, "cox.curve": np.array([level + rate * centre / scale, rate / scale])}


def _spells(plan: Plan, asset: Asset, features: Features) -> pd.DataFrame:
    """Each row describes the time since the row before it. The last one lasts until the end of the life."""
    rows = asset.spread(plan.training.rows)
    stop = np.append(asset.age[rows[:-1]], asset.life) / plan.data.horizon + 1
    spells = pd.DataFrame(features[rows].astype(np.float64)).add_prefix("x")
    spells = spells.assign(
        start=np.append(asset.age[0] / plan.data.horizon, stop[:-1]),
        stop=stop,
        event=asset.failed & (rows == rows[-1]),
    )
    return spells[spells["start"] < spells["stop"]]


def _exponential(curve: Vector, log_hazard: NDArray[np.floating]) -> Vector:
    return np.exp(np.minimum(curve[0] - curve[1] * log_hazard, 0))


def _cox_outputs(
    plan: Plan, learnt: Tensors, assets: list[Asset], features: Iterable[Features] | None = None
) -> list[Column]:
    features = features or features_of(plan, learnt, assets)
    return [_exponential(learnt["cox.curve"], own @ learnt["cox.weights"]) for own in features]


def _fit_forest(plan: Plan, assets: list[Asset], features: list[Features]) -> Tensors:
    """A forest cannot use a lower bound, so a running asset gives only rows that reach the label cap."""
    from sklearn.ensemble import RandomForestRegressor

    training, rows = plan.training, rows_of(plan, assets, features)
    known = rows.lowest == rows.highest
    forest = RandomForestRegressor(
        training.rounds,
        max_features=training.feature_share,
        min_samples_leaf=FOREST_LEAF_ROWS,
        random_state=training.seed % 2**32,
    ).fit(rows.features[known], rows.lowest[known])
    parts, root = [], 0
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        children = np.column_stack([tree.children_left, tree.children_right])
        children = np.where(children < 0, np.arange(tree.node_count)[:, None], children)
        error = tree.impurity * tree.weighted_n_node_samples
        gain = np.maximum(error - error[children].sum(axis=1), 0)
        value = tree.value.ravel() / training.rounds
        parts.append(([root], np.maximum(tree.feature, 0), tree.threshold, root + children, value, gain))
        root += tree.node_count
    return Ensemble(*map(np.concatenate, zip(*parts, strict=True))).tensors()


KM = Baseline(_fit_km, _km_outputs, {"features": "own"}, needs_failures=False)
COX = Baseline(_fit_cox, _cox_outputs, {"features": "trend", "rows": 64})
FOREST = Baseline(
    _fit_forest, tree_outputs, {"features": "trend", "rounds": 20, "rows": 128, "feature_share": 0.3}
)
