"""torch's recurrent cells as arithmetic, and its recurrent modules as scans over those."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from torchdag.runtime.tracer.gradients.table import overloads
from torchdag.runtime.tracer.loops import scan_tensors
from torchdag.runtime.tracer.places import refuse
from torchdag.runtime.tracer.rewrites.table import REWRITES, rewrite, tracer

Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]  # from both products and the state, the next state


def _lstm(from_x: Tensor, from_h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    write, keep, value, show = (from_x + from_h).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * value.tanh()
    return [show.sigmoid() * memory.tanh(), memory]


def _gru(from_x: Tensor, from_h: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (reset_x, keep_x, value_x), (reset_h, keep_h, value_h) = from_x.chunk(3, -1), from_h.chunk(3, -1)
    value = (value_x + (reset_x + reset_h).sigmoid() * value_h).tanh()
    return [value + (keep_x + keep_h).sigmoid() * (state[0] - value)]


def _step(cell: Cell, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Any]) -> Any:
    return cell(F.linear(x, weights[0], biases[0]), F.linear(state[0], weights[1], biases[1]), state)


def _one_frame(cell: Cell, x: Tensor, state: Any, *params: Tensor) -> Any:
    following = _step(cell, x, state if cell is _lstm else [state], params[:2], params[2:])
    return tuple(following) if cell is _lstm else following[0]


def _all_frames(cell: Cell, x: Tensor, first: Any, params: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    first, directions = first if cell is _lstm else [first], 2 if bidirectional else 1
    each, lasts = len(params) // (layers * directions), []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training and layer > 0), []
        for direction in range(directions):
            index = layer * directions + direction
            frame = partial(_frame, cell, params[index * each : (index + 1) * each], has_biases)
            last, (output,) = scan_tensors(tracer(), frame, [x], [state[index] for state in first], direction == 1)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


def _frame(cell: Cell, params: Sequence[Tensor], has_biases: bool, frames: list[Tensor], state: list[Tensor]) -> Any:
    state = _step(cell, frames[0], state, params[:2], params[2:4] if has_biases else (None, None))
    if len(params) % 2:  # an LSTM with proj_size
        state[0] = F.linear(state[0], params[-1])
    return state, state[:1]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_x, from_h, state: [(from_x + from_h).tanh()],
    "rnn_relu": lambda from_x, from_h, state: [(from_x + from_h).relu()],
}
for _name, _cell in _CELLS.items():
    _cell_op, _module_op = overloads(f"{_name}_cell {_name}.input")
    REWRITES[_cell_op], REWRITES[_module_op] = partial(_one_frame, _cell), partial(_all_frames, _cell)


@rewrite("_pack_padded_sequence lstm.data gru.data rnn_tanh.data rnn_relu.data")
def refuse_packing(*_: Any) -> NoReturn:
    refuse(
        "A PackedSequence has shapes that depend on values. Keep the padded (T, B, ...) tensor, and use "
        "td.scan(cell, padded, state, lengths=lengths) with an nn.LSTMCell or an nn.GRUCell."
    )
