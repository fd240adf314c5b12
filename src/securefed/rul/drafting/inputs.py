"""Which columns a model should see: sensors, regimes, categories and events."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.rul.data import cells
from securefed.rul.data.names import key, label_key, names_a_label, natural
from securefed.rul.data.table import Sheet
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.survey import Survey, is_named
from securefed.rul.fleet import Asset

REGIME = r"(op |operating )?(mode|regime|condition)"
MAX_REGIMES = 12
MOST_LABELS = 30  # of a category, or of events
FEWEST_REPEATS = 3  # of a value on average, without which a column holds remarks or serial numbers


def add_inputs(
    survey: Survey,
    sites: int,
    data: dict[str, Any],
    taken: Collection[str],
    given: Given,
    notes: list[str],
    *,
    are_attributes: bool = False,
) -> None:
    """Give each column of a `survey` its part in `data`, unless it is `taken`.

    There are so many `sites` in all.
    """
    for name in sorted(survey.names, key=natural):
        if key(name) in map(key, taken):
            continue
        is_everywhere = all(name in table for table in survey.tables) and survey.site[-1] + 1 == sites
        is_regime = (
            is_named(name, REGIME) and not given.regime and is_everywhere and survey.labels(name, MAX_REGIMES)
        )
        if names_a_label(name):
            notes.append(f"left out {name!r}: it is a label")
        elif name in survey.empty:
            notes.append(f"left out {name!r}: it is empty")
        elif name in survey.dates:
            is_constant = name in survey.numbers and survey.assets.holds_constant(survey.numbers[name])
            notes.append(
                f"left out {name!r}: it is a date" + "; if an asset was new then, use --age" * is_constant
            )
        elif is_regime or key(name) in map(key, given.regime):
            data.setdefault("regime", []).append(name)
        elif name in survey.numbers:
            data["features"].append(name)
            if not is_everywhere or len(np.unique(survey.site[survey.filled(name)])) < sites:
                data.setdefault("optional", []).append(name)
                notes.append(f"some sites or files lack {name!r}, so it is optional")
        elif not is_everywhere:
            notes.append(f"left out {name!r}: it is not numbers, and some sites or files lack it")
        else:
            notes.append(_add_labels(survey, name, data, are_attributes))


def _add_labels(survey: Survey, name: str, data: dict[str, Any], is_attribute: bool) -> str:
    """Make a category or events of a column of words, if it suits either. Gives the note."""
    if found := survey.labels(name, MOST_LABELS):
        filled = survey.filled(name)
        values, groups = sorted(filter(None, found[1]), key=natural), survey.assets
        if is_attribute or groups.holds_constant(np.where(filled, found[0], np.nan)):
            is_sparse = filled.mean() < 0.5 and not filled[groups.order[groups.starts]].any()
            if 1 < len(values) <= len(groups.starts) / 2 and not is_sparse:
                data.setdefault("categories", {})[name] = values
                return f"{name!r} is a category with {len(values)} values"
        if not is_attribute and filled.mean() < 0.5 and filled.sum() >= FEWEST_REPEATS * len(values):
            data.setdefault("events", {})[name] = values
            return f"{name!r} holds events of {len(values)} kinds"
    return f"left out {name!r}: it is not numbers; if it is an operating condition, use --regime"


def event_codes(tables: Sequence[Sheet], data: dict[str, Any]) -> dict[str, list[str]]:
    """The first column of the `tables` of events whose values repeat, with the commonest of them."""
    for name in tables[0].names:
        if key(name) in ("", key(data["asset"]), key(data["time"])) or not all(
            name in table for table in tables
        ):
            continue
        counts, spelled = Counter[str](), dict[str, str]()
        for table in tables:
            codes, texts = cells.few_labels(table, name, len(table.rows)) or (np.zeros(0, np.int64), [])
            for text, count in zip(texts, np.bincount(codes).tolist(), strict=True):
                if label_key(text) not in cells.GAPS:
                    counts[spelled.setdefault(label_key(text), text)] += count
        if counts and counts.total() >= FEWEST_REPEATS * len(counts):
            return {name: sorted((text for text, _ in counts.most_common(MOST_LABELS)), key=natural)}
    return {"any event": []}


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
