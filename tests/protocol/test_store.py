"""A party's saved state: large values, erased values and damaged files."""

import random
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import pytest
from summing import Sites, Summer

from securefed.crypto.identity import Identity
from securefed.dp.events import Gaussian
from securefed.errors import RunError, SecureFedError
from securefed.files import client_folder
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.coordinator import MAX_REPLY_BYTES, ProtocolCoordinator
from securefed.protocol.learner import Query, Segment
from securefed.protocol.manifest import Manifest
from securefed.protocol.store import CLIENT_FILE, COORDINATOR_FILE, Store, read_only

CHARTER = Manifest(Aggregation(), {name: Identity.generate().public for name in "abc"})
PRIVATE = Query("step", (Segment(7, 4.0),), Gaussian(2.0), clip=1.0)
FLIPS = 300


def opened(folder):
    return closing(Store(folder / CLIENT_FILE, CHARTER, durable=True))


def test_a_value_above_the_limit_of_sqlite_is_kept_without_a_second_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("securefed.protocol.store.PIECE_BYTES", 50_000, raising=False)
    value = random.Random(0).randbytes(3_000_001)
    with opened(tmp_path) as store:
        store._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
        store.put("learner", value + value)
        store.put("learner", value)
        store.put("empty", b"")
        store.commit()
    with opened(tmp_path) as store:
        tracemalloc.start()
        found = store["learner"]
        store.put("learner", found)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (found, store["empty"]) == (value, b"")
        assert peak < 1.5 * len(value)
        store.delete("learner")
        store.rollback()
        assert store["learner"] == value
        store.delete("learner")
        assert store._db.execute("SELECT sum(length(value)) FROM state").fetchone()[0] < 1000


def test_the_largest_message_fits_in_one_row_of_the_transcript():
    largest = MAX_REPLY_BYTES + 2 * messages.MAX_FIELD_BYTES
    with closing(sqlite3.connect(":memory:")) as db:
        assert largest < db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH)


@pytest.mark.parametrize("seed", [7, 21, 35])  # with which SQLite 3.40 leaves copies despite secure_delete
def test_replaced_values_leave_nothing_in_the_files(seed, tmp_path):
    chance, secrets = random.Random(seed), []
    with opened(tmp_path) as store:
        for _ in range(200):
            secrets.append(chance.randbytes(16))
            store.put(f"k{chance.randrange(20)}", secrets[-1] * chance.choice([2, 10, 30, 60, 120, 400]))
            store.commit()
        for number in range(20):
            store.put(f"k{number}", b"x" * 300)
        store.commit()
        store.drop_history()
        content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert not [secret for secret in secrets if secret in content]
        assert store["k3"] == b"x" * 300


def test_a_reader_that_keeps_old_values_alive_is_reported(tmp_path):
    with opened(tmp_path) as store, closing(sqlite3.connect(tmp_path / CLIENT_FILE)) as reader:
        store._db.execute("PRAGMA busy_timeout = 0")
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM state").fetchall()
        store.put("key", b"")
        store.commit()
        with pytest.raises(RunError, match="old keys are not erased"):
            store.drop_history()


@pytest.mark.parametrize("in_use", [False, True])
def test_a_read_only_folder_is_read_whole_without_making_a_file(in_use, tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)  # permissions would not hold for root
    with opened(tmp_path) as store:
        store.log(0, "upload", 0, b"header")
        store.commit()
        if not in_use:
            store.close()
        files = set(tmp_path.iterdir())
        with read_only(tmp_path / CLIENT_FILE) as (db, _):
            assert db.execute("SELECT header FROM messages").fetchall() == [(b"header",)]
            assert set(tmp_path.iterdir()) == files


def test_the_coordinator_says_that_a_client_has_lost_its_folder(tmp_path):
    sites = Sites(tmp_path, Aggregation())
    request = sites.until(1, "upload")["c0"]
    sites.clients["c0"].close()
    shutil.rmtree(client_folder(tmp_path, "c0"))
    with (
        sites.build("c0") as client,
        pytest.raises(RunError, match="lost its state, and the run cannot go on"),
    ):
        sites.coordinator.receive(client.handle(request))


@pytest.mark.parametrize("party", ["c0", None], ids=["client", "coordinator"])
def test_a_flipped_bit_is_named_or_changes_nothing(party, tmp_path):
    sites = Sites(tmp_path, Aggregation(dropouts=1), query=PRIVATE)
    requests = sites.until(1, "reveal")
    sites.clients["c0"].handle(requests["c0"])
    (sites.clients[party] if party else sites.coordinator).close()
    path = (
        client_folder(tmp_path, party) / CLIENT_FILE if party else tmp_path / "coordinator" / COORDINATOR_FILE
    )
    sound, chance, named = path.read_bytes(), random.Random(0), 0

    def resumed(content):
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        path.write_bytes(content)
        if party is None:
            with ProtocolCoordinator(sites.manifest, folder=path.parent) as coordinator:
                return coordinator.requests()
        with sites.build(party, learner := Summer(0, query=PRIVATE)) as client:
            reply = client.handle(requests[party])
            if client.error:
                raise client.error
            return reply, client.charges, learner.save()

    expected = resumed(sound)
    for index in chance.choices([at for at, byte in enumerate(sound) if byte or at % 2**16 < 120], k=FLIPS):
        content = bytearray(sound)
        content[index] ^= 1 << chance.randrange(8)
        try:
            assert resumed(content) == expected, index
        except SecureFedError as error:
            message, named = str(error), named + 1
        else:
            continue
        assert message.startswith(f"{path} is damaged"), index
        assert "\n" not in message
    assert named > 20
