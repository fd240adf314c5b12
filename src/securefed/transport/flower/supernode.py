"""A site's SuperNode: Flower's Fleet client and node authentication, without the part that runs apps.

A stock SuperNode fetches the server's app and runs it. This one never asks for an app and opens no port.
"""

import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx

from securefed.crypto.identity import Identity, PublicIdentity
from securefed.errors import InputError, RunError
from securefed.transport import pace
from securefed.transport.flower import envelope
from securefed.transport.flower.adapter import FleetClient
from securefed.transport.flower.tls import client_context

HEARTBEAT_SECONDS = 5.0


class Disconnected(RunError):
    """The coordinator cannot be reached for now. Connecting again is always safe."""


class Released(Exception):
    """The coordinator has nothing more to ask of this site."""


class Connection:
    """One node, with a fresh key for which the member's identity vouches.

    `stopped` holds the places in the roster of the members that, as the coordinator says, hold up the run.
    """

    def __init__(self, address: str, identity: Identity, coordinator: PublicIdentity) -> None:
        self._address, self._fleet = address, FleetClient(address, client_context(coordinator))
        http = self._fleet.http
        http.timeout = httpx.Timeout(pace.STALL_SECONDS)
        http.follow_redirects = False  # the coordinator must not send a site anywhere else
        http.event_hooks = {"request": [_send_in_pieces], "response": [_check_size, self._note_stopped]}
        word = envelope.vouch(identity, coordinator.key, self._fleet.key)
        http.headers[envelope.MEMBER_HEADER] = b64encode(word).decode()
        self._closing = threading.Event()
        self.stopped: frozenset[int] = frozenset()

    def __enter__(self) -> Connection:
        try:
            with self._failures():
                self._fleet.activate()
        except BaseException:
            self._fleet.http.close()
            raise
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._fleet.http.timeout = httpx.Timeout(2.0)
        with closing(self._fleet.http), suppress(httpx.HTTPError, ValueError):
            self._fleet.deactivate()

    def exchange(self, handle: Callable[[bytes], bytes]) -> None:
        """Wait some seconds for a request, and answer it. Any other kind of message gets a refusal."""
        with self._failures():
            message = self._fleet.pull()
        if message is None:
            time.sleep(0.1)  # in case a server answers at once with nothing
            return
        reply = envelope.answer(message, handle)
        with self._failures():
            self._fleet.push(reply)

    def _note_stopped(self, response: httpx.Response) -> None:
        if response.request.url.path.endswith("/pull-messages"):
            indices = response.headers.get_list(envelope.STOPPED_HEADER, split_commas=True)
            self.stopped = frozenset(map(int, indices))

    def _beat(self) -> None:
        """Lets the coordinator tell a slow site from a missing one."""
        while not self._closing.wait(HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, ValueError, RuntimeError):
                self._fleet.beat()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        """In this site's own words: the server's text is never shown."""
        where, joining = f"the coordinator at {self._address}", not self._fleet.node.node_id
        try:
            yield
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            if status == HTTPStatus.GONE:
                raise Released from None
            if status == HTTPStatus.FORBIDDEN and joining:
                raise InputError(f"{where} refuses this site: its plan does not list this key") from None
            if status == HTTPStatus.UNAUTHORIZED:
                raise Disconnected(
                    f"{where} refuses this machine's clock, which may be 5 s ahead of its own or 300 s behind"
                ) from None
            raise Disconnected(f"{where} answers with HTTP status {status}") from None
        except httpx.HTTPError as error:
            if _is_impostor(error):
                raise InputError(f"{where} does not hold the key that the plan gives for it") from None
            raise Disconnected(f"{where} cannot be reached ({type(error).__name__})") from None
        except ValueError, TypeError:
            raise Disconnected(f"{where} sends what is not a Flower message") from None


class _Pieces(httpx.SyncByteStream):
    def __init__(self, content: bytes) -> None:
        self._content = content

    def __iter__(self) -> Iterator[bytes]:
        return pace.pieces(self._content)


def _send_in_pieces(request: httpx.Request) -> None:
    """httpx's time-out covers one write, which would otherwise be the whole body."""
    request.stream = _Pieces(request.content)
    request.extensions["trace"] = _on_connect


def _on_connect(event: str, details: dict[str, Any]) -> None:
    if event == "connection.connect_tcp.complete":
        pace.shorten_queue(details["return_value"].get_extra_info("socket"))


def _check_size(response: httpx.Response) -> None:
    """Runs before the body is read."""
    headers = response.headers
    is_plain = "content-encoding" not in headers and "transfer-encoding" not in headers
    if not (is_plain and int(headers.get("content-length", "")) <= envelope.MAX_MESSAGE_BYTES):
        raise ValueError("a response is of unknown or too great a size")


def _is_impostor(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
