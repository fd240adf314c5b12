"""What the audit finds from a transcript alone. Each fault is planted for the run and gone for the audit."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from audited_fleets import run_into, two_regime_federation
from hypothesis import given
from hypothesis import strategies as st

import securefed
from securefed.audit import review
from securefed.crypto import ckks, masking
from securefed.dp.events import Gaussian
from securefed.learning.budget import Budget
from securefed.protocol import messages, progress
from securefed.protocol.release import Release
from securefed.protocol.replica import Replica
from securefed.protocol.schemes import mask

FEDERATION = two_regime_federation((3, 5, 4, 6))
RECOVERING = {"dropouts": 1, "accept_exposure": True}


@pytest.fixture(scope="module", autouse=True)
def one_drill():
    """The drills do not look at the transcript, and have tests of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("securefed.audit.drills.DRILLS", dict(list(securefed.audit.drills.DRILLS.items())[:1]))
        yield


@pytest.fixture(scope="module")
def sound_run(tmp_path_factory):
    return run_into(tmp_path_factory.mktemp("run"), FEDERATION, rounds=4)


@pytest.fixture
def copy(sound_run, tmp_path):
    return shutil.copytree(sound_run, tmp_path / "copy")


def inventory(folder, **options):
    return review.audit(folder, simulate=False, write=False, **options)


def findings(folder, **options):
    return {finding["name"]: finding["text"] for finding in inventory(folder, **options).findings}


def with_fault(folder, *patch, **options):
    with pytest.MonkeyPatch.context() as faulty:
        faulty.setattr(*patch)
        return run_into(folder, FEDERATION, **{"rounds": 4, **options})


def alter(folder, statement, *values):
    with closing(sqlite3.connect(folder / "coordinator" / "transcript.sqlite")) as db, db:
        return db.execute(statement, values).fetchall()


def class_of(audit, message, field):
    return {
        row["class"]
        for row in audit.summary["inventory"]
        if (row["message"], row["field"]) == (message, field)
    }


@pytest.mark.parametrize(
    ("options", "upload", "total"),
    [
        ({}, {"masked"}, {"masked"}),
        ({"reveal": "coordinator"}, {"masked"}, {"aggregate"}),
        ({"aggregation": "ckks", "model": "lstm", "hidden": 2}, {"ciphertext"}, {"ciphertext"}),
        (RECOVERING, {"masked"}, {"masked"}),
    ],
)
def test_a_sound_run_has_no_finding(tmp_path, options, upload, total):
    def away(name, round, stage):
        return options is RECOVERING and (name, round, stage) == ("plant-1", 2, "upload")

    audit = inventory(run_into(tmp_path, FEDERATION, away, rounds=3, **options))
    assert not audit.findings
    for check in ("plan", "chain", "closing", "sites", "sums", "fields", "hiding", "reuse"):
        assert audit.status(check) == "passed"
    assert (class_of(audit, "upload", "payload"), class_of(audit, "total", "payload")) == (upload, total)


def test_a_transcript_alone_leaves_epsilon_declared(tmp_path):
    audit = inventory(run_into(tmp_path, FEDERATION, rounds=3, epsilon=3))
    privacy = audit.summary["privacy"]
    assert privacy["status"] == "declared, not verified"
    assert privacy["declared_epsilon"] == pytest.approx(3, rel=0.01)
    assert {audit.status(check) for check in ("clipping", "noise", "canaries", "uploads")} == {"not checked"}
    assert audit.summary["verdict"]["level"] == "incomplete"


def test_masks_of_zero(tmp_path):
    audit = inventory(with_fault(tmp_path, masking, "apply", lambda *_, **__: None))
    assert audit.status("hiding") == "failed"
    assert class_of(audit, "upload", "payload") == {"readable"}
    assert audit.summary["who_learns_what"][0]["update"].startswith("Yes")


def test_masks_of_zero_under_self_masks_that_the_coordinator_removes(tmp_path):
    folder = with_fault(tmp_path, masking, "pairwise", lambda *_: [], reveal="coordinator", **RECOVERING)
    assert "hiding" in findings(folder)


