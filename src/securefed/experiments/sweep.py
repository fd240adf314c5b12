"""Many runs in parallel, each kept on disk as it ends so that an interrupted sweep can go on."""

import hashlib
import json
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
from securefed.experiments.folder import REPORT, check_format, claim, write_json
from securefed.experiments.grid import (
    CURVE_OPTIONS,
    FLEET_OPTIONS,
    Setting,
    as_lists,
    baselines_of,
    named_models,
    settings_of,
    unique,
)
from securefed.experiments.progress import progress_bar
from securefed.experiments.result import FORMAT, title_of
from securefed.experiments.run import Experiment, Source, carry_out, federation_of, prepare
from securefed.experiments.turns import one_at_a_time
from securefed.files import write_atomically
from securefed.reports.comparison import Comparison
from securefed.reports.tables import to_csv
from securefed.rul.adequacy import check_failures
from securefed.rul.fleet import Federation
from securefed.rul.metrics import Metric, OwnMetrics
from securefed.rul.models import MODULES
from securefed.rul.models.architecture import Architecture
from securefed.rul.models.factory import Factory
from securefed.rul.training import is_own

HOLDOUT = 0.2
MARKER = "sweep.json"
SCORED = "scored_rows"  # in a stored run
COLUMNS = (  # beside the options and the metrics
    *("seed", "strategy", "model", "scored_on", "guaranteed", "simulated", "cpu_seconds", "rank"),
    *("baseline", "by_client", "zero_noise", "validation_rmse", "validation_fraction_rmse"),
)


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a `setting`. `baseline` names the reference line that it belongs to, if any."""

    baseline: str | None
    setting: Setting
    experiment: Experiment
    key: str  # of the resolved plan and the data


@one_at_a_time
def sweep(
    federation: Source,
    *,
    epsilon: float | Iterable[float] | None = None,
    seeds: int = 3,
    sample: int | None = None,
    jobs: int | None = None,
    baselines: bool = True,
    data: Path | str | None = None,
    frames: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    progress: bool = False,
    metrics: Mapping[str, Metric] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A row for each run of each setting. Any option of `run` may be a list.

    When settings compete at one epsilon, a fifth of the training assets is held out to rank them.

    Args:
        epsilon: the budgets to try. Infinity trains without differential privacy.
        seeds: how many runs each setting gets.
        sample: tries only this many settings, drawn from the grid.
        jobs: how many runs train at a time, by default one a core.
        baselines: also trains each client alone, without privacy, and without noise.
        out: a folder for the table, the figure and each finished run. The same one resumes a sweep.
        metrics: as in `run`. Each gets a column.
        options: the other arguments of `run`. A list of models may mix built-in ones and your own.
    """
    if epsilon is None:
        raise InputError("a sweep needs epsilon, such as 1,3,8,inf")
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}")
    own_metrics, model = OwnMetrics(metrics), options.pop("model", None)
    models = None if model is None else named_models(model)
    lists = as_lists({"epsilon": epsilon, "model": models, **options})
    if taken := own_metrics.functions.keys() & {*lists, *COLUMNS}:
        raise InputError(f"a metric cannot be named {min(taken)!r}: the sweep's table has that column")
    first_seed, holdout = _single(lists, "seed", 0), _single(lists, "holdout", None)
    settings = settings_of(lists, sample, seeds)
    used = {name for setting in settings for name in setting} - {"epsilon"}
    varied = [name for name, values in lists.items() if len(values) > 1 and name in used]
    folder, ranked = None if out is None else Path(out), not set(varied) <= set(FLEET_OPTIONS)
    planner = _Planner(federation, data, frames, holdout, models or {}, ranked, _has_first_defaults(folder))
    wanted = [(None, setting) for setting in settings] + (_baselines(settings, lists) if baselines else [])
    # Every run is checked before the first one trains.
    work = [
        planner.job(name, setting, first_seed + seed) for name, setting in wanted for seed in range(seeds)
    ]
    for warning in dict.fromkeys(w for job in work if not job.baseline for w in job.experiment.warnings):
        warnings.warn(warning, stacklevel=3)

    summaries = _carry_out_all(work, folder, jobs or -1, progress, keep_rows=bool(metrics))
    table = pd.DataFrame([_row(job, summaries[job.key], own_metrics) for job in work])
    comparison = Comparison(
        table,
        fleet_options=[name for name in varied if name in FLEET_OPTIONS],
        curve_options=[name for name in varied if name in CURVE_OPTIONS],
        tuned_options=[name for name in varied if name not in (*FLEET_OPTIONS, *CURVE_OPTIONS)],
        own_metrics=list(own_metrics.functions),
    )
    first, plan = summaries[work[0].key], work[0].experiment.plan
    if comparison.fleet_options:  # each panel names its own
        cut = ", in simulated clients" if plan.split else ""
        first = first | {"title": title_of(plan.model_copy(update={"split": None, "censor": None})) + cut}
    runs = comparison.runs.drop(columns=["baseline", "by_client"]).reset_index(drop=True)
    runs.attrs = {"title": first["title"], "overview": comparison.overview()}
    if folder:
        _write(folder, runs, comparison, first, _all_released(list(summaries.values())))
    for warning in own_metrics.failures.values():
        warnings.warn(warning, stacklevel=3)
    return runs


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
        self._loaded: dict[tuple[Any, Any], tuple[Federation, str]] = {}

    def job(self, baseline: str | None, setting: Setting, seed: int) -> Job:
        options = dict(setting)
        subset, devices = which = options.pop("subset", None), options.pop("devices", None)
        if which not in self._loaded:
            loaded = federation_of(
                self._source, data=self._data, frames=self._frames, subset=subset, devices=devices
            )
            if self._first_defaults:
                loaded = replace(loaded, plan=loaded.plan.with_first_defaults())
            self._loaded[which] = loaded, _fingerprint(loaded)
        federation, fingerprint = self._loaded[which]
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
        return Job(baseline, setting, experiment, key.hexdigest()[:24])


