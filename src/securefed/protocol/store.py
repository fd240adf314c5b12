"""A party's files: one SQLite database with a log of messages and, if it is durable, its state."""

import io
import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgpack

from securefed.crypto.ring import Buffer
from securefed.errors import InputError, RunError
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.refusals import Refusal

FORMAT = 2  # format 1 has no index, and holds each value in one row
CLIENT_FILE = "protocol.sqlite"
COORDINATOR_FILE = "transcript.sqlite"
COORDINATOR = -1  # the sender of totals
PIECE_BYTES = 2**24  # of a value in one row, since SQLite takes no row above 10^9 bytes
_INDEX = "#index"  # the row that lists every value, with the CRC-32 of each of its pieces
_FAILURES = (OSError, sqlite3.Error, UnicodeDecodeError)  # SQLite's messages may quote damaged text

# Large pages halve the time that a large model takes to save. VACUUM makes its copy in memory, since a
# temporary file would put a site's state on another disk.
_DURABLE = (
    "PRAGMA page_size=65536; PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON;"
    "PRAGMA temp_store=MEMORY"
)
# The table `charter` holds the manifest.
_SCHEMA = f"""
BEGIN;
CREATE TABLE charter (document BLOB NOT NULL);
CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE messages (
    round INTEGER, kind TEXT, sender INTEGER, header BLOB NOT NULL, payload BLOB, UNIQUE (round, kind, sender)
);
PRAGMA user_version = {FORMAT};
"""


