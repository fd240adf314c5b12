"""Three companies train their own torch module, privately, on simulated data."""

import torch

import securefed


def fleet(assets):  # one item an asset: its readings, and the RUL at each of them
    wear = torch.linspace(0, 1, 40)[:, None]
    return [(wear + 0.1 * torch.randn(40, 4), 1 - wear) for _ in range(assets)]


module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
loss = torch.nn.MSELoss()
keys = {name: securefed.Identity.generate() for name in ("north", "south", "west")}
members = {name: identity.public for name, identity in keys.items()}
agreement = securefed.Agreement.draft(module, members, rounds=60, learning_rate=0.03, epsilon=3, assets=600)

allow = ["no-ledger"]  # for simulated data only: a real site passes its ledger
clients = {n: securefed.Client(agreement, keys[n], module, loss, fleet(200), allow=allow) for n in members}
coordinator = securefed.Coordinator(agreement)
while not coordinator.done:
    for name, request in coordinator.requests().items():
        coordinator.receive(clients[name].handle(request))

readings, rul = fleet(1)[0]
error = loss(clients["north"].model()(readings), rul).item()
print(f"squared error {error:.4f} on simulated data, at epsilon {clients['north'].epsilon:.2f}")
