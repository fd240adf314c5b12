"""How one item of a user's data set becomes inputs and targets."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from securefed.dp.nested import Nested

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def inputs_and_targets(item: Any) -> tuple[Nested, Nested]:
    """The `item` as nested tensors, which share its memory where they can. A fault is a TypeError."""
    if isinstance(item, Mapping):
        keys = [key for key in TARGET_KEYS if key in item]
        if len(keys) != 1 or len(item) < 2:
            raise TypeError(
                f"a dict needs inputs, and its targets under just one of {', '.join(TARGET_KEYS)}, "
                f"but it has {', '.join(map(str, item))}"
            )
        named = _nested(item)
        targets = named.pop(keys[0])
        return (named if len(named) > 1 else named.popitem()[1]), targets
    if not isinstance(item, tuple | list):
        raise TypeError(f"it is a {type(item).__name__}")
    if len(item) < 2:
        raise TypeError(f"its length is {len(item)}")
    *inputs, targets = map(_nested, item)
    return (tuple(inputs) if len(inputs) > 1 else inputs[0]), targets


def sole_argument(module: nn.Module) -> str | None:
    """The name of the argument of `module`, if its `forward` takes just one, and that by position."""
    forward = getattr(module, "_orig_mod", module).forward  # torch.compile hides the arguments
    if isinstance(forward, torch.ScriptMethod):
        names = [argument.name for argument in forward.schema.arguments[1:]]
        return names[0] if len(names) == 1 else None
    # The user's annotations may name what is imported only for a type checker.
    match list(inspect.signature(forward, annotation_format=Format.FORWARDREF).parameters.values()):
        case [only] if only.kind in (only.POSITIONAL_ONLY, only.POSITIONAL_OR_KEYWORD):
            return only.name
    return None


def _nested(value: Any) -> Nested:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, Mapping):
        if not value or not all(isinstance(key, str) for key in value):
            raise TypeError("a dict needs at least one entry, and strings as its keys")
        return {key: _entry(value, key) for key in sorted(value)}
    if isinstance(value, tuple | list) and any(_is_part(part, value) for part in value):
        return tuple(map(_nested, value))
    return torch.as_tensor(value)


def _entry(entries: Mapping[str, Any], key: str) -> Nested:
    try:
        return _nested(entries[key])
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"its entry {key!r} is no array of numbers, so leave it out ({error})") from None


def _is_part(entry: Any, within: tuple[Any, ...] | list[Any]) -> bool:
    """Whether this is one of several inputs, and not a number or a row of one array."""
    if isinstance(entry, np.ndarray):
        return isinstance(within, tuple)
    return isinstance(entry, Mapping) or (isinstance(entry, Tensor) and entry.dim() > 0)
