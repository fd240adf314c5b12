"""Medians of numbers of any size, from a few secure sums of histograms that zoom in on them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from securefed.learning.budget import Budget
from securefed.learning.findings import Findings
from securefed.learning.trainer import Tensors
from securefed.protocol.learner import Query, Segment, Vector

MAX_VOTES = 2.0**27
ZOOM = 3  # cells of one histogram are the range of the next
SIGNIFICANT = 4.5  # deviations of the noise by which a run of cells must stand out


@dataclass(frozen=True)
class Votes:
    """A client's numbers.

    Args:
        values: as [rows, columns]. NaN is no vote.
        group: each row's group, counted from 0. An asset has at most one row in a group.
        asset: each row's asset, counted from 0.
        groups: the number of groups, which is the same at every client.
    """

    values: NDArray[np.float64]
    group: NDArray[np.intp]
    asset: NDArray[np.intp]
    groups: int


@dataclass(frozen=True)
class Search:
    """`sums` histograms of `cells` each. The first spans from -`reach` to `reach`.

    Noise hides votes that are spread over many cells, so a private search takes one sum, with cells about as
    wide as the votes lie apart.
    """

    reach: float
    cells: int
    sums: int = 1

    @property
    def widths(self) -> NDArray[np.int64]:
        """The width of a cell in each histogram, in cells of the last one."""
        return (self.cells // ZOOM) ** np.arange(self.sums, dtype=np.int64)[::-1]

    @property
    def resolution(self) -> float:
        """The width of a cell in the last histogram."""
        return 2 * self.reach / (self.cells * int(self.widths[0]))


class Medians(Findings):
    """Finds the median of all clients' `votes` in each group and column, or NaN where there are none.

    Under differential privacy each unit's votes have a norm of 1 together, and the median is that of the run
    of cells that stands out most from the noise.

    Args:
        name: labels the sums, and the result as an array [groups, columns].
        search: the histograms.
        budget: the run's privacy budget, of which the sums spend `share` together. Its cohorts must each
            take every sum, as in `OverAllCohorts`.
    """

    def __init__(
        self, name: str, votes: Votes, search: Search, budget: Budget | None = None, share: float = 0.0
    ) -> None:
        shape = (votes.groups, votes.values.shape[1])
        start, depth = np.zeros((2, math.prod(shape)), np.int64)
        medians, done = np.full(shape, np.nan), np.zeros(1, np.int64)
        super().__init__({"start": start, "depth": depth, "medians": medians, "done": done})
        self._name, self._search, self._budget, self._noise = name, search, budget, 0.0
        rows, columns = np.nonzero(~np.isnan(votes.values))
        self._histogram, self._asset = votes.group[rows] * shape[1] + columns, votes.asset[rows]
        # A vote's place is a whole number, so that replicas on any hardware zoom in alike.
        values = votes.values[rows, columns].clip(-search.reach, search.reach)
        self._place = ((values + search.reach) / search.resolution).astype(np.int64)
        length = shape[0] * shape[1] * search.cells
        self._query = Query(name, (Segment(length, MAX_VOTES, 1.0),))
        if budget:
            charge = budget.share_charge(share, search.sums * budget.cohorts)
            self._query = budget.query(name, length, charge, 1.0)
            self._noise = charge.noise_multiplier * budget.noise_factor * math.sqrt(budget.cohorts)

    @property
    def _done(self) -> int:
        return int(self._found["done"][0])

    def describe(self) -> Query | None:
        return self._query if self._done < self._search.sums else None

    def contribute(self) -> Vector:
        start, depth = (self._found[name][self._histogram] for name in ("start", "depth"))
        cell = (self._place - start) // self._search.widths[depth]
        entries = self._histogram * self._search.cells + cell.clip(0, self._search.cells - 1)
        if self._budget and self._budget.privacy.unit == "asset":
            weights = np.bincount(self._asset)[self._asset] ** -0.5
            return np.bincount(entries, weights, self._query.length).astype(np.float64)
        counts = np.bincount(entries, minlength=self._query.length).astype(np.float64)
        return counts / max(float(np.linalg.norm(counts)), 1) if self._budget else counts

    def absorb(self, total: Vector) -> None:
        search, found = self._search, self._found
        counts = total.reshape(-1, search.cells)
        if self._noise:
            counts = _clearest_run(counts, self._noise)
        # A histogram whose voters have all dropped out of this sum stays as it is.
        (own,) = np.nonzero(counts.sum(axis=1) > 0)
        so_far = counts[own].cumsum(axis=1)
        half, width = so_far[:, -1] / 2, search.widths[found["depth"][own]]
        cell = (so_far >= half[:, None]).argmax(axis=1)
        within = 1 - (so_far[np.arange(len(own)), cell] - half) / counts[own, cell]
        edge = found["start"][own] + cell * width
        found["medians"].flat[own] = (edge + within * width) * search.resolution - search.reach
        found["start"][own] = edge - width
        found["depth"][own] += 1
        found["done"] += 1

    def progress(self) -> float:
        return self._done / self._search.sums

    def export(self) -> Tensors:
        return {} if self.describe() else {self._name: self._found["medians"]}


def _clearest_run(counts: Vector, noise: float) -> Vector:
    """Of each noisy histogram only the run of cells that stands out most, and nothing if none does.

    The two end cells are left out, since they hold all that lies beyond.
    """
    cells = counts.shape[1]
    so_far = counts[:, :-1].cumsum(axis=1)
    best, first, last = np.full(len(counts), SIGNIFICANT * noise), *np.zeros((2, len(counts)), np.intp)
    for width in sorted({round(1.5**power) for power in range(int(math.log(cells / 2, 1.5)))}):
        scores = (so_far[:, width:] - so_far[:, :-width]) / math.sqrt(width)
        better = scores.max(axis=1) > best
        best[better], first[better] = scores.max(axis=1)[better], scores.argmax(axis=1)[better] + 1
        last[better] = first[better] + width
    return np.where((np.arange(cells) >= first[:, None]) & (np.arange(cells) < last[:, None]), counts, 0)
