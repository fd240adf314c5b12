"""The plan of a deployment, which every party must resolve to the same bytes."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from securefed.crypto.identity import PublicIdentity
from securefed.deployment.journal import STATUS, Status
from securefed.errors import InputError
from securefed.rul.models import missing_pin
from securefed.rul.models.factory import ModelOption
from securefed.rul.plan import Plan
from securefed.rul.resolve import resolve
from securefed.rul.training import is_own


def read_plan(
    path: Path, model: ModelOption | None = None, has_begun: Callable[[Plan], bool] | None = None
) -> Plan:
    """The resolved plan in the file `path`, if it can be deployed.

    Args:
        model: tells a site the pin that a plan lacks.
        has_begun: says whether a resolved plan has a stored run. Such a run keeps the defaults that it began
            with, so that an upgrade does not start another run beside it.
    """
    written = Plan.read(path)
    if has_begun:
        for reading in (written, written.with_first_defaults()):
            with suppress(InputError):  # A plan that is refused has no run.
                if has_begun(plan := _resolved(reading, model)):
                    return plan
    try:
        return _resolved(written, model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def find_run(path: Path, home: Path, out: Path | None, model: ModelOption | None = None) -> tuple[Plan, Path]:
    """The plan in the file `path`, and the folder of its run: `out`, or else one under a party's `home`."""
    if out:
        return read_plan(
            path, model, lambda own: Status.read(out).fingerprint == own.manifest().fingerprint
        ), out
    plan = read_plan(path, model, lambda own: (run_folder(own, home) / STATUS).exists())
    return plan, run_folder(plan, home)


def coordinator_of(plan: Plan) -> PublicIdentity:
    """The coordinator's identity, which the plan must have."""
    if plan.coordinator is None:
        raise InputError("the plan has no [coordinator] table: `securefed keygen --coordinator` prints it")
    return PublicIdentity.from_text(plan.coordinator.key)


def run_folder(plan: Plan, home: Path) -> Path:
    """The same plan gives the same folder, so that running a command again resumes its run."""
    name = re.sub(r"[^\w-]+", "-", plan.name)[:40]
    return home / "runs" / f"{name}-{plan.manifest().digest[:4].hex()}"


def check_is_network(plan: Plan) -> None:
    """Refuse a model that can neither start from earlier weights nor use a device."""
    if not plan.training.is_network:
        raise InputError(f"start and device apply to networks, and {plan.training.model} is none")


def _resolved(plan: Plan, model: ModelOption | None) -> Plan:
    _check(plan)
    # Paths serve simulation, and a key may be written in either case.
    tables = plan.model_dump(exclude_unset=True)
    tables["clients"] = [
        {"name": member.name, "group": member.group, "key": _identity(member.name, member.key).text}
        for member in plan.clients
    ]
    if plan.coordinator:
        tables["coordinator"] = {"key": _identity("the coordinator", plan.coordinator.key).text}
    plan = resolve(Plan.parse(tables))
    if is_own(plan.training.model) and not plan.training.architecture:
        raise InputError(missing_pin(plan, model))
    if plan.start:
        check_is_network(plan)
    plan.manifest()  # it checks the roster
    return plan


def _check(plan: Plan) -> None:
    if plan.drafted:
        raise InputError(
            f"{', '.join(plan.drafted)} came from private data, and epsilon does not cover the plan: "
            "check that these values may be published, or replace them, and then delete the line `drafted`"
        )
    if not plan.training.federated:
        raise InputError(f"{plan.training.strategy} is a baseline for simulations: deploy another strategy")
    if plan.censor is not None or plan.split is not None:
        raise InputError("censor and split describe a simulation: remove them to deploy this plan")
    if not plan.data.features:
        raise InputError("data.features is missing: list the sensor columns, so that all sites use the same")
    if plan.privacy and not plan.privacy.guaranteed:
        raise InputError("zero_noise and noise_seed void the privacy guarantee, and are never deployed")


def _identity(owner: str, key: str | None) -> PublicIdentity:
    if key is None:
        raise InputError(f"{owner} has no key: `securefed keygen` makes one and prints it for the plan")
    try:
        return PublicIdentity.from_text(key)
    except InputError as error:
        raise InputError(f"the key of {owner}: {error}") from None
