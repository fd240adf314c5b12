"""What one site's training records look like. Epsilon does not cover it, so it never leaves the site."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from securefed.learning.trainer import Tensors
from securefed.rul.checks.ranges import Ranges
from securefed.rul.checks.wear import Wear
from securefed.rul.fleet import Asset, lives_of
from securefed.rul.plan import Data
from securefed.rul.site_tables import NO_TABLES, SiteTables

MOST_ASSETS = 100  # that are looked at closely
MISSABLE = 0.25  # of the period: this much of an asset's early life may be missing at little cost
COMMON = 0.9  # a quantile over assets, so that a few faulty training records set no standard
PARTS: dict[str, Any] = {"wear": Wear, "ranges": Ranges}  # whose arrays stand beside the others in a file


@dataclass(frozen=True, eq=False)
class Profile:
    """What is usual in a site's training records.

    Times are in the horizon's unit, and each array has an entry for each sensor.
    """

    period: float  # the horizon, or the median life if that is shorter
    start: float  # the time at which all records start, or NaN if they start at different times
    longest_gap: NDArray[np.float64]  # in rows; infinite for a sensor that some assets lack
    longest_hold: NDArray[np.float64]  # of one value, in rows
    lively: NDArray[np.bool_]  # most readings differ from the one before in their regime
    constant: NDArray[np.bool_]  # no reading does
    wear: Wear | None
    ranges: Ranges | None = None
    tables: SiteTables = NO_TABLES

    @classmethod
    def of(cls, assets: list[Asset], data: Data, tables: SiteTables = NO_TABLES) -> Self:
        """The profile of a site's training `assets` from these `tables`, under the plan's `data` table."""
        lives = lives_of(assets)
        lengths = [life.life for life in lives if life.failed and len(life) > 1]
        period = min(data.horizon, float(np.median(lengths or data.horizon)))
        # Timestamps that agree only show that a test began on one day.
        starts = [np.nan] if data.time_unit or data.count_rows else [asset.stamps[0] for asset in assets]
        start = float(max(starts)) if np.ptp(starts) * tables.time_scale <= MISSABLE * period else np.nan
        sample = lives[:: -(-len(lives) // MOST_ASSETS)]
        whole = [life for life in sample if life.age[0] <= MISSABLE * period]
        gaps, holds, changes = np.array([_habits(asset) for asset in sample]).swapaxes(0, 1)
        return cls(
            period,
            start,
            longest_gap=np.quantile(gaps, COMMON, axis=0, method="higher"),
            longest_hold=np.quantile(holds, COMMON, axis=0, method="higher"),
            lively=np.quantile(changes, 1 - COMMON, axis=0, method="lower") > 0.5,
            constant=~changes.any(axis=0),
            wear=Wear.of(whole, MISSABLE * period) if np.isnan(start) and not data.age else None,
            ranges=Ranges.of(assets),
            tables=tables,
        )

    def tensors(self) -> Tensors:
        """The profile as named arrays, for its file."""
        own = vars(self) | {
            "tables": np.frombuffer(self.tables.model_dump_json(exclude_none=True).encode(), np.uint8)
        }
        for name in PARTS:
            own |= vars(part) if (part := own.pop(name)) else {}
        return {name: np.asarray(value) for name, value in own.items()}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """The profile that gave these `tensors`."""
        values: dict[str, Any] = {
            name: tensor if tensor.ndim else tensor.item() for name, tensor in tensors.items()
        }
        for name, kind in PARTS.items():
            part = {field.name: values.pop(field.name) for field in fields(kind) if field.name in values}
            values[name] = kind(**part) if part else None
        if "tables" in values:
            values["tables"] = SiteTables.model_validate_json(values["tables"].tobytes())
        return cls(**values)


def change_rates(asset: Asset) -> NDArray[np.float64]:
    """For each sensor, the share of its readings that differ from the one before in their regime."""
    order, first = asset.by_regime()
    steps = np.diff(asset.sensors[order], axis=0)
    counted = asset.read[order[1:]] & ~first[1:, None] & ~np.isnan(steps)
    return (counted & (steps != 0)).sum(axis=0) / np.maximum(counted.sum(axis=0), 1)


def _habits(asset: Asset) -> list[NDArray[np.float64]]:
    gaps = np.where(asset.read.any(axis=0), _longest_runs(~asset.read), np.inf)
    return [gaps, _longest_runs(asset.sensors[1:] == asset.sensors[:-1]) + 1.0, change_rates(asset)]


def _longest_runs(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The most rows in succession that are true, in each column."""
    rows = np.arange(1, len(flags) + 1)[:, None]
    return (rows - np.maximum.accumulate(np.where(flags, 0, rows))).max(axis=0, initial=0)
