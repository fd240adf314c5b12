"""A client's learner, kept in step with the chain of sums: how its vectors leave and the totals come in."""

from collections.abc import Callable
from functools import lru_cache

from securefed.crypto import ckks, keys, masking
from securefed.crypto.masking import Mask
from securefed.crypto.ring import WORD, Buffer, Tally
from securefed.dp.noise import Noise
from securefed.protocol import keysum, messages
from securefed.protocol.keysum import Keyring
from securefed.protocol.learner import Learner, Query
from securefed.protocol.messages import NOTHING, SETUP, Total
from securefed.protocol.refusals import BadSum, Forgery, Fork, Malformed, Replay, SecondUpload
from securefed.protocol.release import Release, payload_bytes, plan_release
from securefed.protocol.session import Session


class Replica:
    """Hides the vectors of a client's `learner`, and checks and opens each total before the learner sees it.

    `keyring` is for ckks only. The attribute `release` describes the coming sum, and is None after the last.
    """

    def __init__(
        self,
        session: Session,
        learner: Learner,
        keyring: Keyring | None,
        noise: Noise,
        on_round: Callable[[int, Query], None] | None,
    ) -> None:
        self.learner, self.keyring = learner, keyring
        self.forced = 0
        self.changed = False  # since the learner was last saved
        self._session, self._noise, self._on_round = session, noise, on_round
        self._rules = session.manifest.rules
        self._plan = lru_cache(maxsize=64)(plan_release)
        self.release = self._describe(max(session.memory.round, 0))

    @property
    def layout(self) -> bytes:
        """The digest of the coming sum's layout. Under ckks it is keyed, since it may follow from sums."""
        assert self.release
        if self.keyring:
            return keys.digest(
                "keyed layout", self.keyring.group_key, self._session.memory.round, self.release.digest
            )
        return self.release.digest

    @property
    def total_bytes(self) -> int:
        """The size in bytes of the next total's payload."""
        if self.keyring and self._session.memory.round == SETUP:
            return keysum.shape(self._session.manifest).words * WORD.itemsize
        return payload_bytes(self.release.layout.shape, self._rules.scheme) if self.release else 0

    def standing_masks(self) -> list[Mask]:
        """The masks of a round without dropouts, from the secrets that pairs share for the whole run."""
        assert self.release
        if self._rules.scheme == "plain" or (self.keyring and not self.release.layout.shape.wide):
            return []
        session = self._session
        cohort = session.manifest.cohort(session.memory.round)
        secrets = {peer: session.pair_secrets[peer] for peer in cohort if peer != session.index}
        return masking.pairwise(session.index, secrets, session.pad_context(self.layout))

    def contribute(self, masks: list[Mask]) -> Buffer:
        """The payload of this round's upload: the learner's vector, rounded, noised and hidden by `masks`."""
        assert self.release
        self.changed = True
        tally, forced = self.release.quantise(self.learner.contribute(), self._noise)
        self.forced += forced
        if self.keyring:
            # Masks on the wide values keep the carries between their half words out of the sum.
            masking.apply(tally, masks, wide_only=True)
            return ckks.encrypt(tally, self.keyring.own, self._session.pad_context(self.layout))
        if self._rules.scheme == "mask":
            masking.apply(tally, masks)
        return tally.payload()

    def absorb(
        self, message: Buffer, sealed: bytes, commit: Callable[[], None], *, has_uploaded: bool
    ) -> None:
        """Check the total in `message` and move on to the next round. One that was absorbed is passed over.

        `sealed` holds the peers' seeds for the sum of ckks keys. `commit` saves the client's state before the
        total is used. `has_uploaded` says whether the client has made this round's upload.
        """
        session, memory = self._session, self._session.memory
        frame = messages.read_frame(message)
        total = messages.validated(Total, frame.fields)
        if total.round > memory.round:
            raise Replay(f"shown the sum of round {total.round} in round {memory.round}")
        if total.round < memory.round:
            if (
                total.round == memory.round - 1
                and messages.next_head(memory.previous_head, total) != memory.head
            ):
                if has_uploaded:
                    raise SecondUpload(
                        f"asked for a second upload in round {memory.round}, after another sum"
                    )
                raise Fork(f"shown two different sums of round {total.round}")
            return
        if len(frame.payload) != self.total_bytes or (self.release is None and total.round != SETUP):
            raise Malformed(f"the sum of round {total.round} does not have the size that the plan gives it")
        if messages.sha256(frame.payload) != total.payload:
            raise Forgery(f"the sum of round {total.round} does not match its hash")

        release, head = self.release, messages.next_head(memory.head, total)
        if total.round == SETUP:
            assert self.keyring
            everyone = session.manifest.everyone
            offers = session.check(total.statements, "setup", everyone, len(everyone))
            self.keyring.open(session, offers, frame.payload, sealed)
        else:
            self._check_vouchers(total)
            # What follows depends on secrets. Were a crash or an error to undo it without a trace, the
            # coordinator could try one forged sum after another and watch which of them fail.
            if memory.next_head not in (NOTHING, head):
                raise Fork(f"shown two different sums of round {total.round}")
            memory.next_head = head
            commit()
            self._learn(frame.payload)
        memory.largest_total = max(memory.largest_total, len(frame.payload))
        session.next_round(head)
        if self._on_round and release and total.round != SETUP:
            self._on_round(total.round, release.query)

    def _check_vouchers(self, total: Total) -> None:
        session, memory = self._session, self._session.memory
        cohort, quorum = session.manifest.cohort(total.round), session.manifest.quorum(total.round)
        if not self._rules.dropouts:
            session.check(total.statements, "upload", cohort, quorum, self.layout)
            if total.contributors != tuple(cohort):
                raise Malformed(f"the sum of round {total.round} lists other clients than its cohort")
            return
        subject = messages.survivors_digest(self.layout, total.key_set, total.contributors)
        session.check(
            total.statements, "confirm", set(total.contributors).intersection(cohort), quorum, subject
        )
        if memory.survivors not in ((), total.contributors):
            raise Fork(f"the sum of round {total.round} lists other survivors than this client signed")

    def _learn(self, payload: Buffer) -> None:
        assert self.release
        layout, session = self.release.layout, self._session
        self.changed = True
        try:
            if self.keyring:
                key = self.keyring.summed(session.memory.round)
                tally = ckks.decrypt(layout.shape, payload, key, session.pad_context(self.layout))
            else:
                tally = Tally.read(layout.shape, payload)
            self.learner.absorb(self.release.total(tally))
            self.release = self._describe(session.memory.round + 1)
        except Exception as error:
            if self.keyring:
                # A second chance after any failure here would let the coordinator probe the decryption.
                raise BadSum("an encrypted sum could not be used, which ends this run") from error
            raise

    def _describe(self, round: int) -> Release | None:
        query, manifest, rules = self.learner.describe(), self._session.manifest, self._rules
        if query is None:
            return None
        rules.check(len(manifest.names), private=query.charge is not None)
        senders = len(manifest.cohort(round))
        return self._plan(query, senders, rules.honest(senders))
