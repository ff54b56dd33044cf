"""Each native kernel in plain torch: what runs without a compiler, or on a device that has no kernel.

A twin takes the arguments of its op. Those that only the planner calls do not check them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.kernels.formulas import FORMULAS, SUM, instructions

_MATH_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

ADDITIVE = -10  # a mask with a value this low is meant to be added to scores; csrc/cpu/indices.cpp has it too
ADDITIVE_MASK = (
    f"the mask has values of {ADDITIVE} or less, like torch's additive masks, but here 0 hides a place and any "
    "other value keeps it. Feed mask == 0, or add the mask to the scores instead."
)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _math_dtype(name: str, tensor: Tensor) -> torch.dtype:
    if tensor.dtype not in _MATH_DTYPES:
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, expected float32, float64, bfloat16 or float16")
    return _MATH_DTYPES[tensor.dtype]


def _check(
    name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device, shape: torch.Size | None = None
) -> None:
    """With no shape, the tensor is to hold one element."""
    if tensor.dtype != dtype:
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, expected {dtype}")
    if tensor.device != device:
        raise RuntimeError(f"{name} is on device {tensor.device}, expected {device}")
    if shape is None and tensor.numel() != 1:
        raise RuntimeError(f"{name} has {tensor.numel()} elements, expected one")
    if shape is not None and tensor.shape != shape:
        raise RuntimeError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)}")


def _check_contiguous(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device, shape: torch.Size) -> None:
    _check(name, tensor, dtype, device, shape)
    _require(tensor.is_contiguous(), f"{name} must be contiguous")


def split_backward(top_diffs: Sequence[Tensor], bottom_diff: Tensor) -> None:
    """Overwrites ``bottom_diff``, which may be one of the tops, with their sum. Half types are rounded once."""
    math_dtype = _math_dtype("split_backward: bottom_diff", bottom_diff)
    for top_diff in top_diffs:
        _check("split_backward: a top diff", top_diff, bottom_diff.dtype, bottom_diff.device, bottom_diff.shape)
    total = torch.zeros_like(bottom_diff, dtype=math_dtype)
    for top_diff in top_diffs:
        total += top_diff
    bottom_diff.copy_(total)


class _Settings(NamedTuple):
    rate: Tensor
    momentum: float
    momentum2: float
    delta: Tensor | float


def _sgd_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    (velocity,) = history
    return velocity.mul_(settings.momentum).add_(settings.rate * gradient)


def _nesterov_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    return settings.momentum * _sgd_step(gradient, history, settings) + settings.rate * gradient


def _adagrad_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    (squares,) = history
    return settings.rate * gradient / (squares.addcmul_(gradient, gradient).sqrt() + settings.delta)


def _rmsprop_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    (mean_square,) = history
    mean_square.mul_(settings.momentum2).addcmul_(gradient, gradient, value=1 - settings.momentum2)
    return settings.rate * gradient / (mean_square.sqrt() + settings.delta)


def _adadelta_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    mean_square, mean_square_step = history
    mean_square.mul_(settings.momentum).addcmul_(gradient, gradient, value=1 - settings.momentum)
    step = gradient * ((mean_square_step + settings.delta) / (mean_square + settings.delta)).sqrt()
    mean_square_step.mul_(settings.momentum).addcmul_(step, step, value=1 - settings.momentum)
    return settings.rate * step


def _adam_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    mean, mean_square = history
    mean.mul_(settings.momentum).add_(gradient, alpha=1 - settings.momentum)
    mean_square.mul_(settings.momentum2).addcmul_(gradient, gradient, value=1 - settings.momentum2)
    return settings.rate * mean / (mean_square.sqrt() + settings.delta)


def _count_step(steps: Tensor, settings: _Settings) -> _Settings:
    """Counts one of AdamW's updates of a parameter, and folds the bias corrections into its settings."""
    step = steps.add_(1).reshape(())
    correction, root_correction2 = (
        1 - torch.pow(settings.momentum, step),
        (1 - torch.pow(settings.momentum2, step)).sqrt(),
    )
    return settings._replace(
        rate=settings.rate * root_correction2 / correction, delta=settings.delta * root_correction2
    )


