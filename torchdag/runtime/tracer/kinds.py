"""What kind of op the tracer has before it, and the plain form of that op."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

from torchdag.runtime.trace.schemas import aten, schema_of, written_arguments
from torchdag.runtime.tracer.body import call
from torchdag.runtime.tracer.gradients import RULES

Kind = Literal["plain", "view", "composite", "writes", "reshapes", "refused"]

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}
_SPLITS |= {aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
_VIEWS = {
    *_RESHAPES,
    *_SPLITS,
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.alias.default, aten.detach.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int, aten.diagonal.default, aten.unfold.default, aten.unbind.int),
}
_UNREPEATABLE = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded)


@cache
def kind_of(op: OpOverload) -> Kind:
    if op in _VIEWS:
        return "view"
    if _is_composite(op) and (op not in RULES or op is aten.reshape.default):
        return "composite"
    if torch.Tag.inplace_view in op.tags:
        return "reshapes" if _find_functional(op) in _VIEWS else "refused"
    if written_arguments(op) and op is not aten.native_batch_norm.default:
        return "refused" if _find_functional(op) is None else "writes"
    if op.is_view or (any(tag in op.tags for tag in _UNREPEATABLE) and op is not aten.index.Tensor):
        return "refused"
    return "plain"


def objection(op: OpOverload) -> str:
    name = op.overloadpacket.__name__
    if torch.Tag.dynamic_output_shape in op.tags:
        return f"It makes a shape that depends on values ({name}). Keep the shape, and mask with torch.where."
    if torch.Tag.nondeterministic_seeded in op.tags:
        return f"It draws random numbers by {name}, which we lack. Make them from torch.rand or torch.randn."
    if torch.Tag.data_dependent_output in op.tags:
        return f"It reads a tensor's value in Python ({name}). Compute with tensors, and choose with torch.where."
    return f"{name} cannot be traced. Write it with other ops, or keep this part in torch."


@cache
def _is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd)  # noqa: SLF001
    )


def run(op: OpOverload, args: Sequence[Any]) -> Any:
    """Call an op. Below autograd, torch would hand a mode a composite op whole, and not the ops it is made of."""
    if _is_composite(op) and (op not in RULES or op is aten.reshape.default):
        return call(partial(op._op_dk, DispatchKey.CompositeImplicitAutograd), op, args)  # noqa: SLF001
    return call(op, op, args)


@cache
def _find_functional(op: OpOverload) -> OpOverload | None:
    """The op that returns what this one writes into its first argument or its `out=`."""
    schema = schema_of(op)
    outs = [arg for arg in schema.arguments if arg.is_out]
    packet = getattr(aten, op.overloadpacket.__name__ if outs else op.overloadpacket.__name__.removesuffix("_"), None)
    if op.namespace != "aten" or packet is None or not schema.returns:
        return None
    wanted = [(str(arg.type), arg.kwarg_only) for arg in schema.arguments if not arg.is_out]
    for other in (getattr(packet, name) for name in packet.overloads()):
        arguments = [(str(arg.type), arg.kwarg_only) for arg in schema_of(other).arguments]
        if arguments == wanted and not written_arguments(other):
            return other
    return None


def functional(op: OpOverload) -> OpOverload:
    found = _find_functional(op)
    assert found is not None
    return found


@cache
def has_whole_rule(op: Any) -> bool:
    """Whether no gradient through the op can be refused."""
    if type(op) is str:
        return True
    tensors = [arg.name for arg in schema_of(op).arguments if "Tensor" in str(arg.type)]
    return not tensors or (op in RULES and all(name in RULES[op] for name in tensors))


@cache
def index_arguments(op: OpOverload) -> list[int]:
    """Where the op takes indices. Placeholders would let any dtype pass there."""
    names = ("index", "indices", "target") if "nll_loss" in op.name() else ("index", "indices")
    return [
        place for place, arg in enumerate(schema_of(op).arguments) if arg.name in names and "Tensor" in str(arg.type)
    ]


def plain_view(op: OpOverload, args: Sequence[Any], returned: Any) -> tuple[Any, ...]:
    """A view op and its other arguments, in terms of a few ops that take any strides."""
    tensor: Tensor = args[0]
    if op in _RESHAPES:
        return aten.reshape.default, args[1]
    if op in _SPLITS:
        dim = args[2] % tensor.dim()
        return aten.split_with_sizes.default, [part.shape[dim] for part in returned], dim
    if op is aten.t.default or op is aten.transpose.int:
        order = list(range(tensor.dim()))
        first, second = args[1:] or (0, -1)
        if order:
            order[first], order[second] = order[second], order[first]
        return aten.permute.default, order
    return (aten.alias.default,) if op is aten.detach.default else (op, *args[1:])


def views_of_results(op: OpOverload, args: Sequence[Any], count: int) -> list[tuple[Any, ...]]:
    """For each result of a plain view op, an op that gives that result alone, with its other arguments."""
    if op is aten.split_with_sizes.default:
        sizes, dim = args
        return [(aten.slice.Tensor, dim, *ends, 1) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    if op is aten.unbind.int:
        return [(aten.select.int, args[0], index) for index in range(count)]
    return [(op, *args)]
