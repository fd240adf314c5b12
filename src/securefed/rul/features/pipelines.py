"""The feature pipelines that a plan can name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.trainer import Staged, Tensors, Trainer
from securefed.rul.features.fleet_scaled import fleet_moments, fleet_scaled
from securefed.rul.features.levels import level_names, levels, wear, wear_names
from securefed.rul.features.own_past import own_past
from securefed.rul.features.references import check_references, find_references, references_share
from securefed.rul.features.thesis import SELECTION_SHARE, thesis, thesis_names, thesis_statistics
from securefed.rul.features.trend import trend, trend_names
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

Features = NDArray[np.float32]
Compute = Callable[[Asset], Features]


@dataclass(frozen=True)
class Pipeline:
    """Turns an asset into a row of features for each of its rows."""

    compute: Callable[[Plan, Tensors, Asset], Features]
    # The secure sums that `compute` needs
    statistics: Callable[[Plan, Sequence[Asset], Budget | None], Trainer] | None = None
    names: Callable[[tuple[str, ...]], list[str]] = lambda sensors: [*sensors, "age"]  # of the columns
    # What the statistics spend under differential privacy, if they can run under it
    budget_share: Callable[[Plan], float] | None = None
    check: Callable[[Plan], None] = lambda plan: None  # refuses a plan that it cannot serve


_LEVELS = Pipeline(levels, find_references, level_names, references_share, check_references)
PIPELINES = {
    "rises": replace(_LEVELS, compute=partial(levels, rises=True), names=partial(level_names, rises=True)),
    "levels": _LEVELS,
    "wear": Pipeline(wear, names=wear_names),
    "trend": Pipeline(
        lambda plan, _, asset: trend(asset, plan.data.horizon, plan.training.target), names=trend_names
    ),
    "own": Pipeline(lambda plan, _, asset: own_past(asset, plan.data.horizon)),
    "fleet": Pipeline(fleet_scaled, lambda plan, assets, _: fleet_moments(plan, assets)),
    "thesis": Pipeline(thesis, thesis_statistics, thesis_names, lambda _: SELECTION_SHARE),
}


def pipeline_of(plan: Plan) -> Pipeline:
    """The plan's features, if its privacy settings allow them."""
    name = plan.training.features
    if name not in PIPELINES:
        raise InputError(f"there are no features named {name!r}: choose from {', '.join(PIPELINES)}")
    pipeline = PIPELINES[name]
    if plan.privacy and pipeline.statistics:
        if pipeline.budget_share is None:
            raise InputError(f"the {name!r} features need exact fleet statistics, which epsilon cannot cover")
        if plan.privacy.sampling_rate < 1 and pipeline.budget_share(plan):
            raise InputError(
                f"the {name!r} features can only share epsilon with full-batch steps: unset sampling_rate"
            )
    pipeline.check(plan)
    return pipeline


def on_features(
    plan: Plan,
    assets: Sequence[Asset],
    budget: Budget | None,
    learner: Callable[[Compute, Budget | None], Trainer],
) -> Trainer:
    """Any secure sums that the features need, then the `learner` of the features and of the budget left."""
    pipeline = pipeline_of(plan)
    share = pipeline.budget_share(plan) if budget and pipeline.budget_share else 0
    left = budget.after(share) if budget and share else budget

    def fitted_learner(fitted: Tensors) -> Trainer:
        return learner(partial(pipeline.compute, plan, fitted), left)

    if pipeline.statistics is None:
        return fitted_learner({})
    return Staged(pipeline.statistics(plan, assets, budget), fitted_learner)
