"""The interval and the risk that go with a predicted remaining life."""

from numbers import Real

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.rul.forecast import Forecast
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap

LEVEL = 0.8  # of the interval that is scored, and that `predict` gives by default


def bounds(forecast: Forecast, rul: Column, level: float) -> tuple[Column, Column]:
    """The central interval of this `level`, widened where it would leave out the predicted `rul`.

    That happens where failure is unlikely: both quantiles then lie at the cap, and the mean a little below.
    """
    low, high = forecast.interval(level)
    return np.minimum(low, rul), np.maximum(high, rul)


def with_intervals(
    plan: Plan, rows: pd.DataFrame, level: float = LEVEL, within: float | None = None
) -> pd.DataFrame:
    """Set `low` and `high` in `rows`, a table of predictions, and the `risk` of failing `within` a time.

    They are NaN where `rul` is.
    """
    if rows["location"].isna().all():
        if within is not None:
            remedy = "train again with this version of securefed, and with intervals, as the default has"
            if plan.training.intervals:
                remedy = (
                    "the noise was too large to calibrate one, so train again with more assets or epsilon"
                )
            raise InputError(
                f"this {plan.training.model} model has no distribution, which within needs: {remedy}"
            )
        rows["low"] = rows["high"] = np.nan
        return rows
    forecast = Forecast.of(plan, *(rows[name].to_numpy(float) for name in ("location", "scale", "age")))
    rows["low"], rows["high"] = bounds(forecast, rows["rul"].to_numpy(), float(level))
    if within is not None:
        rows["risk"] = np.where(rows["rul"].isna(), np.nan, forecast.risk(float(within)))
    return rows


def check_request(plan: Plan, level: object, within: object) -> None:
    """Refuse a `level` that is no chance, or a time `within` that lies outside what the model has learnt."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise InputError(f"level must be a number between 0 and 1, such as 0.8 for 80%, not {level!r:.40}")
    if within is None:
        return
    unit, cap = plan.data.time_unit or f"the unit of {plan.data.time!r}", label_cap(plan)
    if isinstance(within, bool | np.timedelta64) or not isinstance(within, Real) or not float(within) > 0:
        raise InputError(f"within must be a number above 0, in {unit}, not {within!r:.40}")
    if float(within) > cap:
        name = "label cap" if plan.training.label_cap else "horizon"
        raise InputError(
            f"within must be at most the model's {name}, {cap:.15g} in {unit}, not {float(within):.15g}: "
            "the model has learnt nothing about later times"
        )
