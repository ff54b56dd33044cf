"""A layer's forward and backward as ops."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Any

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.blobs import is_half
from torchdag.dense import check_memory
from torchdag.errors import RunError
from torchdag.graph.backward import Need
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.parameters import Slot
from torchdag.graph.shapes import node_shapes
from torchdag.layers import Context, Shape, Split
from torchdag.layers.base import is_built_in
from torchdag.runtime import refs
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.host import Handle, as_outside, call_on_host, find_handle
from torchdag.runtime.trace.ir import Saved, map_views
from torchdag.runtime.trace.placeholders import Placeholder, map_numbers
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.refusals import NOT_REPLAYABLE, reads_placeholder
from torchdag.runtime.trace.rehearsal import Unrepeatable, record_users_code
from torchdag.runtime.tracer.derived import derived_backward, forward_and_save, lacks_backward


@dataclass(frozen=True, eq=False)
class LayerOp:
    """What the forward and the backward of one layer have in common."""

    graph: Graph
    node: Node

    @property
    def slots(self) -> list[Slot]:
        """The slots of the layer's parameters, each under the name of its owner."""
        return [self.graph.slots[use.slot].slot for use in self.graph.uses[self.node.name]]

    @property
    def params(self) -> tuple[Ref, ...]:
        return tuple(map(refs.param, self.slots))

    @property
    def is_statistic(self) -> list[bool]:
        return [not use.param.learned for use in self.graph.uses[self.node.name]]

    def forward_writes(self, fed: frozenset[str]) -> tuple[Ref, ...]:
        """The tops and what the layer saves. A fed top keeps the caller's value, and the layer's goes unread."""
        tops = (Ref("replaced", top) if top in fed else refs.blob(top) for top in self.node.tops)
        return (*tops, refs.saved(self.node.name))

    def shaped(self, params: Sequence[Tensor | None]) -> list[Any]:
        """Parameters or their diffs in this layer's shapes, which PERMISSIVE sharing lets differ from the owner's."""
        uses = self.graph.uses[self.node.name]
        return [
            tensor if tensor is None else tensor.view(use.param.shape) for tensor, use in zip(params, uses, strict=True)
        ]

    def recorded(self, setting: Setting, method: str, run: Callable[..., Any], *args: Any) -> Any:
        """Record `run(*args)`, a call of a user's layer. If that fails, the next try at the plan runs it in Python."""
        try:
            return record_users_code(self.node.layer, method, run, *args)
        except Exception as error:
            if not isinstance(error, Unrepeatable):
                reason = f"It reads a tensor's value in Python, {NOT_REPLAYABLE}" if reads_placeholder(error) else error
                setting.unrecordable[type(self.node.layer)] = str(reason).partition("\n")[0]
            raise

    def warn_if_unrecordable(self, setting: Setting) -> None:
        """Call this once the layer has run well in Python. Otherwise its own error says more."""
        if (reason := setting.unrecordable.get(type(self.node.layer))) is not None:
            message = f'"{self.node.name}" ({self.node.layer.type}) cannot be replayed, so it runs in Python: {reason}'
            warnings.warn(message, stacklevel=1)

    def context(self, setting: Setting, saved: Saved, params: Sequence[Tensor], key: Tensor | None = None) -> Context:
        draws = 0

        def uniform(shape: Shape) -> Tensor:
            nonlocal draws
            if key is None:
                raise RunError("ctx.uniform works only in the forward of a layer that sets `random = True`.")
            draws += 1
            return kernels.uniform(key.to(setting.device), zlib.crc32(self.node.name.encode(), draws), tuple(shape))

        shapes = saved.bottom_shapes, saved.top_shapes
        params = self.shaped([param.to(setting.device) for param in params])
        return Context(
            *shapes, params, self.node.training, setting.dtype, setting.device, uniform, setting.optimizations
        )


