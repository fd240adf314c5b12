"""`securefed sweep`."""

from typing import Annotated, Any

import typer

import securefed
from securefed.cli.options import DataOption, OutOption, as_list, new_folder, run_options
from securefed.cli.output import show_table


@run_options(lists=True)
def sweep(
    federation: Annotated[
        str, typer.Argument(help="turbofan, mosfet-sim, mosfet-nasa, a plan file, or a sweep's folder.")
    ],
    data: DataOption = None,
    out: OutOption = None,
    seeds: Annotated[int, typer.Option(help="Runs of each setting.")] = 3,
    sample: Annotated[int | None, typer.Option(help="Try only this many settings, at random.")] = None,
    jobs: Annotated[int | None, typer.Option(help="Runs at a time. By default one a core.")] = None,
    baselines: Annotated[
        bool, typer.Option(help="Also train alone, without privacy and without noise.")
    ] = True,
    metric: Annotated[str | None, typer.Option(help="What to draw, such as rmse, crps or coverage.")] = None,
    **options: Any,
) -> None:
    """Draw accuracy against epsilon. Options take lists, as in --epsilon 1,3,8,inf.

    Give the same --out again to go on after an interruption. To draw a finished sweep for another
    --metric, give its folder in place of the federation.
    """
    from securefed.experiments.sweep_folder import is_sweep

    lists: dict[str, Any] = {name: as_list(name, text) for name, text in options.items() if text is not None}
    if not is_sweep(federation):
        out = out or new_folder(federation, "-sweep")
    try:
        table = securefed.sweep(
            federation,
            data=data,
            out=out,
            seeds=seeds,
            sample=sample,
            jobs=jobs,
            baselines=baselines,
            metric=metric,
            progress=True,
            **lists,
        )
    except KeyboardInterrupt:
        if out:
            typer.echo(f"The runs that finished are saved: give --out {out} to go on.", err=True)
        raise
    overview = table.attrs["overview"]
    show_table(table.attrs["title"], overview[0], overview[1:])
    typer.echo(f"Report: {out or federation}/report.html")
