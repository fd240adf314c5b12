"""Real clients in the hands of a coordinator that is about to cheat."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from securefed.audit.colluder import Colluder
from securefed.audit.views import FixedLearner
from securefed.crypto.identity import Identity
from securefed.crypto.keys import checksum
from securefed.dp.events import Gaussian
from securefed.errors import RunError
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.learner import Query, Segment
from securefed.protocol.messages import STATEMENT_BYTES, StageName
from securefed.transport.inprocess import Simulation

VECTOR = np.linspace(-1, 1, 16)  # every client's
# The charge lets these sums run under any private plan, and the bound leaves room to double one.
QUERY = Query("drill", (Segment(len(VECTOR), 4.0),), Gaussian(0.0))


class DrillRun:
    """An honest run up to some point, after which a drill forges requests to the victim, the first client.

    `round` is the victim's second turn, so there is an earlier sum to lie about. With a `folder`, the victim
    keeps its state there.
    """

    def __init__(
        self,
        rules: Aggregation,
        clients: int,
        identities: Mapping[str, Identity] | None = None,
        query: Query = QUERY,
        folder: Path | None = None,
    ) -> None:
        self.rules, self.round, self.query = rules, rules.cohorts, query
        self.clients: dict[str, Colluder] = {}

        def open_client(*arguments: Any, **options: Any) -> Colluder:
            if folder and not self.clients:
                options |= {"folder": folder, "durable": True}
            client = Colluder(*arguments, **options)
            return self.clients.setdefault(client.name, client)

        learners = {f"client {index}": self._learner() for index in range(clients)}
        self.simulation = Simulation(rules, learners, identities=identities, open_client=open_client)
        self.manifest = self.simulation.manifest
        self.victim = self.manifest.names[0]
        self.cohort = [self.manifest.names[index] for index in self.manifest.cohort(0)]

    def until(self, stage: StageName = "upload", round: int | None = None) -> bytes:
        """Play fair up to a `stage`, by default of `self.round`, and return the victim's request."""
        coordinator = self.simulation.coordinator
        while (coordinator.round, coordinator.stage) != (self.round if round is None else round, stage):
            self.simulation.exchange()
        return self.request(self.victim)

    def introductions(self) -> bytes:
        """The request that shows the victim everyone's hello."""
        self.simulation.exchange()
        return self.request(self.victim)

    def request(self, name: str) -> bytes:
        """The honest coordinator's present request to the client of this `name`."""
        return self.simulation.coordinator.requests()[name]

    def statement(self, name: str, request: bytes) -> bytes:
        """The signed part of a reply that the drill needs a client to give."""
        client = self.simulation.clients[name]
        reply = client.handle(request)
        if client.error:
            raise RunError(f"the drill could not be set up: {client.error}")
        return reply[:STATEMENT_BYTES]

    def earlier_run(self) -> DrillRun:
        """Another run of the same members, whose messages a drill can replay."""
        return DrillRun(self.rules, len(self.manifest.names), self.simulation.identities)

    def with_noise(self, folder: Path) -> DrillRun:
        """Another run, whose uploads are noised and whose victim keeps its state in `folder`."""
        query = replace(self.query, charge=Gaussian(1.0), clip=1.0)
        return DrillRun(self.rules, len(self.manifest.names), query=query, folder=folder)

    def victim_from(self, folder: Path) -> ProtocolClient:
        """The victim, started again from this `folder` before its first upload."""
        identity = self.simulation.identities[self.victim]
        return ProtocolClient(self.manifest, identity, self._learner(), folder=folder)

    def with_colluders_sum(self, request: bytes) -> bytes:
        """The `request` with a latest sum that one of its contributors has helped to forge."""
        contributors = field(last_total(request), "contributors")
        return with_other_sum(request, self.clients[self.manifest.names[contributors[-1]]].forge)

    def _learner(self) -> FixedLearner:
        sums = 4 * self.rules.cohorts  # No drill gets to the last.
        return FixedLearner([self.query] * sums, [VECTOR] * sums)


def field(request: bytes, name: str) -> Any:
    """The value of the field with this `name` in a `request`."""
    return messages.read_frame(request).fields[name]


def edited(message: bytes, content: bytes | None = None, /, **changes: Any) -> bytes:
    """A request or a total with other fields, and perhaps another payload."""
    frame = messages.read_frame(message)
    return messages.header(frame.fields | changes) + (frame.payload if content is None else content)


def last_total(request: bytes) -> bytes:
    """The latest of the totals that a `request` carries."""
    return request[-field(request, "totals")[-1] :]


def with_last_total(request: bytes, total: bytes) -> bytes:
    """The `request` with another `total` in place of its latest."""
    *sizes, last = field(request, "totals")
    earlier = bytes(messages.read_frame(request).payload[:-last])
    return edited(request, earlier + total, totals=[*sizes, len(total)])


def with_other_sum(
    request: bytes, change: Callable[[bytes], bytes] = lambda old: bytes([old[0] ^ 1]) + old[1:]
) -> bytes:
    """The request with a forged sum, by default off by the least amount, under a matching hash."""
    total = last_total(request)
    forged = change(bytes(messages.read_frame(total).payload))
    return with_last_total(request, edited(total, forged, payload=checksum(forged)))
