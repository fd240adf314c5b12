"""Assets and fleets, as every reader delivers them and every model takes them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.rul.plan import Plan


@dataclass(frozen=True, eq=False)
class Asset:
    """The history of one engine or device. Every array has one entry a row, in time order."""

    name: str
    stamps: NDArray[Any]  # the time column as the user gave it
    age: NDArray[np.float64]  # time since the first row, in the horizon's unit
    sensors: NDArray[np.float64]  # a column for each of the plan's features; NaN until read in that regime
    regime: NDArray[np.int64]  # not negative, and the same for one operating condition at every client
    rul: NDArray[np.float64]  # uncapped; NaN where a row is not scored
    failed: bool = True  # an asset that is still running has a lower bound in `rul`
    gaps: NDArray[np.bool_] | None = None  # the cells of `sensors` that had no reading, if any were filled
    sampled: NDArray[np.bool_] | None = None  # the rows on which errors such as RMSE are taken, if not all

    def __len__(self) -> int:
        return len(self.age)

    @property
    def life(self) -> float:
        """The age at failure, or for a running asset the age that it is known to reach."""
        return float(np.fmax.reduce(self.age + self.rul, initial=self.age[-1]))

    @property
    def read(self) -> NDArray[np.bool_]:
        """The cells of `sensors` that hold a reading of their own."""
        return ~(np.isnan(self.sensors) if self.gaps is None else self.gaps)

    @property
    def truth(self) -> NDArray[np.float64]:
        """`rul` on the rows on which errors are taken, and NaN on the others. A running asset has none."""
        if not self.failed:
            return np.full(len(self), np.nan)
        return self.rul if self.sampled is None else np.where(self.sampled, self.rul, np.nan)

    def by_regime(self) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """The rows in the order of regime and then time, and which of them is its regime's first."""
        order = self.regime.argsort(kind="stable")
        regime = self.regime[order]
        return order, np.concatenate([[True], regime[1:] != regime[:-1]])

    def spread(self, most: int) -> NDArray[np.intp]:
        """At most this many rows, evenly spaced and ending with the last."""
        count = min(most, len(self))
        return np.arange(1, count + 1) * len(self) // count - 1

    def until(self, rows: int) -> Asset:
        """This asset as it was known after its first `rows` rows."""
        names = ("stamps", "age", "sensors", "regime", "rul", "gaps", "sampled")
        columns = {name: getattr(self, name) for name in names}
        return replace(self, **{name: own[:rows] for name, own in columns.items() if own is not None})


@dataclass(frozen=True, eq=False)
class Fleet:
    """One client's assets."""

    train: list[Asset]
    test: list[Asset] = field(default_factory=list)
    notes: tuple[str, ...] = ()  # what the reader wants its owner to know, such as gaps that it filled


@dataclass(frozen=True, eq=False)
class Federation:
    """A plan and, for simulation, every client's fleet by name."""

    plan: Plan
    fleets: dict[str, Fleet]
    assets: int | None = None  # the published size of a built-in fleet, for `privacy.assets`
