"""Masking that survives dropouts (Bonawitz et al., 2017): the coordinator's stages, then the client's steps.

Each upload brings the offer for the client's next turn, so a round takes three exchanges. A client that has
missed its upload is asked for that offer alone, while the others go on. If it is away for that too, the next
round begins with an exchange for it alone.
"""

from collections.abc import Collection, Iterable
from functools import cached_property

import msgpack

from securefed.crypto import keys, masking
from securefed.crypto.masking import Mask
from securefed.crypto.ring import Tally
from securefed.crypto.shamir import SHARE_BYTES
from securefed.protocol import messages
from securefed.protocol.messages import NOTHING, Fields, Frame, Kind, Request, StageName, Statement, Total
from securefed.protocol.refusals import BothShares, Fork, Malformed, SecondUpload, TooFewClients
from securefed.protocol.schemes import escrow
from securefed.protocol.schemes.mask import Masked
from securefed.protocol.schemes.plain import set_back
from securefed.protocol.session import Session, check_list
from securefed.protocol.stages import Stage, Upload


class _Keys(Stage):
    """Asks those who lack an offer for this round. With nobody to ask, it is passed over."""

    kind: StageName = "keys"

    def _needed(self) -> Collection[int]:
        return set(self.run.cohort).difference(self.run.offered)

    def suffices(self, indices: Iterable[int]) -> bool:
        return len({*self.run.offered, *indices}) >= self.run.manifest.quorum(self.state.round)

    def take(self, statement: Statement, frame: Frame) -> None:
        self._check_size(statement, frame, self.run.offer_bytes(statement.sender))
        self.run.keep_offer(statement.sender, frame.payload, self.state.round)

    def end(self) -> StageName:
        return "upload"


class _Upload(Upload):
    def _needed(self) -> Collection[int]:
        return self.run.offered

    def fields(self, index: int) -> Fields:
        return {"offered": tuple(self.asked)}

    def end(self) -> StageName:
        assert self.tally
        self.store.put("masked sum", bytes(self.tally.payload()))
        self.store.put("survivors", msgpack.packb(self.present))
        return "confirm"


class _Confirm(Stage):
    """Beside the survivors, it asks the rest of the cohort for their next offers."""

    kind: StageName = "confirm"
    ends_at_quorum = True  # More replies would add nothing.

    @cached_property
    def offered(self) -> list[int]:
        """Those who were asked to upload."""
        return self.run.offered

    @cached_property
    def survivors(self) -> tuple[int, ...]:
        """Those who uploaded."""
        return tuple(msgpack.unpackb(self.store["survivors"]))

    @cached_property
    def key_set(self) -> bytes:
        """Those who offered, as bytes."""
        return escrow.key_set_of(self.offered)

    @cached_property
    def subject(self) -> bytes:
        """What the survivors sign."""
        return messages.survivors_digest(self.state.layout, self.key_set, self.survivors)

    def _asked(self) -> dict[int, Kind]:
        run, round = self.run, self.state.round
        lacking = (own for own in run.cohort if not run.has_offer(own, run.manifest.turn(own, round)))
        asked: dict[int, Kind] = dict.fromkeys(lacking, "offer")
        return asked | dict.fromkeys(self.survivors, self.kind)

    def fields(self, index: int) -> Fields:
        return {"survivors": self.survivors} if self.asked[index] == self.kind else {}

    def take(self, statement: Statement, frame: Frame) -> None:
        if statement.kind == "offer":
            self._check_size(statement, frame, self.run.offer_bytes(statement.sender))
            self.run.keep_offer(statement.sender, frame.payload)
        elif statement.subject == self.subject:
            super().take(statement, frame)
        else:
            name = self.run.manifest.names[statement.sender]
            raise Fork(f"{name!r} signed another list of survivors than this coordinator's")

    def end(self) -> StageName:
        self.store.put("confirm", self.signed())
        return "reveal"


