"""A deployed masked round, beside one of Flower's SecAgg+: python benchmarks/deployed_round.py

Both have four clients and a server as processes on loopback, with TLS, and vectors of the same length. Times
are wall-clock seconds. securefed's round includes a pass of the LSTM over a few simulated assets, and the
writes that make it crash-safe. Flower's runs under `flwr run` on stock SuperNodes, and trains nothing.
"""

import json
import logging
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from deployments import Deployment, Party
from stock_flower import stock_flower

from securefed.deployment.serve import serve
from securefed.protocol.coordinator import ProtocolCoordinator

CLIENTS, ROUNDS, FLOWER_ROUNDS = 4, 12, 2


def ours(root, dropouts):
    """The median round, and the model's size."""
    options = {"model": "lstm", "rounds": ROUNDS, "dropouts": dropouts, "accept_exposure": True}
    deployment = Deployment(root, sites=CLIENTS, allow=("no-dp", "exposure"), **options)
    began, receive = {}, ProtocolCoordinator.receive

    def timed(coordinator, reply):
        receive(coordinator, reply)
        began.setdefault(coordinator.round, time.monotonic())

    sites = [Party(root / f"{name}.log", "join", deployment.plan, root / name) for name in deployment.names]
    try:
        with patch.object(ProtocolCoordinator, "receive", timed):
            serve(deployment.plan, root / "hub", listen=deployment.address)
        for site in sites:
            site.ends_with(0)
    finally:
        for site in sites:
            site.end()
    rounds = [end - start for start, end in pairwise(began.values())][1:]  # the first only counts the assets
    return statistics.median(rounds), sum(layer.size for layer in deployment.model("plant-0").values())


def flower(root, values):
    """The faster round. The first also waits for the nodes and installs the app."""
    out = root / "seconds.json"
    with stock_flower(root, ["unused=0"] * CLIENTS) as run:
        config = f'values={values} clients={CLIENTS} rounds={FLOWER_ROUNDS} out="{out}"'
        log = run(Path(__file__).parent / "secagg_app", config)
    assert out.exists(), log
    result = json.loads(out.read_text())
    assert abs(result["mean"] - FLOWER_ROUNDS) < 0.01, log
    return min(result["seconds"])


def main():
    logging.getLogger("flwr").disabled = True
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        (simple, values), (recovering, _) = ours(Path(first), 0), ours(Path(second), 1)
        theirs = flower(Path(first), values)
    print(f"{f'{CLIENTS} clients x {values:,} values':44}{'seconds a round':>16}{'times faster':>14}")
    for title, seconds in (
        ("Flower SecAgg+, stock, one dropout allowed", theirs),
        ("securefed mask, one dropout allowed", recovering),
        ("securefed mask, no dropouts (the default)", simple),
    ):
        print(f"{title:44}{seconds:16.3f}{theirs / seconds:14.1f}")


if __name__ == "__main__":
    main()
