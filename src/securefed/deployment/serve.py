"""The coordinator's process."""

from pathlib import Path

from securefed.deployment.journal import Say
from securefed.deployment.keys import load_key
from securefed.deployment.orchestrator import PATIENCE_SECONDS, open_coordinator
from securefed.deployment.plan import coordinator_of, find_run
from securefed.deployment.site import DEFAULT_ADDRESS, KEY_FILE, split_address
from securefed.errors import InputError
from securefed.transport.flower.superlink import superlink


def serve(
    plan_file: Path,
    key: Path,
    *,
    out: Path | None = None,
    listen: str = DEFAULT_ADDRESS,
    patience: float = PATIENCE_SECONDS,
    say: Say = lambda _: None,
) -> Path:
    """Start or resume a run as its coordinator, and return its folder at the end.

    Args:
        plan_file: the plan, with every party's public key.
        key: the coordinator's private key, or the folder that holds it.
        out: the run folder, in place of one beside the key.
        listen: the host and port at which sites connect.
        patience: the seconds after which a stage goes on without silent sites, if the plan allows that.
        say: gets each line of progress.
    """
    host, port = split_address(listen)
    key = key / KEY_FILE if key.is_dir() else key
    own = load_key(key).public
    plan, folder = find_run(plan_file, key.parent, out)
    if own != coordinator_of(plan):
        raise InputError(
            f"the plan gives the coordinator the key {coordinator_of(plan).fingerprint}, "
            f"but {key} is {own.fingerprint}"
        )
    with (
        superlink(plan.manifest().roster, key, host, port) as link,
        open_coordinator(plan, folder, say) as orchestrator,
    ):
        say(f"Serving the plan {plan.manifest().fingerprint} at {listen}. Run folder: {folder}")
        orchestrator.run(link, patience)
    return folder
