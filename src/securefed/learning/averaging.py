"""FedAvg and FedPer with local epochs: without differential privacy, or with a whole client as its unit."""

import numpy as np
from torch import Tensor

from securefed.errors import RunError
from securefed.learning.budget import Budget
from securefed.learning.clipping import clipped
from securefed.learning.examples import Draw, Indices
from securefed.learning.network import MAX_MOVE, Objective
from securefed.learning.optimiser import optimiser_of
from securefed.learning.settings import TrainingSettings
from securefed.learning.weighted import BatchLearner, WeightedLearner
from securefed.protocol.learner import Query, Segment, Vector


class LocalEpochs(BatchLearner):
    """Each round, a client takes steps on batches of its own assets, and sends how far that moved it."""

    def __init__(self, objective: Objective, settings: TrainingSettings) -> None:
        super().__init__(objective, settings)
        self._optimiser = optimiser_of(settings, self.weights)

    def _step(self, weights: Tensor, assets: Indices, draw: Draw) -> float:
        gradient, loss = self._gradient(weights, assets, draw)
        self._optimiser.step(weights, gradient, self.rate)
        return loss

    def _train(self) -> Vector:
        """Train a copy on this client's assets. Keep its personal layers, and return the rest's move."""
        random = self.generator(1, self.round)
        weights, loss = self.weights.clone(), 0.0
        steps = -(-len(self._training) // self.settings.batch_size)
        with self.seeded(int(random.integers(2**63))):
            for _ in range(self.settings.local_epochs):
                loss = sum(
                    self._step(weights, assets, lambda ids, count: random.random((len(ids), count)))
                    for assets in np.array_split(random.permutation(self._training), steps)
                )
        self.losses[0, self.round] = loss / len(self._training)
        self.weights[self.personal] = weights[self.personal]
        return (weights - self.weights)[self.shared].double().cpu().numpy()

    def state(self) -> dict[str, Tensor]:
        return super().state() | self._optimiser.state("optimiser")


class WeightedAveraging(WeightedLearner, LocalEpochs):
    """FedAvg (McMahan et al., 2017): the clients' moves are averaged by their numbers of assets."""

    def _update_query(self) -> Query:
        return Query("update", (Segment(self.shared_size + 1, MAX_MOVE),))

    def _update(self, share: float) -> Vector:
        move = self._train()
        if not np.abs(move).max() <= MAX_MOVE:
            raise RunError(f"training diverged in round {self.round + 1}: lower the learning rate")
        return np.append(share * move, share)

    def _apply(self, total: Vector) -> None:
        self.apply_move(total[:-1] / max(total[-1], 1 / float(self._assets)))


class ClientPrivateAveraging(LocalEpochs):
    """DP-FedAvg (McMahan et al., 2018): each client's whole move is clipped, and all weigh the same."""

    def __init__(self, objective: Objective, settings: TrainingSettings, budget: Budget) -> None:
        super().__init__(objective, settings)
        self._clip, self._clients = budget.privacy.clip, budget.senders
        self._query = budget.client_query("update", self.shared_size, settings.rounds)

    def describe(self) -> Query | None:
        return self._query if self.round < self.settings.rounds else None

    def contribute(self) -> Vector:
        try:
            move = self._train()
        except Exception:  # Stopping here would tell of the data.
            return np.zeros(self.shared_size)
        return clipped(move, self._clip)

    def absorb(self, total: Vector) -> None:
        self.apply_move(total / self._clients)
