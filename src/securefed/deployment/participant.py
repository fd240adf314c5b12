"""A site in one run, over any transport: its checks before joining, its replies, and what it keeps."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from securefed.crypto.identity import Identity
from securefed.deployment.agreement import Agreement
from securefed.deployment.journal import STATUS, Journal, Say, Status, open_run
from securefed.deployment.keys import load_key
from securefed.deployment.local import build_learner, hash_of, read_fleet
from securefed.deployment.site import EXTRACT_FILE, Site, within
from securefed.deployment.start import SHARED_MODEL, read_start, shared_model
from securefed.dp.accounting import epsilon, merged
from securefed.dp.ledger import Ledger
from securefed.errors import InputError
from securefed.experiments.folder import write_json, write_result
from securefed.experiments.result import Result, privacy_spent, score
from securefed.files import client_folder, write_atomically
from securefed.learning.budget import check_fleet
from securefed.learning.policy import IN_SITE_FILE, check_policy
from securefed.learning.trainee import Trainee
from securefed.protocol.account import admit
from securefed.protocol.client import Client
from securefed.rul.fleet import Fleet
from securefed.rul.models import model_of
from securefed.rul.models.network import Network
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor
from securefed.rul.resolve import warnings_of


@dataclass(eq=False)
class Participant:
    plan: Plan
    identity: Identity
    fleet: Fleet
    learner: Trainee
    ledger: Ledger
    client: Client
    journal: Journal

    def handle(self, request: bytes) -> bytes:
        """Like `Client.handle`: a failure is answered with a stop, and kept in `client.error`."""
        reply, status = self.client.handle(request), self.journal.status
        status.downloaded += len(request)
        status.uploaded += len(reply)
        status.round = self.client.round
        return reply

    def describe(self) -> str:
        if ended := self.client.ended:
            return f"This site has left the run for good: {ended}."
        if self.client.run is None:
            return "Waiting for all sites to join."
        if self.client.done:
            return f"Finished after {self.client.round} rounds, {self._budget()}."
        if self.learner.describe() is None:
            return f"Confirming the last sum, {self._budget()}."
        return f"Round {self.client.round + 1} ({self.learner.progress():.0%} trained), {self._budget()}."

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

    def keep_results(self) -> Result:
        """Write the model, metrics, ledger and report. After a kill in the middle, all are written again."""
        assert self.client.done
        plan, name, folder, status = self.plan, self.client.name, self.journal.folder, self.journal.status
        predictors = {name: Predictor.trained(plan, name, self.learner.export(), self.fleet.train)}
        predictions, metrics = score(plan, predictors, {name: self.fleet.test})
        shared = shared_model(plan, predictors[name].learnt) if isinstance(model_of(plan), Network) else None
        result = Result(
            plan=plan,
            metrics=metrics,
            privacy=privacy_spent(plan, [self.client.charges]),
            predictors=predictors,
            predictions=predictions,
            curves={name: self.learner.curves()},
            cost={"rounds": self.client.round, "uploaded": status.uploaded, "downloaded": status.downloaded},
            notes=(*warnings_of(plan), *self.fleet.notes, *self._notes()),
            folder=folder,
        )
        if status.state != "finished":
            if shared:
                write_atomically(folder / SHARED_MODEL, shared)
            write_json(client_folder(folder, name) / EXTRACT_FILE, self._ledger_extract())
            write_result(result, folder)
            status.state = "finished"
        self.journal.report(self.describe, now=True)
        if shared:
            self.journal.say(f'A later plan can begin here: start = "{hashlib.sha256(shared).hexdigest()}"')
        return result

    def _budget(self) -> str:
        if (privacy := self.plan.privacy) is None:
            return "no differential privacy"
        return (
            f"epsilon {epsilon(self.client.charges, privacy.delta):.3g} of {privacy.epsilon:g} spent; "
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


def _listed_identity(agreement: Agreement, site: Site, home: Path) -> Identity:
    """The site's identity, if the plan lists it."""
    identity, listed = load_key(within(home, site.key)), agreement.roster.get(site.name)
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
    agreement: Agreement, site: Site, home: Path, folder: Path, *, start: Path | None = None, say: Say
) -> Iterator[Participant]:
    """Every check that may depend on the site's data comes here, before anything is sent."""
    plan, identity = agreement.plan, _listed_identity(agreement, site, home)
    for kept in (site.ledger, site.key):
        if within(home, kept).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{kept} outlives every run, so it cannot lie in the run folder {folder}")
    ledger, own = site.open_ledger(home), client_folder(folder, site.name)
    terms = check_policy(plan, site.policy.allow, ledger, remedy=IN_SITE_FILE)
    if not (folder / STATUS).exists():  # so that a refused plan leaves no folder
        admit(ledger, terms, own)
    with ExitStack() as stack:
        weights, fleet = read_start(plan, start), read_fleet(plan, site, home)
        check_fleet(plan.privacy, site.name, len(fleet.train))
        learner = build_learner(plan, site, fleet, weights)
        fresh = Status(site=site.name, fingerprint=agreement.fingerprint)
        journal = stack.enter_context(open_run(folder, plan, fresh, say))
        client = stack.enter_context(
            Client(
                agreement.charter,
                identity,
                learner,
                folder=own,
                ledger=ledger,
                terms=terms,
                witness=site.witness(home),
            )
        )
        if not client.done:
            inputs = hash_of(fleet)
            if client.run and journal.status.inputs != inputs:
                raise InputError("the training data has changed since this run began: put the old data back")
            journal.status.inputs = inputs
            journal.save()
        yield Participant(plan, identity, fleet, learner, ledger, client, journal)
