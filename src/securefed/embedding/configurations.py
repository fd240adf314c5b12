"""The settings of each kind of agreement, as they are signed."""

from itertools import pairwise
from typing import Literal

from pydantic import Field

from securefed.errors import InputError
from securefed.learning.configuration import Configuration


class MemberConfiguration(Configuration):
    """What every kind of agreement has."""

    always_signed = (*Configuration.always_signed, "format", "personal")

    format: Literal[1] = 1
    members: tuple[tuple[str, str], ...]  # names and public identities

    @property
    def senders(self) -> int:
        return len(self.members) // self.aggregation.cohorts


class ModuleConfiguration(MemberConfiguration):
    """For a torch module. `trainable` and `frozen` are None if the agreement does not record them."""

    personal: tuple[str, ...] = ()
    trainable: tuple[str, ...] | None = None  # parameters, in the order in which they are summed
    frozen: tuple[str, ...] | None = None  # submodules that stay in eval mode, so that their buffers stay
    buffers: Literal["own", "averaged"] = "own"  # what becomes of the other buffers, outside personal layers

    def check_settings(self) -> None:
        """Refuse settings that contradict each other, or the guarantee."""
        super().check_settings()
        if self.privacy and self.buffers == "averaged":
            raise InputError(
                "averaging buffers would send statistics of the data without noise, so with epsilon they "
                "stay at each client: leave the option buffers out"
            )


class ArrayConfiguration(MemberConfiguration):
    """For any trainer's named arrays."""

    task: Literal["arrays"]
    arrays: tuple[tuple[str, str], ...]  # names and dtypes, in their order
    library: Literal["numpy", "torch"]
    personal: tuple[str, ...] = ()
    bound: float | None = Field(None, ge=1e-30, le=1e30)

    def check_settings(self) -> None:
        """Refuse settings that contradict each other, or the guarantee."""
        if self.privacy and self.privacy.unit != "client":
            raise InputError('securefed cannot see inside your trainer, so it protects only unit = "client"')
        if self.privacy and self.bound is not None:
            raise InputError("bound has no effect with epsilon, where clip limits each update")
        super().check_settings()


class StatisticsConfiguration(MemberConfiguration):
    """For counts, means and histograms."""

    task: Literal["statistics"]
    means: tuple[tuple[str, tuple[float, float] | None], ...] = ()  # each with its lowest and highest value
    histograms: tuple[tuple[str, tuple[float, ...]], ...] = ()  # each with the edges of its bins

    def check_settings(self) -> None:
        """Refuse settings that contradict each other, or the guarantee."""
        for name, edges in (*self.means, *self.histograms):
            if edges is None and self.privacy:
                raise InputError(f"with epsilon, the mean of {name!r} needs a public range, such as (0, 100)")
            if edges is not None and (len(edges) < 2 or any(low >= high for low, high in pairwise(edges))):
                raise InputError(f"the range or the edges of {name!r} must be two or more rising numbers")
        if self.aggregation.cohorts > 1:
            raise InputError("statistics are one sum over all members, so they take no cohorts")
        super().check_settings()


KINDS: dict[str | None, type[MemberConfiguration]] = {
    None: ModuleConfiguration,
    "arrays": ArrayConfiguration,
    "statistics": StatisticsConfiguration,
}
