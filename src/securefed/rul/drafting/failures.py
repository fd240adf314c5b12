"""What says that an asset failed or was repaired."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.columns import marks
from securefed.rul.data.names import key, label_key
from securefed.rul.data.table import Sheet
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.sites import Site
from securefed.rul.drafting.survey import Survey, is_named
from securefed.rul.drafting.suspects import FAILED, MOST_VALUES, NO_FAILURE, RARE, REPAIR, Suspect
from securefed.rul.plan import Mark, split_condition

# For a log, the key whose column picks its rows, and words that show a row which does not count
LOGS = {"failures": ("failed", NO_FAILURE), "repairs": ("repaired", "inspect|check|clean")}
FEWEST_OF_A_KIND = 5  # failed assets, and others, before a column is seen to tell them apart


def given_marks(given: Given, columns: list[str]) -> dict[str, str]:
    """The keys of `[data]` for `failed` and `repaired`, in which a condition may follow the column."""
    data: dict[str, str] = {}
    for part, text in (("failed", given.failed), ("repaired", given.repaired)):
        match = re.fullmatch(r"(.+?)\s*(<=|>=|!=|<|>|=)\s*(.*)", text or "")
        if match and key(match[0]) not in map(key, columns):
            data |= {part: match[1], f"{part}_when": f"{match[2]} {match[3]}".strip()}
        elif text:
            data[part] = text
    return data


def failure_column(found: list[tuple[Survey, Suspect]], notes: list[str]) -> dict[str, Any]:
    """The keys of `[data]` for the suspect that marks failures, among those `found` in each survey."""
    clear = [(where, own) for where, own in found if own.is_clear]
    if len(clear) > 1 and len({own.is_final for _, own in clear}) == 1:
        clear = [(where, own) for where, own in clear if is_named(own.name, FAILED)] or clear
    if len(clear) > 1:
        raise clear[0][0].doubt(
            clear[0][1].name, f"and {clear[1][1].name!r} may each mark failures: choose with --failed"
        )
    for where, own in clear or found:
        if not own.is_clear:
            option = f"--failed '{own.name}!=' if it is filled for failures alone"
            if own.values:
                option = (
                    f"--failed '{own.name}=VALUE' with those of {', '.join(own.values):.200} that mean a "
                    "failure"
                )
            raise where.doubt(
                own.name,
                f"may mark assets that still run, or those that failed: give {option}, "
                "or --ends-in-failure if every asset fails on its last row",
            )
        where_it_is = f", where it is {own.when[2:]!r}" if own.when else ""
        notes.append(f"column {own.name!r} says which assets failed{where_it_is}")
        return {"failed": own.name} | ({"failed_when": own.when} if own.when else {})
    return {}


def check_all_failed(survey: Survey, data: dict[str, Any], sites: Sequence[Site]) -> None:
    """Refuse to take all assets for failed where something speaks against it."""
    if lacking := [
        site.name
        for site in sites
        if "failures" not in site.beside and any("failures" in own.beside for own in sites)
    ]:
        raise InputError(
            f"{lacking[0]!r} has no table of failures, as others have: give it one, "
            "with only a header if none failed"
        )
    if any("repairs" in site.beside for site in sites):
        raise InputError(
            "there are repairs, and nothing marks failures: give --failures or --failed. "
            "If one table holds both, give it as --failures and --repairs, with what a failure has, "
            "as in --failed type=breakdown"
        )
    groups, times = survey.assets, survey.numbers.get(data.get("stop") or data["time"])
    ends = (
        np.diff(groups.starts, append=len(groups.order)) if times is None else groups.reduce(np.fmax, times)
    )
    site = survey.site[groups.order[groups.starts]]
    together = int((ends == np.array([ends[site == own].max() for own in range(len(sites))])[site]).sum())
    if together - len(sites) >= max(2, RARE * len(ends)):  # Assets do not fail all at once.
        raise InputError(
            f"{together:,} of {len(ends):,} records end at their site's last time, "
            "as if those assets still ran, and nothing marks failures: give --failed or --failures, "
            "or --ends-in-failure if all did fail"
        )


def check_repair_marks(survey: Survey, names: list[str]) -> None:
    """Refuse to pass over a column of the readings, among these `names`, that seems to mark repairs."""
    for name in names:
        values = (survey.labels(name, MOST_VALUES) or (None, []))[1]
        said = [value for value in values if re.search(REPAIR, label_key(value))]
        if said or (re.search(REPAIR, key(name)) and len(values) == 2):
            raise survey.doubt(
                name,
                "may mark repairs, which start a new life: give --repaired "
                f"'{'='.join([name, *said[:1]])}', or name the failures with --failed if it does not",
            )


def check_logs(sites: Sequence[Site], data: dict[str, Any], assets: Sequence[int], notes: list[str]) -> None:
    """Refuse a table of failures or repairs whose rows may not all count. Each site has so many `assets`."""
    for site, count in zip(sites, assets, strict=True):
        for side, table in site.sides.items():
            if side not in LOGS or (LOGS[side][0] in data and data[LOGS[side][0]] in table):
                continue
            part, others = LOGS[side]
            # A row for each asset, whatever became of it, is a table of outcomes.
            has_all = (
                side == "failures" and len(table.rows) == len(cells.labels(table, data["asset"])[1]) >= count
            )
            for name, values in _short_columns(table, data).items():
                odd = [value for value in values if re.search(others, label_key(value))]
                if len(values) > 1 and not data.get("component") and (odd or (has_all and len(values) <= 3)):
                    raise table.header_error(
                        f"column {name!r} may say which rows are {side}: give --{part} '{name}=VALUE' with "
                        f"those of {', '.join(values):.200} that are, or --{part} '{name}!=' if all are"
                    )
                if len(values) > 1 and not data.get("component"):
                    notes.append(
                        f"all {side} count, whatever their {name!r}: to count one part's alone, "
                        "use --component"
                    )


def _short_columns(table: Sheet, data: dict[str, Any]) -> dict[str, list[str]]:
    names = [name for name in table.names if key(name) not in ("", key(data["asset"]), key(data["time"]))]
    return {name: found[1] for name in names if (found := cells.few_labels(table, name, MOST_VALUES))}


def check_spans(survey: Survey, failed: str) -> None:
    """In start-stop rows each mark is a failure, so marks on all of an asset's rows are likely a slip."""
    found = survey.labels(failed, MOST_VALUES)
    if found and survey.assets.holds_constant(found[0]) and len(found[1]) > 1:
        raise survey.doubt(
            failed,
            "is the same on all rows of an asset, and each marked row would be a failure at its stop: "
            "mark only the row of a failure, or confirm with --failed",
        )


def outcome_columns(survey: Survey, data: dict[str, Any]) -> list[str]:
    """The columns with one value an asset, which the failed assets never share with the others."""
    mark = Mark(data.get("failed", ""), split_condition(data.get("failed_when")))
    if not mark.column or mark.is_limit or not all(mark.column in table for table in survey.tables):
        return []
    groups = survey.assets
    failed = groups.reduce(np.logical_or, np.concatenate([marks(table, mark) for table in survey.tables]))
    found = []
    for name in survey.names if min(failed.sum(), (~failed).sum()) >= FEWEST_OF_A_KIND else ():
        labels = survey.labels(name, min(MOST_VALUES, len(failed) // 3))
        if labels and groups.holds_constant(labels[0]):
            codes = groups.reduce(np.maximum, labels[0])
            found += [name] * (not set(codes[failed]) & set(codes[~failed]))
    return found
