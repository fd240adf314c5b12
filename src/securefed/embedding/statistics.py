"""Counts, means and histograms over all members' assets, in one secure sum."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.identity import Identity
from securefed.crypto.keys import checksum
from securefed.dp.ledger import Ledger
from securefed.embedding.agreement import Agreement
from securefed.embedding.configurations import StatisticsConfiguration
from securefed.embedding.member import Member, settings_of
from securefed.embedding.named_arrays import as_numpy
from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.findings import OneSum
from securefed.learning.task import Task
from securefed.protocol.learner import Query, Segment, Vector

LARGEST_VALUE = 1e30


@dataclass(frozen=True)
class Statistics:
    """What the members' assets have in common. With epsilon, every figure has noise.

    Args:
        count: the number of assets.
        means: each column's mean, over the assets that have a value.
        histograms: for each column, the number of assets in each bin.
    """

    count: float
    means: dict[str, float]
    histograms: dict[str, Vector]


@dataclass(frozen=True, eq=False)
class StatisticsTask(Task[StatisticsConfiguration, int, Statistics]):
    """Sums up the `columns`, which have one value for each asset.

    An asset's vector has a 1, for each mean a 1 and its value, and for each histogram a 1 in its bin.
    """

    columns: Mapping[str, Vector]

    def __post_init__(self) -> None:
        if self.assets:  # A member may have none.
            super().__post_init__()

    def _build_learner(self, budget: Budget | None) -> OneSum:
        agreed, vector = self.configuration, np.concatenate([[float(len(self.assets))], *self._sums()])
        query = Query("statistics", (Segment(len(vector), 2.0**140, 2.0**-80),))
        if budget:
            # No entry exceeds 1, so no asset's vector is longer than this.
            clip = math.sqrt(1 + 2 * len(agreed.means) + len(agreed.histograms))
            query = budget.query(query.label, len(vector), budget.share_charge(1.0), clip)
            vector /= max(len(self.assets), 1) if budget.privacy.unit == "client" else 1
        return OneSum(query, vector, lambda total: {"total": total})

    def digest(self) -> bytes:
        return checksum(*(column.tobytes() for column in self.columns.values()))

    def result(self) -> Statistics:
        agreed, total = self.configuration, iter(self.learner.export()["total"].tolist())
        count, means = next(total), {}
        for name, limits in agreed.means:
            present, summed = next(total), next(total)
            means[name] = summed / present if present > 0 else math.nan
            if limits and agreed.privacy:
                means[name] = float(np.interp(means[name], (-1, 1), limits))
        histograms = {name: np.fromiter(total, float, len(edges) - 1) for name, edges in agreed.histograms}
        return Statistics(count, means, histograms)

    def _sums(self) -> Iterator[NDArray[Any]]:
        is_private = self.configuration.privacy is not None
        for name, limits in self.configuration.means:
            values = self._within(name, limits or (-LARGEST_VALUE, LARGEST_VALUE))
            values = np.interp(values, limits, (-1, 1)) if limits and is_private else values
            yield np.array([len(values), math.fsum(values)])
        for name, edges in self.configuration.histograms:
            yield np.histogram(self._within(name, (edges[0], edges[-1])), edges)[0]

    def _within(self, name: str, limits: tuple[float, float]) -> Vector:
        """The column's values that are not missing. Only with epsilon may they be moved into `limits`."""
        values = self.columns[name][~np.isnan(self.columns[name])]
        within = np.clip(values, *limits)
        if self.configuration.privacy is None and (within != values).any():
            odd = values[within != values][0]
            raise InputError(
                f"{name!r} has the value {odd:g}, outside its range of {limits[0]:g} to {limits[1]:g}"
            )
        return within


class StatisticsClient(Member):
    """Adds this member's assets to the statistics. Pass each request to `handle`, and send back the reply.

    `values` has each column that the agreement names, with one number for each asset, and NaN where it is
    missing. It can be a dict or a data frame. The other arguments are those of `ArrayClient`.
    """

    def __init__(
        self,
        agreement: Agreement,
        identity: Identity,
        values: Any,
        *,
        folder: Path | str | None = None,
        witness: Path | str | None = None,
        ledger: Ledger | None = None,
        allow: Collection[str] = (),
    ) -> None:
        settings = settings_of(agreement, identity, StatisticsConfiguration)
        columns = {name: _column(values, name) for name, _ in (*settings.means, *settings.histograms)}
        if len(lengths := {len(column): name for name, column in columns.items()}) > 1:
            found = " and ".join(f"{name!r} has {length}" for length, name in lengths.items())
            raise InputError(f"each column needs one value for each asset, but {found}")
        name = agreement.manifest.names[agreement.manifest.indices.get(identity.public.key, 0)]
        self._task = StatisticsTask(settings, name, range(*lengths), columns)
        super().__init__(
            agreement, identity, self._task, folder=folder, witness=witness, ledger=ledger, allow=allow
        )

    def statistics(self) -> Statistics:
        """The figures over all members, once the run has ended."""
        with self._lock:
            self._check_is_over()
            return self._task.result()


def _column(values: Any, name: str) -> Vector:
    try:
        given = values[name]
    except LookupError, TypeError:
        raise InputError(f"values must have the column {name!r}, with one number for each asset") from None
    if hasattr(given, "isna"):  # pandas, whose missing values need not be NaN
        with suppress(ValueError, TypeError):
            given = given.astype(object).to_numpy(float, na_value=np.nan)
    column = as_numpy(name, given)
    if column.ndim != 1:
        raise InputError(f"{name!r} must have one number for each asset, and has the shape {column.shape}")
    return column.astype(np.float64)
