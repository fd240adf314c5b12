"""The feature pipelines that a plan can name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.trainer import Staged, Tensors, Trainer
from securefed.rul.features.batches import in_batches
from securefed.rul.features.context import context, context_names
from securefed.rul.features.fleet_scaled import fleet_moments, fleet_scaled
from securefed.rul.features.levels import level_names, levels, wear, wear_names
from securefed.rul.features.own_past import joined_columns, own_past
from securefed.rul.features.references import check_references, find_references, references_share
from securefed.rul.features.thesis import SELECTION_SHARE, thesis, thesis_names, thesis_statistics
from securefed.rul.features.trend import trend, trend_names
from securefed.rul.fleet import Asset, lives_of
from securefed.rul.plan import Plan

Features = NDArray[np.float32]
Compute = Callable[[Iterable[Asset]], Iterator[Features]]

FEWEST_BATCHED, MOST_BATCHED = 256, 4096  # assets
MOST_BATCHED_ROWS = 2**18


@dataclass(frozen=True)
class Pipeline:
    """Turns an asset into a row of features for each of its rows."""

    of_life: Callable[[Plan, Tensors, Asset], Features]
    # The secure sums that `compute` needs
    statistics: Callable[[Plan, Sequence[Asset], Budget | None], Trainer] | None = None
    names: Callable[[tuple[str, ...]], list[str]] = lambda sensors: [*sensors, "age"]  # of the columns
    # What the statistics spend under differential privacy, if they can run under it
    budget_share: Callable[[Plan], float] | None = None
    check: Callable[[Plan], None] = lambda plan: None  # refuses a plan that it cannot serve
    takes_batches: bool = False  # as `in_batches` needs it

    def compute(self, plan: Plan, fitted: Tensors, asset: Asset) -> Features:
        """The features of each of the asset's lives, from that life alone, and then their `context`."""
        lives = asset.lives
        return _with_context(plan, lives, [self.of_life(plan, fitted, life) for life in lives])

    def compute_each(
        self, plan: Plan, fitted: Tensors, assets: Iterable[Asset], *, apart: bool
    ) -> Iterator[Features]:
        """Each asset's features in turn. Unless they are kept `apart`, others may change their last bits."""
        if apart or not self.takes_batches:
            yield from map(partial(self.compute, plan, fitted), assets)
            return
        for chunk in _chunks(assets):
            if len(chunk) < FEWEST_BATCHED:
                yield from map(partial(self.compute, plan, fitted), chunk)
                continue
            found = iter(in_batches(partial(self.of_life, plan, fitted), lives_of(chunk), plan.data.horizon))
            for asset in chunk:
                yield _with_context(plan, lives := asset.lives, list(islice(found, len(lives))))


def _chunks(assets: Iterable[Asset]) -> Iterator[list[Asset]]:
    chunk, rows = [], 0
    for asset in assets:
        chunk.append(asset)
        rows += len(asset)
        if len(chunk) == MOST_BATCHED or rows >= MOST_BATCHED_ROWS:
            yield chunk
            chunk, rows = [], 0
    yield chunk


def _with_context(plan: Plan, lives: list[Asset], features: list[Features]) -> Features:
    parts = [
        joined_columns([own, *more], life.age) if (more := context(plan.data, life)) else own
        for life, own in zip(lives, features, strict=True)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


_LEVELS = Pipeline(
    levels, find_references, level_names, references_share, check_references, takes_batches=True
)
PIPELINES = {
    "rises": replace(_LEVELS, of_life=partial(levels, rises=True), names=partial(level_names, rises=True)),
    "levels": _LEVELS,
    "wear": Pipeline(wear, names=wear_names, takes_batches=True),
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


def feature_names(plan: Plan) -> list[str]:
    """The names of the columns that the plan's model takes."""
    return [*pipeline_of(plan).names(plan.data.features), *context_names(plan.data)]


def features_of(
    plan: Plan, learnt: Tensors, assets: Iterable[Asset], *, unsent: bool = False
) -> Iterator[Features]:
    """Each asset's features in turn, under the statistics in `learnt`.

    Under differential privacy no asset may touch another's arithmetic, unless the result is `unsent`.
    """
    return pipeline_of(plan).compute_each(plan, learnt, assets, apart=bool(plan.privacy) and not unsent)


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
        return learner(partial(features_of, plan, fitted), left)

    if pipeline.statistics is None:
        return fitted_learner({})
    return Staged(pipeline.statistics(plan, assets, budget), fitted_learner)
