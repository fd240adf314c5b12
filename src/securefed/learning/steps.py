"""FedSGD without differential privacy: one step a round, on the gradient of all clients' assets."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from securefed.dp.modules import copy_of
from securefed.errors import RunError
from securefed.learning.network import Objective
from securefed.learning.optimiser import SplitOptimiser
from securefed.learning.settings import TrainingSettings
from securefed.learning.weighted import WeightedLearner
from securefed.protocol.learner import Query, Segment, Vector

HEADROOM = 64  # how many times larger than the last gradients a round's may be
MAX_SHARE = 64  # of the counted assets; a client that was not in the count may have more than all
MIN_BOUND, MAX_BOUND = 2.0**-30, 2.0**60
SQUARE = Segment(1, MAX_BOUND**2, (MIN_BOUND / HEADROOM) ** 2)  # of the first gradient's largest entry


class WeightedSteps(WeightedLearner):
    """Every client takes the same step on the summed gradient, so sites that differ cannot drift apart.

    A gradient has the loss's scale, which nobody knows beforehand. So a first try measures it, and each sum
    sets the range of the next. A gradient that leaps out of that range is scaled down to fit.
    """

    def __init__(self, objective: Objective, settings: TrainingSettings) -> None:
        super().__init__(objective, settings)
        self._optimiser = SplitOptimiser(settings, self.weights, self.shared, self.personal)
        self._bound = torch.zeros((), dtype=torch.float64)  # of an entry of a client's share of the gradient
        self._query = Query("gradient", (Segment(self.shared_size + 2, 1.0),))

    def describe(self) -> Query | None:
        query = super().describe()
        return query if self._assets or query is None else Query(query.label, (*query.segments, SQUARE))

    def contribute(self) -> Vector:
        vector = super().contribute()
        if self._assets:
            return vector
        # The try takes a copy of the module, since a pass may change its buffers.
        twin = WeightedSteps(replace(self.objective, module=copy_of(self.objective.module)), self.settings)
        gradient = twin._drawn_gradient()[self.shared].double().cpu().numpy()
        return np.append(vector, min(len(self._training) * np.abs(gradient).max(), MAX_BOUND) ** 2)

    def absorb(self, total: Vector) -> None:
        if self._assets:
            super().absorb(total)
            return
        super().absorb(total[:-1])
        self._set_bound(total[-1] / float(self._assets) ** 2)

    def _drawn_gradient(self) -> Tensor:
        """The gradient on a fresh draw of assets, which stands for that on all of this client's."""
        random, assets = self.generator(1, self.round), self._training
        if len(assets) > self.settings.batch_size:
            assets = random.choice(assets, self.settings.batch_size, replace=False, shuffle=False)
        with self.seeded(int(random.integers(2**63))):
            gradient, loss = self._gradient(
                self.weights, assets, lambda ids, count: random.random((len(ids), count))
            )
        if not float(gradient.abs().max()) <= MAX_BOUND:
            raise RunError(f"training diverged in round {self.round + 1}: lower the learning rate")
        self.losses[0, self.round] = loss / len(assets)
        return gradient

    def _update_query(self) -> Query:
        return self._query

    def _update(self, share: float) -> Vector:
        """The weighted gradient in units of the bound, the share, and the square of the largest entry."""
        gradient = self._drawn_gradient()
        if len(self.personal):
            self._optimiser.step_personal(gradient[self.personal], self.rate)
        part = gradient[self.shared].cpu().numpy() * np.float64(share / float(self._bound))
        largest = np.abs(part).max()
        return np.append(part / max(largest, 1), [share / MAX_SHARE, min(largest, 1) ** 2])

    def _apply(self, total: Vector) -> None:
        bound, share = float(self._bound), max(total[-2] * MAX_SHARE, 1 / float(self._assets))
        gradient = torch.from_numpy(total[:-2] * (bound / share)).to(self.weights)
        self._optimiser.step_shared(gradient, self.rate)
        self._set_bound(total[-1] * bound * bound)
        self.finish_round()

    def _set_bound(self, squares: float) -> None:
        """A power of two, on which all hardware agrees. It falls slowly, since a client may be away."""
        size = max(HEADROOM * math.sqrt(max(squares, 0)), MIN_BOUND)
        wanted = min(math.ldexp(1, math.frexp(size)[1]), MAX_BOUND)
        self._bound.fill_(max(wanted, float(self._bound) / 2))

    def state(self) -> dict[str, Tensor]:
        return super().state() | self._optimiser.state() | {"bound": self._bound}
