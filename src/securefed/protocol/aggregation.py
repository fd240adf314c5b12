"""How sums are hidden and whom they must withstand: the plan's `[aggregation]` table."""

from typing import Literal, Self

from securefed.errors import InputError
from securefed.protocol.signed import Signable, option

SchemeName = Literal["mask", "ckks", "plain"]
Reveal = Literal["clients", "coordinator"]


class Aggregation(Signable):
    """The settings of secure aggregation. Each field's description says what it means."""

    always_signed = ("scheme", "dropouts", "colluders", "cohorts", "accept_exposure", "transcript")

    scheme: SchemeName = option("mask", "How updates are hidden. plain hides nothing.")
    dropouts: int = option(0, "Clients that may vanish in a round, or miss the start.", ge=0)
    colluders: int = option(1, "Clients that may side with the coordinator.", ge=0)
    cohorts: int = option(1, "Fixed groups of clients that take the rounds in turn.", ge=1)
    accept_exposure: bool = option(False, "Allows dropouts or cohorts without epsilon.")
    transcript: Literal["sample", "all"] = option("sample", "Which payloads the transcript keeps whole.")
    reveal: Reveal = option("clients", "Who reads the sums: the clients alone, or the coordinator too.")

    @property
    def is_blind(self) -> bool:
        """Whether the sums, and so the model, are hidden from the coordinator."""
        return self.scheme != "plain" and self.reveal == "clients"

    def under(self, version: int) -> Self:
        """These settings as that `version` of the protocol carried them out. In 1, `mask` hid no sum."""
        return (
            self.model_copy(update={"reveal": "coordinator"})
            if (version, self.scheme) == (1, "mask")
            else self
        )

    def honest(self, senders: int) -> int:
        """How many of the `senders` in a sum can be counted on for a secret share of the noise."""
        return 1 if self.scheme == "plain" else senders - self.dropouts - self.colluders

    def check(self, clients: int, *, private: bool) -> None:
        """Refuse settings that cannot keep their promise for this many `clients`.

        `private` says whether the sums have differential privacy.
        """
        n, d, c = clients // self.cohorts, self.dropouts, self.colluders
        if n - d - c < 2 or n <= 2 * d + c:
            raise InputError(
                f"{n} clients in a sum are too few for dropouts = {d} and colluders = {c}: "
                f"that needs at least {max(d + c + 2, 2 * d + c + 1)}"
            )
        if self.scheme == "ckks" and d:
            raise InputError("ckks needs every client in every round; use mask to allow dropouts")
        if self.scheme == "ckks" and not self.is_blind:
            raise InputError('ckks keeps every sum from the coordinator; use mask for reveal = "coordinator"')
        if (d or self.cohorts > 1) and not private and not self.accept_exposure:
            raise InputError(
                "without differential privacy, comparing sums with and without a client exposes it: "
                "set epsilon, or set accept_exposure to allow dropouts and cohorts anyway"
            )
