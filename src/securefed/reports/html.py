"""Self-contained pages, which fetch nothing."""

import base64
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from securefed.rul.metrics import BUILT_IN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRIC_NAMES = {name: meaning.label for name, meaning in BUILT_IN.items()}


def number(value: float) -> str:
    """`value` for a table: whole if it is an integer or has four to nine digits, else to four digits."""
    if isinstance(value, int) or 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.4g}"


def _embedded(figure: Figure) -> str:
    from securefed.reports.figures import image  # matplotlib, which the fleet page does without

    return "data:image/png;base64," + base64.b64encode(image(figure)).decode()


def render(template: str, **values: Any) -> str:
    """The page that the named `template` makes of `values`, whose text is escaped."""
    environment = Environment(
        loader=PackageLoader("securefed.reports"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"number": number, "embedded": _embedded}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template(template).render(metric_names=METRIC_NAMES, **values)
