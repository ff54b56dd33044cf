"""The shapes, strides and dtypes of ATen's results, found without computing anything.

A rule takes the op and its arguments, and gives a view on a new buffer for each result. It gives None for arguments
that do not fit, which leaves the op to torch. An op without a rule ties the plan to the sizes of its arguments.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchdag.runtime.trace.ir import Buffer, Call, View, views_in
from torchdag.runtime.trace.schemas import aten, schema_of
from torchdag.runtime.trace.sizes import Expr, Number, assumptions, equal
from torchdag.runtime.trace.view_rules import axis_of
from torchdag.runtime.trace.views import is_contiguous, per_axis

Shape = Sequence[Number]
Rule = Callable[..., Any]
SHAPE_RULES: dict[OpOverload, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Enter a rule for ops such as "mm sum.dim_IntList". Those that this torch lacks are left out."""

    def enter(rule: Rule) -> Rule:
        for name in names.split():
            packet, _, overload = name.partition(".")
            if (op := getattr(getattr(aten, packet, None), overload or "default", None)) is not None:
                SHAPE_RULES[op] = rule
        return rule

    return enter


# New tensors


def _new(shape: Shape, like: Any, order: Sequence[int] | None = None) -> View:
    """A view on a new buffer, with the dtype and device of a view or a tensor. `order` has the outermost axis first."""
    if any(size < 0 for size in shape):
        raise IndexError
    shape = tuple(map(assumptions().axis, shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= 1 if shape[axis] == 0 else shape[axis]
    device = like.buffer.device if isinstance(like, View) else like.device
    return View(Buffer(prod(shape) * like.dtype.itemsize, device), like.dtype, 0, shape, tuple(strides))


def _order(shape: Shape, operands: Sequence[View]) -> list[int] | None:
    """The order of axes that torch gives an element-wise result: that of the first operand which tells two apart."""
    if all(map(is_contiguous, operands)):
        return None
    all_strides = [
        [0] * (len(shape) - len(view.shape))
        + [0 if n == 1 else s for n, s in zip(view.shape, view.strides, strict=True)]
        for view in operands
    ]

    def is_outside(one: int, two: int) -> bool | None:
        for strides in all_strides:
            if strides[one] != 0 and strides[two] != 0 and strides[one] != strides[two]:
                return bool(strides[one] > strides[two])
        return None

    order: list[int] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] != 1:
            place = 0
            for index, other in enumerate(order):
                if (answer := is_outside(axis, other)) is False:
                    place = index + 1
                elif answer:
                    break
            order.insert(place, axis)
    # An axis of size 1 stays next to its neighbour, since torch tells the layout by its stride too.
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            before = max((other for other in order if other < axis), default=None)
            order.insert(
                order.index(axis + 1) if axis + 1 in order else 0 if before is None else order.index(before) + 1, axis
            )
    return order


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _suggested_order(*views: View) -> list[int] | None:
    """Channels last if ATen's `suggest_memory_format` says so of any view: its strides grow from channels to batch."""
    for view in views:
        order, least = _channels_last(len(view.shape)), 1
        if len(view.shape) not in (4, 5) or is_contiguous(view) or 0 in view.shape:
            continue
        for axis in reversed(order):
            if view.strides[axis] < least:
                break
            least = view.strides[axis] * view.shape[axis]
        else:
            return order
    return None


def _samples(op: OpOverload, *args: Any) -> list[Any]:
    """The op's results for tensors of one element, which tell the dtypes and the devices."""

    def describe(value: Any) -> Any:
        if isinstance(value, View):
            return Tensor, len(value.shape), value.dtype, value.buffer.device
        if isinstance(value, list | tuple):
            return list, *map(describe, value)
        value = assumptions().value(value) if type(value) is Expr else value
        return type(value), value

    return _run_samples(op, tuple(map(describe, args)), torch.get_default_dtype())


@lru_cache(maxsize=1024)
def _run_samples(op: OpOverload, args: tuple[Any, ...], default_dtype: torch.dtype) -> list[Any]:
    def make(kind: type, *rest: Any) -> Any:
        if kind is Tensor:
            return torch.ones([1] * rest[0], dtype=rest[1], device=rest[2])
        return [make(*item) for item in rest] if kind is list else rest[0]

    results = op(**{parameter.name: make(*it) for parameter, it in zip(schema_of(op).arguments, args, strict=True)})
    return list(results) if isinstance(results, tuple | list) else [results]


def _target(like: View | None, dtype: Any, device: Any) -> Tensor:
    """An empty tensor of the dtype and device that a factory is asked for."""
    if like is not None:
        dtype, device = dtype or like.dtype, device or like.buffer.device
    return torch.empty(0, dtype=dtype, device=device)


def _in_format(shape: Shape, target: Any, memory_format: Any, like: View | None = None) -> View | None:
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        fits = len(shape) == (4 if memory_format is torch.channels_last else 5)
        return _new(shape, target, _channels_last(len(shape))) if fits else None
    return _new(
        shape, target, None if like is None or memory_format is torch.contiguous_format else _order(shape, [like])
    )


def factory(op: OpOverload, args: dict[str, Any]) -> View | None:
    """The result of `empty`, `zeros`, `full`, `clone` and their kin, which differ only in the arguments they have."""
    like, dtype = args.get("self"), args.get("dtype")
    if args.get("layout") not in (None, torch.strided) or args.get("pin_memory"):
        return None
    if dtype is None and op is aten.full.default:
        dtype = torch.full((), assumptions().value(args["fill_value"]), device="cpu").dtype
    target = _target(like, dtype, args.get("device"))
    if "size" not in args:
        return _new((), target) if like is None else _in_format(like.shape, target, args.get("memory_format"), like)
    view = _in_format(args["size"], target, args.get("memory_format"))
    if view is None or "stride" not in args:
        return view
    view = view._replace(strides=tuple(args["stride"]))
    if len(view.strides) != len(view.shape) or any(stride < 0 for stride in view.strides):
        return None
    if 0 not in view.shape:
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        view.buffer.size = (last + 1) * view.dtype.itemsize
    return view


@_rule("arange arange.start")
def _arange(op: OpOverload, *args: Any) -> View | None:
    *ends, dtype, _, device, _ = args
    start, end = [0, *ends][-2:]
    if any(type(assumptions().value(number)) is not int for number in ends):
        return None
    return _new([end - start], _target(None, dtype or torch.int64, device))


# Element by element


def broadcast_shape(views: Sequence[View]) -> list[Number] | None:
    shape: list[Number] = [1] * max(len(view.shape) for view in views)
    for view in views:
        for axis, size in enumerate(view.shape, len(shape) - len(view.shape)):
            if shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and not equal(size, shape[axis]):
                return None
    return shape


def fits_in_place(call: Call) -> bool:
    """Whether a call that writes into its arguments is known to leave their shapes as they are."""
    if torch.Tag.pointwise in call.op.tags or call.op is aten.copy_.default:
        targets = [view for view in call.updated if call.op is aten.copy_.default]
        shape = broadcast_shape([*call.reads, *targets]) if call.reads else None
        return shape is not None and all(_same(view.shape, shape) for view in call.updated)
    return not any(parameter.is_out for parameter in schema_of(call.op).arguments)


@_rule(  # besides the ops that torch tags as pointwise
    "masked_fill.Scalar masked_fill.Tensor floor_divide floor_divide.Scalar rsub.Scalar rsub.Tensor _prelu_kernel "
    "elu elu_backward leaky_relu leaky_relu_backward softplus softplus_backward hardtanh hardtanh_backward threshold "
    "silu silu_backward gelu gelu_backward mish mish_backward hardsigmoid hardsigmoid_backward hardswish "
    "hardswish_backward celu fill.Scalar"
)
def elementwise(op: OpOverload, *args: Any) -> list[View] | None:
    operands = [value for value in args if isinstance(value, View)]
    if not operands or (shape := broadcast_shape(operands)) is None:
        return None
    return [_new(shape, sample, _order(shape, operands)) for sample in _samples(op, *args)]


@_rule("_softmax _log_softmax cumsum cumprod tril triu sort sort.stable")
def _same_shape(op: OpOverload, view: View, *rest: Any) -> list[View]:
    return [_new(view.shape, sample) for sample in _samples(op, view, *rest)]


@_rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(op: OpOverload, diff: View, top: View, *rest: Any) -> list[View] | None:
    return _same_shape(op, diff, top, *rest) if _same(diff.shape, top.shape) else None


@_rule("flip roll scatter.src scatter.value scatter_add index_add index_copy index_fill.int_Scalar index_put")
def _like_first(op: OpOverload, view: View, *_: Any) -> View:
    """These allocate their result, and check their arguments when they are replayed."""
    keeps_order = op in (aten.flip.default, aten.index_put.default, aten.index_fill.int_Scalar)
    return _new(view.shape, view, _order(view.shape, [view]) if keeps_order else None)


def _same(one: Shape, two: Shape) -> bool:
    return len(one) == len(two) and all(map(equal, one, two))


# Along axes


@_rule(
    "sum sum.dim_IntList mean mean.dim amax amin max min max.dim min.dim argmax argmin prod prod.dim_int logsumexp "
    "any any.dim all all.dim linalg_vector_norm"
)
def _reduction(op: OpOverload, view: View, *rest: Any) -> list[View] | None:
    args = {parameter.name: value for parameter, value in zip(schema_of(op).arguments[1:], rest, strict=True)}
    dims, rank = args.get("dim"), len(view.shape)
    if 0 in view.shape:
        return None
    axes = {axis_of(dim, rank) for dim in ([dims] if type(dims) is int else dims or range(rank))}
    shape = [
        1 if axis in axes else size for axis, size in enumerate(view.shape) if args.get("keepdim") or axis not in axes
    ]
    return [_new(shape, sample) for sample in _samples(op, view, *rest)]


def _with_size(shape: Shape, dim: int, size: Number) -> list[Number]:
    result = list(shape)
    result[dim] = size
    return result


@_rule("topk")
def _topk(op: OpOverload, view: View, k: Number, dim: int, *rest: Any) -> list[View] | None:
    shape = _with_size(view.shape, dim, k)
    return [_new(shape, sample) for sample in _samples(op, view, 1, dim, *rest)] if k <= view.shape[dim] else None


@_rule("cat")
def _cat(op: OpOverload, parts: Sequence[View], dim: int) -> View | None:
    shape = _with_size(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    if not all(_same(_with_size(part.shape, dim, shape[dim]), shape) for part in parts):
        return None
    kinds = list({(part.dtype, part.buffer.device): part for part in parts}.values())
    orders = [_suggested_order(part) for part in parts]
    return _new(shape, _samples(op, kinds, dim)[0], orders[0] if all(orders) else None)


@_rule("stack")
def _stack(op: OpOverload, parts: Sequence[View], dim: int) -> View | None:
    if not all(_same(part.shape, parts[0].shape) for part in parts):
        return None
    shape = list(parts[0].shape)
    shape.insert(axis_of(dim, len(shape) + 1), len(parts))
    return _new(shape, _samples(op, list({part.dtype: part for part in parts}.values()), dim)[0])


@_rule("constant_pad_nd")
def _pad(op: OpOverload, view: View, amounts: Sequence[Number], value: Any) -> View | None:
    shape = list(view.shape)
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=False), 1):
        if len(amounts) % 2 or shape[-axis] + min(before, 0) + min(after, 0) <= 0:
            return None
        shape[-axis] += before + after
    return _new(shape, view, _suggested_order(view))


