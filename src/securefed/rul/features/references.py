"""Reference values: a typical reading and a spread for each sensor in each regime.

They are public in the plan, or medians of the assets' own medians, which secure sums find.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning import union
from securefed.learning.budget import Budget
from securefed.learning.findings import Findings, OneSum, OverAllCohorts
from securefed.learning.medians import Medians, Search, Votes
from securefed.learning.trainer import Staged, Tensors, Trainer
from securefed.rul.adequacy import relative_noise
from securefed.rul.data.regimes import numbered_regimes
from securefed.rul.features.fleet_scaled import REGIMES, rows_of_regimes
from securefed.rul.features.own_past import LARGEST, Floats
from securefed.rul.features.readings import MISSING_CODES
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

WITH_LEVELS = ("levels", "rises")  # the features that need reference values
WITH_WEAR = ("wear", *WITH_LEVELS)  # those that read steady assets, and have gains for privacy
TYPICAL, SPREAD = "typical", "spread"  # the sums, and the tensors that they give
SMALLEST = 1e-20  # of a spread
NORMAL_SPREAD = 1.48  # A normal distribution's deviation is this many median distances.
VOTING_ROWS = 256  # of an asset
EXACT_TYPICAL, EXACT_SPREAD = Search(116.0, 64, 8), Search(70.0, 64, 3)

# A private search measures readings in units of an asset's own scatter.
PRIVATE_SCATTER, PRIVATE_COARSE, PRIVATE_FINE = Search(70.0, 256), Search(15.0, 1024), Search(512.0, 1024)
COARSE_UNIT = 200.0  # Up to this many units, the coarse cells are about six units wide.
FINE_CELL, FLEET_SPREAD, CLOSE_ENOUGH = 2.0, 2.0, 12.0  # in those units
STILL = 1 / 32  # The scatter of a sensor that never moves is this share of its reading.
# How high a histogram's peak would be if all votes fell into one cell, in deviations of its noise
PEAKS = {SPREAD: 13.0, "coarse": 12.0, TYPICAL: 13.0}
LEAST_SHARE, MOST_SHARE = 0.04, 0.5  # of the privacy budget
MOST_PRIVATE_VALUES = 4096  # sensors times regimes


def references_share(plan: Plan) -> float:
    """The share of a private plan's budget that buys reference values. It is 0 if they cost too much."""
    return sum(_shares(plan).values())


def _shares(plan: Plan) -> dict[str, float]:
    """What each sum needs. A vote's weight falls with the root of an asset's number of votes."""
    sensors, regimes = len(_sought(plan)), numbered_regimes(plan.data) or math.inf
    if not plan.privacy or plan.privacy.sampling_rate < 1 or not 0 < sensors * regimes <= MOST_PRIVATE_VALUES:
        return {}
    variance = relative_noise(plan) ** 2 * plan.aggregation.cohorts
    shares = {
        # Rounded, so that clients whose arithmetic differs in the last bits agree on the charge.
        name: max(round(sensors * (1 if name == SPREAD else regimes) * peak**2 * variance, 2), LEAST_SHARE)
        for name, peak in PEAKS.items()
    }
    return shares if sum(shares.values()) <= MOST_SHARE else {}


def has_references(plan: Plan) -> bool:
    """Whether a run of this plan has reference values for any sensor. Public values alone decide it."""
    return not plan.privacy or bool(plan.data.reference) or references_share(plan) > 0


def check_references(plan: Plan) -> None:
    """Refuse reference values that do not fit the plan, and a private plan that cannot have any."""
    regimes = numbered_regimes(plan.data)
    for sensor, given in (plan.data.reference or {}).items():
        if sensor not in plan.data.features:
            raise InputError(f"data.reference: {sensor!r} is not in data.features")
        if np.ndim(given) == 2 and len(given) != regimes:
            count = f"{regimes} regimes" if regimes else "no numbered regimes"
            raise InputError(
                f"data.reference: {sensor!r} has {len(given)} pairs, and data.bins gives {count}: "
                "give one pair, or one for each"
            )
    if not has_references(plan):
        raise InputError(
            f"the {plan.training.features!r} features need reference values, which this run cannot buy from "
            "its privacy budget: give rough, public ones in data.reference, or leave features out"
        )


