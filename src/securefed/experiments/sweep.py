"""Many runs in parallel, each kept on disk as it ends so that an interrupted sweep can go on."""

import hashlib
import math
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import PicklingError
from typing import Any

import joblib
import pandas as pd
from joblib.externals.loky.process_executor import TerminatedWorkerError

from securefed.dp import accounting
from securefed.dp.events import Gaussian
from securefed.errors import InputError, RunError
from securefed.experiments.grid import (
    FLEET_OPTIONS,
    Setting,
    as_lists,
    baselines_of,
    named_models,
    settings_of,
    unique,
)
from securefed.experiments.progress import progress_bar
from securefed.experiments.result import title_of
from securefed.experiments.run import Experiment, Source, carry_out, federation_of, prepare
from securefed.experiments.sweep_folder import (
    FinishedSweep,
    Summary,
    check_stored_metric,
    finished_runs,
    has_first_defaults,
    is_sweep,
    save_run,
)
from securefed.experiments.turns import one_at_a_time
from securefed.reports.comparison import check_metric
from securefed.rul.adequacy import check_failures
from securefed.rul.fleet import Federation
from securefed.rul.metrics import Metric, OwnMetrics
from securefed.rul.models import MODULES
from securefed.rul.models.factory import Factory
from securefed.rul.training import is_own

HOLDOUT, SEEDS = 0.2, 3
SCORED, RUNNING = "scored_rows", "running_test_assets"  # in a stored run
COLUMNS = (  # beside the options and the metrics
    *("seed", "strategy", "model", "scored_on", "guaranteed", "simulated", "cpu_seconds", "rank"),
    *("baseline", "by_client", "zero_noise", "validation_rmse", "validation_fraction_rmse"),
    "validation_crps",
)


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a `setting`. `baseline` names the reference line that it belongs to, if any."""

    baseline: str | None
    setting: Setting
    experiment: Experiment
    key: str  # of the resolved plan and the data
    running: str  # the digest of the running test assets, which the key leaves out


@one_at_a_time
def sweep(
    federation: Source,
    *,
    epsilon: float | Iterable[float] | None = None,
    seeds: int = SEEDS,
    sample: int | None = None,
    jobs: int | None = None,
    baselines: bool = True,
    data: Path | str | None = None,
    frames: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    progress: bool = False,
    metrics: Mapping[str, Metric] | None = None,
    metric: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A row for each run of each setting. Any option of `run` may be a list.

    When settings compete at one epsilon, a fifth of the training assets is held out to rank them.

    Args:
        federation: as in `run`. The folder of a finished sweep is drawn again for `metric`, without training.
        epsilon: the budgets to try. Infinity trains without differential privacy.
        seeds: how many runs each setting gets.
        sample: tries only this many settings, drawn from the grid.
        jobs: how many runs train at a time, by default one a core.
        baselines: also trains each client alone, without privacy, and without noise.
        out: a folder for the table, the figure and each finished run. The same one resumes a sweep.
        metrics: as in `run`. Each gets a column.
        metric: the name of the built-in or own metric that is drawn against epsilon. By default it is RMSE,
            or CRPS where running assets are scored.
        options: the other arguments of `run`. A list of models may mix built-in ones and your own.
    """
    if is_sweep(federation):
        others = {"epsilon": epsilon, "sample": sample, "data": data, "frames": frames, "out": out}
        others |= {"seeds": None if seeds == SEEDS else seeds, "baselines": None if baselines else False}
        return _redraw(Path(str(federation)), metric, others | {"metrics": metrics, **options})
    if epsilon is None:
        raise InputError("a sweep needs epsilon, such as 1,3,8,inf")
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}")
    own_metrics, model = OwnMetrics(metrics), options.pop("model", None)
    check_metric(metric, own_metrics.functions)
    models = None if model is None else named_models(model)
    lists = as_lists({"epsilon": epsilon, "model": models, **options})
    if taken := own_metrics.functions.keys() & {*lists, *COLUMNS}:
        raise InputError(f"a metric cannot be named {min(taken)!r}: the sweep's table has that column")
    first_seed, holdout = _single(lists, "seed", 0), _single(lists, "holdout", None)
    settings = settings_of(lists, sample, seeds)
    used = {name for setting in settings for name in setting} - {"epsilon"}
    varied = [name for name, values in lists.items() if len(values) > 1 and name in used]
    folder, ranked = None if out is None else Path(out), not set(varied) <= set(FLEET_OPTIONS)
    planner = _Planner(federation, data, frames, holdout, models or {}, ranked, has_first_defaults(folder))
    wanted = [(None, setting) for setting in settings] + (_baselines(settings, lists) if baselines else [])
    # Every run is checked before the first one trains.
    work = [
        planner.job(name, setting, first_seed + seed) for name, setting in wanted for seed in range(seeds)
    ]
    for warning in dict.fromkeys(w for job in work if not job.baseline for w in job.experiment.warnings):
        warnings.warn(warning, stacklevel=3)

    summaries = _resumed(work, folder, metric, own_metrics) if folder else {}
    _carry_out_all(work, summaries, folder, jobs or -1, progress, keep_rows=bool(metrics))
    about = {name: summaries[work[0].key][name] for name in ("title", "credit", "simulated")}
    if set(varied) & set(FLEET_OPTIONS):  # each panel names its own
        plan = work[0].experiment.plan
        cut = ", in simulated clients" if plan.split else ""
        about["title"] = title_of(plan.model_copy(update={"split": None, "censor": None})) + cut
    rows = [_row(job, summaries[job.key], own_metrics) for job in work]
    released = _all_released(list(summaries.values()))
    finished = FinishedSweep(rows, varied, list(own_metrics.functions), about, released)
    if folder:
        finished.save(folder)
    for warning in own_metrics.failures.values():
        warnings.warn(warning, stacklevel=3)
    try:
        comparison = finished.comparison(metric)
    except InputError as error:  # The training is done, and an error would lose its table.
        comparison = finished.comparison()
        warnings.warn(f"{error}; {comparison.metric} is shown in its place", stacklevel=3)
    if folder:
        finished.draw(folder, comparison)
    return finished.table(comparison)


