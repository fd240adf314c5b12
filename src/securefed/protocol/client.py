"""One company's side of the protocol: a state machine from requests to replies."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgpack

from securefed.crypto.identity import Identity
from securefed.crypto.keys import new_secret
from securefed.crypto.ring import Buffer
from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, OverBudget, Terms
from securefed.dp.noise import Noise
from securefed.errors import InputError, RunError
from securefed.protocol import handshake, messages, refusals
from securefed.protocol.account import Account
from securefed.protocol.learner import Learner, Query
from securefed.protocol.manifest import MAX_MANIFEST_BYTES, Manifest
from securefed.protocol.messages import KINDS, NOTHING, SETUP, STATEMENT_BYTES, VERSION, Fields, Kind, Request
from securefed.protocol.refusals import (
    OUTDATED,
    Ended,
    LeftOut,
    Malformed,
    Outdated,
    PlanMismatch,
    Refusal,
    Replay,
)
from securefed.protocol.release import Declaration
from securefed.protocol.replica import Replica
from securefed.protocol.schemes import scheme_of
from securefed.protocol.session import Memory, Session
from securefed.protocol.store import CLIENT_FILE, Store
from securefed.protocol.witness import Witness


class LostFolder(Replay):
    """The coordinator is in the middle of a run with this member, of which the client has no record."""


class ProtocolClient:
    """Answers the coordinator's requests as far as the manifest allows, and obeys nothing else.

    Any thread may call any method. `handle` and `close` take turns, and the properties never wait.

    Args:
        manifest: what all parties have agreed on.
        identity: this client's signing key, which must be in the roster.
        learner: gives this client's vectors, and takes the totals.
        folder: where it keeps its state. Built again there with a new learner, it goes on where it stopped.
        durable: if false, the folder gets only the record of what was sent, on `close`.
        ledger: holds the run's budget from the client's hello to the end, and is charged for every upload.
        terms: all that the run will release, which the ledger must admit.
        witness: a file outside the folder that makes restoring the folder from a backup harmless.
        noise: the source of its noise, in place of a fresh one.
        bind: called before each contribution, with a key for the learner's own random choices in it.
        on_round: called with the round and its query after each total, inside `handle`.
    """

    def __init__(
        self,
        manifest: Manifest,
        identity: Identity,
        learner: Learner,
        *,
        folder: Path | None,
        durable: bool = True,
        ledger: Ledger | None = None,
        terms: Terms | None = None,
        witness: Path | None = None,
        noise: Noise | None = None,
        bind: Callable[[bytes], None] | None = None,
        on_round: Callable[[int, Query], None] | None = None,
    ) -> None:
        if (index := manifest.indices.get(identity.public.key)) is None:
            raise InputError(f"the identity {identity.public.fingerprint} is not in the roster")
        self.manifest, self.name = manifest, manifest.names[index]
        self.error: Exception | None = None  # why the last request was answered with a stop
        self._identity, self._lock = identity, threading.RLock()
        self._handling = self._closed = False
        self._witness = witness and Witness(witness, folder)
        self._store = store = Store(folder and folder / CLIENT_FILE, manifest, durable=durable)
        self._memory = Memory.restored(_unpack(saved)) if (saved := store.get("memory")) else Memory(index)
        if self._memory.index != index:
            raise InputError(f"{folder} belongs to {manifest.names[self._memory.index]!r}")
        self._session, self._scheme = Session(manifest, self._memory), scheme_of(manifest)
        if (saved := store.get("learner")) is not None:
            learner.restore(saved)
        self._replica = Replica(self._session, self._scheme, learner, noise or Noise(), bind, on_round)
        self._replies: dict[str, bytes] = {  # of this round, for a retry
            kind: reply for kind in KINDS if (reply := store.get(f"reply {kind}"))
        }
        self._unsound, self._logged_round = False, self._memory.round
        self.charges = [event for header in store.headers("upload") if (event := _charge(header))]
        self._account = ledger and Account(ledger, terms, self._memory, folder)
        try:
            self._resume()
        except BaseException:
            store.close()
            raise

    @property
    def run(self) -> bytes | None:
        """The run id, once the client has joined."""
        return None if self._memory.run == NOTHING else self._memory.run

    @property
    def version(self) -> int:
        """The version of the protocol under which the client's run began."""
        return self._memory.version

    @property
    def is_member(self) -> bool:
        """Whether the client has seen that the run starts with it."""
        return bool(self._memory.members)

    @property
    def round(self) -> int:
        """How many totals the learner has absorbed."""
        return max(self._memory.round, 0)

    @property
    def done(self) -> bool:
        """Whether the peers have confirmed the last sum. Until then the learner's result is unchecked."""
        return self._memory.finished

    @property
    def ended(self) -> Ended | None:
        """Why the client has left the run for good without finishing it, if it has."""
        if not self._memory.ended:
            return None
        name, text = self._memory.ended
        refusal: Ended = getattr(refusals, name)(text)
        return refusal

    @property
    def forced(self) -> int:
        """How many values of private sums this object has forced into range. It never leaves the site."""
        return self._replica.forced

    def handle(self, request: bytes) -> bytes:
        """The reply to send for the coordinator's `request`.

        A failure is kept in `error`, and answered with a stop that gives no reason. It is not raised, because
        transports pass the text of exceptions on to the server.
        """
        with self._lock:
            self._refuse_reentry()
            self._handling = True
            try:
                reply, self.error = self._guarded(request), None
                return reply
            except Exception as error:
                self.error = error
                if not self._memory.secret:
                    _drop_locals(error)
                return self._stop(error, request)
            finally:
                self._handling = False

    def withdraw(self) -> None:
        """Leave a run that has begun without this client, which erases its keys and frees its budget."""
        with self._lock:
            self._refuse_reentry()
            if self.is_member:
                raise RunError("this client is a member of its run, and its peers count on it")
            self._end(LeftOut("the run has begun without this site"))

    def close(self) -> None:
        """Release the folder. A client that has no folder to resume from also leaves its run for good."""
        with self._lock:
            self._refuse_reentry()
            if self._closed:
                return
            self._closed = True
            try:
                self._erase_keys()
                if self._account and not self._store.durable:
                    self._account.free()
            finally:
                self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_reentry(self) -> None:
        if self._handling:
            raise RunError("a client cannot handle a request or be closed from inside its own on_round")

    def _resume(self) -> None:
        """Settle with the ledger for what the folder holds, which may be a run that is over."""
        account, pinned = self._account, self._store.get("ledger")
        if self.done or self._memory.ended:
            self._wind_up()
            return
        if self.version != VERSION:
            if account:
                account.check_history(self._store.headers("upload"))
            self._end(Outdated(OUTDATED))
            return
        if pinned and not account:
            raise InputError("this folder's run is charged to a ledger: pass that ledger again")
        if not account:
            return
        if pinned not in (None, account.ledger.id.encode()):
            raise InputError("the ledger lacks this run's earlier charges: use the one that it began with")
        self._check_charge()
        if self.run is None and "hello" not in self._replies:
            account.admit()
            return
        account.check_history(self._store.headers("upload"))
        try:
            self._reserve()
            self._store.commit()
        except Ended as refusal:
            self._end(refusal)

    def _reserve(self) -> None:
        if self._account:
            self._account.reserve()
            if self._store.get("ledger") is None:
                self._store.put("ledger", self._account.ledger.id.encode())

    def _stop(self, error: Exception, request: bytes) -> bytes:
        """A signed stop. It holds nothing secret, only what the coordinator needs to mend or to give up."""
        manifest = self.manifest.document if isinstance(error, PlanMismatch) else b""
        run = messages.read_frame(request).fields["run"] if isinstance(error, LostFolder) else NOTHING
        signed = messages.sign_reply(self._identity, "stop", SETUP, run, NOTHING, NOTHING, {}, manifest)
        return b"".join([*signed, manifest])

    def _guarded(self, request: bytes) -> bytes:
        if self._closed:
            raise RunError("this client is closed")
        if refusal := self.ended:
            raise refusal
        if self._unsound:
            raise RunError("this client failed in the middle of a step; restart it from its folder")
        self._unsound = True
        try:
            reply = self._answer(request)
            if self._witness:
                sent = messages.read_statement(reply[:STATEMENT_BYTES], self.manifest)
                self._witness.note(self._memory.nonce, sent.round, sent.kind, messages.sha256(sent.raw))
        except Ended as refusal:
            self._end(refusal)
            raise
        except Refusal, OverBudget:
            self._commit()
            self._unsound = False
            raise
        except BaseException:
            self._store.rollback()
            if not self._store.durable:  # there is nothing to restart from
                self._wind_up()
            raise
        self._unsound = False
        return reply

    def _end(self, refusal: Ended) -> None:
        self._memory.ended = type(refusal).__name__, str(refusal)
        self._replica.changed = False
        self._wind_up()

    def _wind_up(self) -> None:
        """Erase the run's keys, and free its budget. After a crash in here, the next start does it again."""
        try:
            if self._memory.secret:
                self._erase_keys()
                self._store.delete("keyring")  # of protocol 1
                if self._memory.ended:
                    self._forget_replies()
                self._commit()
            self._store.drop_history()
        finally:
            if self._account:
                self._account.free()

    def _erase_keys(self) -> None:
        self._session.erase_keys()
        self._scheme.erase_keys()
        _drop_locals(self.error)
        self._replica.bind(new_secret(), new_secret())  # in place of the last round's keys

    def _answer(self, message: bytes) -> bytes:
        memory, session, replica = self._memory, self._session, self._replica
        room = 2 * messages.MAX_FIELD_BYTES + messages.CATCH_UP_BYTES
        if len(message) > room + max(memory.largest_total, replica.total_bytes):
            raise Malformed(f"a request of {len(message):,} bytes is larger than the plan allows")
        frame = messages.read_frame(message)
        request = messages.validated(Request, frame.fields)
        if request.ask == "hello":
            return self._hello(frame.payload)
        if sum(request.totals) != len(frame.payload):
            raise Malformed("a request is cut short, or longer than it says")
        if self.run is None:
            return self._join(request)
        if request.run != memory.run:
            raise Replay("a request belongs to another run")
        if memory.round == SETUP and (reply := self._set_up(request)):
            return reply
        # After a crash an upload may be unpaid. Even if it never leaves, the learner has taken its step.
        self._pay()
        start = 0
        for size in request.totals:
            before = memory.round
            total = frame.payload[start : (start := start + size)]
            replica.absorb(total, self._pin_total, self._sent("upload"))
            if memory.round != before:
                self._forget_replies()
        # A coordinator that was restarted may have forgotten how far this client has caught up.
        ahead = request.ask == "sync" and request.round < memory.round
        if request.round != memory.round and not ahead:
            raise Replay(f"a request belongs to round {request.round}, and this is round {memory.round}")

        if request.ask in ("setup", "group"):
            raise Replay(f"asked for a {request.ask} message out of turn")
        if request.ask == "sync":
            return self._replies.get("sync") or self._send("sync")
        if replica.release is None:
            return self._close(request)
        if session.index not in self.manifest.cohort(memory.round):
            raise Replay(f"asked to take part in round {memory.round}, which belongs to another cohort")
        return self._take_part(request)

    def _pin_total(self) -> None:
        """Record the sum that is about to be used, where neither a crash nor a backup can undo it."""
        memory = self._memory
        self._commit()
        if self._witness:
            self._witness.note(memory.nonce, memory.round, "total", memory.next_head)

    def _hello(self, manifest: Buffer) -> bytes:
        if len(manifest) > MAX_MANIFEST_BYTES:
            raise Malformed(f"a manifest of {len(manifest):,} bytes is larger than any plan")
        if manifest != self.manifest.document:
            raise PlanMismatch(f"the coordinator's plan differs: {self.manifest.difference(bytes(manifest))}")
        if self.run is not None:
            raise Replay("invited to a new run, but this client has joined one; a new run needs a new folder")
        # Peers may spend as soon as they have this reply, so the budget is held from here. The nonce names
        # the reservation, and must outlive a kill.
        self._commit()
        self._reserve()
        return self._replies.get("hello") or self._send("hello", *handshake.hello(self._session))

    def _join(self, request: Request) -> bytes:
        if (hello := self._sent("hello")) is None:
            if len(request.run) != len(NOTHING):
                raise Malformed("a request names no run")
            raise LostFolder(
                "the coordinator is in the middle of a run of which this client has no record: "
                "if its folder is lost, it cannot take part in that run again"
            )
        self._reserve()
        return self._send("setup", NOTHING, handshake.join(self._session, request, hello))

    def _set_up(self, request: Request) -> bytes | None:
        """The reply to a request before the first round, or None once the request has started that round."""
        session = self._session
        if request.ask == "setup":
            return self._replies["setup"]
        if not self.is_member:
            handshake.admit(session, request, self._replies["setup"][:STATEMENT_BYTES])
        if request.ask == "group":
            return self._replies.get("group") or self._send(
                "group", NOTHING, handshake.deal(session), self._scheme.offer(session)
            )
        handshake.start(session, request)
        self._forget_replies()
        return None

    def _take_part(self, request: Request) -> bytes:
        if request.ask == "upload":
            return self._upload(request)
        if request.ask in ("close", "finish"):
            raise Replay(f"asked for a {request.ask} message out of turn")
        subject, payload = self._scheme.answer(self._session, request, self._replica.layout)
        return self._replies.get(request.ask) or self._send(request.ask, subject, payload)

    def _upload(self, request: Request) -> bytes:
        session, replica = self._session, self._replica
        assert replica.release
        charge = self._check_charge()
        self._scheme.accept_upload(session, request)
        if "upload" not in self._replies:
            fields = replica.release.declaration(is_blind=self.manifest.rules.is_blind)
            vector, offer = replica.contribute(), self._scheme.offer(session)
            self._send("upload", replica.layout, vector, offer, fields=fields)
            if charge:
                self.charges = [*self.charges, charge]  # another thread may be reading the old list
            self._pay()
        return self._replies["upload"]

    def _sent(self, kind: Kind) -> bytes | None:
        """The statement of this round's reply of that `kind`, if there is one."""
        return self._replies[kind][:STATEMENT_BYTES] if kind in self._replies else None

    def _pay(self) -> None:
        """Put this round's upload on the ledger, if one is committed."""
        if self._account and (upload := self._replies.get("upload")):
            self._account.pay(self._check_charge(), upload)

    def _close(self, request: Request) -> bytes:
        if request.ask != "finish":
            return self._replies.get("close") or self._send("close")
        if "finish" not in self._replies:
            closes = self._session.check(request.statements, "close", self._memory.members)
            self._session.check_quorums((close.sender for close in closes), "close")
            self._memory.finished = True
            self._send("finish")
            self._wind_up()
        return self._replies["finish"]

    def _check_charge(self) -> Gaussian | None:
        release = self._replica.release
        if self._account and release:
            self._account.check(release.query)
        return release.query.charge if release else None

    def _send(
        self, kind: Kind, subject: bytes = NOTHING, *payload: Buffer, fields: Fields | None = None
    ) -> bytes:
        """Sign a reply and commit it, with all the state behind it, before anyone can see it."""
        memory = self._memory
        run, head = (self.manifest.digest, memory.nonce) if kind == "hello" else (memory.run, memory.head)
        statement, header = messages.sign_reply(
            self._identity, kind, memory.round, run, head, subject, fields or {}, *payload
        )
        # The record only grows. It stops a second message even if the state beside it was set back.
        if not self._store.log(memory.round, kind, memory.index, statement + header):
            raise RunError(f"this folder already records a {kind} message of round {memory.round}")
        reply = b"".join([statement, header, *payload])
        self._store.put(f"reply {kind}", reply)
        self._commit()
        self._replies[kind] = reply
        self._session.verified.add(statement)
        return reply

    def _forget_replies(self) -> None:
        for kind in self._replies:
            self._store.delete(f"reply {kind}")
        self._replies.clear()

    def _commit(self) -> None:
        store, replica = self._store, self._replica
        if not store.durable:
            return
        store.put("memory", msgpack.packb(vars(self._memory)))
        if replica.changed:
            store.put("learner", replica.learner.save())
        store.commit()
        replica.changed = False
        if self._logged_round != self._memory.round:  # The log holds the last round's secret.
            self._logged_round = self._memory.round
            store.empty_log()


def _drop_locals(error: BaseException | None) -> None:
    """The frames of an error that is kept would keep the keys that they worked with."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _unpack(saved: bytes) -> Any:
    return msgpack.unpackb(saved, use_list=False, strict_map_key=False)


def _charge(header: bytes) -> Gaussian | None:
    return messages.validated(
        Declaration, messages.read_frame(header[STATEMENT_BYTES:], stored=True).fields
    ).event
