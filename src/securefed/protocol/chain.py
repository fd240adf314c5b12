"""Replays a run from its transcript, a round at a time, as the clients must have seen it."""

from collections.abc import Iterable

from securefed.crypto.keys import digest
from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import NOTHING, SETUP, STATEMENT_BYTES, Statement, Total
from securefed.protocol.refusals import Forgery, Fork, Malformed, Replay, TooFewClients
from securefed.protocol.schemes import scheme_of

Signed = dict[str, dict[int, Statement]]  # by kind and sender


class Chain:
    """The run id, the round and the head that a run with this `manifest` has reached."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.run: bytes | None = None
        self.round, self.head, self.closed = SETUP, NOTHING, False
        self._is_confirmed = "confirm" in scheme_of(manifest).stages  # or else uploads vouch for a sum

    def follow(self, round: int, statements: Iterable[Statement], totals: Iterable[Total]) -> None:
        """Go through a `round`, with its `statements` and `totals`. Raises a refusal at a break."""
        if round != self.round:
            raise Malformed("the transcript lacks what leads up to this round")
        signed: Signed = {kind: {} for kind in messages.KINDS}
        for statement in sorted(statements, key=lambda statement: statement.sender):
            signed[statement.kind][statement.sender] = statement
        if any((hello.run, round) != (self.manifest.digest, SETUP) for hello in signed["hello"].values()):
            raise Replay("a client signed another manifest than the transcript's")
        if round == SETUP:
            self._start(signed)
        else:
            self._check_heads(signed.values())
        for total in totals:
            self._check_total(total, signed)
            self.round, self.head = self.round + 1, messages.next_head(self.head, total)
        self.closed = self.manifest.has_quorums(signed["close"])

    def _start(self, signed: Signed) -> None:
        hellos, setups, groups = (signed.pop(kind) for kind in ("hello", "setup", "group"))
        if any(signed.values()) or not groups.keys() <= setups.keys() <= hellos.keys():
            raise Forgery("a message before the first round is out of turn")
        if self.manifest.has_quorums(hellos):
            self.run = self.head = messages.run_id(self.manifest, hellos.values())
        self._check_heads([setups])
        if self.manifest.has_quorums(setups):
            self.head = messages.roll_digest(self.head, setups.values())
        self._check_heads([groups])
        if self.manifest.has_quorums(groups):
            self.round, self.head = 0, messages.first_head(self.head, groups)

    def _check_heads(self, kinds: Iterable[dict[int, Statement]]) -> None:
        for statement in (statement for of_kind in kinds for statement in of_kind.values()):
            if (statement.run, statement.head) != (self.run, self.head):
                name = self.manifest.names[statement.sender]
                raise Fork(f"{name!r} signed another history than the transcript's")

    def _check_total(self, total: Total, signed: Signed) -> None:
        inputs, least = self._inputs(signed)
        vouchers = {own.raw for own in (signed["confirm"] if self._is_confirmed else inputs).values()}
        shown = set(messages.pieces(total.statements, STATEMENT_BYTES))
        if total.round != self.round or not set(total.contributors) <= inputs.keys() or not shown <= vouchers:
            raise Forgery("the sum rests on messages that the transcript lacks")
        if min(len(shown), len(set(total.contributors))) < least:
            raise TooFewClients("too few clients vouch for the sum")
        if self._is_confirmed:
            layout = inputs[total.contributors[0]].subject
            subject = messages.survivors_digest(layout, total.key_set, total.contributors)
            if any(statement.subject != subject for statement in signed["confirm"].values()):
                raise Fork("a client signed other survivors than the transcript's")
        elif total.key_set != NOTHING:
            raise Forgery("the sum names keys that no client signed")

    def _inputs(self, signed: Signed) -> tuple[dict[int, Statement], int]:
        """The messages that this round's sum is made of, and how many it needs."""
        return signed["upload"], self.manifest.quorum(self.round)


class ChainOfProtocol1(Chain):
    """In protocol 1 the hellos alone began the chain, and ckks then summed its keys."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._is_confirmed = manifest.rules.dropouts > 0

    def _start(self, signed: Signed) -> None:
        manifest, hellos = self.manifest, signed.pop("hello").values()
        if len(hellos) == len(manifest.names):
            self.run = self.head = digest("run", manifest.digest, *(own.head + own.subject for own in hellos))
            self.round = SETUP if manifest.rules.scheme == "ckks" else 0
        self._check_heads(signed.values())

    def _inputs(self, signed: Signed) -> tuple[dict[int, Statement], int]:
        return (signed["setup"], len(self.manifest.names)) if self.round == SETUP else super()._inputs(signed)
