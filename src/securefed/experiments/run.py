"""One simulated run, with every party in this process."""

import gc
import sqlite3
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from securefed.crypto.identity import Identity
from securefed.dp.events import Gaussian
from securefed.errors import InputError, RunError
from securefed.experiments.evidence import with_evidence, with_unseen
from securefed.experiments.folder import PLAN, claim, write_models, write_report
from securefed.experiments.origin import Origin
from securefed.experiments.progress import progress_bar
from securefed.experiments.result import Result, privacy_spent, score, title_of
from securefed.experiments.rounds import OnRound, RoundReporter
from securefed.learning.client import TaskClient
from securefed.learning.trainer import Trainer
from securefed.protocol.learner import Query
from securefed.protocol.manifest import Manifest
from securefed.rul.adequacy import check_failures, fleet_warnings
from securefed.rul.data.federations import load_federation
from securefed.rul.fleet import Asset, Federation
from securefed.rul.metrics import Metric, OwnMetrics
from securefed.rul.models import Model, model_of, pinned
from securefed.rul.models.factory import Factory, ModelOption, factory_of
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor
from securefed.rul.resolve import resolve, warnings_of
from securefed.rul.splits import censor_at, hold_out, pooled, split_clients
from securefed.rul.task import FleetTask
from securefed.rul.training import is_own
from securefed.transport.inprocess import run_alone, simulate

Source = str | Path | Plan | Federation
MAX_SIMULATED_WEIGHTS = 2**27  # each takes about 35 bytes with its optimiser and its messages


def run(
    federation: Source,
    *,
    data: Path | str | None = None,
    subset: str | None = None,
    devices: int | None = None,
    frames: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    progress: bool = False,
    on_round: OnRound | None = None,
    metrics: Mapping[str, Metric] | None = None,
    evidence: bool = True,
    **options: Any,
) -> Result:
    """Train a federation, score it on its test assets or on held-out ones, and say whether joining paid.

    Args:
        federation: `turbofan`, `mosfet-sim`, `mosfet-nasa`, a plan or the path of one.
        data: the folder or zip of a built-in data set.
        subset: one part of `turbofan`, such as `FD001`.
        devices: the size of `mosfet-sim`.
        frames: by client, DataFrames in place of the plan's files.
        out: a new or empty folder to write the run to.
        progress: shows a progress bar.
        on_round: gets a `Progress` after each round of training. If it raises an exception, the run goes on
            without it, and ends with a warning.
        metrics: by name, functions from the true and the predicted RUL, as arrays, to a number.
        evidence: if false, no client trains alone to compare with, which saves time with a slow model.
        options: those of `securefed run`, such as `strategy`, `aggregation` and `epsilon`. `model` may also
            be a function from the number of features to your own torch module.
    """
    if on_round is not None and not callable(on_round):
        raise InputError(f"on_round must be a function, not {on_round!r:.80}")
    own_metrics = OwnMetrics(metrics)
    loaded = federation_of(federation, data=data, subset=subset, devices=devices, frames=frames)
    experiment = prepare(loaded, **options)
    experiment.plan.check_model_settings([name for name, value in options.items() if value is not None])
    check_failures(experiment.federation)
    for warning in experiment.warnings:
        warnings.warn(warning, stacklevel=2)
    origin = Origin(
        source=str(federation) if isinstance(federation, str | Path) and not frames else None,
        data=None if data is None else Path(data),
        subset=subset,
        devices=devices,
        holdout=options.get("holdout"),
    )
    folder, tasks, fleets = (
        None if out is None else Path(out),
        experiment.tasks(),
        experiment.federation.fleets,
    )
    try:
        result = carry_out(experiment, folder, progress, on_round, own_metrics, tasks)
        if folder:
            origin.write(folder)
            write_models(result, folder)
        result = with_unseen(result, tasks, fleets, own_metrics)
        # The tasks' features would stay in memory beside those of training alone, and are held by cycles.
        del tasks
        gc.collect()
        result = with_evidence(result, fleets, experiment.held_out, train_alone=evidence, progress=progress)
        result = result.warned(*own_metrics.failures.values())
        if folder:
            write_report(result, folder)
    except (OSError, sqlite3.Error) as error:
        if out is None:
            raise
        raise RunError(f"cannot write the run to {out}: {error}") from None
    for warning in result.warnings[len(experiment.warnings) :]:
        warnings.warn(warning, stacklevel=2)
    return result


