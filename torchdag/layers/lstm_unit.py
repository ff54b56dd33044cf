"""The part of an LSTM step that follows its matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten


@register_layer
class LSTMUnit(Layer):
    """(c_prev, gates, cont) -> (c, h), with the gates in the order i, f, o, g and not yet activated.

    c = cont * sigmoid(f) * c_prev + sigmoid(i) * tanh(g), and h = sigmoid(o) * tanh(c).
    """

    option_blocks = ()
    bottom_count = (3, 3)
    top_count = (2, 2)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        c_prev, gates, cont = bottoms
        require(len(c_prev) >= 2 and c_prev[:-2] in ((), (1,)), f"c_prev must be (1, N, H) or (N, H), not {c_prev}.")
        four_gates = (*c_prev[:-1], 4 * c_prev[-1])
        require(gates == four_gates, f"gates must be {four_gates}, four for each entry of c_prev, not {gates}.")
        require(cont == c_prev[:-1], f"cont must be {c_prev[:-1]}, one for each row of c_prev, not {cont}.")
        return [c_prev, c_prev]

    def differentiable(self, bottom: int) -> bool:
        return bottom != 2

    def forward(self, ctx: Context, c_prev: Tensor, gates: Tensor, cont: Tensor) -> Sequence[Tensor]:
        hidden = c_prev.shape[-1]
        i, f, o, g = (gates.narrow(-1, index * hidden, hidden) for index in range(4))
        i, f, o, g = torch.sigmoid(i), torch.sigmoid(f), torch.sigmoid(o), torch.tanh(g)
        cont = cont.unsqueeze(-1)
        c_prev = torch.where(cont == 0, 0, c_prev)  # multiplying would keep a NaN
        c = torch.addcmul(i * g, cont * f, c_prev)
        tanh_c = torch.tanh(c)
        ctx.save(c_prev, cont, i, f, o, g, tanh_c)
        return c, o * tanh_c

    def backward(self, ctx: Context, c_diff: Tensor, h_diff: Tensor) -> Sequence[Tensor | None]:
        c_prev, cont, i, f, o, g, tanh_c = ctx.saved
        cell_diff = c_diff + aten.tanh_backward(h_diff * o, tanh_c)
        carried_diff = torch.where(cont == 0, 0, cell_diff * cont)
        c_prev_diff = carried_diff * f if ctx.needs_diff[0] else None
        if not ctx.needs_diff[1]:
            return c_prev_diff, None, None
        i_diff = aten.sigmoid_backward(cell_diff * g, i)
        f_diff = aten.sigmoid_backward(carried_diff * c_prev, f)
        o_diff = aten.sigmoid_backward(h_diff * tanh_c, o)
        g_diff = aten.tanh_backward(cell_diff * i, g)
        return c_prev_diff, torch.cat([i_diff, f_diff, o_diff, g_diff], -1), None
