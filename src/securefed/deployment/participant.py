"""A site in one run, over any transport: its checks before joining, its replies, and what it keeps."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from securefed.crypto.identity import Identity
from securefed.deployment.fleet import read_fleet
from securefed.deployment.journal import STATUS, Journal, Say, open_run
from securefed.deployment.keys import load_key
from securefed.deployment.plan import check_is_network
from securefed.deployment.site import EXTRACT_FILE, Site, within
from securefed.deployment.start import SHARED_MODEL, read_start, shared_model
from securefed.dp.accounting import merged
from securefed.dp.ledger import Ledger
from securefed.errors import InputError
from securefed.experiments.evidence import with_evidence, with_unseen
from securefed.experiments.folder import EVIDENCE, write_json, write_models, write_report
from securefed.experiments.result import Result, privacy_spent, score
from securefed.files import client_folder, write_atomically
from securefed.learning.client import TaskClient
from securefed.learning.policy import IN_SITE_FILE, check_policy
from securefed.protocol.account import admit
from securefed.protocol.refusals import Outdated
from securefed.rul.adequacy import fleet_warnings
from securefed.rul.fleet import Fleet
from securefed.rul.models import model_of
from securefed.rul.models.factory import ModelOption
from securefed.rul.plan import Plan
from securefed.rul.resolve import warnings_of
from securefed.rul.task import FleetTask


@dataclass(eq=False)
class Participant:
    """A site that has passed its checks. Make one with `open_site`."""

    task: FleetTask
    identity: Identity
    fleet: Fleet
    ledger: Ledger
    client: TaskClient
    journal: Journal

    @property
    def plan(self) -> Plan:
        return self.task.configuration

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """What the site's owner should hear before it trains. Nothing that is sent depends on them."""
        return (*warnings_of(self.plan), *fleet_warnings(self.plan, {self.client.name: self.fleet}))

    def handle(self, request: bytes) -> bytes:
        """Like `Client.handle`: a failure is answered with a stop, and kept in `client.error`."""
        reply, status = self.client.handle(request), self.journal.status
        status.downloaded += len(request)
        status.uploaded += len(reply)
        status.round = self.client.round
        return reply

    def describe(self) -> str:
        """Where the run stands at this site, in one line."""
        if ended := self.client.ended:
            return f"This site has left the run for good: {ended}."
        if self.client.run is None:
            return "Waiting for all sites to join."
        if self.client.done:
            return f"Finished after {self.client.round} rounds, {self._budget()}."
        if self.task.learner.describe() is None:
            return f"Confirming the last sum, {self._budget()}."
        return (
            f"Round {self.client.round + 1} ({self.task.learner.progress():.0%} trained), {self._budget()}."
        )

    def explain_lost_folder(self) -> str:
        """What to do when the coordinator's run has begun without this folder."""
        outcome = "the run cannot go on"
        if self.plan.aggregation.dropouts:
            outcome = "this site stays a dropout for the rest of the run"
        text = (
            f"this site has joined the coordinator's run, but {self.journal.folder} has no record of it. "
            f"If that run's folder is elsewhere, give it with --out. If it is lost, {outcome}. "
            "For a new run, every party gives the plan a new name or chooses a new --out"
        )
        if self.plan.privacy:
            text += ", and `securefed ledger` shows and releases the budget that the lost run holds"
        return text

    def keep_results(self, *, evidence: bool = True) -> Result:
        """Keep the model, then add the evidence and the report. Without `evidence` it does not train alone.

        How long this takes depends on the site's data, so no reply to the coordinator may wait for it.
        """
        result, name, folder = self.keep_model(), self.client.name, self.journal.folder
        if evidence:
            self.journal.say("The model is saved. Comparing it with what this site would have had alone.")
        result = with_unseen(result, {name: self.task}, {name: self.fleet})
        result = with_evidence(result, {name: self.fleet}, train_alone=evidence, device=self.task.device)
        if evidence or not (client_folder(folder, name) / EVIDENCE).exists():  # or a fuller one would be lost
            write_report(result, folder)
        return result

    def keep_model(self, *, report: bool = False) -> Result:
        """Write the model, metrics and ledger, and if asked a `report` without evidence.

        After a kill in the middle, all are written again.
        """
        assert self.client.done
        plan, name, folder, status = self.plan, self.client.name, self.journal.folder, self.journal.status
        predictors = {name: self.task.result()}
        predictions, metrics = score(plan, predictors, {name: self.fleet.test})
        shared = shared_model(predictors[name]) if plan.training.is_network else None
        result = Result(
            plan=plan,
            metrics=metrics,
            privacy=privacy_spent(plan, [self.client.charges]),
            predictors=predictors,
            predictions=predictions,
            curves={name: self.task.learner.curves()},
            cost={"rounds": self.client.round, "uploaded": status.uploaded, "downloaded": status.downloaded},
            notes=(*self.warnings, *self.fleet.notes, *self._notes()),
            warnings=self.warnings,
            folder=folder,
            protocol=self.client.version,
        )
        if status.state != "finished":
            if shared:
                write_atomically(folder / SHARED_MODEL, shared)
            write_json(client_folder(folder, name) / EXTRACT_FILE, self._ledger_extract())
            write_models(result, folder)
            if report:
                write_report(result, folder)
            status.state = "finished"
        self.journal.report(self.describe, now=True)
        if shared:
            self.journal.say(f'A later plan can begin here: start = "{hashlib.sha256(shared).hexdigest()}"')
        return result

    def keep_model_so_far(self) -> str:
        """Write the shared model of a run that cannot go on, and say how a new run begins with it."""
        new_run = "For a new run, give the plan a new `name`"
        if not self.plan.training.is_network or not self.task.learner.progress():
            return f"It has trained no network to start from. {new_run}"
        write_atomically(
            path := self.journal.folder / SHARED_MODEL, shared := shared_model(self.task.result())
        )
        return (
            f"Its model so far is in {path}. {new_run} and "
            f'start = "{hashlib.sha256(shared).hexdigest()}", and pass this file to every `join --start`'
        )

    def _budget(self) -> str:
        if (privacy := self.plan.privacy) is None:
            return "no differential privacy"
        return (
            f"epsilon {self.client.epsilon:.3g} of {privacy.epsilon:g} spent; "
            f"the ledger counts {self.ledger.counted():.3g} against its cap of {self.ledger.policy.cap:g}"
        )

    def _notes(self) -> Iterator[str]:
        if self.plan.privacy and (
            self.plan.start or any(entry.run != self.client.run for entry in self.ledger.entries())
        ):
            built_on = ", and not the model that it started from" if self.plan.start else ""
            yield (
                f"The epsilon of this run covers this run alone{built_on}. "
                f"All of this site's private runs together come to at most {self.ledger.counted():.3g}."
            )
        if self.plan.privacy and self.ledger.runs_without_dp():
            yield "This site has also taken part without differential privacy, which no epsilon covers."

    def _ledger_extract(self) -> dict[str, object]:
        entries = [entry for entry in self.ledger.entries() if entry.run == self.client.run]
        return {
            "format": 1,
            "run": (self.client.run or b"").hex(),
            "private": self.plan.privacy is not None,
            "charged_rounds": len(entries),
            "charges": [asdict(event) for event in merged(entry.event for entry in entries)],
            "policy": asdict(self.ledger.policy),
            "counted_against_the_cap": self.ledger.counted(),
            "runs_without_dp": [run.hex() for run in self.ledger.runs_without_dp()],
        }


