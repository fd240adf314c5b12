"""A distribution of the remaining life for each row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap, life_fraction

# The offset keeps the logarithm finite at failure. These are shares of the label cap and of the age.
OFFSET = 0.15
FRACTION_OFFSET, AGE_OFFSET = 0.01, 0.15
NODES = 12  # of the quadrature behind a mean
LARGEST_LOG = 60.0


def offset_at(plan: Plan, age: Column) -> Column:
    """What is added to a remaining life before its logarithm is taken, in label caps."""
    if plan.training.target == "fraction":
        return FRACTION_OFFSET + AGE_OFFSET * age / label_cap(plan)
    return np.full(len(age), OFFSET)


@dataclass(frozen=True, eq=False)
class Forecast:
    """At each row, log(RUL / cap + offset) has a logistic distribution, given that the RUL is not negative.

    Args:
        location: the middle of the logistic distribution.
        scale: its scale.
        offset: as `offset_at` gives it.
        cap: the label cap, in the horizon's unit, which is also that of every time below.
    """

    location: Column
    scale: Column
    offset: Column
    cap: float

    @classmethod
    def of(cls, plan: Plan, location: Column, scale: Column, age: Column) -> Self:
        """The forecast under a `plan`, for rows at this `age`."""
        return cls(location, scale, offset_at(plan, age), label_cap(plan))

    def standardised(self, rul: Column | float) -> Column:
        """How many scales a remaining life lies above the location."""
        return (np.log(rul / self.cap + self.offset) - self.location) / self.scale

    def risk(self, within: Column | float) -> Column:
        """The chance of failing `within` this time."""
        now, then = (np.logaddexp(0, self.standardised(rul)) for rul in (0.0, within))
        return -np.expm1(now - then)

    def quantile(self, chance: Column | float) -> Column:
        """The time within which an asset fails with this `chance`. It is not capped."""
        hazard = np.logaddexp(0, self.standardised(0.0)) - np.log1p(-np.minimum(chance, 1 - 1e-15))
        hazard = np.maximum(hazard, np.finfo(float).tiny)
        logarithm = self.location + self.scale * (hazard + np.log(-np.expm1(-hazard)))
        return self.cap * np.maximum(np.exp(np.minimum(logarithm, LARGEST_LOG)) - self.offset, 0)

    def interval(self, level: float) -> tuple[Column, Column]:
        """The central interval that holds the capped remaining life with the chance `level`."""
        low, high = (np.minimum(self.quantile((1 + side * level) / 2), self.cap) for side in (-1, 1))
        return low, high

    def mean(self) -> Column:
        """The mean of the capped remaining life."""
        risk = self.risk(self.cap)
        below = sum(weight * np.minimum(self.quantile(node * risk), self.cap) for node, weight in _nodes())
        return risk * below + (1 - risk) * self.cap

    def mean_fraction(self, age: Column) -> Column:
        """The mean share of the whole life that is left at this `age`."""
        return np.asarray(sum(weight * life_fraction(self.quantile(node), age) for node, weight in _nodes()))


def _nodes() -> list[tuple[float, float]]:
    """Gauss-Legendre nodes from 0 to 1, each with its weight."""
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    return list(zip((nodes + 1) / 2, weights / 2, strict=True))