def federation_of(source: Source, *, data: Path | str | None = None, **options: Any) -> Federation:
    """The fleets of a `source`, loaded with the `data` and `options` of `run` unless they are at hand."""
    if not isinstance(source, Federation):
        return load_federation(source, data=None if data is None else Path(data), **options)
    if data is not None or any(value is not None for value in options.values()):
        raise InputError("a federation that is already loaded takes no data, subset, devices or frames")
    return source


@dataclass(frozen=True, eq=False)
class Experiment:
    """A federation with a resolved plan, which has passed every check that comes before training."""

    federation: Federation
    model: Model
    held_out: dict[str, list[Asset]]

    @property
    def plan(self) -> Plan:
        return self.federation.plan

    @cached_property
    def warnings(self) -> list[str]:
        """What a user should hear before it trains."""
        return [*warnings_of(self.plan), *fleet_warnings(self.plan, self.federation.fleets)]

    def tasks(self) -> dict[str, FleetTask]:
        """A new task for each client. Under `central` they all share one."""
        plan, fleets = self.plan, self.federation.fleets
        tested = {name: bool(fleet.test or self.held_out) for name, fleet in fleets.items()}
        if plan.training.strategy == "central":
            task = FleetTask(plan, "central", pooled(fleets), self.model, has_tests=all(tested.values()))
            return dict.fromkeys(fleets, task)
        return {
            name: FleetTask(plan, name, fleet.train, self.model, has_tests=tested[name])
            for name, fleet in fleets.items()
        }

    def learners(self) -> dict[str, Trainer]:
        """A new learner for each client."""
        return {name: task.learner for name, task in self.tasks().items()}


def prepare(
    federation: Federation,
    *,
    model: ModelOption | None = None,
    clients: int | None = None,
    split: str | None = None,
    holdout: float | None = None,
    censor: float | None = None,
    **options: Any,
) -> Experiment:
    """Resolve the plan under the options of `run`, cut the fleets as they ask, and find the model."""
    if federation.plan.start:
        raise InputError("only a deployed run can start from an earlier model: remove start to simulate")
    plan, factory = _with_model(federation.plan, model)
    plan = plan.with_options(**options).with_defaults({"assets": federation.assets})
    # Simulated parties sign with fresh identities, so a deployment's keys must not stay in the run's plan.
    members = tuple(member.model_copy(update={"key": None}) for member in plan.clients)
    plan = plan.model_copy(update={"clients": members, "coordinator": None})
    federation, held_out = replace(federation, plan=plan), dict[str, list[Asset]]()
    if clients is not None:
        federation = split_clients(federation, clients, split or "balanced")
    elif split is not None:
        raise InputError("split needs clients, the number of clients to split the assets among")
    if holdout:
        federation, held_out = hold_out(federation, holdout)
    if censor is not None:
        federation = censor_at(federation, censor)
    plan = resolve(federation.plan)
    if factory and not plan.training.architecture:
        plan = pinned(plan, factory)
    found = model_of(plan, factory, training=True)
    copies = 1 if plan.training.strategy == "central" else len(plan.clients)
    if (weights := copies * found.weights(plan)) > MAX_SIMULATED_WEIGHTS:
        raise InputError(
            f"the models of {copies:,} clients have {weights:,} weights together, "
            f"and the limit for one process is {MAX_SIMULATED_WEIGHTS:,}: lower hidden, or use fewer clients"
        )
    experiment = Experiment(replace(federation, plan=plan), found, held_out)
    experiment.tasks()  # each checks its fleet
    return experiment


def _with_model(plan: Plan, model: ModelOption | None) -> tuple[Plan, Factory | None]:
    """The plan with the model that an option names, and that model's factory if it is a user's own."""
    if model is None:
        return plan, None
    if isinstance(model, str) and not is_own(model):
        if is_own(plan.training.model):
            training = plan.training.model_copy(update={"architecture": None, "window": None})
            plan = plan.model_copy(update={"training": training})
        return plan.with_options(model=model), None
    factory = factory_of(model)
    # A plan that pins a module keeps its name for it, wherever this machine has the copy.
    return plan if plan.training.architecture else plan.with_options(model=factory.name), factory


