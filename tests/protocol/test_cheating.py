import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from summing import Summer, payload, reach, summers, true_sum

from securefed.audit.drill_stage import DrillRun, edited, field, last_total
from securefed.audit.drills import DRILLS, run_drill, run_drills
from securefed.crypto import keys
from securefed.crypto.identity import Identity
from securefed.crypto.keys import checksum
from securefed.errors import InputError, RunError
from securefed.protocol import messages, refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.coordinator import ProtocolCoordinator
from securefed.protocol.learner import Query, Segment
from securefed.protocol.manifest import MAX_MANIFEST_BYTES, Manifest
from securefed.protocol.release import Release
from securefed.protocol.schemes import escrow
from securefed.protocol.schemes.recovery import Recoverable
from securefed.protocol.session import Session
from securefed.transport.inprocess import Simulation

RECOVERY = Aggregation(dropouts=1, accept_exposure=True)


@pytest.mark.parametrize(
    ("rules", "clients", "skipped"),
    [
        (Aggregation(), 3, 6),
        (Aggregation(reveal="coordinator"), 3, 7),
        (Aggregation(scheme="plain", colluders=0), 2, 13),
        (Aggregation(scheme="plain", dropouts=1), 4, 13),
        (Aggregation(scheme="ckks", cohorts=2), 6, 5),
        (Aggregation(dropouts=1), 4, 2),
        (Aggregation(dropouts=2, cohorts=2), 13, 2),
    ],
)
def test_every_drill_ends_in_its_named_refusal(rules, clients, skipped):
    outcomes = run_drills(rules, clients)
    ran = {
        outcome.name: (outcome.result, outcome.error)
        for outcome in outcomes
        if outcome.result != "not applicable"
    }
    named = {name: DRILLS[name].refusal for name in ran}
    assert ran == {
        name: ("refused", own.__name__) if own else ("withstood", None) for name, own in named.items()
    }
    assert len(ran) == len(DRILLS) - skipped


def trusting_check(session, statements, *arguments):
    return messages.read_statements(statements, session.manifest)


def forgetful(accept):
    def check_survivors(scheme, session, *arguments):
        session.memory.survivors = ()
        return accept(scheme, session, *arguments)

    return check_survivors


