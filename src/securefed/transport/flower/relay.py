"""Each member's current request, and its way through the SuperLink's state.

A request becomes a Flower message only when its site comes to pull it, and again each time that the site
pulls without having answered. So a lost response, or a restart on either side, needs no further handling.
"""

import asyncio
import queue
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, NodeStatus, TaskType

from securefed.transport.flower.envelope import payload_of, question

LONG_POLL_SECONDS = 3.0  # a waiting site reports once in each
RUN_HEARTBEAT_SECONDS = 10.0


@dataclass
class _Box:
    key: bytes = b""
    node: int = 0
    request: bytes | None = None
    posted: str | None = None  # the Flower message that the site is working on
    replied: bool = False  # and the reply has yet to be collected
    transfers: int = 0
    released: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def unanswered(self) -> bytes | None:
        """A request that was written before the site's reply is read may repeat a sum that the site has."""
        return None if self.replied else self.request


class MessageRelay:
    def __init__(self, state: LinkState, names: Iterable[str], loop: asyncio.AbstractEventLoop) -> None:
        self._state, self._loop = state, loop
        self._boxes = {name: _Box() for name in names}
        self._members: dict[bytes, str] = {}
        self._replies: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()
        self._run = self._task = self._visitors = 0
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
        online = {node.node_id for node in self._state.get_node_info(statuses=[NodeStatus.ONLINE])}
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

    def node_of(self, name: str) -> int:
        return self._boxes[name].node

    def is_released(self, name: str) -> bool:
        return self._boxes[name].released

    def register(self, name: str, key: bytes) -> None:
        """A member's new node takes the place of its last. Flower would wait a minute for that to die."""
        box = self._boxes[name]
        with suppress(ValueError):  # a key that was used before stays as it is
            node = self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, HEARTBEAT_MIN_INTERVAL)
            if self._members.pop(box.key, None):
                self._state.delete_node(NOOP_FLWR_AID, box.node)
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
            self._state.acknowledge_node_heartbeat(box.node, HEARTBEAT_MIN_INTERVAL)
        finally:
            box.transfers -= 1

    @contextmanager
    def visit(self, name: str, *, arriving: bool) -> Iterator[None]:
        """Keep the node and Flower's run alive for a request, and tidy up when no request is under way."""
        state = self._state
        if not state.acknowledge_task_heartbeat(self._task):
            self._start_run()
        if not arriving:
            state.acknowledge_node_heartbeat(self._boxes[name].node, HEARTBEAT_MIN_INTERVAL)
        self._visitors += 1
        try:
            yield
        finally:
            self._visitors -= 1
            if not self._visitors:
                state.delete_sessions_in_run(self._run)
                state.object_store.delete_objects_in_run(self._run)

    def post_request(self, name: str) -> None:
        """The bytes travel inside the message. As Flower's objects they take nine requests, not two."""
        box = self._boxes[name]
        if box.posted:
            self._state.delete_messages({box.posted})
            box.posted = None
        if request := box.unanswered:
            message = question(request, self._run, box.node)
            message.metadata.__dict__["_message_id"] = message_id = secrets.token_hex(32)
            self._state.object_store.preregister(self._run, ObjectTree(object_id=message_id))
            self._state.store_message_ins(message)
            box.posted = message_id

    def take_reply(self, name: str) -> None:
        box = self._boxes[name]
        if message_id := box.posted:
            for reply in self._state.get_message_res({message_id}, self._run):
                self._state.delete_messages({message_id})
                box.posted, box.replied = None, True
                self._replies.put((name, payload_of(reply) or b""))

    def _keep_run(self) -> None:
        """Flower ends a run after a silent minute, and would then refuse the upload that filled it."""
        self._state.acknowledge_task_heartbeat(self._task)
        self._loop.call_later(RUN_HEARTBEAT_SECONDS, self._keep_run)

    def _start_run(self) -> None:
        """A run without an app: there is no code on the SuperLink for a node to fetch."""
        state = self._state
        for box in self._boxes.values():
            box.posted = None
        self._run = state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self._task = state.get_run_info(run_ids=[self._run])[0].primary_task_id or 0
        state.claim_task(self._task)
        state.activate_task(self._task)
