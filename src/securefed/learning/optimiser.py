"""Optimisers on one flat vector, with their state in plain sight for saving.

The local ones take the same steps as those of `torch.optim`, whose first use takes seconds to import.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from securefed.learning.settings import TrainingSettings
from securefed.protocol.learner import Vector

EPS = 1e-8


class Optimiser(ABC):
    """Takes gradient steps on a vector like `weights`. The other arguments are the settings of that name."""

    def __init__(self, weights: Tensor, weight_decay: float, momentum: float = 0.9) -> None:
        self._weight_decay, self._momentum = weight_decay, momentum
        self.first, self.second = torch.zeros_like(weights), torch.zeros_like(weights)
        self.steps = torch.zeros((), dtype=torch.int64)

    def step(self, weights: Tensor, gradient: Tensor, rate: float) -> None:
        """Move `weights` in place, with the learning rate `rate`."""
        self.steps += 1
        self._descend(weights, self._decay(weights, gradient, rate), rate)

    def state(self, prefix: str) -> dict[str, Tensor]:
        """Every tensor that changes, under names that begin with `prefix`."""
        return {f"{prefix}.first": self.first, f"{prefix}.second": self.second, f"{prefix}.steps": self.steps}

    def _decay(self, weights: Tensor, gradient: Tensor, rate: float) -> Tensor:
        """Apply the weight decay, and return the gradient to follow."""
        return gradient.add(weights, alpha=self._weight_decay)

    @abstractmethod
    def _descend(self, weights: Tensor, gradient: Tensor, rate: float) -> None: ...


class SGD(Optimiser):
    """Stochastic gradient descent with momentum."""

    def _descend(self, weights: Tensor, gradient: Tensor, rate: float) -> None:
        weights.add_(self.first.mul_(self._momentum).add_(gradient), alpha=-rate)


class RMSprop(Optimiser):
    """Divides each gradient by the root of its running mean square."""

    SECOND_DECAY = 0.99

    def _descend(self, weights: Tensor, gradient: Tensor, rate: float) -> None:
        self.second.mul_(self.SECOND_DECAY).addcmul_(gradient, gradient, value=1 - self.SECOND_DECAY)
        self.first.mul_(self._momentum).addcdiv_(gradient, self.second.sqrt().add_(EPS))
        weights.add_(self.first, alpha=-rate)


class Adam(Optimiser):
    """Adam (Kingma and Ba, 2015). The momentum is its beta 1."""

    SECOND_DECAY = 0.999

    def _descend(self, weights: Tensor, gradient: Tensor, rate: float) -> None:
        steps = int(self.steps)
        self.first.lerp_(gradient, 1 - self._momentum)
        self.second.mul_(self.SECOND_DECAY).addcmul_(gradient, gradient, value=1 - self.SECOND_DECAY)
        scale = (self.second / (1 - self.SECOND_DECAY**steps)).sqrt_().add_(EPS)
        weights.addcdiv_(self.first, scale, value=-rate / (1 - self._momentum**steps))


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly (Loshchilov and Hutter, 2019)."""

    def _decay(self, weights: Tensor, gradient: Tensor, rate: float) -> Tensor:
        weights.mul_(1 - rate * self._weight_decay)
        return gradient


_OPTIMISERS: dict[str, type[Optimiser]] = {"adamw": AdamW, "adam": Adam, "sgd": SGD, "rmsprop": RMSprop}


def optimiser_of(settings: TrainingSettings, weights: Tensor) -> Optimiser:
    """The local optimiser that the `settings` name, for a vector like `weights`."""
    return _OPTIMISERS[settings.optimiser](weights, settings.weight_decay, settings.momentum)


class SplitOptimiser:
    """Steps on the `shared` and the `personal` entries of `weights` apart, in place, by the `settings`."""

    def __init__(
        self, settings: TrainingSettings, weights: Tensor, shared: Tensor | slice, personal: Tensor
    ) -> None:
        self._weights, self._entries = weights, {"shared": shared, "own": personal}
        self._optimisers = {part: optimiser_of(settings, weights[at]) for part, at in self._entries.items()}

    def step_shared(self, gradient: Tensor, rate: float) -> None:
        """Follow the `gradient` of the shared entries, with the learning rate `rate`."""
        self._step("shared", gradient, rate)

    def step_personal(self, gradient: Tensor, rate: float) -> None:
        """Follow the `gradient` of the personal entries, with the learning rate `rate`."""
        self._step("own", gradient, rate)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that changes, but for the weights."""
        return self._optimisers["shared"].state("shared") | self._optimisers["own"].state("own")

    def _step(self, part: str, gradient: Tensor, rate: float) -> None:
        weights = self._weights[self._entries[part]]  # a view for a slice, and a copy otherwise
        self._optimisers[part].step(weights, gradient, rate)
        self._weights[self._entries[part]] = weights


class ServerAdam:
    """The server's step of FedAdam (Reddi et al., 2021, Algorithm 2), for `size` weights.

    Every client takes it by itself. NumPy rounds each operation alike on all machines, so replicas agree.
    """

    FIRST_DECAY, SECOND_DECAY, ADAPTIVITY = 0.9, 0.99, 1e-3

    def __init__(self, size: int) -> None:
        self._first, self._second = np.zeros(size), np.full(size, self.ADAPTIVITY**2)

    def step(self, move: Vector, rate: float) -> Vector:
        """The move to make in place of the clients' mean `move`, with the server's learning rate `rate`."""
        self._first[:] = self.FIRST_DECAY * self._first + (1 - self.FIRST_DECAY) * move
        self._second[:] = self.SECOND_DECAY * self._second + (1 - self.SECOND_DECAY) * move * move
        step: Vector = rate * self._first / (np.sqrt(self._second) + self.ADAPTIVITY)
        return step

    def state(self) -> dict[str, Tensor]:
        """Views of both running means."""
        return {
            "server.first": torch.from_numpy(self._first),
            "server.second": torch.from_numpy(self._second),
        }
