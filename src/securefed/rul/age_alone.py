"""The remaining life from age alone, which any model that reads sensors should beat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.rul.fleet import Asset, lives_of
from securefed.rul.outcomes import kaplan_meier
from securefed.rul.targets import Column

FOLDS = 10
STEPS = 40  # of the integral behind a mean


@dataclass(frozen=True, eq=False)
class AgeAlone:
    """At each row, the remaining life by a Kaplan-Meier curve, given that the asset has reached its age.

    Args:
        failures: the rising ages at which assets failed.
        survival: for each curve, the chance of outliving none of those ages, the first, the second and so on.
        curve: the curve of each row.
        age: the age at each row.
    """

    failures: Column
    survival: NDArray[np.float64]
    curve: NDArray[np.intp]
    age: Column

    @classmethod
    def fitted(cls, assets: Sequence[Asset], age: Column, names: NDArray[np.str_] | None = None) -> Self:
        """The forecast from the lives of these `assets`, for rows at this `age`.

        If the rows belong to the same assets, `names` gives each row's asset. Its curve then leaves it out.
        """
        fold, curve = np.full(len(assets), -1), np.zeros(len(age), np.intp)
        if names is not None:
            scored = pd.Index([asset.name for asset in assets]).get_indexer(names)
            distinct = np.unique(scored)
            fold[distinct] = np.arange(len(distinct)) % FOLDS
            curve = fold[scored]
        fold = fold.repeat([len(asset.earlier) + 1 for asset in assets])
        entries, lives, ends = np.array([(own.age[0], own.life, own.failed) for own in lives_of(assets)]).T
        failed = (ends > 0) & (lives > entries)
        failures = np.unique(lives[failed])
        survival = np.ones((curve.max(initial=0) + 1, len(failures) + 1))
        for number, own in enumerate(survival):
            kept = fold != number
            ages, logarithms = kaplan_meier(entries[kept], lives[kept], failed[kept])
            own[1:] = np.exp(logarithms[ages.searchsorted(failures, "right")])
        return cls(failures, survival, curve, age)

    def risk(self, within: Column | float) -> Column:
        """The chance of failing `within` this time. It is 1 for an asset that has outlived its curve."""
        now, then = (
            self.survival[self.curve, self.failures.searchsorted(self.age + time, "right")]
            for time in (0.0, within)
        )
        return 1 - np.divide(then, now, out=np.zeros_like(then), where=now > 0)

    def mean(self, cap: float) -> Column:
        """The mean of the remaining life, capped at `cap`."""
        lasting = sum(1 - self.risk(time) for time in (np.arange(STEPS) + 0.5) * cap / STEPS)
        return np.asarray(lasting * cap / STEPS)
