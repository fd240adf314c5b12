"""A ledger on disk: records that only grow, under one hash, and a small file that remembers them."""

import hashlib
import json
import os
import secrets
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from securefed.errors import InputError
from securefed.files import write_atomically

FORMAT = 2
Record = dict[str, Any]


def id_file(path: Path) -> Path:
    """The file beside a ledger that holds its id and how many records it has had."""
    return path.with_name(f"{path.name}.id")


class LedgerFile:
    """The records of a `Ledger`, which defines the arguments. It is for one thread at a time.

    The hash finds damage. The id file finds a ledger that is lost, replaced or set back. Neither holds
    against the file's owner, who can rewrite both.
    """

    def __init__(self, path: Path | None, *, create: bool, expected_id: str | None) -> None:
        self.path = path = path and path.absolute()
        self.id = secrets.token_hex(16)
        self._count, self._hash = 0, b""  # of the records read so far
        self._unread: list[Record] = []
        self._added: list[Record] = []
        if path:
            with self._failing_as(InputError):
                self._open(path, create, expected_id)

    @contextmanager
    def transaction(self, failure: type[Exception]) -> Iterator[list[Record]]:
        """Keep other processes out, and give the records that no earlier transaction gave.

        What is added inside is on disk when the block ends. Trouble with the file is raised as `failure`.
        """
        self._added = []
        if self.path is None:
            unread, self._unread = self._unread, []
            yield unread
            self._unread = self._added
            return
        with self._failing_as(failure), _locked(self.path) as db:
            self._read(db)
            unread, self._unread = self._unread, []
            yield unread
            if self._added:
                _append(db, self._added, self._hash)
                # The id file must never be ahead of the ledger. It may lag, so it is not flushed to disk.
                db.execute("COMMIT")
                db.execute("BEGIN IMMEDIATE")
                with id_file(self.path).open("r+b") as file:
                    file.write(self._id_text(self._count + len(self._added)))

    def add(self, kind: str, **fields: Any) -> None:
        """Add a record of this `kind` inside a transaction. Its `fields` must be JSON values."""
        self._added.append({"kind": kind, **fields})

    def _open(self, path: Path, create: bool, expected_id: str | None) -> None:
        is_new = create and not id_file(path).exists()  # asked first, since a new ledger is made first
        if not path.exists():
            if not is_new:
                raise InputError(f"{path} is missing, and with it the record of spent privacy: put it back")
            self._create(path)
        if not path.stat().st_size:
            advice = "delete it if it never held one" if is_new else "put the ledger back"
            raise InputError(f"{path} is empty, so it is no privacy ledger: {advice}")
        with _locked(path) as db:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version not in (1, FORMAT):
                raise InputError(f"{path} is not a privacy ledger of format 1 or {FORMAT}")
            if db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                raise sqlite3.DatabaseError("it is damaged")
            if version == 1:
                _start(db, self.id, _take_format_1(db))
            self._read(db)
            self.id = self._unread.pop(0)["id"]
            known_id, known_count = _read_id(path)
            if {known_id, expected_id} - {None, self.id}:
                raise InputError(f"{path} is another ledger than the one that was there: put that one back")
        if self._count < known_count:
            raise InputError(f"{path} is an older copy, which may lack charges: put the latest one back")
        if known_id is None:
            write_atomically(id_file(path), self._id_text(self._count))

    def _create(self, path: Path) -> None:
        """Make it under another name, so that neither a crash nor another process finds it half made."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".new-ledger-") as folder:
            draft = Path(folder, path.name)
            draft.touch(mode=0o600)
            with _locked(draft) as db:
                _start(db, self.id, [])
            with suppress(FileExistsError):
                os.link(draft, path)

    def _read(self, db: sqlite3.Connection) -> None:
        rows = db.execute(
            "SELECT number, CAST(record AS BLOB) FROM entries WHERE number > ? ORDER BY number", [self._count]
        ).fetchall()
        count, digest = self._count, self._hash
        for number, text in rows:
            count, digest = count + 1, _chained(digest, text or b"")
            if number != count:
                raise sqlite3.DatabaseError("it is damaged: records are missing")
        if db.execute("SELECT hash FROM checksum").fetchall() != [(digest,)] or not count:
            raise sqlite3.DatabaseError("it is damaged or replaced: its records do not match its checksum")
        self._unread += [json.loads(text) for _, text in rows]
        self._count, self._hash = count, digest

    def _id_text(self, count: int) -> bytes:
        """Always of one length, so that it can be overwritten in place."""
        return json.dumps({"id": self.id, "records": count}).ljust(80).encode()

    @contextmanager
    def _failing_as(self, failure: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:  # the last from a damaged schema
            cause = " ".join(str(error).split())
            raise failure(f"{self.path}: cannot use the privacy ledger: {cause}") from None


@contextmanager
def _locked(path: Path) -> Iterator[sqlite3.Connection]:
    """A new connection each time, which sees the file that is there now and never creates one."""
    uri = f"{path.as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, timeout=30, isolation_level=None, uri=True)) as db, db:
        db.execute("PRAGMA synchronous = EXTRA")
        db.execute("BEGIN IMMEDIATE")
        yield db


def _read_id(path: Path) -> tuple[str | None, int]:
    try:
        known = json.loads(id_file(path).read_bytes())
        return str(known["id"]), int(known["records"])
    except FileNotFoundError:
        return None, 0
    except ValueError, KeyError, TypeError:
        raise InputError(f"{id_file(path)} is damaged: if the ledger is the right one, delete it") from None


def _chained(digest: bytes, text: bytes) -> bytes:
    return hashlib.sha256(digest + text).digest()


def _start(db: sqlite3.Connection, id: str, records: list[Record]) -> None:
    db.execute("CREATE TABLE entries (number INTEGER PRIMARY KEY, record TEXT)")
    db.execute("CREATE TABLE checksum (hash BLOB)")
    db.execute("INSERT INTO checksum VALUES (NULL)")
    db.execute(f"PRAGMA user_version = {FORMAT}")
    _append(db, [{"kind": "ledger", "id": id}, *records], b"")


def _append(db: sqlite3.Connection, records: list[Record], digest: bytes) -> None:
    for text in map(json.dumps, records):
        digest = _chained(digest, text.encode())
        db.execute("INSERT INTO entries (record) VALUES (?)", [text])
        db.execute("UPDATE checksum SET hash = ?", [digest])


def _take_format_1(db: sqlite3.Connection) -> list[Record]:
    """Its tables as records. They are dropped, so a process that still writes format 1 fails."""
    try:
        [(cap, delta, unit, order, plan)] = db.execute("SELECT * FROM policy")
        records: list[Record] = [
            {"kind": "policy", "policy": [float(cap), float(delta), str(unit)], "order": float(order)},
            {
                "kind": "sole plan",
                "events": [[noise, rate, steps] for noise, rate, steps in json.loads(plan)],
            },
        ]
        rows = db.execute("SELECT rowid, * FROM entries ORDER BY rowid").fetchall()
        for expected, (number, run, round, noise, rate, steps, upload) in enumerate(rows, 1):
            if number != expected or not (noise > 0 and 0 < rate <= 1 and steps >= 0):
                raise ValueError
            release = {"round": int(round), "event": [noise, rate, steps], "upload": upload.hex()}
            records.append({"kind": "charge", "run": run.hex(), "reservation": None, **release})
    except ValueError, TypeError, AttributeError:
        raise sqlite3.DatabaseError("it is damaged: records are missing or make no sense") from None
    db.execute("DROP TABLE policy")
    db.execute("DROP TABLE entries")
    return records
