"""`securefed init`."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

from securefed.errors import InputError

TIME, FAILURES, TABLES, FORM = "Time", "Failures", "Other tables", "The files' form"
SIDE = " Give one for each client, or one name for all."


def _option(meaning: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=meaning, rich_help_panel=panel, show_default=False)


def init(
    paths: Annotated[list[Path], typer.Argument(help="A file or a folder for each client.")],
    out: Annotated[Path, typer.Option(help="The plan file to write, which must be new.")] = Path("plan.toml"),
    asset: Annotated[str | None, _option("The column that names the asset.")] = None,
    regime: Annotated[list[str] | None, _option("A column that names the operating condition.")] = None,
    horizon: Annotated[float | None, _option("The longest remaining life worth telling apart.")] = None,
    epsilon: Annotated[float | None, _option("Turn differential privacy on, with this budget.")] = None,
    time: Annotated[str | None, _option("The column that orders an asset's rows.", TIME)] = None,
    stop: Annotated[str | None, _option("The column with the time until which a row holds.", TIME)] = None,
    count_rows: Annotated[bool, _option("Each row is one step of time.", TIME, "--count-rows")] = False,
    changes_only: Annotated[bool, _option("A row marks a change.", TIME, "--changes-only")] = False,
    time_unit: Annotated[
        str | None, _option("For timestamps: seconds, minutes, hours or days.", TIME)
    ] = None,
    time_scale: Annotated[
        list[str] | None, _option("One step of a client's time, as in plant-b=1/60.", TIME)
    ] = None,
    age: Annotated[str | None, _option("The column with an asset's age, or its first day.", TIME)] = None,
    whole_histories: Annotated[
        bool, _option("Each record starts when its asset was new.", TIME, "--whole-histories")
    ] = False,
    failed: Annotated[
        str | None,
        _option("The column that marks failures, or as in status=broken or 'capacity<=0.9'.", FAILURES),
    ] = None,
    repaired: Annotated[
        str | None, _option("The column that marks repairs, or as in action=replaced.", FAILURES)
    ] = None,
    ends_in_failure: Annotated[
        bool, _option("Every asset fails on its last row.", FAILURES, "--ends-in-failure")
    ] = False,
    downtime: Annotated[
        bool, _option("Marks after a failure's row are time out of service.", FAILURES, "--downtime")
    ] = False,
    component: Annotated[str | None, _option("The part whose failures and repairs count.", FAILURES)] = None,
    failures: Annotated[list[Path] | None, _option(f"A table of failures.{SIDE}", TABLES)] = None,
    repairs: Annotated[list[Path] | None, _option("A table of repairs and replacements.", TABLES)] = None,
    attributes: Annotated[list[Path] | None, _option("A table of the assets' attributes.", TABLES)] = None,
    events: Annotated[list[Path] | None, _option("A table of events, such as error codes.", TABLES)] = None,
    header: Annotated[
        str, _option("The columns of files without a header, as in unit,cycle,temp.", FORM)
    ] = "",
    long: Annotated[
        str, _option("The columns with a sensor's name and its reading, as in tag,value.", FORM)
    ] = "",
    missing: Annotated[
        list[str] | None, _option("A code for a missing reading, as in --missing=-999.", FORM)
    ] = None,
    decimal: Annotated[str | None, _option("The decimal mark, where numbers leave it open.", FORM)] = None,
    dates: Annotated[
        str | None, _option("day-first, month-first, a pattern such as %d%m%Y, or none.", FORM)
    ] = None,
) -> None:
    """Draft a plan from your own files. What you leave out is guessed, and a doubt names its option."""
    options = dict(locals())
    from securefed.rul.drafting.draft import draft_plan

    options |= {name: options[name].split(",") if options[name] else None for name in ("header", "long")}
    options |= {"missing": list(map(_code, missing or ())), "time_scale": dict(map(_scale, time_scale or ()))}
    draft = draft_plan(**options)
    typer.echo(f"Wrote {out}.")
    for note in draft.notes:
        typer.echo(f"- {note}")


def _code(text: str) -> float | str:
    try:
        return float(Fraction(text)) if "/" not in text else text
    except ValueError, OverflowError:
        return text


def _scale(text: str) -> tuple[str, float]:
    client, _, factor = text.rpartition("=")
    try:
        return client, float(Fraction(factor))
    except ValueError, ArithmeticError:
        raise InputError(
            f"--time-scale takes a client and a number, as in plant-b=1/60, not {text!r}"
        ) from None
