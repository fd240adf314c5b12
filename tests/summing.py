"""A learner and a driver for the protocol's tests."""

import numpy as np

from securefed.crypto.identity import Identity
from securefed.files import client_folder
from securefed.protocol import messages
from securefed.protocol.client import ProtocolClient
from securefed.protocol.coordinator import ProtocolCoordinator
from securefed.protocol.learner import Query, Segment
from securefed.protocol.manifest import Manifest

QUERY = Query("step", (Segment(5, 4.0), Segment(2, 2.0**70, 2.0**-20)))


class Summer:
    """Each vector depends on the last total and on how often this client has contributed."""

    def __init__(self, seed, rounds=3, query=QUERY):
        self.seed, self.rounds, self.query = seed, rounds, query
        self.totals, self.sent, self.contributions = [], {}, 0

    def describe(self):
        return self.query if len(self.totals) < self.rounds else None

    def contribute(self):
        self.contributions += 1
        draw = np.random.default_rng([self.seed, self.contributions]).uniform(-3, 3, self.query.length)
        vector = np.rint((draw + (np.sin(self.totals[-1]) if self.totals else 0)) * 1024) / 1024
        self.sent[len(self.totals)] = vector
        return vector

    def absorb(self, total):
        self.totals.append(total)

    def save(self):
        return np.array([self.contributions, len(self.totals), *np.ravel(self.totals)], float).tobytes()

    def restore(self, state):
        count, rounds, *totals = np.frombuffer(state)
        self.contributions = int(count)
        self.totals = list(np.reshape(totals, (int(rounds), self.query.length)))


def summers(clients, **options):
    return {f"c{index}": Summer(index, **options) for index in range(clients)}


def true_sum(learners, round, names=None):
    return sum(learners[name].sent[round] for name in names or learners)


def reach(simulation, stage, round=0):
    while (simulation.coordinator.round, simulation.coordinator.stage) != (round, stage):
        simulation.exchange()


def statement(reply, manifest):
    return messages.read_statement(reply[: messages.STATEMENT_BYTES], manifest)


def payload(reply):
    return bytes(messages.read_frame(reply[messages.STATEMENT_BYTES :]).payload)


class Sites:
    """Durable parties in one folder, any of which can be killed and built again from its files."""

    def __init__(self, folder, rules, clients=4, ledger=lambda name: None, witnessed=False, **options):
        self.folder, self.ledger, self.options = folder, ledger, options
        self.witnessed = witnessed
        self.identities = {f"c{index}": Identity.generate() for index in range(clients)}
        self.manifest = Manifest(rules, {name: own.public for name, own in self.identities.items()})
        self.clients, self.learners, self.coordinator = {}, {}, None
        for name in (None, *self.identities):
            self.restart(name)

    def build(self, name, learner=None):
        learner = learner or Summer(int(name[1:]), **self.options)
        folder = client_folder(self.folder, name)
        own = {
            "ledger": self.ledger(name),
            "witness": self.folder / f"{name}.sqlite" if self.witnessed else None,
        }
        return ProtocolClient(self.manifest, self.identities[name], learner, folder=folder, **own)

    def restart(self, name):
        if old := self.clients.get(name) if name else self.coordinator:
            old.close()
        if name:
            self.learners[name] = Summer(int(name[1:]), **self.options)
            self.clients[name] = self.build(name, self.learners[name])
        else:
            self.coordinator = ProtocolCoordinator(self.manifest, folder=self.folder / "coordinator")

    def until(self, round=None, stage=None):
        while (self.coordinator.round, self.coordinator.stage) != (round, stage) and self.coordinator.missing:
            for name, request in self.coordinator.requests().items():
                self.coordinator.receive(self.clients[name].handle(request))
        return self.coordinator.requests()
