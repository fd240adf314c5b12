"""What made-up inputs and weights reveal of a user's module. No client's data comes here."""

import hashlib
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from securefed.dp.generator import OwnGenerator
from securefed.dp.layers import layers_with_data
from securefed.dp.modules import copy_of, trainable
from securefed.errors import InputError, cause_of
from securefed.rul.models.architecture import Architecture, made_up, sketch

ROWS = 32  # of a made-up history
DRAWS = 6  # of made-up weights, since under one draw a last ReLU may hide everything
SAME = 1e-5  # how far rounding may move an output, as a share of the largest


class Probe:
    """Calls modules on histories of `features` columns, or on windows of `window` rows if that is given."""

    def __init__(self, name: str, features: int, window: int | None) -> None:
        self._name, self._window = name, window
        self._inputs = torch.from_numpy(made_up("inputs", 3, window or ROWS, features)).float()

    def call(self, module: nn.Module, inputs: Tensor | None = None, seed: int = 0) -> Tensor:
        """The module's outputs, if they have the right shape. Its random draws follow from `seed`."""
        inputs = self._inputs if inputs is None else inputs
        axes = "[windows, rows, features]" if self._window else "[assets, rows, features]"
        given = f"inputs of {axes} = {list(inputs.shape)}"
        hint = "" if self._window else "; if it takes windows of a fixed length, set window"
        try:
            with OwnGenerator(seed), torch.no_grad():
                outputs = module(inputs.clone())
        except Exception as error:
            raise InputError(f"{self._name} fails on {given}: {cause_of(error)}{hint}") from error
        wanted = inputs.shape[: 1 if self._window else 2]
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            kind = outputs.dtype if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(f"{self._name} must return one tensor of floats, not {kind}")
        if outputs.shape != wanted:
            if outputs.shape == (*wanted, 1) or outputs.shape == inputs.new_empty(wanted).squeeze().shape:
                hint = "; end it with squeeze(-1)"
            elif self._window and outputs.shape[:2] == inputs.shape[:2]:
                hint = "; return the last row's output, or leave out window"
            raise InputError(
                f"{self._name} must map {given} to {list(wanted)}, not {list(outputs.shape)}{hint}"
            )
        return outputs

    def architecture(self, module: nn.Module) -> Architecture:
        """The pin of a module that has its starting weights."""
        tensors = dict(sorted(module.state_dict(keep_vars=True).items()))
        owners: dict[int, str] = {}
        layout = (
            f"{name} {list(tensor.shape)} {owners.setdefault(id(tensor), name)}"
            for name, tensor in tensors.items()
        )
        outputs = []
        for other in _with_made_up_weights(module):
            # A model's file holds its buffers too, and random ones may change with torch's version.
            for name, buffer in other.named_buffers():
                if name in tensors and buffer.is_floating_point():
                    buffer.copy_(torch.tensor(1 + 0.3 * made_up(name, *buffer.shape)))
            outputs.append(self.call(other.eval()).double().numpy())
        start = [(name, tensor.detach().double().numpy()) for name, tensor in tensors.items()]
        start += [(f"{name} is frozen", np.ones(1)) for name, own in tensors.items() if not own.requires_grad]
        start += [(f"{name} drops", np.array(rate)) for name, rate in _dropout_rates(module)]
        return Architecture(
            hashlib.sha256("\n".join(layout).encode()).hexdigest()[:12],
            sketch([("outputs", np.stack(outputs))]),
            sketch(start),
        )

    def check_causal(self, module: nn.Module) -> None:
        """Refuse a module whose output at a row depends on later rows, or on the rest of its batch."""
        for other in islice(_with_made_up_weights(module), DRAWS // 2):
            if not self._window:
                self._check_later_rows(other)
            self._check_batch(other.eval())

    def last_layer(self, module: nn.Module) -> str:
        """The name of the last layer with trainable weights that a forward pass enters, or "" for none."""
        module, entered = copy_of(module).eval(), [""]
        for name, layer in layers_with_data(module):
            if trainable(layer) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(lambda *_, name=name: entered.append(name))
        self.call(module)
        return entered[-1]

    def _check_batch(self, module: nn.Module) -> None:
        if not _same(self.call(module)[1:2], self.call(module, self._inputs[1:2])):
            raise InputError(
                f"{self._name} lets one {'window' if self._window else 'asset'} of a batch change another's "
                "output: give its recurrent and attention layers batch_first=True, and take no statistics "
                "over the first axis"
            )

    def _check_later_rows(self, module: nn.Module) -> None:
        predicting = copy_of(module).eval()
        whole = self.call(predicting)
        for rows in (ROWS - 1, ROWS // 2 + 1, 2, 1):
            if not _same(whole[:, :rows], self.call(predicting, self._inputs[:, :rows])[:, :rows]):
                raise self._looks_ahead("later rows, or on how many there are")
        # Dropout's draws depend on the shape, so here the later rows change and stay, as padding does.
        padded, rows = self._inputs.clone(), ROWS // 2 + 1
        padded[:, rows:] = 0
        if not _same(*(self.call(copy_of(module), own)[:, :rows] for own in (self._inputs, padded))):
            raise self._looks_ahead("later rows in training mode, as with batch normalisation")

    def _looks_ahead(self, source: str) -> InputError:
        return InputError(
            f"{self._name} looks into the future: its output at a row depends on {source}. Make it causal, "
            "or set window (say 30) and map [windows, 30, features] to [windows]"
        )


def _with_made_up_weights(module: nn.Module) -> Iterator[nn.Module]:
    """Copies that owe nothing to torch's initialisation, and in which no layer starts at zero."""
    for draw in range(DRAWS):
        other = copy_of(module)
        for name, weight in sorted(other.named_parameters(remove_duplicate=False)):
            values = made_up(f"{draw} {name}", *weight.shape)
            if weight.dim() > 1:
                values = values / max(weight.shape[1:].numel(), 1) ** 0.5
            else:  # a bias, or the gain of a normalisation layer
                values = 0.3 * values + (1 if name.endswith("weight") else 0)
            weight.detach().copy_(torch.tensor(values))
        yield other


def _dropout_rates(module: nn.Module) -> Iterator[tuple[str, float]]:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            yield name, layer.p
        elif isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            yield name, layer.dropout


def _same(first: Tensor, second: Tensor) -> bool:
    largest = float(first.nan_to_num().abs().max())
    return torch.allclose(first, second, rtol=0, atol=SAME * max(largest, 1), equal_nan=True)
