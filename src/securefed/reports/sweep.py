"""The figure of a metric against epsilon."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from securefed.reports.comparison import Comparison
from securefed.reports.figures import COLOURS, literal, panels

DASHES = ("--", ":", "-.")
GREYS = ("#000000", "#777777", "#8c564b", "#6a3d9a")
LINE = 42  # characters of a title or a label


def epsilon_figure(sweeps: Sequence[tuple[str, Comparison]]) -> Figure:
    """A panel for each fleet of the `sweeps`, which are pairs of a title and a comparison."""
    fleets = [(title, comparison, *fleet) for title, comparison in sweeps for fleet in comparison.fleets()]
    figure, axes = panels(len(fleets), columns=3, size=(6.4, 4) if len(fleets) == 1 else (4.6, 3.8))
    # A label has one style in all panels, since they share the legend.
    colours, greys = cycle(COLOURS), zip(cycle(DASHES), cycle(GREYS))
    curve_styles = defaultdict[str, str](lambda: next(colours))
    reference_styles = defaultdict[str, tuple[str, str]](lambda: next(greys))
    for (title, comparison, name, runs, baselines), panel in zip(fleets, axes, strict=True):
        places = _places(comparison.runs["epsilon"])
        for label, curve in comparison.curves(runs):
            if curve[comparison.metric].notna().any():
                label = literal(label or curve["strategy"].iloc[0])
                _draw_curve(panel, comparison, curve, places, label, curve_styles[label])
        for label, rows in comparison.references(baselines.dropna(subset=comparison.metric)):
            dash, grey = reference_styles[label]
            panel.axhline(
                comparison.spread(rows)[0], linestyle=dash, color=grey, linewidth=1, label=literal(label)
            )
        if isinstance(comparison.best, float):
            panel.axhline(comparison.best, color="#bbbbbb", linewidth=3, zorder=0, label="target")
        heading = name if len(sweeps) == 1 else ", ".join(filter(None, (title, name)))
        panel.set(
            title=literal(fill(heading, LINE)), xscale="log", xlabel="epsilon (smaller is more private)"
        )
        quantity = fill(f"{comparison.metric_name} on {runs['scored_on'].iloc[0]} assets", LINE)
        panel.set_ylabel(
            literal(f"{quantity}\n({comparison.direction})" if comparison.direction else quantity)
        )
        panel.set_xticks(list(places.values()), [f"{epsilon:g}".replace("inf", "∞") for epsilon in places])
        panel.set_xticks([], minor=True)
    lines = {line.get_label(): line for panel in axes for line in panel.get_legend_handles_labels()[0]}
    figure.legend(
        handles=lines.values(),
        loc="outside lower center",
        ncols=4 if len(fleets) == 1 else 5,
        frameon=False,
        fontsize="small",
    )
    if len(sweeps) == 1:
        figure.suptitle(literal(sweeps[0][0]))
    return figure


def _places(epsilons: pd.Series) -> dict[float, float]:
    """Infinity stands apart, one step to the right of the largest epsilon."""
    beyond = 3 * max(set(epsilons) - {math.inf}, default=1)
    return {epsilon: min(epsilon, beyond) for epsilon in sorted(set(epsilons))}


def _draw_curve(
    panel: Axes,
    comparison: Comparison,
    runs: pd.DataFrame,
    places: dict[float, float],
    label: str,
    colour: str,
) -> None:
    points = np.array([(epsilon, *comparison.spread(rows)) for epsilon, rows in runs.groupby("epsilon")])
    epsilons, means, halves = points.T
    x, finite = np.array([places[epsilon] for epsilon in epsilons]), np.isfinite(epsilons)
    panel.plot(x[finite], means[finite], "o-", color=colour, label=label)
    panel.fill_between(x, means - halves, means + halves, where=finite, color=colour, alpha=0.18, linewidth=0)
    panel.errorbar(x, means, halves, fmt="o", color=colour, linewidth=0.8)
