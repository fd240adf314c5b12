"""A user's own torch module as a RUL model."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from securefed.dp.generator import OwnGenerator
from securefed.dp.layers import check_module
from securefed.dp.modules import checked_copy, copy_of, evaluating, start_training, trainable
from securefed.embedding.trial import check_unchanged, try_out
from securefed.errors import InputError, cause_of
from securefed.learning.budget import Budget
from securefed.learning.examples import Examples, Sequences
from securefed.learning.network import NetworkLearner
from securefed.learning.strategies import network_learner
from securefed.learning.trainer import Tensors
from securefed.rul.adequacy import client_clip
from securefed.rul.features.pipelines import Compute, Features, features_of, pipeline_of
from securefed.rul.fleet import Asset
from securefed.rul.models import MAX_WEIGHTS
from securefed.rul.models.architecture import Architecture, made_up
from securefed.rul.models.factory import Factory
from securefed.rul.models.network import Network, width_of
from securefed.rul.models.probes import Probe
from securefed.rul.models.windows import Windows, windows_of
from securefed.rul.plan import Plan
from securefed.rul.targets import Column
from securefed.rul.task import FleetTask

ROUNDS = 50
CLIENT_JITTER = 0.01  # how far a round's noise may move each weight, when a whole client is the unit
WINDOWS_A_PASS = 1024  # when predicting


def defaults(plan: Plan) -> dict[str, Any]:
    """The same for every module, since a coordinator resolves the plan without one."""
    common: dict[str, Any] = {"features": "trend"} | ({"rows": 8} if plan.training.window else {})
    common |= {"rounds": ROUNDS, "average": 0.3}
    if plan.privacy and plan.privacy.unit == "asset":
        # Adam divides by the noisy gradient's size, so one rate suits most modules.
        return common | {"learning_rate": 0.015, "clip": 0.1, "momentum": 0.7}
    common |= {"batch_size": 8, "learning_rate": 0.01}
    return common | ({"clip": client_clip(plan, ROUNDS, CLIENT_JITTER)} if plan.privacy else {})


class Adapter(nn.Module):
    """Gives a user's `network` the windows of all assets as one batch, if it `takes_windows`.

    It also keeps the network's tensors apart from the features' statistics, which share their file.
    """

    def __init__(self, network: nn.Module, takes_windows: bool) -> None:
        super().__init__()
        self.network, self.takes_windows = network, takes_windows

    def forward(self, inputs: Tensor) -> Tensor:
        # The copy is for a network that writes into its inputs, or views them in another shape.
        inputs = inputs.clone(memory_format=torch.contiguous_format)
        if self.takes_windows:
            return self.network(inputs.flatten(0, 1)).reshape(inputs.shape[:2])
        return self.network(inputs)


@dataclass(frozen=True, kw_only=True)
class OwnNetwork(Network):
    """The model of a user's `factory`. Make one with `of`."""

    factory: Factory

    @classmethod
    def of(cls, factory: Factory) -> Self:
        """The model of a factory, which is not called yet."""
        return cls(_Builder(factory), defaults, factory=factory)

    def architecture(self, plan: Plan) -> Architecture:
        """The module's pin under the plan's features and window. It does not depend on the plan's seed."""
        first, second = (self._network(plan.with_options(seed=0)) for _ in range(2))
        again = second.state_dict()
        for name, tensor in first.state_dict().items():
            if name not in again or not torch.equal(tensor.nan_to_num(), again[name].nan_to_num()):
                raise InputError(
                    f"{self.factory.name} gives another {name} at each call, so clients would start apart: "
                    "draw random weights with torch, and not with NumPy or an unseeded generator"
                )
        return self._probe(plan).architecture(first)

    def check_pin(self, plan: Plan, *, training: bool) -> None:
        """Refuse a module that is not the plan's. The starting weights count only for `training`."""
        name, pin = self.factory.name, plan.training.architecture
        assert pin
        if difference := self.architecture(plan).difference(Architecture.from_text(pin), training=training):
            remedy = "give the module that was trained"
            if training:
                remedy = (
                    "give the agreed module, features and window, or remove the plan's line `architecture`"
                )
            raise InputError(f"{name} is not the model that the plan pins, as it has {difference}: {remedy}")

    def check(self, task: FleetTask) -> None:
        plan = task.configuration
        super().check(task)
        if pipeline_of(plan).statistics:  # The real learner is built after their sums, too late for an error.
            self._tried_learner(replace(task, noise=None), _made_up_features(task), plan.budget)

    def check_module(self, plan: Plan) -> None:
        """Refuse a module that looks into the future, or that the plan's privacy or strategy cannot take."""
        network = self._network(plan)
        self._probe(plan).check_causal(network)
        if plan.privacy and plan.privacy.unit == "asset":
            check_module(network)
        elif plan.privacy:
            self._probe(plan).call(used := copy_of(network))
            check_unchanged(network, used)
        if plan.training.strategy == "fedper" and not self.personal(plan):
            raise InputError(
                f"fedper finds no last layer in {self.factory.name}: name the personal part head"
            )

    def learner(self, task: FleetTask, compute: Compute, budget: Budget | None) -> NetworkLearner:
        features = list(compute(task.assets))
        if not (budget and pipeline_of(task.configuration).statistics):
            return self._tried_learner(task, features, budget)
        # The client has joined, and an error would tell of its data. So the trial is the one that it passed.
        learner = self._tried_learner(task, _made_up_features(task), budget)
        learner.objective = replace(learner.objective, examples=self._objective(task, features).examples)
        return learner

    def inputs(self, plan: Plan, features: Features) -> Tensor:
        rows, window = torch.from_numpy(features), plan.training.window
        return windows_of(rows, window) if window else rows

    def outputs(
        self, plan: Plan, learnt: Tensors, assets: list[Asset], features: Iterable[Features] | None = None
    ) -> list[Column]:
        module, found, is_random = self.trained(plan, learnt), [], True
        for asset, rows in zip(assets, features or features_of(plan, learnt, assets), strict=True):
            inputs = self.inputs(plan, rows)
            parts = inputs.split(WINDOWS_A_PASS) if plan.training.window else [inputs]
            try:
                # Our own generator slows each operation, so it stays only for a module that draws from it.
                generator = OwnGenerator(0)
                with torch.no_grad(), generator if is_random else nullcontext():
                    found.append(torch.cat([module(part[None])[0] for part in parts]).double().numpy())
                is_random = generator.draws > 0
            except Exception as error:
                raise InputError(
                    f"{self.factory.name} fails on the {len(asset):,} rows of asset {asset.name!r}: "
                    f"{cause_of(error)}"
                ) from error
            if np.isnan(found[-1]).any():
                raise InputError(f"{self.factory.name} gives NaN on asset {asset.name!r}")
        return found

    def personal(self, plan: Plan) -> tuple[str, ...]:
        """Under FedPer the part named `head`, or without one the last layer with weights that is called."""
        if plan.training.strategy != "fedper":
            return ()
        network = self._network(plan)
        layer = "head" if "head" in dict(network.named_children()) else self._probe(plan).last_layer(network)
        return (f"network.{layer}",) if layer else ()

    def weights(self, plan: Plan) -> int:
        return sum(weight.numel() for weight in self._network(plan).parameters())

    def _network(self, plan: Plan) -> nn.Module:
        return self._module(plan).get_submodule("network")

    def _probe(self, plan: Plan) -> Probe:
        return Probe(self.factory.name, width_of(plan), plan.training.window)

    def _examples(
        self, plan: Plan, names: list[str], inputs: list[Tensor], targets: list[Tensor]
    ) -> Examples:
        if window := plan.training.window:
            return Windows(names, inputs, targets, plan.training.rows, window)
        return Sequences(names, inputs, targets)

    def _tried_learner(
        self, task: FleetTask, features: list[Features], budget: Budget | None
    ) -> NetworkLearner:
        plan = task.configuration
        objective = replace(self._objective(task, features), separable=False)
        if budget:  # A pass may leave data in the module at weights or on features that no trial has seen.
            objective = replace(objective, template=copy_of(objective.module))
        is_random = try_out(objective, plan.training, plan.privacy)
        return network_learner(
            replace(objective, is_random=is_random), plan.training, budget, task.randomness
        )


