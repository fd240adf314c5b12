"""What every learner of a torch module has: a replica of its weights, a schedule and saved state."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from securefed.dp.generator import OwnGenerator
from securefed.dp.modules import copy_of, follow_weights, trainable
from securefed.dp.nested import call
from securefed.errors import InputError, RunError
from securefed.learning.examples import Batch, Examples, Indices, middle_draws
from securefed.learning.optimiser import ServerAdam
from securefed.learning.settings import TrainingSettings
from securefed.learning.trainer import Tensors
from securefed.protocol.learner import Query, Vector

MAX_MOVE = 64.0  # of one weight in one round
SETTLING_STEPS = 50  # of spectral normalisation's power iteration, for a model that will take no more


@dataclass(frozen=True)
class Objective:
    """One client's module and data. The module is in training mode, at the shared starting weights.

    `client` names the client and seeds its order of batches, and `examples` are its assets.
    """

    client: str
    module: nn.Module
    losses: Callable[[Any, Any], Tensor]  # from a batch's outputs and targets, one loss an asset
    examples: Examples
    personal: Sequence[str] = ()  # submodules or parameters that stay with the client (FedPer)
    separable: bool = False  # the module is known to keep no state from one asset to the next
    order: Sequence[str] | None = None  # of the trainable parameters in a sum, if not the module's own
    is_random: bool = False  # the module or the loss draws from torch's generator
    penalty: Callable[[nn.Module], Tensor] | None = None  # a term of the loss that reads only weights
    shares_buffers: bool = True  # averages buffers such as running statistics, unless the run is private
    template: nn.Module | None = None  # a copy of the module that sees no data, to make the models from

    def is_personal(self, name: str) -> bool:
        """Whether the parameter or buffer of this `name` stays with the client."""
        return any(_is_within(name, layer) for layer in self.personal)


class Checkpoint(NamedTuple):
    """A model at one moment: its trainable weights as one vector, and buffers by name."""

    weights: Tensor
    buffers: dict[str, Tensor]


class NetworkLearner(ABC):
    """A `Trainer` of the `objective`'s module under the `settings`.

    Between rounds `weights` holds the shared model and this client's personal layers.
    """

    def __init__(self, objective: Objective, settings: TrainingSettings) -> None:
        self.objective, self.settings = objective, settings
        named = trainable(objective.module, objective.order)
        self.parameters = list(named.values())
        is_personal = _personal_entries(named, objective)
        self.weights = nn.utils.parameters_to_vector(self.parameters).detach()
        # A slice spares the copy that an index costs, in the usual case of nothing personal.
        self.shared: Tensor | slice = (~is_personal).nonzero()[:, 0] if objective.personal else slice(None)
        self.personal = is_personal.nonzero()[:, 0]
        self.shared_size = len(self.weights) - len(self.personal)
        self.kept = self.weights.clone()  # the model to end with
        self.validating: Indices = np.empty(0, np.intp)  # the assets that are held out of training
        self._round = torch.zeros((), dtype=torch.int64)
        self.losses = torch.full((2, settings.rounds), torch.nan, dtype=torch.float64)  # training, validation
        self._server = ServerAdam(self.shared_size) if settings.server_rate else None
        self._template = objective.module if objective.template is None else objective.template

    @abstractmethod
    def describe(self) -> Query | None: ...

    @abstractmethod
    def contribute(self) -> Vector: ...

    @abstractmethod
    def absorb(self, total: Vector) -> None: ...

    @property
    def round(self) -> int:
        """How many rounds of training are done."""
        return int(self._round)

    @property
    def rate(self) -> float:
        """The learning rate of this round's gradient steps."""
        return self._scheduled(self.settings.learning_rate)

    def _scheduled(self, rate: float) -> float:
        cosine = (1 + math.cos(math.pi * self.round / self.settings.rounds)) / 2
        return rate * (cosine if self.settings.schedule == "cosine" else 1)

    def generator(self, *purpose: int) -> np.random.Generator:
        """Repeatable randomness, for choices that no privacy guarantee rests on."""
        return np.random.default_rng(
            [self.settings.seed, zlib.crc32(self.objective.client.encode()), *purpose]
        )

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        """For passes through the module. Our own generator slows each operation, so not all get one."""
        return OwnGenerator(seed) if self.objective.is_random else nullcontext()

    def load(self, weights: Tensor, into: nn.Module | None = None) -> None:
        """Write flat weights into the objective's module, or into a copy of it."""
        parameters = self.parameters if into is None else list(trainable(into, self.objective.order).values())
        pieces = weights.split([parameter.numel() for parameter in parameters])
        with torch.no_grad():
            for parameter, piece in zip(parameters, pieces, strict=True):
                parameter.copy_(piece.view_as(parameter))
        if into is None and not self.objective.separable:
            follow_weights(self.objective.module)

    def penalty_gradient(self, weights: Tensor) -> Tensor | None:
        """The gradient of the loss's terms that read no data, if it has any. `weights` must be loaded."""
        settings, penalty = self.settings, self.objective.penalty
        if not (settings.l1_penalty or settings.l2_penalty or settings.proximal or penalty):
            return None
        gradient = settings.l1_penalty * weights.sign() + 2 * settings.l2_penalty * weights
        gradient[self.shared] += settings.proximal * (weights - self.weights)[self.shared]
        if penalty:
            gradient += self.gradient_of(penalty(self.objective.module))
            if not gradient.isfinite().all():
                raise RunError(f"the penalty's gradient is not finite in round {self.round + 1}")
        return gradient

    def gradient_of(self, loss: Tensor) -> Tensor:
        """The gradient of a `loss` of the objective's module, as one vector."""
        parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat([part.ravel() for part in parts])

    def apply_move(self, move: Vector) -> None:
        """End a round of local steps, in which the clients moved the shared weights by `move` on average."""
        if self._server:
            move = self._server.step(move, self._scheduled(self.settings.server_rate))
        self.weights[self.shared] += torch.from_numpy(move).to(self.weights)
        self.finish_round()

    def finish_round(self) -> None:
        """Count a round whose model is in `weights`, and take it into the average of the last ones."""
        self._round += 1
        if not self.settings.validation:
            self.kept.lerp_(self.weights, self._newest_share())

    def _newest_share(self) -> float:
        """The share of the round that has just ended in the average of the last rounds."""
        averaged = max(1, round(self.settings.average * self.settings.rounds))
        return 1 / max(1, self.round - (self.settings.rounds - averaged))

    def state(self) -> dict[str, Tensor]:
        """Every tensor that changes, but for buffers. Restoring writes into them, so none is replaced."""
        own = {"weights": self.weights, "kept": self.kept, "round": self._round, "losses": self.losses}
        return own | self._server.state() if self._server else own

    def save(self) -> bytes:
        # A pass may leave a view or another shape in a buffer, and safetensors takes no view.
        buffers = {
            f"buffer.{name}": buffer.detach().clone(memory_format=torch.contiguous_format)
            for name, buffer in self.objective.module.named_buffers()
        }
        return safetensors.torch.save(self.state() | buffers)

    def restore(self, state: bytes) -> None:
        saved = safetensors.torch.load(state)
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
        for name, buffer in self.objective.module.named_buffers():
            buffer.data = saved[f"buffer.{name}"].to(buffer.device, copy=True)

    def progress(self) -> float:
        return self.round / self.settings.rounds

    def checkpoint(self) -> Checkpoint:
        """A copy of the model that the last sum gave. After the last of all sums, it is the one to keep."""
        buffers = {name: value.detach().clone() for name, value in self._template.named_buffers()}
        return Checkpoint((self.weights if self.describe() else self.kept).clone(), buffers)

    def module_at(self, checkpoint: Checkpoint) -> nn.Module:
        """A copy of the module with the `checkpoint`'s values, ready to predict."""
        module = copy_of(self._template)
        self.load(checkpoint.weights, into=module)
        for name, buffer in module.named_buffers():
            buffer.data = checkpoint.buffers.get(name, buffer).clone()
        follow_weights(module, SETTLING_STEPS)
        return module.eval()

    def validation_loss(self, module: nn.Module) -> float:
        """The mean loss of a copy of the `module` on this client's held-out assets, or NaN without any."""
        if not len(self.validating):
            return math.nan
        return self._validation_sum(module) / len(self.validating)

    def _validation_sum(self, module: nn.Module) -> float:
        batches = self.objective.examples.batches(self.validating, middle_draws)
        with torch.no_grad(), self.seeded(self.round):
            return float(sum(self._loss_sum(module, batch).item() for batch in batches))

    def _loss_sum(self, module: nn.Module, batch: Batch) -> Tensor:
        inputs, targets = batch.to(self.weights.device)
        return self.objective.losses(call(module, inputs), targets).sum()

    def export(self) -> Tensors:
        state = self.module_at(self.checkpoint()).state_dict()
        return {name: value.cpu().numpy().copy() for name, value in state.items()}

    def curves(self) -> dict[str, list[float]]:
        curves = zip(("training", "validation"), self.losses, strict=True)
        return {name: losses.tolist() for name, losses in curves if not losses.isnan().all()}


def _is_within(name: str, layer: str) -> bool:
    return name == layer or name.startswith(f"{layer}.")


def _personal_entries(named: dict[str, nn.Parameter], objective: Objective) -> Tensor:
    names = [*named, *dict(objective.module.named_buffers())]
    for layer in objective.personal:
        if not any(_is_within(name, layer) for name in names):
            raise InputError(f"the module has no trainable layer named {layer!r} to keep personal")
    flags = [objective.is_personal(name) for name in named]
    if all(flags):
        raise InputError("the module has no trainable layer left to share")
    return torch.tensor(flags).repeat_interleave(torch.tensor([value.numel() for value in named.values()]))
