"""Many short lives side by side, since their features cost little beside the calls that compute them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.rul.features.readings import Steady, steadied
from securefed.rul.fleet import Asset

LONGEST = 256  # rows of a life that gains from a batch
VALUES_A_BATCH = 2**17


def in_batches(
    compute: Callable[[Asset], NDArray[np.float32]], lives: Sequence[Asset], horizon: float
) -> list[NDArray[np.float32]]:
    """What `compute` gives for each of the `lives`, but for rounding.

    It must be causal, and take a `Steady` whose arrays have the lives along their second axis.
    """
    found, steady, by_length = {}, {}, defaultdict(list)
    for index, life in enumerate(lives):
        own, rows = steadied(life, horizon)
        if len(own) > LONGEST or (own.regime != own.regime[0]).any():
            found[index] = compute(own)[rows]
        else:
            steady[index] = own, rows
            by_length[-(-len(own) // 8) * 8].append(index)
    for length, indices in by_length.items():
        size = max(1, VALUES_A_BATCH // (length * max(lives[0].sensors.shape[1], 1)))
        for start in range(0, len(indices), size):
            chosen = indices[start : start + size]
            features = compute(_side_by_side([steady[index][0] for index in chosen], length))
            found |= {index: features[steady[index][1], place] for place, index in enumerate(chosen)}
    return [found[index] for index in range(len(lives))]


def _side_by_side(lives: Sequence[Steady], length: int) -> Steady:
    """Each life is filled up to `length` rows with its last one."""
    lengths = np.array([len(life) for life in lives])
    rows = lengths.cumsum() - lengths + np.minimum(np.arange(length)[:, None], lengths - 1)
    age, sensors, regime = (
        np.concatenate([getattr(life, name) for life in lives])[rows] for name in ("age", "sensors", "regime")
    )
    return Steady("", age, age, sensors, regime, age)