@pytest.mark.parametrize("options", [{}, RECOVERING])
def test_a_pad_of_zero(tmp_path, options):
    audit = inventory(with_fault(tmp_path, masking, "pads", lambda *_: [], **options))
    assert audit.status("hiding") == "failed"
    assert class_of(audit, "total", "payload") == {"readable"}
    assert audit.summary["who_learns_what"][0]["sums"].startswith("Yes")


def test_missing_encryption(tmp_path):
    def no_pads(keys, seed, length):
        return np.zeros((len(keys), length), np.int64)

    assert "hiding" in findings(with_fault(tmp_path, ckks, "products", no_pads, aggregation="ckks"))


@pytest.mark.parametrize(("scheme", "period"), [("mask", 1), ("mask", 3), ("ckks", 1)])
def test_a_mask_reused_across_rounds(tmp_path, scheme, period):
    def context(run, round, *_):
        return messages.digest("pad", run, round % period)

    found = findings(with_fault(tmp_path, messages, "round_context", context, aggregation=scheme, rounds=6))
    assert "same mask" in found["reuse"]


def test_masks_that_cancel_in_pairs(tmp_path):
    pairwise = masking.pairwise

    def with_one_peer(owner, secrets, context):
        return pairwise(owner, {owner ^ 1: secrets[owner ^ 1]}, context)

    assert (
        "cancel"
        in findings(with_fault(tmp_path, masking, "pairwise", with_one_peer, reveal="coordinator"))["reuse"]
    )


def test_a_count_in_a_field_of_its_own(tmp_path):
    declaration = Release.declaration
    folder = with_fault(
        tmp_path, Release, "declaration", lambda own, **how: declaration(own, **how) | {"examples": 5}
    )
    assert "'examples' with the value 5" in findings(folder)["fields"]


def test_a_count_in_a_known_field(tmp_path):
    declaration, counts = Release.declaration, iter(range(1000))
    folder = with_fault(
        tmp_path,
        Release,
        "declaration",
        lambda own, **how: declaration(own, **how) | {"label": str(next(counts))},
    )
    assert "'label'" in findings(folder)["fields"]


def test_a_count_left_unmasked(tmp_path, monkeypatch):
    contribute = Replica.contribute

    def unless_a_count(own):
        with monkeypatch.context() as patch:
            if own.release.query.label == "count":
                patch.setattr(masking, "apply", lambda *_: None)
            return contribute(own)

    monkeypatch.setattr(mask, "check_tag", lambda *_: None)
    monkeypatch.setattr(masking, "pads", lambda *_: [])
    folder = with_fault(tmp_path, Replica, "contribute", unless_a_count, reveal="coordinator")
    assert "'count'" in findings(folder)["hiding"]


def test_one_entry_of_each_update_left_unmasked(tmp_path):
    apply = masking.apply

    def all_but_the_last(tally, masks):
        last = tally.narrow[-1]
        apply(tally, masks)
        tally.narrow[-1] = last if len(tally.narrow) > 1 else tally.narrow[-1]

    folder = with_fault(tmp_path, masking, "apply", all_but_the_last, model="trend", intervals=False)
    assert "'update'" in findings(folder)["hiding"]


def test_charges_beyond_epsilon(tmp_path):
    folder = with_fault(tmp_path, Budget, "round_charge", lambda *_: Gaussian(1.0), epsilon=3)
    assert "the plan allows 3" in findings(folder)["budget"]


def test_seeded_noise_voids_epsilon(tmp_path):
    assert "seed" in findings(run_into(tmp_path, FEDERATION, rounds=2, epsilon=3, noise_seed=1))["budget"]


def test_a_sum_that_the_coordinator_changed_and_no_client_checked(tmp_path, monkeypatch):
    publish = progress.CoordinatorRun.publish

    def doubled(own, payload, *rest):
        publish(own, (2 * np.frombuffer(payload, np.uint32)).tobytes(), *rest)

    monkeypatch.setattr(mask, "check_tag", lambda *_: None)
    folder = with_fault(tmp_path, progress.CoordinatorRun, "publish", doubled, reveal="coordinator")
    assert findings(folder).keys() == {"sums"}


