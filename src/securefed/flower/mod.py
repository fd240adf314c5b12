"""The node's side: the app's reply stays at the node, and only its masked form leaves."""

import logging
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import msgpack
import numpy as np
from flwr.app import Array, Context, Message

from securefed.crypto.identity import Identity
from securefed.crypto.keys import checksum
from securefed.errors import RunError
from securefed.files import write_atomically
from securefed.flower.replies import BEGIN, Form, weighted
from securefed.flower.roster import Roster
from securefed.learning.budget import Budget
from securefed.learning.client import TaskClient
from securefed.learning.findings import OneSum
from securefed.learning.policy import check_policy
from securefed.learning.task import Task
from securefed.protocol import messages
from securefed.protocol.learner import Vector
from securefed.protocol.witness import state_path
from securefed.transport.flower import envelope

App = Callable[[Message, Context], Message]
FORM, VECTOR = "form.json", "vector"
STALE_SECONDS = 24 * 3600  # after which a sum of another run counts as abandoned


@dataclass(frozen=True, eq=False)
class _ReplyTask(Task[Roster, Vector, None]):
    """Its one asset is the vector of a reply with this `form`."""

    form: Form

    def _build_learner(self, budget: Budget | None) -> OneSum:
        return OneSum(
            self.form.query(self.configuration.senders), self.assets[0], lambda total: {"total": total}
        )

    def digest(self) -> bytes:
        return b""

    def result(self) -> None:
        """The sum is for the server."""


class SecureMod:
    """A client mod that answers a `SecureStrategy`, and lets no other reply of the app leave the node.

    The node config gives the paths `securefed-key` and `securefed-roster`. `allow` names the risks that the
    node accepts. It needs "no-dp", since the mod adds no noise.
    """

    def __init__(self, *, allow: Collection[str] = ()) -> None:
        self._allow = allow

    def __call__(self, message: Message, context: Context, app: App) -> Message:
        try:
            return Message(envelope.content(self._answer(message, context, app)), reply_to=message)
        except Exception:  # Flower would send its text to the server.
            logging.getLogger("flwr").exception("securefed: this node sends no answer")
            return envelope.refusal(message)

    def _answer(self, message: Message, context: Context, app: App) -> bytes:
        identity = Identity.load(envelope.config_path(context.node_config, "securefed-key"))
        roster = Roster.read(envelope.config_path(context.node_config, "securefed-roster")).checked()
        check_policy(roster, self._allow, None)
        # Flower starts a process for each message, so a sum's state lies in files.
        sums = state_path("flower", identity.public)
        folder = sums / str(context.run_id)
        if message.content.pop(BEGIN, None) is None:
            if (request := envelope.unpacked(message.content)) is None:
                raise RunError("the server asks for a plain reply: wrap its strategy in SecureStrategy")
            return self._handle(request, roster, identity, folder)

        for old in sums.glob("*"):
            if old == folder or old.stat().st_mtime < time.time() - STALE_SECONDS:
                shutil.rmtree(old)
        instruction, reply = _digest(message), app(message, context)
        if reply.has_error():
            raise RunError(f"the app answered with an error: {reply.error.reason}")
        form, vector = weighted(reply.content, instruction, roster.weighted_by, roster.senders)
        folder.mkdir(mode=0o700, parents=True)
        write_atomically(folder / VECTOR, vector.tobytes())
        write_atomically(folder / FORM, plan := form.model_dump_json().encode())
        hello = messages.header({"ask": "hello", "run": messages.NOTHING, "round": messages.SETUP})
        reply_to_hello = self._handle(hello + roster.manifest(plan).document, roster, identity, folder)
        return bytes(msgpack.packb([plan, reply_to_hello]))

    def _handle(self, request: bytes, roster: Roster, identity: Identity, folder: Path) -> bytes:
        plan, vector = (folder / FORM).read_bytes(), np.fromfile(folder / VECTOR)
        task = _ReplyTask(roster, identity.public.text, [vector], Form.model_validate_json(plan))
        manifest = roster.manifest(plan)
        with TaskClient(manifest, identity, task, folder=folder, ledger=None, allow=self._allow) as client:
            reply = client.handle(request)
        if client.error:
            raise client.error
        last = "reveal" if roster.aggregation.dropouts else "upload"
        if messages.read_statement(reply[: messages.STATEMENT_BYTES], manifest).kind == last:
            shutil.rmtree(folder)  # with the sum's keys and the plain update
        return reply


def _digest(message: Message) -> str:
    """Nodes that were given different models or settings get different digests, and so make no sum."""
    content, found = message.content, []
    for name in sorted(content):
        for key, value in content[name].items():
            shown = (
                (value.dtype, value.shape, value.stype, checksum(value.data))
                if isinstance(value, Array)
                else value
            )
            found.append((name, key, shown))
    return checksum(repr([message.metadata.message_type, message.metadata.group_id, found]).encode()).hex()
