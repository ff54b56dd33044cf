"""The Lstm of the text nets, which is older than Caffe's own LSTM."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torchdag.layers.activations import Sigmoid, TanH
from torchdag.layers.arithmetic import Eltwise
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.definition import LayerDef, NetDef
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.linear import InnerProduct
from torchdag.layers.looping import Looping, Unroll
from torchdag.layers.options import check_floats, check_ints
from torchdag.layers.recurrent import step_layer
from torchdag.layers.registry import register_layer
from torchdag.layers.shaping import Slice
from torchdag.layers.wiring import Input


class ClipDiff(Layer):
    """Passes its bottom on, and holds each element of the diff within `bound` of 0, unless that is 0."""

    bound: float

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return bottom

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return top_diff.clamp(-self.bound, self.bound) if self.bound else top_diff


@register_layer
class Lstm(Looping):
    """x (T, N, ...) -> h (T, N, num_output), from states of zeros in every call.

    Its parameters are W_x, W_h and b, for the gates i, f, o and g. `clipping_threshold` bounds the gates' diffs.
    """

    num_output: int
    clipping_threshold: float = 0.0
    weight_filler: Filler = Filler("xavier")
    bias_filler: Filler = Filler()

    option_blocks = ("lstm_param",)
    bottom_count = (1, 1)
    top_count = (1, 1)
    owns_params = True
    keeps_states = False

    def __post_init__(self) -> None:
        check_ints(self, "num_output", least=1)
        check_floats(self, "clipping_threshold")
        check_fillers(self, "weight_filler", "bias_filler")

    def remembered(self, bottoms: Sequence[Shape]) -> Sequence[Shape]:
        return [(bottoms[0][1], self.num_output)] * 2

    def loop(self, bottoms: Sequence[Shape], tops: int) -> Unroll:
        require(len(bottoms[0]) >= 3, "the bottom needs the axes (T, N, features...).")
        width, product = 4 * self.num_output, Eltwise(operation="PROD")
        from_x = InnerProduct(num_output=width, weight_filler=self.weight_filler, bias_term=False)
        from_h = InnerProduct(num_output=width, weight_filler=self.weight_filler, bias_filler=self.bias_filler)
        layers = (
            LayerDef("inputs", Input(), (), ("x", "h_prev", "c_prev")),
            step_layer("from_x", from_x, "x"),
            step_layer("from_h", from_h, "h_prev"),
            step_layer("sum", Eltwise(), "from_x", "from_h"),
            step_layer("gates", ClipDiff(bound=max(self.clipping_threshold, 0)), "sum"),
            LayerDef("slice", Slice(), ("gates",), ("to_i", "to_f", "to_o", "to_g")),
            *(step_layer(gate, Sigmoid(), f"to_{gate}") for gate in "ifo"),
            step_layer("g", TanH(), "to_g"),
            step_layer("kept", product, "f", "c_prev"),
            step_layer("added", product, "i", "g"),
            step_layer("c", Eltwise(), "kept", "added"),
            step_layer("tanh_c", TanH(), "c"),
            step_layer("h", product, "o", "tanh_c"),
        )
        step = NetDef(layers=layers)
        return Unroll(step=step, input=("x",), state_input=("h_prev", "c_prev"), state_output=("h", "c"), output=("h",))
