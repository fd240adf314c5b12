"""What a model knows beside the readings: categories, events, and what the record lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.rul.fleet import Asset
from securefed.rul.plan import Data

EVENT_MEMORIES = {"recent": 0.02, "past": 0.15}  # in horizons
BRIEF = 0.05  # in horizons: it keeps the logarithm of a record's length finite
LONGEST = 1e12  # in horizons


def recorded_names(data: Data) -> list[tuple[str, str]]:
    """For each column of an asset's `context`, the input that it belongs to and its own name."""
    names = [
        (name, f"{name} = {value}") for name, values in (data.categories or {}).items() for value in values
    ]
    for name, codes in (data.events or {}).items():
        for event in [f"{name} {code}" for code in codes] or [name]:
            names += [(event, f"{event}, {memory}") for memory in EVENT_MEMORIES]
    return names


def unknown_names(data: Data) -> list[str]:
    """The names of the last features, which say what a record lacks."""
    names = [f"lacks {name}" for name in data.optional or ()]
    return [*names, "unseen life", "unseen share"] if data.starts_late else names


def context_names(data: Data) -> list[str]:
    """The names of the columns that `context` gives."""
    return [name for _, name in recorded_names(data)] + unknown_names(data)


def event_columns(
    times: NDArray[np.float64], events: NDArray[np.float64], horizon: float
) -> NDArray[np.float32]:
    """At each of the `times`, the count of the `events` so far, which fade with each of the memories."""
    latest, columns = events.searchsorted(times, "right"), []
    for memory in EVENT_MEMORIES.values():
        now, then = (np.clip(own / (memory * horizon), -LONGEST, LONGEST) for own in (times, events))
        columns.append(np.exp(np.append(-np.inf, np.logaddexp.accumulate(then))[latest] - now))
    return np.arcsinh(np.column_stack(columns), dtype=np.float32)


def context(data: Data, life: Asset) -> list[NDArray[Any]]:
    """The columns that follow any pipeline's features of one `life`. Most plans have none."""
    columns: list[NDArray[Any]] = []
    if life.context is not None:
        columns.append(life.context)
    elif data.categories or data.events:
        columns.append(np.zeros((len(life), len(recorded_names(data)))))
    # A missing sensor otherwise looks like one that reads as usual.
    columns += [np.isnan(life.sensors[:, data.features.index(name)]) for name in data.optional or ()]
    if data.starts_late:
        # Drift counts from the first row, so it says less the more of a life came before that.
        age = np.minimum(life.age, LONGEST * data.horizon) / data.horizon
        seen = age - age[0] + BRIEF
        columns += [np.full(len(life), np.arcsinh(age[0])), np.log1p(age[0] / seen)]
    return columns
