"""Guesses at what each column of a user's table is for."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.rul.data import cells
from securefed.rul.data.names import key, label_key
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import holds_timestamps, timestamps
from securefed.rul.fleet import Asset

_NUMBER = r"[ -]?(id|no\.?|nr\.?|num|number|name|#)"
ASSET = rf"(unit|asset|engine|device|dut|machine|serial|equipment|component|cell|bearing|pump)({_NUMBER})?|id"
TIME = (
    r"(\w+ )?(cycles?|time|time ?stamp|date|date ?time|hours?|minutes?|days?|age)( ?(in \w+|count|[\[(].*))?"
)
FAILED = r"(has |is )?(failed|failure|fail|event|broken)"
STILL_RUNNING = r"(is |still )?(censored|running|suspended)|status"
REGIME = r"(op |operating )?(mode|regime|condition)"
MAX_REGIMES = 12


def named(names: Sequence[str], pattern: str) -> str | None:
    """The first of `names` that matches the regular expression `pattern`, whatever its letter case."""
    return next((name for name in names if re.fullmatch(pattern, key(name))), None)


def asset_column(table: Sheet, names: Sequence[str]) -> str | None:
    """A column with a telling name, or else one of the first three whose values are names that repeat."""
    if name := named(names, ASSET) or named(names, r".* (id|serial)"):
        return name
    for name in names[:3]:
        if not holds_timestamps(table, name):
            codes, texts = cells.labels(table, name)
            fractional = any(re.fullmatch(r"-?\d+\.\d+", label_key(text)) for text in texts[:100])
            if not fractional and 3 * (1 + np.count_nonzero(np.diff(codes))) <= len(codes):
                return name
    return None


def time_column(table: Sheet, names: Sequence[str], asset: str) -> str | None:
    """A column that rises through each asset's rows, or else the first with a telling name."""
    codes = cells.labels(table, asset)[0] if asset in table else np.zeros(len(table.rows), np.int64)
    order = np.argsort(codes, kind="stable")
    same_asset = np.diff(codes[order]) == 0
    telling = [name for name in names if named([name], TIME) or holds_timestamps(table, name)]
    if len(telling) == 1:
        return telling[0]
    numeric = [name for name in names if cells.share_of_numbers(table, name) == 1]
    numbers = dict(zip(numeric, cells.numbers(table, numeric), strict=True))
    for name in telling or names:
        if holds_timestamps(table, name):
            values = timestamps(table, name).astype(np.float64)
        elif name in numbers:
            values = numbers[name]
        else:
            continue
        if (np.diff(values[order])[same_asset] > 0).all():
            return name
    return telling[0] if telling else None


def regime_column(assets: Sequence[Asset]) -> tuple[int, list[float]] | None:
    """The feature that jumps between a few levels and takes most others with it, and edges between them."""
    sample = [asset.sensors for asset in assets]
    rows = np.concatenate(sample)
    rows = rows[np.isfinite(rows).any(axis=1)]
    rows = np.where(np.isnan(rows), np.ma.median(np.ma.masked_invalid(rows), axis=0).filled(0), rows)
    spread = rows.var(axis=0)
    candidates = []
    for column in range(rows.shape[1]):
        edges = _edges(rows[:, column])
        level = np.digitize(rows[:, column], edges)
        others = (spread > 0) & (np.arange(len(spread)) != column)
        # Wear also moves many sensors together, but does not go back and forth.
        if not edges or not others.any() or np.count_nonzero(np.diff(level)) < 3 * len(edges) * len(sample):
            continue
        left = sum(rows[level == at].var(axis=0) * np.mean(level == at) for at in np.unique(level))
        unexplained = left / np.where(spread > 0, spread, 1)
        if np.median(unexplained[others]) < 0.25:
            candidates.append((round(unexplained[column], 4), column, edges, unexplained.sum()))
    # Of the columns that tell about the same levels apart, the setting is the one with the least noise.
    good = [own for own in candidates if own[3] <= 1.2 * min(other[3] for other in candidates)]
    return min(good)[1:3] if good else None


def _edges(values: NDArray[np.float64]) -> list[float]:
    """Round numbers in the wide gaps between the values, if those are few."""
    values = np.unique(values)
    gaps = np.flatnonzero(np.diff(values) > 0.02 * np.ptp(values))
    if len(gaps) >= MAX_REGIMES or np.diff(values)[gaps].sum() < 0.5 * np.ptp(values):
        return []
    middles, widths = (values[gaps] + values[gaps + 1]) / 2, np.diff(values)[gaps]
    digits = -np.floor(np.log10(widths / 2)).astype(int)
    return [round(float(middle), int(places)) for middle, places in zip(middles, digits, strict=True)]