@dataclass(frozen=True, eq=False)
class LayerForward(LayerOp):
    saving: bool  # whether a backward may follow

    def op(self, fed: frozenset[str]) -> Op:
        node, layer = self.node, self.node.layer
        reads = [*map(refs.blob, node.bottoms), *self.params]
        if layer.random:
            reads.append(refs.RANDOM_KEY)
        if not (layer.replayable and is_built_in(layer)):
            reads.append(refs.SESSION)
        return Op(
            "forward",
            node.name,
            layer.type,
            self,
            reads=tuple(reads),
            writes=self.forward_writes(fed),
            updates=tuple(compress(self.params, self.is_statistic)),
            labels=tuple(name for index, name in enumerate(node.bottom_names) if node.reads_index(index)),
            device=node.device,
            chains=node.chains,
        )

    def __call__(self, setting: Setting, *values: Tensor) -> list[Tensor | Saved]:
        layer, rest = self.node.layer, iter(values)
        bottoms = [self.cast(setting, index, next(rest)) for index in range(len(self.node.bottoms))]
        params = [next(rest) for _ in self.graph.uses[self.node.name]]
        shapes = self.shapes(bottoms)
        if layer.replayable and is_built_in(layer):
            return self.replayed(setting, shapes, bottoms, params, next(rest) if layer.random else None)
        ambient = list(islice(rest, 2 if layer.random else 1))
        if not layer.replayable or type(layer) in setting.unrecordable:
            return self.on_host(setting, shapes, bottoms, params, ambient)

        def guarded(shapes: Saved, bottoms: list[Tensor], params: list[Tensor], key: Tensor | None) -> Any:
            with Recorder.current().guarding(bottoms):
                return self.replayed(setting, shapes, bottoms, params, key)

        return self.recorded(setting, "forward", guarded, shapes, bottoms, params, ambient[0] if layer.random else None)

    def replayed(
        self, setting: Setting, shapes: Saved, bottoms: list[Tensor], params: list[Tensor], key: Tensor | None
    ) -> list[Tensor | Saved]:
        ctx = self.context(setting, shapes, params, key)
        tops = self.checked(ctx, self.forward(ctx, bottoms))
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in ctx.saved):
            raise RunError("ctx.save takes tensors and None in a replayable layer.")
        if any(tensor is not None and tensor.requires_grad for tensor in ctx.saved):
            raise RunError(f"It saves a graph of autograd's, {NOT_REPLAYABLE}")
        return [*tops, replace(shapes, tensors=ctx.saved)]

    def forward(self, ctx: Context, bottoms: Sequence[Tensor]) -> Any:
        layer, is_statistic = self.node.layer, self.is_statistic
        if is_built_in(layer):
            return layer.forward(ctx, *bottoms)
        statistics = [param.detach() if it else None for param, it in zip(ctx.params, is_statistic, strict=True)]
        if self.saving and lacks_backward(layer):
            tops = forward_and_save(layer, ctx, bottoms, is_statistic)
        else:
            tops = layer.forward(ctx, *bottoms)
        if any(is_statistic):
            _take_assignments("params", statistics, ctx.params)
        return tops

    def cast(self, setting: Setting, index: int, bottom: Tensor) -> Tensor:
        keeps_dtype = self.node.layer.moves_data or self.node.reads_index(index)
        return bottom.to(setting.device, bottom.dtype if keeps_dtype else setting.dtype)

    def shapes(self, bottoms: Sequence[Tensor]) -> Saved:
        bottom_shapes = [tuple(bottom.shape) for bottom in bottoms]
        top_shapes, params = node_shapes(self.node, bottom_shapes)
        needed = [param.shape for param in params]
        present = [use.param.shape for use in self.graph.uses[self.node.name]]
        if needed != present:
            declared = [self.graph.shapes[bottom] for bottom in self.node.bottoms]
            raise RunError(
                f"Bottoms of shapes {bottom_shapes} need parameters of shapes {needed}, but the layer's are {present}, "
                f"made for bottoms of shapes {declared}. Feed inputs that differ only in axes such as the batch."
            )
        return Saved((), bottom_shapes, top_shapes)

    def checked(self, ctx: Context, result: Any) -> list[Tensor]:
        tops = _checked("forward", "top", result, ctx.top_shapes)
        if any(top is None for top in tops):
            raise RunError("forward returned None for a top.")
        return tops if self.node.layer.moves_data else [top.to(ctx.dtype) for top in tops]

    def on_host(
        self, setting: Setting, shapes: Saved, bottoms: list[Tensor], params: list[Tensor], ambient: list[Tensor]
    ) -> list[Tensor | Saved]:
        """Have each replay call the layer. What that saves stays in the run's session, and the plan keeps a ticket."""
        node, param_count = self.node, len(params)

        def forward(inputs: list[Tensor], outputs: list[Tensor]) -> None:
            rest = iter(inputs)
            copies = [next(rest).clone() for _ in node.bottoms]
            params = [next(rest) for _ in range(param_count)]
            top_shapes = [tuple(top.shape) for top in outputs[1 : 1 + len(node.tops)]]
            real_shapes = Saved((), [tuple(bottom.shape) for bottom in copies], top_shapes)
            ctx = self.context(setting, real_shapes, params, next(rest) if node.layer.random else None)
            with as_outside():
                result = self.forward(ctx, copies)
            for target, top in zip(outputs[1:], self.checked(ctx, result), strict=False):
                target.copy_(top)
            self.warn_if_unrecordable(setting)
            if self.saving:
                kept = Handle(replace(real_shapes, tensors=ctx.saved))
                find_handle(next(rest)).content.append(kept)
                outputs[0].fill_(kept.number)

        ticket = torch.zeros((), dtype=torch.int64, device="cpu")
        dtype = bottoms[0].dtype if node.layer.moves_data else setting.dtype
        tops = [torch.zeros(shape, dtype=dtype, device=setting.device) for shape in shapes.top_shapes]
        call_on_host(forward, [*bottoms, *params, *ambient], [ticket, *tops, *compress(params, self.is_statistic)])
        return [*tops, replace(shapes, tensors=(ticket,), is_ticket=True)]


