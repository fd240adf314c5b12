"""A sweep's folder: its finished runs, and the table, figure and report that are made of them."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from securefed.errors import InputError
from securefed.experiments.folder import REPORT, check_format, claim, write_json
from securefed.experiments.grid import CURVE_OPTIONS, FLEET_OPTIONS
from securefed.experiments.result import FORMAT
from securefed.files import write_atomically
from securefed.reports.comparison import Comparison, check_metric
from securefed.reports.tables import to_csv
from securefed.rul.metrics import ERRORS
from securefed.rul.models.architecture import Architecture
from securefed.rul.plan import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARKER, TABLE = "sweep.json", "table.json"

Summary = dict[str, Any]  # the content of a run's result.json


def is_sweep(source: object) -> bool:
    """Whether `source` is the path of a sweep's folder."""
    return isinstance(source, str | Path) and Path(source, MARKER).is_file()


def has_first_defaults(folder: Path | None) -> bool:
    """Whether the folder's sweep began under the first defaults. It keeps them to the end."""
    if folder is None or not is_sweep(folder):
        return False
    check_format(folder / MARKER)
    return "defaults" not in json.loads((folder / MARKER).read_bytes())


def save_run(folder: Path, key: str, summary: Summary) -> None:
    """Keep the `summary` of a finished run under its `key`."""
    write_json(folder / "runs" / f"{key}.json", summary)


def finished_runs(folder: Path, plans: Mapping[str, Plan]) -> dict[str, Summary]:
    """The runs that a sweep of these `plans` by key, or a part of it, already left in the `folder`."""
    if not is_sweep(folder):
        claim(folder)
        write_json(folder / MARKER, {"format": FORMAT, "defaults": 2})
    found = _stored_runs(folder)
    ours = {key: summary for key, summary in found.items() if key in plans}
    for key, summary in ours.items():
        training = plans[key].training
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


def check_stored_metric(folder: Path, runs: Mapping[str, Summary], metric: str | None) -> None:
    """Refuse a built-in `metric` that did not exist when some of the `runs` in the `folder` were scored."""
    scores = (summary["metrics"] or summary["validation"] for summary in runs.values())
    earlier = sum("running" not in next(iter(own["clients"].values())) for own in scores if own)
    if earlier and metric and metric not in ERRORS:
        raise InputError(
            f"{folder} holds {earlier} run(s) of an earlier version of securefed, which did not score "
            f"{metric}: draw an error such as rmse, or sweep again into another folder"
        )


def _stored_runs(folder: Path) -> dict[str, Summary]:
    runs = {}
    for path in (folder / "runs").glob("*.json"):
        try:
            runs[path.stem] = dict(json.loads(path.read_bytes()))
        except ValueError, TypeError:
            raise InputError(f"{path} is damaged: remove it, and the sweep makes that run again") from None
    return runs


def _is_noiseless(summary: Summary) -> bool:
    privacy = summary["privacy"]
    return bool(privacy) and not any(charge["noise_multiplier"] for charge in privacy["charges"])


