"""From a model's outputs and its calibration to a remaining life and its distribution."""

from typing import NamedTuple

import numpy as np

from securefed.learning.trainer import Tensors
from securefed.rul.forecast import Forecast, offset_at
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap, to_rul

# The tensor of two rows, which hold the shifts of the location and of the log scale at each knot
SHIFTS = "calibration.shifts"
POINT_SCALE = {"rul": 0.12, "fraction": 0.35}  # by target: a point model's scale before its calibration
SATURATED = 5.0  # the most scales by which a point model's location lies above the cap
MOST_FRACTION = 0.99
KNOT_RANGE = 3.0  # of log(1 + RUL / offset), which is 2.04 at the cap
LOCATION_RANGE, LOG_SCALE_RANGE = (-50.0, 50.0), (-7.0, 4.0)


class Estimates(NamedTuple):
    """What a model says at each row. `location` and `scale` are NaN for a model without intervals."""

    output: Column  # the plan's target, from 0 to 1
    rul: Column
    location: Column
    scale: Column


def estimates_of(plan: Plan, learnt: Tensors, outputs: Column, age: Column) -> Estimates:
    """The estimates for rows at this `age`, from a model's `outputs` and any calibration in `learnt`.

    A point model, whose outputs are [rows], keeps its own numbers. For a distribution, whose outputs are
    [rows, 2], they are its means.
    """
    is_point = outputs.ndim == 1
    if is_point and SHIFTS not in learnt:
        missing = np.full(len(age), np.nan)
        return Estimates(np.clip(outputs, 0, 1), to_rul(plan, outputs, age), missing, missing)
    forecast = uncalibrated(plan, outputs, age)
    if SHIFTS in learnt:
        forecast = shifted(plan, forecast, learnt[SHIFTS])
    if is_point:
        output, rul = np.clip(outputs, 0, 1), to_rul(plan, outputs, age)
    else:
        rul = forecast.mean()
        output = rul / forecast.cap if plan.training.target == "rul" else forecast.mean_fraction(age)
    return Estimates(output, rul, forecast.location, forecast.scale)


def uncalibrated(plan: Plan, outputs: Column, age: Column) -> Forecast:
    """The distribution that a model gives, or for a point model a first guess around its `outputs`."""
    if outputs.ndim == 2:
        location, log_scale = outputs[:, 0].clip(*LOCATION_RANGE), outputs[:, 1].clip(*LOG_SCALE_RANGE)
        return Forecast.of(plan, location, np.exp(log_scale), age)
    offset, scale = offset_at(plan, age), POINT_SCALE[plan.training.target]
    if plan.training.target == "fraction":
        fraction = np.clip(outputs, 0, MOST_FRACTION)
        # At the first row a fraction says nothing about the length of the life.
        location = np.log(np.where(age > 0, age / label_cap(plan) * fraction / (1 - fraction), 1) + offset)
    else:
        # A point is the mean of a capped life, which falls short of the cap by a softplus of the location.
        shortfall = np.log((1 + offset) / (np.clip(outputs, 0, 1) + offset)) / scale
        location = np.log(1 + offset) - scale * np.log(np.expm1(shortfall) + np.exp(-SATURATED))
    return Forecast.of(plan, location, np.full(len(age), scale), age)


def beyond_cap(plan: Plan, location: Column, offset: Column) -> Column:
    """How far a `location` lies above the point from which training sees only censored lives."""
    if plan.training.target == "fraction":
        return np.zeros_like(location)
    return np.maximum(location - np.log(1 + offset), 0)


def knot_places(plan: Plan, forecast: Forecast) -> Column:
    """Where each row lies among the knots: 0 at failure, and 1 far from it."""
    beyond = beyond_cap(plan, forecast.location, forecast.offset)
    place = forecast.location - beyond - np.log(forecast.offset) + beyond / forecast.scale / SATURATED
    return np.clip(place / KNOT_RANGE, 0, 1)


def shifts_at(places: Column, shifts: Column) -> list[Column]:
    """Each row of `shifts`, interpolated between its evenly spaced knots."""
    return [np.interp(places, np.linspace(0, 1, len(own)), own) for own in shifts]


def shifted(plan: Plan, forecast: Forecast, shifts: Column) -> Forecast:
    """An uncalibrated `forecast` after the `shifts`, of which the location's is in scales."""
    later, wider = shifts_at(knot_places(plan, forecast), shifts)
    location = forecast.location + later * forecast.scale
    # Beyond the cap a distribution is stretched about the cap, so that the risk within it stays.
    location += beyond_cap(plan, location, forecast.offset) * np.expm1(wider)
    return Forecast(location, forecast.scale * np.exp(wider), forecast.offset, forecast.cap)
