"""A client's assets as batches of tensors. One entry of a batch is one asset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from securefed.dp.nested import Nested, map_tensors
from securefed.dp.sampling import asset_ids

Indices = NDArray[np.intp]
# Gives `count` uniform numbers for each of the assets with these ids.
Draw = Callable[[NDArray[np.uint64], int], NDArray[np.floating]]


def middle_draws(ids: NDArray[np.uint64], count: int) -> NDArray[np.floating]:
    """A `Draw` without chance, for scoring."""
    return np.full((len(ids), count), 0.5)


class Batch(NamedTuple):
    """Some assets' inputs, targets and ids, with the assets along the first axis."""

    inputs: Nested
    targets: Nested
    ids: NDArray[np.uint64]

    def to(self, device: torch.device) -> tuple[Nested, Nested]:
        """The inputs and the targets on the `device`."""
        inputs, targets = map_tensors(lambda part: part.to(device), (self.inputs, self.targets))
        return inputs, targets


class Examples(ABC):
    """A client's assets, ready to be batched. Their `names` give the ids that key their random draws."""

    def __init__(self, names: Sequence[str]) -> None:
        self.ids = asset_ids(names)

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        """The chosen assets, in as few batches as memory allows."""

    def private_batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        """As `batches`, but no asset's shape depends on the other assets."""
        return self.batches(chosen, draw)


class Rows(Examples):
    """For row-wise models: a fresh random draw of the same number of rows from each asset."""

    VALUES_A_BATCH = 2**22

    def __init__(self, names: Sequence[str], inputs: list[Tensor], targets: list[Tensor], rows: int) -> None:
        super().__init__(names)
        self._inputs, self._targets, self._rows = torch.cat(inputs), torch.cat(targets), rows
        self._lengths = np.array([len(asset) for asset in inputs])
        self._starts = np.cumsum(self._lengths) - self._lengths

    def batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        size = max(1, self.VALUES_A_BATCH // (self._rows * self._inputs.shape[1]))
        for start in range(0, len(chosen), size):
            assets = chosen[start : start + size]
            lengths = self._lengths[assets, None]
            # One row from each equal stretch of the life, which has less variance than free draws.
            places = (np.arange(self._rows) + draw(self.ids[assets], self._rows)) / self._rows
            rows = self._starts[assets, None] + np.minimum((places * lengths).astype(np.intp), lengths - 1)
            index = torch.from_numpy(rows.ravel())
            yield Batch(
                self._inputs.index_select(0, index).unflatten(0, rows.shape),
                self._targets.index_select(0, index).unflatten(0, rows.shape),
                self.ids[assets],
            )


class Sequences(Examples):
    """For causal models: whole histories, padded at the end with rows whose targets are NaN."""

    ROWS_A_BATCH = 2**13
    PRIVATE_ROWS_A_BATCH = 2**18  # Only a few of these pass through the module at once.

    def __init__(self, names: Sequence[str], inputs: list[Tensor], targets: list[Tensor]) -> None:
        super().__init__(names)
        self._inputs, self._targets = inputs, targets
        self._lengths = np.array([len(asset) for asset in inputs])

    def batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        longest_first = chosen[np.argsort(-self._lengths[chosen], kind="stable")]
        while len(longest_first):
            size = max(1, self.ROWS_A_BATCH // self._lengths[longest_first[0]])
            assets, longest_first = np.split(longest_first, [size])
            yield self._padded(assets, self._lengths[assets[0]])

    def private_batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        # Each asset's own length is rounded up to one of 2, 3, 4, 6, 8, 12, 16, and so on.
        lengths = self._lengths[chosen]
        steps = 2 ** np.maximum(np.frexp(lengths)[1] - 2, 0)
        padded = -(-lengths // steps) * steps
        for length in np.unique(padded).tolist():
            assets, size = chosen[padded == length], max(1, self.PRIVATE_ROWS_A_BATCH // length)
            for start in range(0, len(assets), size):
                yield self._padded(assets[start : start + size], length)

    def _padded(self, assets: Indices, length: int) -> Batch:
        inputs = self._inputs[0].new_zeros(len(assets), length, *self._inputs[0].shape[1:])
        targets = self._targets[0].new_full((len(assets), length, *self._targets[0].shape[1:]), torch.nan)
        for place, asset in enumerate(assets):
            inputs[place, : self._lengths[asset]] = self._inputs[asset]
            targets[place, : self._lengths[asset]] = self._targets[asset]
        return Batch(inputs, targets, self.ids[assets])
