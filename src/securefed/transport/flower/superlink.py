"""Flower's SuperLink, inside the coordinator's process and behind the gate."""

import asyncio
import dataclasses
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet.router import router as fleet_router
from starlette.middleware import Middleware

from securefed.crypto.identity import Identity, PublicIdentity
from securefed.errors import InputError
from securefed.transport import pace
from securefed.transport.flower.gate import Gate, UploadAuthentication
from securefed.transport.flower.relay import MessageRelay
from securefed.transport.flower.tls import server_context

FAREWELL_SECONDS = 5.0  # for released sites to hear of it


@contextmanager
def superlink(
    roster: Mapping[str, PublicIdentity], key_file: Path, host: str, port: int
) -> Iterator[MessageRelay]:
    """Listen with TLS for the roster's nodes. Flower's state is in memory: the coordinator keeps its own."""
    app, coordinator = _flower_app(), Identity.load(key_file).public
    with _listen(host, port) as listener, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        relay = MessageRelay(app.state.linkstate_factory.state(), roster, runner.get_loop())
        config = uvicorn.Config(
            Gate(app, relay, roster, coordinator),
            lifespan="off",  # which would start the process that runs submitted apps
            http="h11",  # bounds the size of headers
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="critical",  # a stranger's requests must not fill the log
            timeout_keep_alive=int(pace.STALL_SECONDS),
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = server_context(key_file)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=runner.run, args=[server.serve([listener])], daemon=True)
        thread.start()
        try:
            yield relay
            deadline = time.monotonic() + FAREWELL_SECONDS
            while any(map(relay.is_released, relay.connected())) and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            relay.close()
            server.should_exit = True
            thread.join()


def _flower_app() -> FastAPI:
    """Every option is given, since Flower would otherwise take some from the environment."""
    options: dict[str, Any] = {field.name: None for field in dataclasses.fields(SuperLinkLifespanConfig)}
    options |= {
        "enable_supernode_auth": True,
        "database": FLWR_IN_MEMORY_DB_NAME,
        "authn_plugin": NoOpControlAuthnPlugin(),
    }
    app = create_app(SuperLinkLifespanConfig(**options), SuperLinkLifespan)
    # Only the Fleet API stays. That is a second lock behind the gate, and halves the cost of a request.
    app.router.routes.clear()
    app.include_router(fleet_router)
    app.user_middleware = [
        Middleware(UploadAuthentication) if name == "NodeAuthMiddleware" else layer
        for layer in app.user_middleware
        if not (name := getattr(layer.cls, "__name__", "")).startswith(("Control", "FleetEventLog"))
    ]
    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response waits 40 ms
    pace.shorten_queue(listener)  # connections inherit it
    return listener
