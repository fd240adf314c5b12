"""The protocol between processes: only bytes cross the queues, and each key stays in its own process."""

import multiprocessing

import torch

import securefed

NAMES = ("north", "south", "west")


def build_module():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def site(name, inbox, outbox):
    identity = securefed.Identity.generate()
    outbox.put(identity.public.text)
    # Real members get the agreement from each other, or compare its fingerprint, never trusting the server.
    agreement = securefed.Agreement.from_bytes(inbox.get())
    wear = torch.linspace(0, 1, 40)[:, None]
    simulated = [(wear + 0.1 * torch.randn(40, 4), 1 - wear) for _ in range(20)]

    def show(progress):
        if progress.round % 10 == 0:
            print(f"{name}: round {progress.round} of {progress.rounds}, loss {progress.loss:.4f}\n", end="")

    client = securefed.Client(
        agreement, identity, build_module(), torch.nn.MSELoss(), simulated, allow=["no-dp"], on_round=show
    )
    while not client.done:
        outbox.put(client.handle(inbox.get()))
        if client.error:
            raise client.error


def main():
    context = multiprocessing.get_context("spawn")
    inboxes, outboxes = ({name: context.Queue() for name in NAMES} for _ in range(2))
    sites = [context.Process(target=site, args=(n, inboxes[n], outboxes[n]), daemon=True) for n in NAMES]
    for process in sites:
        process.start()
    members = {name: outboxes[name].get(timeout=120) for name in NAMES}
    agreement = securefed.Agreement.draft(build_module(), members, personal=["2"], rounds=20)
    for inbox in inboxes.values():
        inbox.put(agreement.to_bytes())

    coordinator = securefed.Coordinator(agreement)
    while not coordinator.done:
        requests = coordinator.requests()
        for name, request in requests.items():
            inboxes[name].put(request)
        for name in requests:
            coordinator.receive(outboxes[name].get(timeout=120))
    for process in sites:
        process.join()
    print(f"done after {coordinator.round} secure sums on simulated data")


if __name__ == "__main__":
    main()
