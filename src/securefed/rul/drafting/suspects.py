"""The columns that may say which assets failed, whatever their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from securefed.rul.data import cells
from securefed.rul.data.names import key, value_key
from securefed.rul.drafting.survey import Groups, Labels, Survey, is_named

FAILED = r"(has |is |machine )?(failed|failure|fails?|event|broken)"
STATE = r"(\w+ )?(status|state|outcome)"
STILL_RUNNING = r"(is |still |right )?(censor\w*|running|suspen\w+|alive|active|surviv\w+|in service|ok)"
FAILURE_WORDS = {"failed", "failure", "fail", "broken"}
REPAIR = r"replac|repair|maint|overhaul|prevent|planned|schedul|^pm$"
NO_FAILURE = (
    rf"{REPAIR}|^no[nt]? |censor|suspen|running|surviv|service|remov|retir|sold|inspect"
    r"|^(ok|alive|active|end\w*)$"
)
MOST_VALUES = 12  # of a column that could hold outcomes
RARE = 0.2  # of the rows
CODES = {"-1", "0", "1", "2"}  # by which programs tell failures from the rest


@dataclass(frozen=True)
class Suspect:
    """A column that may hold outcomes.

    Args:
        values: its different values, unless they are too many to list.
        is_final: it marks only last rows or failed assets, and so gives a failure away.
        when: if its values or its name leave no doubt, the condition for a failure, which is "" for yes.
    """

    name: str
    values: Sequence[str] = ()
    is_final: bool = False
    when: str | None = None

    @property
    def is_clear(self) -> bool:
        """Whether it marks failures beyond doubt."""
        return self.when is not None


def suspects(survey: Survey, in_time: Groups, taken: list[str]) -> list[Suspect]:
    """The suspects among the columns that are not `taken`. `in_time` has each asset's rows in their order."""
    found, clocks = [], [survey.numbers[name] for name in taken if name in survey.numbers]
    for name in survey.names:
        if key(name) in map(key, taken) or name in survey.empty:
            continue
        labels = survey.labels(name, MOST_VALUES)
        if name in survey.dates or labels is None or _has_last_times(survey, in_time, name, clocks):
            found.append(_by_gaps(survey, in_time, name, clocks))
        else:
            found.append(_by_values(survey, in_time, name, labels, taken))
    return list(filter(None, found))


def _has_last_times(survey: Survey, in_time: Groups, name: str, clocks: list[NDArray[np.float64]]) -> bool:
    """Whether some assets lack a value, and the others have their last time."""
    if name not in survey.numbers or survey.filled(name).all():
        return False
    own = in_time.reduce(np.fmax, survey.numbers[name])
    has = ~np.isnan(own)
    return not has.all() and any(
        np.allclose(own[has], in_time.reduce(np.fmax, clock)[has], atol=1) for clock in clocks
    )


def _by_gaps(survey: Survey, in_time: Groups, name: str, clocks: list[NDArray[np.float64]]) -> Suspect | None:
    """A cause or a time of failure has many values, and is filled for failed assets alone."""
    filled = survey.filled(name)
    is_final = not filled[in_time.order][~in_time.is_last].any() and not in_time.is_last.all()
    is_date = name in survey.dates and not in_time.reduce(np.logical_or, filled).all()
    is_suspect = is_final or is_date or _has_last_times(survey, in_time, name, clocks)
    return Suspect(name, is_final=True) if is_suspect else None


def _by_values(
    survey: Survey, in_time: Groups, name: str, labels: Labels, taken: list[str]
) -> Suspect | None:
    codes, values = labels
    words, counts = list(map(value_key, values)), np.bincount(codes, minlength=len(values))
    is_constant = in_time.holds_constant(codes)
    inner = set(codes[in_time.order][~in_time.is_last].tolist())
    final = [] if is_constant else [value for code, value in enumerate(values) if code not in inner]
    said = [value for value, word in zip(values, words, strict=True) if word in FAILURE_WORDS]
    # The values that may mean a failure
    open_values = [
        value for value in (final or values) if value and not re.search(NO_FAILURE, value_key(value))
    ]
    is_standard = set(words) <= {*cells.YES, *cells.NO, ""}
    doubtful = Suspect(name, list(filter(None, values)), is_final=len(final) == len(values) - 1 > 0)

    if said:
        # A word such as "fail" may also be the result of a routine test, or only one of the causes.
        is_placed = is_constant or set(said) <= set(final) or is_named(name, f"{FAILED}|{STATE}")
        if not is_placed or (final and set(open_values) - set(said)):
            return doubtful
        return replace(doubtful, when="" if is_standard else f"= {', '.join(said)}")
    if is_named(name, STILL_RUNNING):
        return doubtful
    if is_named(name, FAILED) and is_standard:
        return replace(doubtful, when="")
    if len(values) == 2 and len(final) == len(open_values) == 1:
        is_marked = codes[in_time.order][in_time.is_last] == values.index(final[0])
        if is_marked.sum() < 2 or _look_sounder(survey, in_time, is_marked, taken):
            return doubtful
        return replace(
            doubtful, when="" if is_standard and value_key(final[0]) in cells.YES else f"= {final[0]}"
        )
    if doubtful.is_final or is_named(name, f"{FAILED}|{STATE}|.*fail.*"):
        return doubtful
    if len(values) < 2:
        return None
    if name in survey.numbers and not is_standard:
        return doubtful if is_constant and _may_code_outcomes(survey, in_time, labels) else None
    if is_constant:
        return doubtful if len(values) <= 3 or len(open_values) < len(values) else None
    before, after = in_time.pairs(codes)
    is_never_left = len(set(before[before != after])) < len(values)
    return doubtful if is_never_left or counts.max() >= (1 - RARE) * counts.sum() else None


def _may_code_outcomes(survey: Survey, in_time: Groups, labels: Labels) -> bool:
    """Two small numbers, one for each asset.

    An attribute shows itself if it parts short lives from long ones.
    """
    codes, values = labels
    if (
        len(values) != 2
        or not set(map(value_key, values)) <= CODES
        or Groups.of(survey.site).holds_constant(codes)
    ):
        return False
    lengths, code = np.diff(in_time.starts, append=len(codes)), in_time.reduce(np.maximum, codes)
    first, second = lengths[code == 0], lengths[code == 1]
    return bool(abs(first.mean() - second.mean()) < 3 * (first.std() + second.std()))


def _look_sounder(survey: Survey, in_time: Groups, is_marked: NDArray[np.bool_], taken: list[str]) -> bool:
    """Whether the marked assets' readings have moved clearly less than the others', as if they still ran."""
    if min(is_marked.sum(), (~is_marked).sum()) < 3:
        return False
    moves = []
    for name, values in survey.numbers.items():
        ordered = values[in_time.order]
        steps = np.abs(np.subtract(*in_time.pairs(values)))
        if (
            name not in (*survey.dates, *taken)
            and (noise := np.nanmedian(steps)) > 0
            and np.nanstd(steps) > 0.1 * noise
        ):
            moves.append(np.nan_to_num(np.abs(ordered[in_time.is_last] - ordered[in_time.starts]) / noise))
    marked, others = (
        np.median(np.reshape(moves, (-1, len(is_marked)))[:, own], axis=1) for own in (is_marked, ~is_marked)
    )
    return bool((others > np.maximum(1.5 * marked, 3)).any())
