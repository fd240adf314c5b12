"""The sum over a batch of each asset's own gradient, clipped.

The last bits of a float32 result depend on the size of the batch and the place in it, and a module can blow
them up into a wholly different gradient. So no asset's arithmetic may depend on which others exist: a pass
has a number of slots that follows from the module and the asset's shape, and its id picks its slot.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from securefed.dp.eager import uncompiled
from securefed.dp.generator import OwnGenerator
from securefed.dp.layers import PerAssetLayers, check_module, layers_with_data
from securefed.dp.modules import check_reach, copy_of, has_backward_hooks, trainable
from securefed.dp.nested import Nested, arguments, call, kind_of, map_tensors, tensors_of
from securefed.dp.sampling import AssetRandomness, asset_ids, content_names
from securefed.errors import InputError, cause_of

Losses = Callable[[Any, Nested], Tensor]
Ids = NDArray[np.uint64]
Places = NDArray[np.intp]
# From assets' ids, a purpose and a count, that many uniform numbers for each asset.
AssetDraws = Callable[[Ids, str, int], NDArray[np.floating]]

# With this many weights and inputs in its slots, a pass computes for about as long as it takes to set up.
VALUES_A_PASS = 2**17
RECURRENT_VALUES_A_PASS = 2**19
FEWEST_SLOTS, MOST_SLOTS = 8, 128
PASSES_A_SUBTOTAL = 1024  # Short chains of additions keep the rounding of float64 far below one clip.
AGREEMENT = 1e-3  # how far two ways to compute a gradient may differ, as a share of its norm


class _Assets(NamedTuple):
    inputs: Nested
    targets: Nested
    ids: Ids
    draws: AssetDraws

    def at(self, places: Places) -> _Assets:
        """A copy, so that even its alignment in memory does not depend on the places."""
        index = torch.from_numpy(places).to(_first(self.inputs).device)
        inputs, targets = map_tensors(lambda part: part.index_select(0, index), (self.inputs, self.targets))
        return _Assets(inputs, targets, self.ids[places], self.draws)

    def in_slots(self, places: Places, taken: Places, slots: int) -> _Assets:
        """Ones fill the free slots. A copy of a real asset could fail there and not in its own slot."""
        filled = np.zeros(slots, np.intp)
        filled[taken] = places
        batch, free = self.at(filled), np.delete(np.arange(slots), taken)
        index = torch.from_numpy(free).to(_first(self.inputs).device)
        for part in tensors_of((batch.inputs, batch.targets)):
            part.index_fill_(0, index, 1)
        batch.ids[free] = 0
        return batch


class _Gradients(NamedTuple):
    """One row, its norm and one loss for each asset. Rows are float64, in which no norm overflows."""

    rows: Tensor
    norms: Tensor
    losses: Tensor


class ClippedGradients:
    """Per-asset gradients of `module`, where `losses(outputs, targets)` gives one loss an asset.

    The module only ever sees a batch of one asset: many at once under `torch.vmap` where that is known to
    keep them apart, otherwise one after another. Each pass gets a fresh copy of it, unless the caller vouches
    that it is `separable`, and so keeps no state and raises no error because of a value.
    `order` names the trainable parameters in the order of the flat gradient.
    """

    def __init__(
        self, module: nn.Module, losses: Losses, *, separable: bool, order: Sequence[str] | None = None
    ) -> None:
        check_module(module)
        self._module, self._losses, self._separable = module, losses, separable
        self._order = list(trainable(module, order))
        self._size = sum(weight.numel() for weight in trainable(module).values())
        self._has_ties = len(list(module.named_parameters(remove_duplicate=False))) > len(
            list(module.parameters())
        )
        self._slots: dict[object, int] = {}
        self._probed = _shaken(module) if self._size * FEWEST_SLOTS <= RECURRENT_VALUES_A_PASS else module
        self._checked = False

    def check(self, inputs: Nested, targets: Nested) -> bool:
        """Try a batch before joining, and say whether any asset has a finite gradient.

        From then on an error would tell of the data, so an asset that causes one counts as zero.
        """
        self._checked = False
        try:
            self._check_purity(_numbered(inputs, targets))
            _, losses = self.sum(inputs, targets, 1.0)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the module fails on this data: {cause_of(error)}") from error
        self._checked = True
        return not losses.isnan().all()

    @torch.enable_grad()
    def sum(
        self,
        inputs: Nested,
        targets: Nested,
        clip: float,
        *,
        ids: Ids | None = None,
        draws: AssetDraws | None = None,
        counted: NDArray[np.bool_] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The flat float64 sum of the gradients, each cut to L2 norm `clip`, and each asset's loss.

        A gradient that is not finite counts as zero. An asset's result depends on its inputs, its targets
        and its entry of `ids`, so none of these, nor any padding, may depend on the other assets. Without
        `ids`, the inputs name an asset. `draws` feeds dropout, and is fresh randomness if left out.
        An asset whose entry of `counted` is false takes the same work, and adds nothing.
        """
        if ids is None:
            each = zip(*(part.cpu().numpy() for part in tensors_of(inputs)), strict=True)
            ids = asset_ids(content_names(b"".join(part.tobytes() for part in asset) for asset in each))
        assets = _Assets(inputs, targets, ids, draws or _draws_under(AssetRandomness()))
        total, subtotal = _first(inputs).new_zeros((2, self._size), dtype=torch.float64)
        losses = np.full(len(ids), np.nan)
        clips = np.full(len(ids), float(clip)) if counted is None else counted * float(clip)
        for count, (places, found) in enumerate(self._passes(assets), 1):
            subtotal.addmv_(found.rows.T, total.new_tensor(clips[places]) / found.norms.clamp(min=clip))
            losses[places] = found.losses.cpu().numpy()
            if count % PASSES_A_SUBTOTAL == 0:
                total += subtotal
                subtotal.zero_()
        return total + subtotal, torch.from_numpy(losses)

    def slots(self, inputs: Nested, targets: Nested) -> int:
        """How many assets of this shape pass at once. It depends on nobody's data."""
        kind = kind_of((inputs, targets), first_axis=1)
        if kind not in self._slots:
            is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in self._module.modules())
            values = RECURRENT_VALUES_A_PASS if is_recurrent else VALUES_A_PASS
            given = sum(part.shape[1:].numel() for part in tensors_of(inputs))
            room = min(values // (self._size + given), MOST_SLOTS)
            slots = 1 << room.bit_length() >> 1  # rounded down to a power of two
            self._slots[kind] = slots if slots >= FEWEST_SLOTS and self._agrees(inputs, targets) else 1
        return self._slots[kind]

    def _passes(self, assets: _Assets) -> Iterator[tuple[Places, _Gradients]]:
        """The finite gradients, with the places of their assets."""
        if not len(assets.ids):
            return
        slots = self.slots(assets.inputs, assets.targets)
        # If the filler fails in some slot, an asset would pass only when another happens to take that slot.
        nobody = np.empty(0, np.intp)
        can_share = (
            self._separable or len(assets.ids) == 1 or self._shared_pass(assets, nobody, nobody, slots)
        )
        for places, taken in _schedule(assets.ids, slots):
            if (can_share or len(places) == 1) and (found := self._shared_pass(assets, places, taken, slots)):
                yield places, found
                continue
            for place, slot in zip(places[:, None], taken[:, None], strict=True):
                # Its neighbour's failure must not change an asset's arithmetic, so it keeps its slot.
                found = self._shared_pass(assets, place, slot, slots) if len(places) > 1 else None
                if found := found or self._lone_pass(assets.at(place)):
                    yield place, found

    def _shared_pass(self, assets: _Assets, places: Places, taken: Places, slots: int) -> _Gradients | None:
        if slots == 1:
            return None
        try:
            return _if_finite(
                self._together(self._fresh_module(), assets.in_slots(places, taken, slots), taken)
            )
        except Exception:  # The lone pass meets it again, and names it.
            return None

    def _lone_pass(self, asset: _Assets) -> _Gradients | None:
        try:
            return _if_finite(self._alone(self._fresh_module(), asset))
        except Exception:
            if self._checked:
                return None
            raise

    def _together(self, module: nn.Module, assets: _Assets, taken: Places) -> _Gradients:
        """Give each slot its own view of the weights, so that one backward pass keeps them apart."""
        slots = len(assets.ids)
        views = [
            weight.detach().expand(slots, *weight.shape).requires_grad_()
            for weight in trainable(module, self._order).values()
        ]
        versions = [view._version for view in views]

        def loss(inputs: Nested, targets: Nested, slot: Tensor, *weights: Tensor) -> Tensor:
            named = dict(zip(self._order, weights, strict=True))
            with PerAssetLayers(slot, partial(assets.draws, assets.ids), together=True):
                inputs, targets = map_tensors(lambda part: part[None], (inputs, targets))
                outputs = torch.func.functional_call(
                    module, named, *arguments(inputs), tie_weights=self._has_ties
                )
                return self._losses(outputs, targets).reshape(())

        with uncompiled():
            losses = torch.vmap(loss)(assets.inputs, assets.targets, torch.arange(slots)[:, None], *views)
        parts = torch.autograd.grad(losses.sum(), views, materialize_grads=True)
        if versions != [view._version for view in views]:
            raise NotImplementedError("the module writes to weights that all slots share")
        index = torch.from_numpy(taken).to(losses.device)
        return _with_norms([part.index_select(0, index) for part in parts], losses.detach()[index])

    def _alone(self, module: nn.Module, asset: _Assets) -> _Gradients:
        weights = list(trainable(module, self._order).values())
        slot, draws = torch.zeros(1, dtype=torch.int64), partial(asset.draws, asset.ids)
        with uncompiled(), PerAssetLayers(slot, draws, together=False):
            loss = self._losses(call(module, asset.inputs), asset.targets).reshape(())
        if not (self._checked or self._separable):
            check_reach(loss, weights)
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        return _with_norms([part[None] for part in parts], loss.detach()[None])

    def _fresh_module(self) -> nn.Module:
        return self._module if self._separable else copy_of(self._module)

    @torch.enable_grad()
    def _agrees(self, inputs: Nested, targets: Nested) -> bool:
        """Whether vmap gives the one-by-one gradients. The assets are made up, so no real one decides."""
        if has_backward_hooks(self._module):
            return False
        generator = torch.Generator().manual_seed(0)
        made_up = _numbered(*map_tensors(lambda like: _made_up(2, like, generator), (inputs, targets)))
        places = np.arange(2)
        try:
            # TorchScript goes past PerAssetLayers. A dispatch mode hands it those operations, to refuse.
            with OwnGenerator(0):
                together = self._together(copy_of(self._probed), made_up.at(places), places)
            alone = [self._alone(copy_of(self._probed), made_up.at(place)) for place in places[:, None]]
        except Exception:
            return False
        return all(_close(row, own) for row, own in zip(together.rows, alone, strict=True))

    @torch.enable_grad()
    def _check_purity(self, assets: _Assets) -> None:
        """Refuse what makes an asset's gradient depend on more than itself and the weights."""
        # Each pass gets its own copy of the asset, since a module may write into its inputs.
        first, last = (partial(assets.at, np.array([place])) for place in (0, len(assets.ids) - 1))
        module, name = copy_of(self._module), type(self._module).__name__
        with OwnGenerator(0) as generator:
            before = self._alone(module, first())
        if generator.draws:
            raise InputError(
                f"the module ({name}) or its loss draws from torch's generator: use only Dropout layers, "
                "outside TorchScript, and set dropout=0 in nn.RNN and in layers that take packed sequences"
            )
        for (place, layer), (_, used) in zip(*map(layers_with_data, (self._module, module)), strict=True):
            for buffer, value in layer.named_buffers(recurse=False):
                if not torch.equal(value.nan_to_num(), getattr(used, buffer).nan_to_num()):
                    raise InputError(
                        f"the buffer {f'{place}.{buffer}'.lstrip('.')!r} is declared public, but changes in "
                        "forward(), and such a change is never kept: make it a constant or a parameter"
                    )
        self._alone(copy_of(self._module), last())
        if _if_finite(before) and not _close(self._alone(copy_of(self._module), first()).rows[0], before):
            raise InputError(
                f"the module ({name}) or its loss gives one asset two different gradients, so it keeps state "
                "outside itself or draws random numbers: use only the inputs, the weights and Dropout"
            )


def _schedule(ids: Ids, slots: int) -> Iterator[tuple[Places, Places]]:
    """For each pass, the places of its assets and their slots. Assets that pick one slot take turns."""
    picked = (ids % np.uint64(slots)).astype(np.intp)
    queued, counts = np.argsort(picked, kind="stable"), np.bincount(picked)
    starts = np.cumsum(counts) - counts
    for turn in range(counts.max()):
        taken = np.flatnonzero(counts > turn)
        yield queued[starts[taken] + turn], taken


def _first(value: Nested) -> Tensor:
    return tensors_of(value)[0]


def _numbered(inputs: Nested, targets: Nested) -> _Assets:
    """For trials, from which nothing is released."""
    ids = np.arange(len(_first(inputs)), dtype=np.uint64)
    return _Assets(inputs, targets, ids, _draws_under(AssetRandomness(b"trial")))


def _draws_under(randomness: AssetRandomness) -> AssetDraws:
    return lambda ids, purpose, count: randomness.uniform(ids, 0, purpose, count)


def _with_norms(parts: Sequence[Tensor], losses: Tensor) -> _Gradients:
    sizes = [part.shape[1:].numel() for part in parts]
    rows = losses.new_empty((len(losses), sum(sizes)), dtype=torch.float64)
    for columns, part in zip(rows.split(sizes, 1), parts, strict=True):
        columns.view(part.shape).copy_(part)
    return _Gradients(rows, torch.linalg.vector_norm(rows, dim=1), losses)


def _if_finite(found: _Gradients) -> _Gradients | None:
    return found if math.isfinite(found.norms.sum()) else None


def _close(row: Tensor, lone: _Gradients) -> bool:
    return bool(torch.linalg.vector_norm(row - lone.rows[0]) <= AGREEMENT * lone.norms[0])


def _shaken(module: nn.Module) -> nn.Module:
    """A copy with other weights, since a layer that starts at zero would hide the gradients before it."""
    module, generator = copy_of(module), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in trainable(module).values():
            weight.add_(torch.randn(weight.shape, generator=generator).to(weight), alpha=0.01)
    return module


def _made_up(count: int, like: Tensor, generator: torch.Generator) -> Tensor:
    """Numbers from 0 to 1, which nearly every layer and loss takes, also as indices or chances."""
    values = torch.rand(count, *like.shape[1:], generator=generator)
    return (values if like.is_floating_point() else values.round()).to(like)
