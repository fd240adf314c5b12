"""A client that follows the protocol, and gives all that it knows to the coordinator."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from securefed.audit.unmasking import KnownSecrets, without_key
from securefed.crypto import ckks, masking
from securefed.crypto.ring import Shape, Tally, wrapped
from securefed.protocol import messages
from securefed.protocol.client import ProtocolClient
from securefed.protocol.messages import Statement
from securefed.protocol.schemes import Scheme
from securefed.protocol.schemes.ckks import Encrypted, tag_of_plaintext
from securefed.protocol.schemes.mask import Masked, pads_of, tag_of
from securefed.protocol.session import Session


@dataclass(frozen=True)
class Disclosure:
    """A colluder's `session` in one round of a run under this `scheme`."""

    scheme: Scheme
    session: Session

    def read(self, shape: Shape, upload: Statement, payload: bytes, known: KnownSecrets) -> Tally:
        """A peer's `upload`, as far as the colluder's keys open it beside those that are `known`."""
        scheme, session, tally = self.scheme, self.session, without_key(self.scheme, shape, payload)
        context = messages.round_context(upload.run, upload.round, upload.head, upload.subject)
        if isinstance(scheme, Encrypted):
            ciphertext = payload[: scheme.vector_bytes(shape)]
            tried = ckks.products(
                [scheme.own_key(session), scheme.summed_key(session)], context, ckks.coefficients(shape)
            )
            plaintexts = [ckks.decrypt(ciphertext, product) for product in (*tried, np.zeros_like(tried[0]))]
            return ckks.decode(shape, min(plaintexts, key=lambda own: np.abs(own).max()))
        if isinstance(scheme, Masked):
            known.pairs[session.index] = scheme.pair_seeds(session)
            if session.manifest.rules.is_blind:
                masking.apply(tally, masking.undone(pads_of(session, context, [upload.sender])))
        return known.strip(tally, upload)


class Colluder(ProtocolClient):
    """Takes the arguments of any client."""

    def disclose(self) -> Disclosure:
        """All that the client knows now."""
        return Disclosure(self._scheme, Session(self.manifest, copy(self._session.memory)))

    def forge(self, honest: bytes) -> bytes:
        """The `honest` sum that the client is waiting for, moved by the least amount, with a sound tag."""
        assert self._replica.release
        scheme, session, shape = self._scheme, self._session, self._replica.release.layout.shape
        step, size = b"\1".ljust(scheme.vector_bytes(shape), b"\0"), scheme.tag_bytes(shape)
        context = session.round_context(self._replica.layout)
        if isinstance(scheme, Encrypted):
            tag = tag_of_plaintext(session, context, ckks.unpack(step))
        else:
            tag = tag_of(session, context, (tally := Tally.read(shape, step)).narrow, tally.carried())
        forged = scheme.running_sum(shape, size)
        forged.add(honest)
        forged.add(step + wrapped(tag, size))
        return bytes(forged.payload())
