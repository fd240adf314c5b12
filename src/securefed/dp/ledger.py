"""A site's cap on privacy loss, and the durable record of all that the site has reserved and released."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from securefed.dp import accounting
from securefed.dp.events import Gaussian
from securefed.dp.ledger_file import LedgerFile, Record
from securefed.errors import InputError, RunError

Unit = Literal["asset", "client"]
Allowance = Literal["no-dp", "no-ledger", "plain", "exposure", "no-colluders", "timing"]
Events = tuple[Gaussian, ...]


class OverBudget(InputError):
    """The run does not fit what is left of the cap. Nothing was reserved for it."""


class AlreadyCharged(RunError):
    """The round was paid for with another release, which may have left."""


class BudgetReleased(RunError):
    """The run's reservation was released, so it can spend no more."""


@dataclass(frozen=True)
class Policy:
    """What a site accepts: all of its private runs together stay within epsilon `cap` at `delta`.

    Args:
        cap: the largest epsilon of all the site's private runs together.
        delta: the delta at which the cap holds, and the largest that a run may have.
        unit: what a run's epsilon must protect, each "asset" or each "client".
        colluders: a run must withstand at least this many clients that work with the coordinator.
        allow: the risks that the site accepts: "no-dp", "no-ledger", "plain", "exposure", "no-colluders"
            and "timing".
        blind: if true, the site refuses a run whose sums the coordinator can read.
    """

    cap: float
    delta: float = 1e-5
    unit: Unit = "asset"
    colluders: int = 1
    allow: Sequence[Allowance] = ()
    blind: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.cap < math.inf and 0 < self.delta < 1 and self.colluders >= 0):
            raise InputError(
                f"a policy needs a cap above 0, a delta between 0 and 1 and colluders >= 0: {self}"
            )
        if self.unit not in ("asset", "client"):
            raise InputError(f"a policy's unit is asset or client, not {self.unit!r}")


@dataclass(frozen=True)
class Terms:
    """All that a run will release, which a ledger judges before the run begins.

    Args:
        events: the releases of the whole run.
        delta: the delta at which the run states its epsilon.
        unit: what that epsilon protects.
        guaranteed: false if the noise is seeded or turned off.
        private: false for a run without differential privacy, which has no events.
    """

    events: Events
    delta: float
    unit: Unit = "asset"
    guaranteed: bool = True
    private: bool = True


WITHOUT_DP = Terms((), 0.0, private=False)


@dataclass(frozen=True)
class LedgerEntry:
    """The charge for one upload: the id of its `run`, its `round`, and the `event` that it released."""

    run: bytes
    round: int
    event: Gaussian


@dataclass(frozen=True)
class Reservation:
    """The budget held for a run that has not ended. Pass `id` to `Ledger.release`.

    `events` are all that the run may release. `folder` is where its client keeps its state, if anywhere,
    and `since` is when it joined.
    """

    id: str
    events: Events
    folder: Path | None
    since: datetime