def _redraw(folder: Path, metric: str | None, others: Mapping[str, Any]) -> pd.DataFrame:
    if given := [name for name, value in others.items() if value is not None]:
        raise InputError(
            f"{folder} is a sweep's folder, which takes a metric and no {given[0]}: "
            "to train more, give the federation, with this folder as out"
        )
    finished = FinishedSweep.read(folder, metric)
    comparison = finished.comparison(metric)
    finished.draw(folder, comparison)
    return finished.table(comparison)


def _single(lists: dict[str, list[Any]], name: str, default: Any) -> Any:
    value, *others = lists.pop(name, [default])
    if others:
        raise InputError(f"{name} takes one value in a sweep")
    return value


def _baselines(settings: list[Setting], lists: dict[str, list[Any]]) -> list[tuple[str | None, Setting]]:
    fixed = {name: values[0] for name, values in lists.items() if len(values) == 1}
    largest = max((setting["epsilon"] for setting in settings if setting["epsilon"] < math.inf), default=None)
    named = (
        baseline | {"baseline": name}
        for setting in settings
        for name, baseline in baselines_of(setting, largest, fixed).items()
    )
    return [(baseline.pop("baseline"), baseline) for baseline in unique(named)]


class _Planner:
    """Turns settings into jobs, and loads each fleet once."""

    def __init__(
        self,
        source: Source,
        data: Path | str | None,
        frames: Mapping[str, Any] | None,
        holdout: float | None,
        models: Mapping[str, Factory | None],
        ranked: bool,
        first_defaults: bool,
    ) -> None:
        self._models, self._tried = models, set[str]()
        self._source, self._data, self._frames = source, data, frames
        self._holdout, self._ranked, self._first_defaults = holdout, ranked, first_defaults
        self._loaded: dict[tuple[Any, Any], tuple[Federation, str, str]] = {}

    def job(self, baseline: str | None, setting: Setting, seed: int) -> Job:
        options = dict(setting)
        subset, devices = which = options.pop("subset", None), options.pop("devices", None)
        if which not in self._loaded:
            loaded = federation_of(
                self._source, data=self._data, frames=self._frames, subset=subset, devices=devices
            )
            if self._first_defaults:
                loaded = replace(loaded, plan=loaded.plan.with_first_defaults())
            self._loaded[which] = loaded, *_fingerprints(loaded)
        federation, fingerprint, running = self._loaded[which]
        holdout = self._holdout
        if holdout is None and (self._ranked or not any(fleet.test for fleet in federation.fleets.values())):
            holdout = HOLDOUT
        if factory := self._models.get(setting.get("model", "")):
            options["model"] = factory
        experiment = prepare(federation, seed=seed, holdout=holdout, **options)
        plan = experiment.plan
        plan.check_model_settings(options)
        check_failures(experiment.federation)
        if factory and (kind := repr(setting | {"epsilon": plan.privacy is None})) not in self._tried:
            self._tried.add(kind)
            next(iter(experiment.tasks().values())).learner  # noqa: B018 (it tries the module on the data)
        # The last digits of a pin depend on the machine, so `_finished` compares it with a tolerance.
        unpinned = plan.model_copy(
            update={"training": plan.training.model_copy(update={"architecture": None})}
        )
        key = hashlib.sha256(f"{fingerprint} {holdout} ".encode() + unpinned.public_bytes())
        return Job(baseline, setting, experiment, key.hexdigest()[:24], running)


