"""The server's side: a strategy gets one reply a round, which holds the weighted mean of all."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import msgpack
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from securefed.errors import InputError, RunError
from securefed.flower.replies import BEGIN, Form
from securefed.flower.roster import Roster
from securefed.protocol import messages
from securefed.protocol.coordinator import ProtocolCoordinator
from securefed.protocol.refusals import Refusal
from securefed.transport.flower import envelope

# Flower's other strategies look at each node's reply.
AVERAGING = ("FedAvg", "FedProx", "FedAvgM", "FedOpt", "FedAdam", "FedYogi", "FedAdagrad")
_LOG = logging.getLogger("flwr")


class SecureStrategy:
    """Runs a Flower `strategy` on secure sums, with the members in the `roster` file.

    The strategy must need no more of the replies than their weighted mean. Every node needs a `SecureMod`.
    """

    def __init__(self, strategy: FedAvg, roster: Path | str) -> None:
        self._strategy, self._roster = strategy, Roster.read(Path(roster).expanduser()).checked()
        own = next(
            (kind for kind in type(strategy).__mro__ if kind.__module__.startswith("flwr.")), type(strategy)
        )
        if own.__name__ not in AVERAGING:
            raise InputError(f"{own.__name__} looks at each node's reply: use one of {', '.join(AVERAGING)}")
        for name in ("fraction_train", "fraction_evaluate"):
            if 0 < getattr(strategy, name) < 1:
                raise InputError(
                    f"sums over changing nodes would expose each of them: set {name} to 1.0 or 0.0"
                )
        for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
            if getattr(strategy, name) is not getattr(FedAvg(), name):
                raise InputError(
                    f"{name} would get one weighted mean, and no node's own metrics: leave it out"
                )
        if (key := strategy.weighted_by_key) != self._roster.weighted_by:
            raise InputError(f'the strategy has another weight: put weighted_by = "{key}" into the roster')

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        """Run the strategy on this `grid`. The other arguments and the result are those of its `start`."""
        _LOG.info("securefed: the roster has the fingerprint %s", self._roster.manifest().fingerprint)
        return self._strategy.start(cast(Grid, _SummingGrid(grid, self._roster)), *arguments, **options)


class _SummingGrid:
    """Sends a strategy's message to all nodes, and gives it their mean as the only reply."""

    def __init__(self, grid: Grid, roster: Roster) -> None:
        self._grid, self._roster = grid, roster

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        if not (asked := list(messages)):
            return []
        first = asked[0]
        if any(own.content is not first.content for own in asked):
            raise InputError(
                "a secure sum needs all nodes to get the same record, and this strategy makes several"
            )
        content = RecordDict({**first.content, BEGIN: ConfigRecord({"version": 1})})
        plan, hellos = self._hellos(
            self._exchange(first, dict.fromkeys(self._nodes(timeout), content), timeout)
        )
        with ProtocolCoordinator(self._roster.manifest(plan), folder=None) as coordinator:
            nodes = _deliver(coordinator, hellos)
            while not coordinator.round:
                requests = {name: own for name, own in coordinator.requests().items() if name in nodes}
                contents = {nodes[name]: envelope.content(request) for name, request in requests.items()}
                answered = _deliver(coordinator, self._exchange(first, contents, timeout) if contents else {})
                for name in requests.keys() - answered:
                    del nodes[name]  # so that this sum waits for it only once
            total = coordinator.last_sum()
        assert total
        if not total.values[-1] > 0:
            raise RunError(f"the nodes' {self._roster.weighted_by!r} add up to zero, so they have no mean")
        return [Message(Form.model_validate_json(plan).mean(total.values), reply_to=first)]

    def _nodes(self, timeout: float | None) -> list[int]:
        """All nodes, once there are enough or the time is up."""
        began, least = time.monotonic(), self._roster.manifest().quorum(0)
        while len(nodes := list(self.get_node_ids())) < least and time.monotonic() < began + (timeout or 1e9):
            time.sleep(1)
        return nodes

    def _exchange(
        self, like: Message, contents: Mapping[int, RecordDict], timeout: float | None
    ) -> dict[int, bytes]:
        """The payload of each node that answers. A mod sees only the types of message that its app takes."""
        kind = like.metadata.message_type
        sent = [
            Message(content, node, kind, group_id=like.metadata.group_id)
            for node, content in contents.items()
        ]
        replies = (own for own in self._grid.send_and_receive(sent, timeout=timeout) if own.has_content())
        payloads = {own.metadata.src_node_id: envelope.unpacked(own.content) for own in replies}
        if plain := [node for node, payload in payloads.items() if payload is None]:
            raise RunError(f"node {plain[0]} has sent a plain reply: add SecureMod to the ClientApp's mods")
        return {node: payload for node, payload in payloads.items() if payload}

    def _hellos(self, payloads: Mapping[int, bytes]) -> tuple[bytes, dict[int, bytes]]:
        """The form that most nodes' replies have, and each node's hello."""
        parts = {node: msgpack.unpackb(payload) for node, payload in payloads.items()}
        if not parts:
            raise RunError("no node has answered: each node's own log says why")
        ((plan, _),) = Counter(plan for plan, _ in parts.values()).most_common(1)
        return plan, {node: hello for node, (_, hello) in parts.items()}


def _deliver(coordinator: ProtocolCoordinator, replies: Mapping[int, bytes]) -> dict[str, int]:
    """End the coordinator's stage with these `replies`, and give the node of each member that sent one."""
    stage, nodes = (coordinator.round, coordinator.stage), {}
    for node, reply in replies.items():
        try:
            coordinator.receive(reply)
        except Refusal as refusal:
            _LOG.warning(
                "securefed: node %d has another roster, or replies in another form: %s", node, refusal
            )
            continue
        sender = messages.read_statement(reply[: messages.STATEMENT_BYTES], coordinator.manifest).sender
        nodes[coordinator.manifest.names[sender]] = node
    if stage == (coordinator.round, coordinator.stage) and not coordinator.move_on():
        missing = ", ".join(map(repr, coordinator.missing))
        raise RunError(
            f"the sum cannot go on without {missing}: their nodes' logs say why they did not answer"
        )
    return nodes
