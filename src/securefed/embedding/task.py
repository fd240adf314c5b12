"""From a user's module, loss and data to a task that trains as the agreement says, or a refusal."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from securefed.dp.layers import check_module
from securefed.dp.modules import copy_of, frozen_layers, frozen_statistics, trainable
from securefed.embedding.agreement import Agreement, Terms
from securefed.embedding.items import Items
from securefed.embedding.trial import try_out
from securefed.errors import InputError
from securefed.learning.budget import check_fleet
from securefed.learning.network import Task

Loss = Callable[[Any, Tensor], Tensor]


def task_of(
    agreement: Agreement,
    client: str,
    module: nn.Module,
    loss: Loss,
    data: Sequence[Any],
    device: torch.device | str,
) -> Task:
    """The task of the named `client`, on a copy of `module` that has been tried on all of `data`."""
    terms = agreement.terms
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of torch.nn.Module, not {module!r:.80}")
    if not callable(loss) or isinstance(loss, type):
        raise InputError(
            f"loss must be a function of outputs and targets, such as MSELoss(), not {loss!r:.80}"
        )
    own = _starting_module(module, agreement, device)
    if terms.privacy and terms.privacy.unit == "asset":
        check_module(own)

    def losses(outputs: Any, targets: Tensor) -> Tensor:
        # Like the module, a loss could keep state, and so carry one asset into another's gradient.
        fresh = copy_of(loss) if terms.privacy and isinstance(loss, nn.Module) else loss
        mean: Tensor = fresh(outputs, targets).mean()
        return mean.expand(len(targets))

    items = Items(data, own)
    check_fleet(terms.privacy, client, len(items))
    task = Task(client, own, losses, items, terms.personal, order=terms.trainable)
    return replace(task, is_random=try_out(task, terms.training, terms.privacy))


def _starting_module(module: nn.Module, agreement: Agreement, device: torch.device | str) -> nn.Module:
    if not trainable(module):
        raise InputError("the module has nothing to train")
    if odd := next((name for name, weight in module.named_parameters() if weight.is_complex()), None):
        raise InputError(f"{odd} is complex: keep its real and imaginary parts in real parameters")
    try:
        own = copy_of(module)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(f"the module cannot be copied: {error}") from None
    try:
        own.load_state_dict(safetensors.torch.load(agreement.start))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"the module is not the agreement's: {' '.join(str(error).split())}") from None
    _check_frozen(own, agreement.terms)
    frozen = frozen_layers(own)
    own.train()
    for layer in frozen:
        layer.training = False
    # Half precision cannot hold an optimiser's small numbers, so training keeps float32 weights.
    for tensor in (*own.parameters(), *own.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    try:
        return own.to(device)
    except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts that it was built with CUDA
        raise InputError(f"cannot use the device {str(device)!r}: {error}") from None


def _check_frozen(module: nn.Module, terms: Terms) -> None:
    """All members must train the same weights. They may declare them in any order."""
    if terms.trainable is None or terms.frozen is None:
        return
    weights = dict(module.named_parameters(remove_duplicate=False))
    if missing := next((name for name in terms.trainable if name not in weights), None):
        raise InputError(f"the agreement trains {missing}, which is no parameter of this module")
    agreed = {id(weights[name]) for name in terms.trainable}
    if len(agreed) < len(terms.trainable):
        raise InputError("this module ties weights that the agreement's keeps apart")
    for name, weight in weights.items():
        if weight.requires_grad != (id(weight) in agreed):
            here, there = ("trainable", "frozen or tied") if weight.requires_grad else ("frozen", "trainable")
            raise InputError(f"{name} is {here} in this module, and {there} in the agreement's")
    if differing := set(frozen_statistics(module)) ^ set(terms.frozen):
        name = min(differing)
        where, remedy = ("the agreement's", "eval") if name in terms.frozen else ("this", "train")
        raise InputError(f"layer {name!r} is frozen in {where} module only: call {remedy}() on it")