@pytest.mark.parametrize(
    ("drill", "owner", "name", "fault"),
    [
        ("swapped key", messages, "check_signature", lambda *_: None),
        ("altered shares", keys, "unseal", lambda secret, context, box: box[:-16]),
        ("different sums", messages, "next_head", lambda head, total: head),
        ("different survivors", messages, "survivors_digest", lambda *_: bytes(32)),
        ("too few confirmations", Session, "check", trusting_check),
        ("replay from another round", Session, "check", trusting_check),
        ("both shares", Recoverable, "check_survivors", forgetful(Recoverable.check_survivors)),
    ],
)
def test_a_drill_fails_when_its_protection_is_removed(drill, owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    assert run_drill(drill, RECOVERY, 4).result == "failed"


def test_uploads_after_different_sums_add_up_to_noise():
    scene = DrillRun(Aggregation(reveal="coordinator"), 3)
    honest = scene.until()
    requests = dict.fromkeys(scene.cohort, honest) | {scene.victim: scene.with_colluders_sum(honest)}
    replies = [scene.simulation.clients[name].handle(request) for name, request in requests.items()]
    total = sum(np.frombuffer(payload(reply), np.int32, 16) for reply in replies) * 2.0**-27
    assert np.abs(total - 3 * np.linspace(-1, 1, 16)).max() > 0.5


def test_a_sum_forged_for_a_whole_cohort_is_caught_by_the_next():
    scene = DrillRun(Aggregation(cohorts=2, reveal="coordinator"), 6)
    scene.until(round=0)
    scene.simulation.exchange()
    clients, cohort = scene.clients, ["client 1", "client 3", "client 5"]
    honest = scene.request("client 1")
    forged = [scene.with_colluders_sum(scene.request(name)) for name in cohort]
    replies = [clients[name].handle(request) for name, request in zip(cohort, forged, strict=True)]
    summed = sum(np.frombuffer(payload(reply), np.int32) for reply in replies)
    assert summed[:16] * 2.0**-27 == pytest.approx(3 * np.linspace(-1, 1, 16))

    signed = b"".join(reply[: messages.STATEMENT_BYTES] for reply in replies)
    first, digest = last_total(honest), checksum(summed.tobytes())
    second = edited(
        first, summed.tobytes(), round=1, contributors=[1, 3, 5], statements=signed, payload=digest
    )
    clients["client 0"].handle(edited(honest, first + second, round=2, totals=[len(first), len(second)]))
    assert isinstance(clients["client 0"].error, refusals.Fork)


@pytest.mark.parametrize("rules", [Aggregation(), RECOVERY])
def test_the_closing_exchange_catches_a_forged_last_sum(rules):
    scene = DrillRun(rules, 4)
    honest = scene.until(round=4)
    forged = scene.with_colluders_sum(honest)
    closes = [scene.statement(name, forged if name == scene.victim else honest) for name in scene.cohort]
    victim = scene.clients[scene.victim]
    for shown, refusal in ((closes[:1], refusals.TooFewClients), (closes, refusals.Fork)):
        victim.handle(edited(honest, b"", ask="finish", totals=[], statements=b"".join(shown)))
        assert isinstance(victim.error, refusal)
    assert not victim.done


def test_keys_that_a_hello_does_not_sign_are_refused():
    scene = DrillRun(Aggregation(), 3)
    request, victim = scene.introductions(), scene.clients[scene.victim]
    victim.handle(edited(request, public_keys=field(request, "public_keys")[:-32] + bytes(32)))
    assert isinstance(victim.error, refusals.Forgery)


def test_a_refused_list_of_survivors_does_not_bind_the_client():
    scene = DrillRun(RECOVERY, 4)
    request, victim = scene.until("confirm"), scene.clients[scene.victim]
    victim.handle(edited(request, ask="reveal", survivors=[0, 1, 2]))
    assert isinstance(victim.error, refusals.TooFewClients)
    assert scene.simulation.run().rounds == 4


def test_a_wrong_share_stops_the_coordinator_with_an_error(monkeypatch):
    reveal = escrow.reveal
    monkeypatch.setattr(escrow, "reveal", lambda own, *rest: reveal(own, *rest)[:: -1 if own.index else 1])
    simulation = Simulation(RECOVERY, summers(4))
    with pytest.raises(RunError, match="wrong share") as caught:
        simulation.run(lambda name, _, stage: (name, stage) == ("c3", "upload"))
    assert not isinstance(caught.value, refusals.Refusal)  # which a transport would wait out


def test_one_client_cannot_change_how_a_revealed_sum_is_read(monkeypatch):
    simulation = Simulation(
        Aggregation(reveal="coordinator"), summers(3, query=Query("step", (Segment(5, 4.0),)))
    )
    declaration, liar = Release.declaration, simulation.clients["c0"]._replica.release
    lie = {"grids": [(5, 0, 1)]}
    monkeypatch.setattr(
        Release, "declaration", lambda own, **how: declaration(own, **how) | (lie if own is liar else {})
    )
    with pytest.raises(refusals.PlanMismatch, match="different sums"):
        simulation.run()


def test_a_client_of_another_cohort_does_not_contribute():
    scene = DrillRun(Aggregation(cohorts=2), 6)
    request, outsider = scene.until(round=0), scene.simulation.clients["client 1"]
    outsider.handle(edited(request, seeds=scene.simulation.coordinator._store["seeds 1"]))
    assert "another cohort" in str(outsider.error)


@pytest.mark.parametrize("rules", [Aggregation(), RECOVERY, Aggregation(scheme="ckks")])
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_garbled_repeated_and_late_messages_do_not_change_the_result(rules, seed):
    random, learners = np.random.default_rng(seed), summers(4, rounds=2)
    simulation, old = Simulation(rules, learners), []
    coordinator = simulation.coordinator
    while requests := coordinator.requests():
        for name, request in requests.items():
            client = simulation.clients[name]
            client.handle(request[: random.integers(len(request))])
            assert isinstance(client.error, refusals.Refusal)
            reply = client.handle(request)
            assert client.handle(request) == reply
            flipped = bytearray(reply)
            flipped[random.integers(len(reply))] ^= 1 << random.integers(8)
            for garbled in (bytes(flipped), reply[: random.integers(len(reply))], reply + b"\0"):
                with pytest.raises(refusals.Refusal):
                    coordinator.receive(garbled)
            old.append((client, request, reply))
            coordinator.receive(reply)
            client, request, reply = old[random.integers(len(old))]
            client.handle(request)
            coordinator.receive(reply)
    assert np.array_equal(learners["c0"].totals[1], true_sum(learners, 1))


junk = st.recursive(
    st.none() | st.integers(-2, 2**32) | st.binary(max_size=4) | st.sampled_from(messages.KINDS),
    lambda inner: st.lists(inner, max_size=4),
)


@settings(max_examples=120)
@given(
    st.sampled_from(["setup", "group", "upload", "confirm", "reveal"]),
    st.sampled_from(list(messages.Request.model_fields)),
    junk,
)
def test_any_wrong_field_is_a_named_refusal(stage, name, value):
    scene = DrillRun(RECOVERY, 4)
    victim = scene.simulation.clients[scene.victim]
    victim.handle(edited(scene.until(stage, round=0), **{name: value}))
    assert victim.error is None or isinstance(victim.error, refusals.Refusal)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"", "cut short"),
        (b"\x80\x04\x95 a pickle", "not a securefed message"),
        (b"SFED\3" + bytes(4), "version 3"),
        (b"SFED\1" + bytes(4), "all parties need the same release"),
        (b"SFED\2\xff\xff\xff\xff", "exceed"),
        (b"SFED\2" + (5).to_bytes(4) + b"\xdd\xff\xff\xff\xff", "unreadable"),
        (b"SFED\2" + (5000).to_bytes(4) + b"\x91" * 5000, "unreadable"),
        (b"SFED\2" + (1).to_bytes(4) + msgpack.packb(7), "unreadable"),
    ],
)
def test_hostile_frames_are_refused(message, cause):
    with pytest.raises(refusals.Malformed, match=cause):
        messages.read_frame(message)