class Ledger:
    """The record of what all of a site's runs have reserved and spent. Threads and processes may share it.

    A ledger that is missing, damaged or replaced is refused with `InputError`.

    It is a Renyi privacy filter (Feldman and Zrnic, 2021), which is looser than the accounting of one fixed
    plan. So if the site's first plan fits the cap only by the latter, it becomes the sole plan: all releases,
    of whichever run, must stay within it. Reservations only make the filter refuse sooner.

    Args:
        path: its SQLite file, or None for a ledger in memory.
        policy: the site's cap on epsilon, and what else it requires of a run.
        create: whether a path that never held a ledger gets a new one.
        expected_id: if given, a ledger with any other `id` is refused.
    """

    def __init__(
        self, path: Path | str | None, policy: Policy, *, create: bool = True, expected_id: str | None = None
    ) -> None:
        if not isinstance(policy, Policy):
            raise InputError(f"a ledger takes a policy, such as Policy(cap=8), not {policy!r}")
        self._file = LedgerFile(None if path is None else Path(path), create=create, expected_id=expected_id)
        self.policy, self.path, self.id = policy, self._file.path, self._file.id
        self._lock = threading.Lock()

        # What the records come to. Only `_apply` changes these.
        self._limits: tuple[float, float, str] | None = None  # the stored cap, delta and unit
        self.order = math.nan
        self._sole_plan: Events = ()
        self._charges: dict[tuple[bytes, int], tuple[Gaussian, bytes]] = {}  # with the upload
        self._paid: dict[bytes, Events] = {}
        self._reserved: dict[str, Reservation] = {}
        self._run_of: dict[str, bytes] = {}  # by reservation
        self._released: set[str] = set()
        self._without_dp: list[bytes] = []
        with self._transaction(InputError):
            self._set_policy()

    def epsilon(self) -> float:
        """The site's privacy loss at the policy's delta: `counted()`, or infinity after a run without DP."""
        return math.inf if self.runs_without_dp() else self.counted()

    def counted(self) -> float:
        """How much of the cap the private runs have spent, recomputed from the entries."""
        with self._transaction():
            paid = accounting.merged(chain(*self._paid.values()))
            return accounting.epsilon(paid, self.policy.delta) if self._sole_plan else self._filtered(paid)

    def entries(self) -> tuple[LedgerEntry, ...]:
        """Every charge, oldest first."""
        with self._transaction():
            return tuple(LedgerEntry(*key, event) for key, (event, _) in self._charges.items())

    def runs_without_dp(self) -> tuple[bytes, ...]:
        """The ids of the runs to which the site has uploaded without differential privacy."""
        with self._transaction():
            return tuple(self._without_dp)

    def reservations(self) -> tuple[Reservation, ...]:
        """The runs that hold budget, oldest first."""
        with self._transaction():
            return tuple(self._reserved.values())

    def release(self, id: str) -> None:
        """Free what the reservation `id` has not spent. Its charges stay, and its run can make no more."""
        with self._transaction():
            if not isinstance(id, str) or (id not in self._reserved and id not in self._released):
                held = ", ".join(self._reserved) or "none"
                raise InputError(f"the ledger has no reservation with the id {id!r}; it has {held}")
        self.free(id)

    def close(self) -> None:
        """Do nothing. A ledger keeps no file open between calls, so it need not be closed."""

    # The rest is what a client calls.

    def admit(self, terms: Terms) -> None:
        """Refuse a new run whose `terms` break the policy or pass the budget left. It reserves nothing."""
        events = self._check(terms)
        with self._transaction(InputError):
            if terms.private:
                self._make_room(events, None)

    def reserve(self, id: str, terms: Terms, run: bytes | None = None, folder: Path | None = None) -> None:
        """Admit a private run with these `terms`, and hold its whole budget under `id`.

        Doing it again holds no more. Give the id of the `run` if it has begun, so that what it has already
        paid is not asked for again. `folder` is where its client keeps its state.
        """
        events, folder = self._check(terms), folder and folder.resolve()
        with self._transaction(InputError):
            self._refuse_released(id)
            held = self._reserved.get(id)
            if not held:
                self._make_room(events, run)
            if not held or held.folder != folder:
                self._file.add(
                    "reserve",
                    id=id,
                    run=run and run.hex(),
                    events=[astuple(event) for event in (held.events if held else events)],
                    folder=folder and str(folder),
                    since=(held.since if held else datetime.now(UTC)).isoformat(timespec="seconds"),
                )

    def free(self, id: str) -> None:
        """Release the reservation `id`, if it is held."""
        with self._transaction():
            if id in self._reserved:
                self._file.add("release", id=id)

    def charge(
        self, run: bytes, round: int, event: Gaussian, upload: bytes = b"", reservation: str | None = None
    ) -> None:
        """Record for good that `run` releases `event` in `round`. Call it before the upload leaves.

        Charging the same release again changes nothing. `upload` identifies the bytes that are sent, as their
        digest or signature does. `reservation` is the id under which the run's budget is held. Without one,
        the charge must fit beside all that others have reserved.
        """
        with self._transaction():
            if known := self._charges.get((run, round)):
                if known != (event, upload):
                    raise AlreadyCharged(f"round {round} was already charged as another release")
                return
            self._refuse_released(reservation)
            own = accounting.merged([event, *self._paid.get(run, ())])
            if reservation in self._reserved and not _within(own, self._reserved[reservation].events):
                raise RunError(f"round {round} would spend more than the run has reserved")
            if excess := self._excess(own, run, self._sole_plan, reservation):
                raise RunError(f"round {round} {excess}")
            release = {"round": round, "event": astuple(event), "upload": upload.hex()}
            self._file.add("charge", run=run.hex(), reservation=reservation, **release)

    def record_without_dp(self, run: bytes) -> None:
        """Record for good, before its first upload leaves, that a run has no differential privacy."""
        with self._transaction():
            if run not in self._without_dp:
                self._file.add("no dp", run=run.hex())

    def uploads(self, run: bytes) -> set[bytes]:
        """The `upload` of each of a run's charges."""
        with self._transaction():
            return {upload for (own, _), (_, upload) in self._charges.items() if own == run}

    @contextmanager
    def _transaction(self, failure: type[Exception] = RunError) -> Iterator[None]:
        with self._lock, self._file.transaction(failure) as records:
            for record in records:
                self._apply(record)
            yield

    def _apply(self, record: Record) -> None:
        match record["kind"]:
            case "policy":
                self._limits, self.order, self._sole_plan = tuple(record["policy"]), record["order"], ()
            case "sole plan":
                self._sole_plan = _events(record)
            case "reserve":
                id, folder = record["id"], record["folder"] and Path(record["folder"])
                since = datetime.fromisoformat(record["since"])
                self._reserved[id] = Reservation(id, _events(record), folder, since)
                if record["run"]:
                    self._run_of[id] = bytes.fromhex(record["run"])
            case "charge":
                run, event = bytes.fromhex(record["run"]), Gaussian(*record["event"])
                self._charges[run, record["round"]] = event, bytes.fromhex(record["upload"])
                self._paid[run] = accounting.merged([*self._paid.get(run, ()), event])
                if record["reservation"]:
                    self._run_of[record["reservation"]] = run
            case "release":
                del self._reserved[record["id"]]
                self._released.add(record["id"])
            case "no dp":
                self._without_dp.append(bytes.fromhex(record["run"]))

    def _set_policy(self) -> None:
        cap, delta, unit, *_ = astuple(self.policy)
        if self._limits == (cap, delta, unit):
            return
        if self._limits and (self._paid or self._reserved):
            stored = "cap {:g}, delta {:g} and unit {}".format(*self._limits)
            if self._paid:
                raise InputError(f"{self.path} has been charged under {stored}, which can no longer change")
            raise InputError(f"{self.path} holds a reservation under {stored}: release it under those first")
        # This is the order at which the cap has room for the most full-batch releases.
        self.order = max(accounting.ORDERS, key=lambda a: (cap - accounting.renyi_epsilon(0, a, delta)) / a)
        self._file.add("policy", policy=[float(cap), float(delta), unit], order=self.order)

    def _check(self, terms: Terms) -> Events:
        if not terms.private:
            return ()
        policy, events = self.policy, accounting.merged(terms.events)
        if not terms.guaranteed or any(event.noise_multiplier == 0 for event in events):
            raise InputError("the plan's noise is seeded or turned off, so it guarantees no privacy")
        if terms.unit != policy.unit:
            raise InputError(
                f"this site's policy protects each {policy.unit}, and the plan each {terms.unit}"
            )
        if terms.delta > policy.delta:
            raise InputError(f"the plan's delta of {terms.delta:g} is above this site's {policy.delta:g}")
        return events

    def _refuse_released(self, id: str | None) -> None:
        if id in self._released:
            raise BudgetReleased("the budget of this run has been released, so it cannot go on")

    def _make_room(self, events: Events, run: bytes | None) -> None:
        """Refuse a plan that does not fit. While nothing is paid or held, it may become the sole plan."""
        plan = self._sole_plan
        if not self._paid and not self._reserved:
            is_sole = (
                self._filtered(events) > self.policy.cap >= accounting.epsilon(events, self.policy.delta)
            )
            plan = events if is_sole else ()
        if excess := self._excess(events, run, plan):
            raise OverBudget(f"this plan {excess}")
        if plan != self._sole_plan:
            self._file.add("sole plan", events=[astuple(event) for event in plan])

    def _excess(self, own: Events, run: bytes | None, plan: Events, id: str | None = None) -> str | None:
        """Why the site cannot afford `own` as all of one run's releases, or None if it can.

        Any other run counts with its whole reservation while it has one, and then with what it paid.
        """
        cap, delta, unit, *_ = astuple(self.policy)
        # While nothing is paid or held, another process may open the file under another policy.
        if self._limits != (cap, delta, unit):
            return "cannot be paid for: the site's policy changed after this ledger was opened"
        held = {other: reservation.events for other, reservation in self._reserved.items() if other != id}
        covered = {run, *(self._run_of.get(other) for other in held)}
        paid = [events for other, events in self._paid.items() if other not in covered]
        events = accounting.merged(chain(own, *held.values(), *paid))
        advice = ""
        if held:
            advice = f", counting the reservations {', '.join(held)}: wait, or release an abandoned one"
        if plan:
            if _within(events, plan):
                return None
            return (
                f"would pass the site's cap of epsilon {cap:g}, all of which went to its first plan{advice}"
            )
        cost = self._filtered(events)
        if cost <= cap:
            return None
        if not self._paid and not held:
            cost = min(cost, accounting.epsilon(events, delta))
        cost = np.ceil(cost * 1000) / 1000
        return f"would take the site to epsilon {cost:g}, above its cap of {cap:g}{advice}"

    def _filtered(self, events: Events) -> float:
        divergence = accounting.renyi(events, self.order)
        return accounting.renyi_epsilon(divergence, self.order, self.policy.delta) if events else 0.0


def _events(record: Record) -> Events:
    return tuple(Gaussian(*event) for event in record["events"])


def _within(events: Events, plan: Events) -> bool:
    """Sampled releases must be as planned. Full-batch ones may split their part of the budget in any way,
    even adaptively (Smith and Thakurta, 2022).
    """
    steps = {(event.noise_multiplier, event.sampling_rate): event.steps for event in plan}
    sampled = (event for event in events if event.sampling_rate < 1)
    spent, planned = (accounting.shift(e for e in some if e.sampling_rate == 1) for some in (events, plan))
    as_planned = all(e.steps <= steps.get((e.noise_multiplier, e.sampling_rate), 0) for e in sampled)
    return as_planned and spent <= planned
