"""The backward of a layer that has written none: its forward is traced, run again, and gone back through."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, is_built_in
from torchdag.runtime.tracer.body import as_results
from torchdag.runtime.tracer.capture import capture
from torchdag.runtime.tracer.rewrites.table import tracer
from torchdag.runtime.tracer.running import run_backward, run_forward


def lacks_backward(layer: Layer) -> bool:
    return type(layer).backward is Layer.backward and not (is_built_in(layer) or layer.dynamic)


def forward_and_save(layer: Layer, ctx: Context, bottoms: Sequence[Tensor], is_statistic: Sequence[bool]) -> Any:
    """Saves what it takes to run forward again: the bottoms, the statistics as they were, and the random draws."""
    statistics = [param.clone() if it else None for param, it in zip(ctx.params, is_statistic, strict=True)]
    draws = []

    def uniform(shape: Shape) -> Tensor:
        draws.append(draw(shape))
        return draws[-1].clone()

    draw, ctx.uniform = ctx.uniform, uniform
    tops = layer.forward(ctx, *bottoms)
    ctx.save(*bottoms, *statistics, *draws)
    return tops


def derived_backward(layer: Layer, ctx: Context, top_diffs: Sequence[Tensor]) -> list[Tensor | None]:
    first_param = len(ctx.bottom_shapes)
    first_draw = first_param + len(ctx.params)
    inputs = [ctx.params[index - first_param] if it is None else it for index, it in enumerate(ctx.saved)]

    def forward(*tensors: Tensor) -> list[Tensor]:
        tracer().frozen.update(map(tracer().value, tensors))  # as in the first forward
        draws = iter(tensors[first_draw:])
        again = replace(ctx, params=[*tensors[first_param:first_draw]], uniform=lambda _: next(draws), saved=())
        return as_results(layer.forward(again, *tensors[:first_param]))

    wanted = [index for index, needed in enumerate(ctx.needs_diff) if needed]
    totals = {index: diff for index, diff in enumerate(ctx.param_diffs, first_param) if diff is not None}
    body, _, constants, _ = capture(forward, inputs)
    tensors = dict(zip(body.inputs, inputs, strict=True)) | constants
    _, saved = run_forward(body, tensors, [*wanted, *totals], len(top_diffs), None)
    diffs = dict(zip(wanted, run_backward(saved, dict(enumerate(top_diffs)), wanted, totals, ctx.device), strict=True))
    return [diffs.get(index) for index in range(first_param)]