class _Reveal(_Confirm):
    kind: StageName = "reveal"

    @cached_property
    def _offers(self) -> dict[int, bytes]:
        return {owner: self.run.offer(owner) for owner in self.offered}

    def fields(self, index: int) -> Fields:
        if self.asked[index] != self.kind:
            return {}
        place = (cohort := self.run.cohort).index(index), len(cohort)
        boxes = b"".join(escrow.box_for(offer, *place) for offer in self._offers.values())
        return {"survivors": self.survivors, "statements": self.store["confirm"], "sealed": boxes}

    def _size(self, sender: int) -> int:
        return len(self.offered) * SHARE_BYTES

    def end(self) -> StageName:
        """Take off the survivors' self masks, and add the masks that the others would have added to them."""
        state, survivors, masks = self.state, set(self.survivors), []
        context = escrow.mask_context(
            messages.round_context(state.run, state.round, state.head, state.layout), self.key_set
        )
        for owner, secret in escrow.put_together(self.offered, self.payloads).items():
            if owner in survivors:
                masks.append(Mask(keys.derive(secret, context), subtract=True))
            else:
                seeds = escrow.escrowed(owner, self._offers[owner], secret, self.run.cohort)
                masks += masking.pairwise(owner, {peer: seeds[peer] for peer in survivors}, context)
        tally = Tally.read(self.run.declared().vector_shape, self.store["masked sum"])
        masking.apply(tally, masks)
        self.store.delete("masked sum")
        self.run.publish(tally.payload(), self.survivors, self.store["confirm"], self.key_set)
        return "keys"


class Recoverable(Masked):
    """`mask` with dropouts."""

    stages = {"keys": _Keys, "upload": _Upload, "confirm": _Confirm, "reveal": _Reveal}

    def offer_bytes(self, cohort_size: int) -> int:
        return escrow.offer_bytes(cohort_size)

    def offer(self, session: Session) -> bytes:
        return escrow.offer(session, self.manifest.turn(session.index, session.memory.round))

    def accept_upload(self, session: Session, request: Request) -> None:
        memory = session.memory
        self._check_quorum(session, request.offered, session.cohort(memory.round), "clients with an offer")
        if memory.offered not in ((), request.offered):
            raise SecondUpload(f"asked for a second upload in round {memory.round}, with other clients")
        memory.offered = request.offered

    def pair_seeds(self, session: Session) -> dict[int, bytes]:
        return escrow.seeds(session, session.memory.round, session.memory.offered)

    def masks(self, session: Session, context: bytes) -> list[Mask]:
        context = escrow.mask_context(context, escrow.key_set_of(session.memory.offered))
        return [escrow.self_mask(session, context), *super().masks(session, context)]

    def answer(self, session: Session, request: Request, layout: bytes) -> tuple[bytes, bytes]:
        memory = session.memory
        if request.ask == "keys":
            return NOTHING, escrow.offer(session, memory.round)
        if request.ask == "offer":
            return NOTHING, self.offer(session)
        if not memory.offered:
            return super().answer(session, request, layout)
        survivors, shares = request.survivors, b""
        self.check_survivors(session, survivors)
        subject = messages.survivors_digest(layout, escrow.key_set_of(memory.offered), survivors)
        if request.ask == "reveal":
            session.check(
                request.statements, "confirm", survivors, self.manifest.quorum(memory.round), subject
            )
            shares = escrow.reveal(session, survivors, request.sealed)
        memory.survivors = survivors
        return subject, shares

    def check_survivors(self, session: Session, survivors: tuple[int, ...]) -> None:
        """Refuse these `survivors` unless they can be the round's only list."""
        memory = session.memory
        if memory.survivors not in ((), survivors):
            raise BothShares(f"shown a second list of survivors in round {memory.round}")
        self._check_quorum(session, survivors, memory.offered, "survivors")

    def check_vouchers(self, session: Session, total: Total, layout: bytes, own_upload: bytes | None) -> None:
        check_list(total.contributors, session.cohort(total.round), "contributors")
        subject = messages.survivors_digest(layout, total.key_set, total.contributors)
        session.check(
            total.statements, "confirm", total.contributors, self.manifest.quorum(total.round), subject
        )
        if session.memory.survivors not in ((), total.contributors):
            raise Fork(f"the sum of round {total.round} lists other survivors than this client signed")
        if session.index in total.contributors and own_upload is None:
            raise set_back(total.round)

    def _check_quorum(
        self, session: Session, listed: tuple[int, ...], allowed: Collection[int], what: str
    ) -> None:
        check_list(listed, allowed, what)
        if session.index not in listed:
            raise Malformed(f"the list of {what} lacks this client")
        if len(listed) < (quorum := self.manifest.quorum(session.memory.round)):
            raise TooFewClients(f"there are only {len(listed)} {what}, and a round needs {quorum}")
