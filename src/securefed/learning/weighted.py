"""What the learners without privacy for each asset share: plain gradients, and sums weighted by assets."""

from abc import abstractmethod

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from securefed.dp.modules import copy_of, evaluating
from securefed.learning.buffers import AveragedBuffers
from securefed.learning.examples import Draw, Indices, middle_draws
from securefed.learning.network import Checkpoint, NetworkLearner, Objective
from securefed.learning.settings import TrainingSettings
from securefed.protocol.learner import Query, Segment, Vector

COUNT = Segment(1, 2.0**27, 1.0)
LOSS = Segment(1, 2.0**70, 2.0**-40)


class BatchLearner(NetworkLearner):
    """Takes unclipped gradients on batches of the assets that it does not hold out for validation."""

    def __init__(self, objective: Objective, settings: TrainingSettings) -> None:
        super().__init__(objective, settings)
        shuffled = self.generator().permutation(len(objective.examples))
        self.validating, self._training = np.split(shuffled, [int(settings.validation * len(shuffled))])

    def _gradient(self, weights: Tensor, assets: Indices, draw: Draw) -> tuple[Tensor, float]:
        """The gradient of the `assets`' mean loss and of the penalties, and the sum of their losses."""
        self.load(weights)
        gradient, total = torch.zeros_like(weights), 0.0
        for batch in self.objective.examples.batches(assets, draw):
            loss = self._loss_sum(self.objective.module, batch)
            gradient += self.gradient_of(loss)
            total += loss.item()
        gradient /= len(assets)
        if (penalty := self.penalty_gradient(weights)) is not None:
            gradient += penalty
        return gradient, total


class WeightedLearner(BatchLearner):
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

    @abstractmethod
    def _update_query(self) -> Query:
        """The part of a round's sum that trains the weights."""

    @abstractmethod
    def _update(self, share: float) -> Vector:
        """That part from this client, which has this `share` of the counted assets."""

    @abstractmethod
    def _apply(self, total: Vector) -> None:
        """Take that part of a round's total, and finish the round."""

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
            update = self._update_query()
            return Query(update.label, (*update.segments, *self._buffers.segments(), *validation))
        return Query("validation", validation) if validation and not self._done else None

    def contribute(self) -> Vector:
        if not self._assets:
            return np.concatenate([[len(self._training)], self._first_changes])
        validation = [len(self.validating), self._judge()] if self.settings.validation else []
        if self.round == self.settings.rounds:
            return np.array(validation)
        update = self._update(len(self._training) / float(self._assets))
        return np.concatenate([update, self._buffers.contribute(len(self._training)), validation])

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
        length = self._update_query().length
        self._apply(total[:length])
        self._buffers.absorb(total[length : -2 if self.settings.validation else None])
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
