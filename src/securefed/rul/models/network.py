"""How any torch module becomes a RUL model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from securefed.dp.generator import OwnGenerator
from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.examples import Examples, Rows, Sequences
from securefed.learning.network import Objective
from securefed.learning.strategies import network_learner
from securefed.learning.trainer import Tensors, Trainer
from securefed.rul.features.pipelines import FEWEST_BATCHED, Compute, Features, feature_names, features_of
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, to_target
from securefed.rul.task import FleetTask

ASSETS_A_PASS, ROWS_A_PASS = 64, 4096


def row_errors(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's error, and each asset's number of rows.

    Targets hold the lowest and highest right answer, since a running asset only gives a lower bound.
    Padding has NaN for both and no error.
    """
    lowest, highest = targets.unbind(-1)
    errors = outputs - outputs.detach().fmax(lowest).fmin(highest)
    return errors, (~lowest.isnan()).sum(-1).clamp(min=1)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each asset's mean squared error over its rows."""
    errors, rows = row_errors(outputs, targets)
    return errors.square().sum(-1) / rows


def passes(module: nn.Module, inputs: Iterable[Tensor], *, together: bool) -> list[Column]:
    """The `module`'s outputs for each asset's `inputs`.

    One that takes each row alone can take them `together`.
    """
    found: list[Column] = []
    with torch.no_grad():
        for chunk in batched(inputs, ASSETS_A_PASS if together else 1, strict=False):
            parts = torch.cat(chunk).split(ROWS_A_PASS) if together else chunk
            outputs = torch.cat([module(part[None])[0] for part in parts]).double().numpy()
            found += np.split(outputs, np.cumsum([len(own) for own in chunk[:-1]], dtype=np.intp))
    return found


@dataclass(frozen=True)
class Network:
    """A model that is a torch module.

    Args:
        build: gives the module from the plan and the number of features. It maps a batch of `inputs` to
            [assets, rows], is causal, and has a `head`, which FedPer keeps personal.
        defaults: gives options for what a plan leaves open.
        rowwise: the module takes each row alone, so training draws only some rows of an asset.
        losses: gives one loss an asset, from the outputs and the targets.
    """

    build: Callable[[Plan, int], nn.Module]
    defaults: Callable[[Plan], dict[str, Any]]
    rowwise: bool = False
    losses: Callable[[Tensor, Tensor], Tensor] = squared_error

    def check(self, task: FleetTask) -> None:
        try:
            torch.zeros(1, device=task.device).item()
        except RuntimeError, AssertionError, ImportError:
            raise InputError(f"device: torch cannot use {task.device!r} on this machine") from None
        if task.start:
            self._started(task)

    def learner(self, task: FleetTask, compute: Compute, budget: Budget | None) -> Trainer:
        objective = self._objective(task, list(compute(task.assets)))
        return network_learner(objective, task.configuration.training, budget, task.randomness)

    def inputs(self, plan: Plan, features: Features) -> Tensor:
        """What the module takes for one asset: [rows, features], or [rows, window, features]."""
        return torch.from_numpy(features)

    def personal(self, plan: Plan) -> tuple[str, ...]:
        """The layers that each client keeps to itself."""
        return ("head",) if plan.training.strategy == "fedper" else ()

    def personal_tensors(self, plan: Plan) -> set[str]:
        """The names of those layers' tensors, and of any that are tied to them."""
        tensors, layers = self._module(plan).state_dict(keep_vars=True), self.personal(plan)
        personal = {
            id(tensor)
            for name, tensor in tensors.items()
            if f"{name}.".startswith(tuple(f"{layer}." for layer in layers))
        }
        return {name for name, tensor in tensors.items() if id(tensor) in personal}

    def outputs(
        self, plan: Plan, learnt: Tensors, assets: list[Asset], features: Iterable[Features] | None = None
    ) -> list[Column]:
        is_together = (
            self.rowwise and len(assets) >= FEWEST_BATCHED and (features is not None or not plan.privacy)
        )
        inputs = (self.inputs(plan, rows) for rows in features or features_of(plan, learnt, assets))
        return passes(self.trained(plan, learnt), inputs, together=is_together)

    def trained(self, plan: Plan, learnt: Tensors) -> nn.Module:
        """The module with the `learnt` weights, ready to predict."""
        module = self._module(plan).eval()
        module.load_state_dict({name: torch.tensor(learnt[name]) for name in module.state_dict()})
        return module

    def weights(self, plan: Plan) -> int:
        """How many weights the plan's module has."""
        # The meta device takes no memory, but takes seconds to load, and a narrow module needs little.
        with torch.device("meta") if plan.training.hidden > 512 else OwnGenerator(0):
            return sum(weight.numel() for weight in self.build(plan, width_of(plan)).parameters())

    def _module(self, plan: Plan) -> nn.Module:
        with OwnGenerator(plan.training.seed):
            return self.build(plan, width_of(plan))

    def _examples(
        self, plan: Plan, names: list[str], inputs: list[Tensor], targets: list[Tensor]
    ) -> Examples:
        if self.rowwise:
            return Rows(names, inputs, targets, plan.training.rows)
        return Sequences(names, inputs, targets)

    def _objective(self, task: FleetTask, features: list[Features]) -> Objective:
        plan, names = task.configuration, [asset.name for asset in task.assets]
        inputs = [torch.from_numpy(rows) for rows in features]
        examples = self._examples(plan, names, inputs, [_target_ranges(plan, asset) for asset in task.assets])
        return Objective(
            task.client, self._started(task), self.losses, examples, self.personal(plan), separable=True
        )

    def _started(self, task: FleetTask) -> nn.Module:
        """The module on the task's device, with the weights that it starts from."""
        module, start = self._module(task.configuration), task.start
        # After FedPer the personal layers are not in the file, and are learnt anew.
        anew = self.personal_tensors(task.configuration.with_options(strategy="fedper")) if start else set()
        for name, tensor in module.state_dict().items():
            if start and (name in start or name not in anew):
                if name not in start or start[name].shape != tensor.shape:
                    raise InputError(f"the model to start from does not fit the plan's: see its layer {name}")
                tensor.copy_(torch.from_numpy(start[name]))
        return module.to(task.device)


def width_of(plan: Plan) -> int:
    """How many features a row has."""
    return max(1, len(feature_names(plan)))


def _target_ranges(plan: Plan, asset: Asset) -> Tensor:
    lowest = to_target(plan, asset.rul, asset.age)
    highest = np.where(asset.failing, lowest, np.maximum(lowest, 1))
    return torch.from_numpy(np.column_stack([lowest, highest]).astype(np.float32))
