"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer
from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from securefed.experiments.result import Result


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, heading in enumerate(header):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    typer.echo(title)
    Console(markup=False, emoji=False, highlight=False).print(table)


def show_result(result: "Result") -> None:
    from securefed.reports.page import METRIC_NAMES, number

    summary = result.summary()
    title = f"{summary['title']}: {summary['model']}, {summary['strategy']}"
    for kind, metrics in (("test assets", result.metrics), ("held-out training assets", result.validation)):
        if metrics:
            keys = list(next(iter(metrics["groups"].values())))
            if "fraction_rmse" in keys:  # all seven columns would not fit a terminal
                keys = ["fraction_rmse", "fraction_loss", "rmse", "mae", "assets"]
            named = [*metrics["groups"].items(), ("mean", metrics["mean"])]
            rows = ([name, *(number(own[key]) if key in own else "" for key in keys)] for name, own in named)
            show_table(f"{title}, on the {kind}", ["", *(METRIC_NAMES.get(key, key) for key in keys)], rows)
    for fleet_note in result.notes:
        typer.echo(fleet_note)
    typer.echo(result.protection)
    typer.echo(f"Report: {result.folder}/report.html")
