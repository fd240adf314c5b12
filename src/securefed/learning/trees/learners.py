"""What a client sends for a level of a tree, with and without differential privacy."""

import math

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.clipping import ClippedSums
from securefed.learning.settings import Privacy, TreeSettings
from securefed.learning.trainer import Staged, Trainer
from securefed.learning.trees.bins import MAX_ROWS, Quantiles, private_quantiles
from securefed.learning.trees.boosting import Boosting, LabelledRows
from securefed.protocol.learner import Query, Segment, Vector

MAX_TREES, MAX_VALUES = 5000, 2**23
GRID = 2.0**-16  # of a row's residual
BLOCK_ROWS = 2**12  # fits the processor's cache
LEAF_ROWS = 20
PRIOR_ROWS = 1.0
BINS_SHARE = 0.1  # of the privacy budget
BINS_CLIP = 0.5
COUNT_WEIGHT = 0.1  # beside a residual, in an asset's clipped vector
PRIOR_NOISE = 0.6  # a private leaf's prior, in deviations of the noise in its node's weight


class ExactBoosting(Boosting):
    """Residuals are rounded row by row, so every sum is exact and it cannot matter who holds which row.

    If all clients are in every sum, a second child's histogram is its parent's less its sibling's.
    """

    _restraint = LEAF_ROWS, PRIOR_ROWS

    def __init__(
        self, rows: LabelledRows, edges: NDArray[np.float32], settings: TreeSettings, *, subtract: bool
    ) -> None:
        super().__init__(rows, edges, settings)
        self._subtract = subtract

    @property
    def _halved(self) -> bool:
        return self._subtract and self.level > 0

    @property
    def _size(self) -> int:
        nodes = 2 ** (self.level - 1) if self._halved else 2**self.level
        return nodes * self.width * self.settings.bins

    def _query(self) -> Query:
        return Query("histogram", (Segment(self._size, MAX_ROWS, GRID), Segment(self._size, MAX_ROWS, 1.0)))

    def contribute(self) -> Vector:
        rows = np.flatnonzero(self.nodes & 1 == 0) if self._halved else self.numbers
        histograms = np.zeros((2, self._size))
        for start in range(0, len(rows), BLOCK_ROWS):
            block = rows[start : start + BLOCK_ROWS]
            # One pass gives both sums: a block's count stays exact in the bits above its residuals.
            packed = np.rint(self.residuals.take(block) / GRID) * GRID + 4 * BLOCK_ROWS
            nodes = self.nodes.take(block)
            cells = self.cells(block, nodes >> 1 if self._halved else nodes)
            sums = np.bincount(cells.ravel(), packed.repeat(self.width), self._size)
            counts = np.rint(sums / (4 * BLOCK_ROWS))
            histograms[0] += sums - counts * (4 * BLOCK_ROWS)
            histograms[1] += counts
        return histograms.ravel()

    def _histograms(self, total: Vector) -> Vector:
        histograms = total.reshape(2, -1, self.width, self.settings.bins)
        if self._halved:
            pairs = np.stack([histograms, self._found["parents"] - histograms], axis=2)
            histograms = pairs.reshape(2, -1, self.width, self.settings.bins)
        self._found["parents"] = histograms
        return histograms


class PrivateBoosting(Boosting):
    """Each asset's histograms for all nodes of a level are clipped as one vector, and each level is charged.

    Clipping scales an asset's residuals and counts alike, so a leaf is still a weighted mean of residuals.
    """

    def __init__(
        self, rows: LabelledRows, edges: NDArray[np.float32], settings: TreeSettings, sums: ClippedSums
    ) -> None:
        super().__init__(rows, edges, settings)
        self._sums = sums
        # The deviation in one entry of a total. Its floor keeps a run without noise from dividing by 0.
        self._noise = sums.clip * max(sums.charge.noise_multiplier, 0.01) * sums.budget.noise_factor

    @property
    def _restraint(self) -> tuple[float, float]:
        return 0.0, PRIOR_NOISE * self._noise / COUNT_WEIGHT * math.sqrt(self.settings.bins)

    @property
    def _size(self) -> int:
        return 2**self.level * self.width * self.settings.bins

    def _query(self) -> Query:
        return self._sums.query("histogram", 2 * self._size)

    def contribute(self) -> Vector:
        scale = self.width**-0.5
        weights = [scale * self.residuals[:, None], scale * COUNT_WEIGHT]
        return self._sums.histograms(self.cells(self.numbers, self.nodes), self._size, weights)

    def _histograms(self, total: Vector) -> Vector:
        histograms = total.reshape(2, -1, self.width, self.settings.bins).copy()
        histograms[1] /= COUNT_WEIGHT
        # A node's true totals are the same under every feature, so their mean is the better estimate.
        totals = histograms.cumsum(axis=-1)[..., -1:]
        return histograms + (totals.cumsum(axis=2)[:, :, -1:] / self.width - totals) / self.settings.bins


def check_tree_settings(settings: TreeSettings, privacy: Privacy | None, features: int) -> None:
    """Refuse settings that trees cannot follow."""
    if settings.validation or settings.average:
        raise InputError("boosting keeps all of its trees: leave out validation and average")
    if privacy and (privacy.sampling_rate < 1 or privacy.local_steps > 1):
        raise InputError(
            "private trees use every asset in every sum: leave out sampling_rate and local_steps"
        )
    if settings.rounds > MAX_TREES:
        raise InputError(f"rounds is the number of trees, which is at most {MAX_TREES:,}")
    if 2**settings.depth * settings.bins * features * settings.feature_share > MAX_VALUES:
        raise InputError(
            f"a level's sum would pass {MAX_VALUES:,} values: lower depth, bins or feature_share"
        )


def tree_learner(
    rows: LabelledRows, settings: TreeSettings, budget: Budget | None, *, subtract: bool = True
) -> Trainer:
    """A learner that finds the bins of `rows` and then grows the trees, privately if there is a `budget`.

    `subtract` says that the same clients are in every sum, which halves most sums without privacy.
    """
    if budget is None:
        if len(rows.features) > MAX_ROWS:
            raise InputError(f"trees take at most {MAX_ROWS:,} rows from a client: lower training.rows")
        return Staged(
            Quantiles(rows.features, settings.bins),
            lambda found: ExactBoosting(rows, found["edges"], settings, subtract=subtract),
        )
    bins = ClippedSums(budget, budget.share_charge(BINS_SHARE), BINS_CLIP, rows.lengths)
    charge = budget.share_charge(1 - BINS_SHARE, settings.rounds * settings.depth)
    levels = ClippedSums(budget, charge, budget.privacy.clip, rows.lengths)
    return Staged(
        private_quantiles(rows.features, settings.bins, bins),
        lambda found: PrivateBoosting(rows, found["edges"], settings, levels),
    )
