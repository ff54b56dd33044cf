"""Matrix products, look-ups and sums."""

from __future__ import annotations

from math import prod

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, NodeContext, converts
from torchdag.layers.base import canonical_axis


@converts(layers.InnerProduct)
def inner_product(layer: layers.InnerProduct, ctx: NodeContext, bottom: Blob) -> str:
    axis, (weight, *bias) = canonical_axis(layer.axis, bottom.shape), ctx.params
    rows = ctx.reshape(bottom, (*bottom.dims[:axis], prod(ctx.fixed(bottom.dims[axis:]))))
    if axis == 1:
        return ctx.op("Gemm", rows, weight, *bias, transB=int(not layer.transpose))
    return ctx.chain("Add", ctx.op("MatMul", rows, weight if layer.transpose else weight.T), *bias)


@converts(layers.MatMul)
def matmul(layer: layers.MatMul, ctx: NodeContext, a: Blob, b: Blob) -> str:
    def factor(blob: Blob, transpose: bool) -> str:
        *leading, rows, columns = range(len(blob.dims))
        return ctx.op("Transpose", blob, perm=[*leading, columns, rows]) if transpose else blob.name

    return ctx.op("MatMul", factor(a, layer.transpose_a), factor(b, layer.transpose_b))


@converts(layers.Embed)
def embed(layer: layers.Embed, ctx: NodeContext, bottom: Blob) -> str:
    table, *bias = ctx.params
    return ctx.chain("Add", ctx.op("Gather", table, ctx.indices(bottom)), *bias)


@converts(layers.Parameter)
def parameter(layer: layers.Parameter, ctx: NodeContext) -> str:
    return ctx.name(ctx.params[0])


@converts(layers.Reduction)
def reduction(layer: layers.Reduction, ctx: NodeContext, bottom: Blob) -> str:
    axes = list(range(canonical_axis(layer.axis, bottom.shape), len(bottom.dims)))
    if layer.operation == "SUM":
        return ctx.affine(ctx.op("ReduceSum", bottom, axes, keepdims=0), layer.coeff)
    kind = {"ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}[layer.operation]
    return ctx.affine(ctx.op(kind, bottom, axes=axes, keepdims=0), layer.coeff)


@converts(layers.BatchReindex)
def batch_reindex(layer: layers.BatchReindex, ctx: NodeContext, items: Blob, order: Blob) -> str:
    return ctx.op("Gather", items, ctx.indices(order))


@converts(layers.ArgMax)
def argmax(layer: layers.ArgMax, ctx: NodeContext, bottom: Blob) -> str:
    shape, axis = layer.search_layout(bottom.shape)
    ctx.fixed(bottom.dims[1:] if layer.axis is None else [bottom.dims[axis]])
    searched = ctx.op("Flatten", bottom) if layer.axis is None else bottom
    backwards = ctx.op("Slice", searched, [-1], [-shape[axis] - 1], [axis], [-1])  # ONNX gives a tie to the first
    values, places = ctx.ops("TopK", 2, backwards, [layer.top_k], axis=axis)
    if layer.out_max_val and layer.axis is not None:
        return values
    top = ctx.op("Sub", shape[axis] - 1, ctx.op("Cast", places, to=np.float32))
    if layer.axis is not None:
        return top
    return ctx.reshape(ctx.op("Concat", top, values, axis=1) if layer.out_max_val else top, ctx.top_dims[0])
