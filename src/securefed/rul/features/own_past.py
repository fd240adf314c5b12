"""Sensor readings measured against the asset's own past, which needs no statistic of the fleet."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset

Floats = NDArray[np.float64]

EARLY_LIFE = 0.25  # in horizons
EARLY_READINGS = 3  # of a regime always count as early, however late it is first met
LIMIT = 1e3  # in units of noise
LARGEST = 1e150  # leaves room for weighted sums of readings


def departures(asset: Asset, until: float = np.inf) -> tuple[Floats, Floats]:
    """Each reading less its regime's mean so far, up to the age `until`; and each sensor's noise so far.

    Noise is the mean size of the steps between a regime's readings. Steps of zero are left out, or a
    coarsely rounded sensor would seem so quiet that its last digit drowned the others.
    """
    departed, steps = np.zeros_like(asset.sensors), np.zeros_like(asset.sensors)
    regime = asset.regime.reshape(len(asset), -1)[:, 0]  # Lives that lie side by side have one regime each.
    order = np.argsort(regime, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(regime[order])) + 1):
        values = asset.sensors[rows].clip(-LARGEST, LARGEST)
        known = ~np.isnan(values)
        # Counting from the first reading makes a constant sensor exactly zero.
        values = np.where(known, values - np.take_along_axis(values, known.argmax(0)[None], 0), 0)
        steps[rows[1:]] = np.abs(values[1:] - values[:-1])
        early = known & ((asset.age[rows, ..., None] <= until) | (known.cumsum(0) <= EARLY_READINGS))
        departed[rows] = values - (values * early).cumsum(0) / np.maximum(early.cumsum(0), 1)
    return departed, steps.cumsum(0) / np.maximum((steps > 0).cumsum(0), 1)


def joined_columns(columns: Sequence[NDArray[np.floating]], age: Floats) -> NDArray[np.float32]:
    """The features in `columns`, of which each has the shape of `age`, or one more axis."""
    return np.concatenate([column.reshape(*age.shape, -1) for column in columns], axis=-1, dtype=np.float32)


def in_noise_units(values: Floats, noise: Floats) -> Floats:
    """Zero for a sensor that has not moved yet."""
    limit = LIMIT * noise
    return np.divide(values.clip(-limit, limit), noise, out=np.zeros_like(values), where=noise > 0)


def residuals(asset: Asset, horizon: float) -> Floats:
    """Each reading less the early-life mean in its regime, in units of the sensor's own noise so far."""
    return in_noise_units(*departures(asset, asset.age[0] + EARLY_LIFE * horizon))


def own_past(asset: Asset, horizon: float) -> NDArray[np.float32]:
    """Squashed residuals and age, for models that keep their own memory."""
    age = np.minimum(asset.age, LIMIT * horizon) / horizon
    return np.arcsinh(np.column_stack([residuals(asset, horizon) / 2, age]), dtype=np.float32)
