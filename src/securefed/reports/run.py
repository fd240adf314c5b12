"""The report of one run."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from securefed.reports.page import COLOURS, literal, panels, render

MOST_CLIENTS, MOST_POINTS = 8, 2000  # in one figure and one panel
MOST_FEATURES = 15


def run_report(
    summary: dict[str, Any], predictions: pd.DataFrame, curves: dict[str, dict[str, list[float]]], plan: str
) -> str:
    """The HTML page of one run.

    Args:
        summary: the content of result.json.
        predictions: a table with the columns client, asset, age, rul and truth.
        curves: each client's losses by round, for each kind of loss.
        plan: the text of plan.toml.
    """
    clients = [] if predictions.empty else list(predictions.groupby("client", sort=False))
    shown = clients[:MOST_CLIENTS]
    scored = [(name, rows.dropna(subset="truth")) for name, rows in shown if rows["truth"].notna().any()]
    figures = {
        "Learning curve": _learning_curves(curves) if any(curves.values()) else None,
        "Predicted against true RUL": _against_truth(scored) if scored else None,
        "Single assets": _trajectories(shown) if shown else None,
        "Feature importance": _importance(summary["importance"]) if summary.get("importance") else None,
    }
    for figure in filter(None, figures.values()):
        if summary["simulated"]:
            figure.suptitle("simulated data", x=0.99, ha="right", fontsize="small", color="grey")
    return render("run.html", run=summary, figures=figures, plan=plan, hidden=len(clients) - len(shown))


def _learning_curves(curves: dict[str, dict[str, list[float]]]) -> Figure:
    kinds = list(dict.fromkeys(kind for own in curves.values() for kind in own))
    figure, axes = panels(len(kinds), size=(5.8, 3))
    for kind, panel in zip(kinds, axes, strict=True):
        # A loss that came from a secure sum is the same at every client, and is drawn once.
        owners = {np.array(own[kind]).tobytes(): name for name, own in curves.items() if kind in own}
        names = list(owners.values())
        for name in names:
            losses = pd.Series(curves[name][kind]).dropna()
            panel.plot(losses.index + 1, losses, linewidth=1.2)
        panel.set(xlabel="round", ylabel=f"{kind} loss")
        if any(loss > 0 for name in names for loss in curves[name][kind]):
            panel.set(yscale="log")
        if 1 < len(names) <= len(COLOURS):
            panel.legend([literal(name) for name in names], frameon=False)
    return figure


def _importance(features: list[dict[str, Any]]) -> Figure:
    figure, axes = panels(2, size=(5.8, 3.6))
    for (key, label), panel in zip((("gain", "share of the gain"), ("splits", "splits")), axes, strict=True):
        top = pd.DataFrame(features).nlargest(MOST_FEATURES, key)[::-1]
        panel.barh(range(len(top)), top[key], tick_label=[literal(name[:50]) for name in top["feature"]])
        panel.set(xlabel=label)
    return figure


def _against_truth(clients: list[tuple[str, pd.DataFrame]]) -> Figure:
    figure, axes = panels(len(clients))
    for (name, rows), panel in zip(clients, axes, strict=True):
        rows = rows.iloc[:: -(-len(rows) // MOST_POINTS)]
        panel.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        panel.plot(rows["truth"], rows["rul"], ".", markersize=4, alpha=0.6)
        panel.set(title=literal(name), xlabel="true RUL", ylabel="predicted RUL")
        panel.locator_params(nbins=4)
    return figure


def _trajectories(clients: list[tuple[str, pd.DataFrame]]) -> Figure:
    """Each client's test asset that was followed closest to its failure: chosen by truth, not by error."""
    figure, axes = panels(len(clients))
    for (name, rows), panel in zip(clients, axes, strict=True):
        asset = rows.loc[rows["truth"].fillna(np.inf).idxmin(), "asset"]
        rows = rows[rows["asset"] == asset]
        panel.plot(rows["age"], rows["rul"], label="predicted")
        panel.plot(rows["age"], (rows["truth"] + rows["age"]).max() - rows["age"], "--", label="true")
        panel.set(title=literal(f"{name}, asset {asset}"[:40]), xlabel="age", ylabel="RUL")
        panel.locator_params(nbins=4)
    axes[0].legend(frameon=False)
    return figure
