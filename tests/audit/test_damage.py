"""A flipped bit in a transcript gives an error or a finding that says so, unless no message has changed."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from audited_fleets import run_into, two_regime_federation

import securefed
from securefed.protocol.transcript import Transcript

FLIPS = 150


def content_of(folder):
    transcript = Transcript(folder)
    return transcript.manifest.document, list(transcript.entries())


@pytest.mark.parametrize("options", [{}, {"dropouts": 1, "colluders": 0, "epsilon": 8, "assets": 40}])
def test_a_flipped_bit_is_named_or_changes_nothing(options, tmp_path, monkeypatch):
    monkeypatch.setattr("securefed.audit.review.run_drills", lambda *_: [])  # slow, and they read no file
    run_into(tmp_path, two_regime_federation(), rounds=1, hidden=1, **options)
    folder = tmp_path / "coordinator"
    path = folder / "transcript.sqlite"
    sound, expected, chance, named = path.read_bytes(), content_of(folder), random.Random(0), 0
    used = [at for at, byte in enumerate(sound) if byte]
    structure = [
        at for at in range(len(sound)) if at % 4096 < 24 or at < 120 or (at < 3 * 4096 and sound[at])
    ]
    for place in chance.choices(used, k=FLIPS // 3) + chance.choices(structure, k=2 * FLIPS // 3):
        content = bytearray(sound)
        content[place] ^= 1 << chance.randrange(8)
        shutil.rmtree(folder)
        folder.mkdir()
        path.write_bytes(content)
        try:
            findings = securefed.audit(tmp_path, simulate=False, write=False).findings
            said = " ".join(finding["text"] for finding in findings)
        except securefed.InputError as error:
            said = str(error)
        if said:
            named += 1
            assert "transcript.sqlite is damaged" in said or "The transcript was altered" in said, place
            assert "\n" not in said
        else:
            assert content_of(folder) == expected, place
    assert named > FLIPS // 3


def test_damage_to_a_sites_record_is_not_blamed_on_the_transcript(tmp_path):
    run_into(tmp_path, two_regime_federation(), rounds=1, hidden=1)
    path = tmp_path / "clients" / "plant-0" / "protocol.sqlite"
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA secure_delete=ON; VACUUM")  # Unused space may hold old copies.
    path.write_bytes(path.read_bytes().replace(b"SFED", b"SFEE", 1))
    (finding,) = securefed.audit(tmp_path, simulate=False, write=False).findings
    assert finding["name"] == "sites"
    assert "protocol.sqlite is damaged" in finding["text"]
