"""Faults in the protocol that a whole audit must report, and transcripts of protocol 1 that it must pass."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from summing import summers

import securefed
from securefed.crypto import hybrid, masking, tags
from securefed.dp.noise import Noise
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.schemes import mask
from securefed.transport.inprocess import simulate

COMBINE = hybrid.combine
FAULTS = {
    "a zero pad": (masking, "pads", lambda *_: [], {"read sum", "doubled sum"}),
    "a skipped tag": (mask, "check_tag", lambda *_: None, {"altered sum", "doubled sum"}),
    "a tag of zero": (tags, "tag", lambda *_: 0, {"altered sum"}),
    "no ML-KEM secret": (hybrid, "combine", lambda _, *rest: COMBINE(b"", *rest), {"broken x25519"}),
    "no X25519 secret": (
        hybrid,
        "combine",
        lambda one, _, *rest: COMBINE(one, b"", *rest),
        {"broken ml-kem"},
    ),
    "a hello that can be replayed": (messages, "run_id", lambda own, _: own.digest, {"replayed hellos"}),
    "fresh noise after a restore": (Noise, "bind", lambda *_: None, {"restored disk"}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_audit_catches(name, tmp_path, monkeypatch):
    *fault, drills = FAULTS[name]
    monkeypatch.setattr(*fault)
    simulate(Aggregation(), summers(3), folder=tmp_path)
    audit = securefed.audit(tmp_path, simulate=False, write=False)
    assert {own["name"] for own in audit.summary["drills"] if own["result"] == "failed"} >= drills
    assert audit.status("drills") == "failed"


@pytest.fixture
def old_runs(tmp_path):
    """Three sums each, made by the first release. Where dropouts are allowed, one client misses a round."""
    with tarfile.open(Path(__file__).with_name("format-1-transcripts.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    return tmp_path


@pytest.mark.parametrize(("run", "sums"), [("recovery", "Yes"), ("ckks", "No"), ("plain", "Yes")])
def test_a_transcript_of_protocol_1_is_judged_by_its_own_promises(old_runs, run, sums):
    audit = securefed.audit(old_runs / run, simulate=False)
    assert {audit.status(check) for check in ("chain", "closing", "sums", "fields")} == {"passed"}
    assert any("The 3 sums" in check["detail"] for check in audit.summary["checks"])
    assert [finding["name"] for finding in audit.findings] == ["hiding"] * (run == "plain")
    assert audit.summary["who_learns_what"][0]["sums"].startswith(sums)
    assert "used protocol 1" in audit.page.read_text()


def test_an_altered_transcript_of_protocol_1_is_caught(old_runs):
    with closing(sqlite3.connect(old_runs / "recovery/coordinator/transcript.sqlite")) as db, db:
        db.execute("UPDATE messages SET payload = zeroblob(length(payload)) WHERE kind = 'total'")
    assert securefed.audit(old_runs / "recovery", simulate=False, write=False).status("chain") == "failed"
