"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer
from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from securefed.experiments.result import Result

# The metrics that fit a terminal: the errors for each target, and the others without and with running assets
ERRORS = {
    "rul": ("rmse", "rmse_capped", "mae", "score", "assets"),
    "fraction": ("fraction_rmse", "fraction_loss", "rmse", "mae", "assets"),
}
SURVIVAL = ("crps", "concordance", "coverage", "width", "warning_time")
CENSORED = ("crps", "concordance", "auc", "expected_over_real", "coverage", "running")
MOST_VERDICTS = 12


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for index, heading in enumerate(header):
        # Rich would otherwise narrow all columns alike, and break a long word of a heading.
        longest = max(map(len, heading.split()), default=0)
        table.add_column(heading, justify="right" if index else "left", overflow="fold", min_width=longest)
    for row in rows:
        table.add_row(*row)
    typer.echo(title)
    Console(markup=False, emoji=False, highlight=False).print(table)


def show_result(result: Result) -> None:
    """Print a run's metrics and notes. The verdict and the warnings come last, where they stay in view."""
    from securefed.reports.notes import group_notes
    from securefed.reports.scores import evidence_table, metric_tables, scored_on
    from securefed.rul.evidence import headline

    summary = result.summary()
    title = f"{summary['title']}: {summary['model']}, {summary['strategy']}"
    scores = (own for own in (result.metrics, result.validation) if own)
    has_running = any(group["running"] for own in scores for group in own["groups"].values())
    survival = metric_tables(summary, CENSORED if has_running else SURVIVAL)
    for kind, table in metric_tables(summary, ERRORS[result.plan.training.target]).items():
        show_table(f"{title}, on the {kind}", *table)
        show_table("The forecasts, on the same assets", *survival[kind])
    for group in group_notes((own for own in result.notes if own not in result.warnings), result.predictors):
        typer.echo(group.line)
    typer.echo(result.protection)
    if result.evidence:
        typer.echo(f"\n{scored_on(result.evidence)}")
        if len(result.evidence) <= MOST_VERDICTS:
            show_table(
                "The error (CRPS) of each model, where less is better", *evidence_table(result.evidence)
            )
        typer.secho(headline(result.evidence), bold=True)
    for warning in result.warnings:
        typer.secho(f"warning: {warning}", fg="red")
    typer.echo(f"Report: {result.folder}/report.html")
