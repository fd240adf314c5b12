"""A whole audit of a run folder."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from securefed.audit import games, inversion, leakage, mechanism, verdict
from securefed.audit.chance import ALARM
from securefed.audit.drills import DrillResult, run_drills
from securefed.audit.evidence import PRIVACY_PROMISES, PROMISES, CannotCheck, Check, judged, sentence
from securefed.audit.fleets import FleetSimulator, experiment_of
from securefed.audit.inventory import Inventory, take_inventory
from securefed.audit.leakage import Measurement
from securefed.audit.simulator import Simulator
from securefed.audit.sources import open_transcript, signed_plan, site_records
from securefed.audit.sums import kinds_of_sum
from securefed.audit.views import Testbed, View
from securefed.errors import InputError, SecureFedError
from securefed.experiments.folder import RESULT, write_json
from securefed.experiments.progress import progress_bar
from securefed.experiments.result import title_of
from securefed.experiments.turns import one_at_a_time
from securefed.files import write_atomically
from securefed.learning.settings import Privacy
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.manifest import Manifest
from securefed.rul.fleet import Federation
from securefed.rul.models.factory import ModelOption
from securefed.rul.plan import Plan

if TYPE_CHECKING:
    from torch import nn

    from securefed.embedding.agreement import Agreement
    from securefed.embedding.task import Loss, Penalty

FORMAT = 1
JSON, PAGE = "audit.json", "audit.html"
MEASUREMENTS: dict[str, tuple[str, Callable[[Simulator], Measurement]]] = {
    "update": ("Recover one client's update", leakage.recover_update),
    "regime": ("Tell a client's operating regime", games.tell_regime),
    "size": ("Tell a client's fleet size", games.tell_size),
    "readings": ("Reconstruct readings from a gradient", inversion.reconstruct_readings),
    "membership": ("Tell whether an asset took part, from the sums", games.tell_membership_from_sums),
    "model": ("Tell whether an asset took part, from the model", games.tell_membership_from_model),
    "isolation": ("Isolate a client by dropping it", leakage.isolate_client),
}
MECHANISM = {
    "clipping": mechanism.measure_clipping,
    "noise": mechanism.measure_noise,
    "canaries": mechanism.bound_epsilon,
}


@dataclass(frozen=True)
class Audit:
    """What an audit found. `summary` is the content of audit.json, and `page` the audit.html it wrote."""

    summary: dict[str, Any] = field(repr=False)
    verdict: str
    findings: list[dict[str, str]]
    exposures: list[dict[str, str]]
    page: Path | None = None

    def status(self, check: str) -> str:
        """The status of the `check` of that name: passed, failed, not checked or not promised."""
        return next(own["status"] for own in self.summary["checks"] if own["name"] == check)


@one_at_a_time
def audit(
    run_folder: Path | str,
    *,
    data: Path | str | Federation | Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    model: ModelOption | None = None,
    module: nn.Module | None = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
    agreement: Agreement | None = None,
    sites: Sequence[Path | str] = (),
    simulate: bool = True,
    out: Path | str | None = None,
    write: bool = True,
    progress: bool = False,
) -> Audit:
    """Audit a run, and write audit.json and audit.html.

    Args:
        run_folder: the folder of a run or of its coordinator.
        data: what the simulations train on. For a plan it replaces the run's own data: the folder of a public
            data set, a plan file that names each client's files, or a loaded federation. For an embedded run
            it maps each client's name to its items, or is one sequence of items to share out.
        model: for a plan with an own model, its factory or the text "package.module:factory".
        module: the module of an embedded run, with the weights that the run began with.
        loss: the loss of an embedded run, as its clients were given it.
        penalty: its penalty on the weights, if it had one.
        agreement: the agreement of an embedded run. With it, `module` may have any weights.
        sites: clients' own folders, to compare with the transcript.
        simulate: if false, the audit needs no data, and only reads the transcript and runs the drills.
        out: the folder for the two files. By default it is `run_folder`, unless that is read-only.
        write: if false, no file is written.
        progress: shows a progress bar.
    """
    folder = Path(run_folder)
    transcript = open_transcript(folder)
    manifest, rules = transcript.manifest, transcript.rules
    plan, privacy, plan_check = signed_plan(folder, manifest)
    records = site_records(folder, [*map(Path, sites)])
    destination = _destination(folder, out) if write else None

    embedded = {"module": module, "loss": loss, "penalty": penalty, "agreement": agreement}
    embedded = {name: value for name, value in embedded.items() if value is not None}
    with progress_bar("audit", progress) as report, ExitStack() as modes:
        if embedded:
            import torch

            modes.enter_context(torch.inference_mode(False))  # with gradients, whatever the host has set
        simulator: Simulator | str = "The audit was asked not to simulate."
        if simulate:
            try:
                simulator = _simulator(folder, manifest, plan, data, model, embedded)
            except InputError as error:
                if data is not None or model is not None or embedded:
                    raise
                simulator = sentence(error)
        if not isinstance(simulator, str):
            simulator.testbed = Testbed.like(rules, len(simulator.names))  # as the run's protocol meant them
        inventory = take_inventory(transcript, privacy, records, finished=(folder / RESULT).is_file())
        checks = [plan_check, *inventory.checks]
        rerun = _attempt(lambda simulator: _same_sums(simulator, inventory), simulator)
        if isinstance(rerun, str):
            simulator, rerun = rerun, Check("rerun", "not checked", rerun)
        attempts: dict[str, Measurement | str] = {}
        for name, (_, measure) in MEASUREMENTS.items():
            report((len(attempts) + 3) / (len(MEASUREMENTS) + 5))
            attempts[name] = _attempt(measure, simulator)
        measured = {name: own for name, own in attempts.items() if isinstance(own, Measurement)}
        checks += [rerun, _uploads(rules, measured, simulator)]
        figures = _mechanism(simulator, privacy, checks)
        drills = run_drills(rules, len(manifest.names))
        checks.append(_drills(drills))
        report(1)

    checks.sort(key=lambda check: list(PROMISES).index(check.name))
    simulated = None if isinstance(simulator, str) else simulator
    exposures = verdict.exposures(transcript, privacy, measured, simulated)
    summary: dict[str, Any] = {
        "format": FORMAT,
        "title": title_of(plan) if plan else folder.resolve().name,
        "verdict": verdict.verdict(checks, exposures),
        "findings": [{"name": own.name, "text": own.detail} for own in checks if own.status == "failed"],
        "exposures": exposures,
        "who_learns_what": verdict.who_learns_what(transcript, privacy, checks),
        "checks": [asdict(check) | {"promise": PROMISES[check.name]} for check in checks],
        "privacy": privacy and _privacy(privacy, inventory, checks, figures),
        "measurements": [_measurement(name, own) for name, own in attempts.items()],
        "drills": [asdict(outcome) for outcome in drills],
        "sums": kinds_of_sum(inventory.declared.values()),
        "inventory": inventory.fields,
        "run": inventory.run,
        "protocol": transcript.version,
        "rules": rules.model_dump(),
        "roster": {name: identity.fingerprint for name, identity in manifest.roster.items()},
        "credit": plan.data.credit if plan else None,
        "pictures": {name: own.picture for name, own in measured.items() if own.picture},
    }
    page = None
    if destination:
        from securefed.reports.audit import audit_report

        write_json(destination / JSON, summary)
        write_atomically(page := destination / PAGE, audit_report(summary).encode())
    return Audit(summary, summary["verdict"]["text"], summary["findings"], exposures, page)


def _destination(folder: Path, out: Path | str | None) -> Path | None:
    """The folder for the two files. It is settled first, so that no audit is lost at its end."""
    if out is None:
        if os.access(folder, os.W_OK):
            return folder
        warnings.warn(f"{folder} is read-only, so no report is written: give out, or --out", stacklevel=4)
        return None
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    return Path(out)


def _simulator(
    folder: Path,
    manifest: Manifest,
    plan: Plan | None,
    data: Any,
    model: ModelOption | None,
    embedded: dict[str, Any],
) -> Simulator:
    """`embedded` has those arguments of `audit` that were given, and that only an embedded run takes."""
    if plan is not None:
        if embedded:
            raise InputError(f"{next(iter(embedded))} is for an embedded run, and this run has a plan")
        return FleetSimulator(experiment_of(folder, plan, data, model))
    if isinstance(manifest.plan, dict) and "task" in manifest.plan:
        raise InputError(
            f"the members' own code makes the {manifest.plan['task']}, so it cannot be run again here"
        )
    if model is not None:
        raise InputError("model is for a run with a plan: an embedded run takes module, loss and data")
    if data is None or not {"module", "loss"} <= embedded.keys():
        raise InputError(
            "to simulate an embedded run, call securefed.audit(folder, module=..., loss=..., data=...)"
        )
    from securefed.audit.items import ItemSimulator

    return ItemSimulator(manifest, data, **embedded)


def _attempt[Found](measure: Callable[[Simulator], Found], simulator: Simulator | str) -> Found | str:
    """The result, or the reason why there is none."""
    try:
        return simulator if isinstance(simulator, str) else measure(simulator)
    except (CannotCheck, SecureFedError) as error:
        return sentence(error)


def _same_sums(simulator: Simulator, inventory: Inventory) -> Check:
    """What the simulation shows carries over to the run only if both send the same kinds of sum."""
    shared = [seen for seen in simulator.rerun if seen.round in inventory.declared]
    if not shared:
        return Check("rerun", "not checked", "No sound upload is there to compare.")
    faults = []
    for seen in shared:
        declared, query = inventory.declared[seen.round], seen.query
        ours = query.label, query.charge, query.clip, tuple(seen.layout.shape)
        if (theirs := (declared.label, declared.event, declared.clip, declared.shape)) != ours:
            faults.append(f"Round {seen.round} declares {theirs}, where the plan gives {ours}.")
    return judged(
        "rerun", faults, f"{len(shared):,} sums have the transcript's label, size, clip and charge."
    )


def _uploads(rules: Aggregation, measured: dict[str, Measurement], simulator: Simulator | str) -> Check:
    hidden: dict[View, str] = {"uploads": "the coordinator reads one client's uploads"}
    if rules.colluders:
        hidden["allied_uploads"] = "the coordinator and one client read another client's uploads"
    if rules.is_blind:
        hidden["sums"] = "the coordinator reads the hidden sums"
    scores = [(name, view, own) for name, own in measured.items() for view in hidden if view in own.scores]
    faults = [
        f"{MEASUREMENTS[name][0]}: this succeeds when {hidden[view]} "
        f"({own.metric} {own.scores[view].value:.2f}, against {own.guessing:g} by guessing)."
        for name, view, own in scores
        if own.scores[view].succeeds
    ]
    controlled = {name for name, _, own in scores if own.scores["control"].succeeds}
    if not faults and not controlled:
        reason = simulator if isinstance(simulator, str) else "No measurement succeeded against the control."
        return Check("uploads", "not checked", reason)
    evidence = (
        f"{len(controlled)} measurements succeed against the control, and do no better than guessing here."
    )
    return judged("uploads", faults, evidence)


def _mechanism(simulator: Simulator | str, privacy: Privacy | None, checks: list[Check]) -> dict[str, float]:
    figures = {}
    for name, measure in MECHANISM.items():
        if privacy is None:
            checks.append(Check(name, "not promised", "The plan has no differential privacy."))
        elif isinstance(found := _attempt(partial(measure, privacy=privacy), simulator), str):
            checks.append(Check(name, "not checked", found))
        else:
            checks.append(found.check)
            figures[name] = found.value
    return figures


def _drills(outcomes: Sequence[DrillResult]) -> Check:
    faults = [
        f"The coordinator tried to {own.attempt}, and was not rightly stopped: {own.detail}."
        for own in outcomes
        if own.result == "failed"
    ]
    stopped = sum(own.result in ("refused", "withstood") for own in outcomes)
    return judged(
        "drills", faults, f"In all {stopped} drills that apply to the plan's rules, it was stopped."
    )


def _privacy(
    privacy: Privacy, inventory: Inventory, checks: Sequence[Check], figures: dict[str, float]
) -> dict[str, Any]:
    status = {check.name: check.status for check in checks}
    label = "declared, not verified"
    if any(status[name] == "failed" for name in PRIVACY_PROMISES):
        label = "refuted"
    elif all(status[name] == "passed" for name in ("budget", "rerun", "clipping", "noise")):
        label = "declared, and borne out in simulation"
    return {
        "epsilon": privacy.epsilon,
        "delta": privacy.delta,
        "unit": privacy.unit,
        "trust": privacy.trust,
        "status": label,
        "declared_epsilon": inventory.epsilon,
        "lower_bound": figures.get("canaries"),
        "confidence": 1 - ALARM,
        "largest_move_in_clips": figures.get("clipping"),
        "noise_ratio": figures.get("noise"),
    }


def _measurement(name: str, found: Measurement | str) -> dict[str, Any]:
    entry = {"name": name, "question": MEASUREMENTS[name][0]}
    if isinstance(found, str):
        return entry | {"status": "not checked", "detail": found}
    scores = {view: score._asdict() | {"succeeds": score.succeeds} for view, score in found.scores.items()}
    figures = {"metric": found.metric, "guessing": found.guessing, "scores": scores}
    if not found.scores["control"].succeeds:
        detail = f"It does not beat chance even against the control, so it proves nothing. {found.method}"
        return entry | {"status": "not checked", "detail": detail, **figures}
    return entry | {"status": "measured", "detail": found.method, **figures}
