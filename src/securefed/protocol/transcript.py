"""The coordinator's transcript, for anyone who wants to check what it saw. Reading it needs no secret."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal

from securefed.dp.events import Gaussian
from securefed.errors import InputError
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import SETUP, STATEMENT_BYTES, Fields, Frame, Statement, Total
from securefed.protocol.refusals import Forgery, Fork, Malformed, Refusal, Replay, TooFewClients
from securefed.protocol.release import Declaration
from securefed.protocol.store import CLIENT_FILE, COORDINATOR_FILE, check_structure, read_only

FieldClass = Literal[
    "public", "public key", "sealed", "share", "masked", "ciphertext", "aggregate", "readable", "unknown"
]
_UPLOADS: dict[str, FieldClass] = {"plain": "readable", "mask": "masked", "ckks": "ciphertext"}
_ROW = """SELECT CAST(round AS INTEGER), kind, CAST(header AS BLOB),
CASE WHEN ? THEN CAST(payload AS BLOB) END FROM messages WHERE rowid = ?"""
_PAYLOADS: dict[str, FieldClass] = {"setup": "masked", "keys": "sealed", "reveal": "share"}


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
    """Reads and checks the transcript in a coordinator's `folder`. It changes nothing there."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / COORDINATOR_FILE
        with read_only(self._path) as (_, document):
            try:
                self.manifest = Manifest.parse(document)
            except ValueError, LookupError, TypeError, AttributeError, RecursionError:
                raise InputError(f"{self._path} is damaged: it does not hold a valid manifest") from None

    def entries(self, kind: str | None = None, *, payloads: bool = True) -> Iterator[Entry]:
        """The messages by round, and within it as they arrived. One that cannot be decoded is refused.

        `kind` selects the messages of one kind. With `payloads=False` their payloads are not read.
        """
        return (self._entry(*row) for row in _rows(self._path, kind, payloads=payloads))

    def classes(self, entry: Entry) -> dict[str, FieldClass]:
        """What the protocol says each part of a message is. Whether the bytes agree is for an audit."""
        scheme = self.manifest.rules.scheme
        known = {"upload": Declaration.model_fields, "total": Total.model_fields}.get(entry.kind, {})
        classes: dict[str, FieldClass] = {
            f"fields.{name!s}": "public" if name in known or name == "payload" else "unknown"
            for name in entry.fields
        }
        if entry.statement:
            parts = ("kind", "round", "run", "head", "subject", "body", "signature")
            classes |= dict.fromkeys(parts, "public")
            classes["sender"] = "public key"
            if entry.kind in ("hello", "keys"):
                classes["subject"] = "public key"
            elif entry.kind in ("sync", "close", "finish") and entry.statement.subject != messages.NOTHING:
                classes["subject"] = "unknown"
        if entry.kind == "upload":
            classes["payload"] = _UPLOADS[scheme]
        elif entry.kind == "total":
            hidden: FieldClass = "masked" if entry.round == SETUP else "ciphertext"
            classes["payload"] = hidden if scheme == "ckks" else "aggregate"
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
        chain, count = _Chain(self.manifest), 0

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
                    chain.follow(round, entries)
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
            statement = messages.read_statement(header[:STATEMENT_BYTES], self.manifest)
            header = header[STATEMENT_BYTES:]
            if (statement.round, statement.kind) != (round, kind):
                raise Forgery(f"a {statement.kind} message is filed under another round or kind")
        frame = messages.read_frame(header)
        if frame.payload:
            raise Malformed(f"bytes trail the fields of a {kind} message")
        sender = self.manifest.names[statement.sender] if statement else None
        return Entry(round, kind, sender, statement, frame.fields, header, payload)

    def _check_bytes(self, entry: Entry) -> None:
        if entry.statement:
            messages.check_signature(entry.statement, self.manifest)
            frame = Frame(entry.fields, entry.header, memoryview(entry.payload or b""))
            messages.check_body(entry.statement, frame, with_payload=entry.payload is not None)
        elif entry.payload is not None and messages.sha256(entry.payload) != entry.fields.get("payload"):
            raise Forgery("the sum does not match its hash")


class _Chain:
    """Replays the run, a round at a time, as the clients must have seen it."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.run: bytes | None = None
        self.round, self.head, self.closed = SETUP, messages.NOTHING, False

    def follow(self, round: int, entries: list[Entry]) -> None:
        manifest = self.manifest
        if round != self.round:
            raise Malformed("the transcript lacks what leads up to this round")
        signed: dict[str, dict[int, Statement]] = {kind: {} for kind in messages.KINDS}
        for statement in filter(None, (entry.statement for entry in entries)):
            signed[statement.kind][statement.sender] = statement
        hellos = signed.pop("hello")
        if any((hello.run, round) != (manifest.digest, SETUP) for hello in hellos.values()):
            raise Replay("a client signed another manifest than the transcript's")
        if len(hellos) == len(manifest.names):
            self.run = self.head = messages.run_id(manifest, [hellos[index] for index in manifest.everyone])
            if manifest.rules.scheme != "ckks":  # whose set-up ends with a sum of keys
                self.round += 1
        for statement in (statement for of_kind in signed.values() for statement in of_kind.values()):
            if (statement.run, statement.head) != (self.run, self.head):
                raise Fork(
                    f"{manifest.names[statement.sender]!r} signed another history than the transcript's"
                )
        for total in (messages.validated(Total, entry.fields) for entry in entries if entry.kind == "total"):
            self._check_total(total, signed)
            self.round, self.head = self.round + 1, messages.next_head(self.head, total)
        self.closed = manifest.can_close(signed["close"])

    def _check_total(self, total: Total, signed: dict[str, dict[int, Statement]]) -> None:
        manifest, round = self.manifest, self.round
        inputs = signed["setup" if round == SETUP else "upload"]
        least = len(manifest.names) if round == SETUP else manifest.quorum(round)
        recovering = round != SETUP and manifest.rules.dropouts
        vouchers = {statement.raw for statement in (signed["confirm"] if recovering else inputs).values()}
        shown = set(messages.pieces(total.statements, STATEMENT_BYTES))
        if total.round != round or not set(total.contributors) <= inputs.keys() or not shown <= vouchers:
            raise Forgery("the sum rests on messages that the transcript lacks")
        if min(len(shown), len(set(total.contributors))) < least:
            raise TooFewClients("too few clients vouch for the sum")
        if recovering:
            layout = inputs[total.contributors[0]].subject
            subject = messages.survivors_digest(layout, total.key_set, total.contributors)
            if any(statement.subject != subject for statement in signed["confirm"].values()):
                raise Fork("a client signed other survivors than the transcript's")
        elif total.key_set != messages.NOTHING:
            raise Forgery("the sum names keys that no client signed")


def _rows(path: Path, kind: str | None, *, payloads: bool) -> Iterator[tuple[int, str, bytes, bytes | None]]:
    with read_only(path) as (db, _):
        # Sorting only the row numbers keeps the payloads out of memory until they are wanted.
        order = "SELECT rowid FROM messages WHERE kind = coalesce(?, kind) ORDER BY round, rowid"
        for (rowid,) in db.execute(order, [kind]).fetchall():
            row = db.execute(_ROW, [payloads, rowid]).fetchone()
            if row is None or None in row[:3]:
                raise InputError(f"{path} is damaged: a message is missing or incomplete")
            yield row
