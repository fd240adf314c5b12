"""How a user names their own model. This is the only place that imports a user's code."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

from securefed.errors import InputError, cause_of
from securefed.rul.training import is_own

# The name of a built-in model, `package.module:factory`, or the factory itself
ModelOption = str | Callable[[int], Any]


@dataclass(frozen=True)
class Factory:
    """A user's `function` from the number of features to a torch module, and its `name` in a plan."""

    name: str
    function: Callable[[int], Any]

    def __call__(self, features: int) -> Any:
        return self.function(features)


def factory_of(model: ModelOption) -> Factory:
    """The factory that a local option gives. Text is imported, so it must never come from a plan."""
    if isinstance(model, Factory):
        return model
    function = _imported(model) if isinstance(model, str) else model
    if hasattr(function, "state_dict") and not isinstance(function, type):
        raise InputError(
            f"model is a {type(function).__name__} that is already built: give its class, "
            "or a function that builds it from the number of features"
        )
    if not callable(function):
        raise InputError(f"model must be a name, or a function that builds a module, not {function!r:.80}")
    return Factory(model if isinstance(model, str) else _name_of(function), function)


def _imported(text: str) -> Any:
    path, _, name = text.partition(":")
    is_dotted = all(part.isidentifier() for part in (*path.split("."), *name.split(".")))
    if not is_own(text) or not is_dotted or path.endswith(".py"):
        raise InputError(f"give an own model as package.module:factory, such as nets:cnn, not {text!r:.80}")
    # It comes last, so that no file in the current folder can stand in for an installed package.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(path)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {path}: {cause_of(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{getattr(module, '__file__', None) or path} has no {name!r}") from None


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        # The text of other values may hold an address, which changes from one process to the next.
        plain = (pair for pair in function.keywords.items() if isinstance(pair[1], int | float | str))
        return f"{_name_of(function.func)}({', '.join(f'{key}={value}' for key, value in plain)})"
    named = function if hasattr(function, "__name__") else type(function)
    return f"{named.__module__}:{named.__name__}"
