"""Three embedded clients with simulated data, for tests of users' own modules."""

import torch
from torch import nn

import securefed

IDENTITIES = {name: securefed.Identity.generate() for name in "abc"}
MEMBERS = {name: identity.public for name, identity in IDENTITIES.items()}
PRIVATE = {"epsilon": 1000, "assets": 90}


def items(count=12, rows=10, seed=0):
    inputs = torch.randn(count, rows, 4, generator=torch.Generator().manual_seed(seed))
    return [(x, 0.5 * x[:, :1] + 0.3 * x[:, 1:2].abs()) for x in inputs]


def client(agreement, module, name="a", loss=None, data=None, **options):
    options = {"allow": ["no-dp", "no-ledger"]} | options
    data = items() if data is None else data
    return securefed.Client(agreement, IDENTITIES[name], module, loss or nn.MSELoss(), data, **options)


def drive(coordinator, clients, until=None):
    while not coordinator.done and coordinator.round != until:
        for name, request in coordinator.requests().items():
            coordinator.receive(clients[name].handle(request))
    return clients


def train(modules, loss=None, data=None, **options):
    """The models of a whole run. `modules` is one for all clients, or a list with one for each."""
    modules = modules if isinstance(modules, list) else [modules] * 3
    agreement = securefed.Agreement.draft(modules[0], MEMBERS, **options)
    clients = {
        name: client(agreement, own, name, loss, data) for name, own in zip(MEMBERS, modules, strict=True)
    }
    return [own.model() for own in drive(securefed.Coordinator(agreement), clients).values()]


def error_of(model):
    inputs, targets = map(torch.stack, zip(*items(), strict=True))
    dtype = next(model.parameters()).dtype
    return (model(inputs.to(dtype)).float() - targets).square().mean().item()