@dataclass(frozen=True, eq=False)
class FinishedSweep:
    """All that a sweep's table, figure and report are made of.

    Args:
        rows: for each run, its options and its metrics.
        varied: the options that have several values.
        own_metrics: the names of the user's metrics.
        about: the `title` and the `credit` of the data, and whether it is `simulated`.
        released: what publishing all private runs spends, if there are any.
    """

    rows: list[dict[str, Any]]
    varied: list[str]
    own_metrics: list[str]
    about: dict[str, Any]
    released: dict[str, Any] | None

    @classmethod
    def read(cls, folder: Path, metric: str | None = None) -> Self:
        """The sweep in a `folder`, which is to be drawn for this `metric`."""
        if not is_sweep(folder):
            raise InputError(f"{folder} is not a sweep's folder: it has no {MARKER}")
        check_format(folder / MARKER)
        again = "give the sweep's whole command again, with this folder as out; finished runs are kept"
        if not (folder / TABLE).is_file():
            check_metric(metric, own=())
            check_stored_metric(folder, _stored_runs(folder), metric)
            raise InputError(f"{folder} is unfinished, or an earlier version drew it: {again}")
        try:
            stored = json.loads((folder / TABLE).read_bytes())
            rows = [row | {"epsilon": float(row["epsilon"])} for row in stored.pop("rows")]
            sweep = cls(rows, **stored)
        except ValueError, LookupError, TypeError, AttributeError:
            raise InputError(f"{folder / TABLE} is damaged: {again}") from None
        check_metric(metric, sweep.own_metrics)
        if metric not in sweep.own_metrics:
            check_stored_metric(folder, _stored_runs(folder), metric)
        return sweep

    def comparison(self, metric: str | None = None) -> Comparison:
        """The runs compared by this `metric`, or by the one that suits their data."""
        return Comparison(
            pd.DataFrame(self.rows),
            fleet_options=[name for name in self.varied if name in FLEET_OPTIONS],
            curve_options=[name for name in self.varied if name in CURVE_OPTIONS],
            tuned_options=[name for name in self.varied if name not in (*FLEET_OPTIONS, *CURVE_OPTIONS)],
            own_metrics=self.own_metrics,
            metric=metric,
        )

    def table(self, comparison: Comparison) -> pd.DataFrame:
        """What `sweep` returns for a `comparison` of these runs."""
        runs = comparison.runs.drop(columns=["baseline", "by_client"]).reset_index(drop=True)
        runs.attrs = {"title": self.about["title"], "overview": comparison.overview()}
        return runs

    def save(self, folder: Path) -> None:
        """Keep it in the `folder`, so that it can be drawn again without the data."""
        rows = [row | {"epsilon": "inf"} if row["epsilon"] == math.inf else row for row in self.rows]
        write_json(folder / TABLE, vars(self) | {"rows": rows})

    def draw(self, folder: Path, comparison: Comparison) -> None:
        """Write the tables, the figures and the report of a `comparison` of these runs to the `folder`."""
        from securefed.reports.figures import image
        from securefed.reports.html import render
        from securefed.reports.sweep import epsilon_figure

        baselines = comparison.baselines.drop(columns="by_client")
        for name, table in (("sweep", self.table(comparison)), ("baselines", baselines)):
            write_atomically(folder / f"{name}.csv", to_csv(table).encode())
        figure = epsilon_figure([(self.about["title"], comparison)])
        for kind in ("png", "pdf"):
            write_atomically(folder / f"sweep.{kind}", image(figure, kind))
        page = render(
            "sweep.html", run=self.about, comparison=comparison, figure=figure, released=self.released
        )
        write_atomically(folder / REPORT, page.encode())


def plot_sweeps(*folders: Path | str, metric: str | Sequence[str | None] | None = None) -> Figure:
    """A matplotlib figure with the curves of finished sweeps side by side. Nothing is trained or written.

    Args:
        folders: each the `out` of a sweep.
        metric: what to draw against epsilon: one name for all sweeps, or a list with one for each.
    """
    from securefed.reports.sweep import epsilon_figure

    if not folders or not all(isinstance(folder, str | Path) for folder in folders):
        raise InputError("plot_sweeps takes the folders of finished sweeps, each as an argument of its own")
    metrics = (
        metric if isinstance(metric, Sequence) and not isinstance(metric, str) else [metric] * len(folders)
    )
    if len(metrics) != len(folders):
        raise InputError(
            f"metric has {len(metrics)} name(s) for {len(folders)} sweep(s): give one, or one each"
        )
    panels = []
    for folder, name in zip(folders, metrics, strict=True):
        sweep = FinishedSweep.read(Path(folder), name)
        panels.append((sweep.about["title"], sweep.comparison(name)))
    return epsilon_figure(panels)
