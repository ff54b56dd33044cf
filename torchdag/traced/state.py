"""Refuse a model whose calls depend on each other through Python. A net would repeat its first call for ever."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from torchdag.runtime.trace.hidden_state import find_state
from torchdag.runtime.trace.surroundings import Surroundings
from torchdag.runtime.tracer.body import Value, make_body
from torchdag.runtime.tracer.places import refuse
from torchdag.runtime.tracer.tracer import Tracer


def run_refusing_state(
    tracer: Tracer,
    before: Surroundings,
    call: Callable[[Sequence[Tensor]], dict[str, Tensor]],
    inputs: Sequence[Tensor],
) -> dict[str, Tensor]:
    """The results of one call. If that changes the code's surroundings, further calls show whether it matters."""
    values = [*map(tracer.value, inputs)]
    results = call(inputs)
    if not before.changed():
        return results

    def call_again() -> set[Value]:
        """What its results need besides the inputs, which are new ones."""
        with tracer.rehearsal(), tracer.inner_body() as operations:
            others = [tracer.new_value(tracer.examples[value]) for value in values]
            tracer.frozen.update(others)
            outputs = [*map(tracer.value, call([*map(tracer.tensor, others)]).values())]
        return set(make_body(others, operations, outputs).captured)

    after = before.anew()
    modules = [it for it in after.objects.values() if issubclass(type(it), nn.Module)]
    old = before.objects.keys() | {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
    kept = {
        key: tracer.value(it) for key, it in after.objects.items() if issubclass(type(it), Tensor) and key not in old
    }
    read, still_there = call_again(), after.anew().objects
    if state := find_state(after, call_again):
        refuse(
            f"The code {state}, which a net would not repeat. Draw with torch.rand, and keep a counter in a buffer; "
            "then choose with torch.where."
        )
    # A cache is no state: it is made once, and from neither inputs nor draws.
    for key, value in kept.items():
        if value in read and (key not in still_there or tracer.depends_on(value, values) or tracer.is_drawn(value)):
            refuse(
                "The code keeps this in an attribute or a variable for its next call, which a net would not do. "
                "Register it with register_buffer, pass it in and out, or reset it at the start of the call.",
                tracer.place_of(value),
            )
    return results
