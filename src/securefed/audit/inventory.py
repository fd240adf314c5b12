"""What a transcript shows on its own: its integrity, the class of every field, and the declared epsilon."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from securefed.audit import protocol_1
from securefed.audit.evidence import Check, judged, sentence
from securefed.audit.payloads import Payloads
from securefed.crypto.hybrid import PUBLIC_BYTES
from securefed.crypto.ring import Shape
from securefed.crypto.shamir import SHARE_BYTES
from securefed.dp.accounting import epsilon
from securefed.dp.events import Gaussian
from securefed.errors import InputError
from securefed.learning.settings import Privacy
from securefed.protocol import messages
from securefed.protocol.handshake import CAPSULE_BYTES, SEED_BOX_BYTES
from securefed.protocol.manifest import Manifest
from securefed.protocol.refusals import Refusal
from securefed.protocol.release import Declaration
from securefed.protocol.transcript import Entry, Transcript

CHECKS = ("closing", "sites", "sums", "fields", "hiding", "reuse", "budget")


@dataclass
class Inventory:
    """The checks on a transcript, the classes of its fields, and what it declares."""

    checks: list[Check]
    fields: list[dict[str, str | int]] = field(default_factory=list)
    declared: dict[int, Declaration] = field(default_factory=dict)  # by round
    epsilon: float | None = None  # from the declared charges of the most charged client
    run: str | None = None


def take_inventory(
    transcript: Transcript, privacy: Privacy | None, sites: Sequence[Path], *, finished: bool
) -> Inventory:
    """`sites` are clients' own folders. `finished` is the run folder's word that the run came to its end."""
    verified = transcript.verify()
    faults = [f"The transcript was altered: {problem}." for problem in verified.problems]
    evidence = (
        f"{verified.messages:,} messages and {verified.rounds:,} sums lead to the heads that were signed."
    )
    chain = judged("chain", faults, evidence)
    if not faults and not verified.run:
        chain = Check("chain", "not checked", "Not all clients have joined.")
    inventory = Inventory([chain], run=verified.run.hex() if verified.run else None)
    try:
        inventory.checks.append(_sites(transcript, sites))
        if not faults:
            payloads = Payloads(transcript)
            inventory.checks += [
                _closing(verified.closed, finished),
                _fields(transcript, payloads, inventory),
            ]
            inventory.checks += [payloads.sums(), payloads.hiding(), payloads.reuse()]
            inventory.checks.append(_budget(transcript, privacy, inventory))
    except Refusal as refusal:
        inventory.checks[0] = judged("chain", faults or [f"A message cannot be decoded: {refusal}."], "")
    done = {check.name for check in inventory.checks}
    inventory.checks += [
        Check(name, "not checked", "An altered transcript proves nothing.")
        for name in CHECKS
        if name not in done
    ]
    return inventory


def _closing(closed: bool, finished: bool) -> Check:
    if closed:
        return Check("closing", "passed", "The clients signed the chain's last head.")
    if finished:
        return Check("closing", "failed", "The run finished, but the end of its transcript is missing.")
    return Check("closing", "not checked", "The run has not ended, or the end of its transcript is missing.")


def _sites(transcript: Transcript, sites: Sequence[Path]) -> Check:
    if not sites:
        return Check("sites", "not checked", "No site's own record is at hand: give its folder with --site.")
    faults, matching, lost = [], 0, 0
    last = max((entry.round for entry in transcript.entries("total", payloads=False)), default=-1)
    for site in sites:
        try:
            compared = transcript.compare(site)
        except InputError as error:
            faults.append(f"A site's record cannot be compared with this transcript: {error}.")
            continue
        matching += compared.matching
        faults += [
            f"The transcript's {kind} message of round {round} is not the one that {site.name!r} recorded."
            for round, kind in compared.differing
        ]
        # A message may get lost, but no client can be further on than the last sum allows.
        for round, kind in compared.absent:
            if round > last + 1:
                faults.append(
                    f"{site.name!r} sent a {kind} message in round {round}, after the transcript ends."
                )
        lost += len(compared.absent)
    if not matching and not faults:
        return Check("sites", "not checked", "The sites' records hold no message.")
    never = f" {lost:,} more never reached the transcript." if lost else ""
    return judged("sites", faults, f"{matching:,} messages match the records of {len(sites)} site(s).{never}")


def _fields(transcript: Transcript, payloads: Payloads, inventory: Inventory) -> Check:
    counts, faults = Counter[tuple[str, str, str]](), dict[str, str]()
    senders = {
        kind: [own.statement.sender for own in transcript.entries(kind, payloads=False) if own.statement]
        for kind in ("hello", "setup")
    }
    for entry in transcript.entries():
        classes: dict[str, str] = {**transcript.classes(entry)}
        where = f"{entry.kind} message of {entry.sender or 'the coordinator'!r} in round {entry.round}"
        if entry.kind in payloads.readable:
            classes["payload"] = "readable"
        if entry.kind == "upload":
            declared = messages.validated(Declaration, entry.fields)
            first = inventory.declared.setdefault(entry.round, declared)
            # A value that all clients send alike cannot be any one client's own.
            for name in (name for name, value in declared if value != getattr(first, name)):
                classes[f"fields.{name}"] = "readable"
                faults.setdefault(name, f"The field {name!r} of the {where} differs from the other clients'.")
        if messages.header(entry.fields, transcript.version) != entry.header or not _right_size(
            entry, transcript, payloads, senders
        ):
            classes["extra bytes"] = "unknown"
        for name, kind in classes.items():
            name = name.removeprefix("fields.") if name != "fields.payload" else "payload hash"
            counts[entry.kind, name[:60], kind] += 1
            if kind == "unknown":
                value = f" with the value {entry.fields[name]!r:.60}" if name in entry.fields else ""
                faults.setdefault(name, f"The {where} has an unknown field, {name!r:.60}{value}.")
    inventory.fields = [
        {"message": message, "field": name, "class": kind, "count": count}
        for (message, name, kind), count in counts.items()
    ]
    if not counts:
        return Check("fields", "not checked", "The transcript holds no message.")
    evidence = (
        f"All {counts.total():,} fields are the protocol's, and all clients declare the same of each sum."
    )
    return judged("fields", list(faults.values()), evidence)


def _right_size(
    entry: Entry, transcript: Transcript, payloads: Payloads, senders: Mapping[str, list[int]]
) -> bool:
    """`senders` has those of the hello and of the setup messages."""
    if entry.payload is None or entry.statement is None:
        return True
    size, sender, manifest = len(entry.payload), entry.statement.sender, transcript.manifest
    if entry.kind == "upload":
        return size == payloads.upload_bytes(Shape(*entry.fields["shape"]), sender)
    if transcript.version == 1:
        return protocol_1.is_right_size(entry.kind, size, manifest, entry.round)
    match entry.kind:
        case "hello":
            return size == PUBLIC_BYTES
        case "setup":
            return size == sum(peer > sender for peer in senders["hello"]) * CAPSULE_BYTES
        case "group":
            return size == len(senders["setup"]) * SEED_BOX_BYTES + payloads.offer_bytes(sender)
        case "keys" | "offer":
            return size == payloads.offer_bytes(sender)
        case "reveal":
            return size <= len(manifest.cohort(entry.round)) * SHARE_BYTES
    return True


def honest_clients(manifest: Manifest, privacy: Privacy, round: int) -> int:
    """How many clients' noise the plan counts on."""
    local = privacy.trust == "local" or manifest.rules.scheme == "plain"
    return 1 if local else manifest.quorum(round) - manifest.rules.colluders


