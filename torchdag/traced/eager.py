"""A scan in eager code: one node of autograd's graph, whose forward and backward are each one plan.

Every call traces one frame on its real tensors, and finds its plan by the ops that it saw. So nothing goes stale.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _DisableAutocast

from torchdag.errors import DefinitionError
from torchdag.graph.build import build_graph
from torchdag.interop.module import refuse_double_backward, refuse_transforms
from torchdag.interop.module_requests import TorchKeys
from torchdag.layers.definition import NetDef
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.engine import Engine
from torchdag.runtime.ops.composite import announcer
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.params import Stored
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.state import ScopeState, Shared
from torchdag.runtime.trace.ir import Saved
from torchdag.runtime.trace.placeholders import map_numbers, planning
from torchdag.runtime.trace.schemas import schema_of
from torchdag.runtime.trace.sizes import Assumptions
from torchdag.runtime.trace.surroundings import Surroundings
from torchdag.runtime.tracer.body import UNIFORM, Body, make_body, spelling
from torchdag.runtime.tracer.capture import Blank, explaining_errors, on_placeholders, tracing
from torchdag.runtime.tracer.flow import find_active
from torchdag.runtime.tracer.loops import Step, UsersStep, scan_values
from torchdag.runtime.tracer.masks import RowMask
from torchdag.runtime.tracer.running import run_backward, run_forward
from torchdag.traced.leftovers import mark_leftovers

_SAVED, _NOTHING_STORED = refs.saved("scan"), Stored()
_MOST_CHECKED = 1024
_checked: dict[Hashable, tuple[bool, ...]] = {}  # by request and code, which outputs have a gradient


@cache
def _engine(executor: str) -> Engine:
    """All eager scans with one executor share one cache of plans."""
    definition = NetDef("scan", executor=executor)
    return Engine(build_graph(definition), definition)


@cache
def _scope(device: torch.device) -> ScopeState:
    return ScopeState(device, torch.float32, Shared(TorchKeys()))  # no value of a scan takes this dtype


@dataclass(frozen=True)
class _Batches:
    """A size that is a multiple of the batch size, so that calls with other batch sizes have the same body."""

    factor: int


@dataclass(frozen=True)
class _Forward:
    """Its feeds are the body's inputs, in order."""

    key: Hashable
    body: Body = field(compare=False)
    wanted: tuple[int, ...]  # the inputs that need gradients
    weights: tuple[int, ...]  # those that are Parameters, whose shapes do not change
    batch_axis: tuple[int, int] | None

    def job(self, inputs: Inputs) -> Job:
        fed, results = [*map(refs.blob, inputs.feeds)], _numbered("result", len(self.body.outputs))
        op = Op("forward", "scan", "Unroll", self._run, (refs.RANDOM_KEY, *map(refs.fed, fed)), (*results, _SAVED))
        returns = {str(index): ref for index, ref in enumerate(results)}
        return Job([op], fed, returns, keep=[_SAVED] if self.wanted else [], own_dtypes=results)

    def _run(self, setting: Setting, key: Tensor, *inputs: Tensor) -> list[Tensor | Saved]:
        inputs = [it.view([*map(int, it.shape)]) if index in self.weights else it for index, it in enumerate(inputs)]  # type: ignore[assignment]
        body = self.body
        if self.batch_axis is not None:
            batch = inputs[self.batch_axis[0]].shape[self.batch_axis[1]]
            body = map_numbers(lambda it: it.factor * batch if type(it) is _Batches else it, body)
        tensors = dict(zip(body.inputs, inputs, strict=True))
        outputs, saved = run_forward(body, tensors, self.wanted, len(body.outputs), key, announce=announcer())
        return [*outputs, saved]


