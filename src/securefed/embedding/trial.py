"""A trial of a user's module and loss before joining, since later the others would only see a stop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from securefed.dp.generator import OwnGenerator
from securefed.dp.modules import check_reach, copy_of, trainable
from securefed.dp.nested import call, map_tensors, shapes_of
from securefed.errors import InputError, cause_of
from securefed.learning.examples import Batch, middle_draws
from securefed.learning.network import Objective
from securefed.learning.settings import Privacy, TrainingSettings

_BROADCASTING = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)


class _SameShapes(TorchFunctionMode):
    """Torch would only warn, broadcast outputs against targets, and train a useless model."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _BROADCASTING and args[0].shape != args[1].shape:
            raise ValueError(f"the target size differs from that of the outputs, {tuple(args[0].shape)}")
        return func(*args, **(kwargs or {}))


def try_out(objective: Objective, settings: TrainingSettings, privacy: Privacy | None) -> bool:
    """Take gradients on a copy of the module. Return whether it, or the loss, draws random numbers."""
    module, is_random = copy_of(objective.module), False
    if objective.penalty is not None:
        _try_penalty(objective.penalty, module)
    for batch in _batches(objective, settings, privacy):
        try:
            is_random |= _try_batch(objective, module, batch, must_be_finite=privacy is None)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the module or loss fails on this data, with inputs of shape {shapes_of(batch.inputs)} "
                f"and targets of {shapes_of(batch.targets)}, assets first: {cause_of(error)}"
            ) from error
    if objective.penalty is not None:  # It may read what a pass has left in the module.
        _try_penalty(objective.penalty, module)
    if objective.template is not None:
        check_unchanged(objective.template, module)
    return is_random


def check_unchanged(module: nn.Module, used: nn.Module) -> None:
    """Refuse a `module` whose `used` copy has other values in what it saves and does not train."""
    before = module.state_dict()
    for name, value in used.state_dict(keep_vars=True).items():
        # The buffers of a parametrisation see only weights.
        if (isinstance(value, nn.Parameter) and value.requires_grad) or ".parametrizations." in f".{name}":
            continue
        if name not in before or not torch.equal(value.nan_to_num(), before[name].nan_to_num()):
            raise InputError(
                f"the module keeps statistics in {name!r}, which would carry data into the model without "
                "noise: use LayerNorm or GroupNorm, as securefed.fix does"
            )


def _try_penalty(penalty: Callable[[nn.Module], Tensor], module: nn.Module) -> None:
    weights = list(trainable(module).values())
    try:
        with OwnGenerator(0) as generator:
            value = penalty(module)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise ValueError("it must give one number, computed by torch from the module's trainable weights")
        check_reach(value, weights)
        if generator.draws:
            raise ValueError("it draws random numbers")
        if not all(
            part.isfinite().all() for part in torch.autograd.grad(value, weights, materialize_grads=True)
        ):
            raise ValueError("its gradient at the starting weights is not finite")
    except InputError:
        raise InputError(
            "the penalty reads another module's weights: use the module that it is given"
        ) from None
    except Exception as error:
        raise InputError(
            f"the penalty, a function of the module's weights alone, fails: {cause_of(error)}"
        ) from error


def _batches(objective: Objective, settings: TrainingSettings, privacy: Privacy | None) -> Iterator[Batch]:
    """Batches of each size that training will use."""
    everyone = np.arange(len(objective.examples))
    validating, training = np.split(everyone, [int(settings.validation * len(everyone))])
    parts = np.array_split(training, -(-len(training) // settings.batch_size))
    if not settings.local_epochs:  # Every draw is a full batch.
        parts = list(np.resize(training, (len(parts), min(len(training), settings.batch_size))))
    parts += [
        np.append(validating[start:], training)[: len(parts[0])] for start in validating[:: len(parts[0])]
    ]
    if privacy and privacy.unit == "asset":
        parts = parts[:1]  # The per-asset gradients try every asset themselves.
    for part in parts:
        yield from objective.examples.batches(part, middle_draws)


def _try_batch(objective: Objective, module: nn.Module, batch: Batch, *, must_be_finite: bool) -> bool:
    weights: list[Tensor] = list(trainable(module).values())
    inputs, targets = batch.to(weights[0].device)
    with OwnGenerator(0) as generator:
        outputs = call(module, inputs)
        with _SameShapes():
            loss = objective.losses(outputs, targets).sum()
        if plain := check_reach(loss, weights):
            again, targets = batch.to(weights[0].device)
            check_reach(
                objective.losses(call(module, map_tensors(Tensor.detach, again)), targets).sum(),
                weights,
                plain,
            )
        draws = generator.draws
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    if generator.draws > draws:
        raise InputError(
            "the module draws random numbers in its backward pass: keep dropout out of checkpoints"
        )
    if sparse := next(
        (name for name, part in zip(trainable(module), gradients, strict=True) if part.is_sparse), ""
    ):
        raise InputError(f"{sparse} has a sparse gradient: leave out sparse=True")
    if must_be_finite and not all(part.isfinite().all() for part in gradients):
        raise ValueError("the gradient at the starting weights is not finite")
    return draws > 0
