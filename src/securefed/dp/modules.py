"""What private and plain training both need to know of a user's torch module."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from securefed.errors import InputError, cause_of


def check_is_module(module: object) -> None:
    """Refuse what a user gave as a `module` if it is none."""
    if not isinstance(module, nn.Module):
        given = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
        raise InputError(f"module must be an instance of torch.nn.Module, not {given}")


def checked_copy(module: nn.Module, name: str = "the module") -> nn.Module:
    """The first copy of a user's `module`, or an `InputError` that calls it by this `name`."""
    try:
        return copy_of(module)
    except Exception as error:
        raise InputError(f"{name} cannot be copied: {cause_of(error)}") from error


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy, made quickly enough to make one for each asset."""
    ready: dict[int, Any] = {}
    for layer in module.modules():
        for value in (*vars(layer).values(), *getattr(layer, "_flat_weights", ())):
            if isinstance(value, Tensor) and not value.is_leaf:
                # Weight normalisation caches computed weights, which deepcopy refuses.
                ready[id(value)] = value.detach().clone()
            elif isinstance(value, torch.ScriptFunction):
                ready[id(value)] = value  # It has no state, and deepcopy refuses it.
            elif isinstance(value, dict | set) and not value:
                # Each layer has a dozen empty tables of hooks, on which deepcopy spends most of its time.
                ready[id(value)] = value.copy()
    copied = copy.deepcopy(module, ready)
    for original, weight in zip(module.parameters(), copied.parameters(), strict=True):
        if not weight.is_leaf:  # TorchScript's copies would pass their gradients on to the original.
            weight.detach_()
        weight.requires_grad_(original.requires_grad)
        for hook in (original._backward_hooks or {}).values():
            weight.register_hook(hook)
    return copied


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether the user changes gradients on their way back, which vmap would leave out."""
    parts: list[nn.Module | Tensor] = [*module.modules(), *module.parameters()]
    return any(part._backward_hooks for part in parts)


def trainable(module: nn.Module, order: Sequence[str] | None = None) -> dict[str, nn.Parameter]:
    """The parameters that training moves, by name: in the given `order`, or else in the module's own."""
    if order is None:
        return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    weights = dict(module.named_parameters(remove_duplicate=False))  # TorchScript has no get_parameter.
    return {name: weights[name] for name in order}


def frozen_layers(module: nn.Module) -> set[nn.Module]:
    """The layers that were put in evaluation mode to freeze them, not just to predict with the module.

    Those are a block whose parameters are all frozen, and a layer with buffers inside a block in training.
    """
    frozen = set()
    for block in module.modules():
        if block.training:
            frozen |= {layer for layer in block.children() if _has_buffers(layer)}
        elif list(block.parameters()) and not trainable(block):
            frozen |= set(block.modules())
    return {layer for layer in frozen if not layer.training}


def start_training(module: nn.Module) -> None:
    """Put the `module` in training mode, but for its frozen layers."""
    frozen = frozen_layers(module)
    module.train()
    for layer in frozen:
        layer.training = False


def frozen_statistics(module: nn.Module) -> list[str]:
    """The names of the frozen layers that have buffers, such as batch normalisation."""
    frozen = frozen_layers(module)
    return [name for name, layer in module.named_modules() if layer in frozen and _has_buffers(layer)]


def _has_buffers(layer: nn.Module) -> bool:
    return bool(list(layer.buffers(recurse=False)))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode for a block. Afterwards each layer has its own mode back, so a frozen one stays so."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def follow_weights(module: nn.Module, steps: int = 1) -> None:
    """Let parametrisations with state, such as spectral normalisation, catch up with the weights."""
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, parametrize.ParametrizationList) and list(layer.buffers()):
                for _ in range(steps):
                    layer()


def check_reach(loss: Tensor, weights: Iterable[Tensor], earlier: Iterable[Tensor] = ()) -> list[Tensor]:
    """Refuse a loss that depends on trainable tensors other than `weights`, as nothing would train them.

    Returns the plain tensors that require a gradient. A pass may make its own, as to differentiate by its
    inputs, but one that was also found `earlier` outlives the pass, and so was meant to be trained.
    """
    own, lasting = ({id(tensor) for tensor in tensors} for tensors in (weights, earlier))
    pending, seen, plain = [loss.grad_fn], set(), []
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [before for before, _ in node.next_functions]
        if (leaf := getattr(node, "variable", None)) is None or id(leaf) in own:
            continue
        if isinstance(leaf, nn.Parameter) or id(leaf) in lasting:
            raise InputError(
                f"the loss depends on a parameter of shape {tuple(leaf.shape)} from outside the copy of the "
                "module that is trained: give a penalty on the weights as the client's penalty= or the "
                "option l2_penalty; make any other an nn.Parameter of the module, and return it from "
                "forward() beside the outputs; or freeze it with requires_grad_(False)"
            )
        plain.append(leaf)
    return plain