class _Backward(NamedTuple):
    """Its feeds are the diffs of some outputs, by their numbers."""

    wanted: tuple[int, ...]
    weights: tuple[int, ...]

    def job(self, inputs: Inputs) -> Job:
        seeded, fed, results = (
            [*map(int, inputs.feeds)],
            [*map(refs.given, inputs.feeds)],
            _numbered("diff", len(self.wanted)),
        )

        def run(setting: Setting, saved: Saved, *diffs: Tensor) -> list[Tensor]:
            values, shapes = saved.layout.body.inputs, saved.layout.shapes
            totals = {
                index: torch.zeros(shapes[values[index]], dtype=wide_dtype(values[index].dtype), device=setting.device)
                for index in self.wanted
                if index in self.weights
            }
            others = [index for index in self.wanted if index not in totals]
            given = dict(zip(seeded, diffs, strict=True))
            found = run_backward(saved, given, others, totals, setting.device, announcer())
            gradients = totals | dict(zip(others, found, strict=True))
            return [gradients[index].to(values[index].dtype) for index in self.wanted]

        op = Op("backward", "scan", "Unroll", run, (_SAVED, *map(refs.fed, fed)), tuple(results))
        return Job([op], fed, {str(index): ref for index, ref in enumerate(results)}, own_dtypes=results)


def _numbered(kind: str, count: int) -> list[refs.Ref]:
    return [refs.Ref(kind, index) for index in range(count)]


class _Call(NamedTuple):
    request: _Forward
    tensors: list[Tensor]  # for the body's inputs
    changed: list[Tensor]  # from around the cell, whose new values are the body's last outputs


