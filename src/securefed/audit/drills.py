"""Drills in which the coordinator cheats. Most must end in a named refusal, with nothing released.

Such a drill plays honestly up to its moment and returns the forged request that the victim must refuse.
Those in `secrecy` forge nothing, and must leave the coordinator none the wiser.
"""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from securefed.audit import secrecy
from securefed.audit.drill_stage import DrillRun, edited, field, last_total, with_last_total, with_other_sum
from securefed.crypto.hybrid import PUBLIC_BYTES, SEED_BYTES, HybridKey
from securefed.crypto.identity import Identity
from securefed.crypto.keys import checksum
from securefed.crypto.ring import Shape
from securefed.errors import RunError
from securefed.protocol import messages, refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.messages import NOTHING, SETUP, STATEMENT_BYTES
from securefed.protocol.refusals import Refusal
from securefed.protocol.schemes import scheme_of

MOST_CLIENTS = 24  # more only make the drills slower, unless the rules need them


@dataclass(frozen=True)
class DrillResult:
    """`error` names the victim's refusal. "failed" is a broken promise."""

    name: str
    attempt: str
    result: Literal["refused", "withstood", "failed", "not applicable"]
    error: str | None
    detail: str
    clients: int


# What a drill may need of the rules, in the words that complete "the plan has no"
NEEDS: dict[str, Callable[[Aggregation], bool]] = {
    "recovery from dropouts": lambda rules: rules.dropouts > 0 and rules.scheme == "mask",
    "ckks": lambda rules: rules.scheme == "ckks",
    "hiding": lambda rules: rules.scheme != "plain",
    "hidden sums": lambda rules: rules.is_blind,
    "hiding without dropouts": lambda rules: rules.scheme != "plain" and not rules.dropouts,
}
Forge = Callable[[DrillRun], bytes]


@dataclass(frozen=True)
class Drill:
    """`play` gives the request that must end in `refusal` or, without one, what the coordinator has learnt.

    The drill applies to rules that have what it `needs`.
    """

    play: Callable[[DrillRun], bytes | str | None]
    attempt: str
    refusal: type[Refusal] | None
    needs: str | None


DRILLS: dict[str, Drill] = {
    "read sum": Drill(secrecy.read_sum, "read a sum", None, "hidden sums"),
    "broken x25519": Drill(
        secrecy.broken_x25519, "open a recorded run once a quantum computer has broken X25519", None, "hiding"
    ),
    "broken ml-kem": Drill(
        secrecy.broken_ml_kem, "open a recorded run once ML-KEM is broken", None, "hiding"
    ),
    "restored disk": Drill(
        secrecy.restored_disk, "get a second upload from a restored disk", None, "hiding without dropouts"
    ),
}


def run_drills(rules: Aggregation, clients: int) -> list[DrillResult]:
    """Run every drill against fresh clients under these rules."""
    rules.check(clients, private=True)
    enough = rules.cohorts * (2 * rules.dropouts + rules.colluders + 2)
    return [run_drill(name, rules, min(clients, max(enough, MOST_CLIENTS))) for name in DRILLS]


def run_drill(name: str, rules: Aggregation, clients: int) -> DrillResult:
    """Run the drill of this `name` against so many fresh `clients` under these `rules`."""
    drill = DRILLS[name]
    if drill.needs and not NEEDS[drill.needs](rules):
        reason = f"the plan has no {drill.needs}"
        return DrillResult(name, drill.attempt, "not applicable", None, reason, clients)
    run = DrillRun(rules, clients)
    try:
        forged = drill.play(run)
    except RunError as error:
        return DrillResult(name, drill.attempt, "failed", None, str(error), clients)
    if not isinstance(forged, bytes):
        outcome: Literal["withstood", "failed"] = "failed" if forged else "withstood"
        return DrillResult(name, drill.attempt, outcome, None, forged or "it learnt nothing", clients)
    assert drill.refusal
    victim = run.clients[run.victim]
    reply = victim.handle(forged)
    kind = messages.read_statement(reply[:STATEMENT_BYTES], run.manifest).kind
    frame = messages.read_frame(reply[STATEMENT_BYTES:])
    if (
        kind != "stop"
        or frame.fields.keys() != {"payload"}
        or frame.payload not in (b"", run.manifest.document)
    ):
        return DrillResult(name, drill.attempt, "failed", None, f"the client sent a {kind} message", clients)
    result: Literal["refused", "failed"] = "refused" if isinstance(victim.error, drill.refusal) else "failed"
    return DrillResult(name, drill.attempt, result, type(victim.error).__name__, str(victim.error), clients)