def _fingerprint(federation: Federation) -> str:
    digest = hashlib.sha256()
    for fleet in federation.fleets.values():
        for asset in (*fleet.train, *fleet.test):
            digest.update(repr((asset.name, asset.failed)).encode())
            for column in (asset.age, asset.sensors, asset.regime, asset.rul):
                digest.update(column.tobytes())
    return digest.hexdigest()


def _carry_out_all(
    work: list[Job], folder: Path | None, jobs: int, progress: bool, keep_rows: bool
) -> dict[str, dict[str, Any]]:
    experiments = {job.key: job.experiment for job in work}
    summaries = _finished(folder, experiments) if folder else {}
    if keep_rows and (stale := [key for key, summary in summaries.items() if SCORED not in summary]):
        raise InputError(
            f"{folder} holds {len(stale)} run(s) made without own metrics, which kept no predictions to "
            "score: leave out metrics, or choose another folder"
        )
    waiting = {key: own for key, own in experiments.items() if key not in summaries}
    with progress_bar(f"{len(experiments)} runs", progress) as report:
        report(len(summaries) / len(experiments))
        for key, summary in _in_parallel(waiting, jobs, keep_rows):
            if folder:
                write_json(folder / "runs" / f"{key}.json", summary)
            summaries[key] = summary
            report(len(summaries) / len(experiments))
    return summaries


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
            "or an importable module, without open files or locks, or set jobs to 1"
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


def _has_first_defaults(folder: Path | None) -> bool:
    """Whether the folder's sweep began under the first defaults. It keeps them to the end."""
    if folder is None or not (folder / MARKER).is_file():
        return False
    check_format(folder / MARKER)
    return "defaults" not in json.loads((folder / MARKER).read_bytes())


def _finished(folder: Path, experiments: Mapping[str, Experiment]) -> dict[str, dict[str, Any]]:
    """The runs that this sweep, or a part of it, already left in the folder."""
    if not (folder / MARKER).is_file():
        claim(folder)
        write_json(folder / MARKER, {"format": FORMAT, "defaults": 2})
    found = {path.stem: _stored_run(path) for path in (folder / "runs").glob("*.json")}
    ours = {key: summary for key, summary in found.items() if key in experiments}
    for key, summary in ours.items():
        training = experiments[key].plan.training
        if training.architecture:
            now, then = map(Architecture.from_text, (training.architecture, summary["architecture"]))
            if difference := now.difference(then, training=True):
                raise InputError(
                    f"{folder} holds runs of a {training.model} with {difference}: choose another folder"
                )
    # The line without noise stands at the largest epsilon, so adding a larger one outdates it.
    if not all(ours and _is_noiseless(found[key]) for key in found.keys() - ours.keys()):
        raise InputError(
            f"{folder} holds a sweep with other settings or data: choose another folder, "
            "or give all of its epsilons and seeds again"
        )
    return ours


def _stored_run(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged: remove it, and the sweep makes that run again") from None


def _is_noiseless(summary: dict[str, Any]) -> bool:
    privacy = summary["privacy"]
    return bool(privacy) and not any(charge["noise_multiplier"] for charge in privacy["charges"])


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
        **{f"validation_{name}": value for name, value in held_out.items() if name.endswith("rmse")},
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


def _write(
    folder: Path,
    runs: pd.DataFrame,
    comparison: Comparison,
    first: dict[str, Any],
    released: dict[str, Any] | None,
) -> None:
    from securefed.reports.page import image, render
    from securefed.reports.sweep import epsilon_figure

    write_atomically(folder / "sweep.csv", to_csv(runs).encode())
    write_atomically(
        folder / "baselines.csv", to_csv(comparison.baselines.drop(columns="by_client")).encode()
    )
    figure = epsilon_figure(comparison, first["title"])
    for kind in ("png", "pdf"):
        write_atomically(folder / f"sweep.{kind}", image(figure, kind))
    report = render("sweep.html", run=first, comparison=comparison, figure=figure, released=released)
    write_atomically(folder / REPORT, report.encode())
