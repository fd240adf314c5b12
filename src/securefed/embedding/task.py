"""The task of training a user's torch module on a user's items."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from securefed.dp.layers import check_module
from securefed.dp.modules import (
    check_is_module,
    checked_copy,
    copy_of,
    frozen_statistics,
    start_training,
    trainable,
)
from securefed.dp.nested import Nested, tensors_of
from securefed.embedding.configurations import ModuleConfiguration
from securefed.embedding.items import Items
from securefed.embedding.trial import try_out
from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.network import Checkpoint, NetworkLearner, Objective
from securefed.learning.strategies import network_learner
from securefed.learning.task import Task

Loss = Callable[[Any, Any], Tensor]
Penalty = Callable[[nn.Module], Tensor]


@dataclass(frozen=True, eq=False)
class ModuleTask(Task[ModuleConfiguration, Any, nn.Module]):
    """Trains a copy of `module` by `loss`, from the safetensors in `start`, on the torch `device`.

    `penalty` is a further term of the loss, as a function of that copy.
    """

    module: nn.Module
    loss: Loss
    start: bytes
    device: torch.device | str = "cpu"
    penalty: Penalty | None = None

    def __post_init__(self) -> None:
        check_is_module(self.module)
        if not callable(self.loss) or isinstance(self.loss, type):
            raise InputError(
                f"loss must be a function of outputs and targets, such as MSELoss(), not {self.loss!r:.80}"
            )
        self.objective  # noqa: B018 (it refuses data that has no length)
        super().__post_init__()

    @cached_property
    def objective(self) -> Objective:
        """The copy of the module at its starting weights, with the items and the loss."""
        agreed, loss = self.configuration, self.loss
        module = _starting_module(self.module, agreed, self.start, self.device)
        if agreed.privacy and agreed.privacy.unit == "asset":
            check_module(module)

        def losses(outputs: Any, targets: Nested) -> Tensor:
            # Like the module, a loss could keep state, and so carry one asset into another's gradient.
            fresh = copy_of(loss) if agreed.privacy and isinstance(loss, nn.Module) else loss
            mean: Tensor = fresh(outputs, targets).mean()
            return mean.expand(len(tensors_of(targets)[0]))

        items = Items(self.assets, module, agreed.training.batch_size)
        return Objective(
            self.client,
            module,
            losses,
            items,
            agreed.personal,
            order=agreed.trainable,
            penalty=self.penalty,
            shares_buffers=agreed.buffers == "averaged",
        )

    def _build_learner(self, budget: Budget | None) -> NetworkLearner:
        training = self.configuration.training
        is_random = try_out(self.objective, training, self.configuration.privacy)
        return network_learner(
            replace(self.objective, is_random=is_random), training, budget, self.randomness
        )

    def digest(self) -> bytes:
        return hashlib.sha256(self.objective.examples.ids.tobytes()).digest()

    def result(self, checkpoint: Checkpoint | None = None) -> nn.Module:
        """The model at a `checkpoint`, or else the latest one, in the types of the user's module."""
        learner = self.learner
        assert isinstance(learner, NetworkLearner)
        model = learner.module_at(checkpoint or learner.checkpoint())
        given = _tensors(self.module)
        for name, tensor in _tensors(model).items():
            tensor.data = tensor.data.to(given.get(name, tensor).dtype)
        return model


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _starting_module(
    module: nn.Module, agreed: ModuleConfiguration, start: bytes, device: torch.device | str
) -> nn.Module:
    if not trainable(module):
        raise InputError("the module has nothing to train")
    if odd := next((name for name, weight in module.named_parameters() if weight.is_complex()), None):
        raise InputError(f"{odd} is complex: keep its real and imaginary parts in real parameters")
    own = checked_copy(module)
    try:
        own.load_state_dict(safetensors.torch.load(start))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"the module is not the agreement's: {' '.join(str(error).split())}") from None
    _check_frozen(own, agreed)
    start_training(own)
    # Half precision cannot hold an optimiser's small numbers, so training keeps float32 weights.
    for tensor in (*own.parameters(), *own.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    try:
        return own.to(device)
    except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts that it was built with CUDA
        raise InputError(f"cannot use the device {str(device)!r}: {error}") from None


def _check_frozen(module: nn.Module, agreed: ModuleConfiguration) -> None:
    """All members must train the same weights. They may declare them in any order."""
    if agreed.trainable is None or agreed.frozen is None:
        return
    weights = dict(module.named_parameters(remove_duplicate=False))
    if missing := next((name for name in agreed.trainable if name not in weights), None):
        raise InputError(f"the agreement trains {missing}, which is no parameter of this module")
    trained = {id(weights[name]) for name in agreed.trainable}
    if len(trained) < len(agreed.trainable):
        raise InputError("this module ties weights that the agreement's keeps apart")
    for name, weight in weights.items():
        if weight.requires_grad != (id(weight) in trained):
            here, there = ("trainable", "frozen or tied") if weight.requires_grad else ("frozen", "trainable")
            raise InputError(f"{name} is {here} in this module, and {there} in the agreement's")
    if differing := set(frozen_statistics(module)) ^ set(agreed.frozen):
        name = min(differing)
        where, remedy = ("the agreement's", "eval") if name in agreed.frozen else ("this", "train")
        raise InputError(f"layer {name!r} is frozen in {where} module only: call {remedy}() on it")
