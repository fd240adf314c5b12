"""Bin edges at the quantiles of all clients' rows, as `edges`: [features, bins - 1]."""

import numpy as np
from numpy.typing import NDArray

from securefed.learning.clipping import ClippedSums
from securefed.learning.findings import Findings, OneSum
from securefed.learning.trainer import Tensors
from securefed.protocol.learner import Query, Segment, Vector

MAX_ROWS = 2**24  # at one client
SUMS, BITS_A_SUM = 5, 4
# Under differential privacy one histogram must do. Its cells suit features whose size is about 1.
PUBLIC_EDGES = np.array([-6, -3, -2, -1.5, -1, -0.5, -0.2, -0.01, 0.01, 0.2, 0.5, 1, 1.5, 2, 3, 6])


def _floats(keys: NDArray[np.int64]) -> NDArray[np.float32]:
    """The floats, numbered in their order from 0 to 2^32."""
    offsets = keys - 2**31
    return np.copysign(np.abs(offsets).astype(np.uint32).view(np.float32), offsets).astype(np.float32)


def _stride(sum_index: int) -> int:
    return 2 ** (32 - BITS_A_SUM * (sum_index + 1))


class Quantiles(Findings):
    """Finds the edges of `bins` bins for each column of `features`, which is [rows, features].

    Each sum settles four more leading bits of every edge, by counting the rows below each of the possible
    continuations. That needs no range, and the edges depend on the pooled rows alone. It stops at three
    digits, so that an edge is no copy of somebody's value.
    """

    def __init__(self, features: NDArray[np.float32], bins: int) -> None:
        self._sorted = np.sort(np.ascontiguousarray(features.T))
        self._levels = np.arange(1, bins) / bins
        # Each edge lies a little above `low`, and `done` counts the sums.
        super().__init__({"low": np.zeros((features.shape[1], bins - 1), np.int64), "done": np.array([0])})

    @property
    def _done(self) -> int:
        return int(self._found["done"][0])

    def describe(self) -> Query | None:
        length = self._found["low"].size * (2**BITS_A_SUM - 1) + 1
        return Query("bins", (Segment(length, MAX_ROWS, 1.0),)) if self._done < SUMS else None

    def contribute(self) -> Vector:
        probes = _floats(self._found["low"][..., None] + _stride(self._done) * np.arange(1, 2**BITS_A_SUM))
        below = [column.searchsorted(own, "right") for column, own in zip(self._sorted, probes, strict=True)]
        return np.append(below, self._sorted.shape[1]).astype(np.float64)

    def absorb(self, total: Vector) -> None:
        too_low = total[:-1].reshape(*self._found["low"].shape, -1) < total[-1] * self._levels[:, None]
        self._found["low"] += _stride(self._done) * too_low.sum(axis=-1)
        self._found["done"] += 1

    def progress(self) -> float:
        return self._done / SUMS

    def export(self) -> Tensors:
        # Sorting matters only if the sums came from different clients.
        return {"edges": np.sort(_floats(self._found["low"] + _stride(SUMS - 1)))}


def private_quantiles(features: NDArray[np.float32], bins: int, sums: ClippedSums) -> OneSum:
    """A learner that reads the edges of `bins` bins off one noisy histogram of each of the `features`."""
    width, cells = features.shape[1], len(PUBLIC_EDGES) - 1
    places = PUBLIC_EDGES[1:-1].searchsorted(features) + cells * np.arange(width)

    def conclude(total: Vector) -> Tensors:
        counts = total.reshape(width, cells)
        # Every feature has the same true total. Levelling them takes out the noise that a sum gathers.
        totals = counts.cumsum(axis=1)[:, -1]
        whole = max(totals.cumsum()[-1] / width, sums.clip)
        below = (counts + (whole - totals[:, None]) / cells).cumsum(axis=1) / whole
        below = np.sort(np.clip(np.column_stack([np.zeros(width), below]), 0, 1))
        edges = [np.interp(np.arange(1, bins) / bins, own, PUBLIC_EDGES) for own in below]
        # A coarse grid keeps clients on different hardware in agreement.
        return {"edges": (np.rint(np.array(edges) * 2**5) / 2**5).astype(np.float32)}

    vector = sums.histograms(places, width * cells, [width**-0.5])
    return OneSum(sums.query("bins", width * cells), vector, conclude)
