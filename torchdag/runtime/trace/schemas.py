"""What an ATen op's schema says: which arguments it writes, and which overload writes its result in place."""

import re
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

aten = torch.ops.aten
_OUR_RESULTS = ("out", "bottom_diff", "outputs", "sums", "winners", "inverse_std", "mean")
# Other ops own their results: some `out=` forms allocate and then copy, and some resize their output on the way.
_HAVE_OUT_FORMS = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "cat", "sum", "mean", "amax", "index_select", "gather"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
}


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema  # noqa: SLF001  # torch has no public name for it


@cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    if op is aten.native_batch_norm.default:
        return ("running_mean", "running_var")  # its schema does not admit to this
    return tuple(arg.name for arg in schema_of(op).arguments if arg.alias_info and arg.alias_info.is_write)


@cache
def overwritten_arguments(op: OpOverload) -> tuple[str, ...]:
    """The written arguments whose earlier values are lost."""
    if op in (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default):
        return ("self",)
    if op.namespace == "torchdag":
        return tuple(name for name in written_arguments(op) if name in _OUR_RESULTS)
    return tuple(arg.name for arg in schema_of(op).arguments if arg.is_out)


def takes_a_shape(op: OpOverload) -> bool:
    """Whether the op takes `self` only for its shape and layout, so that nothing need have written it."""
    return bool(re.fullmatch(r"aten::\w*(pool\dd(_with_indices)?|pad\dd|nll_loss(2d)?)_backward", schema_of(op).name))


@cache
def out_form(op: OpOverload) -> tuple[OpOverload, str] | None:
    """The overload that writes the op's one result into a given tensor, and that argument's name."""
    schema = schema_of(op)
    if len(schema.returns) != 1 or written_arguments(op) or op.namespace != "aten":
        return None
    if torch.Tag.pointwise not in op.tags and op.overloadpacket.__name__ not in _HAVE_OUT_FORMS:
        return None
    signature = [(arg.name, str(arg.type)) for arg in schema.arguments]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [arg.name for arg in schema_of(other).arguments if arg.is_out]
        rest = [(arg.name, str(arg.type)) for arg in schema_of(other).arguments if not arg.is_out]
        if len(outs) == 1 and rest == signature and torch.Tag.generated not in other.tags:
            return other, outs[0]
    return None


class OpInfo(NamedTuple):
    defaults: dict[str, Any]  # for all of its arguments, in order
    name: str  # such as "zeros"; empty for an `out=` form and outside ATen
    returns_arguments: bool  # it returns only what it wrote into, or nothing


@cache
def describe_op(op: OpOverload) -> OpInfo:
    schema = schema_of(op)
    is_plain = op.namespace == "aten" and not any(arg.is_out for arg in schema.arguments)
    returns_arguments = all(result.alias_info and result.alias_info.is_write for result in schema.returns)
    defaults = {arg.name: arg.default_value for arg in schema.arguments}
    return OpInfo(defaults, op.overloadpacket.__name__ if is_plain else "", returns_arguments)
