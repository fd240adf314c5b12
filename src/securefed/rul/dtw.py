"""The imbalanced split of Chan (2021): assets that degrade alike go to the same simulated client."""

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.trainer import Tensors
from securefed.rul.features.fleet_scaled import z_scores
from securefed.rul.features.thesis import WINDOW, thesis_statistics
from securefed.rul.fleet import Asset, Fleet
from securefed.rul.plan import Plan

MAX_ASSETS = 3000  # in one fleet: every pair is compared
MAX_WINDOWS = 50


def dtw_split(plan: Plan, fleet: Fleet, clients: int, random: np.random.Generator) -> list[Fleet]:
    """Clusters of training assets, by average linkage. A test asset joins the one that began most like it."""
    from dtaidistance import dtw_ndim
    from scipy.cluster.hierarchy import cut_tree, linkage

    if clients == 1:
        return [fleet]
    if (assets := len(fleet.train) + len(fleet.test)) > MAX_ASSETS:
        raise InputError(f"the dtw split takes at most {MAX_ASSETS:,} assets a fleet, not {assets:,}")
    statistics = thesis_statistics(plan, fleet.train, None)
    while statistics.describe():
        statistics.absorb(statistics.contribute())
    longest = max(asset.age.max() for asset in fleet.train + fleet.test)
    window = max(WINDOW * plan.data.horizon, longest / MAX_WINDOWS)
    trends = [_trends(asset, statistics.export(), window) for asset in fleet.train]
    distances = dtw_ndim.distance_matrix(trends, compact=True, use_c=True, parallel=False)
    cluster = cut_tree(linkage(np.asarray(distances), "average"), n_clusters=clients)[:, 0]
    parts = [Fleet([], []) for _ in range(clients)]
    for asset, part in zip(fleet.train, cluster, strict=True):
        parts[part].train.append(asset)
    for asset in fleet.test:
        own = _trends(asset, statistics.export(), window)
        nearest = np.argmin([dtw_ndim.distance_fast(own, other[: len(own)]) for other in trends])
        parts[cluster[nearest]].test.append(asset)
    return sorted(parts, key=lambda part: -len(part.train))


def _trends(asset: Asset, fitted: Tensors, window: float) -> NDArray[np.float64]:
    """Each window's slope of a cubic through the whole record. It may look ahead: no model sees it."""
    asset = max(asset.lives, key=len)
    scores, age = z_scores(asset, fitted)[:, fitted["selected"]], asset.age / window
    span = max(age[-1], 1)
    cubic = np.linalg.lstsq(np.vander(age / span, 4), scores)[0]
    return np.diff(np.vander(np.arange(int(span) + 1) / span, 4) @ cubic, axis=0)