def _listed_identity(plan: Plan, site: Site, home: Path) -> Identity:
    """The site's identity, if the plan lists it."""
    identity, listed = load_key(within(home, site.key)), plan.manifest().roster.get(site.name)
    if listed is None:
        raise InputError(f"the plan has no client named {site.name!r}")
    if listed != identity.public:
        raise InputError(
            f"the plan gives {site.name!r} the key {listed.fingerprint}, "
            f"but this site's is {identity.public.fingerprint}"
        )
    return identity


@contextmanager
def open_site(
    plan: Plan,
    site: Site,
    home: Path,
    folder: Path,
    *,
    start: Path | None = None,
    model: ModelOption | None = None,
    say: Say,
) -> Iterator[Participant]:
    """Every check that may depend on the site's data comes here, before anything is sent."""
    identity = _listed_identity(plan, site, home)
    for kept in (site.ledger, site.key):
        if within(home, kept).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{kept} outlives every run, so it cannot lie in the run folder {folder}")
    if site.device != "cpu":
        check_is_network(plan)
    ledger, own = site.open_ledger(home), client_folder(folder, site.name)
    # The client makes these checks too, but a plan that is refused should leave no folder.
    terms = check_policy(plan, (), ledger, remedy=IN_SITE_FILE)
    if not (folder / STATUS).exists():
        admit(ledger, terms, own)
    agreed = model_of(plan, model, training=True)
    weights, fleet = read_start(plan, start), read_fleet(plan, site, home)
    task = FleetTask(
        plan,
        site.name,
        fleet.train,
        agreed,
        weights,
        site.device,
        has_tests=bool(fleet.test),
        tables=fleet.tables,
    )
    task.learner  # noqa: B018
    with (
        open_run(folder, plan, site.name, say) as journal,
        TaskClient(
            plan.manifest(), identity, task, folder=own, ledger=ledger, witness=site.witness_file(home)
        ) as client,
    ):
        if client.run and not client.done and journal.status.inputs not in ("", task.digest().hex()):
            raise InputError("this folder's run began with other data: put the old data back")
        participant = Participant(task, identity, fleet, ledger, client, journal)
        if isinstance(client.ended, Outdated):
            raise InputError(f"{client.ended}. {participant.keep_model_so_far()}")
        yield participant