# For each rule: its history tensors per parameter, and the function that advances them and gives the step.
_RULES: dict[str, tuple[int, Callable[[Tensor, Sequence[Tensor], _Settings], Tensor]]] = {
    "SGD": (1, _sgd_step),
    "Nesterov": (1, _nesterov_step),
    "AdaGrad": (1, _adagrad_step),
    "RMSProp": (1, _rmsprop_step),
    "AdaDelta": (2, _adadelta_step),
    "Adam": (2, _adam_step),
    "AdamW": (2, _adam_step),
}


def update(
    rule: str,
    data: Sequence[Tensor],
    diffs: Sequence[Tensor],
    history: Sequence[Tensor],
    lr_mults: Sequence[float],
    decays: Sequence[float],
    rate: Tensor,
    diff_scale: Tensor | None,
    momentum: float,
    momentum2: float,
    delta: float,
    l1: bool,
    masters: Sequence[Tensor],
    failed: Tensor | None = None,
) -> None:
    """Applies one of the update rules to every parameter, then zeroes its diff.

    ``history`` holds every parameter's first slot, then every second slot. For the half types, it and the diffs are
    float32, and so are the ``masters``: the data before it was rounded. A master counts where it still rounds to the
    data, which may have been changed since.
    ``rate`` is a float64 tensor, so that a replayed call sees the current one; for Adam it includes the bias
    correction. RMSProp takes its ``rms_decay`` as ``momentum2``. AdamW has a third slot, a float64 number that
    counts the parameter's updates, and makes its own corrections from that.
    On a GPU, ``failed`` is the first number of a record of ``flag_indices``. If it is set, only the diffs change.
    """
    _require(rule in _RULES, f'update: unknown rule "{rule}"')
    slots, step = _RULES[rule]
    count = len(data)
    _require(
        len(diffs) == len(lr_mults) == len(decays) == count, "update: data, diffs, lr_mults and decays differ in length"
    )
    needed = (slots + (rule == "AdamW")) * count
    _require(len(history) == needed, f"update: {rule} needs {needed} history tensors, got {len(history)}")
    history, step_counts = history[: slots * count], history[slots * count :]
    if not data:
        return
    dtype, device = data[0].dtype, data[0].device
    math_dtype = _math_dtype("update: data", data[0])
    for steps in step_counts:
        _check("update: a count of steps", steps, torch.float64, device)
    _check("update: rate", rate, torch.float64, device)
    if failed is not None:
        _check("update: failed", failed, torch.int64, device)
    if diff_scale is not None:
        _check("update: diff_scale", diff_scale, math_dtype, device)
    master_count = 0 if dtype == math_dtype else count
    _require(len(masters) == master_count, f"update: the data needs {master_count} masters, got {len(masters)}")
    for index, values in enumerate(data):
        _check_contiguous("update: data", values, dtype, device, values.shape)
        _check_contiguous("update: a diff", diffs[index], math_dtype, device, values.shape)
        if masters:
            _check_contiguous("update: a master", masters[index], math_dtype, device, values.shape)
        for slot in history[index::count]:
            _check_contiguous("update: a history tensor", slot, math_dtype, device, values.shape)

    has_failed = None if failed is None else failed.reshape(()) != 0
    for index, (values, gradient) in enumerate(zip(data, diffs, strict=True)):
        changed = [values, *history[index::count], *step_counts[index::count], *masters[index::count]]
        before = [] if has_failed is None else [tensor.clone() for tensor in changed]
        if diff_scale is not None:
            gradient *= diff_scale.reshape(())
        start = masters[index].where(masters[index].to(dtype) == values, values) if masters else values
        pull = start.sign() if l1 else start
        settings = _Settings(rate.reshape(()) * lr_mults[index], momentum, momentum2, delta)
        if rule == "AdamW":
            start = start - (settings.rate * decays[index]) * pull.to(math_dtype)
            settings = _count_step(step_counts[index], settings)
        elif decays[index]:
            gradient.add_(pull, alpha=decays[index])
        result = start - step(gradient, history[index::count], settings)
        values.copy_(result)
        if masters:
            masters[index].copy_(result)
        gradient.zero_()
        if has_failed is not None:
            for tensor, old in zip(changed, before, strict=True):
                torch.where(has_failed, old, tensor, out=tensor)


