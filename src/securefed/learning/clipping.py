"""Statistics under differential privacy: sums of one clipped vector for each unit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from securefed.dp.events import Gaussian
from securefed.learning.budget import Budget
from securefed.protocol.learner import Query, Vector

VALUES_A_BLOCK = 2**20


def clip_factors(norms: NDArray[np.float64], clip: float) -> NDArray[np.float64]:
    """The factor, at most 1, that brings each vector with one of these `norms` within the norm `clip`."""
    return clip / np.maximum(norms, clip)


def clipped(move: Vector, clip: float) -> Vector:
    """A client's whole `move`, brought within the norm `clip` in place. Without a finite norm it is zero."""
    with np.errstate(over="ignore"):
        norm = float(np.linalg.norm(move))
    if not np.isfinite(norm):
        return np.zeros_like(move)
    move *= clip / max(norm, clip)
    return np.clip(move, -clip, clip, out=move)


@dataclass(frozen=True)
class ClippedSums:
    """Noisy sums of one clipped vector for each unit, which is an asset or a whole client.

    Args:
        budget: the run's privacy budget.
        charge: what each sum costs.
        clip: the largest L2 norm of one unit's vector.
        lengths: the number of rows of each of this client's assets.
    """

    budget: Budget
    charge: Gaussian
    clip: float
    lengths: NDArray[np.intp]

    def query(self, label: str, length: int) -> Query:
        """The description of one such sum, of `length` entries."""
        return self.budget.query(label, length, self.charge, self.clip)

    def histograms(
        self, cells: NDArray[np.intp], size: int, weights: Sequence[NDArray[np.floating] | float]
    ) -> Vector:
        """For each of `weights`, a histogram with `size` cells. A row adds to all its `cells`.

        A unit's histograms are means over its rows, and are clipped together: its rows fall in many cells,
        so no cell is a release of its own.
        """
        lengths = self.lengths if self.budget.privacy.unit == "asset" else self.lengths.sum(keepdims=True)
        edges, total = np.append(0, np.cumsum(lengths)), np.zeros(len(weights) * size)
        spread = [np.broadcast_to(weight, cells.shape) for weight in weights]
        block = max(1, VALUES_A_BLOCK // size)
        for first in range(0, len(lengths), block):
            own = lengths[first : first + block]
            rows = slice(edges[first], edges[first + len(own)])
            places = (cells[rows] + size * np.arange(len(own)).repeat(own)[:, None]).ravel()
            sums = [np.bincount(places, weight[rows].ravel(), len(own) * size) for weight in spread]
            vectors = np.hstack([part.reshape(-1, size) for part in sums]) / np.maximum(own, 1)[:, None]
            norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
            finite = np.isfinite(norms)
            total += clip_factors(norms[finite], self.clip) @ vectors[finite]
        return total
