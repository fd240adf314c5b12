"""Inputs and targets that are one tensor, or tuples and dicts of tensors, and how they reach a module."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

type Nested = Any  # a tensor, or a tuple or dict of nested tensors


def map_tensors(function: Callable[..., Any], *values: Nested) -> Nested:
    """What `function` makes of the tensors at each place of the `values`, which are all nested alike."""
    first = values[0]
    if isinstance(first, dict):
        return {key: map_tensors(function, *[value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(map_tensors(function, *parts) for parts in zip(*values, strict=True))
    return function(*values)


def tensors_of(value: Nested) -> list[Tensor]:
    """The tensors in `value`, in order."""
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    return [tensor for part in parts for tensor in tensors_of(part)]


def kind_of(value: Nested, first_axis: int = 0) -> Hashable:
    """Equal for two values if their nesting, their types and their shapes from `first_axis` on are equal."""
    if isinstance(value, Tensor):
        return value.shape[first_axis:], value.dtype
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return tuple((key, kind_of(part, first_axis)) for key, part in parts)


def shapes_of(value: Nested) -> Any:
    """`value` with each tensor's shape in its place, for messages."""
    return map_tensors(lambda tensor: tuple(tensor.shape), value)


def arguments(inputs: Nested) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A module's positional and keyword arguments: a tuple holds the first, and a dict the second."""
    if isinstance(inputs, dict):
        return (), inputs
    return inputs if isinstance(inputs, tuple) else (inputs,), {}


def call(module: nn.Module, inputs: Nested) -> Any:
    """The outputs of the `module` for the `inputs`."""
    positional, keywords = arguments(inputs)
    return module(*positional, **keywords)
