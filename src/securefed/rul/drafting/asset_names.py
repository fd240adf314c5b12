"""Which column names the asset, and which names are no assets."""

import re
from collections.abc import Sequence

import numpy as np

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.names import LABEL, key, label_key
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import holds_timestamps
from securefed.rul.drafting.inputs import REGIME
from securefed.rul.drafting.survey import Labels, Survey, is_named
from securefed.rul.drafting.suspects import FAILURE_WORDS

_NUMBER = r"[ -]?(id|no\.?|nr\.?|num|number|name|#)"
ASSET = rf"(unit|asset|engine|device|dut|machine|serial|equipment|component|cell|bearing|pump)({_NUMBER})?|id"
FEWEST_ROWS = 3  # of an asset on average, for its name to be known by its values


def asset_column(tables: Sequence[Sheet]) -> str:
    """A column whose name tells and whose values repeat, or else an early one with runs of names.

    Where the `tables` are parts of one source and have none, it is "asset", and the parts name the assets.
    """
    table = tables[0]
    names = [name for name in table.names if key(name) not in ("", LABEL)]
    telling = [name for name in names if is_named(name, ASSET) and not _holds_units(table, name)]
    telling += [name for name in names if is_named(name, r".* (id|serial)")]
    if repeating := [name for name in telling if cells.few_labels(table, name, max(len(table.rows) - 1, 1))]:
        return repeating[0]
    if table.part:
        return _asset_column_of_parts(tables, names)
    for name in names[:3]:
        if (labels := _names_in(table, name)) and FEWEST_ROWS * _runs(labels) <= len(table.rows):
            return name
    if telling:
        return telling[0]
    raise table.header_error("no column looks like the asset's name: give it with --asset")


def _names_in(table: Sheet, name: str) -> Labels | None:
    """The column's labels, if they repeat and could be names."""
    labels = cells.few_labels(table, name, len(table.rows) // FEWEST_ROWS)
    if not labels or holds_timestamps(table, name):
        return None
    has_fractions = any(re.fullmatch(r"-?\d+\.\d+", label_key(text)) for text in labels[1][:100])
    return None if has_fractions else labels


def _runs(labels: Labels) -> int:
    return 1 + int(np.count_nonzero(np.diff(labels[0])))


def _holds_units(table: Sheet, name: str) -> bool:
    """In a long table, a late column `unit` has the sensors' units."""
    found = cells.few_labels(table, name, 30) if key(name) == "unit" and table.place(name) > 2 else None
    return found is not None and not any(re.search(r"\d", text) for text in found[1])


def _asset_column_of_parts(tables: Sequence[Sheet], names: list[str]) -> str:
    """A file or sheet may hold several assets, or one run of an asset, which must stay one privacy unit."""
    table = tables[0]
    for place, name in enumerate(names[:2]):
        labels = _names_in(table, name)
        if not labels or is_named(name, REGIME) or {"", *FAILURE_WORDS} & set(map(label_key, labels[1])):
            continue
        is_words = cells.share_of_numbers(table, name) == 0
        if place and not is_words:
            continue
        has_runs = 1 < len(labels[1]) == _runs(labels)
        if has_runs and table.part != table.stem:  # sheets that go on from each other
            return name
        firsts = [str(own[name][0]) for own in tables if name in own]
        is_shared = len(labels[1]) == 1 and 1 < len(set(firsts)) < len(firsts)
        if has_runs or is_shared or (is_words and not place and len(labels[1]) > 1):
            raise table.header_error(
                f"column {name!r} may name the assets: give --asset '{name}', "
                "or --asset file if each file or sheet is one"
            )
    return "asset"


def check_one_row_assets(survey: Survey) -> None:
    """Refuse an asset of one row that sums up the asset before it, or its whole site."""
    groups = survey.assets
    lengths, site = np.diff(groups.starts, append=len(groups.order)), survey.site[groups.order[groups.starts]]
    if not (lengths == 1).any():
        return
    matches, other_rows = np.zeros(len(lengths), int), np.maximum(np.bincount(survey.site)[site] - 1, 1)
    for name, numbers in survey.numbers.items():
        if name in survey.dates:
            continue
        values = np.nan_to_num(numbers)
        sums = groups.reduce(np.add, values)
        others, before = np.bincount(site, sums)[site] - sums, np.roll(sums * (lengths > 2), 1)
        is_sum = np.isclose(sums, others, rtol=1e-4) | np.isclose(sums, before, rtol=1e-4)
        is_large = np.abs(sums) > np.quantile(np.abs(values), 0.9)
        is_mean = np.abs(sums - others / other_rows) < 0.005 * values.std()
        matches += ((is_sum & is_large) | is_mean) & (lengths == 1) & (sums != 0)
    if matches.max() > max(1, len(survey.numbers) / 2):
        name = [name for own in survey.asset_names for name in own][matches.argmax()]
        raise InputError(f"the row {name!r} holds the sums or means of others: delete it, or call it Total")
