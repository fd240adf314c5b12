"""What a site would have had without joining: the same model, trained on its own assets without noise."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from securefed.rul.fleet import Asset
from securefed.rul.models import defaults_of
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor
from securefed.rul.resolve import resolve
from securefed.rul.task import FleetTask
from securefed.rul.training import Training
from securefed.transport.inprocess import run_alone

MOST_STEPS = 16
_OF_THE_FEDERATION = {"proximal", "server_rate"}
# Values that suit noisy steps on all assets would handicap training without noise.
_OF_THE_NOISE = {
    *("optimiser", "learning_rate", "momentum", "weight_decay", "schedule", "average"),
    *("batch_size", "local_epochs"),
}


def plan_alone(plan: Plan) -> Plan:
    """A resolved `plan` for a client alone and without privacy. It keeps what differs from the defaults."""
    defaults = Training().model_dump() | defaults_of(plan)
    dropped = _OF_THE_FEDERATION | (_OF_THE_NOISE if plan.privacy else set())
    chosen = {
        name: value
        for name, value in plan.training.model_dump().items()
        if value != defaults[name] and name not in dropped
    }
    tables = plan.model_dump(exclude={"privacy", "aggregation", "start"})
    return resolve(
        Plan.parse(tables | {"training": chosen | {"model": plan.training.model, "strategy": "local"}})
    )


def with_few_steps(plan: Plan, assets: int) -> Plan:
    """The `plan` with batches so large that a pass over this many `assets` takes at most `MOST_STEPS`.

    A private round is one step on all assets. Small batches would take far longer than the run itself.
    """
    training, size = plan.training, math.ceil(assets / MOST_STEPS)
    if training.is_network and training.local_epochs and size > training.batch_size:
        return plan.with_options(batch_size=size)
    return plan


def predict_alone(task: FleetTask, scored: Sequence[Asset], *, in_folds: bool = False) -> pd.DataFrame:
    """Train a `task` of `plan_alone`, and predict the `scored` assets, which may be among its own.

    No asset is predicted by a model that trained on it, so some may be missing. `in_folds` says that the
    run has scored them by the members of its model, as this training then does.
    """
    apart = set(scored)
    others = [asset for asset in task.assets if asset not in apart]
    if in_folds or 2 * len(others) < len(task.assets):
        run_alone(task.learner)
        return task.unseen()
    task = replace(task, assets=others)
    run_alone(task.learner)
    return Predictor(task.configuration, task.model, task.client, task.learner.export()).table(list(scored))