@_rule("repeat")
def _repeat(op: OpOverload, view: View, counts: Sequence[Number]) -> View | None:
    shape = [1] * (len(counts) - len(view.shape)) + list(view.shape)
    return _new([size * count for size, count in zip(shape, counts, strict=True)], view)


@_rule("index_select")
def _index_select(op: OpOverload, view: View, dim: int, index: View) -> View | None:
    return _new(_with_size(view.shape, dim, index.shape[0]), view) if len(index.shape) == 1 else None


@_rule("gather")
def _gather(op: OpOverload, view: View, dim: int, index: View, *_: Any) -> View:
    return _new(index.shape, view)


@_rule("embedding")
def _embedding(op: OpOverload, table: View, index: View, *_: Any) -> View | None:
    return _new([*index.shape, table.shape[1]], table) if len(table.shape) == 2 else None


@_rule("unfold_backward")
def _unfold_backward(op: OpOverload, diff: View, shape: Shape, *_: Any) -> View:
    return _new(shape, diff)


# Products and losses


@_rule("mm bmm addmm baddbmm")
def _product(op: OpOverload, *args: Any) -> View | None:
    *start, left, right = views_in(args)
    rank = 2 if op in (aten.mm.default, aten.addmm.default) else 3
    if len(left.shape) != rank or not _same(right.shape[:-1], (*left.shape[:-2], left.shape[-1])):
        return None
    result = _new([*left.shape[:-1], right.shape[-1]], _samples(op, *args)[0])
    shape = broadcast_shape([result, *start])
    return result if shape is not None and _same(shape, result.shape) else None