def scan_eagerly(
    step: UsersStep,
    sequences: Sequence[Tensor],
    carries: Sequence[Tensor],
    reverse: bool,
    batch_axis: tuple[int, int] | None,
    mask: RowMask | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries, and the stacks. `batch_axis` has a place among the sequences and carries, and an axis."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(scan_eagerly)(step, sequences, carries, reverse, batch_axis, mask)
    if batch_axis is not None:
        batch_axis = batch_axis[0] % (len(sequences) + len(carries)), batch_axis[1]
    refuse_transforms([*sequences, *carries])
    request, tensors, changed = call = _trace(step, sequences, carries, reverse, batch_axis, mask)
    key = request, step.code
    if (differentiable := _checked.get(key)) is None:
        surroundings = Surroundings(*step.functions)
        try:
            differentiable = _check(call, _trace(step, sequences, carries, reverse, batch_axis, mask))
            _refuse_reading_values(step, sequences, carries)
        finally:
            surroundings.restore()  # the checks leave no mark on the cell
        if len(_checked) >= _MOST_CHECKED:
            _checked.clear()
        _checked[key] = differentiable
    tensors = [tensor.clone() if any(tensor is it for it in changed) else tensor for tensor in tensors]
    if request.wanted:
        outputs = list(_ScanFunction.apply(request, step.executor, differentiable, *tensors))
    else:
        outputs = list(_run(request, step.executor, tensors)[0].values())
    with torch.no_grad():
        for tensor in reversed(changed):
            tensor.copy_(outputs.pop())
    return outputs[: len(carries)], outputs[len(carries) :]


def _trace(
    step: Step,
    sequences: Sequence[Tensor],
    carries: Sequence[Tensor],
    reverse: bool,
    batch_axis: tuple[int, int] | None,
    mask: RowMask | None,
) -> _Call:
    tensors = [*sequences, *carries]
    with _DisableAutocast(), tracing(at_end=mark_leftovers) as tracer:
        inputs = [tracer.new_value(tensor) for tensor in tensors]
        outputs = scan_values(tracer, step, inputs[: len(sequences)], inputs[len(sequences) :], reverse, mask)
    changed = [(tensor, root.value) for value, (tensor, root) in tracer.outside.items() if root.value is not value]
    body = make_body(inputs, tracer.operations, [*outputs, *(value for _, value in changed)])
    tensors += [tracer.outside[value][0] for value in body.captured]
    body = body._replace(inputs=body.inputs + body.captured, captured=())
    if batch_axis is not None and (batch := tensors[batch_axis[0]].shape[batch_axis[1]]) > 1:
        body = _for_any_batch(body, batch)

    wanted = tuple(index for index, it in enumerate(tensors) if it.requires_grad) if torch.is_grad_enabled() else ()
    weights = tuple(index for index, it in enumerate(tensors) if isinstance(it, nn.Parameter))
    request = _Forward((spelling(body), torch.get_default_dtype()), body, wanted, weights, batch_axis)
    return _Call(request, tensors, [tensor for tensor, _ in changed])


def _for_any_batch(body: Body, batch: int) -> Body:
    """In each shape among the arguments, take one size for a multiple of the batch size. For this call, it is."""
    operations = []
    for operation in body.operations:
        args: list[Any] = [_for_any_batch(arg, batch) if type(arg) is Body else arg for arg in operation.args]
        if (place := _shape_argument(operation.op)) is not None:
            shape = list(args[place])
            multiples = [size for size in shape if size > 0 and size % batch == 0]
            if multiples:
                size = batch if batch in multiples else multiples[0]
                shape[shape.index(size)] = _Batches(size // batch)
                args[place] = tuple(shape)
        operations.append(operation._replace(args=tuple(args)))
    return body._replace(operations=tuple(operations))


@cache
def _shape_argument(op: Any) -> int | None:
    if type(op) is str:
        return 0 if op is UNIFORM else None
    for index, argument in enumerate(schema_of(op).arguments):
        if argument.name in ("size", "shape") and isinstance(argument.type, torch.ListType):
            return index
    return None


def _check(call: _Call, again: _Call) -> tuple[bool, ...]:
    """Refuse a cell that a loop would not repeat, or whose gradient we lack. Tells which outputs have a gradient."""
    request, body = call.request, call.request.body
    if again.request != request or any(map(_differ, call.tensors, again.tensors)):
        raise DefinitionError(
            "The cell computes something else each time that it is called, so it keeps a state of its own, such as a "
            "counter or a tensor in an attribute. scan calls it only once: pass all that changes through `state`."
        )
    if any(tensor.requires_grad for tensor in call.changed):
        raise DefinitionError("The cell changes a tensor that needs a gradient in place. Do that outside the scan.")
    active = find_active(body.operations, [body.inputs[index] for index in request.wanted], body.outputs)
    return tuple(output in active for output in body.outputs)


def _refuse_reading_values(step: Step, sequences: Sequence[Tensor], carries: Sequence[Tensor]) -> None:
    """Some of torch's functions read values unseen, which would be those of the first frame. Placeholders have none."""
    frames = [Blank.like(it)._replace(shape=tuple(it.shape[1:])) for it in sequences]
    with (
        planning(Assumptions(())),
        _DisableAutocast(),
        on_placeholders([*frames, *carries]) as examples,
        explaining_errors(),
        tracing() as tracer,
    ):
        tensors = [tracer.tensor(tracer.new_value(example)) for example in examples]
        step(tensors[: len(frames)], tensors[len(frames) :])


def _differ(first: Tensor, second: Tensor) -> bool:
    """A literal is a new tensor in each call, but has the same numbers."""
    return first is not second and (first.shape != second.shape or not torch.allclose(first, second, 0, 0, True))


def _run(request: _Forward, executor: str, tensors: Sequence[Tensor]) -> Any:
    feeds = {str(index): tensor.detach() for index, tensor in enumerate(tensors)}
    return _engine(executor).run(request, _scope(tensors[0].device), feeds, stored=_NOTHING_STORED, moves_feeds=False)


class _ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, request: _Forward, executor: str, differentiable: Sequence[bool], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        returned, result = _run(request, executor, tensors)
        ctx.engine = _engine(executor)
        outputs = tuple(returned.values())
        ctx.request, ctx.count, ctx.device = _Backward(request.wanted, request.weights), len(tensors), tensors[0].device
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(it for it, has in zip(outputs, differentiable, strict=True) if not has))
        # As saved tensors, the inputs that backward reads are checked for changes, and all is freed after it.
        ctx.result = result._replace(bases=[])
        ctx.save_for_backward(*(base.as_strided((base.numel(),), (1,)) for base in result.bases))
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_diffs: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward(output_diffs)
        given = {str(index): diff for index, diff in enumerate(output_diffs) if diff is not None}
        earlier = ctx.result._replace(bases=list(ctx.saved_tensors))
        returned, _ = ctx.engine.run(
            ctx.request, _scope(ctx.device), given, earlier=earlier, stored=_NOTHING_STORED, moves_feeds=False
        )
        diffs = dict(zip(ctx.request.wanted, returned.values(), strict=True))
        return None, None, None, *map(diffs.get, range(ctx.count))
