"""FedAvg and FedPer with differential privacy for each asset: clipped gradients under Gaussian noise."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from securefed.dp.gradients import ClippedGradients
from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.examples import middle_draws
from securefed.learning.network import MAX_MOVE, NetworkLearner, Objective
from securefed.learning.optimiser import SplitOptimiser, optimiser_of
from securefed.learning.randomness import Randomness
from securefed.learning.settings import TrainingSettings
from securefed.protocol.learner import Query, Segment, Vector

# Where training comes to rest, a penalty's gradient balances the assets' mean one, which is at most one clip.
PENALTY_CLIPS = 4
LARGE_WEIGHT = 16  # the root mean square of the weights up to which l2_penalty acts in full


class AssetPrivate(NetworkLearner):
    """Steps on sums of clipped gradients. `budget` sets their size and their noise."""

    _query: Query

    def __init__(
        self, objective: Objective, settings: TrainingSettings, budget: Budget, randomness: Randomness
    ) -> None:
        super().__init__(objective, settings)
        self._privacy, self._assets = budget.privacy, budget.units
        # How many assets a step takes on average, by public values: the real number must not show.
        self._in_sum = budget.units * budget.privacy.sampling_rate / budget.cohorts
        self._at_client = self._in_sum / budget.senders
        self._charge, self._randomness = budget.round_charge(settings.rounds), randomness
        self._gradients = ClippedGradients(
            objective.module, objective.losses, separable=objective.separable, order=objective.order
        )
        if not objective.separable:
            everyone = np.arange(len(objective.examples))
            batches = objective.examples.private_batches(everyone, middle_draws)
            are_finite = [self._gradients.check(*batch.to(self.weights.device)) for batch in batches]
            if not any(are_finite):
                raise InputError("no asset has a finite gradient at the starting weights")

    def describe(self) -> Query | None:
        return self._query if self.round < self.settings.rounds else None

    def _clipped_sum(self, weights: Tensor, step: int) -> Tensor:
        """The sum of the sampled assets' gradients, each clipped over shared and personal layers together."""
        examples = self.objective.examples
        self.load(weights)
        total, losses = torch.zeros(len(weights), dtype=torch.float64), [torch.empty(0)]

        def draws(ids: NDArray[np.uint64], purpose: str, count: int) -> Vector:
            return self._randomness.assets.uniform(ids, step, purpose, count)

        def is_sampled(ids: NDArray[np.uint64]) -> NDArray[np.bool_]:
            return draws(ids, "sample", 1)[:, 0] < self._privacy.sampling_rate

        chosen = np.arange(len(examples))
        # Sampling amplifies privacy only while it is secret, and the time that a step takes would show it.
        if not self._randomness.hides_sample:
            chosen = chosen[is_sampled(examples.ids)]
        for batch in examples.private_batches(chosen, lambda ids, count: draws(ids, "rows", count)):
            counted = is_sampled(batch.ids)
            gradient, batch_losses = self._gradients.sum(
                *batch.to(self.weights.device),
                self._privacy.clip,
                ids=batch.ids,
                draws=draws,
                counted=counted,
            )
            total += gradient.cpu()
            losses.append(batch_losses[torch.from_numpy(counted)])
        self.losses[0, self.round] = torch.cat(losses).nanmean()
        return total

    def _noised(self, clipped_sum: Tensor) -> Vector:
        return self._randomness.noise.add(
            clipped_sum.numpy(), self._privacy.clip, self._charge.noise_multiplier
        )

    def _penalty_sum(self, weights: Tensor) -> Tensor:
        """The penalties' gradient for a client's assets. It reads no data, so it needs no noise."""
        gradient = self.penalty_gradient(weights)
        if gradient is None:
            return torch.zeros(len(weights), dtype=torch.float64)
        return self._at_client * gradient.double().cpu()

    def _mean(self, noisy_sum: Vector, assets: float) -> Tensor:
        """The gradient to step on, from the sum over about this many `assets`."""
        scale = assets
        if self.settings.optimiser == "adamw":  # It is blind to scale, and its saved state is in this one.
            scale = self._assets * self._privacy.sampling_rate * self._privacy.clip
        return torch.from_numpy(noisy_sum / scale).to(self.weights)


class SharedSteps(AssetPrivate):
    """One step a round, on the sum of all clients' gradients. The protocol adds the noise."""

    def __init__(
        self, objective: Objective, settings: TrainingSettings, budget: Budget, randomness: Randomness
    ) -> None:
        super().__init__(objective, settings, budget, randomness)
        self._optimiser = SplitOptimiser(settings, self.weights, self.shared, self.personal)
        clip = budget.privacy.clip
        # From public values, since only a client itself knows whether it has a penalty of its own.
        per_weight = settings.l1_penalty + 2 * settings.l2_penalty * LARGE_WEIGHT
        self._most_penalty = self._at_client * (
            PENALTY_CLIPS * clip + per_weight * math.sqrt(self.shared_size)
        )
        query = budget.query("gradient", self.shared_size, self._charge, clip)
        self._query = replace(query, norm=query.norm + budget.senders * self._most_penalty)

    def contribute(self) -> Vector:
        total = self._clipped_sum(self.weights, self.round)
        penalty = self._penalty_sum(self.weights)
        if len(self.personal):
            # Later gradients are taken at this head, so it needs the full noise although it is never sent.
            noisy_sum = self._noised(total[self.personal]) + penalty[self.personal].numpy()
            self._optimiser.step_personal(self._mean(noisy_sum, self._at_client), self.rate)
        # The penalty travels in the sum, so replicas agree even if clients' penalties differ. It gets the
        # part of the sum's range and norm that the assets cannot fill.
        room, penalty = 0.99 * self._assets * self._privacy.clip, penalty[self.shared]
        if (norm := float(penalty.norm())) > self._most_penalty:
            penalty *= self._most_penalty / norm
        return total[self.shared].add_(penalty.clamp_(-room, room)).numpy()

    def absorb(self, total: Vector) -> None:
        self._optimiser.step_shared(self._mean(total, self._in_sum), self.rate)
        self.finish_round()

    def state(self) -> dict[str, Tensor]:
        return super().state() | self._optimiser.state()


class LocalSteps(AssetPrivate):
    """Several steps a round at each client, each with the full noise. Their moves are averaged equally."""

    def __init__(
        self, objective: Objective, settings: TrainingSettings, budget: Budget, randomness: Randomness
    ) -> None:
        super().__init__(objective, settings, budget, randomness)
        self._optimiser = optimiser_of(settings, self.weights)
        self._query = Query("update", (Segment(self.shared_size + 1, MAX_MOVE),), self._charge)

    def contribute(self) -> Vector:
        weights = self.weights.clone()
        for step in range(self._charge.steps):
            clipped_sum = self._clipped_sum(weights, self.round * self._charge.steps + step)
            noisy_sum = self._noised(clipped_sum) + self._penalty_sum(weights).numpy()
            self._optimiser.step(weights, self._mean(noisy_sum, self._at_client), self.rate)
        self.weights[self.personal] = weights[self.personal]
        return np.append((weights - self.weights)[self.shared].double().cpu().numpy(), 1.0)

    def absorb(self, total: Vector) -> None:
        self.apply_move(total[:-1] / max(total[-1], 1))

    def state(self) -> dict[str, Tensor]:
        return super().state() | self._optimiser.state("optimiser")
