"""The features of Chan (2021), made causal: the mean and slope of a cubic through each trending sensor."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.learning.budget import Budget
from securefed.learning.clipping import ClippedSums
from securefed.learning.findings import OneSum
from securefed.learning.trainer import Staged, Tensors, Trainer
from securefed.protocol.learner import Query, Segment, Vector
from securefed.rul.features.fleet_scaled import fleet_moments, z_scores
from securefed.rul.features.own_past import residuals
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

WINDOW = 20 / 130  # in horizons: the thesis's 20 cycles, on turbofan
TREND_ROWS = 128  # of one asset, for Mann-Kendall, whose cost is their square
STRONG_TREND = 0.65  # as a share of the strongest
SELECTION_SHARE = 0.05  # of the privacy budget
STIFFNESS = 1e-3
OWN_SCALE, OWN_LIMIT = 2.0, 16.0


def kendall_tau(asset: Asset) -> Vector:
    """Each sensor's Mann-Kendall statistic over pairs of rows in one regime, scaled to lie from -1 to 1."""
    rows = asset.spread(TREND_ROWS)
    regime, sensors = asset.regime[rows], asset.sensors[rows]
    earlier, later = np.nonzero(np.triu(regime[:, None] == regime, 1))
    first, second = sensors[earlier], sensors[later]
    return ((second > first).sum(axis=0) - (second < first).sum(axis=0)) / max(len(earlier), 1)


def _select(taus: Vector) -> Tensors:
    return {"selected": np.abs(taus) >= STRONG_TREND * np.abs(taus).max()}


def thesis_statistics(plan: Plan, assets: Sequence[Asset], budget: Budget | None) -> Trainer:
    """Sensor selection, and without differential privacy the fleets' means and deviations."""
    taus = np.array([np.mean(list(map(kendall_tau, asset.lives)), axis=0) for asset in assets])
    width = taus.shape[1]
    if budget:
        charge = budget.share_charge(SELECTION_SHARE)
        sums = ClippedSums(budget, charge, math.sqrt(width) / 4, np.ones(len(assets), np.intp))
        vector = sums.histograms(np.broadcast_to(np.arange(width), taus.shape), width, [taus])
        return OneSum(sums.query("trends", width), vector, _select)
    # Rounding each asset's value makes the total the same however the assets are shared out.
    query, vector = (
        Query("trends", (Segment(width, 2.0**27, 2.0**-20),)),
        np.rint(taus * 2**20).sum(0) / 2**20,
    )
    return Staged(fleet_moments(plan, assets), lambda _: OneSum(query, vector, _select))


def cubic_windows(values: NDArray[np.float64], age: Vector) -> NDArray[np.float64]:
    """At each row, fit a cubic to the rows so far, and give its mean and its slope over the last window.

    `age` is in windows, and so are the slopes. The result is [rows, 2, columns].
    """
    # Time is measured as a share of the age so far, which keeps each row's equations well conditioned.
    span = np.maximum(age, 1)[:, None]
    powers, scales = age[:, None] ** np.arange(7), span ** np.arange(7)
    degrees = np.arange(4)
    normal = (powers.cumsum(axis=0) / scales)[:, degrees[:, None] + degrees]
    # A little stiffness keeps the first rows, which are too few for a cubic, from swinging it.
    normal += STIFFNESS * np.diag(degrees > 0) * np.where(age < 1, 1e3, 1)[:, None, None]
    moments = (powers[:, :4, None] * values[:, None]).cumsum(axis=0) / scales[:, :4, None]
    # Three Gauss-Legendre points give both integrals over the window exactly.
    points, weights = np.polynomial.legendre.leggauss(3)
    at_points = (1 + (points - 1) / 2 / span)[..., None] ** degrees
    readout = np.stack([weights / 2, 3 * weights * points]) @ at_points
    return np.linalg.solve(normal, readout.swapaxes(1, 2)).swapaxes(1, 2) @ moments


def thesis(plan: Plan, fitted: Tensors, asset: Asset) -> NDArray[np.float32]:
    """Sensors that were not selected give zeros, since the number of columns shows in message sizes."""
    if plan.privacy:
        # A noisy mean needs a public range for each sensor, which plans do not have.
        scores = np.clip(residuals(asset, plan.data.horizon), -OWN_LIMIT, OWN_LIMIT) / OWN_SCALE
    else:
        scores = z_scores(asset, fitted)
    age = np.clip(np.nan_to_num((asset.age - asset.age[0]) / (WINDOW * plan.data.horizon)), 0, 1e12)
    windows = cubic_windows(scores * fitted["selected"], age)
    # A first row's slope is float error about zero, on which a tree could otherwise split.
    return windows.reshape(len(asset), -1).round(6).astype(np.float32)


def thesis_names(sensors: tuple[str, ...]) -> list[str]:
    return [f"{sensor} {kind}" for kind in ("mean", "slope") for sensor in sensors]
