"""Fleet statistics: each column's mean and deviation in each group of rows, from two secure sums."""

import numpy as np
from numpy.typing import NDArray

from securefed.learning.findings import Findings
from securefed.protocol.learner import Query, Segment, Vector

MAX_ROWS = 2.0**32


class Moments(Findings):
    """Finds the `mean` and `deviation` of all clients' rows, each as an array [groups, columns].

    It sums the values, and then their squares about the shared mean, which no large offset can cancel. It is
    for runs without differential privacy.

    Args:
        values: this client's rows, as [rows, columns]. NaN is a missing value.
        group: each row's group, counted from 0.
        groups: the number of groups, which is the same at every client.
    """

    def __init__(self, values: NDArray[np.float64], group: NDArray[np.int64], groups: int) -> None:
        super().__init__({})
        self._values, self._group, self._groups = values, group, groups

    @property
    def _shape(self) -> tuple[int, int]:
        return self._groups, self._values.shape[1]

    @property
    def _has_means(self) -> bool:
        return "mean" in self._found

    def describe(self) -> Query | None:
        if "deviation" in self._found:
            return None
        cells = self._shape[0] * self._shape[1]
        sums = Segment(cells, 2.0**140, 2.0**-100) if self._has_means else Segment(cells, 2.0**90, 2.0**-80)
        return Query("squares" if self._has_means else "means", (Segment(cells, MAX_ROWS, 1.0), sums))

    def contribute(self) -> Vector:
        groups, columns = self._shape
        counts, sums = np.empty(self._shape), np.empty(self._shape)
        for column in range(columns):
            values = self._values[:, column]
            if self._has_means:
                values = (values - self._found["mean"][self._group, column]) ** 2
            present = ~np.isnan(values)
            counts[:, column] = np.bincount(self._group, present, groups)
            sums[:, column] = np.bincount(self._group, np.where(present, values, 0), groups)
        return np.concatenate([counts.ravel(), sums.ravel()])

    def absorb(self, total: Vector) -> None:
        counts, sums = total.reshape(2, *self._shape)
        means = sums / np.maximum(counts, 1)
        self._found |= {"deviation": np.sqrt(np.maximum(means, 0))} if self._has_means else {"mean": means}

    def progress(self) -> float:
        return len(self._found.keys() & {"mean", "deviation"}) / 2
