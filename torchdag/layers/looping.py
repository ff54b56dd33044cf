"""Layers that hold a step net, which the graph and the runtime run once for each frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, canonical_axis, require
from torchdag.layers.definition import NetDef
from torchdag.layers.options import check_ints, check_names, check_repeated_ints
from torchdag.layers.registry import register_layer


class Looping(Layer):
    """A layer with no forward or backward of its own: it only says which loop it stands for."""

    bottom_count: ClassVar[tuple[int, int | None]] = (1, None)
    top_count: ClassVar[tuple[int, int | None]] = (1, None)
    owns_params: ClassVar[bool] = False
    """The step's parameters go by this layer's name, not by those of the step's layers."""
    keeps_states: ClassVar[bool] = True
    """The `remembered` states stay in the scope from call to call. Otherwise each call starts them as zeros."""

    def loop(self, bottoms: Sequence[Shape], tops: int) -> Unroll:
        raise NotImplementedError

    def remembered(self, bottoms: Sequence[Shape]) -> Sequence[Shape]:
        """The states' shapes, where they have no bottoms and tops."""
        return ()


@register_layer
class Unroll(Looping):
    """What `torchdag.unroll` makes. The options name blobs of the step.

    Its bottoms are each `input` as a sequence, each `static`, and the first value of each `state_input`. Its tops are
    each `output` stacked over the frames, the last value of each `state_output`, and each `summed` over the frames.
    `reset` and `mask` are among the `input` names, whether or not the step has such inputs.
    """

    input: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    state_input: tuple[str, ...] = ()
    state_output: tuple[str, ...] = ()
    output: tuple[str, ...] = ()
    summed: tuple[str, ...] = ()
    reset: str | None = None
    mask: str | None = None
    reverse: bool = False
    recompute: bool = False
    step: NetDef

    def __post_init__(self) -> None:
        check_names(self, "input", "static", "state_input", "state_output", "output", "summed")
        require(isinstance(self.step, NetDef), "step must be a net's definition; make this layer with torchdag.unroll.")
        require(self.input, "the step has no input that is a sequence, so nothing gives the number of frames.")
        require(len(self.state_input) == len(self.state_output), "give one state_output for each state_input.")
        bottoms = (*self.input, *self.static, *self.state_input)
        for name in bottoms:
            require(bottoms.count(name) == 1, f'"{name}" can be only one of a sequence, a static input and a state.')
        for name in filter(None, (self.reset, self.mask)):
            require(name in self.input, f'"{name}" is a reset or a mask, so list it as an input.')

    def loop(self, bottoms: Sequence[Shape], tops: int) -> Unroll:
        for kind, count, names in (
            ("bottom", len(bottoms), [*self.input, *self.static, *self.state_input]),
            ("top", tops, [*self.output, *self.state_output, *self.summed]),
        ):
            require(count == len(names), f"it has {count} {kind}(s), but its options call for {len(names)}: {names}.")
        return self


@register_layer
class InitialState(Layer):
    """An input of the net that is zeros unless it is fed. A bottom's `batch_axis` gives the size of its first axis."""

    shape: Shape = ()
    batch_axis: int = 1

    bottom_count = (0, 1)

    def __post_init__(self) -> None:
        check_repeated_ints(self, "shape", least=0)
        check_ints(self, "batch_axis")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        if not bottoms:
            return [self.shape]
        return [(bottoms[0][canonical_axis(self.batch_axis, bottoms[0])], *self.shape[1:])]

    def differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        return torch.zeros(ctx.top_shapes[0], dtype=ctx.dtype, device=ctx.device)
