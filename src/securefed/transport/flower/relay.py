"""Each member's current request, and its way through the SuperLink's state.

A request becomes a Flower message only when its site comes to pull it, and again each time that the site
pulls without having answered. So a lost response, or a restart on either side, needs no further handling.
"""

import asyncio
import queue
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from securefed.transport.flower.adapter import FleetServer
from securefed.transport.flower.envelope import payload_of

LONG_POLL_SECONDS = 3.0  # a waiting site reports once in each
RUN_HEARTBEAT_SECONDS = 10.0


@dataclass
class _Box:
    key: bytes = b""
    node: int = 0
    request: bytes | None = None
    replied: bool = False  # and the reply has yet to be collected
    transfers: int = 0
    released: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def unanswered(self) -> bytes | None:
        """A request that was written before the site's reply is read may repeat a sum that the site has."""
        return None if self.replied else self.request


class MessageRelay:
    """The coordinator's link to the members with these `names`. `loop` serves its `fleet`."""

    def __init__(self, names: Iterable[str], loop: asyncio.AbstractEventLoop) -> None:
        self.fleet, self._loop = FleetServer(), loop
        self._boxes = {name: _Box() for name in names}
        self._members: dict[bytes, str] = {}
        self._replies: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()
        self._closed = False
        self.stopped: frozenset[str] = frozenset()
        loop.call_soon(self._keep_run)

    # Called by the coordinator's thread

    def offer(self, requests: Mapping[str, bytes | None]) -> None:
        for name, request in requests.items():
            self._boxes[name].request = request
        self._wake(requests)

    def is_asked(self, name: str) -> bool:
        return self._boxes[name].request is not None

    def collect(self, timeout: float) -> list[tuple[str, bytes]]:
        try:
            name, reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            return []
        box = self._boxes[name]
        box.request = None  # first, since the server's thread may look in between
        box.replied = False
        return [(name, reply)]

    def connected(self) -> set[str]:
        online = self.fleet.online()
        return {name for name, box in self._boxes.items() if box.node in online or box.transfers}

    def transferring(self) -> set[str]:
        return {name for name, box in self._boxes.items() if box.transfers}

    def announce(self, stopped: Iterable[str]) -> None:
        self.stopped = frozenset(stopped)

    def release(self, name: str) -> None:
        self._boxes[name].released = True
        self._wake([name])

    def close(self) -> None:
        self._closed = True
        self._wake(self._boxes)

    def _wake(self, names: Iterable[str]) -> None:
        for name in names:
            self._loop.call_soon_threadsafe(self._boxes[name].changed.set)

    # Called by the server's event loop

    def member_with(self, key: bytes) -> str | None:
        return self._members.get(key)

    def keep_node(self, name: str) -> None:
        self.fleet.keep_node(self._boxes[name].node)

    def is_released(self, name: str) -> bool:
        return self._boxes[name].released

    def register(self, name: str, key: bytes) -> None:
        """A member's new node takes the place of its last. Flower would wait a minute for that to die."""
        box = self._boxes[name]
        with suppress(ValueError):  # a key that was used before stays as it is
            node = self.fleet.add_node(key)
            if self._members.pop(box.key, None):
                self.fleet.remove_node(box.node)
            box.key, box.node, self._members[key] = key, node, name

    async def wait_for_request(self, name: str) -> None:
        box = self._boxes[name]
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                while not (box.unanswered or box.released or self._closed):
                    box.changed.clear()
                    await box.changed.wait()

    @contextmanager
    def transfer(self, name: str) -> Iterator[None]:
        """A large message is a sign of life, and may crowd the site's heartbeats off a slow line."""
        box = self._boxes[name]
        box.transfers += 1
        try:
            yield
            self.keep_node(name)
        finally:
            box.transfers -= 1

    def post_request(self, name: str) -> None:
        self.fleet.post(self._boxes[name].node, self._boxes[name].unanswered)

    def take_reply(self, name: str) -> None:
        if reply := self.fleet.take(self._boxes[name].node):
            self._boxes[name].replied = True
            self._replies.put((name, payload_of(reply) or b""))

    def _keep_run(self) -> None:
        """Flower ends a run after a silent minute, and would then refuse the upload that filled it."""
        self.fleet.keep_run()
        self._loop.call_later(RUN_HEARTBEAT_SECONDS, self._keep_run)
