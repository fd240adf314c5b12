"""What a sweep's table of runs says: the best settings, their spread, and when joining pays."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from securefed.errors import InputError
from securefed.reports.html import number
from securefed.rul.metrics import BUILT_IN, COUNTS, Meaning

ALONE = "training alone"


def check_metric(metric: object, own: Collection[str]) -> None:
    """Refuse a `metric` to draw that is neither None, nor a built-in one, nor among the names `own`."""
    names = list(dict.fromkeys([*(name for name in BUILT_IN if name not in COUNTS), *own]))
    if metric is not None and not (isinstance(metric, str) and metric in names):
        raise InputError(f"there is no metric named {metric!r:.80}: choose from {', '.join(names)}")


class Comparison:
    """The runs of a sweep, compared by one metric.

    Args:
        table: a row for each run, with its options and its metrics.
        fleet_options: the options that get a panel each.
        curve_options: those that get a line each.
        tuned_options: those whose values compete on held-out assets, by the default metric.
        own_metrics: the names of the user's metrics.
        metric: what is drawn. The default is an RMSE, or CRPS where running assets are scored.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        fleet_options: list[str],
        curve_options: list[str],
        tuned_options: list[str],
        own_metrics: Sequence[str] = (),
        metric: str | None = None,
    ) -> None:
        self.fleet_options, self.curve_options = fleet_options, curve_options
        self.options = [*fleet_options, *curve_options, *tuned_options]
        self.baselines = table[table["baseline"].notna()]
        self.runs = table[table["baseline"].isna()].drop(columns="zero_noise", errors="ignore")
        default = _default_metric(table.drop(columns=list(own_metrics), errors="ignore"))
        self.metric = metric or default
        scored = [name for name in self.runs.dropna(axis=1, how="all") if name in (*BUILT_IN, *own_metrics)]
        if self.metric not in scored:
            names = ", ".join(name for name in scored if name not in COUNTS)
            raise InputError(f"no run of this sweep could be scored by {self.metric}, only by {names}")
        self.own_metrics = [name for name in own_metrics if name in table and name != self.metric]
        self.metric_name, self.best, self._is_floor = (
            Meaning(self.metric) if self.metric in own_metrics else BUILT_IN[self.metric]
        )
        # Whether joining pays is judged by a metric whose better side is known.
        self.judge = self.metric if self.best in ("lower", "higher") else default
        self.judge_name = BUILT_IN[self.judge].label
        self.validation, self.validation_name = f"validation_{default}", BUILT_IN[default].label
        self.ranked = self.validation in table
        if self.ranked:
            score = self._grouped(self.runs, ["epsilon", *self.options])[self.validation].transform("mean")
            rivals = self._grouped(self.runs.assign(score=score), ["epsilon", *fleet_options])
            self.runs = self.runs.assign(rank=rivals["score"].rank(method="dense").astype("Int64"))

    @property
    def direction(self) -> str:
        """Which values of the metric are better, in words. It is empty where that is not known."""
        if self._is_floor:
            return f"it should be at least {self.best:g}"
        if isinstance(self.best, float):
            return f"nearer to {self.best:g} is better"
        return f"{self.best} is better" if self.best else ""

    @staticmethod
    def _grouped(rows: pd.DataFrame, columns: list[str]) -> Any:
        return rows.groupby(columns or np.zeros(len(rows)), sort=False, dropna=False)

    def _parts(self, rows: pd.DataFrame, columns: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
        for _, part in self._grouped(rows, columns):
            values = part.iloc[0][columns].dropna()
            yield ", ".join(f"{name} {_text(value)}" for name, value in values.items()), part

    def fleets(self) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """Each fleet's name, runs and baseline runs."""
        baselines = dict(self._parts(self.baselines, self.fleet_options))
        for name, runs in self._parts(self.runs, self.fleet_options):
            yield name, runs, baselines.get(name, self.baselines)

    def curves(self, runs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
        """Each line's name and runs: at each epsilon, those of the setting that ranks best."""
        for name, curve in self._parts(runs, self.curve_options):
            yield name, self._best(curve)

    def references(self, baselines: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
        """Each reference line's name and runs."""
        models = [name for name in self.curve_options if name in ("model", "window", "target")]
        for baseline, runs in baselines.groupby("baseline", sort=False):
            for name, part in self._parts(runs, models):
                yield f"{baseline}, {name}" if name else baseline, part

    def _best(self, runs: pd.DataFrame) -> pd.DataFrame:
        if not self.ranked:
            return runs
        return runs[(runs["rank"] == runs.groupby("epsilon")["rank"].transform("min")).fillna(True)]

    def spread(self, runs: pd.DataFrame) -> tuple[float, float]:
        """The mean over the `runs` with the metric, and half its 95% confidence interval (zero for one)."""
        scores = runs[self.metric].dropna()
        return scores.mean(), _half_interval(scores) if len(scores) > 1 else 0.0

    def overview(self) -> list[list[str]]:
        """A header, then a row for each setting and baseline."""

        def row(epsilon: str, name: str, runs: pd.DataFrame) -> list[str]:
            mean, half = self.spread(runs)
            count = runs[self.metric].count()
            margin = f"±{float(f'{half:.2g}'):,g}" if half else ""
            cells = [epsilon, name, number(mean) if count else "", margin, str(count)]
            cells += [number(runs[name].mean(skipna=False)) for name in self.own_metrics]
            if self.ranked:
                cells += [
                    number(runs[self.validation].mean()),
                    str(runs["rank"].iloc[0]) if "rank" in runs else "",
                ]
            return cells

        header = ["epsilon", "setting", self.metric_name, "95%", "runs", *self.own_metrics]
        if self.ranked:
            is_drawn = self.validation == f"validation_{self.metric}"
            header += ["validation" if is_drawn else f"validation {self.validation_name}", "rank"]
        rows = [
            row(f"{epsilon:g}", name, runs)
            for epsilon, at_epsilon in self.runs.groupby("epsilon")
            for name, runs in self._parts(at_epsilon, self.options)
        ]
        for fleet, _, baselines in self.fleets():
            rows += [
                row("", ", ".join(filter(None, (fleet, name))), runs)
                for name, runs in self.references(baselines)
            ]
        return [header, *rows]

    def break_even(self, runs: pd.DataFrame, baselines: pd.DataFrame) -> list[list[str]]:
        """A header, then for all clients and for each: its score alone, and on each line the smallest
        epsilon at which joining beats that.
        """
        alone = baselines[baselines["baseline"] == ALONE].dropna(subset=self.judge)
        lines = dict(self.curves(runs[~runs["strategy"].isin(["local", "central"])]))
        if alone.empty or not lines:
            return []
        models = [part for _, part in self.references(alone)]
        best = min(models, key=lambda part: part[self.validation].mean()) if self.ranked else models[0]
        joined = [
            {eps: self._scores(part) for eps, part in line.groupby("epsilon")} for line in lines.values()
        ]
        sign = 1 if BUILT_IN[self.judge].best == "lower" else -1
        rows = (
            [
                "all clients" if client is None else client,
                number(own.mean()),
                *(_smallest_epsilon(own, line, client, sign) for line in joined),
            ]
            for client, own in self._scores(best).items()
        )
        return [["client", f"{self.judge_name} alone", *(name or "epsilon" for name in lines)], *rows]

    def _scores(self, runs: pd.DataFrame) -> dict[str | None, pd.Series]:
        clients = pd.DataFrame(
            [{name: own.get(self.judge) for name, own in run.items()} for run in runs["by_client"]],
            dtype=float,
        )
        scores = {None: runs[self.judge], **dict(clients.items())}
        return {name: own.dropna() for name, own in scores.items() if own.notna().any()}


def _default_metric(table: pd.DataFrame) -> str:
    """Errors are taken on failed assets alone, so where some are running, a gloomy model would win them."""
    complete = table.dropna(axis=1).columns
    if "crps" in complete and any(own.get("running") for run in table["by_client"] for own in run.values()):
        return "crps"
    return "fraction_rmse" if "fraction_rmse" in complete else "rmse"


def _half_interval(scores: pd.Series) -> float:
    """Half the 95% confidence interval of the mean, or NaN for one run."""
    return stdtrit(len(scores) - 1, 0.975) * scores.sem()


def _smallest_epsilon(
    alone: pd.Series, line: dict[Any, dict[str | None, pd.Series]], client: str | None, sign: int
) -> str:
    # Under privacy, a holdout may set none of a small client's assets aside.
    joined = {epsilon: scores[client] for epsilon, scores in line.items() if client in scores}
    for epsilon, scores in joined.items():
        if (gain := sign * (alone.mean() - scores.mean())) > 0:
            is_clear = gain > math.hypot(_half_interval(alone), _half_interval(scores))
            name = "only without privacy" if epsilon == math.inf else f"{epsilon:g}"
            return name if is_clear else f"{name}, perhaps by chance"
    return "none" if joined else "not scored"


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
