"""Self-contained pages: no script, and nothing fetched."""

import base64
import io
import threading
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from securefed.rul.metrics import BUILT_IN

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # colour-blind safe
METRIC_NAMES = {name: meaning.label for name, meaning in BUILT_IN.items()}
_DRAWING = threading.Lock()  # all of matplotlib's figures share one formula parser


def number(value: float) -> str:
    """`value` for a table: whole if it is an integer or has four to nine digits, else to four digits."""
    if isinstance(value, int) or 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.4g}"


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


def render(template: str, **values: Any) -> str:
    """The page that the named `template` makes of `values`, whose text is escaped."""
    environment = Environment(
        loader=PackageLoader("securefed.reports"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["number"] = number
    environment.filters["embedded"] = lambda figure: (
        "data:image/png;base64," + base64.b64encode(image(figure)).decode()
    )
    return environment.get_template(template).render(metric_names=METRIC_NAMES, **values)
