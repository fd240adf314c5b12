"""Reference values: a typical reading and a spread for each sensor in each regime.

They are public in the plan, or medians of the assets' own medians, which secure sums find.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning import union
from securefed.learning.budget import Budget
from securefed.learning.findings import Findings, OneSum
from securefed.learning.medians import Medians, Search, Votes
from securefed.learning.trainer import Staged, Tensors, Trainer
from securefed.rul.adequacy import relative_noise
from securefed.rul.data.regimes import numbered_regimes
from securefed.rul.features.fleet_scaled import REGIMES, rows_of_regimes
from securefed.rul.features.own_past import Floats
from securefed.rul.features.readings import MISSING_CODES
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

TYPICAL, SPREAD = "typical", "spread"  # the sums, and the tensors that they give
SMALLEST = 1e-20  # Readings are searched as asinh(reading / this), and spreads as their logarithm.
EXACT_SEARCHES = Search(116.0, 64, 8), Search(70.0, 64, 3)
PRIVATE_SEARCHES = Search(116.0, 1024, 3), Search(70.0, 512, 1)
NORMAL_SPREAD = 1.48  # A normal distribution's deviation is this many median distances.
VOTING_ROWS = 256  # of an asset

# The height of a histogram's peak in deviations of its noise, for a typical value and for a spread
CLEAR_PEAKS = 9.0, 14.0
LEAST_SHARE, MOST_SHARE = 0.01, 0.4  # of the privacy budget
MOST_PRIVATE_VALUES = 4096  # sensors times regimes


def references_share(plan: Plan) -> float:
    """The share of a private plan's budget that buys reference values. It is 0 if they cost too much."""
    return sum(_shares(plan))


def _shares(plan: Plan) -> tuple[float, float]:
    """What the typical values and the spreads need. A vote's weight falls with the root of their number."""
    sensors, regimes = len(_sought(plan)), numbered_regimes(plan.data) or math.inf
    if not plan.privacy or plan.privacy.sampling_rate < 1 or not 0 < sensors * regimes <= MOST_PRIVATE_VALUES:
        return 0.0, 0.0
    variance = relative_noise(plan) ** 2 * plan.aggregation.cohorts
    typical, spread = (
        # Rounded, so that clients whose arithmetic differs in the last bits agree on the charge.
        max(round(values * search.sums * peak**2 * variance, 2), LEAST_SHARE)
        for values, search, peak in zip(
            (sensors * regimes, sensors), PRIVATE_SEARCHES, CLEAR_PEAKS, strict=True
        )
    )
    return (typical, spread) if typical + spread <= MOST_SHARE else (0.0, 0.0)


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
            "the 'levels' features need reference values, which this run cannot buy from its privacy budget: "
            "give rough, public ones in data.reference, or leave features out"
        )


def find_references(plan: Plan, assets: Sequence[Asset], budget: Budget | None) -> Trainer:
    """The sums that end with `typical` and `spread`, each [regimes, sensors]. A spread of 0 is none."""
    regimes = numbered_regimes(plan.data)
    if not _sought(plan) or (budget and not references_share(plan)):
        return Findings(_with_public(plan, *np.zeros((2, regimes or 1, len(plan.data.features)))))
    if regimes:
        return _search(plan, assets, budget, {}, regimes)
    codes = np.unique(np.concatenate([np.unique(asset.regime) for asset in assets]))
    listing = OneSum(
        union.union_query(REGIMES),
        union.encode(codes, REGIMES),
        lambda total: {REGIMES: union.decode(total, REGIMES)},
    )
    return Staged(listing, lambda listed: _search(plan, assets, budget, listed, len(listed[REGIMES])))


def references_at(fitted: Tensors, regime: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """The typical values and the spreads for each row. A regime that training never met has no spread."""
    groups, is_listed = rows_of_regimes(regime, fitted, len(fitted[TYPICAL]))
    return fitted[TYPICAL][groups], fitted[SPREAD][groups] * is_listed[:, None]


def _sought(plan: Plan) -> list[int]:
    """The columns of the sensors for which the plan has no reference values."""
    return [
        column for column, name in enumerate(plan.data.features) if name not in (plan.data.reference or {})
    ]


def _search(
    plan: Plan, assets: Sequence[Asset], budget: Budget | None, listed: Tensors, groups: int
) -> Trainer:
    sought, shares = _sought(plan), _shares(plan)
    searches = PRIVATE_SEARCHES if budget else EXACT_SEARCHES

    def votes(values_of: Callable[[Floats, NDArray[np.intp]], Floats], by_regime: bool = True) -> Votes:
        """Each asset's medians of some values, which follow from its readings and their groups."""
        found = []
        for index, asset in enumerate(assets):
            rows = asset.spread(VOTING_ROWS)
            group, is_listed = rows_of_regimes(asset.regime[rows], listed, groups)
            readings = asset.sensors[rows][:, sought]
            is_read = is_listed[:, None] & ~np.isin(readings, MISSING_CODES)
            values = values_of(np.where(is_read, readings, np.nan), group)
            group = group * by_regime
            found += [(_medians(values[group == own]), own, index) for own in np.unique(group)]
        values, group, asset_of = map(np.array, zip(*found, strict=True))
        return Votes(values, group, asset_of, groups if by_regime else 1)

    def then_spreads(centres: Tensors) -> Trainer:
        typical = SMALLEST * np.sinh(centres[TYPICAL])
        blur = 2 * searches[0].resolution * np.hypot(typical, SMALLEST)

        def distances(readings: Floats, group: NDArray[np.intp]) -> Floats:
            """Typical readings are left out, or a counter that is mostly 0 would have no spread."""
            away = np.abs(readings - typical[group])
            return np.log(np.where(away > blur[group], away, np.nan))

        # Under differential privacy all regimes share a spread, which saves most of its cost.
        spreads = Medians(SPREAD, votes(distances, by_regime=not budget), searches[1], budget, shares[1])
        return Staged(spreads, lambda found: conclude(typical, NORMAL_SPREAD * np.exp(found[SPREAD])))

    def conclude(typical: Floats, spread: Floats) -> Trainer:
        tables = np.zeros((2, groups, len(plan.data.features)))
        tables[:, :, sought] = np.nan_to_num([typical, np.where(np.isnan(typical), 0, spread)])
        return Findings(_with_public(plan, *tables))

    centres = votes(lambda readings, _: np.arcsinh(readings.clip(-1e200, 1e200) / SMALLEST))
    return Staged(Medians(TYPICAL, centres, searches[0], budget, shares[0]), then_spreads)


def _medians(values: Floats) -> Floats:
    """Each column's lower median, or NaN. It is many times faster than `np.nanmedian` on few rows."""
    known = len(values) - np.isnan(values).sum(axis=0)
    return np.sort(values, axis=0)[(known - 1) // 2, np.arange(values.shape[1])]


def _with_public(plan: Plan, typical: Floats, spread: Floats) -> Tensors:
    for sensor, given in (plan.data.reference or {}).items():
        column = plan.data.features.index(sensor)
        typical[:, column], spread[:, column] = np.transpose(given)
    return {TYPICAL: typical, SPREAD: spread}
