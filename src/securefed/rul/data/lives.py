"""One asset's record, cut into lives at its failures and repairs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset

type Times = NDArray[np.float64]


@dataclass(frozen=True)
class Clock:
    """Counts time from an asset's `first` stamp.

    A stamp's step, or a microsecond, is `scale / unit` of it.
    """

    first: Any
    unit: float
    scale: float

    def since_first(self, stamps: NDArray[Any]) -> Times:
        """The time at these `stamps`, in the horizon's unit."""
        steps = stamps - self.first
        return steps.astype(np.int64) / self.unit if steps.dtype.kind == "m" else steps * self.scale

    def stamp(self, time: float) -> Any:
        """The stamp at this `time`."""
        if isinstance(self.first, np.datetime64):
            return self.first + np.timedelta64(round(time * self.unit), "us")
        stamp = self.first + time / self.scale
        return (
            round(stamp) if isinstance(self.first, np.integer) and abs(stamp - round(stamp)) < 1e-6 else stamp
        )


class End(NamedTuple):
    """A failure or a repair."""

    rows: int  # of the record that come before it
    time: float
    is_repair: bool
    down: int = 0  # rows after it that belong to no life
    is_logged: bool = False  # in a side table


class Span(NamedTuple):
    """The rows of one life, and the times at which it began and at which it was last known to run."""

    start: int
    stop: int
    birth: float
    end: float
    failed: bool
    is_logged: bool = False  # it ended by a repair, or by a failure in a side table


def marked_ends(marks: NDArray[np.bool_], times: Times, *, is_repair: bool, each: bool) -> list[End]:
    """An end for `each` of the `marks`, or else for each run of them. Marks on all rows mean the last."""
    if each:
        return [End(row + 1, times[row], is_repair) for row in np.flatnonzero(marks).tolist()]
    if marks.all():
        return [End(len(marks), times[-1], is_repair)]
    runs = np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [End(first + 1, times[first], is_repair, after - first - 1) for first, after in runs]


def spans(times: Times, ends: list[End], birth: float, watched: float) -> Iterator[Span]:
    """The lives in a record whose rows have these `times`.

    `birth` is when the first one began, unless one of the `ends` comes before the first row. `watched` is
    when the record stops.
    """
    start = 0
    born: float | None = birth
    for end in sorted(ends, key=lambda end: (end.rows, end.time, end.is_repair, -end.down)):
        if end.rows > start:
            yield Span(
                start,
                end.rows,
                times[start] if born is None else born,
                end.time,
                not end.is_repair,
                end.is_logged or end.is_repair,
            )
        start = max(start, end.rows + end.down)
        # Nothing says when a failed asset was mended, so its next life begins with its next row.
        born = end.time if (end.is_repair and not end.down) or not start else None
    if start < len(times):
        yield Span(start, len(times), times[start] if born is None else born, watched, False)


def life_in(record: Asset, span: Span, clock: Clock, *, rows_hold: bool) -> Asset:
    """One life of a `record` whose `age` is the `clock`'s time. Its `rul` is still the record's label.

    If `rows_hold`, a last row repeats the readings at the life's end.
    """
    life = record.part(slice(span.start, span.stop), failed=span.failed, ended_later=span.is_logged)
    if rows_hold and span.end > life.age[-1]:
        life = life.part(
            np.append(np.arange(len(life)), -1),
            stamps=np.append(life.stamps, clock.stamp(span.end)),
            age=np.append(life.age, span.end),
            rul=np.append(life.rul, np.nan),
        )
    return replace(life, age=life.age - span.birth) if span.birth else life
