"""The figure of accuracy against epsilon."""

import math
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from securefed.reports.comparison import Comparison
from securefed.reports.page import literal, panels

DASHES = ("--", ":", "-.")
GREYS = ("#000000", "#777777", "#8c564b", "#6a3d9a")


def epsilon_figure(comparison: Comparison, title: str) -> Figure:
    """A panel for each fleet of the `comparison`, with its curves and its reference lines."""
    fleets = list(comparison.fleets())
    figure, axes = panels(len(fleets), columns=3, size=(6.4, 4) if len(fleets) == 1 else (4.2, 3.6))
    finite = sorted(set(comparison.runs["epsilon"]) - {math.inf})
    # Infinity stands apart, one step to the right of the largest epsilon.
    places = {epsilon: epsilon for epsilon in finite}
    if math.inf in comparison.runs["epsilon"].to_numpy():
        places[math.inf] = 3 * max(finite, default=1)
    for (name, runs, baselines), panel in zip(fleets, axes, strict=True):
        for label, curve in comparison.curves(runs):
            _draw_curve(panel, comparison, curve, places, literal(label or curve["strategy"].iloc[0]))
        for (label, rows), dash, grey in zip(comparison.references(baselines), cycle(DASHES), cycle(GREYS)):
            panel.axhline(
                comparison.spread(rows)[0], linestyle=dash, color=grey, linewidth=1, label=literal(label)
            )
        panel.set(title=name, xscale="log", xlabel="epsilon (smaller is more private)")
        panel.set_ylabel(f"{comparison.metric_name} on {runs['scored_on'].iloc[0]} assets")
        panel.set_xticks(list(places.values()), [f"{epsilon:g}".replace("inf", "∞") for epsilon in places])
        panel.set_xticks([], minor=True)
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    figure.suptitle(literal(title))
    return figure


def _draw_curve(
    panel: Axes, comparison: Comparison, runs: pd.DataFrame, places: dict[float, float], label: str
) -> None:
    points = np.array([(epsilon, *comparison.spread(rows)) for epsilon, rows in runs.groupby("epsilon")])
    epsilons, means, halves = points.T
    x, finite = np.array([places[epsilon] for epsilon in epsilons]), np.isfinite(epsilons)
    (line,) = panel.plot(x[finite], means[finite], "o-", label=label)
    panel.fill_between(
        x, means - halves, means + halves, where=finite, color=line.get_color(), alpha=0.18, linewidth=0
    )
    panel.errorbar(x, means, halves, fmt="o", color=line.get_color(), linewidth=0.8)
