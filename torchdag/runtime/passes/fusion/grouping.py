"""Gather element-wise calls of one shape, and their sums, into single passes over memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from torchdag import kernels
from torchdag.kernels.codegen import Form
from torchdag.kernels.extension import can_fuse, has_kernels
from torchdag.runtime.passes.fusion.codegen import fused_call
from torchdag.runtime.passes.fusion.expressions import Assignment, as_assignment
from torchdag.runtime.trace.ir import Buffer, Call, Item, Loop, Trace, View
from torchdag.runtime.trace.views import disjoint

REACH = 32  # how many calls may lie between two that are fused
MOST_CALLS, MOST_OPERANDS = 64, 40
MOST_FULL_GROUPS = 2  # that a call looks past. The parts of a wide Slice fill one after the other
SPLIT = torch.ops.torchdag.split_backward.default

Touched = dict[Buffer, set[View]]


class _Node:
    """A group of calls that become one, or an item that stays as it is."""

    def __init__(self, item: Item, assignment: Assignment | None = None) -> None:
        self.items = [item]
        self.assignments = [assignment] if assignment else []
        self.inner: list[_Node] = []  # of a loop
        self.reads = _by_buffer(assignment.reads if assignment else item.reads)
        self.writes = _by_buffer([assignment.target] if assignment else item.writes)
        self.buffers = {*self.reads, *self.writes}
        self.order = assignment.order if assignment else ()
        self.kind = None
        if assignment and isinstance(item, Call):
            self.kind = assignment.shape, assignment.dtype, assignment.target.buffer.device, item.origin.kind

    def shared(self, other: _Node) -> Iterator[tuple[View, View]]:
        """The pairs of views that may share memory, of which at least one is written."""
        for buffer in self.buffers & other.buffers:
            for first, second in ((self.writes, other.reads), (self.writes, other.writes), (self.reads, other.writes)):
                for one in first.get(buffer, ()):
                    yield from ((one, two) for two in second.get(buffer, ()) if one == two or not disjoint(one, two))

    def commutes(self, other: _Node) -> bool:
        return self.buffers.isdisjoint(other.buffers) or not any(self.shared(other))

    def can_take(self, later: _Node) -> bool:
        """Whether the later node can join: each element must depend only on the same element of what is written."""
        return (
            self.kind == later.kind
            and not self.buffers.isdisjoint(later.buffers)
            and (not self.order or not later.order or self.order == later.order)
            and self.has_room_for(later)
            and all(one == two and one.shape == self.assignments[0].shape for one, two in self.shared(later))
        )

    def has_room_for(self, later: _Node) -> bool:
        calls = len(self.items) + len(later.items)
        return calls <= MOST_CALLS and len(self.operands() | later.operands()) <= MOST_OPERANDS

    def operands(self) -> set[View]:
        return set().union(*self.reads.values(), *self.writes.values())

    def take(self, later: _Node) -> None:
        self.items += later.items
        self.assignments += later.assignments
        self.buffers |= later.buffers
        self.order = self.order or later.order
        for mine, theirs in ((self.reads, later.reads), (self.writes, later.writes)):
            for buffer, views in theirs.items():
                mine.setdefault(buffer, set()).update(views)


def _by_buffer(views: Iterable[View]) -> Touched:
    touched: Touched = {}
    for view in views:
        touched.setdefault(view.buffer, set()).add(view)
    return touched


def fuse_elementwise(trace: Trace) -> None:
    users = Counter({*trace.given, *trace.lasting_buffers()})
    trace.calls = _emit(_gather(trace.calls, users), users)


def _gather(items: list[Item], users: Counter[Buffer]) -> list[_Node]:
    """The items as nodes. `users` counts the nodes that touch each buffer."""
    nodes: list[_Node] = []
    for item in items:
        node = _Node(item, as_assignment(item) if isinstance(item, Call) and _may_move(item) else None)
        nodes.append(node)
        if isinstance(item, Loop):
            node.inner = _gather(item.calls, users)
        position: int | None = len(nodes) - 1
        while node.kind and position is not None:  # a call may be the link between several groups
            position = _join_earlier(nodes, position)
    for node in nodes:
        if not node.inner:
            users.update(node.buffers)
    return nodes


def _may_move(call: Call) -> bool:
    """Whether the call may join a group. On a GPU, torch's sums are the faster ones."""
    if call.origin.chains or not call.writes:
        return False
    device = call.writes[0].buffer.device
    is_sum = call.op.overloadpacket in (torch.ops.aten.sum, torch.ops.aten.mean)
    return can_fuse(device) and (device.type == "cpu" or not is_sum)


def _join_earlier(nodes: list[_Node], position: int) -> int | None:
    """Move the node up to a group, or else that group down to the node. Returns where they then are."""
    node, can_rise, full_groups = nodes[position], True, 0
    for index in range(position - 1, max(position - REACH, -1), -1):
        group = nodes[index]
        if group.buffers.isdisjoint(node.buffers):
            continue
        if group.can_take(node) and (can_rise or all(map(group.commutes, nodes[index + 1 : position]))):
            group.take(node)
            nodes[position] = group
            del nodes[position if can_rise else index]
            return index if can_rise else position - 1
        full_groups += group.kind == node.kind and not group.has_room_for(node)
        if full_groups > MOST_FULL_GROUPS:
            break
        can_rise = can_rise and node.commutes(group)
    return None


def _emit(nodes: list[_Node], users: Counter[Buffer]) -> list[Item]:
    items: list[Item] = []
    for node in nodes:
        first = node.items[0]
        if isinstance(first, Loop):
            items.append(replace(first, calls=_emit(node.inner, users)))
        elif not node.kind or (len(node.items) == 1 and _is_as_fast_alone(first)):
            items.append(first)
        else:
            private = {buffer for buffer in node.writes if users[buffer] == 1}
            if call := fused_call(node.assignments, private, first.origin):
                items += [call] if node.kind[2].type == "cpu" or _compiles(**call.args) else node.items
    return items


def _is_as_fast_alone(call: Call) -> bool:
    """On the CPU, the fused kernel is quicker to call than torch's even for one op."""
    device = call.writes[0].buffer.device
    return has_kernels(device) if call.op is SPLIT else device.type != "cpu"


def _compiles(code: list[int], constants: list[float], inputs: list[View], outputs: list[View], sums: object) -> bool:
    dtypes = [view.dtype for view in (*inputs, *outputs)]
    form = Form(
        is_double=torch.float64 in dtypes,
        is_huge=False,  # that kernel is compiled when a tensor first needs it
        axes=len(outputs[0].shape),
        inputs=len(inputs),
        constants=len(constants),
        are_bool=tuple(dtype == torch.bool for dtype in dtypes),
        code=tuple(code),
    )
    return kernels.compiles(form, outputs[0].buffer.device)
