"""The report of an audit."""

from collections import defaultdict
from typing import Any

from matplotlib.figure import Figure

from securefed.reports.figures import COLOURS, literal, panels
from securefed.reports.html import render

TITLES = {
    "plain": "from a plain upload",
    "mask": "from a masked upload",
    "ckks": "from a ckks upload",
    "sums": "from the sum, with a client",
}


def audit_report(summary: dict[str, Any]) -> str:
    """`summary` is the content of audit.json."""
    pictures = summary["pictures"]
    fields: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    counts: dict[str, int] = defaultdict(int)
    for row in summary["inventory"]:
        fields[row["message"]][row["class"]].append(row["field"])
        counts[row["message"]] = max(counts[row["message"]], row["count"])
    return render(
        "audit.html",
        audit=summary,
        fields=fields,
        counts=counts,
        readings=_readings(pictures["readings"]) if "readings" in pictures else None,
        update=_update(pictures["update"]) if "update" in pictures else None,
    )


def _readings(picture: dict[str, Any]) -> Figure:
    figure, axes = panels(len(picture["seen"]))
    for (name, guess), panel in zip(picture["seen"].items(), axes, strict=True):
        panel.plot(picture["age"], picture["truth"], color="grey", linewidth=1.2, label="true")
        panel.plot(picture["age"], guess, color=COLOURS[1], linewidth=1.2, label="reconstructed")
        panel.set(title=TITLES[name], xlabel="age")
        panel.sharey(axes[0])
        panel.locator_params(nbins=4)
    axes[0].set_ylabel(literal(f"{picture['sensor'][:30]}, in units of its noise"))
    axes[0].legend(frameon=False)
    return figure


def _update(picture: dict[str, Any]) -> Figure:
    drawn = {"the true update": picture["truth"]}
    drawn |= {f"its upload under {scheme}": values for scheme, values in picture["seen"].items()}
    figure, axes = panels(len(drawn), size=(2.9, 2.4))
    for (title, values), panel in zip(drawn.items(), axes, strict=True):
        panel.plot(values, color="grey" if panel is axes[0] else COLOURS[0], linewidth=0.8)
        panel.set(title=title, xlabel="entry")
        panel.locator_params(nbins=4)
    return figure