@dataclass(frozen=True)
class _Builder:
    factory: Factory

    def __call__(self, plan: Plan, width: int) -> Adapter:
        name = self.factory.name
        try:
            built = self.factory(width)
        except Exception as error:
            raise InputError(
                f"{name}({width}), given the number of features, fails: {cause_of(error)}"
            ) from error
        if not isinstance(built, nn.Module):
            raise InputError(f"{name} must return a torch.nn.Module, not {built!r:.80}")
        if any(map(nn.parameter.is_lazy, built.parameters())):
            with evaluating(built):
                Probe(name, width, plan.training.window).call(built, seed=plan.training.seed + 1)
        # A factory may give the same object at every call.
        network = checked_copy(built, f"the module of {name}").float().cpu()
        start_training(network)
        for buffer in network.buffers():  # safetensors takes no view of another tensor
            buffer.data = buffer.data.clone(memory_format=torch.contiguous_format)
        if (weights := sum(weight.numel() for weight in network.parameters())) > MAX_WEIGHTS:
            raise InputError(f"{name} has {weights:,} weights, and the limit is {MAX_WEIGHTS:,}")
        if not trainable(network):
            raise InputError(f"the module of {name} has nothing to train")
        return Adapter(network, takes_windows=plan.training.window is not None)


def _made_up_features(task: FleetTask) -> list[Features]:
    longest = made_up("features", max(map(len, task.assets)), width_of(task.configuration)).astype(np.float32)
    return [longest[: len(asset)] for asset in task.assets]
