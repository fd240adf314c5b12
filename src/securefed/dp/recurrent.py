"""nn.LSTM and nn.GRU under `torch.vmap`, where every asset has its own view of the same weights.

Torch's kernels add up the weights' gradient over the batch. These scans go through time once for all
assets, keep the gradient at each gate, and then take one matrix product for each asset.
Sequences are [time, sequences, values] throughout. A state is one tensor for a GRU and two for an LSTM.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_sigmoid_backward = torch.ops.aten.sigmoid_backward  # (g, y) -> g * y * (1 - y)
_tanh_backward = torch.ops.aten.tanh_backward  # (g, y) -> g * (1 - y^2)


def recur(
    rows: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    layers: int,
    directions: int,
    between_layers: Callable[[Tensor], Tensor],
) -> tuple[Tensor, ...]:
    """One asset's pass through a stack of layers: the outputs, then each part of the last state."""
    each, ends = len(weights) // (layers * directions), []
    for layer in range(layers):
        rows, outputs = between_layers(rows) if layer else rows, []
        for backwards in range(directions):
            index = layer * directions + backwards
            own = list(weights[index * each : (index + 1) * each])
            if each == 2:
                own += [torch.zeros(len(own[0]), dtype=rows.dtype, device=rows.device)] * 2
            start = [part[index] for part in state]
            output, *cell = _OneAsset.apply(rows.flip(0) if backwards else rows, *own, *start)
            ends.append((output[-1], *cell))
            outputs.append(output.flip(0) if backwards else output)
        rows = torch.cat(outputs, -1) if directions == 2 else outputs[0]
    return (rows, *map(torch.stack, zip(*ends, strict=True)))


class _OneAsset(torch.autograd.Function):
    """The seam at which vmap hands over all assets at once."""

    @staticmethod
    def forward(*tensors: Tensor) -> Any:
        raise NotImplementedError("this layer sees nothing of the assets")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], *tensors: Tensor) -> Any:
        assets = info.batch_size
        rows, *rest = (
            tensor.expand(assets, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes, strict=True)
        )
        weights, state = rest[:4], rest[4:]
        if assets > 1 and any(weight.stride(0) for weight in weights):
            raise NotImplementedError("the weights may differ between assets")
        scan = _Lstm if len(state) == 2 else _Gru
        outputs, *cell = scan.apply(
            rows.transpose(0, 1).flatten(1, 2).contiguous(), *weights, *(part.flatten(0, 1) for part in state)
        )
        results = (outputs.unflatten(1, (assets, -1)), *(part.unflatten(0, (assets, -1)) for part in cell))
        return results, (1, 0)[: len(results)]


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        rows, w_in, w_hidden, b_in, b_hidden, hidden, cell = tensors
        gates = torch.nn.functional.linear(rows, w_in[0], b_in[0] + b_hidden[0])
        hiddens, cells = _history(hidden, len(rows)), _history(cell, len(rows))
        recurrent, size = w_hidden[0].T.contiguous(), hidden.shape[1]
        squashed = torch.empty_like(hidden)
        for gate, enter_forget, enter, forget, new, leave, next_hidden, next_cell in _steps(
            gates, gates[..., : 2 * size], *gates.chunk(4, -1), hiddens[1:], cells[1:]
        ):
            gate.addmm_(hidden, recurrent)
            enter_forget.sigmoid_()
            new.copy_(squashed.copy_(new).tanh_())  # tanh is far quicker on contiguous values
            cell = torch.mul(forget, cell, out=next_cell).addcmul_(enter, new)
            hidden = torch.mul(leave.sigmoid_(), torch.tanh(cell, out=squashed), out=next_hidden)
        ctx.save_for_backward(rows, w_in, w_hidden, hiddens, cells, gates)
        return hiddens[1:].clone(), cell.clone()

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, d_cell: Tensor) -> tuple[Tensor | None, ...]:
        rows, w_in, w_hidden, hiddens, cells, gates = ctx.saved_tensors
        enter, forget, new, leave = gates.chunk(4, -1)
        # Each gate's gradient is a known factor times that of the cell, or of the output for the last gate.
        squashed = cells[1:].tanh()
        d_gates = torch.empty_like(gates).unflatten(-1, (4, -1))
        _sigmoid_backward(new, enter, grad_input=d_gates[:, :, 0])
        _sigmoid_backward(cells[:-1], forget, grad_input=d_gates[:, :, 1])
        _tanh_backward(enter, new, grad_input=d_gates[:, :, 2])
        _sigmoid_backward(squashed, leave, grad_input=d_gates[:, :, 3])
        to_cell = _tanh_backward(leave, squashed, grad_input=squashed)

        d_hiddens, d_cell, recurrent = _before(d_outputs), d_cell.clone(), w_hidden[0]
        d_cell_for_gates, flat = d_cell[:, None], d_gates.flatten(2)
        for d_gate, d_first_three, d_leave, d_hidden, d_earlier, factor, kept in reversed(
            _steps(flat, d_gates[:, :, :3], d_gates[:, :, 3], d_hiddens[1:], d_hiddens[:-1], to_cell, forget)
        ):
            d_cell.addcmul_(d_hidden, factor)
            d_first_three.mul_(d_cell_for_gates)
            d_leave.mul_(d_hidden)
            d_earlier.addmm_(d_gate, recurrent)
            d_cell.mul_(kept)
        d_in, d_bias = _of_linear(flat, rows, len(w_in))
        d_recurrent, _ = _of_linear(flat, hiddens[:-1], len(w_in))
        d_rows = flat @ w_in[0] if ctx.needs_input_grad[0] else None
        return d_rows, d_in, d_recurrent, d_bias, d_bias, d_hiddens[0], d_cell


