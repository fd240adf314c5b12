"""The only way into the SuperLink from the network.

Flower serves its Control API, which asks for no credentials, on the nodes' port, and reads a request's body
before it checks the sender. The gate lets through five Fleet routes, for nodes that a member of the roster
has vouched for, and decides from the headers alone. It then moves the bodies itself, at the pace that
pace.py allows, so that Flower sees only whole requests.
"""

import time
from base64 import b64decode
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from http import HTTPStatus

from fastapi import HTTPException, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from securefed.crypto.identity import PublicIdentity
from securefed.transport.flower.adapter import KEY_HEADER, SIGNATURE_SECONDS, TIME_HEADER
from securefed.transport.flower.envelope import MAX_MESSAGE_BYTES, MEMBER_HEADER, STOPPED_HEADER, voucher
from securefed.transport.flower.relay import MessageRelay
from securefed.transport.pace import paced, pieces

ACTIVATE, PULL, PUSH, *_ = ROUTES = tuple(
    f"/v1/fleet/{route}"
    for route in ("activate-node", "pull-messages", "push-messages", "send-node-heartbeat", "deactivate-node")
)
MAX_SMALL_BYTES = 4096  # of every request but a reply


class Gate:
    """The ASGI app before the `relay`'s Fleet API. Members of the `roster` vouch to this `coordinator`."""

    def __init__(
        self, relay: MessageRelay, roster: Mapping[str, PublicIdentity], coordinator: PublicIdentity
    ) -> None:
        self._relay, self._roster, self._coordinator = relay, roster, coordinator
        self._used: OrderedDict[tuple[bytes, str], float] = OrderedDict()  # signed times, by their arrival

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # uvicorn closes a connection whose response is left unfinished.
        with suppress(TimeoutError, ClientDisconnect):
            try:
                await self._serve(request, send)
            except HTTPException as refusal:
                # Closing spares a site the rest of a refused upload.
                headers = {"connection": "close"} if scope["path"] == PUSH else {}
                await Response(status_code=refusal.status_code, headers=headers)(scope, receive, send)

    async def _serve(self, request: Request, send: Send) -> None:
        route, relay = request.scope["path"], self._relay
        name, key = self._admit(request)
        if route == ACTIVATE:
            relay.register(name, key)
        self._check_node(name, key)
        with self._transfer(name, int(request.headers["content-length"])):
            body = await _read(request)
        if route == PULL:
            await relay.wait_for_request(name)
        self._check_node(name, key)
        if route == PULL and relay.is_released(name):
            raise HTTPException(HTTPStatus.GONE)

        with relay.fleet.visit():
            if route != ACTIVATE:
                relay.keep_node(name)
            if route == PULL:
                relay.post_request(name)
            start, body = await self._ask_flower(request, body)
            if route == PUSH:  # before the response, or the site's next pull could find the same request
                relay.take_reply(name)
        if route == PULL and (stopped := relay.stopped - {name}):
            indices = ",".join(str(index) for index, member in enumerate(self._roster) if member in stopped)
            start["headers"] = [*start["headers"], (STOPPED_HEADER.encode(), indices.encode())]
        with self._transfer(name, len(body)):
            await _write(send, start, body)

    async def _ask_flower(self, request: Request, body: bytes) -> tuple[Message, bytes]:
        """The start of Flower's response, and its whole body."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        response: list[Message] = []

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        async def keep(part: Message) -> None:
            response.append(part)

        await self._relay.fleet.app(request.scope, receive, keep)
        return response[0], b"".join(part["body"] for part in response[1:])

    def _transfer(self, name: str, size: int) -> AbstractContextManager[None]:
        return self._relay.transfer(name) if size > MAX_SMALL_BYTES else nullcontext()

    def _check_node(self, name: str, key: bytes) -> None:
        if self._relay.member_with(key) != name:  # the site has connected anew in the meantime
            raise HTTPException(HTTPStatus.CONFLICT)

    def _admit(self, request: Request) -> tuple[str, bytes]:
        """The member behind a request, and the key of its node."""
        route, headers = request.scope["path"], request.headers
        if request.method != "POST" or route not in ROUTES:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        try:
            key = b64decode(headers[KEY_HEADER])
            word = b64decode(headers[MEMBER_HEADER])
            size = int(headers["content-length"])
        except KeyError, ValueError:
            raise HTTPException(HTTPStatus.FORBIDDEN) from None
        name = self._relay.member_with(key) or voucher(word, self._roster, self._coordinator.key, key)
        if name is None:
            raise HTTPException(HTTPStatus.FORBIDDEN)
        if size > (MAX_MESSAGE_BYTES if route == PUSH else MAX_SMALL_BYTES) or "transfer-encoding" in headers:
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        self._relay.fleet.check_signature(request, key)
        self._use_once(key, headers[TIME_HEADER])
        return name, key

    def _use_once(self, key: bytes, signed_time: str) -> None:
        """A node signs only the time, and Flower would take that signature again for five minutes."""
        used, now = self._used, time.time()
        while used and next(iter(used.values())) < now - SIGNATURE_SECONDS:
            used.popitem(last=False)
        if (key, signed_time) in used:
            raise HTTPException(HTTPStatus.UNAUTHORIZED)
        used[key, signed_time] = now


async def _read(request: Request) -> bytes:
    received = []
    async with paced() as moved:
        async for piece in request.stream():
            received.append(piece)
            moved(len(piece))
    return b"".join(received)


async def _write(send: Send, start: Message, body: bytes) -> None:
    """In pieces, since uvicorn starts to count a connection as idle once it has been handed the last one."""
    async with paced() as moved:
        await send(start)
        for piece in pieces(body):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            moved(len(piece))
        await send({"type": "http.response.body"})