@_rule("nll_loss_forward")
def _nll_loss(op: OpOverload, scores: View, labels: View, weight: Any, reduction: int, _: Any) -> list[View] | None:
    if len(scores.shape) != 2 or not _same(labels.shape, scores.shape[:1]):
        return None
    return [_new(() if reduction else labels.shape, scores), _new((), scores)]


@_rule("nll_loss_backward")
def _nll_loss_backward(op: OpOverload, diff: View, scores: View, *_: Any) -> View:
    return _new(scores.shape, scores)


# Windows and norms


def _convolved_shape(bottom: View, weight: View, *options: Any) -> list[Number] | None:
    *steps, transposed, extra, groups = options
    plane, (first, second, *kernel) = bottom.shape[2:], weight.shape
    if not 1 <= len(plane) == len(kernel) <= 3 or 0 in (*bottom.shape, *weight.shape) or groups < 1 or first % groups:
        return None
    if bottom.dtype != weight.dtype or not equal(bottom.shape[1], first if transposed else second * groups):
        return None
    shape = [bottom.shape[0], second * groups if transposed else first]
    axes = (per_axis(values, len(plane)) for values in (*steps, extra))
    for size, taps, stride, pad, dilation, more in zip(plane, kernel, *axes, strict=True):
        span = dilation * (taps - 1) + 1
        if min(stride, dilation) < 1 or min(pad, more) < 0:
            return None
        shape.append(
            (size - 1) * stride + span - 2 * pad + more if transposed else (size + 2 * pad - span) // stride + 1
        )
    return shape if all(size >= 1 for size in shape) else None


