"""Recurrent cells made of ordinary layers. Each is a step net with the inputs "x" and "h_prev", and the blob "h".

Unroll one with `torchdag.unroll(cell, cells.states(cell))`. Its layers are named after the cell, as in "lstm/x", so
give cells that should not share their parameters different names. Calls may feed any batch size.
"""

from __future__ import annotations

import math

from torchdag.builder import Builder
from torchdag.layers import Eltwise, Filler, InnerProduct, LayerNorm, Sigmoid, Slice, TanH
from torchdag.layers.options import whole_number
from torchdag.net import Net
from torchdag.tops import Top

__all__ = ["gru", "layer_norm_lstm", "lstm", "rnn", "states"]


def states(cell: Net) -> dict[str, str]:
    """What `unroll` takes as `states`, for a step net whose input `<name>_prev` carries the blob `<name>`."""
    return {name: name.removesuffix("_prev") for name in cell.inputs if name.endswith("_prev")}


def rnn(inputs: int, hidden: int, *, batch: int = 1, name: str = "rnn") -> Net:
    """h = tanh(W_x x + b + W_h h_prev)."""
    cell = _Cell(name, inputs, hidden, batch)
    cell.add(TanH(), cell.plus(cell.project("x", 1), cell.project("h_prev", 1, bias=False)), top="h")
    return cell.build()


def lstm(inputs: int, hidden: int, *, batch: int = 1, name: str = "lstm") -> Net:
    """An LSTM, which also carries "c". Its gates are i, f, o and g, and its parameters those of Caffe's LSTM."""
    cell = _Cell(name, inputs, hidden, batch)
    show, c = cell.remember(cell.plus(cell.project("x", 4), cell.project("h_prev", 4, bias=False)))
    cell.times(show, cell.add(TanH(), c), top="h")
    return cell.build()


def layer_norm_lstm(inputs: int, hidden: int, *, batch: int = 1, name: str = "lnlstm") -> Net:
    """An LSTM that normalises both projections, and c before its tanh, as Ba, Kiros and Hinton do."""
    cell = _Cell(name, inputs, hidden, batch)
    from_x = cell.add(LayerNorm(), cell.project("x", 4, bias=False), name=f"{name}/x_norm")
    from_h = cell.add(LayerNorm(bias_term=False), cell.project("h_prev", 4, bias=False), name=f"{name}/h_norm")
    show, c = cell.remember(cell.plus(from_x, from_h))
    cell.times(show, cell.add(TanH(), cell.add(LayerNorm(), c, name=f"{name}/c_norm")), top="h")
    return cell.build()


def gru(inputs: int, hidden: int, *, batch: int = 1, name: str = "gru") -> Net:
    """A GRU cell. The gates are r, z and n, and the formulas and parameters those of torch's GRU."""
    cell = _Cell(name, inputs, hidden, batch)
    x_reset, x_keep, x_value = cell.add(Slice(), cell.project("x", 3), tops=3)
    h_reset, h_keep, h_value = cell.add(Slice(), cell.project("h_prev", 3), tops=3)
    reset = cell.add(Sigmoid(), cell.plus(x_reset, h_reset))
    keep = cell.add(Sigmoid(), cell.plus(x_keep, h_keep))
    value = cell.add(TanH(), cell.plus(x_value, cell.times(reset, h_value)))
    cell.plus(value, cell.times(keep, cell.add(Eltwise(coeff=(1, -1)), "h_prev", value)), top="h")
    return cell.build()


class _Cell(Builder):
    def __init__(self, name: str, inputs: int, hidden: int, batch: int) -> None:
        super().__init__(name)
        self.name, self.hidden = name, whole_number("hidden", hidden, least=1)
        self.input("x", (batch, inputs))
        self.input("h_prev", (batch, hidden))

    def project(self, blob: str, gates: int, *, bias: bool = True) -> Top:
        bound = 1 / math.sqrt(self.hidden)
        filler = Filler("uniform", min=-bound, max=bound)
        layer = InnerProduct(num_output=gates * self.hidden, bias_term=bias, weight_filler=filler)
        return self.add(layer, blob, name=f"{self.name}/{blob.removesuffix('_prev')}")

    def plus(self, first: Top, second: Top, top: str | None = None) -> Top:
        return self.add(Eltwise(), first, second, top=top)

    def times(self, first: Top, second: Top, top: str | None = None) -> Top:
        return self.add(Eltwise(operation="PROD"), first, second, top=top)

    def remember(self, gates: Top) -> tuple[Top, Top]:
        """An LSTM's output gate, and its next c."""
        c_prev = self.input("c_prev", self["h_prev"].shape)
        write, keep, show, value = self.add(Slice(), gates, tops=4)
        written = self.times(self.add(Sigmoid(), write), self.add(TanH(), value))
        return self.add(Sigmoid(), show), self.plus(self.times(self.add(Sigmoid(), keep), c_prev), written, top="c")
