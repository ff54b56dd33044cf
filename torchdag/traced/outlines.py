"""A traced body as layers and blobs with names, for a net's table and picture."""

from collections.abc import Sequence

import torch

from torchdag.graph.filtering import unique_names
from torchdag.layers.composite import Operator, Outline
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.body import Body, Value, make_body, values_in
from torchdag.runtime.tracer.capture import Captured


def outline_of(captured: Captured, names: Sequence[str], active: set[Value]) -> Outline:
    """`names` are those of the bottoms. A parameter, even transposed, counts as a part of the op that reads it."""
    body, blanks = captured.body, captured.blanks
    tops = [*values_in(body.outputs[: len(body.outputs) - len(captured.changed)])]
    bottoms, weights = body.inputs[: len(names)], set(body.inputs[len(names) :])
    blobs = dict(zip(bottoms, names, strict=True))

    operations = []
    for operation in make_body(body.inputs, body.operations, tops).operations:
        if operation.op is aten.permute.default and operation.args[0] in weights:
            weights.update(values_in(operation.results))
        elif operation.results:
            operations.append(operation)
    operators = []
    stems = [*names, *(operation.name or operation.type for operation in operations)]
    for operation, name in zip(operations, list(unique_names(stems))[len(names) :], strict=True):
        results, read = [*values_in(operation.results)], [*values_in(operation.args)]
        operator = Operator(
            kind=operation.type,
            shapes=tuple(blanks[value].shape for value in results),
            param_shapes=tuple(blanks[value].shape for value in dict.fromkeys(read) if value in weights),
        )
        reads = tuple(blobs[value] for value in read if value in blobs)
        blobs |= {value: f"{name}[{index}]" if len(results) > 1 else name for index, value in enumerate(results)}
        operators.append((name, operator, reads, tuple(blobs[value] for value in results)))

    parts = [make_body((), body.operations, [top]) for top in tops]
    needs = [set(part.captured) for part in parts]
    reads_of = [set(values_in(operation.args for operation in part.operations)) for part in parts]
    return Outline(
        top_shapes=[blanks[top].shape for top in tops],
        sources=[frozenset(index for index, value in enumerate(bottoms) if value in needed) for needed in needs],
        leads_to=[frozenset(index for index, read in enumerate(reads_of) if top in read) for top in tops],
        operators=operators,
        results=[blobs.get(top, "") for top in tops],
        learning=frozenset(blobs[value] for value in active if value in blobs),
        labels=frozenset(index for index, value in enumerate(bottoms) if holds_labels(body, value)),
    )


def holds_labels(body: Body, value: Value) -> bool:
    """Whether an input of floats serves only to make whole numbers, as in `(label - 1).long()`."""
    floats, is_converted = {value}, False
    for operation in body.operations:
        read, results = set(values_in(operation.args)), [*values_in(operation.results)]
        if floats.isdisjoint(read):
            continue
        if not read <= floats:
            return False
        is_converted |= operation.op is aten._to_copy.default and results[0].dtype in (torch.int32, torch.int64)
        floats.update(result for result in results if result.dtype.is_floating_point)
    return value.dtype.is_floating_point and is_converted and floats.isdisjoint(body.outputs)