def indices(labels: Tensor, count: int, ignore_label: int | None, out: Tensor) -> None:
    """Writes range-checked labels to ``out``, with -1 for ``ignore_label``."""
    result, valid = _as_indices("indices", labels, 0, count, ignore_label, -1, out)
    if not labels.is_meta and not valid.all():
        value = labels.flatten()[valid.flatten().byte().argmin()].item()
        raise bad_index(value, labels.dtype, 0, count)
    out.copy_(result)


def bad_index(value: float, dtype: torch.dtype, least: int, count: int) -> IndexError:
    digits = 8 if dtype == torch.float32 else 15
    shown = f"{value:.{digits}g}" if dtype.is_floating_point else int(value)
    return IndexError(f"index {shown} is not a whole number from {least} to {count - 1}")


def flag_indices(
    labels: Tensor,
    count: int,
    wraps: bool,
    ignore_label: int | None,
    ignored_as: int,
    site: int,
    out: Tensor,
    record: Tensor,
    notice: Tensor,
) -> None:
    """``indices`` for a device that must not be waited for. A bad label becomes 0, and is put on record.

    With ``wraps``, labels from ``-count`` on are good. ``record`` is four int64 zeros until a label is bad. From then
    on it holds 1, the ``site``, the ``count`` and that label, as the bits of a float64 unless it is an integer.
    ``notice`` is one int64 in pinned memory, which then becomes 1 too.
    """
    result, valid = _as_indices("flag_indices", labels, -count if wraps else 0, count, ignore_label, ignored_as, out)
    _check_contiguous("flag_indices: record", record, torch.int64, labels.device, torch.Size([4]))
    _check("flag_indices: notice", notice, torch.int64, torch.device("cpu"))
    if labels.numel() == 0:
        return
    bits = labels.double().view(torch.int64) if labels.is_floating_point() else labels.long()
    first_bad = bits.flatten().index_select(0, valid.flatten().byte().argmin().view(1))
    found = torch.cat([*(record.new_full((1,), number) for number in (1, site, count)), first_bad])
    torch.where(valid.all() | (record[0] != 0), record, found, out=record)
    out.copy_(result.where(valid, 0))
    if not labels.is_meta:
        notice.copy_(record[:1].view_as(notice), non_blocking=True)


def _as_indices(
    name: str, labels: Tensor, least: int, count: int, ignore_label: int | None, ignored_as: int, out: Tensor
) -> tuple[Tensor, Tensor]:
    """The labels as int64, and which of them are good."""
    _require(not labels.is_complex(), f"{name}: labels have dtype {labels.dtype}, expected a real one")
    _require(count >= 0, f"{name}: count is {count}, expected 0 or more")
    _check_contiguous(f"{name}: out", out, torch.int64, labels.device, labels.shape)
    whole = labels.long()
    valid = (whole >= least) & (whole < count)
    result = whole
    if ignore_label is not None:
        ignored = whole == ignore_label
        valid |= ignored
        result = whole.masked_fill(ignored, ignored_as)
    if labels.is_floating_point():
        valid &= whole.to(labels.dtype) == labels
    return result, valid


def masked_places(mask: Tensor, out: Tensor) -> None:
    """Writes where the mask is 0. An additive mask is refused, since its zeros mean the opposite."""
    _require(not mask.is_complex(), f"masked_places: mask has dtype {mask.dtype}, expected a real one")
    _check_contiguous("masked_places: out", out, torch.bool, mask.device, mask.shape)
    if not mask.is_meta and (mask.float() <= ADDITIVE).any():
        raise ValueError(ADDITIVE_MASK)
    out.copy_(mask == 0)


