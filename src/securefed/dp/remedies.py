"""Each function changes one layer in place, so that it keeps its name, its hooks and its tied weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm, SpectralNormLoadStateDictPreHook

from securefed.dp.generator import OwnGenerator

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Normalising takes two degrees of freedom from a group, which may hold just one value for each channel.
FEWEST_IN_A_GROUP = 16


class FrozenBatchNorm(nn.Module):
    """The batch normalisation `layer` with constant statistics in every mode. Its weights can still train."""

    public_buffers = STATISTICS
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, layer: nn.BatchNorm1d) -> None:
        super().__init__()
        self.num_features, self.eps = layer.num_features, layer.eps
        self.register_parameter("weight", layer.weight)
        self.register_parameter("bias", layer.bias)
        fresh = nn.BatchNorm1d(layer.num_features).to(next(layer.parameters(), torch.empty(0)))
        for name, value in (fresh if layer.running_mean is None else layer).named_buffers():
            self.register_buffer(name, value)

    def forward(self, values: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(values, *statistics, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


def replace_batch_norm(layer: Any) -> None:
    """GroupNorm where it is harmless, and constant statistics elsewhere.

    On features or few channels GroupNorm would erase the input's level, and along time it sees the future.
    """
    channels, is_frozen = layer.num_features, layer.affine and not layer.weight.requires_grad
    if is_frozen or channels < FEWEST_IN_A_GROUP or type(layer) not in (nn.BatchNorm2d, nn.BatchNorm3d):
        _become(layer, FrozenBatchNorm(layer))
        return
    from opacus.validators import ModuleValidator

    groups = math.gcd(32, channels)  # Opacus's own choice, which can leave one channel in a group
    while channels // groups < FEWEST_IN_A_GROUP:
        groups //= 2
    group_norm = ModuleValidator.FIXERS[type(layer)](layer, num_groups=groups)
    group_norm.eps = layer.eps
    _become(layer, group_norm)


def drop_statistics(layer: Any) -> None:
    """Opacus's remedy leaves the buffers, which instance normalisation then goes on updating."""
    layer.track_running_stats = False
    for name in STATISTICS:
        setattr(layer, name, None)


def older_spectral_norms(layer: nn.Module) -> list[SpectralNorm]:
    """The hooks that `torch.nn.utils.spectral_norm` has put on the layer."""
    return [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]


def parametrise_spectral_norm(layer: Any) -> None:
    for old in older_spectral_norms(layer):
        weight, left, right = (getattr(layer, f"{old.name}_{part}") for part in ("orig", "u", "v"))
        nn.utils.remove_spectral_norm(layer, old.name)
        layer.register_parameter(old.name, weight)
        with OwnGenerator(0):
            parametrizations.spectral_norm(layer, old.name, old.n_power_iterations, old.eps, old.dim)
        new = layer.parametrizations[old.name][0]
        if weight.dim() > 1:
            new._u, new._v = left, right
    # Torch leaves this hook behind, and it would ask every state that is loaded for the older names.
    hooks = layer._load_state_dict_pre_hooks
    for key in [key for key, own in hooks.items() if isinstance(own.hook, SpectralNormLoadStateDictPreHook)]:
        del hooks[key]


def make_dense(layer: Any) -> None:
    """The rows are cut to `max_norm` once, so that the outputs stay as they are."""
    if layer.max_norm is not None:
        layer.weight.detach().renorm_(layer.norm_type, 0, layer.max_norm)
    layer.max_norm, layer.sparse = None, False


def replace_alpha_dropout(layer: Any) -> None:
    _become(layer, nn.Dropout(layer.p))


def replace_random_slope(layer: Any) -> None:
    _become(layer, nn.LeakyReLU((layer.lower + layer.upper) / 2, layer.inplace))


def remove_dropout(layer: Any) -> None:
    layer.dropout = 0.0


def publish_buffers(names: list[str], layer: Any) -> None:
    """As part of the state they come from the agreement, so that no site keeps values of its own in them."""
    for name in names:
        layer.register_buffer(name, getattr(layer, name), persistent=True)
    layer.public_buffers = [*getattr(layer, "public_buffers", ()), *names]


def _become(layer: nn.Module, other: nn.Module) -> None:
    kept = {name: value for name, value in vars(layer).items() if "hook" in name or name == "_parameters"}
    layer.__class__, layer.__dict__ = type(other), vars(other) | kept
