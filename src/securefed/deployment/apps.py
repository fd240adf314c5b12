"""A ServerApp and a ClientApp, for teams that already run Flower. See docs/deployment.md for what is lost."""

import logging
from pathlib import Path

from securefed.transport.flower import envelope, grid  # isort: split

from flwr.app import Context, Message, UserConfig
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from securefed.deployment.keys import load_key
from securefed.deployment.orchestrator import PATIENCE_SECONDS, open_coordinator
from securefed.deployment.plan import find_run
from securefed.deployment.site import Site, within
from securefed.protocol.client import LostFolder

_LOG = logging.getLogger("flwr")  # which `flwr run --stream` shows


def server_app() -> ServerApp:
    """The run config gives `plan` and `out`, as paths on the SuperLink's machine, and perhaps `patience`."""
    app = ServerApp()

    @app.main()
    def coordinate(nodes: Grid, context: Context) -> None:
        config = context.run_config
        plan, folder = find_run(
            envelope.config_path(config, "plan"), Path(), envelope.config_path(config, "out")
        )
        with open_coordinator(plan, folder, _say) as orchestrator:
            orchestrator.run(
                grid.GridLink(nodes, plan.manifest().roster), float(config.get("patience", PATIENCE_SECONDS))
            )

    return app


def client_app() -> ClientApp:
    """The node config gives `site` and `plan`, and perhaps `out`, `start` and `model`.

    The run config comes from the server, and is not read.
    """
    app = ClientApp()

    @app.query(envelope.ACTION)
    def take_part(message: Message, context: Context) -> Message:
        config = context.node_config
        try:
            site, home = Site.locate(envelope.config_path(config, "site"))
            identity = load_key(within(home, site.key))
            return grid.answer(message, identity, lambda request: _handle(config, site, home, request))
        except Exception as error:  # Flower would send its text to the server
            _LOG.error("securefed: %s", error)
            return envelope.refusal(message)

    return app


def _handle(config: UserConfig, site: Site, home: Path, request: bytes) -> bytes:
    """Flower starts a new process for each message, so each one resumes the run from its folder."""
    from securefed.deployment.participant import open_site

    model = str(config["model"]) if "model" in config else None
    out = envelope.config_path(config, "out") if "out" in config else None
    plan, folder = find_run(envelope.config_path(config, "plan"), home, out, model)
    start = envelope.config_path(config, "start") if "start" in config else None
    with open_site(plan, site, home, folder, start=start, model=model, say=_say) as participant:
        reply = participant.handle(request)
        if isinstance(participant.client.error, LostFolder):
            participant.journal.report(lambda: f"Stopped: {participant.explain_lost_folder()}")
        elif participant.client.error:
            participant.journal.report(lambda: f"Stopped: {participant.client.error}")
        elif participant.client.done:
            # The reply waits for this, so the evidence is left to `securefed join`, which then sends nothing.
            participant.journal.status.released = True
            participant.keep_model(report=True)
            _say("Once the run is over, `securefed join` with this plan and site says whether joining paid.")
        else:
            participant.journal.report(participant.describe)
        return reply


def _say(text: str) -> None:
    _LOG.info("securefed: %s", text)
