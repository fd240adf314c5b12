"""FedAvg and FedPer with local epochs: without differential privacy, or with a whole client as its unit."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from securefed.dp.modules import evaluating
from securefed.errors import RunError
from securefed.learning.budget import Budget
from securefed.learning.examples import Draw, Indices
from securefed.learning.network import MAX_MOVE, NetworkLearner, Objective
from securefed.learning.optimiser import optimiser_of
from securefed.learning.settings import TrainingSettings
from securefed.protocol.learner import Query, Segment, Vector

COUNT = Segment(1, 2.0**27, 1.0)
LOSS = Segment(1, 2.0**70, 2.0**-40)


class LocalEpochs(NetworkLearner):
    """Each round, a client takes steps on batches of its own assets, and sends how far that moved it."""

    def __init__(self, objective: Objective, settings: TrainingSettings) -> None:
        super().__init__(objective, settings)
        self._optimiser = optimiser_of(settings, self.weights)
        shuffled = self.generator().permutation(len(objective.examples))
        self.validating, self._training = np.split(shuffled, [int(settings.validation * len(shuffled))])

    def _step(self, weights: Tensor, assets: Indices, draw: Draw) -> float:
        self.load(weights)
        gradient, total = torch.zeros_like(weights), 0.0
        for batch in self.objective.examples.batches(assets, draw):
            loss = self._loss_sum(self.objective.module, batch)
            gradient += self.gradient_of(loss)
            total += loss.item()
        gradient /= len(assets)
        if (penalty := self.penalty_gradient(weights)) is not None:
            gradient += penalty
        self._optimiser.step(weights, gradient, self.rate)
        return total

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


class WeightedAveraging(LocalEpochs):
    """Clients weigh in by their number of assets, which only ever travels inside a sum.

    A first sum counts the assets, so that each client can send its share of the average in one word a
    weight. Each later sum also carries the validation loss of the model that the round began with.
    """

    def __init__(self, objective: Objective, settings: TrainingSettings) -> None:
        super().__init__(objective, settings)
        self._assets = torch.zeros((), dtype=torch.float64)
        self._judged = self.weights.clone()  # the model whose validation loss the next sum holds
        self._done = torch.tensor(False)

    def describe(self) -> Query | None:
        if not self._assets:
            return Query("count", (COUNT,))
        validation = (COUNT, LOSS) if self.settings.validation else ()
        if self.round < self.settings.rounds:
            return Query("update", (Segment(self.shared_size + 1, MAX_MOVE), *validation))
        return Query("validation", validation) if validation and not self._done else None

    def contribute(self) -> Vector:
        if not self._assets:
            return np.array([len(self._training)], dtype=np.float64)
        validation = [len(self.validating), self._judge()] if self.settings.validation else []
        if self.round == self.settings.rounds:
            return np.array(validation)
        move = self._train()
        if not np.abs(move).max() <= MAX_MOVE:
            raise RunError(f"training diverged in round {self.round + 1}: lower the learning rate")
        share = len(self._training) / float(self._assets)
        return np.concatenate([share * move, [share], validation])

    def absorb(self, total: Vector) -> None:
        if not self._assets:
            self._assets.fill_(max(total[0], 1))
            return
        if self.settings.validation and self.round:
            self._keep_if_best(*total[-2:])
        if self.round == self.settings.rounds:
            self._done.fill_(True)
            return
        self.apply_move(total[: self.shared_size] / max(total[self.shared_size], 1 / float(self._assets)))
        self._judged.copy_(self.weights)

    def _judge(self) -> float:
        self.load(self.weights)
        with evaluating(self.objective.module):
            return self._validation_sum(self.objective.module)

    def _keep_if_best(self, assets: float, loss: float) -> None:
        # With no validation asset anywhere the loss is NaN, no round beats this one, and the last is kept.
        self.losses[1, self.round - 1] = mean = loss / assets if assets else torch.nan
        if not (self.losses[1] < mean).any():
            self.kept.copy_(self._judged)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"assets": self._assets, "judged": self._judged, "done": self._done}


class ClientPrivateAveraging(LocalEpochs):
    """DP-FedAvg (McMahan et al., 2018): each client's whole move is clipped, and all weigh the same."""

    def __init__(self, objective: Objective, settings: TrainingSettings, budget: Budget) -> None:
        super().__init__(objective, settings)
        self._clip, self._clients = budget.privacy.clip, budget.senders
        query = budget.query("update", self.shared_size, budget.round_charge(settings.rounds), self._clip)
        self._query = replace(query, segments=(Segment(self.shared_size, self._clip),))

    def describe(self) -> Query | None:
        return self._query if self.round < self.settings.rounds else None

    def contribute(self) -> Vector:
        try:
            move = self._train()
        except Exception:  # Stopping here would tell of the data.
            return np.zeros(self.shared_size)
        norm = float(np.linalg.norm(move))
        if not np.isfinite(norm):
            return np.zeros_like(move)
        return np.clip(move * (self._clip / max(norm, self._clip)), -self._clip, self._clip)

    def absorb(self, total: Vector) -> None:
        self.apply_move(total / self._clients)
