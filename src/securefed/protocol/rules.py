"""How sums are hidden and whom they must withstand: the plan's `[aggregation]` table."""

from typing import Literal

from pydantic import Field

from securefed.errors import InputError
from securefed.protocol.signed import Signable

Scheme = Literal["mask", "ckks", "plain"]


class Rules(Signable):
    always_signed = ("scheme", "dropouts", "colluders", "cohorts", "accept_exposure", "transcript")

    scheme: Scheme = "mask"
    dropouts: int = Field(default=0, ge=0)
    colluders: int = Field(default=1, ge=0)
    cohorts: int = Field(default=1, ge=1)
    accept_exposure: bool = False
    transcript: Literal["sample", "all"] = "sample"

    def check(self, clients: int, *, private: bool) -> None:
        """Refuse rules that cannot keep their promise for this many clients."""
        n, d, c = clients // self.cohorts, self.dropouts, self.colluders
        if n - d - c < 2 or n <= 2 * d + c:
            raise InputError(
                f"{n} clients in a sum are too few for dropouts = {d} and colluders = {c}: "
                f"that needs at least {max(d + c + 2, 2 * d + c + 1)}"
            )
        if self.scheme == "ckks" and d:
            raise InputError("ckks needs every client in every round; use mask to allow dropouts")
        if (d or self.cohorts > 1) and not private and not self.accept_exposure:
            raise InputError(
                "without differential privacy, comparing sums with and without a client exposes it: "
                "set epsilon, or set accept_exposure to allow dropouts and cohorts anyway"
            )
