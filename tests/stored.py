"""What the fixtures in tests/formats were made with, and are opened with."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

import securefed

CENTRAL = {"strategy": "central"}
MODELS = {
    "trend": {"strategy": "fedper", "hidden": 2},
    "lstm": {"hidden": 2, "strategy": "central"},
    "convgru": {"hidden": 2, "strategy": "central", "features": "own"},
    "mlp": {"hidden": 2, "features": "thesis"},
    "gbdt": {"depth": 2, "bins": 4},
    "km": CENTRAL,
    "cox": CENTRAL,
    "forest": {"rows": 8, **CENTRAL},
}
SWEEP = {"epsilon": [3], "seeds": 1, "jobs": 1, "baselines": False}
EMBEDDED_ROUNDS = 3


def small_module():
    return torch.nn.Linear(2, 1)


def embedded_client(agreement, name):
    data, loss = [(torch.ones(3, 2), torch.ones(3, 1))] * 2, torch.nn.MSELoss()
    identity = securefed.Identity.load(f"embedded/{name}.pem")
    return securefed.Client(
        agreement, identity, small_module(), loss, data, folder=f"embedded/{name}", allow=["no-dp"]
    )


@contextmanager
def embedded_parties():
    agreement = securefed.Agreement.from_bytes(Path("embedded/agreement").read_bytes())
    with ExitStack() as stack:
        clients = {name: stack.enter_context(embedded_client(agreement, name)) for name in "abc"}
        yield stack.enter_context(securefed.Coordinator(agreement, folder="embedded/server")), clients


def exchange(coordinator, clients):
    for name, request in coordinator.requests().items():
        coordinator.receive(clients[name].handle(request))
