"""`securefed audit`."""

from pathlib import Path
from typing import Annotated

import typer

DATA_HELP = "In place of the run's own data: a public data set's folder, or a plan file with paths."
MODEL_HELP = "The run's own model, as package.module:factory. The simulations need it."
SITE_HELP = "A client's own folder, to compare with the transcript. May be repeated."


def audit(
    run_dir: Annotated[Path, typer.Argument(help="A run's folder, or a deployed coordinator's.")],
    data: Annotated[Path | None, typer.Option(help=DATA_HELP)] = None,
    model: Annotated[str | None, typer.Option(help=MODEL_HELP)] = None,
    site: Annotated[list[Path] | None, typer.Option(help=SITE_HELP)] = None,
    simulate: Annotated[bool, typer.Option(help="Run the plan again to measure leakage and noise.")] = True,
    out: Annotated[Path | None, typer.Option(help="The folder for the two files, if not RUN_DIR.")] = None,
) -> None:
    """Show what the coordinator sees. Writes audit.json and audit.html, and exits with 1 on a finding."""
    from securefed.audit import review

    found = review.audit(
        run_dir, data=data, model=model, sites=site or (), simulate=simulate, out=out, progress=True
    )
    for check in found.summary["checks"]:
        if check["status"] != "not promised":
            typer.echo(f"{check['status']:<12} {check['promise']}")
        if check["status"] in ("failed", "not checked"):
            typer.echo(f"{'':<12} {check['detail']}")
    for exposure in found.exposures:
        typer.echo(f"\nExposure: {exposure['name']}. {exposure['text']}")
    typer.echo(f"\n{found.verdict}")
    if found.page:
        typer.echo(f"Report: {found.page}")
    raise typer.Exit(1 if found.findings else 0)
