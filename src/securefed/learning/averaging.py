"""FedAvg and FedPer with local epochs: without differential privacy, or with a whole client as its unit."""

from dataclasses import replace

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from securefed.dp.modules import copy_of, evaluating
from securefed.errors import RunError
from securefed.learning.budget import Budget
from securefed.learning.buffers import AveragedBuffers
from securefed.learning.examples import Draw, Indices, middle_draws
from securefed.learning.network import MAX_MOVE, Checkpoint, NetworkLearner, Objective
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
    weight. Each later sum also carries the module's buffers, and the validation loss of the model that the
    round began with.
    """

    def __init__(self, objective: Objective, settings: TrainingSettings) -> None:
        super().__init__(objective, settings)
        self._assets = torch.zeros((), dtype=torch.float64)
        self._judged = self.weights.clone()  # the model whose validation loss the next sum holds
        self._done = torch.tensor(False)
        module = objective.module
        # Buffers that a module does not save are no part of its model.
        names = dict(module.named_buffers()).keys() & module.state_dict() if objective.shares_buffers else ()
        personal = {name for name in names if objective.is_personal(name)}
        self._buffers = AveragedBuffers(module, set(names) - personal, personal)
        self._first_changes = self._try_buffers() if names else np.empty(0)

    def _try_buffers(self) -> Vector:
        """Which buffers a step changes, so that they are averaged from the first round on."""
        module = copy_of(self.objective.module)
        batches = self.objective.examples.batches(self._training[: self.settings.batch_size], middle_draws)
        with self.seeded(0):
            for batch in batches:
                self._loss_sum(module, batch)
        return self._buffers.changes(module)

    def describe(self) -> Query | None:
        if not self._assets:
            return Query("count", (COUNT, *self._buffers.segments()))
        validation = (COUNT, LOSS) if self.settings.validation else ()
        if self.round < self.settings.rounds:
            move = Segment(self.shared_size + 1, MAX_MOVE)
            return Query("update", (move, *self._buffers.segments(), *validation))
        return Query("validation", validation) if validation and not self._done else None

    def contribute(self) -> Vector:
        if not self._assets:
            return np.concatenate([[len(self._training)], self._first_changes])
        validation = [len(self.validating), self._judge()] if self.settings.validation else []
        if self.round == self.settings.rounds:
            return np.array(validation)
        move = self._train()
        if not np.abs(move).max() <= MAX_MOVE:
            raise RunError(f"training diverged in round {self.round + 1}: lower the learning rate")
        share = len(self._training) / float(self._assets)
        return np.concatenate(
            [share * move, [share], self._buffers.contribute(len(self._training)), validation]
        )

    def absorb(self, total: Vector) -> None:
        if not self._assets:
            self._assets.fill_(max(total[0], 1))
            self._buffers.note_changes(total[1:])
            return
        if self.settings.validation and self.round:
            self._keep_if_best(*total[-2:])
        if self.round == self.settings.rounds:
            self._done.fill_(True)
            return
        self.apply_move(total[: self.shared_size] / max(total[self.shared_size], 1 / float(self._assets)))
        self._buffers.absorb(total[self.shared_size + 1 : -2 if self.settings.validation else None])
        self._judged.copy_(self.weights)
        if not self.settings.validation:
            self._buffers.keep(self._newest_share())

    def _judge(self) -> float:
        self.load(self.weights)
        with evaluating(self.objective.module):
            return self._validation_sum(self.objective.module)

    def _keep_if_best(self, assets: float, loss: float) -> None:
        # With no validation asset anywhere the loss is NaN, no round beats this one, and the last is kept.
        self.losses[1, self.round - 1] = mean = loss / assets if assets else torch.nan
        if not (self.losses[1] < mean).any():
            self.kept.copy_(self._judged)
            self._buffers.keep()

    def checkpoint(self) -> Checkpoint:
        weights, buffers = super().checkpoint()
        return Checkpoint(weights, buffers if self.describe() else buffers | self._buffers.kept())

    def state(self) -> dict[str, Tensor]:
        own = {"assets": self._assets, "judged": self._judged, "done": self._done}
        return super().state() | own | self._buffers.state()

    def restore(self, state: bytes) -> None:
        if len(self._buffers.is_changing):  # It decides which other tensors the state has.
            self._buffers.is_changing.copy_(safetensors.torch.load(state)["changing"])
        super().restore(state)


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