@given(st.data())
def test_any_altered_byte_is_found(sound_run, data):
    column = data.draw(st.sampled_from(["header", "payload"]))
    rows = alter(sound_run, f"SELECT rowid, {column} FROM messages WHERE length({column})")
    row, content = rows[data.draw(st.integers(0, len(rows) - 1))]
    changed = bytearray(content)
    changed[data.draw(st.integers(0, 10**6)) % len(content)] ^= data.draw(st.integers(1, 255))
    update = f"UPDATE messages SET {column} = ? WHERE rowid = ?"
    alter(sound_run, update, bytes(changed), row)
    try:
        assert "chain" in findings(sound_run)
    finally:
        alter(sound_run, update, content, row)


@pytest.mark.parametrize(
    ("statement", "check"),
    [
        ("DELETE FROM messages WHERE round = 2", "chain"),
        ("DELETE FROM messages WHERE round = 2 AND sender = 1", "chain"),
        ("DELETE FROM messages WHERE round >= 3", "sites"),
        ("UPDATE messages SET payload = NULL WHERE round = 2", "sums"),
        ("UPDATE charter SET document = replace(document, '\"rounds\":4', '\"rounds\":5')", "chain"),
    ],
)
def test_an_altered_transcript(copy, statement, check):
    alter(copy, statement)
    assert check in findings(copy)


def test_a_missing_end_is_a_finding_only_if_the_run_finished(copy):
    alter(copy, "DELETE FROM messages WHERE round >= 3")
    shutil.rmtree(copy / "clients")
    assert inventory(copy).status("closing") == "not checked"
    (copy / "result.json").touch()
    assert "closing" in findings(copy)


def test_an_altered_plan(copy):
    plan = copy / "plan.toml"
    plan.write_text(plan.read_text().replace("rounds = 4", "rounds = 5"))
    assert "rounds is 5 here and 4 there" in findings(copy)["plan"]


def test_only_a_site_can_tell_a_transcript_that_was_made_up_whole(sound_run, tmp_path):
    other = run_into(tmp_path, FEDERATION, rounds=4)
    shutil.rmtree(other / "clients")
    assert inventory(other).status("sites") == "not checked"
    assert findings(other, sites=[sound_run / "clients" / "plant-0"]).keys() == {"sites"}


def test_payloads_beyond_the_budget_are_sampled(tmp_path, monkeypatch):
    for home in (progress, securefed.audit.payloads):
        monkeypatch.setattr(home, "PAYLOAD_BUDGET", 100)
    audit = inventory(run_into(tmp_path, FEDERATION, model="trend", intervals=False, rounds=7))
    assert not audit.findings
    assert audit.status("reuse") == "passed"
    assert any("24 of 32 uploads" in check["detail"] for check in audit.summary["checks"])


def test_an_embedded_run(tmp_path):
    module, data = torch.nn.Linear(4, 1), [(torch.ones(3, 4), torch.ones(3, 1))] * 2
    identities = {name: securefed.Identity.generate() for name in "abc"}
    members = {name: identity.public for name, identity in identities.items()}
    agreement = securefed.Agreement.draft(module, members, rounds=3, epsilon=2, assets=6)
    clients = {
        name: securefed.Client(
            agreement, identity, module, torch.nn.MSELoss(), data, allow=["no-dp", "no-ledger"]
        )
        for name, identity in identities.items()
    }
    with securefed.Coordinator(agreement, folder=tmp_path) as server:
        while not server.done:
            for name, request in server.requests().items():
                server.receive(clients[name].handle(request))
    audit = review.audit(tmp_path)
    assert not audit.findings
    assert [audit.status(check) for check in ("hiding", "budget", "noise")] == [
        "passed",
        "passed",
        "not checked",
    ]
