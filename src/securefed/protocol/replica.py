"""A client's learner, kept in step with the chain of sums: how its vectors leave and the totals come in."""

from collections.abc import Callable
from functools import lru_cache

from securefed.crypto import keys
from securefed.crypto.ring import Buffer
from securefed.dp.noise import Noise
from securefed.protocol import messages
from securefed.protocol.learner import Learner, Query
from securefed.protocol.messages import NOTHING, Total
from securefed.protocol.refusals import Forgery, Fork, Malformed, Replay, SecondUpload
from securefed.protocol.release import Release, plan_release
from securefed.protocol.schemes import Scheme
from securefed.protocol.session import Session


class Replica:
    """Hides the vectors of a client's `learner`, and checks and opens each total before the learner sees it.

    The attribute `release` describes the coming sum, and is None after the last. The other arguments are
    those of the client.
    """

    def __init__(
        self,
        session: Session,
        scheme: Scheme,
        learner: Learner,
        noise: Noise,
        bind: Callable[[bytes], None] | None,
        on_round: Callable[[int, Query], None] | None,
    ) -> None:
        self.learner = learner
        self.forced = 0
        self.changed = False  # since the learner was last saved
        self._session, self._scheme, self._noise = session, scheme, noise
        self._bind, self._on_round = bind, on_round
        self._rules = session.manifest.rules
        self._plan = lru_cache(maxsize=64)(plan_release)
        self.release = self._describe(max(session.memory.round, 0))

    @property
    def layout(self) -> bytes:
        """The digest of the coming sum's layout. It is keyed, since a layout may follow from earlier sums."""
        assert self.release
        memory = self._session.memory
        return keys.derive(memory.group_key, b"layout" + memory.round.to_bytes(4) + self.release.digest)

    @property
    def total_bytes(self) -> int:
        """The size in bytes of the next total's payload."""
        return self._scheme.total_bytes(self.release.layout.shape) if self.release else 0

    def contribute(self) -> Buffer:
        """The learner's vector for this round: rounded, noised and hidden.

        Every random choice follows from stored secrets. A client whose disk was restored thus makes the
        same upload again, where a fresh one would show its difference from the first.
        """
        assert self.release
        session, layout, shape = self._session, self.layout, self.release.layout.shape
        context, self.changed = session.round_context(layout), True
        self.bind(session.round_key(b"learner", context), session.round_key(b"noise", context))
        vector = self.learner.contribute()
        tally, forced = self.release.quantise(vector, self._noise, self._scheme.tag_bytes(shape))
        self.forced += forced
        return self._scheme.hide(session, tally, layout)

    def bind(self, learner_key: bytes, noise_key: bytes) -> None:
        """Make the learner's random choices and the upload's noise follow from these two keys."""
        self._noise.bind(noise_key)
        if self._bind:
            self._bind(learner_key)

    def absorb(self, message: Buffer, commit: Callable[[], None], own_upload: bytes | None) -> None:
        """Check the total in `message` and move on to the next round. One that was absorbed is passed over.

        `commit` saves the client's state before the total is used. `own_upload` is the statement of this
        round's upload, if the client has made one.
        """
        session, memory, release = self._session, self._session.memory, self.release
        frame = messages.read_frame(message)
        total = messages.validated(Total, frame.fields)
        if total.round > memory.round:
            raise Replay(f"shown the sum of round {total.round} in round {memory.round}")
        if total.round < memory.round:
            is_last = 0 <= total.round == memory.round - 1
            if is_last and messages.next_head(memory.previous_head, total) != memory.head:
                if own_upload:
                    raise SecondUpload(
                        f"asked for a second upload in round {memory.round}, after another sum"
                    )
                raise Fork(f"shown two different sums of round {total.round}")
            return
        if release is None or len(frame.payload) != self.total_bytes:
            raise Malformed(f"the sum of round {total.round} does not have the size that the plan gives it")
        if keys.checksum(frame.payload) != total.payload:
            raise Forgery(f"the sum of round {total.round} does not match its hash")
        layout, head = self.layout, messages.next_head(memory.head, total)
        self._scheme.check_vouchers(session, total, layout, own_upload)

        # What follows depends on secrets. Were a crash or an error to undo it without a trace, the
        # coordinator could try one forged sum after another and watch which of them fail.
        if memory.next_head not in (NOTHING, head):
            raise Fork(f"shown two different sums of round {total.round}")
        memory.next_head = head
        commit()
        tally = self._scheme.open(session, release.layout.shape, frame.payload, layout, total.contributors)
        self.changed = True
        self.learner.absorb(release.total(tally))
        self.release = self._describe(memory.round + 1)
        memory.largest_total = max(memory.largest_total, len(frame.payload))
        session.next_round(head)
        if self._on_round:
            self._on_round(total.round, release.query)

    def _describe(self, round: int) -> Release | None:
        query, manifest, rules = self.learner.describe(), self._session.manifest, self._rules
        if query is None:
            return None
        rules.check(len(manifest.names), private=query.charge is not None)
        senders = len(manifest.cohort(round))
        return self._plan(query, senders, rules.honest(senders))
