"""Gradient-boosted trees, grown from secure sums."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.settings import Privacy
from securefed.learning.trainer import Tensors, Trainer
from securefed.learning.trees.boosting import LabelledRows
from securefed.learning.trees.ensemble import Ensemble
from securefed.learning.trees.learners import check_tree_settings, tree_learner
from securefed.rul.features.pipelines import Compute, Features, feature_names, features_of
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, to_target
from securefed.rul.task import FleetTask


def rows_of(plan: Plan, assets: list[Asset], features: list[Features]) -> LabelledRows:
    """At most `training.rows` labelled rows of each asset, evenly spread over its record."""
    parts = []
    for asset, own in zip(assets, features, strict=True):
        rows = asset.spread(plan.training.rows)
        lowest = to_target(plan, asset.rul[rows], asset.age[rows])
        rows, lowest = rows[np.isfinite(lowest)], lowest[np.isfinite(lowest)]
        parts.append((own[rows], lowest, np.where(asset.failing[rows], lowest, 1), [len(rows)]))
    return LabelledRows(*map(np.concatenate, zip(*parts, strict=True)))


def tree_outputs(
    plan: Plan, learnt: Tensors, assets: list[Asset], features: Iterable[Features] | None = None
) -> list[Column]:
    """What the trees in `learnt` give at each row of each asset."""
    ensemble = Ensemble.found_in(learnt)
    if ensemble is None:
        raise InputError("the saved model holds no trees")
    return [ensemble.predict(own) for own in features or features_of(plan, learnt, assets)]


def _private_defaults(plan: Plan, privacy: Privacy) -> dict[str, Any]:
    """Every cell of every level gets noise, so the trees shrink with epsilon times the units in a sum."""
    clients = len(plan.clients)
    signal = privacy.epsilon * (clients if privacy.unit == "client" else privacy.assets or 1)
    if plan.training.strategy == "local":
        signal /= clients
    elif plan.training.federated:
        signal /= (plan.aggregation.cohorts * (clients if privacy.trust == "local" else 1)) ** 0.5
    sizes = (30, 1, 5, 0.2) if signal < 1200 else (40, 2, 8, 0.2) if signal < 3500 else (60, 2, 10, 0.3)
    defaults = dict(zip(("rounds", "depth", "bins", "feature_share"), sizes, strict=True))
    return defaults | {"learning_rate": 0.25, "clip": 0.03, "rows": 32}


class BoostedTrees:
    """The model `gbdt`."""

    def defaults(self, plan: Plan) -> dict[str, Any]:
        if plan.training.strategy == "fedper":
            raise InputError("fedper keeps a network's last layer personal, and trees have none: use fedavg")
        exact = {
            "rounds": 100,
            "depth": 4,
            "bins": 32,
            "feature_share": 0.6,
            "learning_rate": 0.12,
            "rows": 128,
        }
        defaults = {"features": "trend"} | (_private_defaults(plan, plan.privacy) if plan.privacy else exact)
        filled = plan.with_defaults(defaults)
        check_tree_settings(filled.training, filled.privacy, len(feature_names(filled)))
        return defaults

    def weights(self, plan: Plan) -> int:
        return 0

    def check(self, task: FleetTask) -> None:
        pass

    def learner(self, task: FleetTask, compute: Compute, budget: Budget | None) -> Trainer:
        plan, rules = task.configuration, task.configuration.aggregation
        is_steady = plan.senders == 1 or (not rules.dropouts and rules.cohorts == 1)
        rows = rows_of(plan, list(task.assets), list(compute(task.assets)))
        return tree_learner(rows, plan.training, budget, subtract=is_steady)

    outputs = staticmethod(tree_outputs)


GBDT = BoostedTrees()
