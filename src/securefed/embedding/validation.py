"""A site's own scores of each round's model. They are computed on copies, and never sent."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from securefed.dp.generator import OwnGenerator
from securefed.dp.modules import copy_of
from securefed.dp.nested import Nested, call
from securefed.errors import InputError, cause_of
from securefed.learning.examples import Examples, Indices, middle_draws

Metric = Callable[[Any, Any], Tensor | float]


class Validation:
    """Scores a module on the `chosen` assets of `examples`, by the `loss` and by each of the `metrics`."""

    def __init__(
        self, examples: Examples, chosen: Indices, loss: Callable[..., Tensor], metrics: Mapping[str, Metric]
    ) -> None:
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise InputError("metrics must map each name to a function of outputs and targets")
        if metrics and not len(chosen):
            raise InputError("metrics need items to score: give validation_data")
        self._examples, self._chosen, self._loss, self._metrics = examples, chosen, loss, dict(metrics)

    def __len__(self) -> int:
        return len(self._chosen)

    def check(self, module: nn.Module) -> None:
        """Refuse data or a metric on which scoring this copy of the `module` fails."""
        try:
            self.score(module)
        except Exception as error:
            raise InputError(
                f"the module, loss or a metric fails on validation data: {cause_of(error)}"
            ) from error

    @torch.no_grad()
    def score(self, module: nn.Module) -> tuple[float, dict[str, float]]:
        """The mean loss of an asset, and each metric over all assets at once. `module` is used up."""
        # State in the loss must not carry validation data into training.
        loss = copy_of(self._loss) if isinstance(self._loss, nn.Module) else self._loss
        device, total, seen = next(module.parameters()).device, 0.0, []
        with OwnGenerator(0):
            for batch in self._examples.batches(self._chosen, middle_draws):
                inputs, targets = batch.to(device)
                outputs = call(module, inputs)
                total += float(loss(outputs, targets).mean()) * len(batch.ids)
                if self._metrics:
                    seen.append((outputs, targets))
            scores = {}
            for name, metric in self._metrics.items():
                scores[name] = float(metric(*(_joined(list(parts)) for parts in zip(*seen, strict=True))))
        return total / len(self) if len(self) else math.nan, scores


def _joined(parts: list[Any]) -> Nested:
    """Several batches as one, with the nesting and the classes that the module gave them."""
    first = parts[0]
    if isinstance(first, Tensor):
        if not first.dim():
            return torch.stack(parts).mean()
        if len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(parts)
        return torch.cat([part.flatten(0, 1) for part in parts])[None]
    if isinstance(first, Mapping):
        return type(first)(**{key: _joined([part[key] for part in parts]) for key in first})
    if isinstance(first, tuple | list):
        joined = [_joined(list(same)) for same in zip(*parts, strict=True)]
        return getattr(first, "_make", type(first))(joined)  # A named tuple has `_make`.
    return first