@_rule("convolution")
def _convolution(op: OpOverload, bottom: View, weight: View, bias: View | None, *options: Any) -> View | None:
    shape = _convolved_shape(bottom, weight, *options)
    if shape is None or (bias is not None and (bias.dtype != bottom.dtype or not _same(bias.shape, shape[1:2]))):
        return None
    return _new(shape, bottom, _suggested_order(bottom, weight))


@_rule("convolution_backward")
def _convolution_backward(op: OpOverload, diff: View, bottom: View, weight: View, _: Any, *options: Any) -> Any:
    shape, order = _convolved_shape(bottom, weight, *options[:-1]), _suggested_order(bottom, weight)
    if shape is None or diff.dtype != bottom.dtype or not _same(diff.shape, shape):
        return None
    results = _new(bottom.shape, bottom, order), _new(weight.shape, weight, order), _new(shape[1:2], weight)
    return [result if wanted else None for result, wanted in zip(results, options[-1], strict=True)]


def _pooled_shape(bottom: View, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape, ceil: bool) -> Any:
    if len(bottom.shape) != 4 or 0 in bottom.shape or not bottom.dtype.is_floating_point:
        return None
    shape = list(bottom.shape[:2])
    axes = (per_axis(values, 2) for values in (kernel, stride or kernel, pad, dilation))
    for size, taps, step, margin, gap in zip(bottom.shape[2:], *axes, strict=True):
        if taps < 1 or step < 1 or gap < 1 or not 0 <= 2 * margin <= taps:
            return None
        last = (size + 2 * margin - gap * (taps - 1) - 1 + (step - 1 if ceil else 0)) // step
        shape.append(last if ceil and last * step >= size + margin else last + 1)
    return shape if all(size >= 1 for size in shape) else None


