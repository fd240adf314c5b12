"""Which column says that an asset failed, whatever its name."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import cells
from securefed.rul.data.names import key, label_key
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.survey import Groups, Survey, is_named

FAILED = r"(has |is |machine )?(failed|failure|fails?|event|broken)"
STILL_RUNNING = r"(is |still |right )?(censor\w*|running|suspen\w+|alive|active|surviv\w+)|status|outcome"
FAILURE_WORDS = {"failed", "failure", "fail", "broken"}
OTHER_ENDS = r"censor|suspen|running|remov|retir|replac|maint|sold|end"  # of a record, without a failure
MOST_VALUES = 12  # of a column that could hold outcomes
RARE = 0.2  # of the rows


@dataclass(frozen=True)
class Suspect:
    """A column that may hold outcomes.

    Args:
        is_clear: its values or its name say that it marks failures.
        when: the condition that it then needs, if any.
        is_final: it marks only last rows, and so gives a failure away.
        example: a value that may mean a failure.
    """

    name: str
    is_clear: bool = False
    when: str | None = None
    is_final: bool = False
    example: str = ""


def suspects(survey: Survey, in_time: Groups, others: list[str]) -> list[Suspect]:
    """The columns that may say which assets failed, but for the `others`, which have their parts."""
    names = [name for name in survey.names if key(name) not in map(key, others) and name not in survey.empty]
    return [found for name in names if (found := _suspect(survey, in_time, name))]


def _suspect(survey: Survey, in_time: Groups, name: str) -> Suspect | None:
    if (found := survey.labels(name, MOST_VALUES)) is None:
        filled = survey.filled(name)
        is_final = not filled[in_time.order][~in_time.is_last].any() and not in_time.is_last.all()
        is_date = name in survey.dates and not in_time.reduce(np.logical_or, filled).all()
        return Suspect(name, is_final=True) if is_final or is_date else None
    codes, values = found[0][in_time.order], found[1]
    words, counts = np.array(list(map(label_key, values))), np.bincount(codes, minlength=len(values))
    is_standard, is_text = set(words) <= {*cells.YES, *cells.NO, ""}, name not in survey.numbers
    is_constant = in_time.holds_constant(found[0])
    final = [] if is_constant else sorted(set(range(len(values))) - set(np.unique(codes[~in_time.is_last])))
    rarest = values[final[0] if final else int(counts.argmin())]
    doubtful = Suspect(name, is_final=len(final) == len(values) - 1 > 0, example=rarest)
    if said := [value for value, word in zip(values, words, strict=True) if word in FAILURE_WORDS]:
        return Suspect(name, True, None if is_standard else f"= {', '.join(said)}", doubtful.is_final)
    if is_named(name, STILL_RUNNING):
        return doubtful
    if is_named(name, FAILED) and is_standard:
        return Suspect(name, True, None, doubtful.is_final)
    if len(final) == 1 and len(values) == 2 and rarest and not re.search(OTHER_ENDS, label_key(rarest)):
        return Suspect(
            name, True, None if is_standard and label_key(rarest) in cells.YES else f"= {rarest}", True
        )
    if doubtful.is_final or is_named(name, FAILED):
        return doubtful
    if name in survey.dates:
        return Suspect(name, is_final=True) if is_constant and "" in values else None
    if len(values) < 2 or not (is_text or is_standard):
        return None
    if is_constant:
        return doubtful if len(values) <= 3 or "" in values else None
    before, after = in_time.pairs(found[0])
    is_never_left = len(set(before[before != after])) < len(values)
    return doubtful if is_never_left or counts.max() >= (1 - RARE) * counts.sum() else None


def given_failure(text: str, columns: list[str]) -> dict[str, str]:
    """The keys of `[data]` for the option `failed`, which may hold a condition after a column's name."""
    match = re.fullmatch(r"(.+?)\s*(<=|>=|!=|<|>|=)\s*(.*)", text)
    if match is None or key(text) in map(key, columns):
        return {"failed": text}
    return {"failed": match[1], "failed_when": f"{match[2]} {match[3]}".strip()}


def failure_columns(
    survey: Survey, found: list[tuple[Survey, Suspect]], data: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
    """The keys of `[data]` that say which assets failed, from the suspects `found` in each survey."""
    clear = [(where, own) for where, own in found if own.is_clear]
    named = [(where, own) for where, own in clear if is_named(own.name, FAILED)]
    if len(named) == 1 or len(clear) == 1:
        own = (named or clear)[0][1]
        notes.append(
            f"column {own.name!r} says which assets failed"
            + (f", where it is {own.when[2:]!r}" if own.when else "")
        )
        return {"failed": own.name} | ({"failed_when": own.when} if own.when else {})
    if clear:
        raise clear[0][0].doubt(
            clear[0][1].name, f"and {clear[1][1].name!r} may each mark failures: choose with --failed"
        )
    for where, own in found:
        condition = f"{own.name}={own.example}" if own.example else f"{own.name}!="
        raise where.doubt(
            own.name,
            f"may mark assets that still run, or those that failed: give what a failure has, as in --failed "
            f"'{condition}', or --ends-in-failure if every asset fails on its last row",
        )
    _refuse_common_end(survey, data)
    notes.append("every asset is taken to fail on its last row: if some still run, use --failed")
    return {"ends_in_failure": True}


def _refuse_common_end(survey: Survey, data: dict[str, Any]) -> None:
    """Assets do not fail all at once. Records that end together were cut off by an export."""
    groups = survey.assets
    times = survey.numbers.get(data.get("stop") or data["time"])
    ends = (
        np.diff(groups.starts, append=len(groups.order)) if times is None else groups.reduce(np.fmax, times)
    )
    site = survey.site[groups.order[groups.starts]]
    is_latest = ends == np.array([ends[site == own].max() for own in range(site.max() + 1)])[site]
    if (together := is_latest.sum() - site.max() - 1) >= max(2, RARE * len(ends)):
        raise InputError(
            f"{together + site.max() + 1:,} of {len(ends):,} records end at their site's last time, "
            "as if those assets still ran, and "
            "nothing marks failures: give --failed or --failures, or --ends-in-failure if all did fail"
        )


def check_spans(survey: Survey, data: dict[str, Any], given: Given) -> None:
    """In start-stop rows each mark is a failure, so a mark on all of an asset's rows is most likely
    a slip.
    """
    found = survey.labels(data["failed"], MOST_VALUES) if data.get("failed") in survey.names else None
    if found and not given.failed and survey.assets.holds_constant(found[0]) and len(found[1]) > 1:
        raise survey.doubt(
            data["failed"],
            "is the same on all rows of an asset, and each marked row would be a failure at its stop: "
            "mark only the row of a failure, or confirm with --failed",
        )


def tells_the_outcome(codes: NDArray[np.int64], failed: NDArray[np.bool_]) -> bool:
    """Whether the assets that `failed` and the others, if there are enough of each, share none of
    their `codes`.
    """
    return int(min(failed.sum(), (~failed).sum())) >= 5 and not set(codes[failed]) & set(codes[~failed])
