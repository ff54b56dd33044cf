"""Caffe's LSTM and RNN, as loops over steps of ordinary layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from torchdag.layers.activations import TanH
from torchdag.layers.arithmetic import Eltwise
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.definition import LayerDef, NetDef
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.linear import InnerProduct
from torchdag.layers.looping import Looping, Unroll
from torchdag.layers.lstm_unit import LSTMUnit
from torchdag.layers.options import check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.shaping import Reshape
from torchdag.layers.wiring import Input


class Continue(Layer):
    """Multiplies a state (1, N, H) by `cont` (1, N), which has no gradient. A 0 clears even a NaN."""

    bottom_count = (2, 2)
    index_bottoms = (1,)

    def forward(self, ctx: Context, state: Tensor, cont: Tensor) -> Tensor:
        ctx.save(cont := cont.to(ctx.dtype).unsqueeze(-1))
        return torch.where(cont == 0, 0, state * cont)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        (cont,) = ctx.saved
        return torch.where(cont == 0, 0, top_diff * cont), None


def step_layer(top: str, layer: Layer, *bottoms: str) -> LayerDef:
    return LayerDef(top, layer, bottoms, (top,))


class Recurrent(Looping):
    """The bottoms are x (T, N, ...), cont (T, N) and perhaps a static input (N, ...). A cont of 0 begins a sequence.

    With `expose_hidden`, the states are further bottoms and tops of shape (1, N, num_output). Without it they stay in
    the scope, so a call whose first cont is 1 goes on from the last one. `debug_info` is the net's to set.
    """

    num_output: int
    weight_filler: Filler = Filler("xavier")
    bias_filler: Filler = Filler()
    debug_info: bool = False
    expose_hidden: bool = False

    option_blocks = ("recurrent_param",)
    owns_params = True
    states: ClassVar[tuple[str, ...]]
    gates: ClassVar[int]

    def __post_init__(self) -> None:
        check_ints(self, "num_output", least=1)
        check_fillers(self, "weight_filler", "bias_filler")

    def cell(self) -> list[LayerDef]:
        """The layers from "gates" and the earlier states to the next states and "y"."""
        raise NotImplementedError

    def remembered(self, bottoms: Sequence[Shape]) -> Sequence[Shape]:
        return [] if self.expose_hidden else [(1, bottoms[0][1], self.num_output)] * len(self.states)

    def loop(self, bottoms: Sequence[Shape], tops: int) -> Unroll:
        static = ("static",) * self._check(bottoms, tops)
        earlier = tuple(f"{state}_prev" for state in self.states)
        width = self.gates * self.num_output
        # The order of the products is that of Caffe's parameters.
        layers = [
            LayerDef("inputs", Input(), (), ("x", "cont", *static, *earlier)),
            step_layer("flags", Reshape(shape=(1, -1)), "cont"),
            step_layer("h_continued", Continue(), "h_prev", "flags"),
            step_layer("h_rows", Reshape(shape=(-1, self.num_output)), "h_continued"),
            step_layer("from_x", self._product(width, bias=True), "x"),
            *(step_layer("from_static", self._product(width, bias=False), name) for name in static),
            step_layer("from_h", self._product(width, bias=False), "h_rows"),
            step_layer("sum", Eltwise(), "from_x", *(f"from_{name}" for name in static), "from_h"),
            step_layer("gates", Reshape(shape=(1, -1, width)), "sum"),
            *self.cell(),
        ]
        return Unroll(
            step=NetDef(layers=tuple(layers)),
            input=("x", "cont"),
            static=static,
            state_input=earlier,
            state_output=self.states,
            output=("y",),
        )

    def _product(self, width: int, *, bias: bool) -> InnerProduct:
        fillers = {"weight_filler": self.weight_filler, "bias_filler": self.bias_filler}
        return InnerProduct(num_output=width, bias_term=bias, **fillers)  # type: ignore[arg-type]

    def _check(self, bottoms: Sequence[Shape], tops: int) -> int:
        """Checks the bottoms and tops, and returns the number of static inputs."""
        exposed = self.states if self.expose_hidden else ()
        statics = len(bottoms) - 2 - len(exposed)
        rest = "".join(f", {state}" for state in exposed)
        require(statics in (0, 1), f"it has {len(bottoms)} bottom(s), but takes x, cont, perhaps a static one{rest}.")
        require(tops == 1 + len(exposed), f"it has {tops} top(s), but takes {1 + len(exposed)}: the output{rest}.")
        x, cont = bottoms[:2]
        require(len(x) >= 2, "the first bottom needs the axes (T, N, ...).")
        require(cont == x[:2], f"cont must have the shape (T, N), which is {x[:2]}.")
        require(not statics or bottoms[2][:1] == x[1:2], f"the static input's first axis must be N, which is {x[1]}.")
        state = (1, x[1], self.num_output)
        require(all(shape == state for shape in bottoms[2 + statics :]), f"each state must have the shape {state}.")
        return statics


@register_layer
class LSTM(Recurrent):
    """Its parameters are W_x, b, perhaps W_static, and W_h, for the gates i, f, o and g. The states are h and c."""

    states = ("h", "c")
    gates = 4

    def cell(self) -> list[LayerDef]:
        return [
            LayerDef("unit", LSTMUnit(), ("c_prev", "gates", "flags"), ("c", "h")),
            step_layer("y", Reshape(shape=(-1, self.num_output)), "h"),
        ]


@register_layer
class RNN(Recurrent):
    """h = tanh(W_xh x + b_h + W_static static + W_hh h_prev), and its output is tanh(W_ho h + b_o)."""

    states = ("h",)
    gates = 1

    def cell(self) -> list[LayerDef]:
        return [
            step_layer("h", TanH(), "gates"),
            step_layer("rows", Reshape(shape=(-1, self.num_output)), "h"),
            step_layer("to_output", self._product(self.num_output, bias=True), "rows"),
            step_layer("y", TanH(), "to_output"),
        ]