def carry_out(
    experiment: Experiment,
    folder: Path | None = None,
    progress: bool = False,
    on_round: OnRound | None = None,
    metrics: OwnMetrics | None = None,
    tasks: dict[str, FleetTask] | None = None,
) -> Result:
    """Train and score. The parties keep their records in `folder`, which must be empty.

    It gives no evidence. `tasks` are the experiment's, for a caller that needs them afterwards.
    The other arguments are those of `run`.
    """
    plan, fleets = experiment.plan, experiment.federation.fleets
    metrics, failures = metrics or OwnMetrics(), list[str]()
    started = time.process_time()
    tasks = tasks or experiment.tasks()
    learners = {name: task.learner for name, task in tasks.items()}
    if folder:
        claim(folder, PLAN)
    reporters: dict[FleetTask, RoundReporter] = {}
    if on_round:
        teams = (
            [{name: task} for name, task in tasks.items()] if plan.training.strategy == "local" else [tasks]
        )
        for team in teams:
            reporter = RoundReporter(on_round, team, experiment.held_out, metrics, failures)
            reporters |= dict.fromkeys(team.values(), reporter)
    with progress_bar(title_of(plan), progress) as report:
        charges, cost = _train(plan, tasks, folder, report, reporters)
    cost["cpu_seconds"] = round(time.process_time() - started, 3)
    predictors = {
        name: Predictor.trained(
            plan, experiment.model, name, learner.export(), fleets[name].train, fleets[name].tables
        )
        for name, learner in learners.items()
    }
    predictions, scores = score(plan, predictors, {name: own.test for name, own in fleets.items()}, metrics)
    held_out, validation = score(plan, predictors, experiment.held_out, metrics)
    warned = (*experiment.warnings, *failures)
    return Result(
        plan=plan,
        metrics=scores,
        validation=validation,
        held_out=held_out,
        privacy=privacy_spent(plan, charges),
        predictors=predictors,
        predictions=predictions,
        curves={name: learner.curves() for name, learner in learners.items()},
        cost=cost,
        notes=(*warned, *(f"{name}: {note}" for name, own in fleets.items() for note in own.notes)),
        warnings=warned,
        folder=folder,
    )


def _train(
    plan: Plan,
    tasks: dict[str, FleetTask],
    folder: Path | None,
    report: Callable[[float], None],
    reporters: Mapping[FleetTask, RoundReporter],
) -> tuple[list[Sequence[Gaussian]], dict[str, float]]:
    """Run the learners to their end. Gives each one's privacy charges, and the traffic."""

    def on_round(_: int, __: Query) -> None:
        report(sum(task.learner.progress() for task in tasks.values()) / len(tasks))

    def observed(task: FleetTask, then: Callable[[int, Query], None]) -> Callable[[int, Query], None]:
        def absorbed(round: int, query: Query) -> None:
            reporters[task].observe(task)
            then(round, query)

        return absorbed if reporters else then

    def open_client(manifest: Manifest, identity: Identity, task: FleetTask, **options: Any) -> TaskClient:
        options["on_round"] = observed(task, options["on_round"])
        return TaskClient.simulated(manifest, identity, task, **options)

    if plan.training.federated:
        summary = simulate(
            plan.aggregation,
            tasks,
            open_client=open_client,
            plan=plan.public_bytes(),
            folder=folder,
            on_round=on_round,
        )
        traffic = {"rounds": summary.rounds, "uploaded": summary.uploaded, "downloaded": summary.downloaded}
        return list(summary.charges.values()), {**traffic}
    budget = plan.budget
    # Under `central` all clients share one learner, which the first call finishes.
    summaries = (
        run_alone(
            task.learner, noise=budget.noise(name) if budget else None, on_round=observed(task, on_round)
        )
        for name, task in tasks.items()
    )
    return [summary.charges["alone"] for summary in summaries], {}
