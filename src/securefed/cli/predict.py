"""`securefed predict`."""

from pathlib import Path
from typing import Annotated

import typer

import securefed
from securefed.cli.options import OwnModelOption

BESIDE = ", unless it lies beside FILE under its name in training."


def predict(
    run_dir: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    file: Annotated[Path, typer.Argument(help="Each asset's history so far: a table, or a folder of them.")],
    client: Annotated[str | None, typer.Option(help="Whose model, when each client has its own.")] = None,
    model: OwnModelOption = None,
    every_row: Annotated[bool, typer.Option("--every-row", help="Not only each asset's last row.")] = False,
    level: Annotated[float, typer.Option(help="The chance that the life lies from low to high.")] = 0.8,
    within: Annotated[
        float | None, typer.Option(help="Add risk, the chance of failing within this time.")
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Add a column with each row's problem.")] = False,
    whole_histories: Annotated[
        bool, typer.Option("--whole-histories", help="Vouch that each record starts when its asset was new.")
    ] = False,
    report: Annotated[Path | None, typer.Option(help="Also write the fleet page to this .html file.")] = None,
    failures: Annotated[Path | None, typer.Option(help=f"The table of failures{BESIDE}")] = None,
    repairs: Annotated[Path | None, typer.Option(help=f"The table of repairs{BESIDE}")] = None,
    attributes: Annotated[Path | None, typer.Option(help=f"The table of attributes{BESIDE}")] = None,
    events: Annotated[Path | None, typer.Option(help=f"The table of events{BESIDE}")] = None,
) -> None:
    """Print asset,time,rul,low,high as CSV for each asset's last row.

    Where a record cannot bear a prediction, its numbers are empty, the cause is printed, and the exit code
    is 1.
    """
    from securefed.reports.tables import to_csv
    from securefed.rul.predictor import describe_problems

    predictor = securefed.load(run_dir, client, model=model)
    if predictor.plan.data.simulated:
        typer.echo("This model was trained on simulated data.", err=True)
    rows = predictor.predict(
        file,
        every_row,
        level,
        within,
        explain=True,
        whole_histories=whole_histories,
        failures=failures,
        repairs=repairs,
        attributes=attributes,
        events=events,
        report=report,
    )
    typer.echo(to_csv(rows if explain else rows.drop(columns="problem")), nl=False)
    for line in describe_problems(rows):
        typer.echo(f"warning: {line}", err=True)
    if report:
        typer.echo(f"Wrote {report}.", err=True)
    if rows["rul"].isna().any():
        raise typer.Exit(1)
