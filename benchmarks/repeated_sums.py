"""The same vectors, summed in every round of a run whose parties share no work."""

import time

from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.transport.inprocess import Simulation

BOUND = 8.0


class Repeated:
    def __init__(self, vector, rounds):
        self.vector, self.rounds, self.total = vector, rounds, None
        self.query = Query("step", (Segment(len(vector), BOUND),))

    def describe(self):
        return self.query if self.rounds else None

    def contribute(self):
        return self.vector

    def absorb(self, total):
        self.rounds, self.total = self.rounds - 1, total


def repeated_sums(vectors, rounds, drop=0, **rules):
    """The last sum, the bytes of an upload, and the CPU seconds from each round's start to the next one's.

    The first `drop` clients vanish in every round, after the others have masked against them.
    """
    learners = {str(index): Repeated(vector, rounds) for index, vector in enumerate(vectors)}
    starts, sizes = {}, []

    def tap(name, request, reply):
        if reply[5:11] == b"upload":  # its kind
            sizes.append(len(reply))

    rules = Aggregation(accept_exposure=True, **rules)
    with Simulation(rules, learners, tap=tap, share_checks=False) as simulation:
        while simulation.exchange(lambda name, _, stage: stage == "upload" and int(name) < drop):
            starts.setdefault(simulation.coordinator.round, time.process_time())
    seconds = [starts[round + 1] - starts[round] for round in range(1, rounds)]
    return learners[str(len(vectors) - 1)].total, sizes[-1], seconds
