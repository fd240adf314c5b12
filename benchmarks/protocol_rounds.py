"""The cost of many small rounds and of two huge ones: python benchmarks/protocol_rounds.py"""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.transport.inprocess import Simulation, simulate
from securefed.transport.secure_sum import secure_sum

SCHEMES = {
    "plain": Aggregation(scheme="plain"),
    "mask": Aggregation(),
    "mask, dropouts = 1": Aggregation(dropouts=1, accept_exposure=True),
    "ckks": Aggregation(scheme="ckks"),
}
CASES = [(4, 200, 200), (4, 3_000, 200), (50, 3_000, 20), (4, 112_000, 20)]  # clients, values, rounds


class Idle:
    def __init__(self, vector, rounds):
        self.vector, self.rounds, self.total = vector, rounds, None
        self.query = Query("step", (Segment(len(vector), 1.0),))

    def describe(self):
        return self.query if self.rounds else None

    def contribute(self):
        return self.vector

    def absorb(self, total):
        self.rounds, self.total = self.rounds - 1, total[:3].copy()


def learners(clients, values, rounds):
    vector = np.linspace(-1, 1, values)
    return {str(index): Idle(vector, rounds) for index in range(clients)}


def small_rounds():
    simulate(SCHEMES["ckks"], learners(3, 1, 1), plan=b"{}")  # imports are not timed
    print("CPU ms a round in a simulation, all parties, with set-up and transcript")
    print(f"{'clients x values':18}" + "".join(f"{name:>20}" for name in SCHEMES))
    for clients, values, rounds in CASES:
        print(f"{f'{clients} x {values:,}':18}", end="")
        for rules in SCHEMES.values():
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                simulate(rules, learners(clients, values, rounds), plan=b"{}", folder=Path(folder))
                print(f"{(time.process_time() - start) / rounds * 1000:20.1f}", end="", flush=True)
        print()


def huge_round(clients=100, values=1_000_000):
    start, members = time.process_time(), learners(clients, values, 1)
    with Simulation(
        Aggregation(dropouts=10, accept_exposure=True), members, share_checks=False
    ) as simulation:
        coordinator = simulation.coordinator
        while coordinator.stage != "upload":
            simulation.exchange()
        replies = [
            simulation.clients[name].handle(request) for name, request in coordinator.requests().items()
        ]
        tracemalloc.start()
        for reply in replies:
            coordinator.receive(bytes(memoryview(reply)))  # a copy, as from a network
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        simulation.run()
    error = np.abs(members["0"].total - clients * members["0"].vector[:3]).max()
    print(
        f"\n{clients} x {values:,} with dropouts = 10: {time.process_time() - start:.1f} CPU s, "
        f"error {error:.0e}; "
        f"the coordinator held at most {peak / 1e6:.0f} MB while adding {sum(map(len, replies)) / 1e6:.0f} MB"
    )


def largest_roster(clients=1000, values=10_000):
    vectors, start = np.random.default_rng(0).uniform(-8, 8, (clients, values)), time.process_time()
    total = secure_sum(vectors, dropouts=clients // 10, drop=range(0, clients, 10)).total
    error = np.abs(total - np.delete(vectors, slice(0, None, 10), axis=0).sum(axis=0)).max()
    print(
        f"{clients:,} x {values:,} with a tenth dropping: {time.process_time() - start:.0f} CPU s, "
        f"error {error:.0e}"
    )


if __name__ == "__main__":
    small_rounds()
    huge_round()
    largest_roster()
