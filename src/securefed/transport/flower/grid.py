"""The protocol inside an ordinary Flower app, on a SuperLink and SuperNodes that somebody else runs."""

import time
from collections.abc import Callable, Iterable, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from securefed.crypto.identity import Identity, PublicIdentity
from securefed.transport.flower import adapter, envelope

POLL_SECONDS = 0.25
RETRY_SECONDS = 30.0  # before a node that is no member is asked again


def answer(message: Message, identity: Identity, handle: Callable[[bytes], bytes]) -> Message:
    """An empty request asks which member the node is."""
    node = message.metadata.run_id, message.metadata.dst_node_id
    return envelope.answer(message, lambda asked: handle(asked) if asked else envelope.vouch(identity, *node))


class GridLink:
    """Finds out which node is which member, and keeps one message at a time on its way to each."""

    def __init__(self, grid: Grid, roster: Mapping[str, PublicIdentity]) -> None:
        self._grid, self._roster, self._run = grid, roster, grid.run.run_id
        self._members: dict[int, str] = {}
        self._online: set[int] = set()
        self._retry_at: dict[int, float] = {}
        self._offers: dict[str, bytes] = {}
        self._sent: dict[str, tuple[int, bytes]] = {}  # by message id

    def offer(self, requests: Mapping[str, bytes | None]) -> None:
        self._offers = {name: request for name, request in {**self._offers, **requests}.items() if request}

    def is_asked(self, name: str) -> bool:
        return name in self._offers

    def connected(self) -> set[str]:
        return {name for node, name in self._members.items() if node in self._online}

    def transferring(self) -> set[str]:
        """A Grid shows only whole messages."""
        return set()

    def announce(self, stopped: Iterable[str]) -> None:
        """A stock SuperNode runs none of our code while it waits."""

    def release(self, name: str) -> None:
        """A stock SuperNode outlives the run."""

    def collect(self, timeout: float) -> list[tuple[str, bytes]]:
        self._send()
        time.sleep(min(timeout, POLL_SECONDS))
        replies = []
        for message in self._grid.pull_messages(list(self._sent)) if self._sent else ():
            node, request = self._sent.pop(message.metadata.reply_to_message_id)
            reply = envelope.payload_of(message) or b""
            if not request:
                self._meet(node, envelope.voucher(reply, self._roster, self._run, node))
            elif name := self._members.get(node):
                if message.has_error() and message.error.code == adapter.NODE_UNAVAILABLE:
                    continue
                self._offers.pop(name, None)
                replies.append((name, reply))
        return replies

    def _meet(self, node: int, name: str | None) -> None:
        if name is None:
            self._retry_at[node] = time.monotonic() + RETRY_SECONDS
        else:
            self._members = {other: own for other, own in self._members.items() if own != name} | {node: name}

    def _send(self) -> None:
        self._online = set(self._grid.get_node_ids())
        for node in self._online - {node for node, _ in self._sent.values()}:
            request = self._offers.get(self._members[node]) if node in self._members else b""
            if request is not None and time.monotonic() >= self._retry_at.get(node, 0):
                content = envelope.content(request)
                message = Message(content, node, envelope.MESSAGE_TYPE, ttl=envelope.TTL_SECONDS)
                for message_id in filter(None, self._grid.push_messages([message])):
                    self._sent[message_id] = node, request