def gemm(
    a: Tensor,
    b: Tensor,
    start: Tensor | None,
    flipped: int,
    out: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    slope: Tensor | None = None,
    low: float | None = None,
    high: float | None = None,
    depthwise: bool = False,
) -> None:
    """Overwrites ``out``, which may be ``start``, with ``a @ b * scale + shift + start``.

    Results up to 0 are then multiplied by ``slope``, and all are clamped from ``low`` to ``high``.

    ``a`` is (groups, rows..., depth...), and its last ``flipped`` depth axes run backwards. With ``depthwise`` it has a
    last axis more, which gives each column its own ``a``. ``b`` is (groups, depth..., columns) or, packed, (groups,
    panels, depth..., a panel's columns). ``start`` and ``out`` are (groups, rows..., columns), and the others (groups,
    columns).
    """
    depth_end = a.dim() - depthwise
    if b.dim() == depth_end - out.dim() + 4:
        b = b.movedim(1, -2).flatten(-2)[..., : out.shape[-1]]
    rows = a.flip(list(range(depth_end - flipped, depth_end))).flatten(out.dim() - 1, depth_end - 1)
    rows = rows.flatten(1, out.dim() - 2)
    result = torch.einsum("grkc,gkc->grc" if depthwise else "grk,gkc->grc", rows, b.flatten(1, -2))
    if scale is not None:
        result = result * scale[:, None]
    if shift is not None:
        result = result + shift[:, None]
    if start is not None:
        result = result + start.flatten(1, -2)
    if slope is not None:
        result = result.where(result > 0, result * slope[:, None])
    result = result.clamp(-math.inf if low is None else low, math.inf if high is None else high)
    out.copy_(result.view(out.shape))


def winograd(filters: Tensor, *product: Any) -> None:
    """``gemm`` for the 3x3 windows of a blob, which the kernel speeds up with what ``winograd_filters`` made of b."""
    gemm(*product)


def winograd_filters(b: Tensor, flipped: bool, out: Tensor) -> None:
    """From (1, inputs, 3, 3, columns) to the filters' values at 6x6 points: (panels, 36, inputs, a panel's columns)."""
    points = [0, 0.625, -0.625, 1.5, -1.5]  # as in csrc/cpu/winograd.cpp, followed by infinity
    scales = [math.prod(point - other for other in points if other != point) for point in points]
    rows = [[point**power / scale for power in range(3)] for point, scale in zip(points, scales, strict=True)]
    powers, (panels, _, inputs, width) = b.new_tensor([*rows, [0, 0, 1]]), out.shape
    values = torch.einsum("py,qx,iyxc->pqic", powers, powers, b[0].flip(1, 2) if flipped else b[0])
    values = torch.nn.functional.pad(values, (0, panels * width - b.shape[-1]))
    out.copy_(values.reshape(36, inputs, panels, width).movedim(2, 0))


def fused(
    code: Sequence[int],
    constants: Sequence[float],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    sums: Sequence[Tensor],
) -> None:
    """Runs element-wise instructions on tensors of one shape.

    Each of ``sums`` keeps only the last axis, or else has that shape with a 1 for one of the last two axes.
    """
    operands, formulas = [*inputs, *outputs], list(FORMULAS.values())
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in (*operands, *sums)) else torch.float32
    slots = {slot: tensor.to(dtype, copy=True) for slot, tensor in enumerate(inputs)}
    for slot, value in enumerate(constants, len(operands)):
        slots[slot] = torch.full((), value, dtype=dtype, device=operands[0].device).expand(operands[0].shape)
    for formula, result, *arguments in instructions(code):
        if formula == SUM:
            sums[result].copy_(slots[arguments[0]].sum_to_size(sums[result].shape))
        else:
            slots[result] = formulas[formula](*(slots[slot] for slot in arguments)).to(dtype)
    for slot, output in enumerate(outputs, len(inputs)):
        output.copy_(slots[slot])


def normalize_rows(bottom: Tensor, eps: float, out: Tensor, inverse_std: Tensor, mean: Tensor | None = None) -> None:
    """Gives the last axis a mean of 0 and a variance of 1. ``inverse_std`` and ``mean`` have one column."""
    bottom = bottom.double()  # squares leave float32's range
    centre = bottom[..., :1] + (bottom - bottom[..., :1]).mean(-1, keepdim=True)
    if mean is not None:
        mean.copy_(centre)
    inverse_std.copy_(((bottom - centre).square().mean(-1, keepdim=True) + eps).rsqrt())
    out.copy_((bottom - centre) * inverse_std)


def normalize_rows_backward(
    top_diff: Tensor, rows: Tensor, inverse_std: Tensor, out: Tensor, mean: Tensor | None = None
) -> None:
    """With ``mean``, ``rows`` is the bottom. Without it, it is the top."""
    top = rows if mean is None else (rows - mean) * inverse_std
    shift, slope = top_diff.mean(-1, keepdim=True), (top_diff * top).mean(-1, keepdim=True)
    out.copy_((top_diff - shift - top * slope) * inverse_std)