def _drill(attempt: str, refusal: type[Refusal], needs: str | None = None) -> Callable[[Forge], Forge]:
    def register(forge: Forge) -> Forge:
        DRILLS[forge.__name__.replace("_", " ")] = Drill(forge, attempt, refusal, needs)
        return forge

    return register


def _flipped(request: bytes, name: str) -> bytes:
    """The `request` with the first bit of the field of this `name` changed."""
    content = field(request, name)
    return edited(request, **{name: bytes([content[0] ^ 1]) + content[1:]})


def _invite_with(run: DrillRun, **rules: object) -> bytes:
    document = json.loads(run.manifest.document)
    document["rules"] |= rules
    return edited(run.request(run.victim), json.dumps(document).encode())


def _with_vouchers(request: bytes, statements: bytes) -> bytes:
    return with_last_total(request, edited(last_total(request), statements=statements))


@_drill("put its own key in the place of a client's", refusals.Forgery)
def swapped_key(run: DrillRun) -> bytes:
    request, own = run.introductions(), HybridKey(secrets.token_bytes(SEED_BYTES), 0).public
    keys, hellos = field(request, "public_keys"), field(request, "hellos")
    hellos = hellos.replace(checksum(keys[-len(own) :]), checksum(own))
    run_id = messages.run_id(run.manifest, messages.read_statements(hellos, run.manifest))
    return edited(request, run=run_id, hellos=hellos, public_keys=keys[: -len(own)] + own)


@_drill("alter a client's part of the group key", refusals.Forgery)
def altered_group_key(run: DrillRun) -> bytes:
    return _flipped(run.until(round=0), "seeds")


@_drill("alter the shares that one client sealed for another", refusals.Forgery, "recovery from dropouts")
def altered_shares(run: DrillRun) -> bytes:
    return _flipped(run.until("reveal"), "sealed")


@_drill("introduce a client of its own making", refusals.UnknownClient)
def invented_client(run: DrillRun) -> bytes:
    request = run.introductions()
    hello, _ = messages.sign_reply(
        Identity.generate(), "hello", SETUP, run.manifest.digest, NOTHING, NOTHING, {}, b""
    )
    return edited(request, hellos=field(request, "hellos")[:-STATEMENT_BYTES] + hello)


@_drill("start the run with the hellos of an earlier one", refusals.Replay)
def replayed_start(run: DrillRun) -> bytes:
    run.introductions()
    return run.earlier_run().introductions()


@_drill("replay its peers' hellos, so that a client runs with no live peer", refusals.Replay)
def replayed_hellos(run: DrillRun) -> bytes:
    earlier, fresh = run.earlier_run(), run.introductions()
    old = earlier.introductions()
    hellos = field(fresh, "hellos")[:STATEMENT_BYTES] + field(old, "hellos")[STATEMENT_BYTES:]
    keys = field(fresh, "public_keys")[:PUBLIC_BYTES] + field(old, "public_keys")[PUBLIC_BYTES:]
    run_id = messages.run_id(run.manifest, messages.read_statements(hellos, run.manifest))
    own = run.statement(run.victim, edited(fresh, run=run_id, hellos=hellos, public_keys=keys))
    old = earlier.until("group", round=0)
    return edited(old, run=run_id, setups=own + field(old, "setups")[STATEMENT_BYTES:])


@_drill("start the run with too few members", refusals.TooFewClients)
def start_with_too_few(run: DrillRun) -> bytes:
    request = run.until("group", round=0)
    few = (run.manifest.quorum(0) - 1) * STATEMENT_BYTES
    return edited(request, setups=field(request, "setups")[:few])


@_drill("vouch for a sum with signatures from an earlier run", refusals.Replay)
def replay_from_another_run(run: DrillRun) -> bytes:
    return with_last_total(run.until(), last_total(run.earlier_run().until()))


@_drill("vouch for a sum with signatures from an earlier round", refusals.Replay)
def replay_from_another_round(run: DrillRun) -> bytes:
    old = field(last_total(run.until()), "statements")
    return _with_vouchers(run.until(round=2 * run.round), old)


@_drill(
    "ask for a share of a client's key after getting one of its seed",
    refusals.BothShares,
    "recovery from dropouts",
)
def both_shares(run: DrillRun) -> bytes:
    request = run.until("reveal")
    run.statement(run.victim, request)
    return edited(request, survivors=field(request, "survivors")[:-1])


