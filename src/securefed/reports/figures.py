"""What the figures of all reports have in common."""

import io
import threading

from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # colour-blind safe
_DRAWING = threading.Lock()  # all of matplotlib's figures share one formula parser


def literal(text: str) -> str:
    """A user's text for a figure, where a pair of dollar signs would start a formula."""
    return text.replace("$", r"\$")


def panels(
    count: int, *, columns: int = 4, size: tuple[float, float] = (2.9, 2.7)
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, in rows of `columns`. `size` is a panel's width and height in inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_prop_cycle(color=COLOURS)
    return figure, axes


def image(figure: Figure, kind: str = "png") -> bytes:
    """The bytes of `figure` as a file of this `kind`, such as "png" or "svg"."""
    buffer = io.BytesIO()
    with _DRAWING:
        figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()
