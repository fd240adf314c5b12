"""The report of one run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from securefed.reports.figures import COLOURS, literal, panels
from securefed.reports.html import render
from securefed.reports.notes import group_notes
from securefed.reports.scores import evidence_table, metric_tables, scored_on
from securefed.rul.alarms import FALSE_ALARMS, warning_curve
from securefed.rul.evidence import headline
from securefed.rul.intervals import LEVEL
from securefed.rul.plan import Plan
from securefed.rul.survival import interval_calibration, risk_calibration
from securefed.rul.targets import label_cap

MOST_ASSETS = 6  # with a figure each
MOST_POINTS, MOST_MARKS, MOST_CURVES, MOST_FEATURES = 2000, 30, 50, 15  # in one figure
MOST_COLUMNS = 8  # of groups of clients; there are more metrics than that
SIZE = (3.7, 2.9)  # inches. Each figure has one panel, so that a narrow page can stack them.


def run_report(
    summary: dict[str, Any],
    plan: Plan,
    scored: Mapping[str, pd.DataFrame],
    curves: dict[str, dict[str, list[float]]],
) -> str:
    """The HTML page of one run.

    Args:
        summary: the content of result.json.
        plan: the resolved plan.
        scored: by client, the predictions on its scored assets, as `Predictor.table` gives them.
        curves: each client's losses by round, for each kind of loss.
    """
    figures: dict[str, list[Figure]] = {
        "curves": _learning_curves(curves),
        "importance": _importance(summary["importance"]) if summary["importance"] else [],
    }
    if scored:
        rows = pd.concat(scored.values(), ignore_index=True)
        figures |= {
            "calibration": _calibration(plan, rows) + _against_truth(plan, rows),
            "bands": _bands(plan, scored),
            "warning": _warning_time(plan, rows),
        }
    for figure in (figure for own in figures.values() for figure in own if summary["simulated"]):
        figure.suptitle("simulated data", x=0.99, ha="right", fontsize="small", color="grey")
    clients, evidence = {member.name for member in plan.clients}, summary["evidence"]
    return render(
        "run.html",
        run=summary,
        headline=headline(evidence) if evidence else None,
        scored_on=scored_on(evidence),
        evidence=evidence_table(evidence),
        warnings=group_notes(summary["warnings"], clients),
        notes=group_notes((note for note in summary["notes"] if note not in summary["warnings"]), clients),
        tables={
            kind: table.transposed() if len(table.rows) <= MOST_COLUMNS else table
            for kind, table in metric_tables(summary).items()
        },
        figures=figures,
        has_running=any(
            rows["truth"].isna().groupby([rows["asset"], rows["life"]]).all().any()
            for rows in scored.values()
        ),
        cap=f"{label_cap(plan):,g}",
        level=f"{LEVEL:.0%}",
        plan=plan.to_toml(),
    )


def _figure(title: str, xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure, (panel,) = panels(1, size=SIZE)
    figure.set_label(title)  # the image's text for those who cannot see it
    panel.set_title(literal(title), fontsize="medium")
    panel.set(xlabel=xlabel, ylabel=ylabel)
    panel.locator_params(nbins=5)
    return figure, panel


def _short(name: str) -> str:
    """Both ends of a long name, since either may tell it from others."""
    return name if len(name) <= 32 else f"{name[:15]}…{name[-16:]}"


def _calibration(plan: Plan, rows: pd.DataFrame) -> list[Figure]:
    figures = []
    for title, table in (
        (f"Failures within {label_cap(plan):,g}", risk_calibration(plan, rows)),
        ("Truths inside an interval", interval_calibration(plan, rows)),
    ):
        if not table.empty:
            figure, panel = _figure(title, "predicted", "observed")
            panel.axline((0, 0), slope=1, color="grey", linewidth=0.8)
            panel.plot(table["predicted"], table["observed"], "o-", markersize=4)
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_formatter(PercentFormatter(1))
            figures.append(figure)
    return figures


def _against_truth(plan: Plan, rows: pd.DataFrame) -> list[Figure]:
    known = np.flatnonzero(rows["truth"].notna())
    if not len(known):
        return []
    rows = rows.iloc[known[:: -(-len(known) // MOST_POINTS)]]
    figure, panel = _figure("Assets that failed", "true RUL, capped", "predicted RUL")
    panel.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    panel.plot(rows["truth"].clip(upper=label_cap(plan)), rows["rul"], ".", markersize=3, alpha=0.5)
    return [figure]


def _bands(plan: Plan, scored: Mapping[str, pd.DataFrame]) -> list[Figure]:
    """Each client's assets that were followed closest to their failure: chosen by truth, not by error."""
    figures = []
    for client, rows in list(scored.items())[:MOST_ASSETS]:
        nearest = rows["truth"].groupby(rows["asset"], sort=False).min().sort_values(kind="stable")
        for asset in nearest.index[: max(1, MOST_ASSETS // len(scored))]:
            figures.append(
                _band(plan, f"{_short(client)}\n{_short(f'asset {asset}')}", rows[rows["asset"] == asset])
            )
    figures[0].axes[0].legend(frameon=False, fontsize="small", loc="lower left")
    return figures


def _band(plan: Plan, title: str, rows: pd.DataFrame) -> Figure:
    figure, panel = _figure(title, "age", "RUL")
    rows = rows[rows["life"] == rows["life"].iloc[rows["truth"].fillna(np.inf).argmin()]]
    failure = (rows["truth"] + rows["age"]).max()
    rows = rows.iloc[::-1].iloc[:: -(-len(rows) // MOST_POINTS)]
    age, low, high = (rows[name].to_numpy(float) for name in ("age", "low", "high"))
    # Between rows that lie far apart nothing was predicted, so the rows themselves are marked.
    panel.plot(age, rows["rul"], ".-" if len(rows) <= MOST_MARKS else "-", label="predicted")
    if not np.isnan(low).all():
        panel.fill_between(age, low, high, color=COLOURS[0], alpha=0.2, lw=0, label=f"{LEVEL:.0%} interval")
    if not np.isnan(failure):
        # The truth bends at the cap, which may lie between two rows.
        ages = np.clip([age.min(), failure - label_cap(plan), age.max()], age.min(), age.max())
        truth = np.minimum(failure - ages, label_cap(plan))
        panel.plot(ages, truth, "--", color=COLOURS[1], label="true, capped")
    panel.set_ylim(bottom=0)
    return figure


def _warning_time(plan: Plan, rows: pd.DataFrame) -> list[Figure]:
    if (curve := warning_curve(plan, rows)).empty:
        return []
    figure, panel = _figure("As the threshold rises", "assets with a false alarm", "mean warning time")
    panel.axvline(FALSE_ALARMS, color="grey", linewidth=0.8)
    panel.plot(curve["false_alarms"], curve["warning_time"])
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.set_ylim(bottom=0)
    return [figure]


def _learning_curves(curves: dict[str, dict[str, list[float]]]) -> list[Figure]:
    figures = []
    for kind in dict.fromkeys(kind for own in curves.values() for kind in own):
        figure, panel = _figure(f"{kind.capitalize()} loss", "round", "loss")
        # A loss that came from a secure sum is the same at every client, and is drawn once.
        owners = {np.array(own[kind]).tobytes(): name for name, own in curves.items() if kind in own}
        names = list(owners.values())[:MOST_CURVES]
        for name in names:
            losses = pd.Series(curves[name][kind], dtype=float).dropna()
            panel.plot(losses.index + 1, losses, linewidth=1.2)
        if 1 < len(names) <= len(COLOURS):
            panel.legend([literal(_short(name)) for name in names], frameon=False, fontsize="small")
        figures.append(figure)
    return figures


def _importance(features: list[dict[str, Any]]) -> list[Figure]:
    figures = []
    for key, label in (("gain", "share of the gain"), ("splits", "splits")):
        figure, panel = _figure(f"By {key}", label, "")
        top = pd.DataFrame(features).nlargest(MOST_FEATURES, key)[::-1]
        panel.barh(range(len(top)), top[key], tick_label=[literal(_short(name)) for name in top["feature"]])
        panel.tick_params("y", labelsize="x-small")
        figures.append(figure)
    return figures
