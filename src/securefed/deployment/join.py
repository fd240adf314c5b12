"""A site's process."""

import math
import time
from pathlib import Path

from securefed.crypto.identity import PublicIdentity
from securefed.deployment.journal import STATUS, Say, Status
from securefed.deployment.participant import Participant, open_site
from securefed.deployment.plan import coordinator_of, find_run
from securefed.deployment.site import Site, split_address
from securefed.deployment.stops import hold_up
from securefed.errors import InputError, RunError
from securefed.experiments.result import Result
from securefed.protocol.client import LostFolder
from securefed.protocol.refusals import PlanMismatch, Refusal
from securefed.rul.models.factory import ModelOption
from securefed.transport.flower.supernode import Connection, Disconnected, Released

RECONNECT_SECONDS = 1.0
LINGER_SECONDS = 60.0  # that a finished site gives the coordinator to take its receipt


def join(
    plan_file: Path,
    site: Path,
    *,
    out: Path | None = None,
    coordinator: str | None = None,
    start: Path | None = None,
    model: ModelOption | None = None,
    evidence: bool = True,
    say: Say = lambda _: None,
) -> Result:
    """Join or resume the plan's run, and wait for the coordinator however long it is away.

    Args:
        plan_file: the plan that all parties share.
        site: the site's folder or its site file.
        out: the run folder, in place of the one for this plan under the site's runs/.
        coordinator: its host:port, in place of the site file's.
        start: the earlier run's folder or shared model, if the plan pins one.
        model: this site's copy of the plan's own model, if it has one.
        evidence: if false, the site does not train alone afterwards, to compare the shared model with.
        say: gets each line of progress.
    """
    settings, home = Site.locate(site)
    split_address(address := coordinator or settings.coordinator)
    plan, folder = find_run(plan_file, home, out, model)
    # A run that is over needs no coordinator, and the plan of a Flower app may name none.
    key = None if (folder / STATUS).exists() and Status.read(folder).released else coordinator_of(plan)
    with open_site(plan, settings, home, folder, start=start, model=model, say=say) as participant:
        say(f"Joining the plan {plan.manifest().fingerprint} as {settings.name!r}. Run folder: {folder}")
        for warning in participant.warnings:
            say(f"warning: {warning}")
        if key is None:
            say("This run has finished before. Another run of the same plan needs another folder.")
        else:
            _take_part(participant, address, key)
        return participant.keep_results(evidence=evidence)


def _take_part(participant: Participant, address: str, coordinator: PublicIdentity) -> None:
    client, leave_at = participant.client, math.inf

    def stays(trouble: str | None = None) -> bool:
        """Report. If the client cannot go on, raise its error, now that its stop has been sent."""
        nonlocal leave_at
        if isinstance(error := client.error, PlanMismatch):
            raise InputError(str(error))
        if client.ended and (error or trouble):
            raise RunError(f"{client.ended}; this site has left the run for good")
        if isinstance(error, LostFolder):
            raise RunError(participant.explain_lost_folder())
        if error and not isinstance(error, Refusal):
            raise error
        if error and not trouble:
            trouble = f"the last request was refused ({error})"
        waiting = f" Waiting: {trouble}. This site keeps trying." if trouble else ""
        participant.journal.report(lambda: participant.describe() + waiting)
        if client.done:
            leave_at = min(leave_at, time.monotonic() + LINGER_SECONDS)
        return time.monotonic() < leave_at

    while True:
        try:
            with Connection(address, participant.identity, coordinator) as connection:
                while stays(None if client.error else hold_up(client.manifest, connection.stopped)):
                    connection.exchange(participant.handle)
            return
        except Released:
            if not client.is_member and not client.done:
                client.withdraw()
                raise RunError(f"{client.ended}, which cannot join it later: wait for a new run") from None
            if not client.done:
                raise RunError("the coordinator's run is over, and this folder was no part of it") from None
            participant.journal.status.released = True
            return
        except Disconnected as error:
            if not stays(str(error)):
                return
            time.sleep(RECONNECT_SECONDS)
