"""Flower's SuperLink, inside the coordinator's process and behind the gate."""

import asyncio
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from securefed.crypto.identity import Identity, PublicIdentity
from securefed.errors import InputError
from securefed.transport import pace
from securefed.transport.flower.gate import Gate
from securefed.transport.flower.relay import MessageRelay
from securefed.transport.flower.tls import server_context

FAREWELL_SECONDS = 5.0  # for released sites to hear of it


@contextmanager
def superlink(
    roster: Mapping[str, PublicIdentity], key_file: Path, host: str, port: int
) -> Iterator[MessageRelay]:
    """Listen with TLS for the roster's nodes. Flower's state is in memory: the coordinator keeps its own."""
    coordinator = Identity.load(key_file).public
    with _listen(host, port) as listener, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        relay = MessageRelay(roster, runner.get_loop())
        config = uvicorn.Config(
            Gate(relay, roster, coordinator),
            lifespan="off",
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


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response waits 40 ms
    pace.shorten_queue(listener)  # connections inherit it
    return listener
