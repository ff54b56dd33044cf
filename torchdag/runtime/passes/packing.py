"""Lay out steady weights as the product reads them, which it otherwise does piece by piece in every run."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from torchdag.kernels.panels import panel_width
from torchdag.runtime.passes.gemm import GEMM
from torchdag.runtime.trace.ir import Call, Item, Trace, copy_call
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.sizes import varies
from torchdag.runtime.trace.views import moved_axis, narrowed, new_view


def pack_weights(trace: Trace) -> None:
    items: list[Item] = []
    for item in trace.calls:
        items += _packed(item) if isinstance(item, Call) and _is_worth_packing(item, trace) else [item]
    trace.calls = items


def _is_worth_packing(call: Call, trace: Trace) -> bool:
    if call.op is not GEMM or call.args["b"].buffer not in trace.steady or call.args["flipped"]:
        return False
    b = call.args["b"]
    # A single row meets each weight once, wherever that lies. A narrow group's panel would be mostly zeros.
    is_narrow = b.shape[0] > 1 and b.shape[-1] < 4
    return not any(map(varies, (*b.shape, *b.strides))) and prod(call.args["out"].shape[1:-1]) != 1 and not is_narrow


def _packed(call: Call) -> list[Call]:
    a, b = call.args["a"], call.args["b"]
    if len(b.shape) > 3 and not call.args.get("depthwise"):  # with channels innermost, a window is read in memory order
        a = moved_axis(a, len(a.shape) - len(b.shape) + 2, len(a.shape) - 1)
        b = moved_axis(b, 1, len(b.shape) - 2)
    groups, *depth, columns = b.shape
    width = panel_width(columns)
    whole, rest = divmod(columns, width)
    packed = new_view((groups, whole + bool(rest), *depth, width), b.dtype, b.buffer.device)
    panels = b._replace(shape=packed.shape, strides=(b.strides[0], width * b.strides[-1], *b.strides[1:]))

    calls = [copy_call(narrowed(packed, 1, 0, whole), narrowed(panels, 1, 0, whole), call.origin)] if whole else []
    if rest:
        last, source = (narrowed(view, 1, whole, 1) for view in (packed, panels))
        shape = (groups, 1, *depth, rest)
        calls.append(Call(aten.zero_.default, {"self": last}, (), call.origin))
        calls.append(copy_call(last._replace(shape=shape), source._replace(shape=shape), call.origin))
    return [*calls, replace(call, args={**call.args, "a": a, "b": packed})]
