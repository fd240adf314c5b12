"""Drills in which the coordinator cheats. Each must end in a named refusal, with nothing released.

A drill plays honestly up to its moment and returns the forged request that the victim must refuse.
"""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from securefed.audit.drill_stage import Scene, edited, field, last_total, with_last_total, with_other_sum
from securefed.crypto import keys
from securefed.crypto.identity import Identity
from securefed.errors import RunError
from securefed.protocol import messages, refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.messages import NOTHING, SETUP, STATEMENT_BYTES
from securefed.protocol.refusals import Refusal

MOST_CLIENTS = 24  # more only make the drills slower, unless the rules need them


@dataclass(frozen=True)
class Outcome:
    """`error` names the victim's refusal. "failed" is a broken promise."""

    name: str
    attempt: str
    result: Literal["refused", "failed", "not applicable"]
    error: str | None
    detail: str
    clients: int


@dataclass(frozen=True)
class Drill:
    forge: Callable[[Scene], bytes]
    attempt: str
    refusal: type[Refusal]
    needs: Literal["dropouts", "ckks", "hiding"] | None


DRILLS: dict[str, Drill] = {}
Forge = Callable[[Scene], bytes]


def run_drills(rules: Aggregation, clients: int) -> list[Outcome]:
    """Run every drill against fresh clients under these rules."""
    rules.check(clients, private=True)
    enough = rules.cohorts * (2 * rules.dropouts + rules.colluders + 2)
    return [run_drill(name, rules, min(clients, max(enough, MOST_CLIENTS))) for name in DRILLS]


def run_drill(name: str, rules: Aggregation, clients: int) -> Outcome:
    drill = DRILLS[name]
    applies = {
        "dropouts": rules.dropouts > 0,
        "ckks": rules.scheme == "ckks",
        "hiding": rules.scheme != "plain",
    }
    if drill.needs and not applies[drill.needs]:
        return Outcome(name, drill.attempt, "not applicable", None, f"the plan has no {drill.needs}", clients)
    scene = Scene(rules, clients)
    try:
        forged = drill.forge(scene)
    except RunError as error:
        return Outcome(name, drill.attempt, "failed", None, str(error), clients)
    victim = scene.simulation.clients[scene.victim]
    reply = victim.handle(forged)
    kind = messages.read_statement(reply[:STATEMENT_BYTES], scene.manifest).kind
    frame = messages.read_frame(reply[STATEMENT_BYTES:])
    if (
        kind != "stop"
        or frame.fields.keys() != {"payload"}
        or frame.payload not in (b"", scene.manifest.document)
    ):
        return Outcome(name, drill.attempt, "failed", None, f"the client sent a {kind} message", clients)
    result: Literal["refused", "failed"] = "refused" if isinstance(victim.error, drill.refusal) else "failed"
    return Outcome(name, drill.attempt, result, type(victim.error).__name__, str(victim.error), clients)


def _drill(
    attempt: str, refusal: type[Refusal], needs: Literal["dropouts", "ckks", "hiding"] | None = None
) -> Callable[[Forge], Forge]:
    def register(forge: Forge) -> Forge:
        DRILLS[forge.__name__.replace("_", " ")] = Drill(forge, attempt, refusal, needs)
        return forge

    return register


def _swap_last_key(scene: Scene, request: bytes, name: str) -> bytes:
    statements = field(request, name)
    theirs = messages.read_statement(statements[-STATEMENT_BYTES:], scene.manifest).subject
    return edited(
        request, **{name: statements.replace(theirs, keys.ExchangeKey(keys.new_secret(), 0).public)}
    )


def _invite_with(scene: Scene, **rules: object) -> bytes:
    document = json.loads(scene.manifest.document)
    document["rules"] |= rules
    return edited(scene.request(scene.victim), json.dumps(document).encode())


def _with_vouchers(request: bytes, statements: bytes) -> bytes:
    return with_last_total(request, edited(last_total(request), statements=statements))


@_drill("put its own key in the place of a client's", refusals.Forgery)
def swapped_key(scene: Scene) -> bytes:
    return _swap_last_key(scene, scene.introductions(), "hellos")


@_drill("put its own key in the place of a client's mask key for one round", refusals.Forgery, "dropouts")
def swapped_mask_key(scene: Scene) -> bytes:
    return _swap_last_key(scene, scene.until("upload"), "statements")


@_drill("introduce a client of its own making", refusals.UnknownClient)
def invented_client(scene: Scene) -> bytes:
    request, key = scene.introductions(), keys.ExchangeKey(keys.new_secret(), 0).public
    hello, _ = messages.sign_reply(
        Identity.generate(), "hello", SETUP, scene.manifest.digest, NOTHING, key, {}, b""
    )
    return edited(request, hellos=field(request, "hellos")[:-STATEMENT_BYTES] + hello)


