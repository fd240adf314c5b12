"""What securefed puts in Flower's messages, and how a node shows which member it is."""

from collections.abc import Callable, Mapping
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from flwr.app import ConfigRecord, Error, Message, RecordDict, UserConfig

from securefed.crypto.identity import Identity, PublicIdentity
from securefed.crypto.keys import digest
from securefed.errors import InputError
from securefed.transport.pace import pieces

ACTION = "securefed"
MESSAGE_TYPE = f"query.{ACTION}"
MEMBER_HEADER = "securefed-member"
STOPPED_HEADER = "securefed-stopped"  # places in the roster of the members that hold up the run
MAX_MESSAGE_BYTES = 2**30  # above the largest sum that the protocol allows
RECORD_BYTES = 2**19
TTL_SECONDS = 30 * 24 * 3600.0


def content(payload: bytes) -> RecordDict:
    """A stock SuperNode has 30 s to send each record, so a large payload takes many."""
    parts = enumerate(pieces(payload, RECORD_BYTES) if payload else [b""])
    return RecordDict({_record_name(index): ConfigRecord({"bytes": part}) for index, part in parts})


def payload_of(message: Message) -> bytes | None:
    """None for an error, and for any message that is not securefed's."""
    if message.metadata.message_type != MESSAGE_TYPE or not message.has_content():
        return None
    return unpacked(message.content)


def unpacked(content: RecordDict) -> bytes | None:
    """The payload in what `content` gave, and None for any other records."""
    records, parts = content.config_records, []
    for index in range(len(records)):
        record = records.get(_record_name(index))
        part = record.get("bytes") if record else None
        if not isinstance(part, bytes):
            return None
        parts.append(part)
    return b"".join(parts) if parts else None


def answer(message: Message, handle: Callable[[bytes], bytes]) -> Message:
    """The reply with what `handle` gives for the payload, or a refusal if there is no payload."""
    request = payload_of(message)
    return refusal(message) if request is None else Message(content(handle(request)), reply_to=message)


def refusal(message: Message) -> Message:
    """The same words whatever the cause, which stays at the site."""
    return Message(Error(0, "this site does not answer that"), reply_to=message)


def config_path(config: UserConfig, key: str) -> Path:
    """The path under `key` in a node's or a run's `config`."""
    if not config.get(key):
        raise InputError(f"the Flower config needs a path named {key!r}")
    return Path(str(config[key])).expanduser()


def vouch(identity: Identity, *node: bytes | int) -> bytes:
    """A member's signed word that a Flower node speaks for it."""
    return identity.public.key + identity.sign(_name_of(node))


def voucher(word: bytes, roster: Mapping[str, PublicIdentity], *node: bytes | int) -> str | None:
    """The member who vouched for the node, if one did."""
    for name, identity in roster.items():
        if word.startswith(identity.key):
            try:
                identity.verify(word.removeprefix(identity.key), _name_of(node))
            except InvalidSignature:
                break
            return name
    return None


def _record_name(index: int) -> str:
    return f"{ACTION}-{index}" if index else ACTION


def _name_of(node: tuple[bytes | int, ...]) -> bytes:
    return digest("flower node", *(part.to_bytes(8) if isinstance(part, int) else part for part in node))
