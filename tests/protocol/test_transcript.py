import sqlite3
from contextlib import closing

import pytest
from summing import summers

from securefed.crypto.keys import checksum
from securefed.dp.events import Gaussian
from securefed.errors import InputError
from securefed.files import client_folder
from securefed.protocol import messages, progress, refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.protocol.release import Release
from securefed.protocol.transcript import Transcript
from securefed.transport.inprocess import simulate

PRIVATE = Query("step", (Segment(7, 4.0),), Gaussian(2.0, 0.5, 3), clip=1.0)


def transcript_of(folder, rules=None, away=None, **options):
    simulate(
        rules or Aggregation(), summers(4, **options), plan=b'{"name": "test"}', folder=folder, away=away
    )
    return Transcript(folder / "coordinator")


def alter(folder, sql, *values):
    with closing(sqlite3.connect(folder / "coordinator" / "transcript.sqlite")) as db, db:
        assert db.execute(sql, values).rowcount


@pytest.mark.parametrize(
    ("options", "payloads"),
    [
        ({"scheme": "plain"}, {"readable", "aggregate"}),
        ({}, {"masked"}),
        ({"reveal": "coordinator"}, {"masked", "aggregate"}),
        ({"dropouts": 1}, {"masked", "share"}),
        ({"scheme": "ckks", "cohorts": 2, "colluders": 0}, {"ciphertext"}),
    ],
)
def test_an_outsider_can_verify_and_class_a_whole_run(options, payloads, tmp_path):
    def away(name, round, stage):
        return "dropouts" in options and (name, round, stage) == ("c1", 1, "upload")

    transcript = transcript_of(tmp_path, Aggregation(**options), away, query=PRIVATE)
    verified = transcript.verify()
    assert (verified.problems, verified.rounds, verified.closed) == ((), 3, True)
    classes = {kind for entry in transcript.entries() for kind in transcript.classes(entry).values()}
    assert classes == {"public", "public key", "sealed", *payloads}
    assert transcript.manifest.plan == {"name": "test"}
    assert transcript.charges()["c0"] == (PRIVATE.charge,) * (2 if "cohorts" in options else 3)
    comparison = transcript.compare(client_folder(tmp_path, "c1"))
    assert comparison.matching > 3
    assert comparison.differing == comparison.absent == ()


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (
            "UPDATE messages SET payload = zeroblob(length(payload)) WHERE kind = 'upload' AND round = 1",
            refusals.Forgery,
        ),
        (
            "UPDATE messages SET payload = zeroblob(length(payload)) WHERE kind = 'total' AND round = 2",
            refusals.Forgery,
        ),
        (
            "UPDATE messages SET header = replace(header, 'step', 'stop') WHERE kind = 'upload'",
            refusals.Forgery,
        ),
        ("UPDATE messages SET header = substr(header, 1, 99) WHERE kind = 'close'", refusals.Malformed),
        ("DELETE FROM messages WHERE kind = 'upload' AND round = 1 AND sender = 2", refusals.Forgery),
        ("DELETE FROM messages WHERE round = 1", refusals.Malformed),
        ("DELETE FROM messages WHERE kind = 'hello' AND sender = 0", refusals.Forgery),
        ("DELETE FROM messages WHERE kind = 'group' AND sender = 0", refusals.Malformed),
        ("UPDATE charter SET document = replace(document, 'test', 'best')", refusals.Replay),
    ],
)
def test_an_altered_transcript_is_caught(change, refusal, tmp_path):
    transcript_of(tmp_path)
    alter(tmp_path, change)
    assert isinstance(Transcript(tmp_path / "coordinator").verify().problems[0], refusal)


def test_a_sum_replaced_together_with_its_hash_breaks_the_chain(tmp_path):
    transcript = transcript_of(tmp_path)
    *_, last = transcript.entries("total")
    forged = bytes(len(last.payload))
    header = messages.header(last.fields | {"payload": checksum(forged)})
    alter(
        tmp_path,
        "UPDATE messages SET header = ?, payload = ? WHERE kind = 'total' AND round = 2",
        header,
        forged,
    )
    assert [type(problem) for problem in transcript.verify().problems] == [refusals.Fork]


def test_a_site_notices_what_was_cut_off_the_end(tmp_path):
    transcript = transcript_of(tmp_path)
    alter(tmp_path, "DELETE FROM messages WHERE round >= 2")
    assert not transcript.verify().closed
    assert transcript.compare(client_folder(tmp_path, "c0")).absent == (
        (2, "upload"),
        (3, "close"),
        (3, "finish"),
    )
    alter(
        tmp_path,
        "UPDATE messages SET header = replace(header, 'step', 'stop') WHERE round = 1 AND sender = 0",
    )
    assert transcript.compare(client_folder(tmp_path, "c0")).differing == ((1, "upload"),)


def test_a_field_that_the_protocol_does_not_know_is_kept_and_shown(tmp_path, monkeypatch):
    declaration = Release.declaration
    monkeypatch.setattr(
        Release, "declaration", lambda own, **given: declaration(own, **given) | {"engines": 100}
    )
    transcript = transcript_of(tmp_path)
    assert transcript.classes(next(transcript.entries("upload")))["fields.engines"] == "unknown"
    assert transcript.charges()["c0"] == (None,) * 3


@pytest.mark.parametrize(("keep", "rounds"), [("sample", [0, 1, 2, 3, 4, 5, 8, 9]), ("all", list(range(12)))])
def test_past_its_budget_the_transcript_keeps_a_sample_of_payloads(keep, rounds, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "PAYLOAD_BUDGET", 300)
    transcript = transcript_of(tmp_path, Aggregation(transcript=keep), rounds=12)
    assert [entry.round for entry in transcript.entries("upload") if entry.payload] == sorted(rounds * 4)
    assert transcript.verify().problems == ()


def test_a_folder_without_a_transcript_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"transcript\.sqlite"):
        Transcript(tmp_path)
