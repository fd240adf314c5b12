"""The options that `run` and `sweep` share. Those of the plan come from its settings."""

import inspect
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from securefed.errors import InputError
from securefed.learning.settings import Privacy
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.signed import Signable
from securefed.rul.training import Training

FederationArgument = Annotated[str, typer.Argument(help="turbofan, mosfet-sim, mosfet-nasa or a plan file.")]
DataOption = Annotated[Path | None, typer.Option(help="Folder or zip with the public data set.")]
OutOption = Annotated[Path | None, typer.Option(help="Folder to write. By default a new one under runs/.")]
OwnModelOption = Annotated[
    str | None, typer.Option(help="Your copy of the plan's own model, as package.module:factory.")
]
NoEvidenceOption = Annotated[
    bool, typer.Option("--no-evidence", help="Do not train each site alone to see whether joining paid.")
]


def _options_of(table: type[Signable]) -> dict[str, tuple[type, str]]:
    """The type and the help of each setting in a table of the plan."""
    options = {}
    for name, field in table.model_fields.items():
        if field.description is None:  # only a plan has it
            continue
        kinds: tuple[Any, ...] = get_args(field.annotation) or (field.annotation,)
        kind, text = kinds[0], field.description
        if isinstance(kind, str):
            kind, text = str, f"{text} One of {', '.join(kinds)}."
        # The defaults of training depend on the model.
        if table is not Training and not field.is_required() and field.default:
            text += f" Default {field.default}."
        options["aggregation" if name == "scheme" else name] = kind, text
    return options


PANELS: dict[str, dict[str, tuple[type, str]]] = {
    "Training": _options_of(Training),
    "Privacy": _options_of(Privacy),
    "Aggregation": _options_of(Aggregation),
    "Simulation": {
        "subset": (str, "One turbofan subset, such as FD001."),
        "devices": (int, "Devices in mosfet-sim. Default 34."),
        "clients": (int, "Split the assets among this many simulated clients."),
        "split": (str, "balanced (default) or dtw."),
        "censor": (float, "Cut the training records at this age, as if the assets still ran."),
        "holdout": (float, "Share of the training assets to set aside and score."),
    },
}
TYPES = {name: kind for panel in PANELS.values() for name, (kind, _) in panel.items()}


def run_options(*, lists: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show typer these options in place of a command's `**options`."""

    def declare(command: Callable[..., None]) -> Callable[..., None]:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        for panel, options in PANELS.items():
            for name, (kind, text) in options.items():
                flag = "--" + name.replace("_", "-")
                if kind is bool:
                    flag += f"/--no-{flag[2:]}"
                shown: Any = str if lists and kind is not bool else kind
                annotation = Annotated[shown | None, typer.Option(flag, help=text, rich_help_panel=panel)]
                parameters.append(
                    inspect.Parameter(
                        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                    )
                )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return declare


def as_list(name: str, text: str | bool) -> list[Any]:
    """The values of the option `name`, from text with commas between them."""
    if isinstance(text, bool):
        return [text]
    try:
        return [TYPES[name](item.strip()) for item in text.split(",")]
    except ValueError:
        raise InputError(
            f"--{name.replace('_', '-')} takes numbers with commas between, not {text!r}"
        ) from None


def new_folder(federation: str, suffix: str = "") -> Path:
    """The first numbered folder under runs/ that does not exist yet."""
    folders = (Path("runs", f"{Path(federation).stem}{suffix}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())
