"""A body's forward and backward, with what passes from one to the other as a layer's `Saved`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdag.layers import Shape
from torchdag.runtime.trace.ir import Saved
from torchdag.runtime.tracer.backward import Backward
from torchdag.runtime.tracer.body import Body, Value
from torchdag.runtime.tracer.flow import find_active, read_by_backward
from torchdag.runtime.tracer.forward import Announce, Forward, Tensors


class Layout(NamedTuple):
    """Its sizes pass from plan to plan as those of any `Saved` do."""

    body: Body
    saved: tuple[Value, ...]  # whose each tensor is
    shapes: dict[Value, Shape]


def run_forward(
    body: Body,
    tensors: Tensors,
    roots: Collection[int],
    ends: int,
    key: Tensor | None,
    salt: str = "",
    announce: Announce = lambda _: None,
) -> tuple[list[Tensor], Saved]:
    """The outputs, and what it takes to go back from the first `ends` of them to the inputs at the `roots`."""
    active = find_active(body.operations, [body.inputs[index] for index in roots], body.outputs[:ends])
    values = tuple(dict.fromkeys(read_by_backward(body.operations, active)))
    forward = Forward(values, announce, salt)
    outputs = forward.run(body, tensors, key)
    return outputs, Saved(tuple(tensors[value] for value in values), (), (), Layout(body, values, forward.shapes))


def run_backward(
    saved: Saved,
    diffs: Mapping[int, Tensor],
    wanted: Sequence[int],
    totals: Mapping[int, Tensor],
    device: torch.device,
    announce: Announce = lambda _: None,
) -> list[Tensor]:
    """From some outputs' diffs, give those of the `wanted` inputs, and add those of other inputs to their `totals`."""
    body, values, shapes = saved.layout
    roots = [body.inputs[index] for index in (*wanted, *totals)]
    active = find_active(body.operations, roots, [body.outputs[index] for index in diffs])
    backward = Backward(active, dict(zip(values, saved.tensors, strict=True)), shapes, device, announce=announce)
    backward.totals = {body.inputs[index]: total for index, total in totals.items()}
    backward.run(body.operations, [(body.outputs[index], diff) for index, diff in diffs.items()])
    return [backward.or_zeros(value, backward.diff(value)) for value in roots[: len(wanted)]]
