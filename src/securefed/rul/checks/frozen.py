"""Readings that only repeat an earlier one, because a sensor or its logger has stuck."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln

from securefed.rul.checks.profile import Profile
from securefed.rul.fleet import Asset

Flags = NDArray[np.bool_]

UNUSUAL = 4  # times a sensor's usual stretch
SHORTEST = 6  # rows of one value that can count as frozen
CHANCE = 1e-7  # below which a hold is no accident
CERTAIN = 24  # rows: the same chance, for a sensor that changes on at least every second row
FEWEST_VALUES = 5  # that say anything about a sensor


def usual(lengths: NDArray[np.intp]) -> int:
    """The length that nine in ten of these stretches stay within."""
    return int(np.sort(lengths)[int(0.9 * (len(lengths) - 1))]) if len(lengths) else 1


def frozen_readings(asset: Asset, profile: Profile | None) -> Flags:
    """For each row and sensor, whether the reading is a stuck one."""
    sensors, read = asset.sensors, asset.read
    repeats = np.zeros_like(read)
    repeats[1:] = (sensors[1:] == sensors[:-1]) & read[1:]
    if not repeats.any():
        return repeats
    frozen = _carried_over(asset, repeats & np.roll(read, 1, axis=0))
    lively = profile.lively if profile else np.zeros(read.shape[1], bool)
    shortest = np.maximum(SHORTEST, 3 * profile.longest_hold if profile else np.zeros(len(lively)))
    for column in np.flatnonzero(repeats.sum(axis=0) + 1 >= shortest):
        rows = np.flatnonzero(read[:, column])
        frozen[rows, column] |= _held(
            sensors[rows, column], shortest[column], CERTAIN if lively[column] else None
        )
    return frozen | _standing_still(repeats, read, profile)[:, None] & repeats


def _standing_still(repeats: Flags, read: Flags, profile: Profile | None) -> Flags:
    """Rows at which all sensors repeat. Several lively ones show that sooner than any one of them does."""
    changes = read & ~repeats
    moved = changes.any(axis=1)
    if profile:
        lively, shortest = profile.lively.sum(), 3 * float(profile.longest_hold.min())
    else:
        lively, shortest = (changes[moved].sum(axis=0) > moved.sum() / 2).sum(), 0
    if lively < 3 or moved.all():
        return np.zeros(len(read), bool)
    # Without a profile, sensors that have hardly moved yet are not known to be lively.
    certain = CERTAIN / lively if profile or moved.sum() >= 3 else CERTAIN
    return _held(moved.cumsum(), max(SHORTEST, shortest), certain)


def _held(values: NDArray[np.number], shortest: float, certain: float | None) -> Flags:
    """The repeats in each run of one value that is too long. From `certain` rows on, any run is."""
    changed = np.concatenate([[True], values[1:] != values[:-1]])
    starts = changed.nonzero()[0]
    lengths = np.append(starts[1:], len(values)) - starts
    if lengths.max() < shortest or (certain is None and _is_coarse(values[starts])):
        return np.zeros(len(values), bool)
    # The chance of so many repeats, given how often the sensor repeats elsewhere (beta-binomial).
    changes, elsewhere = len(starts), len(values) - len(starts) - (lengths - 1)
    stuck = betaln(elsewhere + lengths, changes) - betaln(elsewhere + 1, changes) < np.log(CHANCE)
    if certain is not None:
        stuck |= lengths >= certain
    stuck &= (lengths >= shortest) & (lengths > UNUSUAL * usual(np.sort(lengths)[:-1]))
    return stuck.repeat(lengths) & ~changed


def _is_coarse(values: NDArray[np.number]) -> bool:
    """Whether a sensor has few levels or mostly moves by its last digit, and so may rest for long."""
    steps = np.abs(np.diff(values))
    if len(steps) < FEWEST_VALUES or len(np.unique(values)) < min(2 * FEWEST_VALUES, len(values) / 2):
        return True
    return bool(np.median(steps) < 1.5 * steps.min())


def _carried_over(asset: Asset, repeats: Flags) -> Flags:
    """Repeats that cannot belong to their row's regime. Even one spoils the features of all later rows."""
    switches = np.flatnonzero(np.diff(asset.regime)) + 1
    # A sensor that often keeps its value across a switch does not follow the regime.
    kept = repeats[switches].sum(axis=0)
    follows = (kept > 0) & (kept <= len(switches) / 4)
    if not follows.any():
        return np.zeros_like(repeats)
    order, first = asset.by_regime()
    fresh = np.where(asset.read & ~repeats, asset.sensors, np.nan)[order]
    starts, own = first.nonzero()[0], (first.cumsum() - 1)[order.argsort()]
    low, high = np.fmin.reduceat(fresh, starts)[own], np.fmax.reduceat(fresh, starts)[own]
    count = np.add.reduceat(~np.isnan(fresh), starts, dtype=np.intp)[own]
    levels = np.diff(np.sort(fresh, axis=0), axis=0)
    last_digit = np.where(levels > 0, levels, np.inf).min(axis=0)
    margin = np.maximum(2 * np.fmax.reduce(high - low), 1.5 * last_digit)
    alien = (asset.sensors < low - margin) | (asset.sensors > high + margin)
    carried = repeats & follows & alien & (count >= FEWEST_VALUES)
    # Such a value in a row that repeats as a whole shows that the logger stood still.
    return carried | (carried.any(axis=1) & (repeats | ~asset.read).all(axis=1))[:, None] & repeats
