"""Which layers private training accepts, and what it puts in place of those that vmap gets wrong."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from securefed.dp.operations import keeps_slots_apart
from securefed.dp.recurrent import recur
from securefed.errors import InputError

# From a purpose and a count, that many uniform numbers for each asset of a batch.
Draws = Callable[[str, int], NDArray[np.floating]]

# From the number of axes, how many of the first have draws of their own. The rest share them.
_DROPOUTS: dict[Any, Callable[[int], int]] = {
    functional.dropout: lambda axes: axes,
    functional.dropout1d: lambda axes: 2 if axes == 3 else 1,
    functional.dropout2d: lambda axes: 2,
    functional.dropout3d: lambda axes: 2 if axes == 5 else 1,
}
_ATTENTION = inspect.signature(functional.multi_head_attention_forward)
# From this many time steps, torch's fused LSTM, one asset at a time, is as fast as a scan over many.
FUSED_FROM = 48


def check_module(module: nn.Module) -> None:
    """Refuse, by name, each part of a module that asset-level privacy cannot cover."""
    for name, layer in layers_with_data(module):
        if fault := _fault(layer):
            raise InputError(
                f"{f'layer {name!r}' if name else 'the module'} ({type(layer).__name__}) {fault}"
            )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("the module has no trainable parameter")


def layers_with_data(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """All layers by name, but for parametrisations, which see nothing but weights."""
    lists = (layer for layer in module.modules() if isinstance(layer, parametrize.ParametrizationList))
    blind = {part for layer in lists for part in layer.modules()}
    return [(name, layer) for name, layer in module.named_modules() if layer not in blind]


def mixes_batch(layer: nn.Module) -> bool:
    """Whether this is batch normalisation that takes its statistics from the batch."""
    is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and (layer.training or layer.running_mean is None)


def _fault(layer: nn.Module) -> str | None:
    # Opacus's validator is no help here: it passes batch normalisation without weights, and refuses nn.LSTM.
    if mixes_batch(layer):
        return (
            "mixes the assets of a batch: use LayerNorm or GroupNorm, or, if it was trained on public data, "
            "freeze it with requires_grad_(False).eval()"
        )
    if getattr(layer, "track_running_stats", False):
        if not layer.training:
            return None
        return "keeps statistics of the data without noise: set track_running_stats=False"
    if hasattr(layer, "weight_orig") and hasattr(layer, "weight_u"):
        return "has the older spectral_norm: use torch.nn.utils.parametrizations.spectral_norm"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm is not None or layer.sparse):
        return "changes only the weights that the data looks up: leave out max_norm and sparse"
    if isinstance(layer, nn.AlphaDropout | nn.FeatureAlphaDropout | nn.RReLU):
        return "draws from torch's generator: use Dropout"
    if isinstance(layer, nn.MultiheadAttention) and layer.dropout and layer.training:
        return "draws from torch's generator: set its dropout to 0"
    if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
        return "has no weights yet: give its sizes"
    for name, _ in layer.named_buffers(recurse=False):
        if name not in getattr(layer, "public_buffers", ()):
            return (
                f"has a buffer {name!r}, which could carry data out without noise: if it is a constant that "
                f"owes nothing to the data, give the layer public_buffers = [{name!r}]"
            )
    return None


class PerAssetLayers(TorchFunctionMode):
    """While active, dropout is keyed by asset.

    `asset` is the slot of the asset that passes through: one of many under vmap if `together`. An operation
    that is not known to keep the slots apart then raises NotImplementedError.
    """

    def __init__(self, asset: Tensor, draws: Draws, *, together: bool) -> None:
        super().__init__()
        self._asset, self._draws, self._together = asset, draws, together
        self._masks = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return self._dropout(_DROPOUTS[func](args[0].dim()), *args, **kwargs)
        # A packed sequence has its batch sizes where the weights otherwise are, and the weights after.
        if func in (torch.lstm, torch.gru) and isinstance(args[3], bool):
            return self._recurrent(func, *args)
        if not self._together or keeps_slots_apart(func):
            return func(*args, **kwargs)
        if func is functional.embedding:
            return _embedding(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            return _attention(*args, **kwargs)
        raise NotImplementedError(f"{func} is not known to keep assets apart")

    def _dropout(
        self, own_axes: int, values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or not p:
            return values
        self._masks += 1
        shape = (*values.shape[:own_axes], *[1] * (values.dim() - own_axes))
        kept = self._draws(f"dropout {self._masks}", math.prod(shape)) >= p
        mask = torch.from_numpy(kept)[self._asset].view(shape).to(values) / ((1 - p) or 1)
        return values.mul_(mask) if inplace else values * mask

    def _recurrent(self, kernel: Any, *args: Any) -> Any:
        rows, state, weights, _, layers, dropout, training, bidirectional, batch_first = args
        state = [state] if kernel is torch.gru else state
        projected = state[0].shape != state[-1].shape
        rows = rows.transpose(0, 1) if batch_first else rows
        if self._together and (projected or (kernel is torch.lstm and len(rows) >= FUSED_FROM)):
            raise NotImplementedError("this LSTM takes one asset at a time")
        # For a lone asset, torch's fused LSTM is the faster one.
        if projected or not (self._together or kernel is torch.gru or (dropout and training)):
            return kernel(*args)

        def run(rows: Tensor) -> tuple[Tensor, ...]:
            return recur(
                rows,
                state,
                weights,
                layers=layers,
                directions=1 + bidirectional,
                between_layers=lambda values: self._dropout(values.dim(), values, dropout, training),
            )

        outputs, *ends = run(rows) if self._together else (part[0] for part in torch.vmap(run)(rows[None]))
        return outputs.transpose(0, 1) if batch_first else outputs, *ends


def _embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Under vmap, torch's own honours the padding index in the first slot only, and checks no range."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
        raise NotImplementedError("this embedding takes one asset at a time")
    rows = weight.index_select(0, indices.flatten()).view(*indices.shape, weight.shape[1])
    if padding_idx is None:
        return rows
    return torch.where((indices == padding_idx % len(weight))[..., None], rows.detach(), rows)


def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Asking for the weights selects plain matrix products. vmap has no rule for the fused kernel."""
    call = _ATTENTION.bind(*args, **kwargs).arguments
    is_wanted, call["need_weights"] = call.get("need_weights", True), True
    outputs, weights = functional.multi_head_attention_forward(**call)
    return outputs, weights if is_wanted else None
