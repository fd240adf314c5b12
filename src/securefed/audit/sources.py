"""What an audit reads: the transcript, the sites' records and the signed plan."""

from collections.abc import Sequence
from pathlib import Path

from securefed.audit.evidence import Check, judged
from securefed.errors import InputError
from securefed.experiments.folder import PLAN
from securefed.learning.settings import Privacy
from securefed.protocol.manifest import Manifest
from securefed.protocol.store import CLIENT_FILE, COORDINATOR_FILE
from securefed.protocol.transcript import Transcript
from securefed.rul.plan import Plan


def open_transcript(folder: Path) -> Transcript:
    """The transcript in a run's `folder`, or in a coordinator's own."""
    for own in (folder / "coordinator", folder):
        if (own / COORDINATOR_FILE).is_file():
            return Transcript(own)
    if (folder / PLAN).is_file() and not (training := Plan.read(folder / PLAN).training).federated:
        raise InputError(
            f"{folder} is a {training.strategy} run, in which nothing goes to a coordinator: "
            "it has no transcript to audit"
        )
    raise InputError(
        f"{folder} is not the folder of a federated run: it has no coordinator/{COORDINATOR_FILE}"
    )


def site_records(folder: Path, sites: Sequence[Path]) -> list[Path]:
    """The folders that hold a client's own record, in the run folder or at the sites."""

    def records(home: Path) -> list[Path]:
        files = [home / CLIENT_FILE, *sorted(home.glob(f"clients/*/{CLIENT_FILE}"))]
        return [file.parent.resolve() for file in files if file.is_file()]

    for site in sites:
        if not records(site):
            raise InputError(f"{site} is not a site's folder: it has no {CLIENT_FILE}")
    return list(dict.fromkeys(record for home in (folder, *sites) for record in records(home)))


def signed_plan(folder: Path, manifest: Manifest) -> tuple[Plan | None, Privacy | None, Check]:
    """The audit goes by the transcript's plan, which the clients signed. An embedded run has no Plan."""
    tables = manifest.plan if isinstance(manifest.plan, dict) else {}
    try:
        privacy = Privacy.parse(tables["privacy"]) if tables.get("privacy") else None
        plan = Plan.parse(tables) if "data" in tables else None
    except InputError as error:
        raise InputError(
            f"the plan in {COORDINATOR_FILE} is damaged, or of a later version of securefed: {error}"
        ) from None
    if not (folder / PLAN).is_file():
        check = Check("plan", "not checked", f"The folder has no {PLAN}; the signed plan is used.")
        if plan is None:
            check = Check("plan", "not promised", "An embedded run keeps no plan beside the signed one.")
        return plan, privacy, check
    stored = Plan.read(folder / PLAN)
    roster = manifest.roster
    faults = []
    if plan is None or stored.public_bytes() != plan.public_bytes() or stored.aggregation != manifest.rules:
        difference = Manifest(stored.aggregation, roster, stored.public_bytes()).difference(manifest.document)
        faults.append(f"{PLAN} is not the plan that was signed: {difference}, in the transcript.")
    for member in stored.clients:
        if member.name not in roster or (
            member.key and member.key.strip().lower() != roster[member.name].text
        ):
            faults.append(f"The transcript's roster does not have the identity of {member.name!r}.")
    return plan, privacy, judged("plan", faults, f"{PLAN} matches the transcript's plan, rules and roster.")
