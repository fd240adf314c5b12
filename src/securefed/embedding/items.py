"""A user's data set, in which each item is one asset."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from securefed.dp.layers import mixes_batch
from securefed.dp.modules import trainable
from securefed.dp.nested import Nested, kind_of, map_tensors, shapes_of, tensors_of
from securefed.dp.sampling import content_names
from securefed.embedding.reading import inputs_and_targets, sole_argument
from securefed.errors import InputError, RunError
from securefed.learning.examples import Batch, Draw, Examples, Indices

Item = tuple[Nested, Nested]  # inputs and targets


class Items(Examples):
    """The items of `data`, read for `module`.

    Only items of one shape share a batch. Padding could change what an unknown module computes.
    Items that are not in memory already are read again for each batch, and must match their first hash.

    Args:
        data: a sequence or map-style data set.
        module: decides the type of floats, and how several inputs are passed.
        batch_size: so many items stay in one batch, whatever their size, if a layer normalises over it.
        name: what messages call the data.
    """

    VALUES_A_BATCH = 2**22
    CACHED_VALUES = 2**22  # A lazy data set keeps this much in memory, since reading it again takes time.

    def __init__(
        self, data: Sequence[Any], module: nn.Module, batch_size: int = 2**62, name: str = "data"
    ) -> None:
        is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        if not is_indexed or isinstance(data, torch.utils.data.IterableDataset):
            raise InputError(
                f"{name} must be a sequence or map-style data set, not a {type(data).__name__}: "
                "give a list with one (inputs, targets) for each asset"
            )
        self._data, self._name, self._argument = data, name, sole_argument(module)
        self._dtype = next(iter(trainable(module).values())).dtype
        self._held: dict[int, Item] = {}
        self._hashes: list[bytes] = []  # empty for a list, whose items are all held
        # A kind includes the types: stacking would turn one item's integers into floats because of another's.
        self._kinds: list[int] = []
        self._sizes: list[int] = []  # values in an item of each kind
        self._lost: set[int] = set()  # items that have changed or failed, each of which is logged once
        super().__init__(content_names(self._survey()))
        mixing = next((name for name, layer in module.named_modules() if mixes_batch(layer)), None)
        self._fewest = 1 if mixing is None else batch_size
        if mixing is not None and len(self._sizes) > 1:
            raise InputError(
                f"layer {mixing!r} normalises over a batch, and items that differ in shape never share one, "
                "so it would erase what tells assets apart: give all items one shape, freeze the layer with "
                "requires_grad_(False).eval(), or leave it out"
            )

    def batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        for part in self._parts(chosen):
            yield self._stacked({index: self._item(index) for index in part})

    def private_batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        """An item that is lost counts as zero, since a stop would tell that it was sampled."""
        for part in self._parts(chosen):
            items = {}
            for index in part:
                try:
                    items[index] = self._item(index)
                except RunError:
                    continue
            if items:
                yield self._stacked(items)

    def _parts(self, chosen: Indices) -> Iterator[list[int]]:
        by_kind = defaultdict(list)
        for index in chosen.tolist():
            by_kind[self._kinds[index]].append(index)
        for kind, indices in by_kind.items():
            size = max(self._fewest, self.VALUES_A_BATCH // max(1, self._sizes[kind]))
            # Equal parts leave no item alone in a layer that normalises over the batch.
            count = -(-len(indices) // size)
            for part in range(count):
                yield indices[part::count]

    def _stacked(self, items: dict[int, Item]) -> Batch:
        # Views keep their own type of float until here. Stacking only widens it, which changes no value.
        inputs, targets = self._typed(map_tensors(lambda *parts: torch.stack(parts), *items.values()))
        is_keyword = isinstance(inputs, dict) and list(inputs) == [self._argument]
        is_wrapped = isinstance(inputs, tuple) and len(inputs) == 1
        if self._argument and not (isinstance(inputs, Tensor) or is_keyword or is_wrapped):
            inputs = (inputs,)  # A module with one argument gets them all in it.
        return Batch(inputs, targets, self.ids[list(items)])

    def _survey(self) -> Iterator[bytes]:
        """Read and check each item, and give its content."""
        is_listed, kinds = type(self._data) in (list, tuple), dict[Hashable, int]()
        first = self._read(0) if len(self._data) and not is_listed else None
        for index in range(len(self._data)):
            item = self._typed(self._read(index))
            if not all(part.isfinite().all() for part in tensors_of(item)):
                raise InputError(f"item {index} of the {self._name} holds NaN or infinity")
            self._kinds.append(kinds.setdefault(kind_of(item), len(kinds)))
            if len(kinds) > len(self._sizes):
                self._sizes.append(sum(part.numel() for part in tensors_of(item)))
            content = _content(item)
            if is_listed:
                self._held[index] = item
            else:
                self._hashes.append(hashlib.sha256(content).digest())
            yield content
        if first:
            self._read_again(is_in_memory=_address(first) == _address(self._read(0)))

    def _read_again(self, *, is_in_memory: bool) -> None:
        """Refuse items that change, and hold those that cost little memory or none."""
        count, room = len(self._hashes), self.CACHED_VALUES
        if is_in_memory:
            views = {index: self._read(index) for index in range(count)}
            # A data set may fill one array anew for each item. So views are held only if no read follows.
            if all(self._is_unchanged(index, view) for index, view in views.items()):
                self._held = views
                return
        for index in range(count):
            item = self._typed(self._read(index))
            if not self._is_unchanged(index, item):
                raise InputError(
                    f"item {index} of the {self._name} changes between reads, so a run could not know it "
                    "again after a restart: put random augmentation into the module's forward(), or fix one "
                    "draw of it in a list"
                )
            if (size := self._sizes[self._kinds[index]]) <= room:
                self._held[index], room = map_tensors(torch.clone, item), room - size

    def _item(self, index: int) -> Item:
        if index in self._held:
            return self._held[index]
        try:
            item: Item = map_tensors(torch.clone, self._typed(self._read(index)))
            if not self._is_unchanged(index, item):
                raise InputError(
                    f"item {index} of the {self._name} has changed since the run began: put it back"
                )
        except InputError as error:
            if index not in self._lost:
                self._lost.add(index)
                logging.getLogger("securefed").warning("%s", error)
            raise RunError(str(error)) from error
        return item

    def _is_unchanged(self, index: int, item: Item) -> bool:
        item = self._typed(item)
        return hashlib.sha256(_content(item)).digest() == self._hashes[index]

    def _read(self, index: int) -> Item:
        try:
            item = self._data[index]
        except Exception as error:
            raise InputError(f"item {index} of the {self._name} cannot be read: {error!r}") from error
        try:
            return inputs_and_targets(item)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"item {index} of the {self._name} is not a pair of inputs and targets: {error}"
            ) from None
        except Exception as error:  # An item such as NumPy's archive reads its file only now.
            raise InputError(f"item {index} of the {self._name} cannot be read: {error!r}") from error

    def _typed(self, item: Item) -> Item:
        typed: Item = map_tensors(
            lambda part: part.to(self._dtype) if part.is_floating_point() else part, item
        )
        return typed


def _address(item: Item) -> int:
    """Where the bulk of an item lies in memory."""
    return max(tensors_of(item), key=Tensor.numel).data_ptr()


def _content(item: Item) -> bytes:
    shapes = repr(list(shapes_of(item))).encode()
    return b"".join([shapes, *(part.cpu().numpy().tobytes() for part in tensors_of(item))])