def _fingerprints(federation: Federation) -> tuple[str, str]:
    """Digests of the data without its running test assets, as every stored key has it, and of those."""
    known, running = hashlib.sha256(), hashlib.sha256()
    for fleet in federation.fleets.values():
        parts = [(known, asset, asset.rul) for asset in fleet.train]
        parts += [(known, own, own.truth) if own.failed else (running, own, own.rul) for own in fleet.test]
        for digest, asset, rul in parts:
            digest.update(repr((asset.name, asset.failed)).encode())
            for column in (asset.age, asset.sensors, asset.regime, rul):
                digest.update(column.tobytes())
            digest.update(asset.further_bytes())
    return known.hexdigest(), running.hexdigest()


def _resumed(work: list[Job], folder: Path, metric: str | None, metrics: OwnMetrics) -> dict[str, Summary]:
    """The runs of this `work` that the `folder` holds, if they can be scored as it is asked."""
    summaries = finished_runs(folder, {job.key: job.experiment.plan for job in work})
    if any(summaries.get(job.key, {}).get(RUNNING, job.running) != job.running for job in work):
        raise InputError(f"{folder} holds a sweep with other running test assets: choose another folder")
    if metrics.functions and (stale := [key for key, summary in summaries.items() if SCORED not in summary]):
        raise InputError(
            f"{folder} holds {len(stale)} run(s) made without own metrics, which kept no predictions to "
            "score: leave out metrics, or choose another folder"
        )
    if metric not in metrics.functions:
        check_stored_metric(folder, summaries, metric)
    return summaries


def _carry_out_all(
    work: list[Job],
    summaries: dict[str, Summary],
    folder: Path | None,
    jobs: int,
    progress: bool,
    keep_rows: bool,
) -> None:
    """Train the runs that `summaries` lacks, and add them to it."""
    by_key = {job.key: job for job in work}
    waiting = {key: job.experiment for key, job in by_key.items() if key not in summaries}
    with progress_bar(f"{len(by_key)} runs", progress) as report:
        report(len(summaries) / len(by_key))
        for key, summary in _in_parallel(waiting, jobs, keep_rows):
            summaries[key] = summary | {RUNNING: by_key[key].running}
            if folder:
                save_run(folder, key, summaries[key])
            report(len(summaries) / len(by_key))