class _Gru(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor]:
        rows, w_in, w_hidden, b_in, b_hidden, hidden = tensors
        size = hidden.shape[1]
        # The reset gate scales only what the new state takes from the old one, so the two stay apart.
        gates = torch.nn.functional.linear(rows, w_in[0], b_in[0])
        news = gates[..., 2 * size :].clone(memory_format=torch.contiguous_format)
        gates[..., 2 * size :] = 0
        gates += b_hidden[0]
        hiddens, recurrent = _history(hidden, len(rows)), w_hidden[0].T.contiguous()
        for gate, reset_update, reset, update, recalled, new, next_hidden in _steps(
            gates, gates[..., : 2 * size], *gates.chunk(3, -1), news, hiddens[1:]
        ):
            gate.addmm_(hidden, recurrent)
            reset_update.sigmoid_()
            hidden = torch.lerp(new.addcmul_(reset, recalled).tanh_(), hidden, update, out=next_hidden)
        ctx.save_for_backward(rows, w_in, w_hidden, hiddens, news, gates)
        return (hiddens[1:].clone(),)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        rows, w_in, w_hidden, hiddens, news, gates = ctx.saved_tensors
        reset, update, recalled = gates.chunk(3, -1)
        # Each gate's gradient is a known factor times that of the output.
        # They take the gates' place, to save memory.
        to_new, d_gates, kepts = (
            _tanh_backward(1 - update, news),
            gates.unflatten(-1, (3, -1)),
            update.clone(),
        )
        _sigmoid_backward(torch.sub(hiddens[:-1], news, out=news), kepts, grad_input=update)
        torch.mul(to_new, recalled, out=news)
        torch.mul(to_new, reset, out=recalled)
        _sigmoid_backward(news, reset, grad_input=reset)

        d_hiddens, recurrent, flat = _before(d_outputs), w_hidden[0], d_gates.flatten(2)
        for d_gate, d_each, d_hidden, d_hidden_for_gates, d_earlier, kept in reversed(
            _steps(flat, d_gates, d_hiddens[1:], d_hiddens[1:, :, None], d_hiddens[:-1], kepts)
        ):
            d_each.mul_(d_hidden_for_gates)
            d_earlier.addcmul_(d_hidden, kept).addmm_(d_gate, recurrent)
        d_recurrent, d_recurrent_bias = _of_linear(flat, hiddens[:-1], len(w_in))
        torch.mul(to_new, d_hiddens[1:], out=d_gates[:, :, 2])  # the rows' part bypasses the reset gate
        d_in, d_in_bias = _of_linear(flat, rows, len(w_in))
        d_rows = flat @ w_in[0] if ctx.needs_input_grad[0] else None
        return d_rows, d_in, d_recurrent, d_in_bias, d_recurrent_bias, d_hiddens[0]


def _steps(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(sequence.unbind() for sequence in sequences), strict=True))


def _history(start: Tensor, steps: int) -> Tensor:
    history = start.new_empty(steps + 1, *start.shape)
    history[0] = start
    return history


def _before(d_outputs: Tensor) -> Tensor:
    """The outputs' gradients, after a zero one for the starting state."""
    history = _history(torch.zeros_like(d_outputs[0]), len(d_outputs))
    history[1:] = d_outputs
    return history


def _of_linear(d_outputs: Tensor, inputs: Tensor, assets: int) -> tuple[Tensor, Tensor]:
    """Each asset's gradients of a linear map's weight and bias."""
    d_outputs, inputs = (
        part.unflatten(1, (assets, -1)).transpose(0, 1).flatten(1, 2) for part in (d_outputs, inputs)
    )
    return d_outputs.mT @ inputs, d_outputs.sum(1)
