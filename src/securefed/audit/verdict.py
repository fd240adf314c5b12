"""The evidence in plain words: the verdict, who learns what, and what the plan leaves exposed."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from securefed.audit.evidence import Check
from securefed.audit.leakage import Measurement
from securefed.audit.simulator import Simulator
from securefed.learning.settings import Privacy
from securefed.protocol.transcript import Transcript

Exposure = dict[str, str]
DOMINANT_SHARE = 0.5
DEEDS = {
    "update": "estimate a client's update",
    "regime": "tell a client's regime",
    "size": "tell a small fleet from a large one",
    "readings": "reconstruct a single row's readings",
    "membership": "tell whether one asset took part, knowing the others",
    "model": "tell from the model alone whether one asset took part",
    "isolation": "isolate a client's update",
}


def verdict(checks: Sequence[Check], exposures: Sequence[Exposure]) -> dict[str, str]:
    """The `level` and the `text` that sum up the `checks` and the `exposures`."""
    counts = Counter(check.status for check in checks)
    passed, failed, skipped = counts["passed"], counts["failed"], counts["not checked"]
    if failed:
        broken = "1 finding shows" if failed == 1 else f"{failed} findings show"
        text = f"Do not approve this run: {broken} a broken promise or a readable client update."
        return {"level": "findings", "text": text}
    text = f"No promise was found broken: {passed} checks passed"
    text += f", but {skipped} could not run, so the evidence is incomplete." if skipped else "."
    if exposures:
        text += " Approve only if you accept what the plan leaves exposed."
    return {"level": "incomplete" if skipped else "passed", "text": text}


def who_learns_what(
    transcript: Transcript, privacy: Privacy | None, checks: Sequence[Check]
) -> list[dict[str, str]]:
    """From the plan, corrected by the findings."""
    rules, status = transcript.rules, {check.name: check.status for check in checks}
    failed = {name for name in status if status[name] == "failed"}
    pair = len(transcript.manifest.names) // rules.cohorts - rules.dropouts == 2

    hidden = "No, but a sum resembles its parts."
    update = hidden if status["hiding"] == "passed" else "No, by the plan; not checked."
    if failed & {"hiding", "uploads"}:
        update = "Yes, it can be read."
    elif failed & {"reuse", "fields"}:
        update = "In part: see the findings."
    elif "chain" in failed:
        update = "Unknown: the transcript was altered."

    def asset(*, allied: bool) -> str:
        if privacy is None:
            return "Not protected."
        if failed & {"budget", "clipping", "noise", "canaries"}:
            return "Not protected as claimed."
        if privacy.trust == "distributed" and (
            failed & {"hiding", "uploads", "reuse"} or (allied and not rules.colluders)
        ):
            return "Less protected than epsilon says."
        declared = "" if status["clipping"] == status["noise"] == "passed" else " (declared, not verified)"
        return f"Limited by epsilon {privacy.epsilon:g}{declared}."

    blind = rules.is_blind and not failed & {"hiding", "uploads", "reuse"}
    noised = ", with noise" if privacy else ""
    own_update = f"Yes{noised}: the sum less its own."
    sums = f"Yes{noised}, and the sum of the other clients. It can steer them."
    seen_alone = "No: only the clients can open them." if blind else f"Yes{noised}."
    rows = {
        "The coordinator": (
            "No." if blind and update == hidden else update,
            seen_alone,
            "No." if blind else asset(allied=False),
        ),
        "The coordinator with one client": (own_update if pair else update, sums, asset(allied=True)),
        "One client alone": (own_update if pair else hidden, sums, asset(allied=True)),
    }
    return [
        dict(zip(("who", "update", "sums", "asset"), (who, *row), strict=True)) for who, row in rows.items()
    ]


def exposures(
    transcript: Transcript,
    privacy: Privacy | None,
    measured: Mapping[str, Measurement],
    simulator: Simulator | None,
) -> list[Exposure]:
    """What the plan does not promise, with figures from the view of the coordinator and one client."""
    rules, found = transcript.rules, {}
    privacy = privacy if privacy and privacy.guaranteed else None

    def figures(*names: str) -> str:
        parts = []
        for name in names:
            if name in measured and measured[name].scores["control"].succeeds:
                value = measured[name].scores["allied_sums"].value
                shown = f"{value:.0%} right, against 50% by guessing" if measured[name].guessing else None
                parts.append(f"{DEEDS[name]} ({shown or f'correlation {value:.2f}'})")
        return (
            f" In simulation, the coordinator and one client tried to {'; to '.join(parts)}." if parts else ""
        )

    readers = "every client" if rules.is_blind else "the coordinator and every client"
    if privacy is None:
        found["no differential privacy"] = (
            f"Nothing limits what the sums and the model tell {readers} about an asset or a fleet."
            + figures("membership", "regime", "size", "update")
        )
    elif leaks := [
        name
        for name in ("membership", "model", "readings")
        if name in measured and measured[name].scores["allied_sums"].succeeds
    ]:
        found["what epsilon allows"] = (
            f"Epsilon {privacy.epsilon:g} limits what is learnt about an asset, and does not prevent it."
            + figures(*leaks)
        )
    if privacy and privacy.unit == "asset":
        found["facts about whole fleets"] = (
            f"Epsilon covers single assets. It does not hide what a fleet has in common from {readers}."
            + figures("regime", "size", "update")
        )
    if privacy is None and (rules.dropouts or rules.cohorts > 1):
        found["changing contributors"] = (
            "The plan accepts dropouts or cohorts without differential privacy, so sums over different "
            "clients can be compared." + figures("isolation")
        )
    if transcript.version == 1:
        found["an earlier protocol"] = (
            "The run used protocol 1. Its coordinator could alter a sum unnoticed, and a quantum computer "
            "could open its transcript. The drills and the simulation use today's protocol."
        )
    if not rules.colluders:
        found["no colluder allowed for"] = (
            "The plan promises nothing once a single client sides with the coordinator. "
            "With two clients in a sum, each learns the other's update."
        )
    if simulator:
        found |= _dominance(simulator)
    return [{"name": name, "text": text} for name, text in found.items()]


def _dominance(simulator: Simulator) -> dict[str, str]:
    found = {}
    sizes = np.sum([list(map(np.linalg.norm, seen.vectors.values())) for seen in simulator.updates], axis=0)
    if sizes.max() > DOMINANT_SHARE * sizes.sum():
        name = simulator.names[list(simulator.updates[0].vectors)[sizes.argmax()]]
        found["one client dominates"] = (
            f"{name!r} makes up {sizes.max() / sizes.sum():.0%} of the updates, so the sum is near its own."
        )
    alone = Counter[str]()
    for seen in simulator.rerun:
        if seen.query.charge is None:
            alone[seen.query.label] += int((np.count_nonzero(list(seen.vectors.values()), axis=0) == 1).sum())
    if labels := ", ".join(map(repr, +alone)):
        found["entries from one client"] = (
            f"{alone.total():,} entries of the sums ({labels}) come from a single client, "
            "whose exact value they show."
        )
    return found
