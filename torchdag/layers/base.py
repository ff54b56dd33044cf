"""What a layer is: its options, its shapes, its parameters, and a written forward and backward."""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from torchdag.errors import DefinitionError
from torchdag.layers.fillers import Filler

Shape = tuple[int, ...]


class Param(NamedTuple):
    """A parameter that a layer asks for. One that is not `learned` is a statistic, which forward may change."""

    shape: Shape
    filler: Filler = Filler()
    learned: bool = True


class Cursor:
    """Where a layer stands in its data. Snapshots leave `state` out, so a batch must follow from the rest."""

    def __init__(self) -> None:
        self.calls = 0  # forwards that have ended well
        self.seed = 0  # for this layer and phase, from the scope's
        self.rank, self.ranks = 0, 1  # among the processes that train together
        self.state: Any = None  # the layer's own, such as an open file
        self.lock = threading.RLock()  # held during forward


@dataclass
class Context:
    """All that one run of a layer may use besides its bottoms. Forward and backward each get their own."""

    bottom_shapes: Sequence[Shape]
    top_shapes: Sequence[Shape]
    params: Sequence[Tensor]
    training: bool
    dtype: torch.dtype
    device: torch.device
    uniform: Callable[[Shape], Tensor]
    """Forward only, in a layer that sets `random`: float32 draws from [0, 1), new on every call."""
    optimizations: frozenset[str] = frozenset()
    """Those of `Net.OPTIMIZATIONS` that are in force, for a layer that has several ways to compute the same."""
    needs_diff: Sequence[bool] = ()
    """Backward only: whether each bottom's diff is wanted."""
    param_diffs: Sequence[Tensor | None] = ()
    """Backward only: the tensors to add the parameters' gradients to; None where one is not wanted."""
    saved: tuple[Any, ...] = field(default=())
    cursor: Cursor = field(init=False, repr=False)
    """In the forward of a layer that sets `dynamic`: what the scope keeps for it from run to run."""

    def save(self, *tensors: Tensor | None) -> None:
        """Declare what backward reads. It finds these in `saved`; the planner may reuse all other memory."""
        self.saved = tensors


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Layer:
    """Base of all layers. A subclass is a frozen dataclass whose fields are its options.

    `forward` and `backward` take tensors of any strides, never change them, and may return them or views of them.
    """

    type: ClassVar[str]
    """The name in a prototxt: the class's name unless it is set."""
    option_blocks: ClassVar[tuple[str, ...]]
    """The prototxt blocks that hold the options: `my_layer_param` for `MyLayer` unless it is set."""
    bottom_count: ClassVar[tuple[int, int | None]] = (1, 1)
    """The least and the most bottoms; None for no limit."""
    top_count: ClassVar[tuple[int, int | None]] = (1, 1)
    index_bottoms: ClassVar[tuple[int, ...]] = ()
    """Bottoms that hold labels or indices. They get no diff, and come in the dtype in which they were fed."""
    moves_data: ClassVar[bool] = False
    """The tops only rearrange the bottoms' numbers, so labels may pass through in their own dtype."""
    is_loss: ClassVar[bool] = False
    """The first top has a loss weight of 1 by default, and may be left unnamed."""
    random: ClassVar[bool] = False
    """Forward calls `Context.uniform`."""
    replayable: ClassVar[bool] = False
    """The torch calls depend on shapes and options alone, so they are recorded once and replayed without Python."""
    dynamic: ClassVar[bool] = False
    """Forward may give tops of other shapes than `top_shapes`, and use `Context.cursor`. It is never replayed."""
    imports_code: ClassVar[bool] = False
    """Its options name code to run, so a prototxt may use it only with `allow_python=True`."""

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        if "type" not in own:
            cls.type = cls.__name__
        if "option_blocks" not in own and (inspect.get_annotations(cls) or not hasattr(cls, "option_blocks")):
            block = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.type).lower() + "_param"
            cls.option_blocks = (*getattr(cls, "option_blocks", ()), block)
        if "replayable" not in own and ("forward" in own or "backward" in own):
            # A user's code must opt in itself, even where it extends a built-in layer.
            cls.replayable = cls.__module__.startswith("torchdag.")
        cls.replayable &= not cls.dynamic
        dataclass(frozen=True, kw_only=True)(cls)

    def placed(self, bottoms: tuple[str, ...], tops: tuple[str, ...], training: bool) -> Layer:
        """The layer that runs in this one's place in a net, for the rare one that needs its blobs' names or phase."""
        return self

    def without_import(self) -> Layer | None:
        """For a layer that `imports_code`: one that does the same and imports nothing, if there is one."""
        return None

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        """The shapes of the `tops` tops. Raises DefinitionError when the bottoms or the options do not fit."""
        return [bottoms[0]] * tops

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return ()

    def differentiable(self, bottom: int) -> bool:
        """Whether backward can give this bottom a diff."""
        return bottom not in self.index_bottoms

    # Subclasses name their bottoms and diffs one by one, which only this loose signature admits.

    def forward(self, ctx: Context, *bottoms: Any, **_: Any) -> Tensor | Sequence[Tensor]:
        """Return the top, or a sequence of the tops."""
        raise DefinitionError(f"{type(self).__name__} has no forward method; write one.")

    def backward(self, ctx: Context, *top_diffs: Any, **_: Any) -> Tensor | Sequence[Tensor | None] | None:
        """Add to `ctx.param_diffs`, and return the bottom's diff or a sequence with one for each bottom.

        In a sequence, None stands for zeros. It may also stand for a diff that is not wanted.
        """
        raise DefinitionError(f"{type(self).__name__} has no backward method; write one.")


def is_built_in(layer: object) -> bool:
    return type(layer).__module__.startswith("torchdag.")


def require(condition: object, problem: str) -> None:
    """Refuse options or shapes. The engine adds the layer's name and its bottoms' shapes."""
    if not condition:
        raise DefinitionError(problem)


def canonical_axis(axis: int, shape: Shape) -> int:
    """An axis counted from the front, where a negative one counts from the back."""
    require(-len(shape) <= axis < len(shape), f"axis {axis} is outside a bottom with {len(shape)} axes.")
    return axis % len(shape)
