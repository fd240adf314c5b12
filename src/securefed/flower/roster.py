"""The roster file of a Flower app, of which the server and each node have their own copy."""

from typing import Self

from securefed.crypto.identity import PublicIdentity
from securefed.errors import InputError
from securefed.learning.configuration import Configuration
from securefed.protocol.manifest import Manifest


class Roster(Configuration):
    """The `members`' public identities by name, the rules of aggregation, and the metric that weighs."""

    members: dict[str, str]
    weighted_by: str = "num-examples"

    @property
    def senders(self) -> int:
        return len(self.members)

    def checked(self) -> Self:
        """This roster, with the sums revealed to the server, whose strategy needs them."""
        rules = self.aggregation
        if odd := sorted(self.model_fields_set & {"training", "privacy"}):
            raise InputError(f"a roster takes no [{odd[0]}] table: the app does the training")
        if (
            rules.scheme != "mask"
            or rules.cohorts > 1
            or (rules.is_blind and "reveal" in rules.model_fields_set)
        ):
            raise InputError("a Flower strategy reads one sum a round, so it takes only mask, and no cohorts")
        rules.check(len(self.members), private=False)
        return self.with_options(reveal="coordinator")

    def manifest(self, plan: bytes = b"{}") -> Manifest:
        """The manifest of one sum, which its `plan` describes. Members stand in the order of their names."""
        identities = {name: PublicIdentity.from_text(self.members[name]) for name in sorted(self.members)}
        return Manifest(self.aggregation, identities, plan)
