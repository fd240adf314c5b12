"""The feature pipelines that a plan can name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.trainer import Staged, Tensors, Trainer
from securefed.rul.features.fleet_scaled import fleet_moments, fleet_scaled
from securefed.rul.features.own_past import own_past
from securefed.rul.features.thesis import SELECTION_SHARE, thesis, thesis_names, thesis_statistics
from securefed.rul.features.trend import trend, trend_names
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

Features = NDArray[np.float32]


@dataclass(frozen=True)
class Pipeline:
    """Turns an asset into a row of features for each of its rows."""

    compute: Callable[[Plan, Tensors, Asset], Features]
    # The secure sums that `compute` needs
    statistics: Callable[[Plan, Sequence[Asset], Budget | None], Trainer] | None = None
    names: Callable[[tuple[str, ...]], list[str]] = lambda sensors: [*sensors, "age"]  # of the columns
    budget_share: float = 0.0  # what the statistics spend under differential privacy; 0 if they cannot


PIPELINES = {
    "trend": Pipeline(
        lambda plan, _, asset: trend(asset, plan.data.horizon, plan.training.target), names=trend_names
    ),
    "own": Pipeline(lambda plan, _, asset: own_past(asset, plan.data.horizon)),
    "fleet": Pipeline(fleet_scaled, lambda plan, assets, _: fleet_moments(plan, assets)),
    "thesis": Pipeline(thesis, thesis_statistics, thesis_names, SELECTION_SHARE),
}


def pipeline_of(plan: Plan) -> Pipeline:
    """The plan's features, if its privacy settings allow them."""
    name = plan.training.features
    if name not in PIPELINES:
        raise InputError(f"there are no features named {name!r}: choose from {', '.join(PIPELINES)}")
    if plan.privacy and PIPELINES[name].budget_share and plan.privacy.sampling_rate < 1:
        raise InputError(
            f"the {name!r} features can only share epsilon with full-batch steps: unset sampling_rate"
        )
    if plan.privacy and PIPELINES[name].statistics and not PIPELINES[name].budget_share:
        raise InputError(f"the {name!r} features need exact fleet statistics, which epsilon cannot cover")
    return PIPELINES[name]


def on_features(
    plan: Plan,
    assets: Sequence[Asset],
    budget: Budget | None,
    learner: Callable[[list[Features], Budget | None], Trainer],
) -> Trainer:
    """Any secure sums that the features need, then the `learner` of the features and of the budget left."""
    pipeline = pipeline_of(plan)
    left = budget.after(pipeline.budget_share) if budget and pipeline.budget_share else budget

    def fitted_learner(fitted: Tensors) -> Trainer:
        return learner([pipeline.compute(plan, fitted, asset) for asset in assets], left)

    if pipeline.statistics is None:
        return fitted_learner({})
    return Staged(pipeline.statistics(plan, assets, budget), fitted_learner)
