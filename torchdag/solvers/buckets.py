"""Sums the diffs over the ranks, a stretch of the flat buffer at a time, while backward goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from torchdag.blobs import ParamBlock
from torchdag.dense import plain_tensors
from torchdag.graph.parameters import Parameter
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.params import Binding
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.host import call_on_host
from torchdag.solvers.process_group import ProcessGroup
from torchdag.solvers.update import diff_refs

BUCKET_BYTES = 4 << 20  # a bucket closes at this size: enough to fill a link, and few enough to start early


@dataclass
class _Bucket:
    block: ParamBlock
    start: int
    end: int
    parameters: list[Parameter]


def _fill(parameters: Sequence[Parameter], binding: Binding) -> list[_Bucket]:
    """The buckets, from the last layers on, since backward is done with those first."""
    buckets: list[_Bucket] = []
    for parameter in reversed(parameters):
        blob = binding.blobs[parameter]
        block, end = blob.block, blob.offset + math.prod(blob.shape)
        last = buckets[-1] if buckets else None
        adjoins = last and last.block is block and last.start == block.aligned(end)
        if last and adjoins and (last.end - last.start) * block.make_diff().element_size() < BUCKET_BYTES:
            last.start = blob.offset
            last.parameters.append(parameter)
        else:
            buckets.append(_Bucket(block, blob.offset, end, [parameter]))
    return buckets


class Reducer:
    """Adds the ops that sum the diffs of the parameters."""

    def __init__(self, group: ProcessGroup, parameters: Sequence[Parameter], binding: Binding) -> None:
        self._group = group
        buckets = _fill(parameters, binding)
        self._diffs = [diff_refs(bucket.parameters) for bucket in buckets]
        with plain_tensors():
            self._stretches = [bucket.block.make_diff()[bucket.start : bucket.end] for bucket in buckets]
        self._sums: list[Any] = []

    def woven_into(self, ops: Sequence[Op]) -> list[Op]:
        """The ops with the sums: a bucket's starts after the last op that adds to it, and all end after the last op."""
        last_updates = {ref: position for position, op in enumerate(ops, 1) for ref in op.updates}
        groups: list[list[Op]] = [[], *([op] for op in ops)]
        position = 0
        for index, diffs in enumerate(self._diffs):
            # The ranks must start their sums in one order. Claiming a diff of the bucket before ensures that.
            earlier = self._diffs[index - 1][:1] if index else ()
            position = max(position, *(last_updates.get(ref, 0) for ref in diffs))
            groups[position].append(_host_op(f"bucket {index}", partial(self._start, index), diffs + earlier))
        everything = tuple(ref for diffs in self._diffs for ref in diffs)
        return [*(op for group in groups for op in group), _host_op("wait", self._finish, everything)]

    def _start(self, index: int) -> None:
        if index == 0:
            self._sums = []
        self._sums.append(self._group.start_sum(self._stretches[index]))

    def _finish(self) -> None:
        self._group.finish(self._sums)


def _host_op(name: str, action: Callable[[], None], diffs: tuple[Ref, ...]) -> Op:
    def run(setting: Setting, *tensors: Tensor) -> list[Tensor]:
        if tensors:
            call_on_host(lambda inputs, outputs: action(), [], tensors)
        return []

    return Op("update", name, "AllReduce", run, updates=diffs)
