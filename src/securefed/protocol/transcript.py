"""The coordinator's transcript, for anyone who wants to check what it saw. Reading it needs no secret."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from securefed.dp.events import Gaussian
from securefed.errors import InputError
from securefed.protocol import messages
from securefed.protocol.chain import Chain, ChainOfProtocol1
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import (
    SETUP,
    STATEMENT_BYTES,
    FieldClass,
    Fields,
    Frame,
    Statement,
    Total,
)
from securefed.protocol.refusals import Forgery, Malformed, Refusal
from securefed.protocol.release import Declaration
from securefed.protocol.schemes import scheme_of
from securefed.protocol.store import (
    CLIENT_FILE,
    COORDINATOR_FILE,
    check_structure,
    protocol_version,
    read_only,
)

_ROW = """SELECT CAST(round AS INTEGER), kind, CAST(header AS BLOB),
CASE WHEN ? THEN CAST(payload AS BLOB) END FROM messages WHERE rowid = ?"""
_WITHOUT_SUBJECT = ("setup", "group", "keys", "offer", "sync", "close", "finish")
_PAYLOADS: dict[str, FieldClass] = {
    "hello": "public key",
    "setup": "sealed",
    "group": "sealed",
    "keys": "sealed",
    "offer": "sealed",
    "reveal": "share",
}


@dataclass(frozen=True)
class Entry:
    """A client's reply, or with the kind "total" a sum that the coordinator handed out."""

    round: int
    kind: str
    sender: str | None
    statement: Statement | None
    fields: Fields
    header: bytes  # the fields as they were sent
    payload: bytes | None  # None where the transcript kept only its hash


@dataclass(frozen=True)
class Verified:
    """The chain holds for `rounds` sums, and `closed` says whether the clients confirmed the last one.

    `problems` has one refusal for each damaged message, and one for the first break in the chain.
    """

    run: bytes | None
    rounds: int
    messages: int
    closed: bool
    problems: tuple[Refusal, ...]


@dataclass(frozen=True)
class RecordComparison:
    """How a site's own record of its messages compares with the transcript.

    `matching` counts those that agree. `differing` and `absent` give the round and kind of those that the
    transcript has in another form, or lacks. A message that was lost on its way is `absent` too.
    """

    matching: int
    differing: tuple[tuple[int, str], ...]
    absent: tuple[tuple[int, str], ...]


