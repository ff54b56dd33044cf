"""On a GPU, have each check of values set the scope's error flag, so that it neither waits nor ends the process.

Our own checks would wait for the device in order to raise. Those in torch's kernels are asserts, after which a GPU
cannot be used any more. So the indices for such a kernel are checked first, and a bad one becomes 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.kernels.twins.labels import ADDITIVE, ADDITIVE_MASK
from torchdag.runtime.error_flag import Site, site_number
from torchdag.runtime.passes.lowering.rules import record
from torchdag.runtime.trace.ir import NO_ORIGIN, Buffer, Call, Item, Loop, Origin, Trace, View, all_calls
from torchdag.runtime.trace.schemas import aten, describe_op
from torchdag.runtime.trace.views import broadcast, new_view

FLAG_INDICES = torch.ops.torchdag.flag_indices.default
_INDICES, _MASKED_PLACES = torch.ops.torchdag.indices.default, torch.ops.torchdag.masked_places.default
_ALONG_AN_AXIS = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
}
_STAY_IN_RANGE = (aten.clamp_min.default, aten.copy_.default)


class _Range(NamedTuple):
    """The values that are good as indices."""

    size: int
    wraps: bool = False  # they may count from the end
    ignored: int | None = None


def defer_checks(trace: Trace) -> None:
    if trace.error_flag is not None:
        trace.calls = _Deferral(*trace.error_flag).rewrite(trace.calls)
        if trace.returns_unchecked and has_checks(trace):
            trace.calls += _spoil_results(trace, trace.error_flag[0])


def has_checks(trace: Trace) -> bool:
    return trace.error_flag is not None and any(call.op is FLAG_INDICES for call in all_calls(trace.calls))


def can_be_spoiled(view: View) -> bool:
    """Whether the dtype has a value that nobody would take for a result."""
    return view.dtype.is_signed


def _spoil_results(trace: Trace, error_record: View) -> Iterator[Call]:
    """The caller may use the results before the error is raised, so after a failed check they are all NaN."""
    has_failed = View(error_record.buffer, torch.bool, 0, (), ())
    for view in (*trace.returned, *trace.kept.values()):
        if isinstance(view, View) and can_be_spoiled(view) and not view.buffer.given:
            value = math.nan if view.dtype.is_floating_point or view.dtype.is_complex else torch.iinfo(view.dtype).min
            yield Call(aten.masked_fill_.Scalar, {"self": view, "mask": has_failed, "value": value}, (), NO_ORIGIN)


def _as_chances(values: Tensor) -> tuple[Tensor, Tensor]:
    """The values with 0 for those that are no chances, and where those are."""
    is_bad = values.clamp(0, 1) != values
    return values.masked_fill(is_bad, 0), is_bad


class _Deferral:
    def __init__(self, error_record: View, notice: View) -> None:
        self._record, self._notice, self._device = error_record, notice, error_record.buffer.device
        self._in_range: set[Buffer] = set()  # what our own layers have checked

    def rewrite(self, items: list[Item]) -> list[Item]:
        result: list[Item] = []
        checked: dict[tuple[View, _Range], View] = {}  # a forward and its backward share one check
        for item in items:
            if isinstance(item, Loop):
                result.append(replace(item, calls=self.rewrite(item.calls)))
            elif all(view.buffer.device == self._device for view in item.reads):
                result += self._deferred(item, checked)
            else:
                result.append(item)
            written = {view.buffer for view in item.writes}
            for key in [key for key in checked if key[0].buffer in written]:
                del checked[key]
        return result

    def _deferred(self, call: Call, checked: dict[tuple[View, _Range], View]) -> list[Call]:
        args, origin = call.args, call.origin
        if call.op is _INDICES:
            self._in_range.add(args["out"].buffer)
            good = _Range(args["count"], ignored=args["ignore_label"])
            return [self._check(origin, args["labels"], good, args["out"], ignored_as=-1)]
        if call.op is _MASKED_PLACES:
            is_low = new_view(args["mask"].shape, torch.bool, self._device)
            return [
                Call(aten.le.Scalar, {"self": args["mask"], "other": ADDITIVE}, (is_low,), origin),
                self._require_zeros(origin, is_low, ADDITIVE_MASK),
                Call(aten.eq.Scalar, {"self": args["mask"], "other": 0}, (args["out"],), origin),
            ]
        if call.op.overloadpacket is aten._assert_async:
            is_false = new_view(args["self"].shape, torch.bool, self._device)
            return [
                Call(aten.logical_not.default, {"self": args["self"]}, (is_false,), origin),
                self._require_zeros(origin, is_false, args.get("assert_msg", "An assertion failed.")),
            ]
        if call.op.overloadpacket is aten._linalg_check_errors:
            problem = f"{args['api_name']} failed on its matrix, which may be singular or not positive-definite."
            return [self._require_zeros(origin, args["info"], problem)]
        if call.op is aten.binary_cross_entropy.default:
            return self._with_checked_chances(call)
        if call.op in _STAY_IN_RANGE and self._in_range.issuperset(view.buffer for view in call.reads):
            self._in_range.update(view.buffer for view in call.writes)
        return self._with_checked_indices(call, checked)

    def _with_checked_chances(self, call: Call) -> list[Call]:
        """For binary_cross_entropy, which asserts that its input and its target lie between 0 and 1."""
        checks, args = list[Call](), dict(call.args)
        for name, called in ("self", "input"), ("target", "target"):
            calls, (args[name], is_bad) = record(_as_chances, [args[name]], call.origin)
            problem = f"all elements of {called} should be between 0 and 1."
            checks += [*calls, self._require_zeros(call.origin, is_bad, problem)]
        return [*checks, replace(call, args=args)]

    def _with_checked_indices(self, call: Call, checked: dict[tuple[View, _Range], View]) -> list[Call]:
        checks: list[Call] = []

        def safe(index: View | None, good: _Range) -> View | None:
            if index is None or index.buffer in self._in_range or index.dtype not in (torch.int32, torch.int64):
                return index
            if (index, good) not in checked:
                shape = tuple(
                    size if stride else min(size, 1) for size, stride in zip(index.shape, index.strides, strict=True)
                )
                out = new_view(shape, torch.int64, self._device)
                checks.append(self._check(call.origin, index._replace(shape=shape), good, out, good.ignored or 0))
                checked[index, good] = broadcast(out, index.shape)
            return checked[index, good]

        name, args = describe_op(call.op).name.removesuffix("_"), dict[str, Any](call.args)
        if name in _ALONG_AN_AXIS:
            shape = args["self"].shape or (1,)
            args["index"] = safe(args["index"], _Range(shape[args["dim"]], wraps=name == "index_fill"))
        elif name in ("take", "put"):
            args["index"] = safe(args["index"], _Range(math.prod(args["self"].shape), wraps=True))
        elif name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
            args["indices"] = safe(args["indices"], _Range(args["weight"].shape[0]))
        elif name in ("max_unpool2d", "max_unpool3d"):
            args["indices"] = safe(args["indices"], _Range(math.prod(args["output_size"])))
        elif name == "multi_margin_loss":
            args["target"] = safe(args["target"], _Range((args["self"].shape or (1,))[-1]))
        elif name.startswith("nll_loss"):
            classes = args["self"].shape[:2][-1]
            args["target"] = safe(args["target"], _Range(classes, ignored=args["ignore_index"]))
        elif name in ("index", "index_put", "_index_put_impl"):
            sizes = zip(args["indices"], args["self"].shape, strict=False)
            args["indices"] = [safe(index, _Range(size, wraps=True)) for index, size in sizes]
        else:
            return [call]
        return [*checks, replace(call, args=args)]

    def _require_zeros(self, origin: Origin, values: View, problem: str) -> Call:
        """Of all indices, only 0 is in the range of a size of one."""
        unused = new_view(values.shape, torch.int64, self._device)
        return self._check(origin, values, _Range(1), unused, problem=problem)

    def _check(
        self, origin: Origin, labels: View, good: _Range, out: View, ignored_as: int = 0, problem: str = ""
    ) -> Call:
        site = Site(origin.kind, origin.name, origin.type, origin.labels, labels.dtype, good.wraps, problem)
        args = {
            "labels": labels,
            "count": good.size,
            "wraps": good.wraps,
            "ignore_label": good.ignored,
            "ignored_as": ignored_as,
            "site": site_number(site),
            "out": out,
            "record": self._record,
            "notice": self._notice,
        }
        return Call(FLAG_INDICES, args, (), origin)
