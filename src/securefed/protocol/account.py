"""One client's dealings with its site's ledger, from admission to the end of the run."""

from pathlib import Path

from securefed.dp.events import Gaussian
from securefed.dp.ledger import AlreadyCharged, BudgetReleased, Ledger, Terms
from securefed.errors import InputError
from securefed.protocol.learner import Query
from securefed.protocol.messages import NOTHING, STATEMENT_BYTES
from securefed.protocol.refusals import Ended, SecondUpload
from securefed.protocol.session import Memory


def admit(ledger: Ledger, terms: Terms, folder: Path | None) -> None:
    """Refuse a new run whose `terms` do not fit the `ledger`, before the client answers anything.

    A client's `folder` that was lost still holds its reservation. A new client in its place is let through,
    so that it can tell the coordinator of the loss. It is judged if it is invited to a new run.
    """
    if not folder or all(held.folder != folder.resolve() for held in ledger.reservations()):
        ledger.admit(terms)


class Account:
    """Reserves, pays and frees the budget of one client's run in its site's `ledger`.

    `terms` are all that the run will release. Without them nothing is reserved, and each upload must fit the
    cap by itself. `memory` and `folder` are the client's.
    """

    def __init__(self, ledger: Ledger, terms: Terms | None, memory: Memory, folder: Path | None) -> None:
        self.ledger = ledger
        self._terms, self._memory, self._folder = terms, memory, folder
        self._private = terms is None or terms.private
        self._id = memory.nonce.hex()[:12]

    def admit(self) -> None:
        """Refuse the run if it does not fit the ledger. It reserves nothing."""
        if self._terms:
            admit(self.ledger, self._terms, self._folder)

    def reserve(self) -> None:
        """Hold the whole budget of a private run. Raises `Ended` if the site has released it."""
        if self._terms and self._private:
            run = None if self._memory.run == NOTHING else self._memory.run
            try:
                self.ledger.reserve(self._id, self._terms, run, self._folder)
            except BudgetReleased as error:
                raise Ended(str(error)) from None

    def check_history(self, uploads: list[bytes]) -> None:
        """Make sure that the ledger knows of the uploads in the client's folder."""
        if not self._private:
            if uploads:
                self.ledger.record_without_dp(self._memory.run)
        # The last upload may have been stored and not yet charged.
        elif {upload[:STATEMENT_BYTES] for upload in uploads[:-1]} - self.ledger.uploads(self._memory.run):
            raise InputError("the ledger lacks this run's earlier charges: use the one that it began with")

    def check(self, query: Query) -> None:
        """Refuse a `query` without a charge, unless the run was admitted without differential privacy."""
        if self._private and not query.charge:
            raise InputError(f"{query.label}: this site's ledger allows no sum without a charge")

    def pay(self, charge: Gaussian | None, upload: bytes) -> None:
        """Record this round's `upload` and its `charge`. The ledger counts the same bytes only once."""
        memory = self._memory
        if not self._private:
            self.ledger.record_without_dp(memory.run)
            return
        assert charge
        try:
            self.ledger.charge(memory.run, memory.round, charge, upload[:STATEMENT_BYTES], self._id)
        except AlreadyCharged:
            raise SecondUpload(
                f"the ledger shows an upload in round {memory.round} that this folder lacks"
            ) from None
        except BudgetReleased as error:
            raise Ended(str(error)) from None

    def free(self) -> None:
        """Give back what the run has reserved and not spent."""
        self.ledger.free(self._id)
