"""What a simulated run tells the user's `on_round`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from securefed.errors import InputError, cause_of
from securefed.experiments.result import score
from securefed.learning.progress import Progress
from securefed.learning.trainer import Tensors
from securefed.rul.fleet import Asset
from securefed.rul.metrics import OwnMetrics
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor
from securefed.rul.targets import to_target
from securefed.rul.task import FleetTask

OnRound = Callable[[Progress], object]


class _Loss(NamedTuple):
    mean: float
    assets: int


class _Snapshot(NamedTuple):
    learnt: Tensors
    training: _Loss
    validation: _Loss


class RoundReporter:
    """Calls `on_round` once all of the `tasks`, which train together, have ended a round of training.

    Args:
        tasks: by client. Under `central` all clients have the same one.
        held_out: by client, the assets on which the validation loss and the metrics are taken.
        metrics: the user's own.
        failures: takes the reason if `on_round` raises an exception. It is then not called again.
    """

    def __init__(
        self,
        on_round: OnRound,
        tasks: Mapping[str, FleetTask],
        held_out: Mapping[str, list[Asset]],
        metrics: OwnMetrics,
        failures: list[str],
    ) -> None:
        self._on_round, self._tasks, self._metrics, self._failures = on_round, tasks, metrics, failures
        self._held_out = {name: held_out.get(name, []) for name in tasks}
        self._reached = dict.fromkeys(tasks.values(), 0)
        self._latest: dict[FleetTask, _Snapshot] = {}
        self._waiting: dict[int, dict[FleetTask, _Snapshot]] = defaultdict(dict)

    def observe(self, task: FleetTask) -> None:
        """Call it when a task's learner has absorbed a sum, and before it trains on."""
        if self._failures:
            return
        stages, rounds = task.stages, task.configuration.training.rounds
        done = round(stages.training.progress() * rounds)
        if done != self._reached[task]:
            self._reached[task], self._latest[task] = done, _snapshot(task, done)
        # The last round waits for its calibration, so that its model is the one that the run gives.
        if task not in self._latest or (done == rounds and stages.describe()):
            return
        snapshot = self._latest.pop(task)
        self._waiting[done][task] = snapshot._replace(learnt=snapshot.learnt | stages.calibration.export())
        if len(self._waiting[done]) == len(self._reached):
            snapshots = self._waiting.pop(done)
            try:
                self._on_round(self._progress(done, snapshots))
            except Exception as error:
                self._failures.append(
                    f"on_round failed in round {done}, and the run went on without it: {cause_of(error)}"
                )

    def _progress(self, done: int, snapshots: dict[FleetTask, _Snapshot]) -> Progress:
        first = next(iter(self._tasks))
        plan = self._tasks[first].configuration

        def model(client: str = first) -> Predictor:
            if client not in self._tasks:
                raise InputError(
                    f"this round has no model of {client!r}: name one of {', '.join(self._tasks)}"
                )
            task = self._tasks[client]
            return Predictor.trained(
                plan, task.model, client, snapshots[task].learnt, task.assets, task.tables
            )

        predictors = {
            name: Predictor(plan, task.model, name, snapshots[task].learnt)
            for name, task in self._tasks.items()
        }
        rows, scores = score(plan, predictors, self._held_out, self._metrics)
        validation = _mean(own.validation for own in snapshots.values())
        if scores and not plan.training.validation:
            validation = _squared_error(plan, rows)
        training = _mean(own.training for own in snapshots.values())
        metrics = scores["mean"] if scores else {}
        return Progress(done, plan.training.rounds, training, validation, metrics, model=model)


def _snapshot(task: FleetTask, done: int) -> _Snapshot:
    learner, validation = task.stages, _Loss(math.nan, 0)
    if task.configuration.training.validation:
        from securefed.learning.network import NetworkLearner

        network = learner.fitting
        assert isinstance(network, NetworkLearner)
        loss = network.validation_loss(network.module_at(network.checkpoint()))
        validation = _Loss(loss, len(network.validating))
    losses = learner.curves().get("training")
    training = _Loss(losses[done - 1] if losses else math.nan, len(task.assets) - validation.assets)
    return _Snapshot(learner.export(), training, validation)


def _mean(losses: Iterable[_Loss]) -> float:
    known = np.array([loss for loss in losses if not math.isnan(loss.mean)])
    return float(np.average(known[:, 0], weights=known[:, 1])) if len(known) else math.nan


def _squared_error(plan: Plan, rows: pd.DataFrame) -> float:
    """The mean over assets of their scored rows' squared error, in the unit of the training loss."""
    rows = rows[rows["truth"].notna()]
    errors = rows["output"] - to_target(plan, rows["truth"].to_numpy(), rows["age"].to_numpy())
    return float((errors**2).groupby([rows["client"], rows["asset"]]).mean().mean())
