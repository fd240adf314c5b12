"""What every scheme does. By itself it is `plain`, which hides nothing and checks no sum."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from securefed.crypto.ckks import EncryptedTally
from securefed.crypto.ring import WORD, Buffer, Shape, Tally
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import NOTHING, FieldClass, Request, StageName, Total
from securefed.protocol.refusals import Malformed, Replay, SetBack
from securefed.protocol.session import Session
from securefed.protocol.stages import Stage, Upload


class Scheme:
    """How the sums of a run with this `manifest` are taken.

    In every method, `session` is a client's, `shape` is that of the round's vector, and `layout` is the
    digest of its grids.
    """

    stages: ClassVar[Mapping[StageName, type[Stage]]] = {"upload": Upload}  # the coordinator's, in a round
    hidden_as: ClassVar[FieldClass] = "readable"

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def tag_bytes(self, shape: Shape) -> int:
        """The size of the tag that follows a vector."""
        return 0

    def vector_bytes(self, shape: Shape) -> int:
        """The size of a hidden vector or of a sum, without its tag."""
        return shape.words * WORD.itemsize

    def total_bytes(self, shape: Shape) -> int:
        """The size of a hidden vector or of a sum, with its tag."""
        return self.vector_bytes(shape) + self.tag_bytes(shape)

    def offer_bytes(self, cohort_size: int) -> int:
        """The size of an `offer` in a cohort of so many members."""
        return 0

    def running_sum(self, shape: Shape, tag_bytes: int) -> Tally | EncryptedTally:
        """An empty sum, to which anyone can add uploads whose tags have `tag_bytes`."""
        return Tally(shape, tag_bytes)

    def offer(self, session: Session) -> bytes:
        """What the coordinator needs from this client before its next turn."""
        return b""

    def accept_upload(self, session: Session, request: Request) -> None:
        """Refuse a `request` to upload that this client must not answer."""

    def hide(self, session: Session, tally: Tally, layout: bytes) -> Buffer:
        """The bytes in which `tally` leaves the client. The tally is used up."""
        return tally.payload()

    def answer(self, session: Session, request: Request, layout: bytes) -> tuple[bytes, bytes]:
        """The subject and the payload of the reply to a `request` of the round, other than an upload."""
        raise Replay(f"asked for a {request.ask} message out of turn")

    def check_vouchers(self, session: Session, total: Total, layout: bytes, own_upload: bytes | None) -> None:
        """Refuse a `total` unless enough peers have signed for it.

        `own_upload` is the statement of this client's upload in that round, if it made one.
        """
        cohort, quorum = session.cohort(total.round), self.manifest.quorum(total.round)
        uploads = {
            own.sender: own for own in session.check(total.statements, "upload", cohort, quorum, layout)
        }
        if (total.contributors, total.key_set) != (tuple(uploads), NOTHING):
            raise Malformed(f"the sum of round {total.round} lists other clients than those who signed")
        if session.index in uploads and uploads[session.index].raw != own_upload:
            raise set_back(total.round)

    def open(
        self, session: Session, shape: Shape, payload: Buffer, layout: bytes, contributors: Sequence[int]
    ) -> Tally:
        """The sum of the `contributors`' vectors in `payload`. Raises `BadSum` if it shows as altered."""
        return Tally.read(shape, payload)

    def erase_keys(self) -> None:
        """Forget whatever the scheme holds of a client's secrets."""


def set_back(round: int) -> SetBack:
    """The refusal of a sum that holds an upload of `round` which this client does not know as its own.

    A learner that skipped that step would go on to send another vector under a mask that it has used.
    """
    return SetBack(
        f"this site has made an upload in round {round} that its folder lacks: "
        "the folder was copied or restored from a backup, so start a new run"
    )