@dataclass(frozen=True, eq=False)
class LayerBackward(LayerOp):
    need: Need
    has_diff: tuple[bool, ...]  # for each top

    def op(self) -> Op:
        node = self.node
        return Op(
            "backward",
            node.name,
            node.layer.type,
            self,
            reads=(refs.saved(node.name), *map(refs.diff, compress(node.tops, self.has_diff)), *self.params),
            writes=tuple(map(refs.diff, compress(node.bottoms, self.need.bottoms))),
            updates=tuple(map(refs.param_diff, compress(self.slots, self.need.params))),
            device=node.device,
            chains=node.chains,
        )

    def __call__(self, setting: Setting, saved: Saved, *values: Tensor) -> list[Tensor]:
        layer, rest = self.node.layer, iter(values)
        top_diffs = [
            next(rest).to(setting.device) if present else torch.zeros(shape, dtype=setting.dtype, device=setting.device)
            for present, shape in zip(self.has_diff, saved.top_shapes, strict=True)
            if present or not isinstance(layer, Split)
        ]
        params = [next(rest) for _ in self.need.params]
        param_diffs = list(rest)
        if saved.is_ticket:
            return self.on_host(setting, saved, top_diffs, params, param_diffs)
        if is_built_in(layer) or lacks_backward(layer):
            return self.run(setting, saved, top_diffs, params, param_diffs)
        if type(layer) in setting.unrecordable:
            return self.on_host(setting, saved, top_diffs, params, param_diffs)

        def guarded(saved: Saved, top_diffs: list[Tensor], params: list[Tensor], param_diffs: list[Tensor]) -> Any:
            with Recorder.current().guarding([*top_diffs, *saved.tensors]):
                return self.run(setting, saved, top_diffs, params, param_diffs)

        return self.recorded(setting, "backward", guarded, saved, top_diffs, params, param_diffs)

    def on_host(
        self, setting: Setting, saved: Saved, top_diffs: list[Tensor], params: list[Tensor], param_diffs: list[Tensor]
    ) -> list[Tensor]:
        """Have each replay call the layer, on what its forward saved in Python or else in the plan."""
        shapes = list(compress(saved.bottom_shapes, self.need.bottoms))
        tensors = [tensor for tensor in saved.tensors if tensor is not None]
        diff_count, result_count = len(top_diffs), len(shapes)
        # With True for each tensor. Its plain sizes tie the plan to this shape.
        outline = None
        if not saved.is_ticket:
            bottom_shapes, top_shapes = map_numbers(int, (saved.bottom_shapes, saved.top_shapes))
            outline = Saved(map_views(lambda _: True, saved.tensors, Tensor), bottom_shapes, top_shapes)

        def backward(inputs: list[Tensor], outputs: list[Tensor]) -> None:
            rest = iter(inputs)
            if outline is None:
                saved = find_handle(next(rest)).content
            else:
                saved = map_views(lambda _: next(rest).clone(), outline, bool)
            copies = [top_diff.clone() for top_diff in islice(rest, diff_count)]
            with as_outside():
                results = self.run(setting, saved, copies, [*rest], outputs[result_count:])
            for target, result in zip(outputs, results, strict=False):
                target.copy_(result)
            self.warn_if_unrecordable(setting)

        diffs = [torch.zeros(shape, dtype=setting.dtype, device=setting.device) for shape in shapes]
        call_on_host(backward, [*tensors, *top_diffs, *params], [*diffs, *param_diffs])
        return diffs

    def run(
        self, setting: Setting, saved: Saved, top_diffs: list[Tensor], params: list[Tensor], param_diffs: list[Tensor]
    ) -> list[Tensor]:
        if not is_half(setting.dtype) or lacks_backward(self.node.layer):
            return self.call_layer(setting, saved, top_diffs, params, param_diffs)
        # The diffs are float32, but a layer counts on the scope's dtype. So it adds to zeros, which then join them.
        # The pass `sum_in_float32` takes out that detour where it can.
        parts = [torch.zeros_like(total, dtype=setting.dtype) for total in param_diffs]
        diffs = self.call_layer(setting, saved, top_diffs, params, parts)
        for total, part in zip(param_diffs, parts, strict=True):
            total.add_(part)
        return diffs

    def call_layer(
        self, setting: Setting, saved: Saved, top_diffs: list[Tensor], params: list[Tensor], param_diffs: list[Tensor]
    ) -> list[Tensor]:
        layer, ctx, rest = self.node.layer, self.context(setting, saved, params), iter(param_diffs)
        totals = [next(rest) if needed else None for needed in self.need.params]
        ctx.saved, ctx.needs_diff, ctx.param_diffs = saved.tensors, self.need.bottoms, self.shaped(totals)
        result = derived_backward(layer, ctx, top_diffs) if lacks_backward(layer) else layer.backward(ctx, *top_diffs)
        if not (layer.replayable and is_built_in(layer)):
            _take_assignments("param_diffs", self.shaped(totals), ctx.param_diffs)
        if result is None and any(self.need.bottoms):
            raise RunError("backward returned nothing, but a bottom's diff is wanted. Return it, or [None] for zeros.")
        diffs = _checked(
            "backward", "bottom", [None] * len(self.need.bottoms) if result is None else result, saved.bottom_shapes
        )
        return [
            torch.zeros(shape, dtype=ctx.dtype, device=ctx.device) if diff is None else diff.to(ctx.dtype)
            for diff, shape, needed in zip(diffs, saved.bottom_shapes, self.need.bottoms, strict=True)
            if needed
        ]


