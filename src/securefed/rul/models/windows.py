"""Windows of an asset's latest rows, cut only when they are needed."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from securefed.learning.examples import Batch, Draw, Indices, Rows


def windows_of(rows: Tensor, window: int) -> Tensor:
    """From [rows, features] to a view [rows, window, features], in which each window ends at its own row.

    The first row stands in for those before it, so no window holds anything from its future.
    """
    filled = torch.cat([rows[:1].expand(window - 1, -1), rows])
    return filled.unfold(0, window, 1).mT


class Windows(Rows):
    """A fresh draw of `rows` windows from each asset, as inputs of [assets, rows, window, features]."""

    def __init__(
        self, names: Sequence[str], inputs: list[Tensor], targets: list[Tensor], rows: int, window: int
    ) -> None:
        # All assets lie end to end, each after its filling, and `Rows` draws the places of their windows.
        filled = [part for own in inputs for part in (own[:1].expand(window - 1, -1), own)]
        self._windows = torch.cat(filled).unfold(0, window, 1).mT
        lengths = [len(own) + window - 1 for own in inputs]
        places = [own[: len(own) - window + 1, None] for own in torch.arange(sum(lengths)).split(lengths)]
        super().__init__(names, places, targets, rows)
        self._assets_a_batch = max(1, self.VALUES_A_BATCH // (rows * self._windows[0].numel()))

    def batches(self, chosen: Indices, draw: Draw) -> Iterator[Batch]:
        for assets in np.array_split(chosen, max(1, -(-len(chosen) // self._assets_a_batch))):
            for places, targets, ids in super().batches(assets, draw):
                yield Batch(self._windows[places[..., 0]].contiguous(), targets, ids)
