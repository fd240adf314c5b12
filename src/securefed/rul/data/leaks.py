"""Features that give the label away. A model would learn them and nothing else, and fail in service."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset

ASSETS = 30  # those that are looked at
CERTAIN = 0.99999  # a correlation that no sensor reaches


def leaking_features(assets: Sequence[Asset]) -> dict[int, str]:
    """The index of each feature that is a label in other units, and what label it is."""
    by_life = {asset.life: asset for asset in assets if asset.failed and len(asset) > 4}
    failed = list(by_life.values())[:ASSETS]
    if len(failed) < 3:
        return {}
    found: dict[int, str] = {}
    whole = [np.linspace(0, len(asset) - 1, 20).astype(int) for asset in failed]
    last = [np.arange(-5, 0)] * len(failed)  # where a capped label still counts down
    for picks in (whole, last):
        sensors = np.concatenate([asset.sensors[rows] for asset, rows in zip(failed, picks, strict=True)])
        age = np.concatenate([asset.age[rows] for asset, rows in zip(failed, picks, strict=True)])
        life = np.repeat([asset.life for asset in failed], len(picks[0]))
        labels = {"the remaining life": life - age, "the share of life that is used": age / life}
        if len(failed) >= 8:
            labels["the length of life"] = life
        for what, label in labels.items():
            # Where all lives are nearly equal, an honest clock follows the label too.
            if _correlation(age[:, None], label)[0] < 0.999:
                found |= dict.fromkeys(np.flatnonzero(_correlation(sensors, label) > CERTAIN).tolist(), what)
    return found


def _correlation(columns: NDArray[np.float64], label: NDArray[np.float64]) -> NDArray[np.float64]:
    columns, label = columns - columns.mean(axis=0), label - label.mean()
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.abs(label @ columns) / np.linalg.norm(columns, axis=0) / np.linalg.norm(label))
