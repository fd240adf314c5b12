"""The bytes on the wire. docs/protocol.md lists every field.

A frame is a version, a MessagePack map of fields and a raw payload. A request is a frame. A reply is a
signed statement followed by a frame, and peers are shown the statement alone.
"""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgpack
from cryptography.exceptions import InvalidSignature
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from securefed.crypto.identity import Identity
from securefed.crypto.keys import checksum, digest
from securefed.crypto.ring import Buffer
from securefed.protocol.manifest import MAX_CLIENTS, Manifest
from securefed.protocol.refusals import Forgery, Malformed, UnknownClient

MAGIC, VERSION = b"SFED", 2
SETUP = -1  # the round before the first
NOTHING = bytes(32)
MAX_WORDS = 2**26
MAX_SEGMENTS = 4096
MAX_FIELD_BYTES = 2**21
CATCH_UP_BYTES = 2**24  # of missed totals in one request, beyond the first

# A stage is named after the reply that the coordinator waits for. They are listed in their order.
StageName = Literal["hello", "setup", "group", "keys", "upload", "confirm", "reveal", "close", "finish"]
Ask = StageName | Literal["offer", "sync"]
Kind = Ask | Literal["stop"]
STAGES: tuple[StageName, ...] = get_args(StageName)
KINDS: tuple[Kind, ...] = (*STAGES, "offer", "sync", "stop")
_KINDS = {kind.encode().ljust(7, b"\0"): kind for kind in KINDS}

_FRAME = struct.Struct(">4sBI")
_SIGNED = struct.Struct(">4sB7si32s32s32s32s32s")
STATEMENT_BYTES = _SIGNED.size + 64

Fields = dict[str, Any]
FieldClass = Literal[
    "public", "public key", "sealed", "share", "masked", "ciphertext", "aggregate", "readable", "unknown"
]
Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Round = Annotated[int, Field(ge=SETUP, le=2**31 - 1)]


class Statement(NamedTuple):
    """What a client signs in each reply.

    Args:
        kind: the stage that the reply belongs to, or "offer", "sync" or "stop".
        round: the number of sums before it, or `SETUP`.
        sender: the client's index in the roster.
        run: the run id. In a hello it is the manifest's digest.
        head: the head of the chain of sums that the client has seen. In a hello it is the client's nonce.
        subject: the key or digest that the client vouches for, which depends on the kind.
        body: the hash of the fields that follow, which hold the payload's hash.
        raw: the statement as it was sent, with its signature.
    """

    kind: Kind
    round: int
    sender: int
    run: bytes
    head: bytes
    subject: bytes
    body: bytes
    raw: bytes


class Frame(NamedTuple):
    """A decoded frame: its `fields`, the `header` bytes that they were read from, and its `payload`."""

    fields: Fields
    header: bytes
    payload: memoryview


class Strict(BaseModel):
    """Fields from another party. Unknown fields are refused, and no type is converted."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")


class Request(Strict):
    """The fields of a request, in which the coordinator asks for the kind of reply in `ask`.

    The payload is the manifest in a hello, and otherwise frames of the sizes in `totals`.
    """

    ask: Ask
    run: bytes
    round: Round
    totals: tuple[Count, ...] = ()
    # Until the client has reached the first round
    hellos: bytes = b""
    public_keys: bytes = b""
    setups: bytes = b""
    capsules: bytes = b""
    dealers: tuple[Count, ...] = ()
    seeds: bytes = b""
    # With dropout recovery, and at the end
    offered: tuple[Count, ...] = ()
    survivors: tuple[Count, ...] = ()
    statements: bytes = b""
    sealed: bytes = b""


class Total(Strict):
    """The fields before a sum, with the `statements` that vouch for it. `payload` is the sum's hash.

    With dropout recovery, `key_set` lists the clients that masked against each other.
    """

    round: Round
    contributors: tuple[Count, ...]
    key_set: bytes
    statements: bytes
    payload: bytes


def sha256(content: Buffer) -> bytes:
    """The SHA-256 of `content`, in 32 bytes."""
    return hashlib.sha256(content).digest()


def payload_hash(payload: Buffer, header: bytes) -> bytes:
    """The hash of a `payload`, in the version of the protocol that its frame's `header` has."""
    return sha256(payload) if version_of(header) == 1 else checksum(payload)


def version_of(message: bytes) -> int:
    """The version of the protocol that a frame or a statement says it has."""
    return int.from_bytes(message[len(MAGIC) : len(MAGIC) + 1])


def header(fields: Fields, version: int = VERSION) -> bytes:
    """The bytes of a frame with these `fields`, up to its payload, in this `version` of the protocol."""
    packed: bytes = msgpack.packb(fields)
    return _FRAME.pack(MAGIC, version, len(packed)) + packed


def read_frame(message: Buffer, *, stored: bool = False) -> Frame:
    """Decode a frame without copying its payload. Raises `Malformed` if `message` is not one.

    A `stored` frame, which comes from a record and not from a peer, may be of an earlier version.
    """
    view = memoryview(message)
    if len(view) < _FRAME.size:
        raise Malformed("a message is cut short")
    magic, version, size = _FRAME.unpack_from(view)
    _check_version(magic, version, stored)
    if size > MAX_FIELD_BYTES:
        raise Malformed(f"a message's fields exceed {MAX_FIELD_BYTES:,} bytes")
    end = _FRAME.size + size
    try:
        fields = msgpack.unpackb(
            view[_FRAME.size : end],
            use_list=False,
            max_array_len=max(MAX_SEGMENTS, MAX_CLIENTS),
            max_ext_len=0,
        )
    except ValueError, msgpack.UnpackException:
        fields = None
    if not isinstance(fields, dict) or end > len(view):
        raise Malformed("a message's fields are cut short or unreadable")
    return Frame(fields, bytes(view[:end]), view[end:])


