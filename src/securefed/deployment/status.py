"""What `securefed status` says of a run folder, a site or a plan. It changes nothing and needs no network."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from securefed.deployment.journal import STATUS, Status, in_use
from securefed.deployment.keys import load_key
from securefed.deployment.site import KEY_FILE, SITE_FILE, Site, within
from securefed.deployment.spending import describe_ledger
from securefed.errors import InputError
from securefed.protocol.messages import VERSION
from securefed.protocol.refusals import OUTDATED
from securefed.protocol.store import CLIENT_FILE, COORDINATOR_FILE, protocol_version


def status(path: Path) -> Iterator[str]:
    """Lines that describe `path`: a run folder, a site's or the coordinator's folder, or a plan file."""
    if (path / STATUS).is_file():
        yield from _run(path)
    elif (path / SITE_FILE).is_file() or path.name == SITE_FILE:
        site, home = Site.locate(path)
        yield f"Site {site.name!r}, fingerprint {load_key(within(home, site.key)).public.fingerprint}"
        yield from describe_ledger(site, home)
        yield from _runs(home)
    elif (path / KEY_FILE).is_file():
        yield f"Coordinator, fingerprint {load_key(path / KEY_FILE).public.fingerprint}"
        yield from _runs(path)
    elif path.is_file():
        yield from _plan(path)
    else:
        raise InputError(f"{path} is no plan, no folder of a site or coordinator, and no deployed run")


def _run(folder: Path) -> Iterator[str]:
    found = Status.read(folder)
    who, command = (f"site {found.site!r}", "join") if found.site else ("the coordinator", "serve")
    yield f"{folder}: {who}, plan {found.fingerprint}"
    yield f"  {found.text} ({max(time.time() - found.written, 0):.0f} s ago)"
    if found.state != "finished" and _is_outdated(folder):
        yield (
            f"  {OUTDATED.capitalize()}. At a site, the same `securefed join` saves its model so far as the "
            "start of a new run, and frees the rest of its budget."
        )
    elif found.state != "finished" and not in_use(folder):
        mend = "If that can be mended, run" if found.state == "failed" else "Run"
        yield f"  No process is at work here. {mend} the same `securefed {command}` again to go on."


def _is_outdated(folder: Path) -> bool:
    files = [*folder.glob(f"clients/*/{CLIENT_FILE}"), *folder.glob(f"coordinator/{COORDINATOR_FILE}")]
    return any(protocol_version(file) != VERSION for file in files)


def _runs(home: Path) -> Iterator[str]:
    for path in sorted(home.glob(f"runs/*/{STATUS}"), key=lambda path: path.stat().st_mtime):
        yield from _run(path.parent)


def _plan(path: Path) -> Iterator[str]:
    from securefed.deployment.plan import coordinator_of, read_plan, run_folder

    # No party is named, so a stored run is looked for in those at hand.
    homes = [home for near in (path.parent, Path()) for home in (near, *near.glob("*/"))]
    plan = read_plan(
        path, has_begun=lambda own: any(os.access(run_folder(own, home), os.R_OK) for home in homes)
    )
    yield f"{plan.manifest().fingerprint}  the plan, with all of its settings and keys"
    if plan.coordinator:
        yield f"{coordinator_of(plan).fingerprint}  the coordinator"
    for name, identity in plan.manifest().roster.items():
        yield f"{identity.fingerprint}  site {name!r}"
