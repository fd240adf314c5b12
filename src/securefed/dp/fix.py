"""A copy of a user's module that private training accepts."""

from typing import Any

from torch import nn

from securefed.dp.layers import describe_faults, find_faults
from securefed.dp.modules import check_is_module, checked_copy, start_training
from securefed.errors import InputError


def fix[Module: nn.Module](module: Module) -> Module:
    """A copy of the torch `module` that can be trained under differential privacy.

    Layers keep their names, their weights and whether they are frozen. docs/privacy.md lists the changes.
    Buffers become public, like the starting weights, so they must owe nothing to private data.
    `InputError` names whatever cannot be mended.
    """
    check_is_module(module)
    _check_mendable(module)  # A lazy layer cannot even be copied.
    mended: Any = checked_copy(module)
    # The faults are those of training, whichever mode the module is in.
    modes = {layer: layer.training for layer in mended.modules()}
    start_training(mended)
    _check_mendable(mended)
    for fault in list(find_faults(mended)):
        if fault.remedy:
            fault.remedy(fault.layer)
    for layer, mode in modes.items():
        layer.training = mode
        for added in (part for part in layer.children() if part not in modes):
            added.train(mode)
    return mended


def _check_mendable(module: nn.Module) -> None:
    if left := [fault for fault in find_faults(module) if not fault.remedy]:
        raise InputError(f"securefed.fix cannot mend this: {describe_faults(left)}")