@_rule("max_pool2d_with_indices")
def _max_pool(op: OpOverload, bottom: View, *window: Any) -> list[View] | None:
    shape, order = _pooled_shape(bottom, *window), _suggested_order(bottom)
    return shape and [_new(shape, bottom, order), _new(shape, bottom._replace(dtype=torch.int64), order)]


@_rule("avg_pool2d")
def _avg_pool(op: OpOverload, bottom: View, kernel: Shape, stride: Shape, pad: Shape, ceil: bool, *_: Any) -> Any:
    shape = _pooled_shape(bottom, kernel, stride, pad, [1], ceil)
    return shape and _new(shape, bottom, _suggested_order(bottom))


@_rule("max_pool2d_with_indices_backward")
def _max_pool_backward(op: OpOverload, diff: View, bottom: View, *rest: Any) -> View | None:
    *window, winners = rest
    shape = _pooled_shape(bottom, *window)
    fits = shape is not None and _same(diff.shape, shape) and _same(winners.shape, shape)
    return _new(bottom.shape, bottom, _suggested_order(bottom)) if fits else None


@_rule("avg_pool2d_backward")
def _avg_pool_backward(op: OpOverload, diff: View, bottom: View, *_: Any) -> View:
    return _new(bottom.shape, bottom, _suggested_order(bottom))


@_rule("upsample_bilinear2d upsample_nearest2d")
def _upsample(op: OpOverload, bottom: View, plane: Shape, *_: Any) -> View:
    return _new([*bottom.shape[:2], *plane], bottom, _suggested_order(bottom))


@_rule("upsample_bilinear2d_backward upsample_nearest2d_backward")
def _upsample_backward(op: OpOverload, diff: View, plane: Shape, shape: Shape, *_: Any) -> View:
    return _new(shape, diff, _suggested_order(diff))


def _per_channel(batch: View, samples: Sequence[Tensor | None], others: Sequence[Any]) -> list[View | None] | None:
    """A batch norm's results: one like the batch, and two that have a number for each channel or are empty."""
    channels = batch.shape[1:2]
    if 0 in batch.shape or not all(_same(view.shape, channels) for view in views_in(others) if view.shape != (0,)):
        return None
    top = None if samples[0] is None else _new(batch.shape, samples[0], _suggested_order(batch))
    return [top, *(None if it is None else _new(channels if it.numel() else [0], it) for it in samples[1:])]


@_rule("native_batch_norm")
def _batch_norm(op: OpOverload, batch: View, *rest: Any) -> Any:
    return _per_channel(batch, _samples(op, batch, *rest), rest)


@_rule("native_batch_norm_backward")
def _batch_norm_backward(op: OpOverload, diff: View, batch: View, *rest: Any) -> Any:
    return _per_channel(batch, _samples(op, diff, batch, *rest), rest) if _same(diff.shape, batch.shape) else None


def _fits_features(bottom: View, features: Shape, params: Sequence[Any]) -> bool:
    shapes = [bottom.shape[-len(features) :], *(view.shape for view in views_in(params))]
    return 0 not in bottom.shape and all(_same(shape, features) for shape in shapes)


@_rule("native_layer_norm")
def _layer_norm(op: OpOverload, bottom: View, features: Shape, *rest: Any) -> list[View] | None:
    if not _fits_features(bottom, features, rest):
        return None
    ones = [1] * len(features)
    top, *statistics = _samples(op, bottom, ones, *rest)
    return [_new(bottom.shape, top), *(_new([*bottom.shape[: -len(ones)], *ones], it) for it in statistics)]


@_rule("native_layer_norm_backward")
def _layer_norm_backward(op: OpOverload, diff: View, bottom: View, features: Shape, *rest: Any) -> Any:
    if not (_same(diff.shape, bottom.shape) and _fits_features(bottom, features, rest[2:])):
        return None
    samples = _samples(op, diff, bottom, [1] * len(features), *rest)
    shapes = bottom.shape, features, features
    return [None if sample is None else _new(shape, sample) for shape, sample in zip(shapes, samples, strict=True)]
