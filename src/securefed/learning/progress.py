"""What a user's `on_round` is told after each round of training."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Progress:
    """Where training stands after a round. None of it is ever sent, and epsilon does not cover its scores.

    Args:
        round: how many rounds are done, from 1.
        rounds: how many rounds the run has.
        loss: the mean training loss of an asset in this round. It is NaN if none was computed, as in a round
            that the client sat out.
        validation_loss: the mean loss of a validation asset under this round's model, or NaN without any.
        metrics: the value of each of the user's own metrics for this round's model, by name.
        model: gives a copy of this round's model, ready to predict. Call it inside `on_round`.
    """

    round: int
    rounds: int
    loss: float
    validation_loss: float = math.nan
    metrics: Mapping[str, float] = field(default_factory=dict)
    model: Callable[[], Any] = field(kw_only=True, repr=False, compare=False)
