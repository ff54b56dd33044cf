"""A layer of a masked step that gets only the live rows. Their number depends on values, so it runs in Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchdag.graph.graph import Graph
from torchdag.graph.node import LiveRows, Node
from torchdag.layers.base import Context, Layer, Param, Shape
from torchdag.runtime.ops.layers import LayerForward
from torchdag.runtime.tracer.derived import derived_backward, lacks_backward

Axes = Sequence[int | None]


def on_live_rows(graph: Graph, node: Node, *, saving: bool) -> Node:
    """The node that runs in this one's place. Its last bottom is the mask."""
    assert node.live_rows is not None
    layer = _OnLiveRows(inner=LayerForward(graph, node, saving), rows=node.live_rows)
    mask = node.live_rows.mask
    return replace(node, layer=layer, bottoms=(*node.bottoms, mask), bottom_names=(*node.bottom_names, mask))


class _OnLiveRows(Layer):
    inner: LayerForward
    rows: LiveRows

    replayable = False

    def __post_init__(self) -> None:
        node, count = self.inner.node, len(self.inner.node.bottoms)
        for name in ("type", "random", "moves_data"):
            object.__setattr__(self, name, getattr(node.layer, name))
        object.__setattr__(self, "index_bottoms", (*filter(node.reads_index, range(count)), count))
        object.__setattr__(self, "_means", {})

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return self.inner.node.layer.top_shapes(bottoms[:-1], tops)

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return self.inner.node.layer.params(bottoms[:-1])

    def forward(self, ctx: Context, *bottoms: Tensor) -> list[Tensor]:
        *blobs, mask = bottoms
        live, batch = mask.nonzero().flatten(), len(mask)
        if len(live) == batch:
            tops, saved = self._run(ctx, blobs, batch)
            ctx.saved = live, 1.0, *saved
            return tops

        # The layers after this one need stand-ins in the masked rows.
        has_rows = any(axis is not None for axis in self.rows.top_axes)
        whole = self._rehearse(ctx, [blob.clone() for blob in blobs], batch) if has_rows or not len(live) else []
        if not len(live):
            ctx.saved = live, 0.0
            return whole
        share = len(live) / batch if self._is_mean(ctx, blobs) else 1.0
        tops, saved = self._run(ctx, _picked(blobs, self.rows.bottom_axes, live), len(live))
        ctx.saved = live, share, *saved
        for index, axis in enumerate(self.rows.top_axes):
            if axis is not None:
                tops[index] = whole[index].index_copy(axis, live, tops[index])
        return tops if share == 1 else [tops[0] * share, *tops[1:]]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> list[Tensor | None]:
        live, share, *saved = ctx.saved
        shapes, layer = ctx.bottom_shapes, self.inner.node.layer
        if not len(live):
            return [None] * len(shapes)
        diffs = _picked([top_diffs[0] * share, *top_diffs[1:]], self.rows.top_axes, live)
        inner = replace(self._context(ctx, len(live)), saved=tuple(saved), needs_diff=ctx.needs_diff[:-1])
        result = derived_backward(layer, inner, diffs) if lacks_backward(layer) else layer.backward(inner, *diffs)
        ctx.param_diffs = inner.param_diffs
        results: list[Any] = list(result) if isinstance(result, list | tuple) else [result]
        for index, (diff, axis) in enumerate(zip(results, self.rows.bottom_axes, strict=False)):
            if diff is not None and axis is not None:
                results[index] = diff.new_zeros(shapes[index]).index_copy_(axis, live, diff)
        return [*results, None]

    def _context(self, ctx: Context, count: int) -> Context:
        """The layer's own, for `count` rows."""
        bottom_shapes = _resized(ctx.bottom_shapes[:-1], self.rows.bottom_axes, count)
        return replace(ctx, bottom_shapes=bottom_shapes, top_shapes=_resized(ctx.top_shapes, self.rows.top_axes, count))

    def _run(self, ctx: Context, blobs: Sequence[Tensor], count: int) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        inner = self._context(ctx, count)
        return self.inner.checked(inner, self.inner.forward(inner, blobs)), inner.saved

    def _rehearse(self, ctx: Context, blobs: Sequence[Tensor], count: int) -> list[Tensor]:
        """A forward that leaves the statistics as they are."""
        pairs = zip(ctx.params, self.inner.is_statistic, strict=True)
        params = [param.clone() if is_statistic else param for param, is_statistic in pairs]
        return self._run(replace(ctx, params=params), blobs, count)[0]

    def _is_mean(self, ctx: Context, blobs: Sequence[Tensor]) -> bool:
        """Whether the first top is a mean over the rows. That divides by the whole batch, as our own losses do."""
        if not self.rows.is_total or getattr(self.inner.node.layer, "ignore_label", None) is not None:
            return False
        known: dict[tuple[Shape, ...], bool] = vars(self)["_means"]
        shapes = tuple(_resized(ctx.bottom_shapes[:-1], self.rows.bottom_axes, _TRIAL_ROWS))
        if shapes not in known:
            known.clear()
            verdicts = (self._averages(ctx, shapes, blobs, *span) for span in _TRIAL_SPANS)
            known[shapes] = next((verdict for verdict in verdicts if verdict is not None), False)
        return known[shapes]

    def _averages(
        self, ctx: Context, shapes: Sequence[Shape], like: Sequence[Tensor], low: float, high: float
    ) -> bool | None:
        """Try the layer on made-up rows, together and one by one. None if these values cannot tell."""
        generator, blobs = torch.Generator().manual_seed(0), []
        for index, (shape, blob) in enumerate(zip(shapes, like, strict=True)):
            values = torch.rand(shape, generator=generator, device="cpu") / 2 + 0.25
            values.view(-1)[:1] = 0.9  # the first row has class 0 right, so that an accuracy differs between rows
            values = low + values * (high - low)
            blobs.append((values * (index not in self.index_bottoms)).to(blob))
        rows = torch.arange(_TRIAL_ROWS, device=ctx.device)
        try:
            totals = [
                float(self._rehearse(ctx, _picked(blobs, self.rows.bottom_axes, some), len(some))[0])
                for some in (rows, *rows.split(1))
            ]
        except Exception:  # it takes only some values, or only several rows
            return None
        total, *singles = totals
        spread = max(singles) - min(singles)
        if not 0 < spread < math.inf:
            return None
        rounding = 4 * torch.finfo(ctx.dtype).eps * abs(total)
        return abs(total - sum(singles) / _TRIAL_ROWS) <= max(spread / 1000, min(rounding, spread / 4))


_TRIAL_ROWS = 5
_TRIAL_SPANS = ((0, 1), (-8, 8), (-200, 200))  # a loss with a margin is flat on small values


def _picked(blobs: Sequence[Tensor], axes: Axes, rows: Tensor) -> list[Tensor]:
    return [blob if axis is None else blob.index_select(axis, rows) for blob, axis in zip(blobs, axes, strict=True)]


def _resized(shapes: Sequence[Shape], axes: Axes, count: int) -> list[Shape]:
    return [
        shape if axis is None else (*shape[:axis], count, *shape[axis + 1 :])
        for shape, axis in zip(shapes, axes, strict=True)
    ]