def find_references(plan: Plan, assets: Sequence[Asset], budget: Budget | None) -> Trainer:
    """The sums that end with `typical` and `spread`, each [regimes, sensors]. A spread of 0 is none."""
    regimes = numbered_regimes(plan.data)
    if not _sought(plan) or (budget and not references_share(plan)):
        return Findings(_with_public(plan, *np.zeros((2, regimes or 1, len(plan.data.features)))))
    if regimes:
        ballot = _Ballot(plan, assets, {}, regimes)
        return _private_search(ballot, budget) if budget else _exact_search(ballot)
    codes = np.unique(np.concatenate([np.unique(asset.regime) for asset in assets]))
    listing = OneSum(
        union.union_query(REGIMES),
        union.encode(codes, REGIMES),
        lambda total: {REGIMES: union.decode(total, REGIMES)},
    )
    return Staged(
        OverAllCohorts(listing, plan.turns),
        lambda listed: _exact_search(_Ballot(plan, assets, listed, len(listed[REGIMES]))),
    )


def references_at(fitted: Tensors, regime: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """The typical values and the spreads for each row. Both are 0 in a regime that training never met."""
    groups, is_listed = rows_of_regimes(regime, fitted, len(fitted[TYPICAL]))
    return fitted[TYPICAL][groups] * is_listed[..., None], fitted[SPREAD][groups] * is_listed[..., None]


def _sought(plan: Plan) -> list[int]:
    """The columns of the sensors for which the plan has no reference values."""
    return [
        column for column, name in enumerate(plan.data.features) if name not in (plan.data.reference or {})
    ]


@dataclass(frozen=True)
class _Ballot:
    """A client's `assets`, whose rows fall into `groups` of regimes, which may be `listed`."""

    plan: Plan
    assets: Sequence[Asset]
    listed: Tensors
    groups: int

    def votes(self, vote: Callable[[Floats, int], Floats]) -> Votes:
        """What `vote` makes of each asset's readings in each group, for the sensors that are sought."""
        sought, found = _sought(self.plan), []
        for index, asset in enumerate(self.assets):
            rows = asset.spread(VOTING_ROWS)
            groups, is_listed = rows_of_regimes(asset.regime[rows], self.listed, self.groups)
            readings = asset.sensors[rows][:, sought].clip(-LARGEST, LARGEST)
            readings[~is_listed[:, None] | np.isin(readings, MISSING_CODES)] = np.nan
            found += [(vote(readings[groups == own], own), own, index) for own in np.unique(groups).tolist()]
        values, group, asset_of = map(np.array, zip(*found, strict=True))
        return Votes(values, group, asset_of, self.groups)

    def result(self, typical: Floats, spread: Floats) -> Trainer:
        """The end of a search, with these values for the sensors that were sought. NaN is none."""
        tables = np.zeros((2, self.groups, len(self.plan.data.features)))
        tables[:, :, _sought(self.plan)] = np.nan_to_num([typical, np.where(np.isnan(typical), 0, spread)])
        return Findings(_with_public(self.plan, *tables))


class _Step(Staged):
    """A step of a search. What it finds may be NaN, and is no part of the model."""

    def export(self) -> Tensors:
        return self.current.export()


def _exact_search(ballot: _Ballot) -> Trainer:
    """The typical reading, and then the typical distance from it."""

    def then_spreads(found: Tensors) -> Trainer:
        typical = SMALLEST * np.sinh(found[TYPICAL])
        blur = 2 * EXACT_TYPICAL.resolution * np.hypot(typical, SMALLEST)
        votes = ballot.votes(lambda own, group: np.log(_distance(own, typical[group], blur[group])))
        return Staged(
            OverAllCohorts(Medians(SPREAD, votes, EXACT_SPREAD), ballot.plan.turns),
            lambda found: ballot.result(typical, NORMAL_SPREAD * np.exp(found[SPREAD])),
        )

    votes = ballot.votes(lambda own, _: np.arcsinh(_medians(own) / SMALLEST))
    return Staged(OverAllCohorts(Medians(TYPICAL, votes, EXACT_TYPICAL), ballot.plan.turns), then_spreads)


def _private_search(ballot: _Ballot, budget: Budget) -> Trainer:
    """An asset's own scatter, and then the typical reading on a coarse and on a fine grid in that unit.

    This is the route of Karwa and Vadhan (2018) to a mean without a known range.
    """
    shares, centres = _shares(ballot.plan), ballot.votes(lambda own, _: _medians(own))

    def search(name: str, votes: Votes, grid: Search, then: Callable[[Floats], Trainer]) -> Trainer:
        medians = Medians(name, votes, grid, budget, shares[name])
        return _Step(OverAllCohorts(medians, budget.cohorts), lambda found: then(found[name]))

    def then_coarse(unit: Floats) -> Trainer:
        votes = replace(centres, values=np.arcsinh(centres.values / (COARSE_UNIT * unit)))
        return search(
            "coarse", votes, PRIVATE_COARSE, lambda at: then_fine(unit, COARSE_UNIT * unit * np.sinh(at))
        )

    def then_fine(unit: Floats, coarse: Floats) -> Trainer:
        coarse_cell = np.hypot(coarse, COARSE_UNIT * unit) * PRIVATE_COARSE.resolution
        cell = np.maximum(FINE_CELL * unit, coarse_cell / PRIVATE_FINE.reach)
        votes = replace(centres, values=(centres.values - coarse[centres.group]) / cell[centres.group])
        # Assets that lie far apart can hide in the fine grid, and then the coarse one may be close enough.
        rough = np.where(coarse_cell < CLOSE_ENOUGH * unit, coarse, np.nan)

        def conclude(at: Floats) -> Trainer:
            return ballot.result(np.where(np.isnan(at), rough, coarse + cell * at), FLEET_SPREAD * unit)

        return search(TYPICAL, votes, PRIVATE_FINE, conclude)

    # All regimes share a scatter, which saves most of its cost.
    scatters = pd.DataFrame(ballot.votes(_log_scatter).values).groupby(centres.asset).median().to_numpy()
    votes = Votes(scatters, np.zeros(len(scatters), np.intp), np.arange(len(scatters)), 1)
    return search(SPREAD, votes, PRIVATE_SCATTER, lambda logs: then_coarse(np.exp(logs)))


def _log_scatter(readings: Floats, _: int) -> Floats:
    centre = _medians(readings)
    scatter = _distance(readings, centre, np.zeros(1))
    scatter = np.where(np.isnan(scatter), STILL * np.abs(centre), scatter)
    return np.log(np.where(scatter > 0, scatter, np.nan))


def _distance(readings: Floats, typical: Floats, blur: Floats) -> Floats:
    """The median of the distances above `blur`: a counter that is mostly 0 must have a spread too."""
    away = np.abs(readings - typical)
    return _medians(np.where(away > blur, away, np.nan))


def _medians(values: Floats) -> Floats:
    """Each column's lower median, or NaN. It is many times faster than `np.nanmedian` on few rows."""
    known = len(values) - np.isnan(values).sum(axis=0)
    return np.sort(values, axis=0)[(known - 1) // 2, np.arange(values.shape[1])]


def _with_public(plan: Plan, typical: Floats, spread: Floats) -> Tensors:
    for sensor, given in (plan.data.reference or {}).items():
        column = plan.data.features.index(sensor)
        typical[:, column], spread[:, column] = np.transpose(given)
    return {TYPICAL: typical, SPREAD: spread}
