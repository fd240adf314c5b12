"""Drills in which the coordinator cheats. Each must end in a named refusal, with nothing released.

A drill plays honestly up to its moment and returns the forged request that the victim must refuse.
"""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from securefed.audit.drill_stage import DrillRun, edited, field, last_total, with_last_total, with_other_sum
from securefed.crypto import keys
from securefed.crypto.identity import Identity
from securefed.errors import RunError
from securefed.protocol import messages, refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.messages import NOTHING, SETUP, STATEMENT_BYTES
from securefed.protocol.refusals import Refusal

MOST_CLIENTS = 24  # more only make the drills slower, unless the rules need them


@dataclass(frozen=True)
class DrillResult:
    """`error` names the victim's refusal. "failed" is a broken promise."""

    name: str
    attempt: str
    result: Literal["refused", "failed", "not applicable"]
    error: str | None
    detail: str
    clients: int


@dataclass(frozen=True)
class Drill:
    """`forge` gives the request that must end in `refusal`, if the rules have what the drill `needs`."""

    forge: Callable[[DrillRun], bytes]
    attempt: str
    refusal: type[Refusal]
    needs: Literal["dropouts", "ckks", "hiding"] | None


DRILLS: dict[str, Drill] = {}
Forge = Callable[[DrillRun], bytes]


def run_drills(rules: Aggregation, clients: int) -> list[DrillResult]:
    """Run every drill against fresh clients under these rules."""
    rules.check(clients, private=True)
    enough = rules.cohorts * (2 * rules.dropouts + rules.colluders + 2)
    return [run_drill(name, rules, min(clients, max(enough, MOST_CLIENTS))) for name in DRILLS]


def run_drill(name: str, rules: Aggregation, clients: int) -> DrillResult:
    """Run the drill of this `name` against so many fresh `clients` under these `rules`."""
    drill = DRILLS[name]
    applies = {
        "dropouts": rules.dropouts > 0,
        "ckks": rules.scheme == "ckks",
        "hiding": rules.scheme != "plain",
    }
    if drill.needs and not applies[drill.needs]:
        reason = f"the plan has no {drill.needs}"
        return DrillResult(name, drill.attempt, "not applicable", None, reason, clients)
    run = DrillRun(rules, clients)
    try:
        forged = drill.forge(run)
    except RunError as error:
        return DrillResult(name, drill.attempt, "failed", None, str(error), clients)
    victim = run.simulation.clients[run.victim]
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


def _drill(
    attempt: str, refusal: type[Refusal], needs: Literal["dropouts", "ckks", "hiding"] | None = None
) -> Callable[[Forge], Forge]:
    def register(forge: Forge) -> Forge:
        DRILLS[forge.__name__.replace("_", " ")] = Drill(forge, attempt, refusal, needs)
        return forge

    return register


def _swap_last_key(run: DrillRun, request: bytes, name: str) -> bytes:
    statements = field(request, name)
    theirs = messages.read_statement(statements[-STATEMENT_BYTES:], run.manifest).subject
    return edited(
        request, **{name: statements.replace(theirs, keys.ExchangeKey(keys.new_secret(), 0).public)}
    )


def _invite_with(run: DrillRun, **rules: object) -> bytes:
    document = json.loads(run.manifest.document)
    document["rules"] |= rules
    return edited(run.request(run.victim), json.dumps(document).encode())


def _with_vouchers(request: bytes, statements: bytes) -> bytes:
    return with_last_total(request, edited(last_total(request), statements=statements))


@_drill("put its own key in the place of a client's", refusals.Forgery)
def swapped_key(run: DrillRun) -> bytes:
    return _swap_last_key(run, run.introductions(), "hellos")


@_drill("put its own key in the place of a client's mask key for one round", refusals.Forgery, "dropouts")
def swapped_mask_key(run: DrillRun) -> bytes:
    return _swap_last_key(run, run.until("upload"), "statements")


@_drill("introduce a client of its own making", refusals.UnknownClient)
def invented_client(run: DrillRun) -> bytes:
    request, key = run.introductions(), keys.ExchangeKey(keys.new_secret(), 0).public
    hello, _ = messages.sign_reply(
        Identity.generate(), "hello", SETUP, run.manifest.digest, NOTHING, key, {}, b""
    )
    return edited(request, hellos=field(request, "hellos")[:-STATEMENT_BYTES] + hello)


@_drill("start the run with the hellos of an earlier one", refusals.Replay)
def replayed_start(run: DrillRun) -> bytes:
    run.introductions()
    return run.earlier_run().introductions()


@_drill("vouch for a sum with signatures from an earlier run", refusals.Replay)
def replay_from_another_run(run: DrillRun) -> bytes:
    return with_last_total(run.until(), last_total(run.earlier_run().until()))


@_drill("vouch for a sum with signatures from an earlier round", refusals.Replay)
def replay_from_another_round(run: DrillRun) -> bytes:
    old = field(last_total(run.until()), "statements")
    return _with_vouchers(run.until(round=2 * run.round), old)


@_drill("ask for a share of a client's key after getting one of its seed", refusals.BothShares, "dropouts")
def both_shares(run: DrillRun) -> bytes:
    request = run.until("reveal")
    run.statement(run.victim, request)
    return edited(request, survivors=field(request, "survivors")[:-1])


@_drill("ask for shares with a list of survivors that the others did not sign", refusals.Fork, "dropouts")
def different_survivors(run: DrillRun) -> bytes:
    request = run.until("confirm")
    shorter = edited(request, survivors=field(request, "survivors")[:-1])
    signed = [run.statement(name, shorter if name == run.victim else request) for name in run.cohort[:-1]]
    return edited(shorter, ask="reveal", statements=b"".join(signed))


@_drill("show one client another sum than the rest, and carry on", refusals.Fork)
def different_sums(run: DrillRun) -> bytes:
    honest = run.until()
    requests = {name: run.request(name) for name in run.cohort} | {run.victim: with_other_sum(honest)}
    signed = b"".join(run.statement(name, request) for name, request in requests.items())
    if run.rules.dropouts:
        return edited(honest, b"", ask="upload", totals=[], statements=signed)
    cohort = list(run.manifest.cohort(run.round))
    total = edited(last_total(honest), round=run.round, contributors=cohort, statements=signed)
    return edited(honest, total, ask="sync", round=run.round + 1, totals=[len(total)])


@_drill("invite clients to a run that allows more dropouts", refusals.PlanMismatch)
def lowered_threshold(run: DrillRun) -> bytes:
    return _invite_with(run, dropouts=run.rules.dropouts + 1)


@_drill("hand out a sum that too few clients vouch for", refusals.TooFewClients)
def sum_of_too_few(run: DrillRun) -> bytes:
    request = run.until()
    return _with_vouchers(request, field(last_total(request), "statements")[:-STATEMENT_BYTES])


@_drill("ask for an upload masked against too few peers", refusals.TooFewClients, "dropouts")
def too_few_keys(run: DrillRun) -> bytes:
    request = run.until("upload")
    few = (run.manifest.quorum(run.round) - 1) * STATEMENT_BYTES
    return edited(request, statements=field(request, "statements")[:few])


@_drill("ask for shares when too few clients signed the survivors", refusals.TooFewClients, "dropouts")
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
    if run.rules.dropouts:
        return edited(request, statements=field(request, "statements")[:-STATEMENT_BYTES])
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
