"""Regression trees as plain arrays: what is saved, and all that prediction needs."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.trainer import Tensors

PREFIX = "trees."
PAIRS_A_BLOCK = 2**16  # of a row and a tree


class Ensemble(NamedTuple):
    """The nodes of all trees, numbered so that children come after their parent."""

    roots: NDArray[np.int64]
    feature: NDArray[np.int64]
    threshold: NDArray[np.float64]
    children: NDArray[np.int64]  # [nodes, 2]: up to the threshold, and above it. A leaf names itself twice.
    value: NDArray[np.float64]  # of a leaf. A prediction is the sum over the trees.
    gain: NDArray[np.float64]  # the fall in squared error that a node's split gave

    def tensors(self) -> Tensors:
        """The arrays under the names that they have in a model file."""
        return {PREFIX + name: np.ascontiguousarray(array) for name, array in self._asdict().items()}

    @classmethod
    def found_in(cls, learnt: Tensors) -> Self | None:
        """The trees among a model's `learnt` arrays, or None if it has none."""
        if PREFIX + "roots" not in learnt:
            return None
        ensemble = cls(*(learnt[PREFIX + name] for name in cls._fields))
        nodes = np.arange(len(ensemble.children))[:, None]
        if not ((nodes <= ensemble.children) & (ensemble.children < len(nodes))).all():
            raise InputError("the saved trees are damaged: a node leads to one that does not follow it")
        return ensemble

    def predict(self, rows: NDArray[np.float32]) -> NDArray[np.float64]:
        """The prediction for each of `rows`, which is [rows, features]."""
        blocks = np.array_split(rows, len(rows) * len(self.roots) // PAIRS_A_BLOCK + 1)
        return np.concatenate([self.value[self._leaves(block)].sum(axis=1) for block in blocks])

    def _leaves(self, rows: NDArray[np.float32]) -> NDArray[np.int64]:
        nodes = np.broadcast_to(self.roots, (len(rows), len(self.roots)))
        starts = rows.shape[1] * np.arange(len(rows))[:, None]
        while True:
            above = rows.take(starts + self.feature.take(nodes)) > self.threshold.take(nodes)
            parents, nodes = nodes, self.children.take(2 * nodes + above)
            if np.array_equal(nodes, parents):
                return nodes

    def importance(self, width: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """For each of `width` features, its share of all gain and the number of splits on it."""
        splits = self.children[:, 0] != self.children[:, 1]
        gain = np.bincount(self.feature[splits], self.gain[splits], width)
        return gain / (gain.sum() or 1), np.bincount(self.feature[splits], minlength=width)
