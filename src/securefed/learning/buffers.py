"""A module's buffers, such as running statistics, as part of the shared model of a run without privacy."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from securefed.errors import InputError, RunError
from securefed.protocol.learner import Segment, Vector

# Wide enough for any float32 times any client's number of assets. A variance may be tiny or huge.
BOUND, PRECISION = 2.0**156, 2.0**-64


class AveragedBuffers:
    """Averages the `shared` buffers of `module`, and keeps these and the `personal` ones with the best model.

    A buffer travels only once a sum has said that some client changes it, so a constant table costs nothing.
    Values travel, not moves, since rounding a move could take a small variance below zero.
    """

    def __init__(self, module: nn.Module, shared: Collection[str], personal: Collection[str]) -> None:
        self._module, self._shared, self._personal = module, sorted(shared), list(personal)
        buffers = dict(module.named_buffers())
        self._start, self._judged, self._kept = (
            {name: buffers[name].detach().clone() for name in (*shared, *personal)} for _ in range(3)
        )
        self.is_changing = torch.zeros(len(shared), dtype=torch.bool)

    def segments(self) -> tuple[Segment, ...]:
        """A flag for each shared buffer; then a number of assets, and the changing buffers times that."""
        flags = (Segment(len(self._shared), 1.0),) if self._shared else ()
        size = sum(self._start[name].numel() for name in self._changing())
        return (*flags, Segment(1 + size, BOUND, PRECISION)) if size else flags

    def changes(self, module: nn.Module) -> Vector:
        """1 for each shared buffer that has left its starting value in `module`, and 0 for the others."""
        buffers, changed = dict(module.named_buffers()), set()
        for name, start in self._start.items():
            now = buffers.get(name)
            is_alike = now is not None and now.shape == start.shape
            if now is not None and is_alike and not ((now != start) & (now == now)).any():  # NaN may stay
                continue
            if not is_alike or start.is_complex():
                raise InputError(
                    f"the buffer {name!r} cannot be averaged, since it changes its shape or is complex: "
                    "register it with persistent=False, to leave it at each client"
                )
            changed.add(name)
        return np.array([name in changed for name in self._shared], dtype=np.float64)

    def contribute(self, assets: int) -> Vector:
        """The values of `segments`, from a client that has trained on this many `assets`."""
        if not self._start:
            return np.empty(0)
        parts, buffers = [self.changes(self._module)], dict(self._module.named_buffers())
        for name in self._changing():
            parts.append(assets * buffers[name].detach().cpu().double().numpy().ravel())
            if not (np.abs(parts[-1]) <= BOUND).all():
                raise RunError(
                    f"the buffer {name!r} has overflowed: scale the inputs, or lower the learning rate"
                )
        if len(self.segments()) > 1:
            parts.insert(1, np.array([assets], dtype=np.float64))
        return np.concatenate(parts)

    def note_changes(self, flags: Vector) -> None:
        """Take a sum of `changes`. The buffers that it flags travel from the next sum on."""
        self.is_changing |= torch.from_numpy(flags > 0.5)

    def absorb(self, total: Vector) -> None:
        """Take a sum of `contribute`, and write the averages into the module. Integers are rounded."""
        if not self._start:
            return
        flags, sums = np.split(total, [len(self._shared)])
        if len(sums):
            means, buffers = torch.from_numpy(sums[1:] / max(sums[0], 1)), dict(self._module.named_buffers())
            changing = [buffers[name].detach() for name in self._changing()]
            for buffer, mean in zip(changing, means.split([part.numel() for part in changing]), strict=True):
                buffer.copy_((mean if buffer.is_floating_point() else mean.round()).view(buffer.shape))
        self._judge()  # A buffer that is flagged only now has this client's values, not an average.
        self.note_changes(flags)

    def _judge(self) -> None:
        """Remember the buffers of the model that has just been made."""
        buffers = dict(self._module.named_buffers())
        for name in self._tracked():
            self._judged[name].copy_(buffers[name].detach())

    def keep(self, share: float = 1.0) -> None:
        """Move the kept buffers this `share` of the way to the remembered ones, and integers all the way."""
        for name in self._tracked():
            kept, judged = self._kept[name], self._judged[name]
            is_mixed = share < 1 and kept.is_floating_point()
            kept.copy_(torch.where(kept == judged, kept, kept.lerp(judged, share)) if is_mixed else judged)

    def kept(self) -> dict[str, Tensor]:
        """The buffers of the model to end with. A shared one that never travelled has its starting value."""
        return self._kept

    def state(self) -> dict[str, Tensor]:
        """Every tensor that changes, beside the module's own. Which they are depends on `is_changing`."""
        state = {"changing": self.is_changing} if self._shared else {}
        for name in self._tracked():
            state |= {f"judged.{name}": self._judged[name], f"kept.{name}": self._kept[name]}
        return state

    def _changing(self) -> list[str]:
        return [name for name, flag in zip(self._shared, self.is_changing.tolist(), strict=True) if flag]

    def _tracked(self) -> list[str]:
        return self._changing() + self._personal
