"""Which layers private training accepts, and what it puts in place of those that vmap gets wrong."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from securefed.dp import remedies
from securefed.dp.attention import dot_product_attention, multi_head_attention
from securefed.dp.modules import trainable
from securefed.dp.operations import keeps_slots_apart
from securefed.dp.recurrent import recur
from securefed.errors import InputError

# From a purpose and a count, that many uniform numbers for each asset of a batch.
Draws = Callable[[str, int], NDArray[np.floating]]
Remedy = Callable[[Any], None]

# From the number of axes, how many of the first have draws of their own. The rest share them.
_DROPOUTS: dict[Any, Callable[[int], int]] = {
    functional.dropout: lambda axes: axes,
    functional.dropout1d: lambda axes: 2 if axes == 3 else 1,
    functional.dropout2d: lambda axes: 2,
    functional.dropout3d: lambda axes: 2 if axes == 5 else 1,
}
# For each: its replacement, and the place of dropout_p among its arguments.
_ATTENTIONS: dict[Any, tuple[Callable[..., Any], int]] = {
    functional.multi_head_attention_forward: (multi_head_attention, 10),
    functional.scaled_dot_product_attention: (dot_product_attention, 4),
}
# From this many time steps, torch's fused LSTM, one asset at a time, is as fast as a scan over many.
FUSED_FROM = 48
NAMED_LAYERS = 3  # of the others that share a layer's fault


class Fault(NamedTuple):
    """What is wrong with the `layer` of this `name`, and the `remedy` for it, if there is one."""

    name: str
    layer: nn.Module
    reason: str
    remedy: Remedy | None


def check_module(module: nn.Module) -> None:
    """Refuse a module that asset-level privacy cannot cover, with every reason in one line."""
    faults = list(find_faults(module))
    if any(fault.remedy for fault in faults):
        left = dict.fromkeys(_subject(fault) for fault in faults if not fault.remedy)
        share = f"all but {', '.join(left)}" if left else "all of this"
        raise InputError(f"{describe_faults(faults)}; securefed.fix(module) mends {share}")
    if faults:
        raise InputError(describe_faults(faults))


def layers_with_data(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """All layers by name, but for parametrisations, which see nothing but weights."""
    lists = (layer for layer in module.modules() if isinstance(layer, parametrize.ParametrizationList))
    blind = {part for layer in lists for part in layer.modules()}
    return [(name, layer) for name, layer in module.named_modules() if layer not in blind]


def mixes_batch(layer: nn.Module) -> bool:
    """Whether this is batch normalisation that takes its statistics from the batch."""
    is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and (layer.training or layer.running_mean is None)


def find_faults(module: nn.Module) -> Iterator[Fault]:
    """All that asset-level privacy cannot cover, with each layer in its present mode."""
    # Opacus's check is no help here: it passes batch normalisation without weights, and refuses nn.LSTM.
    for name, layer in layers_with_data(module):
        for reason, remedy in _reasons(layer):
            yield Fault(name, layer, reason, None if isinstance(layer, torch.jit.ScriptModule) else remedy)
    if not trainable(module):
        yield Fault("", module, "has no trainable parameter", None)


def _reasons(layer: Any) -> Iterator[tuple[str, Remedy | None]]:
    def replacing(remedy: Remedy) -> Remedy | None:
        """A subclass may do more in its forward(), which a replacement would lose."""
        return remedy if type(layer).__module__.startswith("torch.nn.modules.") else None

    if any(map(nn.parameter.is_lazy, (*layer.parameters(recurse=False), *layer.buffers(recurse=False)))):
        yield "has no weights yet: give its sizes", None
        return
    if mixes_batch(layer):
        yield (
            "mixes the assets of a batch: use LayerNorm or GroupNorm, or, if it was trained on public data, "
            "freeze it with requires_grad_(False).eval()",
            replacing(remedies.replace_batch_norm),
        )
        return
    explained = set(getattr(layer, "public_buffers", ()))
    if getattr(layer, "track_running_stats", False):
        explained |= set(remedies.STATISTICS)
        if layer.training:
            is_known = isinstance(layer, nn.modules.instancenorm._InstanceNorm)
            remedy = remedies.drop_statistics if is_known else None
            yield "keeps statistics of the data without noise: set track_running_stats=False", remedy
    if older := remedies.older_spectral_norms(layer):
        explained |= {f"{hook.name}_{side}" for hook in older for side in "uv"}
        reason = "has the older spectral_norm: use torch.nn.utils.parametrizations.spectral_norm"
        yield reason, remedies.parametrise_spectral_norm
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm is not None or layer.sparse):
        reason = "changes only the weights that the data looks up: leave out max_norm and sparse"
        yield reason, remedies.make_dense
    if isinstance(layer, nn.AlphaDropout | nn.FeatureAlphaDropout):
        yield "draws from torch's generator: use Dropout", replacing(remedies.replace_alpha_dropout)
    if isinstance(layer, nn.RReLU):
        yield "draws from torch's generator: use LeakyReLU", replacing(remedies.replace_random_slope)
    if isinstance(layer, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d) and layer._random_samples is None:
        yield "draws from torch's generator: use adaptive pooling", None
    is_fused = isinstance(layer, nn.RNN) or (isinstance(layer, nn.LSTM) and layer.proj_size)
    if is_fused and layer.training and layer.dropout and layer.num_layers > 1:
        yield "draws from torch's generator: set its dropout to 0", remedies.remove_dropout
    if buffers := [name for name in dict(layer.named_buffers(recurse=False)) if name not in explained]:
        yield (
            f"has a buffer {' and '.join(map(repr, buffers))}, which could carry data out without noise: if "
            f"it is a constant that owes nothing to the data, give the layer public_buffers = {buffers}",
            partial(remedies.publish_buffers, buffers),
        )


def _subject(fault: Fault) -> str:
    return f"layer {fault.name!r}" if fault.name else "the module"


def describe_faults(faults: list[Fault]) -> str:
    """Each reason once, since a deep network repeats its faults."""
    alike: dict[str, list[Fault]] = {}
    for fault in faults:
        alike.setdefault(fault.reason, []).append(fault)
    parts = []
    for reason, (first, *others) in alike.items():
        names = [repr(fault.name) for fault in others[:NAMED_LAYERS]]
        more = f" and {len(others) - NAMED_LAYERS} more" if len(others) > NAMED_LAYERS else ""
        likewise = f" (likewise {', '.join(names)}{more})" if others else ""
        parts.append(f"{_subject(first)} ({type(first.layer).__name__}) {reason}{likewise}")
    return "; ".join(parts)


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
        if func in _ATTENTIONS:
            attention, place = _ATTENTIONS[func]
            if self._together or (args[place] if len(args) > place else kwargs.get("dropout_p")):
                return attention(lambda values, p: self._dropout(values.dim(), values, p), *args, **kwargs)
        # A packed sequence has its batch sizes where the weights otherwise are, and the weights after.
        if func in (torch.lstm, torch.gru) and isinstance(args[3], bool):
            return self._recurrent(func, *args)
        if func is Tensor.__getitem__ and args[0].is_floating_point() and _may_repeat(args[1]):
            return _selected(*args)
        if not self._together or keeps_slots_apart(func):
            return func(*args, **kwargs)
        if func is functional.embedding:
            return _embedding(*args, **kwargs)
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


def _may_repeat(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(
        isinstance(part, list | np.ndarray) or (isinstance(part, Tensor) and part.dim()) for part in parts
    )


def _selected(values: Tensor, index: Any) -> Tensor:
    """`values[index]`, whose own backward pass adds repeated entries in the order in which threads arrive."""
    positions = torch.arange(values.numel(), device=values.device).view(values.shape)[index]
    return values.flatten().index_select(0, positions.flatten()).view(positions.shape)


def _embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Under vmap, torch's own honours the padding index in the first slot only, and checks no range."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
        raise NotImplementedError("this embedding takes one asset at a time")
    rows = weight.index_select(0, indices.flatten()).view(*indices.shape, weight.shape[1])
    if padding_idx is None:
        return rows
    return torch.where((indices == padding_idx % len(weight))[..., None], rows.detach(), rows)
