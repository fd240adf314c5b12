"""Rounds through ArrayClient, beside Flower's SecAgg+, and with a large model: python
benchmarks/array_rounds.py

The trainer does nothing but hand back stored values. Times are median CPU seconds.
"""

import tempfile
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path

import numpy as np
from secagg_flower import flower, prepare_flower, timed

import securefed

CASES = [(4, 112_000, 1, 15), (10, 1_000_000, 3, 5)]  # clients, values, dropouts allowed, repeats
LARGE = 25_000_000


def federation(vectors, rounds, folder=None, **options):
    identities = {str(index): securefed.Identity.generate() for index in range(len(vectors))}
    members = {name: own.public for name, own in identities.items()}
    agreement = securefed.Agreement.for_arrays(
        {"w": np.zeros_like(vectors[0])}, members, rounds=rounds, **options
    )
    files = {
        name: {"folder": folder / name, "witness": folder / f"{name}.witness"} if folder else {}
        for name in members
    }
    clients = {
        name: securefed.ArrayClient(
            agreement,
            own,
            lambda *_, vector=vector: ({"w": vector}, 1),
            allow=["no-dp", "exposure"],
            **files[name],
        )
        for (name, own), vector in zip(identities.items(), vectors, strict=True)
    }
    return securefed.Coordinator(agreement, folder=folder and folder / "coordinator"), clients


def steady_rounds(vectors, dropouts):
    coordinator, clients = federation(vectors, 4, dropouts=dropouts, accept_exposure=True)
    starts = {}
    while requests := coordinator.requests():
        for name, request in requests.items():
            coordinator.receive(clients[name].handle(request))
        starts.setdefault(coordinator.round, time.process_time())
    assert np.allclose(clients["0"].arrays()["w"], vectors.mean(axis=0), atol=1e-5)
    return [starts[round + 1] - starts[round] for round in (2, 3, 4)]


def large_model(folder, rounds):
    """One client's seconds and its further copies of the model in a steady round, and the server's bytes."""
    vector = np.random.default_rng(0).standard_normal(LARGE, np.float32)
    coordinator, clients = federation([vector] * 3, rounds, folder)
    seconds, copies, stored = [], 0.0, defaultdict(int)
    while requests := coordinator.requests():
        is_steady = 2 <= coordinator.round <= rounds
        for name, request in requests.items():
            if name == "1":
                tracemalloc.start()
            start = time.process_time()
            reply = clients[name].handle(request)
            if is_steady and name == "0":
                seconds.append(time.process_time() - start)
            if name == "1":
                copies = max(copies, tracemalloc.get_traced_memory()[1] / vector.nbytes)
                tracemalloc.stop()
            coordinator.receive(reply)
        if folder:
            stored[coordinator.round] = sum(
                path.stat().st_size for path in (folder / "coordinator").iterdir()
            )
    return np.median(seconds), copies, [round(stored[own] / 1e6) for own in sorted(stored)]


def main():
    prepare_flower()
    for clients, values, dropouts, repeats in CASES:
        vectors = np.random.default_rng(0).uniform(-4, 4, (clients, values)).astype(np.float32)
        theirs, ours = [], []
        for _ in range(repeats):
            theirs.append(timed(flower, vectors, dropouts, 0)[1])
            ours += steady_rounds(vectors, dropouts)
        ratio = np.median(theirs) / np.median(ours)
        print(
            f"{clients} x {values:,}: Flower {np.median(theirs):.3f} s, "
            f"ArrayClient {np.median(ours):.3f} s, {ratio:.1f}x"
        )
    with tempfile.TemporaryDirectory() as name:
        for title, folder, rounds in (("in memory", None, 4), ("with folders", Path(name), 9)):
            seconds, copies, stored = large_model(folder, rounds)
            print(
                f"{LARGE:,} values, {title}: {seconds:.2f} s a round, {copies:.1f} copies allocated; "
                f"coordinator MB {stored}"
            )


if __name__ == "__main__":
    main()
