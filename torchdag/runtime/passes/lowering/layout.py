"""Store the results of convolutions and max poolings, and what is computed from them, with their channels last.

Recorded code saw torch's own strides. This pass moves the elements within a buffer, and changes each of the buffer's
views to match. Where it cannot, the rules that lower the calls copy from one layout to the other.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import torch

from torchdag.runtime.passes.batching import is_elementwise
from torchdag.runtime.passes.lowering.convolution import is_convolution
from torchdag.runtime.passes.lowering.pooling import is_max_pooling
from torchdag.runtime.trace.ir import Buffer, Call, Saved, Trace, View, all_calls, map_calls, map_views, views_in
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import is_channels_last

# Some of ATen's kernels silently assume contiguous tensors. Element-wise ops and these are known to take any strides.
_POOLING_BACKWARDS = {aten.avg_pool2d_backward, aten.max_pool2d_with_indices_backward}
_KEEP_LAYOUT = {
    *(aten.convolution, aten.convolution_backward, aten.native_batch_norm, aten.native_batch_norm_backward),
    *(aten.avg_pool2d, aten.max_pool2d_with_indices, *_POOLING_BACKWARDS),
    *(aten.cat, aten.constant_pad_nd, aten.upsample_bilinear2d, aten.upsample_nearest2d),
}
_REDUCTIONS = {aten.sum, aten.mean, aten.amax}


class _Layout(NamedTuple):
    """Moves a buffer's element from (n * channels + c) * plane + p to (n * plane + p) * channels + c."""

    channels: int
    plane: int

    def moved(self, index: int) -> int:
        if index == 0:
            return 0
        item, within = divmod(index, self.channels * self.plane)
        channel, pixel = divmod(within, self.plane)
        return (item * self.plane + pixel) * self.channels + channel

    def can_express(self, view: View) -> bool:
        """Whether strides still describe the view: no step may carry over into the next channel or the next item."""
        steps = [(1, view.offset), *((clock.count - 1, stride) for clock, stride in view.moves)]
        steps += [(size - 1, stride) for size, stride in zip(view.shape, view.strides, strict=True)]
        last_channel = sum(count * (stride // self.plane % self.channels) for count, stride in steps)
        last_pixel = sum(count * (stride % self.plane) for count, stride in steps)
        return last_channel < self.channels and last_pixel < self.plane

    def express(self, view: View) -> View:
        strides = [self.moved(stride) for stride in view.strides]
        for axis in range(2, len(strides)):
            if view.shape[axis] == 1:  # torch tells the layout by these strides too
                strides[axis] = view.strides[axis] * self.channels
        moves = tuple((clock, self.moved(stride)) for clock, stride in view.moves)
        return view._replace(offset=self.moved(view.offset), strides=tuple(strides), moves=moves)


def channels_last(trace: Trace) -> None:
    calls = list(all_calls(trace.calls))
    if not any(is_convolution(call) or is_max_pooling(call) for call in calls):
        return
    movable = _movable_buffers(trace, calls)
    layouts: dict[Buffer, _Layout] = {}

    express = cache(_Layout.express)

    def change(view: View) -> View:
        return express(layouts[view.buffer], view) if view.buffer in layouts else view

    for call in calls:
        follows = _keeps_layout(call) and any(is_channels_last(change(view)) for view in call.reads)
        if follows or is_convolution(call) or is_max_pooling(call):
            for blob in _blobs_made(call):
                if blob.buffer in movable and (layout := _layout_for(blob, movable[blob.buffer])):
                    layouts.setdefault(blob.buffer, layout)

    trace.calls = map_calls(lambda call: [call.with_views(change)], trace.calls)
    trace.kept = {name: map_views(change, value) for name, value in trace.kept.items()}


def _keeps_layout(call: Call) -> bool:
    return is_elementwise(call) or call.op.overloadpacket in _KEEP_LAYOUT


def _blobs_made(call: Call) -> list[View]:
    """The views that get the call's layout. A pooling's backward takes its layout from a bottom that it never reads."""
    if call.op.overloadpacket in _POOLING_BACKWARDS:
        return [call.args["self"], *call.writes]
    if call.op is aten.convolution_backward.default:
        return list(views_in(call.results[:1]))  # not the weights' gradient
    return call.writes


def _movable_buffers(trace: Trace, calls: list[Call]) -> dict[Buffer, set[View]]:
    """All the views of each buffer whose layout nothing counts on."""
    views: dict[Buffer, set[View]] = defaultdict(set)
    fixed = {view.buffer for view in trace.returned}
    for call in calls:
        takes_any_strides = _keeps_layout(call) or call.op.overloadpacket in _REDUCTIONS
        for view in (*call.reads, *call.writes):
            views[view.buffer].add(view)
            if not takes_any_strides:
                fixed.add(view.buffer)
    for value in trace.kept.values():
        for view in views_in(value):
            views[view.buffer].add(view)
            if isinstance(value, Saved) and view.buffer.exposed:
                fixed.add(view.buffer)
    return {
        buffer: found
        for buffer, found in views.items()
        if buffer not in fixed and not buffer.given and buffer.device == torch.device("cpu")
    }


def _layout_for(blob: View, views: set[View]) -> _Layout | None:
    """The layout that puts the blob's channels side by side, if it suits all the views of the blob's buffer."""
    if len(blob.shape) < 3 or not 1 < blob.strides[1] < blob.strides[0]:
        return None
    layout = _Layout(blob.strides[0] // blob.strides[1], blob.strides[1])
    if blob.buffer.size % (layout.channels * layout.plane * blob.dtype.itemsize):
        return None
    return layout if all(view.dtype == blob.dtype and layout.can_express(view) for view in views) else None
