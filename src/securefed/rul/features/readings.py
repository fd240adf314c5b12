"""An asset's readings made fit for averages: without strays, and with rows in its long silences."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from securefed.rul.data.gaps import fill_gaps
from securefed.rul.features.own_past import LARGEST, Floats
from securefed.rul.fleet import Asset

# What loggers write for no reading. A real reading of exactly such a value costs one row of one sensor.
MISSING_CODES = (-999, -999.9, -999.25, -9999, -99999, -999999, -32767, -32768, 9999, 99999, 999999)
WILD = 30.0  # in a sensor's usual steps
KNOWN_STEPS = 5  # make a usual step
RECENT = 5  # rows, whose median outvotes two strays

SILENCE, HELD_STEP = 1 / 8, 1 / 16  # in horizons
MOST_HELD = 32  # rows in one silence


class Steady(Asset):
    """An asset whose strays are gone and whose silences are filled."""


def steadied(asset: Asset, horizon: float) -> tuple[Steady, NDArray[np.intp]]:
    """The asset made steady if it is not yet, and the places of its own rows."""
    if isinstance(asset, Steady):
        return asset, np.arange(len(asset))
    held, own = with_held_rows(without_strays(asset), horizon)
    return Steady(**vars(held)), own


def without_strays(asset: Asset) -> Asset:
    """The asset with the reading before in place of each code for no reading, and of each wild jump.

    A jump counts as real from its third row on. In a sensor that mostly stands still, such as a counter of
    errors, it counts at once.
    """
    if (codes := np.isin(asset.sensors, MISSING_CODES)).any():
        asset = _without(asset, codes)
    wild = np.zeros_like(codes)
    order, first = asset.by_regime()
    for rows in np.split(order, np.flatnonzero(first)[1:]):
        if len(rows) > KNOWN_STEPS + 1:
            wild[rows[KNOWN_STEPS + 1 :]] = _wild_jumps(asset.sensors[rows].clip(-LARGEST, LARGEST))
    return _without(asset, wild) if wild.any() else asset


def _without(asset: Asset, strays: NDArray[np.bool_]) -> Asset:
    return fill_gaps(replace(asset, sensors=asset.sensors.copy()), strays | ~asset.read)


def _wild_jumps(values: Floats) -> NDArray[np.bool_]:
    """For one regime's rows after its first steps. Geometric means of steps are not swayed by a stray."""
    steps = np.abs(np.diff(values, axis=0))
    moved = steps > 0
    logs = np.log(steps, out=np.zeros_like(steps), where=moved)
    moves, totals = (part.cumsum(axis=0)[KNOWN_STEPS - 1 : -1] for part in (moved, logs))
    is_lively = 2 * moves > np.arange(KNOWN_STEPS, len(steps))[:, None]
    limit = np.where(is_lively, totals / np.maximum(moves, 1) + np.log(WILD), np.inf)
    wild = moved[KNOWN_STEPS:] & (logs[KNOWN_STEPS:] > limit)
    if wild.any():
        wild[1:] |= wild[:-1]
        rows, columns = wild.nonzero()
        before = sliding_window_view(values, RECENT, axis=0)[rows + KNOWN_STEPS + 1 - RECENT, columns]
        away = np.abs(values[rows + KNOWN_STEPS + 1, columns] - np.median(before, axis=1))
        wild[rows, columns] = away > np.exp(limit[rows, columns])
    return wild


def with_held_rows(asset: Asset, horizon: float) -> tuple[Asset, NDArray[np.intp]]:
    """The asset with its readings repeated through each long silence, and the places of its own rows.

    Where rows mark only changes, most of an asset's life lies between them.
    """
    silences = np.diff(asset.age, append=asset.age[-1])
    is_long = silences > SILENCE * horizon
    if not is_long.any():
        return asset, np.arange(len(asset))
    steps = np.ceil(np.minimum(silences / (HELD_STEP * horizon), MOST_HELD))
    pieces = np.where(is_long, steps, 1).astype(np.intp)
    own, source = pieces.cumsum() - pieces, np.arange(len(asset)).repeat(pieces)
    waited = (np.arange(len(source)) - own[source]) * (silences / pieces)[source]
    return asset.part(source, gaps=None, age=asset.age[source] + waited, rul=asset.rul[source] - waited), own
