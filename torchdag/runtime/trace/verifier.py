"""What every trace must satisfy, after recording and after each pass."""

from collections.abc import Iterator, Sequence

from torchdag.runtime.trace.ir import Buffer, Call, Clock, Item, Loop, Trace, View, views_in
from torchdag.runtime.trace.schemas import schema_of, takes_a_shape
from torchdag.runtime.trace.views import byte_range, is_contiguous, is_whole


def verify_trace(trace: Trace) -> list[str]:
    """A sentence for each fault. A sound trace has none."""
    written = set(trace.given)
    faults = list(_item_faults(trace.calls, [], written, set(trace.given)))
    for ref, value in trace.kept.items():
        for view in views_in(value):
            faults += [f"The kept {ref} {fault}." for fault in _view_faults(view, [], written)]
    others = {*trace.given, *trace.kept_buffers()}
    for index, view in enumerate(trace.returned):
        faults += [f"Returned value {index} {fault}." for fault in _view_faults(view, [], written)]
        if view.buffer in others or (view.buffer.size and not (is_whole(view) and is_contiguous(view))):
            faults.append(f"Returned value {index} does not have a contiguous buffer to itself.")
        others.add(view.buffer)
    return faults


def _item_faults(items: Sequence[Item], clocks: list[Clock], written: set[Buffer], given: set[Buffer]) -> Iterator[str]:
    """`clocks` are those of the loops around the items. Adds the buffers that the items write to `written`."""
    for item in items:
        if isinstance(item, Loop):
            if item.clock.count < 1 or item.clock in clocks:
                yield "A loop has no frames, or has the clock of a loop around it."
            yield from _item_faults(item.calls, [*clocks, item.clock], written, given)
        else:
            yield from (f"{item.origin}: {item.op} {fault}." for fault in _call_faults(item, clocks, written, given))


def _call_faults(call: Call, clocks: list[Clock], written: set[Buffer], given: set[Buffer]) -> Iterator[str]:
    parameters = schema_of(call.op).arguments
    required = {parameter.name for parameter in parameters if not parameter.has_default_value()}
    if not required <= call.args.keys() <= {parameter.name for parameter in parameters}:
        yield f"has the arguments {list(call.args)}, which do not fit its schema"
    for view in call.reads:
        # A call may fill a new buffer part by part, as `index_put_` does.
        is_shape = view is call.args.get("self") and takes_a_shape(call.op)
        needs_values = view not in call.updated and not is_shape
        for fault in _view_faults(view, clocks, written if needs_values else None):
            yield f"reads a view that {fault}"
    for view in call.writes:
        yield from (f"writes a view that {fault}" for fault in _view_faults(view, clocks, None))
        written.add(view.buffer)
    if any(view and view.buffer in given for view in call.results):
        yield "has a new result in a given buffer"


def _view_faults(view: View, clocks: list[Clock], written: set[Buffer] | None) -> Iterator[str]:
    """With `written`, the view's buffer must be among those."""
    if len(view.shape) != len(view.strides) or min((view.offset, *view.shape, *view.strides)) < 0:
        yield f"has the shape {view.shape}, the strides {view.strides} and the offset {view.offset}"
    elif 0 not in view.shape:
        if (end := byte_range(view)[1]) > view.buffer.size:
            yield f"ends at byte {end} of a buffer of {view.buffer.size}"
        if any(clock not in clocks for clock, _ in view.moves):
            yield "moves with a loop that it is not in"
        if view.buffer.given and written is not None and view.buffer not in written:
            yield "is not among what a run is given"
        elif written is not None and view.buffer not in written:
            yield "nothing has written"