def as_list(result: Any) -> list[Any]:
    """What a user's function returned: several values, one, or None."""
    if isinstance(result, list | tuple):
        return list(result)
    return [] if result is None else [result]


def _take_assignments(name: str, given: Sequence[Tensor | None], now: Any) -> None:
    """A layer may assign to the items of a list in `ctx`, or to their `.data`. Copy that into the `given` tensors."""
    if not isinstance(now, Sequence) or len(now) != len(given):
        raise RunError(f"ctx.{name} must remain a list with an item for each of the {len(given)} parameter(s).")
    assigned = []
    for index, (old, new) in enumerate(zip(given, now, strict=True)):
        if old is None or new is None:
            continue
        if not isinstance(new, Tensor) or new.shape != old.shape:
            raise RunError(f"ctx.{name}[{index}] was given a value that is not a tensor of the shape {(*old.shape,)}.")
        if _place(new) != _place(old):
            assigned.append((old, new.clone()))  # it may lie in another of the given
    for old, new in assigned:
        old.copy_(new)


def _place(tensor: Tensor) -> Any:
    return Recorder.current().view(tensor) if Recorder.is_on() else (tensor.data_ptr(), tensor.stride())


def _checked(method: str, kind: str, result: Any, shapes: Sequence[Shape]) -> list[Any]:
    results = as_list(result)
    if len(results) != len(shapes):
        raise RunError(f"{method} returned {len(results)} value(s) for {len(shapes)} {kind}(s).")
    for index, (value, shape) in enumerate(zip(results, shapes, strict=True)):
        if isinstance(value, Tensor) and not isinstance(value, Placeholder):
            check_memory(f"What {method} returned for {kind} {index}", value)
        if value is not None and not (isinstance(value, Tensor) and value.shape == shape):
            found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise RunError(f"{method} returned {found} for {kind} {index}, which is a tensor of shape {shape}.")
    return results
