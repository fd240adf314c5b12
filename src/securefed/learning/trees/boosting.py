"""Gradient boosting under squared error, with one secure sum for each level of each tree.

Every client picks the splits for itself, from the total. It uses only arithmetic that IEEE 754 fixes to the
last bit, in a fixed order, so that clients on different hardware grow the same trees.
"""

import hashlib
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from securefed.learning.findings import Findings
from securefed.learning.settings import TreeSettings
from securefed.learning.trainer import Tensors
from securefed.learning.trees.ensemble import Ensemble
from securefed.protocol.learner import Query, Vector

START = 0.5  # the prediction before the first tree


class LabelledRows(NamedTuple):
    """One client's rows, asset after asset. Any answer from `lowest` to `highest` (0 to 1) is right."""

    features: NDArray[np.float32]
    lowest: Vector
    highest: Vector
    lengths: NDArray[np.intp]  # of each asset


class Boosting(Findings, ABC):
    """Grows trees on a client's `rows`, whose features are binned at `edges`: [features, bins - 1].

    Trees are complete, with node i above 2i + 1 and 2i + 2. A node that does not split sends all rows to the
    first of them, so that neither the size nor the number of the sums depends on the data.
    """

    nodes: NDArray[np.intp]  # where each row is, counted within the level

    def __init__(self, rows: LabelledRows, edges: NDArray[np.float32], settings: TreeSettings) -> None:
        self.rows, self.settings, self._edges = rows, settings, edges
        self.width = max(1, round(settings.feature_share * len(edges)))  # the features that one tree may use
        codes = [own.searchsorted(x) for own, x in zip(edges, rows.features.T, strict=True)]
        self._codes = np.array(codes, np.uint8)
        inner = (settings.rounds, 2**settings.depth - 1)
        self._found = {
            "sums": np.zeros(1, np.int64),
            "feature": np.zeros(inner, np.int64),
            "bin": np.full(inner, settings.bins - 1, np.uint8),  # the last one to go to the first child
            "gain": np.zeros(inner),
            "leaves": np.zeros((settings.rounds, 2**settings.depth)),
            "loss": np.full(settings.rounds, np.nan),
        }
        self._replay()

    @abstractmethod
    def _query(self) -> Query: ...

    @abstractmethod
    def contribute(self) -> Vector:
        """This client's histograms of residuals and of rows, for the current level."""

    @abstractmethod
    def _histograms(self, total: Vector) -> Vector:
        """The level's residuals and weights of rows, as [2, nodes, features, bins]."""

    @property
    @abstractmethod
    def _restraint(self) -> tuple[float, float]:
        """The least weight of a leaf, and the weight of the zero residual that it starts with."""

    def describe(self) -> Query | None:
        return self._query() if self.tree < self.settings.rounds else None

    def absorb(self, total: Vector) -> None:
        self._split(self._histograms(total))
        self._found["sums"] += 1
        self._descend()
        if not self.level:
            self._found["loss"][self.tree - 1] = np.square(self.residuals).sum() / max(len(self.nodes), 1)
            self._choose_features()

    def cells(self, rows: NDArray[np.intp], nodes: NDArray[np.intp]) -> NDArray[np.intp]:
        """Where these rows, which are in these nodes, fall in a histogram of [nodes, features, bins]."""
        return self._cells.take(rows, axis=0) + (nodes * (self.width * self.settings.bins))[:, None]

    def _split(self, histograms: Vector) -> None:
        least, prior = self._restraint
        left = histograms.cumsum(axis=-1)
        whole = left[..., -1:]
        sides = np.stack([left, whole - left])
        weights = np.maximum(sides[:, 1], 0) + prior
        # Measured from the node's own mean, so that the prior does not make a split look like a loss.
        mean = whole[0] / (np.maximum(whole[1], 0) + prior)
        excess = sides[:, 0] - mean * sides[:, 1]
        scores = excess * excess / weights
        allowed = np.minimum(sides[0, 1], sides[1, 1]) >= least
        allowed[..., -1] = False  # a cut after the last bin is no split
        gains = np.where(allowed, scores[0] + scores[1], 0).reshape(len(mean), -1)
        nodes, best = np.arange(len(gains)), gains.argmax(axis=1)
        gain = gains[nodes, best]
        column, cut = np.divmod(np.where(gain > 0, best, self.settings.bins - 1), self.settings.bins)
        places = self.tree, nodes + len(nodes) - 1
        self._found["feature"][places], self._found["bin"][places] = self._features[column], cut
        self._found["gain"][places] = gain
        if self.level == self.settings.depth - 1:
            sums = sides[:, 0, nodes, column, cut].T.ravel()
            weights = weights[:, nodes, column, cut].T.ravel()
            # The first tree also takes the whole step from START to the mean.
            shift = 0.0 if self.tree else sums.cumsum()[-1] / weights.cumsum()[-1]
            self._found["leaves"][self.tree] = shift + self.settings.learning_rate * (sums / weights - shift)

    def _descend(self) -> None:
        """Move each row down through this level's splits, and from a leaf to the root of the next tree."""
        places = self.nodes + (2**self.level - 1)
        feature, cut = self._found["feature"][self.tree], self._found["bin"][self.tree]
        codes = self._codes.take((feature * len(places)).take(places) + self.numbers)
        self.nodes = 2 * self.nodes + (codes > cut.take(places))
        self.level += 1
        if self.level == self.settings.depth:
            self._predictions += self._found["leaves"][self.tree].take(self.nodes)
            self.tree += 1
            self._start_tree()

    def _start_tree(self) -> None:
        self.level, self.nodes = 0, np.zeros_like(self.numbers)
        nearest = np.minimum(np.maximum(self._predictions, self.rows.lowest), self.rows.highest)
        # The limit makes this Huber's loss, for the rare prediction that strays outside 0 to 1.
        self.residuals = np.clip(nearest - self._predictions, -1, 1)

    def _choose_features(self) -> None:
        """A public draw, from a hash since NumPy's generators may change between its versions."""
        stream = hashlib.shake_128(f"{self.settings.seed} {self.tree}".encode()).digest(4 * len(self._edges))
        self._features = np.sort(np.frombuffer(stream, "<u4").argsort(kind="stable")[: self.width])
        offsets = self.settings.bins * np.arange(self.width, dtype=np.int32)
        self._cells = np.add(self._codes[self._features].T, offsets, order="C")

    def _replay(self) -> None:
        """Rows' predictions and nodes follow from the splits so far, so they need not be saved."""
        self.tree, self.numbers = 0, np.arange(len(self.rows.features))
        self._predictions = np.full(len(self.numbers), START)
        self._start_tree()
        for _ in range(self._found["sums"][0]):
            self._descend()
        self._choose_features()

    def restore(self, state: bytes) -> None:
        super().restore(state)
        self._replay()

    def progress(self) -> float:
        return self.tree / self.settings.rounds

    def export(self) -> Tensors:
        feature, cut, gain, leaves = (self._found[name] for name in ("feature", "bin", "gain", "leaves"))
        trees, inner = feature.shape
        roots = (2 * inner + 1) * np.arange(trees)
        first = roots[:, None] + 2 * np.arange(inner) + 1
        ends = roots[:, None] + np.arange(inner, 2 * inner + 1)
        children = np.hstack([np.stack([first, first + (gain > 0)], -1), np.stack([ends, ends], -1)])
        threshold = self._edges[feature, np.minimum(cut, self.settings.bins - 2)].astype(np.float64)
        value = np.pad(leaves, ((0, 0), (inner, 0)))
        value[0, inner:] += START
        feature, threshold, gain = (
            np.pad(x, ((0, 0), (0, inner + 1))).ravel() for x in (feature, threshold, gain)
        )
        return Ensemble(roots, feature, threshold, children.reshape(-1, 2), value.ravel(), gain).tensors()

    def curves(self) -> dict[str, list[float]]:
        return {"training": self._found["loss"].tolist()}
