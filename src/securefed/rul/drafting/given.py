"""What a user tells `init`, so that it need not guess."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

type Paths = str | Path | Sequence[str | Path]


@dataclass(frozen=True, kw_only=True)
class Given:
    """The options of `draft_plan`. Each that is left out is guessed.

    Args:
        asset: the column that names the asset.
        time: the column with each row's time.
        stop: the column with the time until which a row holds.
        count_rows: there is no time column, and each row is one step.
        changes_only: a row is written only when a reading changes.
        time_unit: for timestamps, the unit of the horizon: seconds, minutes, hours or days.
        age: the column with an asset's age, or with the date on which it was new.
        whole_histories: each record starts when its asset was new, whatever its first time is.
        failed: the column that marks failures, or a condition on it, such as `status=broken` or
            `capacity<=0.9`.
        repaired: the same for repairs.
        ends_in_failure: every asset fails on its last row.
        downtime: marked rows that follow a failure's row are time out of service.
        failures: the table of failures. This and the next three take one path for each client, or one for
            all, which is first looked for beside each client's readings.
        repairs: the table of repairs.
        attributes: the table of the assets' attributes.
        events: the table of events, such as error codes.
        component: the one whose failures and repairs count.
        regime: the columns that name the operating condition.
        header: the names of the columns in files without a header.
        long: in long format, the column with a sensor's name and the one with its reading.
        missing: the codes that stand for a missing reading.
        decimal: the decimal mark, where numbers leave it open.
        dates: `day-first`, `month-first`, a pattern such as `%d%m%Y`, or `none` for numbers that only look
            so.
        time_scale: by client, one step of its time column in the horizon's unit.
        horizon: the longest remaining life to predict, in the time column's unit or in `time_unit`.
        epsilon: turns differential privacy on, with this budget.
    """

    asset: str | None = None
    time: str | None = None
    stop: str | None = None
    count_rows: bool = False
    changes_only: bool = False
    time_unit: str | None = None
    age: str | None = None
    whole_histories: bool = False
    failed: str | None = None
    repaired: str | None = None
    ends_in_failure: bool = False
    downtime: bool = False
    failures: Paths = ()
    repairs: Paths = ()
    attributes: Paths = ()
    events: Paths = ()
    component: str | None = None
    regime: Sequence[str] = ()
    header: Sequence[str] = ()
    long: Sequence[str] = ()
    missing: Sequence[float | str] = ()
    decimal: str | None = None
    dates: str | None = None
    time_scale: Mapping[str, float] = field(default_factory=dict)
    horizon: float | None = None
    epsilon: float | None = None
