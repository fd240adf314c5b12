"""A ledger that is lost, damaged or replaced is refused, and never shows less than was spent."""

import random
import shutil
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, Policy
from securefed.errors import InputError, RunError

POLICY = Policy(8)


def charged(path, rounds=40):
    ledger = Ledger(path, POLICY)
    for round in range(rounds):
        ledger.charge(b"run", round, Gaussian(20.0), bytes(240))
    return ledger


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#% name" / "ledger.sqlite"


@pytest.fixture
def format_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats" / "format-1.tar.xz") as archive:
        (tmp_path / "old.sqlite").write_bytes(archive.extractfile("./plant-0/ledger.sqlite").read())
    return tmp_path / "old.sqlite"


HARMS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "malformed|damaged": lambda path: path.write_bytes(path.read_bytes()[:-4096]),
    "damaged": lambda path: run_sql(path, "DELETE FROM entries WHERE rowid = 5"),
    "checksum": lambda path: run_sql(path, "DELETE FROM entries WHERE rowid > 4"),
    "another ledger": lambda path: shutil.copy(charged(path.with_name("other"), rounds=0).path, path),
}


@pytest.mark.parametrize("cause", HARMS)
def test_a_harmed_ledger_is_refused_whether_it_was_open_or_not(path, cause):
    ledger = charged(path, rounds=5)
    sound, spent = path.read_bytes(), ledger.epsilon()
    HARMS[cause](path)
    with pytest.raises(InputError, match=cause):
        Ledger(path, POLICY)
    if cause not in ("damaged", "checksum"):  # an open ledger has read those rows, and still counts them
        with pytest.raises(RunError, match="cannot use the privacy ledger"):
            ledger.charge(b"run", 99, Gaussian(20.0))
    path.write_bytes(sound)
    assert Ledger(path, POLICY).epsilon() == ledger.epsilon() == spent > 0


def test_an_older_copy_of_the_ledger_is_refused(path):
    ledger, backup = charged(path, rounds=1), path.read_bytes()
    ledger.charge(b"run", 1, Gaussian(20.0))
    path.write_bytes(backup)
    with pytest.raises(InputError, match="older copy"):
        Ledger(path, POLICY)


def test_a_flipped_bit_or_a_cut_is_refused_or_changes_nothing(path):
    entries = charged(path, rounds=10).entries()
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA secure_delete=ON; VACUUM")  # Unused space may hold old bytes.
    sound, chance = path.read_bytes(), random.Random(0)
    used = [place for place, byte in enumerate(sound) if byte]
    versions = [sound[: chance.randrange(len(sound))] for _ in range(30)]
    for place in [*range(110), *chance.sample(used, 500)]:
        versions.append(bytearray(sound))
        versions[-1][place] ^= 1 << chance.randrange(8)
    refusals = []
    for version in versions:
        path.write_bytes(version)
        try:
            assert Ledger(path, POLICY).entries() == entries
        except InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 400
    assert all(str(path) in text and "\n" not in text for text in refusals)


def test_an_empty_file_is_no_new_ledger_and_a_moved_ledger_is_the_same(tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(InputError, match="delete it if it never held one"):
        Ledger(tmp_path / "empty", POLICY)
    spent = charged(tmp_path / "here", rounds=1).epsilon()
    assert Ledger((tmp_path / "here").rename(tmp_path / "there"), POLICY).epsilon() == spent
    (tmp_path / "there").unlink()
    with pytest.raises(InputError, match="missing"):
        Ledger(tmp_path / "there", POLICY)


def test_all_who_open_a_new_path_at_once_get_one_ledger(path):
    with ThreadPoolExecutor(8) as pool:
        assert len({ledger.id for ledger in pool.map(lambda _: Ledger(path, POLICY), range(8))}) == 1
    assert {own.name: own.stat().st_mode & 0o777 for own in path.parent.iterdir()} == {
        "ledger.sqlite": 0o600,
        "ledger.sqlite.id": 0o600,
    }


def test_format_1_opens_with_every_charge_and_shuts_out_its_old_writers(format_1):
    rows = run_sql(format_1, "SELECT * FROM entries")
    for _ in range(2):
        ledger = Ledger(format_1, POLICY)
        assert [(e.run, e.round, e.event) for e in ledger.entries()] == [
            (run, round, Gaussian(*event)) for run, round, *event, _ in rows
        ]
        assert rows[0][-1] in ledger.uploads(rows[0][0])
    with pytest.raises(sqlite3.OperationalError):
        run_sql(format_1, "INSERT INTO entries VALUES (x'00', 0, 1.0, 1.0, 1, x'')")
    with pytest.raises(InputError, match="can no longer change"):
        Ledger(format_1, Policy(9))


@pytest.mark.parametrize(
    "harm",
    [
        "DELETE FROM entries WHERE rowid = 2",
        "DELETE FROM policy",
        "UPDATE entries SET noise_multiplier = 'x'",
    ],
)
def test_a_damaged_ledger_of_format_1_is_refused_and_left_alone(format_1, harm):
    run_sql(format_1, harm)
    before = format_1.read_bytes()
    with pytest.raises(InputError, match="damaged"):
        Ledger(format_1, POLICY)
    assert format_1.read_bytes() == before