def test_the_coordinator_allocates_nothing_for_a_size_that_is_only_claimed():
    simulation = Simulation(Aggregation(), summers(3))
    reach(simulation, "upload")
    run, head = field(simulation.coordinator.requests()["c0"], "run"), simulation.coordinator._state.head
    for shape, cause in (([2**31 - 1, 0, 0], "not allowed"), ([2**25, 0, 0], "wrong size")):
        fields = {"label": "", "shape": shape, "grids": None, "charge": None, "clip": None, "shares": 1}
        reply = messages.sign_reply(simulation.identities["c0"], "upload", 0, run, head, run, fields, b"")
        with pytest.raises(refusals.Malformed, match=cause):
            simulation.coordinator.receive(b"".join(reply))
    assert simulation.run().rounds == 3


def test_a_different_plan_is_named_at_both_ends():
    identities = {name: Identity.generate() for name in "abc"}
    roster = {name: identity.public for name, identity in identities.items()}
    coordinator = ProtocolCoordinator(
        Manifest(Aggregation(), roster, b'{"privacy": {"epsilon": 8}}'), folder=None
    )
    client = ProtocolClient(
        Manifest(Aggregation(), roster, b'{"privacy": {"epsilon": 3}}'),
        identities["a"],
        Summer(0),
        folder=None,
    )
    with pytest.raises(
        refusals.PlanMismatch, match=r"'a' differs: plan\.privacy\.epsilon is 8 here and 3 there"
    ):
        coordinator.receive(client.handle(coordinator.requests()["a"]))
    assert "plan.privacy.epsilon is 3 here and 8 there" in str(client.error)


def test_a_client_does_not_parse_a_manifest_that_is_too_large():
    simulation = Simulation(Aggregation(), summers(3))
    client, hello = simulation.clients["c0"], simulation.coordinator.requests()["c0"]
    request = edited(hello, b"[" + b"[]," * MAX_MANIFEST_BYTES + b"[]]")
    tracemalloc.start()
    client.handle(request)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MAX_MANIFEST_BYTES
    assert isinstance(client.error, refusals.Malformed)


def test_a_roster_needs_distinct_members_and_a_client_must_be_one():
    roster = {name: Identity.generate().public for name in "abc"}
    with pytest.raises(InputError, match="'a' and 'd' have the same identity"):
        Manifest(Aggregation(), roster | {"d": roster["a"]})
    with pytest.raises(InputError, match="not in the roster"):
        ProtocolClient(Manifest(Aggregation(), roster), Identity.generate(), Summer(0), folder=None)
