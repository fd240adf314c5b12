"""`securefed keygen`, `serve`, `join`, `status` and `ledger`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from securefed.cli.options import NoEvidenceOption, OwnModelOption
from securefed.cli.output import show_result
from securefed.errors import InputError

PlanArgument = Annotated[Path, typer.Argument(help="The plan that all parties share.")]
RunFolder = Annotated[
    Path | None,
    typer.Option(help="The run folder. By default one for this plan, under runs/ beside the key."),
]


def keygen(
    folder: Annotated[Path, typer.Argument(help="The party's own folder. Nothing in it is overwritten.")],
    coordinator: Annotated[
        bool, typer.Option("--coordinator", help="For the coordinator, not a site.")
    ] = False,
    name: Annotated[str | None, typer.Option(help="The site's name. By default the folder's.")] = None,
    address: Annotated[str | None, typer.Option(help="The coordinator's host:port.")] = None,
    train: Annotated[str | None, typer.Option(help="The site's training data: a file or a folder.")] = None,
    test: Annotated[str | None, typer.Option(help="The site's test data.")] = None,
    dataset: Annotated[
        str | None, typer.Option(help="A built-in data set. The site gets the client of its own name.")
    ] = None,
    cap: Annotated[
        float | None, typer.Option(help="The epsilon for all of the site's runs together. Default 8.")
    ] = None,
) -> None:
    """Make a key, and for a site its site file and ledger. Print the party's entry for the plan."""
    import tomli_w

    from securefed.deployment.keys import coordinator_key, site_key

    settings = _given(
        name=name,
        coordinator=address,
        data=_given(train=train, test=test, dataset=dataset) or None,
        policy=_given(epsilon=cap) or None,
    )
    if coordinator:
        if settings:
            raise InputError("--coordinator takes no other option: the others describe a site")
        identity, heading, entry = coordinator_key(folder), "[coordinator]", {}
    else:
        site, identity = site_key(folder, **settings)
        heading, entry = "[[clients]]", {"name": site.name}
    typer.echo(f"\n{heading}\n{tomli_w.dumps(entry | {'key': identity.public.text})}", nl=False)
    typer.echo(f"{folder} has the fingerprint {identity.public.fingerprint}", err=True)


def serve(
    plan: PlanArgument,
    key: Annotated[Path, typer.Argument(help="The coordinator's folder from keygen, or its key file.")],
    listen: Annotated[
        str | None, typer.Option(help="host:port. Default 127.0.0.1:9443, which other machines cannot reach.")
    ] = None,
    out: RunFolder = None,
    patience: Annotated[
        float | None,
        typer.Option(min=0, help="Seconds to wait for a slow site, if the plan allows dropouts. Default 60."),
    ] = None,
) -> None:
    """Coordinate a run. After a crash, the same command resumes it."""
    _quieten_flower()
    from securefed.deployment.serve import serve

    serve(plan, key, say=_say, **_given(listen=listen, out=out, patience=patience))


def join(
    plan: PlanArgument,
    site: Annotated[Path, typer.Argument(help="The site's folder from keygen, or its site file.")],
    address: Annotated[
        str | None, typer.Option(help="The coordinator's host:port, in place of the site file's.")
    ] = None,
    out: RunFolder = None,
    start: Annotated[
        Path | None, typer.Option(help="The earlier run's folder or shared model that the plan pins.")
    ] = None,
    model: OwnModelOption = None,
    no_evidence: NoEvidenceOption = False,
) -> None:
    """Take part in a run as one site. After a crash, the same command resumes it."""
    _quieten_flower()
    from securefed.deployment.join import join

    show_result(
        join(
            plan,
            site,
            out=out,
            coordinator=address,
            start=start,
            model=model,
            evidence=not no_evidence,
            say=_say,
        )
    )


def status(
    path: Annotated[Path, typer.Argument(help="A site's or coordinator's folder, a run folder or a plan.")],
) -> None:
    """Show a run's round, budget and missing sites, a site's ledger, or a plan's fingerprints."""
    from securefed.deployment.status import status

    for line in status(path):
        typer.echo(line)


def ledger(
    site: Annotated[Path, typer.Argument(help="The site's folder from keygen, or its site file.")],
    release: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Free what an abandoned run has not spent. That run cannot go on."),
    ] = None,
    create: Annotated[
        bool, typer.Option("--create", help="Make the ledger of a site that has never had one.")
    ] = False,
) -> None:
    """Show what a site has spent and reserved, or release an abandoned run's budget."""
    from securefed.deployment.keys import create_ledger
    from securefed.deployment.site import Site
    from securefed.deployment.spending import describe_ledger

    settings, home = Site.locate(site)
    if create:
        create_ledger(settings, home)
    if release is not None:
        settings.open_ledger(home).release(release)
    for line in describe_ledger(settings, home):
        typer.echo(line)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _say(text: str) -> None:
    typer.echo(text, err=True)


def _quieten_flower() -> None:
    """It would log every message. Importing the transport also says if Flower is missing."""
    logging.getLogger("flwr").disabled = "FLWR_LOG_LEVEL" not in os.environ
    import securefed.transport.flower  # noqa: F401
