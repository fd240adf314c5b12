"""Which of a site's training assets a model does not train on, so that it can be judged on them."""

import hashlib
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan

TRIAL_SHARE = 0.2  # of the assets, which a trial training leaves out
PRIVATE_SHARE = 0.15  # of the assets, which a private run without test files keeps for scoring
ENOUGH_ROWS, ENOUGH_FAILURES = 50_000, 100  # of a site, to score a model on

Mask = NDArray[np.bool_]


def lots_of(plan: Plan, assets: Sequence[Asset]) -> NDArray[np.float64]:
    """A number from 0 to 1 for each asset, which follows from the plan's seed and the asset's name alone."""
    keys = (repr((plan.training.seed, asset.name)).encode() for asset in assets)
    return np.array([int.from_bytes(hashlib.sha256(key).digest()[:6]) / 2**48 for key in keys])


def held_out(plan: Plan, assets: Sequence[Asset]) -> Mask:
    """Which of a site's assets are held out.

    With differential privacy no asset's lot may depend on which others exist, so the draw stands. Otherwise a
    site keeps one asset, and gives up one if it has two.
    """
    lots = lots_of(plan, assets)
    if plan.privacy:
        return lots < PRIVATE_SHARE
    aside = lots < TRIAL_SHARE
    aside[lots.argmin()] = True
    aside[lots.argmax()] = False
    return aside


def folds_of(plan: Plan, client: str, assets: Sequence[Asset], folds: int) -> NDArray[np.intp]:
    """Each asset's fold, counted from 0. It is -1 with differential privacy, and for a run's only asset."""
    if plan.privacy or plan.senders == len(assets) == 1:
        return np.full(len(assets), -1)
    # Each site begins at another fold, so that sites of one asset do not all fall into the same.
    first = next((index for index, member in enumerate(plan.clients) if member.name == client), 0)
    return (first + lots_of(plan, assets).argsort().argsort()) % folds


def enough_to_score(plan: Plan, assets: Sequence[Asset]) -> Mask:
    """The assets in the order of their lots, until they hold enough rows and enough failures."""
    order = lots_of(plan, assets).argsort()
    sites = len(plan.clients) if plan.training.strategy == "central" else 1
    counts = np.array([(len(assets[index]), assets[index].failures) for index in order])
    before = counts.cumsum(axis=0) - counts
    return (before < sites * np.array([ENOUGH_ROWS, ENOUGH_FAILURES])).any(axis=1)[order.argsort()]


def all_but(assets: Sequence[Asset], aside: Mask) -> list[Asset]:
    """The assets that are not set `aside`. If there are none, a stand-in that adds zero to every sum."""
    return list(compress(assets, ~aside)) or [unlabelled(assets[0])]


def unlabelled(like: Asset) -> Asset:
    """Stands for an empty fleet: one row without a reading or a label, which adds zero to every sum."""
    zero, sensors = np.zeros(1), np.full((1, like.sensors.shape[1]), np.nan)
    return Asset("", zero, zero, sensors, np.zeros(1, np.int64), np.full(1, np.nan))
