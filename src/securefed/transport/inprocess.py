"""All parties in one process, talking in the same bytes as across machines."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from securefed.crypto.identity import Identity, PublicIdentity
from securefed.dp.events import Gaussian
from securefed.dp.noise import Noise
from securefed.errors import RunError
from securefed.files import client_folder
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.coordinator import ProtocolCoordinator
from securefed.protocol.learner import Learner, Query
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import StageName
from securefed.protocol.release import plan_release

OnRound = Callable[[int, Query], None]
Away = Callable[[str, int, StageName], bool]  # whether a client is unreachable in a round and stage
Tap = Callable[[str, bytes, bytes], None]  # sees a client's name, the request and the reply


@dataclass(frozen=True)
class Summary:
    """What a run took.

    Args:
        rounds: the number of secure sums.
        exchanges: how often the coordinator sent requests and got replies.
        uploaded: the bytes that all clients together sent.
        downloaded: the bytes that all clients together received.
        charges: for each client's name, the privacy charge of each of its uploads.
        forced: how many values of private sums were forced into range.
    """

    rounds: int
    exchanges: int
    uploaded: int
    downloaded: int
    charges: Mapping[str, tuple[Gaussian, ...]]
    forced: int = 0


@dataclass(frozen=True)
class _SharedIdentity(PublicIdentity):
    """Lets the parties in one process check a signature once between them, instead of once each."""

    checked: dict[bytes, None] = field(default_factory=dict, compare=False)

    def verify(self, signature: bytes, message: bytes) -> None:
        if signature + message not in self.checked:
            super().verify(signature, message)
            self.checked[signature + message] = None
            if len(self.checked) > 8:
                del self.checked[next(iter(self.checked))]


class Simulation:
    """A coordinator and its clients in one process, to be driven one exchange at a time.

    Args:
        rules: the settings of secure aggregation.
        learners: for each client's name, what `open_client` takes: by default, a learner.
        open_client: builds a client, from the arguments of `ProtocolClient`.
        plan: the JSON that goes into the manifest.
        folder: where the parties leave their records, if anywhere.
        noise: gives the source of noise for a client's name.
        on_round: called once for each round, after the exchange in which clients first absorb its total.
        tap: called with a client's name, each request to it, and its reply.
        identities: the clients' keys by name, in place of fresh ones.
        share_checks: if false, the parties share no work, so each takes the time it would on its own machine.
    """

    def __init__(
        self,
        rules: Aggregation,
        learners: Mapping[str, Any],
        *,
        open_client: Callable[..., ProtocolClient] = ProtocolClient,
        plan: bytes = b"{}",
        folder: Path | None = None,
        noise: Callable[[str], Noise] | None = None,
        on_round: OnRound | None = None,
        tap: Tap | None = None,
        identities: Mapping[str, Identity] | None = None,
        share_checks: bool = True,
    ) -> None:
        self.identities = identities or {name: Identity.generate() for name in learners}
        roster = {name: own.public for name, own in self.identities.items()}
        self.manifest = Manifest(rules, roster, plan)
        if share_checks:
            self.manifest.identities = tuple(_SharedIdentity(own.key) for own in self.manifest.identities)
        self._on_round, self._tap = on_round, tap
        self._absorbed: dict[int, Query] = {}
        self._reported = self._exchanges = self._uploaded = self._downloaded = 0
        with ExitStack() as parties:
            self.clients = {
                name: parties.enter_context(
                    open_client(
                        self.manifest if share_checks else Manifest(rules, roster, plan),
                        self.identities[name],
                        learner,
                        folder=folder and client_folder(folder, name),
                        durable=False,
                        on_round=self._absorbed.__setitem__,  # no cycle, so memory is freed at once
                        **{"noise": noise(name)} if noise else {},
                    )
                )
                for name, learner in learners.items()
            }
            self.coordinator = parties.enter_context(
                ProtocolCoordinator(self.manifest, folder=folder and folder / "coordinator", durable=False)
            )
            self._parties = parties.pop_all()

    def exchange(self, away: Away | None = None) -> bool:
        """Ask the clients that can be reached, and go on without the others if the rules allow it.

        Return whether anything happened. A client's own error is raised.
        """
        coordinator = self.coordinator
        round, stage, requests = coordinator.round, coordinator.stage, coordinator.requests()
        reached = [name for name in requests if not (away and away(name, round, stage))]
        for name in reached:
            client = self.clients[name]
            reply = client.handle(requests[name])
            self._downloaded += len(requests[name])
            self._uploaded += len(reply)
            if self._tap:
                self._tap(name, requests[name], reply)
            if client.error:
                client.error.add_note(f"at the client {name!r}")
                raise client.error
            coordinator.receive(reply)
        if reached:
            self._exchanges += 1
        while query := self._absorbed.get(self._reported):
            if self._on_round:
                self._on_round(self._reported, query)
            self._reported += 1
        return bool(reached) or coordinator.move_on()

    def run(self, away: Away | None = None) -> Summary:
        """Run to the end, without the clients that are `away`. Raises `RunError` if too many are."""
        while self.exchange(away):
            pass
        coordinator = self.coordinator
        if not coordinator.done:
            raise RunError(
                f"round {coordinator.round} is paused in the {coordinator.stage} stage: "
                f"it cannot go on without {', '.join(map(repr, coordinator.missing))}"
            )
        charges = {name: tuple(client.charges) for name, client in self.clients.items()}
        forced = sum(client.forced for client in self.clients.values())
        return Summary(coordinator.round, self._exchanges, self._uploaded, self._downloaded, charges, forced)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._parties.close()


def simulate(
    rules: Aggregation, learners: Mapping[str, Any], *, away: Away | None = None, **options: Any
) -> Summary:
    """Run a `Simulation` with these options to its end. Without a folder nothing touches the disk."""
    with Simulation(rules, learners, **options) as simulation:
        return simulation.run(away)


def run_alone(learner: Learner, *, noise: Noise | None = None, on_round: OnRound | None = None) -> Summary:
    """Run `learner` with the same rounding and noise as in a federation, but with nobody else in the sum.

    The summary has its charges under the name "alone".
    """
    noise, rounds, forced = noise or Noise(), 0, 0
    charges = []
    while (query := learner.describe()) is not None:
        release = plan_release(query, 1, 1)
        tally, count = release.quantise(learner.contribute(), noise)
        learner.absorb(release.total(tally))
        if query.charge:
            charges.append(query.charge)
        if on_round:
            on_round(rounds, query)
        rounds, forced = rounds + 1, forced + count
    return Summary(rounds, 0, 0, 0, {"alone": tuple(charges)}, forced)