class Transcript:
    """Reads and checks the transcript in a coordinator's `folder`. It changes nothing there.

    `version` is that of the run's protocol, and `rules` are the manifest's, as that protocol meant them.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / COORDINATOR_FILE
        with read_only(self._path) as (_, document):
            try:
                self.manifest = Manifest.parse(document)
            except ValueError, LookupError, TypeError, AttributeError, RecursionError:
                raise InputError(f"{self._path} is damaged: it does not hold a valid manifest") from None
        self.version = protocol_version(self._path)
        self.rules, self.scheme = self.manifest.rules.under(self.version), scheme_of(self.manifest)

    def entries(self, kind: str | None = None, *, payloads: bool = True) -> Iterator[Entry]:
        """The messages by round, and within it as they arrived. One that cannot be decoded is refused.

        `kind` selects the messages of one kind. With `payloads=False` their payloads are not read.
        """
        return (self._entry(*row) for row in _rows(self._path, kind, payloads=payloads))

    def classes(self, entry: Entry) -> dict[str, FieldClass]:
        """What the protocol says each part of a message is. Whether the bytes agree is for an audit."""
        known = {"upload": Declaration.model_fields, "total": Total.model_fields}.get(entry.kind, {})
        classes: dict[str, FieldClass] = {
            f"fields.{name!s}": "public" if name in known or name == "payload" else "unknown"
            for name in entry.fields
        }
        if entry.statement:
            parts = ("kind", "round", "run", "head", "subject", "body", "signature")
            classes |= dict.fromkeys(parts, "public")
            classes["sender"] = "public key"
            if entry.kind == "hello" or (entry.kind, self.version) == ("keys", 1):
                classes["subject"] = "public key"
            elif (entry.kind, self.version) != ("setup", 1) and entry.kind in _WITHOUT_SUBJECT:
                classes["subject"] = "public" if entry.statement.subject == messages.NOTHING else "unknown"
        if entry.kind in ("setup", "total") and (entry.round, self.version) == (SETUP, 1):
            classes["payload"] = "masked"  # the keys of ckks, and their sum
        elif entry.kind == "upload":
            classes["payload"] = self.scheme.hidden_as
        elif entry.kind == "total":
            classes["payload"] = self.scheme.hidden_as if self.rules.is_blind else "aggregate"
        elif entry.payload != b"":
            classes["payload"] = _PAYLOADS.get(entry.kind, "unknown")
        return classes

    def charges(self) -> dict[str, tuple[Gaussian | None, ...]]:
        """What each client declared for each of its uploads: None for one without differential privacy."""
        declared: dict[str, list[Gaussian | None]] = {name: [] for name in self.manifest.names}
        for entry in self.entries("upload", payloads=False):
            declared[str(entry.sender)].append(messages.validated(Declaration, entry.fields).event)
        return {name: tuple(events) for name, events in declared.items()}

    def verify(self) -> Verified:
        """Check every signature and hash, and the chain of sums that the clients signed."""
        with read_only(self._path) as (db, _):
            check_structure(db, self._path)
        problems: list[Refusal] = []
        chain, count = (ChainOfProtocol1 if self.version == 1 else Chain)(self.manifest), 0

        def sound_entries() -> Iterator[Entry]:
            for row in _rows(self._path, None, payloads=True):
                try:
                    entry = self._entry(*row)
                    self._check_bytes(entry)
                    yield entry
                except Refusal as problem:
                    problems.append(type(problem)(f"round {row[0]}: {problem}"))

        broken = False
        for round, group in groupby(sound_entries(), key=lambda entry: entry.round):
            entries = [replace(entry, payload=None) for entry in group]
            count += len(entries)
            try:
                if not broken:
                    totals = [messages.validated(Total, own.fields) for own in entries if own.kind == "total"]
                    chain.follow(round, [own.statement for own in entries if own.statement], totals)
            except Refusal as problem:
                broken = True
                problems.append(type(problem)(f"round {round}: {problem}"))
        return Verified(chain.run, max(chain.round, 0), count, chain.closed and not broken, tuple(problems))

    def compare(self, client_folder: Path) -> RecordComparison:
        """Set a site's own record of what it sent beside what the transcript says it sent."""
        path = client_folder / CLIENT_FILE
        with read_only(path) as (db, document):
            check_structure(db, path)
            if document != self.manifest.document:
                raise InputError(f"{path} belongs to another plan: {self.manifest.difference(document)}")
        try:
            record = [self._entry(*row) for row in _rows(path, None, payloads=False)]
            for entry in record:
                self._check_bytes(entry)
        except Refusal as refusal:
            raise InputError(f"{path} is damaged: {refusal}") from None
        sent = {(entry.round, entry.kind): entry for entry in record}
        names = {entry.sender for entry in sent.values()}
        seen = {(e.round, e.kind): e for e in self.entries(payloads=False) if e.sender in names}
        differing = tuple(key for key, entry in seen.items() if sent.get(key) != entry)
        return RecordComparison(
            len(seen) - len(differing), differing, tuple(key for key in sent if key not in seen)
        )

    def _entry(self, round: int, kind: str, header: bytes, payload: bytes | None) -> Entry:
        statement = None
        if kind != "total":
            statement = messages.read_statement(header[:STATEMENT_BYTES], self.manifest, stored=True)
            header = header[STATEMENT_BYTES:]
            if (statement.round, statement.kind) != (round, kind):
                raise Forgery(f"a {statement.kind} message is filed under another round or kind")
        frame = messages.read_frame(header, stored=True)
        if messages.version_of(header) != self.version:
            raise Malformed(f"a {kind} message is of another version of the protocol than the first")
        if frame.payload:
            raise Malformed(f"bytes trail the fields of a {kind} message")
        sender = self.manifest.names[statement.sender] if statement else None
        return Entry(round, kind, sender, statement, frame.fields, header, payload)

    def _check_bytes(self, entry: Entry) -> None:
        if entry.statement:
            messages.check_signature(entry.statement, self.manifest)
            frame = Frame(entry.fields, entry.header, memoryview(entry.payload or b""))
            messages.check_body(entry.statement, frame, with_payload=entry.payload is not None)
        elif entry.payload is not None and messages.payload_hash(
            entry.payload, entry.header
        ) != entry.fields.get("payload"):
            raise Forgery("the sum does not match its hash")


def _rows(path: Path, kind: str | None, *, payloads: bool) -> Iterator[tuple[int, str, bytes, bytes | None]]:
    with read_only(path) as (db, _):
        # Sorting only the row numbers keeps the payloads out of memory until they are wanted.
        order = "SELECT rowid FROM messages WHERE kind = coalesce(?, kind) ORDER BY round, rowid"
        for (rowid,) in db.execute(order, [kind]).fetchall():
            row = db.execute(_ROW, [payloads, rowid]).fetchone()
            if row is None or None in row[:3]:
                raise InputError(f"{path} is damaged: a message is missing or incomplete")
            yield row