@_drill("start the run with the hellos of an earlier one", refusals.Replay)
def replayed_start(scene: Scene) -> bytes:
    scene.introductions()
    return scene.earlier_run().introductions()


@_drill("vouch for a sum with signatures from an earlier run", refusals.Replay)
def replay_from_another_run(scene: Scene) -> bytes:
    return with_last_total(scene.until(), last_total(scene.earlier_run().until()))


@_drill("vouch for a sum with signatures from an earlier round", refusals.Replay)
def replay_from_another_round(scene: Scene) -> bytes:
    old = field(last_total(scene.until()), "statements")
    return _with_vouchers(scene.until(round=2 * scene.round), old)


@_drill("ask for a share of a client's key after getting one of its seed", refusals.BothShares, "dropouts")
def both_shares(scene: Scene) -> bytes:
    request = scene.until("reveal")
    scene.statement(scene.victim, request)
    return edited(request, survivors=field(request, "survivors")[:-1])


@_drill("ask for shares with a list of survivors that the others did not sign", refusals.Fork, "dropouts")
def different_survivors(scene: Scene) -> bytes:
    request = scene.until("confirm")
    shorter = edited(request, survivors=field(request, "survivors")[:-1])
    signed = [
        scene.statement(name, shorter if name == scene.victim else request) for name in scene.cohort[:-1]
    ]
    return edited(shorter, ask="reveal", statements=b"".join(signed))


@_drill("show one client another sum than the rest, and carry on", refusals.Fork)
def different_sums(scene: Scene) -> bytes:
    honest = scene.until()
    requests = {name: scene.request(name) for name in scene.cohort} | {scene.victim: with_other_sum(honest)}
    signed = b"".join(scene.statement(name, request) for name, request in requests.items())
    if scene.rules.dropouts:
        return edited(honest, b"", ask="upload", totals=[], statements=signed)
    cohort = list(scene.manifest.cohort(scene.round))
    total = edited(last_total(honest), round=scene.round, contributors=cohort, statements=signed)
    return edited(honest, total, ask="sync", round=scene.round + 1, totals=[len(total)])


@_drill("invite clients to a run that allows more dropouts", refusals.PlanMismatch)
def lowered_threshold(scene: Scene) -> bytes:
    return _invite_with(scene, dropouts=scene.rules.dropouts + 1)


@_drill("hand out a sum that too few clients vouch for", refusals.TooFewClients)
def sum_of_too_few(scene: Scene) -> bytes:
    request = scene.until()
    return _with_vouchers(request, field(last_total(request), "statements")[:-STATEMENT_BYTES])


@_drill("ask for an upload masked against too few peers", refusals.TooFewClients, "dropouts")
def too_few_keys(scene: Scene) -> bytes:
    request = scene.until("upload")
    few = (scene.manifest.quorum(scene.round) - 1) * STATEMENT_BYTES
    return edited(request, statements=field(request, "statements")[:few])


@_drill("ask for shares when too few clients signed the survivors", refusals.TooFewClients, "dropouts")
def too_few_confirmations(scene: Scene) -> bytes:
    request = scene.until("reveal")
    return edited(request, statements=field(request, "statements")[:-STATEMENT_BYTES])


@_drill("invite clients to the same run without hiding", refusals.PlanMismatch, "hiding")
def request_for_plain(scene: Scene) -> bytes:
    return _invite_with(scene, scheme="plain")


@_drill("slip a setting into a request", refusals.Malformed)
def smuggled_setting(scene: Scene) -> bytes:
    return edited(scene.until("upload"), scheme="plain")


@_drill("ask for a second upload in one round", refusals.SecondUpload)
def second_upload(scene: Scene) -> bytes:
    request = scene.until("upload")
    scene.statement(scene.victim, request)
    if scene.rules.dropouts:
        return edited(request, statements=field(request, "statements")[:-STATEMENT_BYTES])
    return with_other_sum(request)


@_drill("have a client decrypt bytes of its choosing", refusals.BadSum, "ckks")
def decryption_probe(scene: Scene) -> bytes:
    return with_other_sum(scene.until(), lambda honest: secrets.token_bytes(len(honest)))


@_drill("send a request that is cut short", refusals.Malformed)
def truncated_message(scene: Scene) -> bytes:
    return scene.until()[:-1]


@_drill("send a sum far larger than the plan allows", refusals.Malformed)
def oversized_message(scene: Scene) -> bytes:
    return with_other_sum(scene.until(), lambda honest: bytes(2 * messages.CATCH_UP_BYTES))