def _in_parallel(
    experiments: dict[str, Experiment], jobs: int, keep_rows: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    has_own = any(is_own(own.plan.training.model) for own in experiments.values())
    # joblib keeps its workers unless their arguments change, and old ones would hold a user's old code.
    fresh = {"initializer": id, "initargs": (uuid.uuid4(),)} if has_own else {}
    parallel = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1, **fresh)
    try:
        yield from parallel(joblib.delayed(_summary)(*pair, keep_rows) for pair in experiments.items())
    except TerminatedWorkerError:
        raise RunError("a worker process was killed, perhaps for lack of memory: try fewer jobs") from None
    except (PicklingError, BrokenProcessPool) as error:
        raise InputError(
            "an own model cannot be sent to the worker processes: define its factory in a script, a notebook "
            "or an importable module, without open files, locks or annotations that only a type checker "
            "imports, or set jobs to 1"
        ) from error


def _summary(key: str, experiment: Experiment, keep_rows: bool) -> tuple[str, dict[str, Any]]:
    result = carry_out(experiment)
    summary = result.summary()
    if pin := experiment.plan.training.architecture:
        summary["architecture"] = pin
    if keep_rows and (result.metrics or result.validation):
        # Own metrics are taken from these, so a sweep that resumes may change them or add others.
        rows = result.predictions if result.metrics else result.held_out
        summary[SCORED] = rows.loc[rows["truth"].notna(), ["client", "truth", "rul"]].to_dict("list")
    return key, summary


def _row(job: Job, summary: dict[str, Any], metrics: OwnMetrics) -> dict[str, Any]:
    scores = summary["metrics"] or summary["validation"]
    if scores is None:
        raise InputError("no asset could be scored: give test files with a rul column, or a larger holdout")
    if metrics.functions:
        scores = metrics.added_to(scores, job.experiment.plan, pd.DataFrame(summary[SCORED]))
    held_out = summary["validation"]["mean"] if summary["validation"] else {}
    privacy = summary["privacy"] or {}
    return {
        "epsilon": float(job.setting["epsilon"]),
        **{name: summary[name] for name in ("seed", "strategy", "model")},
        **{name: value for name, value in job.setting.items() if name != "epsilon"},
        "model": _label(job.setting.get("model", summary["model"])),
        **scores["mean"],
        **{
            f"validation_{name}": value for name, value in held_out.items() if f"validation_{name}" in COLUMNS
        },
        "scored_on": "test" if summary["metrics"] else "validation",
        "guaranteed": privacy.get("guaranteed", False),
        "simulated": summary["simulated"],
        "cpu_seconds": summary["cost"]["cpu_seconds"],
        "baseline": job.baseline,
        "by_client": scores["clients"],
    }


def _label(model: str) -> str:
    """A model from a script or a notebook goes by its bare name, unless a built-in one has it."""
    bare = model.removeprefix("__main__:")
    return model if bare in MODULES else bare


def _all_released(summaries: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The cost of publishing every private run. They were all fixed beforehand, so they compose exactly."""
    spent = [
        summary["privacy"] for summary in summaries if summary["privacy"] and summary["privacy"]["guaranteed"]
    ]
    if not spent:
        return None
    delta = min(own["delta"] for own in spent)
    charges = [Gaussian(**charge) for own in spent for charge in own["charges"]]
    unit = "asset" if any(own["unit"] == "asset" for own in spent) else "client"
    # One asset can move its client's clipped update from one side of the ball to the other.
    if unit == "asset":
        charges += [
            Gaussian(**charge) for own in spent if own["unit"] == "client" for charge in own["charges"]
        ] * 3
    total = accounting.epsilon(charges, delta)
    return {
        "epsilon": total,
        "delta": delta,
        "unit": unit,
        "runs": len(spent),
        "others": len(summaries) - len(spent),
    }
