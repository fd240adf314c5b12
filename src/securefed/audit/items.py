"""Simulations of an embedded run, on a user's module, loss and items."""

import json
from collections.abc import Mapping, Sequence, Sized
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from securefed.audit.simulator import AnyTask, Simulator
from securefed.dp.modules import copy_of
from securefed.dp.nested import map_tensors
from securefed.embedding.agreement import Agreement
from securefed.embedding.configurations import ModuleConfiguration
from securefed.embedding.reading import inputs_and_targets
from securefed.embedding.task import Loss, ModuleTask, Penalty
from securefed.errors import InputError
from securefed.learning.configuration import Configuration
from securefed.protocol.learner import Vector
from securefed.protocol.manifest import Manifest

CANARY_WEIGHT = 1e4  # on the loss


class ItemSimulator(Simulator):
    """The simulator of the run that signed `manifest`. The other arguments are those of `audit`."""

    def __init__(
        self,
        manifest: Manifest,
        data: Any,
        module: nn.Module,
        loss: Loss,
        penalty: Penalty | None = None,
        agreement: Agreement | None = None,
    ) -> None:
        self._loss, agreement = loss, _signed_agreement(manifest, module, agreement)
        super().__init__(
            {
                name: ModuleTask(
                    _settings(agreement), name, items, module, loss, agreement.start, penalty=penalty
                )
                for name, items in _by_client(data, manifest.names).items()
            }
        )

    def kept(self, asset: Any) -> Any:
        """A copy of the item as inputs and targets, since a data set may fill one array anew for each."""
        return map_tensors(torch.clone, inputs_and_targets(asset))

    def canary(self, asset: Any, number: int = 0) -> Any:
        """The item itself, since only its owner knows which targets the loss would take."""
        return asset

    def canary_task(self, configuration: Configuration, assets: Sequence[Any], **changes: Any) -> AnyTask:
        """With a far heavier loss, every item's gradient reaches the clip, however well the model fits."""

        def heavy_loss(*arguments: Any) -> Tensor:
            # Like the task, this gives no asset a loss module that another has used.
            loss = copy_of(self._loss) if isinstance(self._loss, nn.Module) else self._loss
            return CANARY_WEIGHT * loss(*arguments)

        return self.task(configuration, assets, loss=heavy_loss, **changes)

    def outlier(self, asset: Any) -> Any:
        def spiked(part: Tensor) -> Tensor:
            return part * torch.from_numpy(self.spikes(part.shape)) if part.is_floating_point() else part

        inputs, targets = asset
        return map_tensors(spiked, inputs), targets

    def model_output(self, task: AnyTask, asset: Any) -> Vector:
        """The weights, which every member has."""
        return np.concatenate([weights.ravel() for weights in task.learner.export().values()], dtype=float)


def _settings(agreement: Agreement) -> ModuleConfiguration:
    assert isinstance(agreement.configuration, ModuleConfiguration)
    return agreement.configuration


def _signed_agreement(manifest: Manifest, module: nn.Module, given: Agreement | None) -> Agreement:
    """The agreement behind `manifest`, with the starting weights of the `given` one, or else of `module`.

    A transcript has only the hash of those weights.
    """
    if given is not None:
        if not isinstance(given, Agreement):
            raise InputError(f"agreement must be a securefed.Agreement, not a {type(given).__name__}")
        if given.manifest.document != manifest.document:
            difference = given.manifest.difference(manifest.document)
            raise InputError(f"the agreement is not the one that was signed: {difference}, in the transcript")
        return given
    drafted = Agreement.draft(module, manifest.roster, colluders=0)
    tables = {name: table for name, table in manifest.plan.items() if name != "starting_weights"}
    tables["members"] = drafted.configuration.members
    tables["aggregation"] = json.loads(manifest.document)["rules"]
    agreement = Agreement(json.dumps(tables), drafted.start)
    if agreement.manifest.document == manifest.document:
        return agreement
    ours, signed = set(_settings(drafted).trainable or ()), _settings(agreement).trainable
    cause = "its weights, or their shapes, are not those that the run began with"
    if signed is not None and (differing := ours ^ set(signed)):
        cause = f"only {'this module' if min(differing) in ours else 'the run'} trains {min(differing)}"
    raise InputError(
        f"the module is not the one that was signed: {cause}; "
        "pass the module that was drafted, or pass agreement= too, which holds the starting weights"
    )


def _by_client(data: Any, names: Sequence[str]) -> dict[str, Sequence[Any]]:
    if isinstance(data, Mapping):
        if data.keys() != set(names):
            raise InputError(f"data must name the run's clients, {list(names)}, not {list(data)!r:.200}")
        return {name: data[name] for name in names}
    if isinstance(data, str) or not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        raise InputError(
            f"data must be a sequence of items, or map each client's name to one, not a {type(data).__name__}"
        )
    shares = (Subset(cast(Any, data), range(first, len(data), len(names))) for first in range(len(names)))
    return dict(zip(names, cast(Any, shares), strict=True))