def validated[Model: BaseModel](model: type[Model], fields: Fields) -> Model:
    """The `fields` of a message as a `model`. Raises `Malformed` if they do not fit it."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise Malformed(f"the field {first['loc'][0]!r:.40} of a message is wrong: {first['msg']}") from None


def sign_reply(
    identity: Identity,
    kind: Kind,
    round: int,
    run: bytes,
    head: bytes,
    subject: bytes,
    fields: Fields,
    *payload: Buffer,
) -> tuple[bytes, bytes]:
    """A reply's signed statement, and the header with its `fields` that goes before the `payload`, given in
    parts.

    `Statement` defines the other arguments.
    """
    body = header({**fields, "payload": checksum(*payload)})
    signed = _SIGNED.pack(
        MAGIC, VERSION, kind.encode(), round, identity.public.key, run, head, subject, sha256(body)
    )
    return signed + identity.sign(signed), body


def read_statement(raw: bytes, manifest: Manifest, *, stored: bool = False) -> Statement:
    """Decode a member's statement without checking its signature. `stored` is as for a frame."""
    if len(raw) != STATEMENT_BYTES:
        raise Malformed("a signed statement is cut short")
    magic, version, kind, round, key, run, head, subject, body = _SIGNED.unpack_from(raw)
    _check_version(magic, version, stored)
    if kind not in _KINDS:
        raise Malformed("a signed statement is of no known kind")
    if key not in manifest.indices:
        raise UnknownClient("a message is signed by an identity that is not in the roster")
    return Statement(_KINDS[kind], round, manifest.indices[key], run, head, subject, body, raw)


def read_statements(content: bytes, manifest: Manifest) -> list[Statement]:
    """Decode statements that were `joined`, without checking their signatures."""
    return [read_statement(raw, manifest) for raw in pieces(content, STATEMENT_BYTES)]


def check_signature(statement: Statement, manifest: Manifest) -> None:
    """Raise `Forgery` unless `statement` bears the signature that `manifest` gives its sender."""
    try:
        signed, signature = statement.raw[: _SIGNED.size], statement.raw[_SIGNED.size :]
        manifest.identities[statement.sender].verify(signature, signed)
    except InvalidSignature:
        name = manifest.names[statement.sender]
        raise Forgery(f"a {statement.kind} message does not bear the signature of {name!r}") from None


def check_body(statement: Statement, frame: Frame, *, with_payload: bool = True) -> None:
    """Raise `Forgery` unless `frame` is the one that `statement` signs.

    Pass `with_payload=False` for a frame whose payload was not kept.
    """
    if sha256(frame.header) != statement.body or (
        with_payload and payload_hash(frame.payload, frame.header) != frame.fields.get("payload")
    ):
        raise Forgery(f"a {statement.kind} message is not the one that its sender signed")


def pieces(content: Buffer, size: int, count: int | None = None) -> list[bytes]:
    """Cut `content` into pieces of `size` bytes.

    Raises `Malformed` if bytes are left over, or if `count` is given and the pieces are not that many.
    """
    if len(content) % size or (count is not None and len(content) != count * size):
        raise Malformed("a list in a message has the wrong length")
    return [bytes(content[start : start + size]) for start in range(0, len(content), size)]


def joined(statements: Iterable[Statement]) -> bytes:
    """The `statements` as they were sent, one after another."""
    return b"".join(statement.raw for statement in statements)


def run_id(manifest: Manifest, hellos: Iterable[Statement]) -> bytes:
    """The id of the run that these `hellos` begin. Each holds its sender's nonce and the hash of its keys."""
    return digest("run", manifest.digest, joined(hellos))


def roll_digest(run: bytes, setups: Iterable[Statement]) -> bytes:
    """A digest of who has signed the id of this `run`, in `setups`, and of the capsules that they sent."""
    return digest("roll", run, joined(setups))


def first_head(roll: bytes, dealers: Iterable[int]) -> bytes:
    """The head of the chain before any sum, given the `roll` and the `dealers` of the group key."""
    return digest("start", roll, *dealers)


def next_head(head: bytes, total: Total) -> bytes:
    """The head of the chain once `total` has been added after `head`."""
    return digest("chain", head, total.round, total.payload, *total.contributors)


def survivors_digest(layout: bytes, key_set: bytes, survivors: Sequence[int]) -> bytes:
    """What clients sign to confirm a round: its `layout`'s digest, its `key_set` and who uploaded."""
    return digest("survivors", layout, key_set, *survivors)


def round_context(run: bytes, round: int, head: bytes, layout: bytes) -> bytes:
    """What a round's masks, pads and tags are bound to. Clients that differ in any of it add up to noise."""
    return digest("round", run, round, head, layout)


def _check_version(magic: bytes, version: int, stored: bool) -> None:
    if magic != MAGIC:
        raise Malformed("the bytes are not a securefed message")
    if version != VERSION and not (stored and version == 1):
        raise Malformed(
            f"a message has version {version}, and this securefed speaks version {VERSION}: "
            "all parties need the same release"
        )