def mend_convolution_diff(
    top_diff: Tensor, weight: Tensor, stride: Sequence[int], pad: Sequence[int], dilation: Sequence[int], diff: Tensor
) -> None:
    """Has torch compute a convolution's bottom diff again if a weight is not finite.

    Our product pads the top's diff with zeros, and such a weight makes NaN of those.
    """
    if not weight.isfinite().all():
        window = stride, pad, dilation, False, [0] * len(pad), diff.shape[1] // weight.shape[1]
        diff.copy_(torch.ops.aten.convolution_backward(top_diff, diff, weight, None, *window, [True, False, False])[0])


def _window_parts(window: Sequence[int], bottom: Tensor, top: Tensor) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """For each place in the window, the part of the bottom there, and the part of the top whose windows have one."""

    def along(axis: int) -> Iterator[tuple[slice, slice]]:
        kernel, stride, pad = window[axis::2]
        for shift in range(-pad, kernel - pad):
            first = max(0, -(shift // stride))
            end = max(first, min(top.shape[2 + axis], (bottom.shape[2 + axis] - 1 - shift) // stride + 1))
            yield slice(first * stride + shift, end * stride + shift, stride), slice(first, end)

    for (rows, top_rows), (columns, top_columns) in itertools.product(along(0), along(1)):
        yield (slice(None), slice(None), rows, columns), (slice(None), slice(None), top_rows, top_columns)


def max_pool(bottom: Tensor, window: Sequence[int], out: Tensor, winners: Tensor | None) -> None:
    """``window`` is the height and width of the kernel, stride and pad.

    A float32 winner is its place in the window, and an int64 one its index in the plane.
    """
    out.fill_(torch.finfo(torch.float32).min)
    winners = torch.empty_like(out) if winners is None else winners
    winners.fill_(-1)
    indices = torch.arange(bottom.shape[2:].numel(), device=bottom.device).view(1, 1, *bottom.shape[2:])
    for place, (source, part) in enumerate(_window_parts(window, bottom, out)):
        values = bottom[source]
        wins = (winners[part] < 0) | (values > out[part]) | values.isnan()
        winners[part] = torch.where(wins, indices[source] if winners.dtype == torch.int64 else place, winners[part])
        out[part] = values.where(wins, out[part])


def max_pool_backward(top_diff: Tensor, winners: Tensor, window: Sequence[int], out: Tensor) -> None:
    out.zero_()
    if winners.dtype == torch.int64:
        diffs = top_diff.masked_fill(winners == -1, 0)
        out.view(*out.shape[:2], -1).scatter_add_(2, winners.masked_fill(winners == -1, 0).flatten(2), diffs.flatten(2))
        return
    for place, (source, part) in enumerate(_window_parts(window, out, top_diff)):
        out[source] += top_diff[part].masked_fill(winners[part] != place, 0)


# The hash of csrc/common/uniform_hash.h. torch has no unsigned arithmetic, but int64 products wrap to the same bits.
_LOW_32 = 2**32 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _fold64(bits: Tensor, shift: int) -> Tensor:
    return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))


def _mix64(bits: Tensor) -> Tensor:
    bits = _fold64(bits, 30) * _signed(0xBF58476D1CE4E5B9)
    bits = _fold64(bits, 27) * _signed(0x94D049BB133111EB)
    return _fold64(bits, 31)


def _mix32(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32
    return bits ^ (bits >> 16)


def uniform(key: Tensor, stream: int, out: Tensor) -> None:
    """Fills ``out`` with draws in [0, 1), bit for bit those of the native kernels."""
    _check("uniform: key", key, torch.int64, out.device)
    _check_contiguous("uniform: out", out, torch.float32, out.device, out.shape)
    stream_seed = _mix64(_mix64(key.reshape(1) + _signed(_GOLDEN)) + _signed(stream * _GOLDEN))
    for block, draws in enumerate(out.view(-1).split(2**32)):
        seed = _mix64(stream_seed + _signed(block * _GOLDEN))
        positions = torch.arange(len(draws), device=out.device)
        bits = _mix32(_mix32(positions ^ seed) + (seed >> 32))
        draws.copy_(bits >> 8).mul_(2.0**-24)
