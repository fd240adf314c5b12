"""What a sweep's table of runs says: the best settings, their spread, and when joining pays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from securefed.reports.page import METRIC_NAMES, number

ALONE = "training alone"


class Comparison:
    """Fleet options get a panel each and curve options a line. Tuned options compete on validation assets."""

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        fleet_options: list[str],
        curve_options: list[str],
        tuned_options: list[str],
        own_metrics: Sequence[str] = (),
    ) -> None:
        self.own_metrics = [name for name in own_metrics if name in table]
        self.fleet_options, self.curve_options, self.tuned_options = (
            fleet_options,
            curve_options,
            tuned_options,
        )
        self.options = [*fleet_options, *curve_options, *tuned_options]
        by_fraction = "fraction_rmse" in table and table["fraction_rmse"].notna().all()
        self.metric = "fraction_rmse" if by_fraction else "rmse"
        self.metric_name = METRIC_NAMES[self.metric]
        self.validation = f"validation_{self.metric}"
        self.baselines = table[table["baseline"].notna()]
        self.runs = table[table["baseline"].isna()].drop(columns="zero_noise", errors="ignore")
        self.ranked = self.validation in table
        if self.ranked:
            score = self._grouped(self.runs, ["epsilon", *self.options])[self.validation].transform("mean")
            rivals = self._grouped(self.runs.assign(score=score), ["epsilon", *fleet_options])
            self.runs = self.runs.assign(rank=rivals["score"].rank(method="dense").astype("Int64"))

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
        """The mean over runs, and half its 95% confidence interval (zero for one run)."""
        scores = runs[self.metric]
        return scores.mean(), _half_interval(scores) if len(scores) > 1 else 0.0

    def overview(self) -> list[list[str]]:
        """A header, then a row for each setting and baseline."""

        def row(epsilon: str, name: str, runs: pd.DataFrame) -> list[str]:
            mean, half = self.spread(runs)
            cells = [epsilon, name, number(mean), f"±{half:.2g}" if half else "", str(len(runs))]
            cells += [number(runs[name].mean(skipna=False)) for name in self.own_metrics]
            if self.ranked:
                cells += [
                    number(runs[self.validation].mean()),
                    str(runs["rank"].iloc[0]) if "rank" in runs else "",
                ]
            return cells

        header = [
            "epsilon",
            "setting",
            self.metric_name,
            "95%",
            "runs",
            *self.own_metrics,
            *(["validation", "rank"] * self.ranked),
        ]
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
        alone = baselines[baselines["baseline"] == ALONE]
        lines = dict(self.curves(runs[~runs["strategy"].isin(["local", "central"])]))
        if alone.empty or not lines:
            return []
        models = [part for _, part in self.references(alone)]
        best = min(models, key=lambda part: part[self.validation].mean()) if self.ranked else models[0]
        joined = [
            {eps: self._scores(part) for eps, part in line.groupby("epsilon")} for line in lines.values()
        ]
        rows = (
            [
                "all clients" if client is None else client,
                number(own.mean()),
                *(_smallest_epsilon(own, line, client) for line in joined),
            ]
            for client, own in self._scores(best).items()
        )
        return [["client", f"{self.metric_name} alone", *(name or "epsilon" for name in lines)], *rows]

    def _scores(self, runs: pd.DataFrame) -> dict[str | None, pd.Series]:
        clients = pd.DataFrame(
            [{name: own[self.metric] for name, own in run.items()} for run in runs["by_client"]]
        )
        return {None: runs[self.metric], **dict(clients.items())}


def _half_interval(scores: pd.Series) -> float:
    """Half the 95% confidence interval of the mean, or NaN for one run."""
    return stdtrit(len(scores) - 1, 0.975) * scores.sem()


def _smallest_epsilon(
    alone: pd.Series, line: dict[Any, dict[str | None, pd.Series]], client: str | None
) -> str:
    # Under privacy, a holdout may set none of a small client's assets aside.
    joined = {epsilon: scores[client] for epsilon, scores in line.items() if client in scores}
    for epsilon, scores in joined.items():
        if (gain := alone.mean() - scores.mean()) > 0:
            is_clear = gain > math.hypot(_half_interval(alone), _half_interval(scores))
            name = "only without privacy" if epsilon == math.inf else f"{epsilon:g}"
            return name if is_clear else f"{name}, perhaps by chance"
    return "none" if joined else "not scored"


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
