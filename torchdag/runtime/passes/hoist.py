"""Move work out of loops: once if it is the same in every frame, or for all frames at once.

A loop's calls are sorted into stages. Even stages are batched over the frames, and each odd one remains a loop. So
input projections come before the recurrence, and weight gradients and output heads after it, each as one product.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from torchdag.runtime.passes.batching import batched, is_accumulation, is_elementwise
from torchdag.runtime.passes.fusion.expressions import as_assignment
from torchdag.runtime.trace.host import HOST
from torchdag.runtime.trace.ir import Buffer, Call, Clock, Item, Loop, Trace, View, all_calls
from torchdag.runtime.trace.sizes import varies
from torchdag.runtime.trace.views import in_own_frame, step_of

LEAST_MATRIX = 512  # elements; for fewer, the cost of a call in every frame outweighs that of the memory


def hoist_from_loops(trace: Trace) -> None:
    trace.calls = _hoist_all(trace.calls)


def _hoist_all(items: list[Item]) -> list[Item]:
    result: list[Item] = []
    for item in items:
        if isinstance(item, Loop):
            item = replace(item, calls=_hoist_all(item.calls))
        if isinstance(item, Loop) and item.batchable:
            result += _distribute(item)
        else:
            result.append(item)
    return result


def _distribute(loop: Loop) -> list[Item]:
    clock = loop.clock
    local = _local_buffers(loop)
    result, items = _take_invariants(loop, local)
    before, pinned = _dependencies(items, clock, local)
    cyclic = _cyclic(before)

    def widen(view: View) -> View:
        return in_own_frame(view, clock) if view.buffer in local else view

    staying = cyclic | pinned | {index for index, item in enumerate(items) if _works_on_matrices(item)}
    batches = [
        None if isinstance(item, Loop) or index in staying else batched(item.with_views(widen), clock)
        for index, item in enumerate(items)
    ]
    stages = _stages(items, before, batches)

    # A buffer needs room for all frames unless it stays within one loop.
    seen = defaultdict(set)
    for item, stage in zip(items, stages, strict=True):
        for view in (*item.reads, *item.writes):
            seen[view.buffer].add(stage)
    local = {buffer for buffer in local if len(seen[buffer]) > 1 or any(stage % 2 == 0 for stage in seen[buffer])}
    for stage in sorted(set(stages)):
        members = [index for index in range(len(items)) if stages[index] == stage]
        if stage % 2:
            result.append(replace(loop, calls=[items[index].with_views(widen) for index in members], batchable=False))
        else:
            result += [call for index in members for call in batches[index] or ()]
    for buffer in local:
        buffer.size *= clock.count
    return result


def _works_on_matrices(item: Item) -> bool:
    """Whether the call fuses, and has a matrix for each row. One frame of those stays in the cache, but not all."""
    if isinstance(item, Loop) or not any(len(view.shape) > 2 for view in (*item.reads, *item.writes)):
        return False
    assignment = as_assignment(item)
    if assignment is None or assignment.target.buffer.device.type != "cpu" or len(assignment.shape) < 3:
        return False
    size = assignment.shape[-2] * assignment.shape[-1]
    return not varies(size) and size >= LEAST_MATRIX


def _local_buffers(loop: Loop) -> set[Buffer]:
    """The buffers that each frame writes anew before it reads them."""
    is_local: dict[Buffer, bool] = {}
    for call in all_calls(loop.calls):
        for view in call.reads:
            is_local.setdefault(view.buffer, False)
        for view in call.writes:
            is_local.setdefault(view.buffer, not (view.buffer.given or step_of(view, loop.clock)))
    return {buffer for buffer, local in is_local.items() if local}


def _take_invariants(loop: Loop, local: set[Buffer]) -> tuple[list[Item], list[Item]]:
    """The items that give the same in every frame, and the others. The former's results are taken from `local`."""
    writers = Counter(buffer for item in loop.calls for buffer in {view.buffer for view in item.writes})
    invariants, others = [], []
    for item in loop.calls:
        written = {view.buffer for view in item.writes}
        if (
            all(call.op is not HOST for call in all_calls([item]))
            and all(buffer in local and writers[buffer] == 1 for buffer in written)
            and not any(
                step_of(view, loop.clock) or (writers[view.buffer] and view.buffer not in written)
                for view in item.reads
            )
        ):
            invariants.append(item)
            writers.subtract(written)
            local -= written
        else:
            others.append(item)
    return invariants, others


def _dependencies(items: list[Item], clock: Clock, local: set[Buffer]) -> tuple[list[set[int]], set[int]]:
    """For each item, those that must not be in a later stage; and the items that must run frame by frame."""
    users, writers = defaultdict(list), defaultdict(list)
    fixed = set()
    for index, item in enumerate(items):
        for buffer in {view.buffer for view in (*item.reads, *item.writes)}:
            users[buffer].append(index)
        for view in item.writes:
            writers[view.buffer].append(index)
            if view.buffer not in local and not step_of(view, clock):
                fixed.add(view.buffer)

    before: list[set[int]] = [set() for _ in items]
    # Python code may share what no buffer shows, such as torch's generator. So its calls keep their order.
    pinned = {index for index, item in enumerate(items) if any(call.op is HOST for call in all_calls([item]))}
    for index in pinned:
        before[index].update(pinned)
    for buffer, written_by in writers.items():
        if buffer in fixed:
            # Sums, such as parameters' diffs, may be added up in any order.
            if not all(
                isinstance(item := items[user], Call) and is_accumulation(item, buffer) for user in users[buffer]
            ):
                pinned.update(users[buffer])
                for user in users[buffer]:
                    before[user].update(users[buffer])
            continue
        is_carried = any(view.buffer is buffer and step_of(view, clock) for view in items[written_by[0]].writes)
        for user in users[buffer]:
            if is_carried and buffer.assembled:  # the next frame reads it
                if any(view.buffer is buffer for view in items[user].reads):
                    before[user].update(written_by)
            else:
                conflicts = users[buffer] if user in written_by else written_by
                before[user].update(other for other in conflicts if other < user)
    return before, pinned


def _cyclic(before: list[set[int]]) -> set[int]:
    """The items that depend on their own results in an earlier frame."""
    ancestors = [0] * len(before)  # as bits
    settled = False
    while not settled:
        settled = True
        for index, earlier in enumerate(before):
            bits = ancestors[index]
            for other in earlier:
                bits |= ancestors[other] | 1 << other
            settled &= bits == ancestors[index]
            ancestors[index] = bits
    return {index for index, bits in enumerate(ancestors) if bits >> index & 1}


def _stages(items: list[Item], before: list[set[int]], batches: list[list[Call] | None]) -> list[int]:
    """Each item's earliest stage. Element-wise work stays with its inputs, which then need not be stacked."""
    stages = [0] * len(items)
    settled = False
    while not settled:
        settled = True
        for index, item in enumerate(items):
            stage = 0
            for other in before[index]:
                # What a later item wrote in the frame before must be complete, if that item is batched.
                must_finish = other > index and batches[other] and stages[other] % 2 == 0
                stage = max(stage, stages[other] + 1 if must_finish else stages[other])
            if batches[index] is None:
                stage |= 1
            elif not (isinstance(item, Call) and is_elementwise(item)):
                stage += stage % 2
            settled &= stage == stages[index]
            stages[index] = stage
    return stages
