"""What a model learns, between 0 and 1, and the way back to remaining life in the user's time unit."""

import numpy as np
from numpy.typing import NDArray

from securefed.rul.plan import Plan

Column = NDArray[np.float64]


def life_fraction(rul: Column, age: Column) -> Column:
    """The share of the whole life that is left."""
    return rul / np.maximum(rul + age, np.finfo(float).tiny)


def label_cap(plan: Plan) -> float:
    """The largest remaining life that a model learns or predicts, in the horizon's unit."""
    return plan.training.label_cap or plan.data.horizon


def to_target(plan: Plan, rul: Column, age: Column) -> Column:
    """What a model learns for rows with this `rul` and `age`, as a number from 0 to 1."""
    if plan.training.target == "fraction":
        return life_fraction(rul, age)
    return np.minimum(rul / label_cap(plan), 1)


def to_rul(plan: Plan, output: Column, age: Column) -> Column:
    """The remaining life for a model's `output` at this `age`, in the horizon's unit.

    It is at most the label cap: a fraction near 1 would otherwise give any RUL at all.
    """
    output = np.clip(output, 0, 1)
    if plan.training.target == "rul":
        return output * label_cap(plan)
    rul = np.minimum(age * output / np.maximum(1 - output, 1e-12), label_cap(plan))
    # At the first row a fraction says nothing about the length of the life.
    return np.where(age > 0, rul, label_cap(plan))
