"""How any torch module becomes a RUL model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from securefed.dp.generator import OwnGenerator
from securefed.learning.examples import Rows, Sequences
from securefed.learning.network import Task
from securefed.learning.strategies import network_learner
from securefed.learning.trainee import Tensors, Trainee
from securefed.rul.features.pipelines import Features, on_features, pipeline_of, privacy_left
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, to_target


def row_errors(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's error, and each asset's number of rows.

    Targets hold the lowest and highest right answer, since a running asset only gives a lower bound.
    Padding has NaN for both and no error.
    """
    lowest, highest = targets.unbind(-1)
    errors = outputs - outputs.detach().fmax(lowest).fmin(highest)
    return errors, (~lowest.isnan()).sum(-1).clamp(min=1)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    errors, rows = row_errors(outputs, targets)
    return errors.square().sum(-1) / rows


@dataclass(frozen=True)
class Network:
    """`build` takes the number of features. Its module maps [assets, rows, features] to [assets, rows],
    is causal, and has a `head`, which FedPer keeps personal.
    """

    build: Callable[[Plan, int], nn.Module]
    defaults: Callable[[Plan], dict[str, Any]]
    rowwise: bool = False
    losses: Callable[[Tensor, Tensor], Tensor] = squared_error

    def learner(self, plan: Plan, client: str, assets: list[Asset]) -> Trainee:
        training = plan.training

        def learner_of(features: list[Features]) -> Trainee:
            names = [asset.name for asset in assets]
            inputs = [torch.from_numpy(rows) for rows in features]
            targets = [_target_ranges(plan, asset) for asset in assets]
            task = Task(
                client,
                self._module(plan, features[0].shape[1]),
                self.losses,
                Rows(names, inputs, targets, training.rows)
                if self.rowwise
                else Sequences(names, inputs, targets),
                personal=("head",) if training.strategy == "fedper" else (),
                separable=True,
            )
            clients, cohorts = (len(plan.clients), plan.aggregation.cohorts) if training.federated else (1, 1)
            return network_learner(task, training, privacy_left(plan), clients=clients, cohorts=cohorts)

        return on_features(plan, assets, learner_of)

    def outputs(self, plan: Plan, learnt: Tensors, assets: list[Asset]) -> list[Column]:
        pipeline, module, outputs = pipeline_of(plan), None, []
        for asset in assets:
            features = torch.from_numpy(pipeline.compute(plan, learnt, asset))
            if module is None:
                module = self._module(plan, features.shape[1]).eval()
                module.load_state_dict({name: torch.tensor(learnt[name]) for name in module.state_dict()})
            with torch.no_grad():
                outputs.append(module(features[None])[0].double().numpy())
        return outputs

    def weights(self, plan: Plan) -> int:
        """How many weights the plan's module has."""
        width = max(1, len(pipeline_of(plan).names(plan.data.features)))
        # The meta device takes no memory, but takes seconds to load, and a narrow module needs little.
        with torch.device("meta") if plan.training.hidden > 512 else OwnGenerator(0):
            return sum(weight.numel() for weight in self.build(plan, width).parameters())

    def _module(self, plan: Plan, width: int) -> nn.Module:
        with OwnGenerator(plan.training.seed):
            return self.build(plan, width)


def _target_ranges(plan: Plan, asset: Asset) -> Tensor:
    lowest = to_target(plan, asset.rul, asset.age)
    highest = lowest if asset.failed else np.maximum(lowest, 1)
    return torch.from_numpy(np.column_stack([lowest, highest]).astype(np.float32))