class Store:
    """A party's named values and its log of messages. Changes become lasting, all together, at `commit`.

    `path` is the SQLite file, which belongs to one `manifest`. Without a path there is no log. Unless
    `durable`, the values stay in memory and die with the process. Any thread may use a store, but its owner
    lets in only one at a time.
    """

    def __init__(self, path: Path | None, manifest: Manifest, *, durable: bool) -> None:
        self.durable = durable and path is not None
        self._path, self._manifest = path, manifest
        self._memory: dict[str, bytes] = {}
        self._index: dict[str, list[int]] = {}
        self._committed: dict[str, list[int]] = {}  # the index, as of the last commit
        self._db: sqlite3.Connection | None = None
        self._closed = False
        if path is not None:
            self._open(path)

    def get(self, key: str) -> bytes | None:
        """The value under `key`, or None. A value that does not match its checksum raises `RunError`."""
        if not self.durable:
            return self._memory.get(key)
        if key not in self._index:
            return None
        value = io.BytesIO()  # unlike a join, it does not hold the value twice
        for number, checksum in enumerate(self._index[key]):
            piece = self._read(_row_key(key, number))
            if zlib.crc32(piece) != checksum:
                raise RunError(f"{self._path} is damaged: the stored {key} does not match its checksum")
            value.write(piece)
        return value.getvalue()

    def __getitem__(self, key: str) -> bytes:
        if (value := self.get(key)) is None:
            raise RunError(f"{self._path}: the stored {key} is missing")
        return value

    def __contains__(self, key: str) -> bool:
        return key in self._memory or key in self._index

    def put(self, key: str, value: bytes) -> None:
        """Store `value` under `key`, in place of any earlier one."""
        if not self.durable:
            self._memory[key] = value
            return
        self.delete(key)
        pieces = [memoryview(value)[at : at + PIECE_BYTES] for at in range(0, len(value) or 1, PIECE_BYTES)]
        for number, piece in enumerate(pieces):
            self._write(_row_key(key, number), piece)
        self._index[key] = [zlib.crc32(piece) for piece in pieces]

    def delete(self, key: str) -> None:
        """Remove the value under `key`, if there is one."""
        self._memory.pop(key, None)
        for number in range(len(self._index.pop(key, ()))):
            self._execute("DELETE FROM state WHERE key = ?", _row_key(key, number))

    def log(self, round: int, kind: str, sender: int, header: bytes, payload: Buffer | None = None) -> bool:
        """Add a message, and return False if the log already has one of its round, kind and sender."""
        if self._db is None:
            return True
        row = round, kind, sender, header, payload
        return bool(self._execute("INSERT OR IGNORE INTO messages VALUES (?, ?, ?, ?, ?)", *row)[1])

    def headers(self, kind: str) -> list[bytes]:
        """The logged replies of one kind, by round and without their payloads."""
        if self._db is None:
            return []
        rows = self._select("SELECT CAST(header AS BLOB) FROM messages WHERE kind = ? ORDER BY round", kind)
        try:
            for header in rows:
                statement = messages.read_statement(
                    header[: messages.STATEMENT_BYTES], self._manifest, stored=True
                )
                frame = messages.read_frame(header[messages.STATEMENT_BYTES :], stored=True)
                messages.check_body(statement, frame, with_payload=False)
        except Refusal as refusal:
            raise RunError(f"{self._path} is damaged: {refusal}") from None
        return rows

    def commit(self) -> None:
        """Write all changes to disk. Raises `RunError` if another process has written to the file."""
        if self.durable and self._in_transaction():
            if self._outside_commits() != self._opened_at:
                self.rollback()
                raise RunError(f"{self._path} is in use by another process")
            self._write_index()
            self._execute("COMMIT")
            self._committed = dict(self._index)

    def rollback(self) -> None:
        """Drop the changes since the last commit, if the store is durable."""
        if self.durable:
            self._index = dict(self._committed)
            if self._in_transaction():
                self._execute("ROLLBACK")

    def empty_log(self) -> bool:
        """After a commit, empty the write-ahead log of its earlier values. A reader can prevent that."""
        return self._select("PRAGMA wal_checkpoint(TRUNCATE)") == [0]

    def drop_history(self) -> None:
        """After a commit, leave nothing in the files of any value that was replaced or deleted."""
        if self.durable:
            # secure_delete misses the copies that SQLite leaves behind when it moves rows between pages.
            self._execute("VACUUM")
            if not self.empty_log():
                raise RunError(
                    f"{self._path} is being read by another process, so its old keys are not erased"
                )

    def close(self) -> None:
        """Close the file. A durable store drops what was not committed, as a crash would."""
        if self._db and not self._closed:
            with closing(self._db):
                try:
                    if self._in_transaction():
                        self._execute("ROLLBACK" if self.durable else "COMMIT")
                finally:
                    self._closed = True

    def _in_transaction(self) -> bool:
        return self._db is not None and not self._closed and self._db.in_transaction

    def _outside_commits(self) -> int:
        """A number that changes whenever another connection has written."""
        return int(self._select("PRAGMA data_version")[0])

    def _read(self, row_key: str) -> bytes:
        for value in self._select("SELECT CAST(value AS BLOB) FROM state WHERE key = ?", row_key):
            return bytes(value)
        raise RunError(f"{self._path} is damaged: the stored {row_key} is missing")

    def _write(self, row_key: str, value: Buffer) -> None:
        self._execute("INSERT OR REPLACE INTO state VALUES (?, ?)", row_key, value)

    def _write_index(self) -> None:
        packed = msgpack.packb(self._index)
        self._write(_INDEX, _checksum(self._manifest.document, packed) + packed)

    def _select(self, statement: str, *values: Any) -> list[Any]:
        """The first column of every row."""
        return [row[0] for row in self._execute(statement, *values)[0]]

    def _execute(self, statement: str, *values: Any) -> tuple[list[Any], int]:
        """The rows, and how many were changed."""
        assert self._db
        try:
            cursor = self._db.execute(statement, values)
            return cursor.fetchall(), cursor.rowcount
        except _FAILURES as error:
            raise RunError(_failure(self._path, error)) from None

    def _open(self, path: Path) -> None:
        if path.exists() and not self.durable:
            raise InputError(f"{path} belongs to an earlier run")
        with _readable(path), ExitStack() as on_failure:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            self._db = db = on_failure.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
            db.executescript(_DURABLE if self.durable else "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone() and _format(db) == 0:
                db.executescript(_SCHEMA)
                db.execute("INSERT INTO charter VALUES (?)", [self._manifest.document])
                self._write_index()
                db.commit()
            if self.durable:
                self._opened_at = self._outside_commits()
                self._load(db, path)
            on_failure.pop_all()

    def _load(self, db: sqlite3.Connection, path: Path) -> None:
        """Check the file and read its index. A file of format 1 is given one."""
        stored = _stored_manifest(db, path)
        check_structure(db, path)
        if has_index := _format(db) > 1:
            index = self._read(_INDEX)
            if index[:4] != _checksum(stored, index[4:]):
                raise InputError(f"{path} is damaged: its plan or its index does not match its checksum")
            self._index = msgpack.unpackb(index[4:])
        if stored != self._manifest.document:
            raise InputError(
                f"{path} belongs to a run with another plan: {self._manifest.difference(stored)}"
            )
        self._committed = dict(self._index)
        if not has_index:
            db.execute("BEGIN IMMEDIATE")
            self._index = {
                key: [zlib.crc32(self._read(key))] for key in self._select("SELECT key FROM state")
            }
            db.execute(f"PRAGMA user_version = {FORMAT}")
            self.commit()


@contextmanager
def read_only(path: Path) -> Iterator[tuple[sqlite3.Connection, bytes]]:
    """A party's database, which may be in use, and the manifest in it."""
    file = path.resolve()
    # SQLite cannot start a write-ahead log in a read-only folder. Without a log, the file holds every commit.
    immutable = not (os.access(file.parent, os.W_OK) or Path(f"{file}-wal").exists())
    uri = f"{file.as_uri()}?mode=ro&immutable={immutable:d}"
    with _readable(path), closing(sqlite3.connect(uri, uri=True)) as db:
        yield db, _stored_manifest(db, path)


def protocol_version(path: Path) -> int:
    """The version of the protocol in which the party with this file began its run."""
    with read_only(path) as (db, _):
        first = db.execute("SELECT CAST(header AS BLOB) FROM messages ORDER BY rowid LIMIT 1").fetchone()
    return 1 if first and messages.version_of(first[0] or b"") == 1 else messages.VERSION


def check_structure(db: sqlite3.Connection, path: Path) -> None:
    """Refuse a file whose pages or indexes contradict each other, in which a query could miss rows."""
    (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise InputError(f"{path} is damaged: {verdict.splitlines()[-1]}")


def _format(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _stored_manifest(db: sqlite3.Connection, path: Path) -> bytes:
    if _format(db) in (1, FORMAT):
        for (document,) in db.execute("SELECT CAST(document AS BLOB) FROM charter WHERE length(document)"):
            return bytes(document)
    raise InputError(f"{path} is damaged, or is not a securefed store of format 1 to {FORMAT}")


def _row_key(key: str, piece: int) -> str:
    return f"{key}#{piece}" if piece else key


def _checksum(manifest: bytes, index: bytes) -> bytes:
    return zlib.crc32(index, zlib.crc32(manifest)).to_bytes(4)


def _failure(path: Path | None, error: Exception) -> str:
    """One line. Unless the disk or a lock is the cause, statements that are known to work fail on damage."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    damage = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT)
    is_damaged = code in damage and not isinstance(error, OSError | sqlite3.ProgrammingError)
    return f"{path}{' is damaged' if is_damaged else ''}: {' '.join(str(error).split())}"


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise InputError(_failure(path, error)) from None