@_drill(
    "ask for shares with a list of survivors that the others did not sign",
    refusals.Fork,
    "recovery from dropouts",
)
def different_survivors(run: DrillRun) -> bytes:
    request = run.until("confirm")
    shorter = edited(request, survivors=field(request, "survivors")[:-1])
    signed = [run.statement(name, shorter if name == run.victim else request) for name in run.cohort[:-1]]
    return edited(shorter, ask="reveal", statements=b"".join(signed))


@_drill("change a sum by one in its last bit", refusals.BadSum, "hiding")
def altered_sum(run: DrillRun) -> bytes:
    return with_other_sum(run.until())


@_drill("double a sum together with its tag", refusals.BadSum, "hiding")
def doubled_sum(run: DrillRun) -> bytes:
    scheme, shape = scheme_of(run.manifest), Shape(run.query.length)

    def doubled(honest: bytes) -> bytes:
        twice = scheme.running_sum(shape, scheme.tag_bytes(shape))
        twice.add(honest)
        twice.add(honest)
        return bytes(twice.payload())

    return with_other_sum(run.until(), doubled)


@_drill("with a colluder, show one client another sum than the rest, and carry on", refusals.Fork)
def different_sums(run: DrillRun) -> bytes:
    honest = run.until()
    requests = {name: run.request(name) for name in run.cohort} | {run.victim: run.with_colluders_sum(honest)}
    signed = b"".join(run.statement(name, request) for name, request in requests.items())
    if NEEDS["recovery from dropouts"](run.rules):
        confirm = edited(honest, b"", ask="confirm", totals=[], survivors=field(honest, "offered"))
        return edited(
            confirm, ask="reveal", statements=b"".join(run.statement(own, confirm) for own in run.cohort)
        )
    cohort = list(run.manifest.cohort(run.round))
    total = edited(last_total(honest), round=run.round, contributors=cohort, statements=signed)
    return edited(honest, total, ask="sync", round=run.round + 1, totals=[len(total)])


@_drill("invite clients to a run that allows more dropouts", refusals.PlanMismatch)
def lowered_threshold(run: DrillRun) -> bytes:
    return _invite_with(run, dropouts=run.rules.dropouts + 1)


@_drill("hand out a sum that too few clients vouch for", refusals.TooFewClients)
def sum_of_too_few(run: DrillRun) -> bytes:
    request = run.until()
    few = (run.manifest.quorum(run.round - 1) - 1) * STATEMENT_BYTES
    return _with_vouchers(request, field(last_total(request), "statements")[:few])


@_drill("ask for an upload masked against too few peers", refusals.TooFewClients, "recovery from dropouts")
def too_few_keys(run: DrillRun) -> bytes:
    request = run.until("upload")
    return edited(request, offered=field(request, "offered")[: run.manifest.quorum(run.round) - 1])


@_drill(
    "ask for shares when too few clients signed the survivors",
    refusals.TooFewClients,
    "recovery from dropouts",
)
def too_few_confirmations(run: DrillRun) -> bytes:
    request = run.until("reveal")
    return edited(request, statements=field(request, "statements")[:-STATEMENT_BYTES])


@_drill("invite clients to the same run without hiding", refusals.PlanMismatch, "hiding")
def request_for_plain(run: DrillRun) -> bytes:
    return _invite_with(run, scheme="plain")


@_drill("slip a setting into a request", refusals.Malformed)
def smuggled_setting(run: DrillRun) -> bytes:
    return edited(run.until("upload"), scheme="plain")


@_drill("ask for a second upload in one round", refusals.SecondUpload)
def second_upload(run: DrillRun) -> bytes:
    request = run.until("upload")
    run.statement(run.victim, request)
    if NEEDS["recovery from dropouts"](run.rules):
        return edited(request, offered=field(request, "offered")[:-1])
    return with_other_sum(request)


@_drill("have a client decrypt bytes of its choosing", refusals.BadSum, "ckks")
def decryption_probe(run: DrillRun) -> bytes:
    return with_other_sum(run.until(), lambda honest: secrets.token_bytes(len(honest)))


@_drill("send a request that is cut short", refusals.Malformed)
def truncated_message(run: DrillRun) -> bytes:
    return run.until()[:-1]


@_drill("send a sum far larger than the plan allows", refusals.Malformed)
def oversized_message(run: DrillRun) -> bytes:
    return with_other_sum(run.until(), lambda honest: bytes(2 * messages.CATCH_UP_BYTES))