def _budget(transcript: Transcript, privacy: Privacy | None, inventory: Inventory) -> Check:
    if privacy is None:
        return Check("budget", "not promised", "The plan has no differential privacy.")
    if not privacy.guaranteed:
        how = "switches the noise off" if privacy.zero_noise else "gives everyone the seed of the noise"
        return Check("budget", "failed", f"The plan names epsilon {privacy.epsilon:g}, but {how}.")
    if not inventory.declared:
        return Check("budget", "not checked", "The transcript holds no upload.")
    faults = [
        f"Round {round} divides its noise among {declared.shares} clients, more than the plan can count on."
        for round, declared in inventory.declared.items()
        if declared.shares > honest_clients(transcript.manifest, privacy, round)
    ]
    spent = 0.0
    for name, charges in transcript.charges().items():
        paid: list[Gaussian] = [charge for charge in charges if charge and charge.noise_multiplier]
        if len(paid) < len(charges):
            faults.append(f"{len(charges) - len(paid):,} upload(s) of {name!r} declare no noise.")
        try:
            spent = max(spent, epsilon(paid, privacy.delta))
        except InputError as error:
            faults.append(sentence(error))
    if spent > privacy.epsilon:
        faults.append(f"The charges come to epsilon {spent:.4g}, and the plan allows {privacy.epsilon:g}.")
    inventory.epsilon = spent if spent < float("inf") else None
    evidence = f"They come to epsilon {spent:.4g}. That is only declared: a transcript cannot show noise."
    return judged("budget", faults, evidence)
