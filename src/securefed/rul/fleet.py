"""Assets and fleets, as every reader delivers them and every model takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from securefed.rul.plan import Plan
from securefed.rul.site_tables import NO_TABLES, SiteTables

COLUMNS = ("stamps", "age", "sensors", "regime", "rul", "gaps", "sampled", "context")


@dataclass(frozen=True, eq=False)
class Asset:
    """The history of one engine or device, and so one privacy unit. Every array has one entry a row.

    The rows are in time order. Those of a repaired machine hold all its `lives`, one after the other.
    """

    name: str
    stamps: NDArray[Any]  # the time column as the user gave it
    age: NDArray[np.float64]  # time since the life began, in the horizon's unit
    sensors: NDArray[np.float64]  # a column for each of the plan's features; NaN until read in that regime
    regime: NDArray[np.int64]  # not negative, and the same for one operating condition at every client
    rul: NDArray[np.float64]  # uncapped; NaN where a row is not scored
    failed: bool = True  # how the last life ends; one that is still running has a lower bound in `rul`
    gaps: NDArray[np.bool_] | None = None  # the cells of `sensors` that had no reading, if any were filled
    sampled: NDArray[np.bool_] | None = None  # the rows on which errors such as RMSE are taken, if not all
    context: NDArray[np.float32] | None = None  # categories and events, if the plan has any
    earlier: tuple[tuple[int, bool], ...] = ()  # where each life but the last ends, and if it failed
    ended_later: bool = False  # it was repaired, or a side table has a failure, at or after the last row

    @classmethod
    def of_lives(cls, lives: Sequence[Asset]) -> Asset:
        """The asset that has lived these `lives`."""
        if len(lives) == 1:
            return lives[0]
        columns: dict[str, Any] = {}
        for name in COLUMNS:
            if any(getattr(life, name) is not None for life in lives):
                columns[name] = np.concatenate([life._column(name) for life in lives])
        ends = accumulate(map(len, lives[:-1]))
        earlier = tuple((end, life.failed) for end, life in zip(ends, lives, strict=False))
        return replace(lives[-1], earlier=earlier, **columns)

    def _column(self, name: str) -> NDArray[Any]:
        if (column := getattr(self, name)) is not None:
            return column
        return np.isnan(self.sensors) if name == "gaps" else np.ones(len(self), bool)

    @property
    def lives(self) -> list[Asset]:
        """Each life as an asset of its own. They share this one's name and arrays."""
        if not self.earlier:
            return [self]
        ends = pairwise([(0, False), *self.earlier, (len(self), self.failed)])
        return [
            self.part(slice(start, end), failed=failed, ended_later=self.ended_later and end == len(self))
            for (start, _), (end, failed) in ends
        ]

    @property
    def life_number(self) -> NDArray[np.intp]:
        """For each row, how many lives came before its own."""
        if not self.earlier:
            return np.zeros(len(self), np.intp)
        return np.searchsorted([end for end, _ in self.earlier], np.arange(len(self)), "right")

    @property
    def failing(self) -> NDArray[np.bool_]:
        """For each row, whether its life ends in a failure."""
        return np.array([*(failed for _, failed in self.earlier), self.failed])[self.life_number]

    @property
    def failures(self) -> int:
        """How many of its lives ended in a failure."""
        return sum(failed for _, failed in self.earlier) + self.failed

    def __len__(self) -> int:
        return len(self.age)

    @property
    def life(self) -> float:
        """For one life, the age at failure, or the age that it is known to reach while running."""
        return float(np.fmax.reduce(self.age + self.rul, initial=self.age[-1]))

    @property
    def read(self) -> NDArray[np.bool_]:
        """The cells of `sensors` that hold a reading of their own."""
        return ~(np.isnan(self.sensors) if self.gaps is None else self.gaps)

    @property
    def truth(self) -> NDArray[np.float64]:
        """`rul` on the rows on which errors are taken, and NaN on the others. A running asset has none."""
        return np.where(
            self.failing if self.sampled is None else self.failing & self.sampled, self.rul, np.nan
        )

    def further_bytes(self) -> bytes:
        """Its earlier lives and its context, for a digest.

        Without them it is empty, as stored digests need.
        """
        lives = repr(self.earlier).encode() if self.earlier else b""
        return lives + (b"" if self.context is None else self.context.tobytes())

    def by_regime(self) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """The rows in the order of regime and then time, and which of them is its regime's first."""
        order = self.regime.argsort(kind="stable")
        regime = self.regime[order]
        return order, np.concatenate([[True], regime[1:] != regime[:-1]])

    def spread(self, most: int) -> NDArray[np.intp]:
        """At most this many rows, evenly spaced and ending with the last."""
        count = min(most, len(self))
        return np.arange(1, count + 1) * len(self) // count - 1

    def part(self, rows: slice | NDArray[np.intp], **changes: Any) -> Self:
        """These `rows` of one life, with any other `changes` to the fields."""
        columns: dict[str, Any] = {
            name: own[rows] for name in COLUMNS if (own := getattr(self, name)) is not None
        }
        columns["earlier"] = ()
        return replace(self, **columns | changes)

    def until(self, rows: int) -> Asset:
        """This asset as it was known after its first `rows` rows."""
        earlier = tuple(life for life in self.earlier if life[0] < rows)
        failed = self.earlier[len(earlier)][1] if len(earlier) < len(self.earlier) else self.failed
        return self.part(slice(rows), earlier=earlier, failed=failed)


def lives_of(assets: Iterable[Asset]) -> list[Asset]:
    """The lives of all these `assets`. Differential privacy must still bound each asset's together."""
    return [life for asset in assets for life in asset.lives]


@dataclass(frozen=True, eq=False)
class Fleet:
    """One client's assets."""

    train: list[Asset]
    test: list[Asset] = field(default_factory=list)
    notes: tuple[str, ...] = ()  # what the reader wants its owner to know, such as gaps that it filled
    tables: SiteTables = NO_TABLES  # the names of its side tables, and the form that its files had


@dataclass(frozen=True, eq=False)
class Federation:
    """A plan and, for simulation, every client's fleet by name."""

    plan: Plan
    fleets: dict[str, Fleet]
    assets: int | None = None  # the published size of a built-in fleet, for `privacy.assets`
