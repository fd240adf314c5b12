"""A user's data set, in which each item is one asset."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from securefed.dp.layers import mixes_batch
from securefed.dp.modules import trainable
from securefed.dp.sampling import content_names
from securefed.errors import InputError
from securefed.learning.examples import Batch, Draw, Examples, Indices


class Items(Examples):
    """The items of `data`, read for `module`.

    Only items of one shape share a batch. Padding could change what an unknown module computes.
    """

    VALUES_A_BATCH = 2**22

    def __init__(self, data: Sequence[Any], module: nn.Module) -> None:
        is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        if not is_indexed or isinstance(data, torch.utils.data.IterableDataset):
            raise InputError(
                f"data must be a sequence or map-style data set, not a {type(data).__name__}: "
                "give a list with one (inputs, targets) for each asset"
            )
        dtype = next(iter(trainable(module).values())).dtype
        self._items = [_pair(data, index, dtype) for index in range(len(data))]
        super().__init__(content_names(map(_content, self._items)))
        mixing = next((name for name, layer in module.named_modules() if mixes_batch(layer)), None)
        self._splits_batches = mixing is None
        if mixing is not None and len({(x.shape, y.shape) for x, y in self._items}) > 1:
            raise InputError(
                f"layer {mixing!r} normalises over a batch, and items that differ in shape never share one, "
                "so it would erase what tells assets apart: give all items one shape, freeze the layer with "
                "requires_grad_(False).eval(), or leave it out"
            )

    def batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        by_shape = defaultdict(list)
        for index in chosen:
            by_shape[_kind(self._items[index])].append(index)
        for ((shape, _), _), indices in by_shape.items():
            size = (
                max(1, self.VALUES_A_BATCH // max(1, shape.numel())) if self._splits_batches else len(indices)
            )
            for start in range(0, len(indices), size):
                part = indices[start : start + size]
                inputs, targets = (
                    torch.stack([self._items[index][side] for index in part]) for side in (0, 1)
                )
                yield Batch(inputs, targets, self.ids[part])


def _pair(data: Sequence[Any], index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    try:
        item = data[index]
    except Exception as error:
        raise InputError(f"item {index} of the data cannot be read: {error!r}") from error
    try:
        if not isinstance(item, tuple | list):
            raise TypeError(f"it is a {type(item).__name__}")
        inputs, targets = (torch.as_tensor(part).detach() for part in item)
        inputs, targets = (part.to(dtype) if part.is_floating_point() else part for part in (inputs, targets))
        is_finite = inputs.isfinite().all() and targets.isfinite().all()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"item {index} of the data is not a pair of inputs and targets: {error}") from None
    if not is_finite:
        raise InputError(f"item {index} of the data holds NaN or infinity")
    return inputs, targets


def _kind(item: tuple[Tensor, Tensor]) -> tuple[tuple[torch.Size, torch.dtype], ...]:
    """Stacking would turn one item's integers into floats because of another's."""
    return tuple((part.shape, part.dtype) for part in item)


def _content(item: tuple[Tensor, Tensor]) -> bytes:
    arrays = [part.cpu().numpy() for part in item]
    return repr([array.shape for array in arrays]).encode() + b"".join(array.tobytes() for array in arrays)
