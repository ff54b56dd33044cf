"""Matrix products, look-ups and sums."""

from __future__ import annotations

from math import prod

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, Call, converts
from torchdag.layers.base import canonical_axis


@converts(layers.InnerProduct)
def inner_product(layer: layers.InnerProduct, call: Call, bottom: Blob) -> str:
    axis, (weight, *bias) = canonical_axis(layer.axis, bottom.shape), call.params
    rows = call.reshape(bottom, (*bottom.dims[:axis], prod(call.fixed(bottom.dims[axis:]))))
    if axis == 1:
        return call.op("Gemm", rows, weight, *bias, transB=int(not layer.transpose))
    return call.chain("Add", call.op("MatMul", rows, weight if layer.transpose else weight.T), *bias)


@converts(layers.MatMul)
def matmul(layer: layers.MatMul, call: Call, a: Blob, b: Blob) -> str:
    def factor(blob: Blob, transpose: bool) -> str:
        *leading, rows, columns = range(len(blob.dims))
        return call.op("Transpose", blob, perm=[*leading, columns, rows]) if transpose else blob.name

    return call.op("MatMul", factor(a, layer.transpose_a), factor(b, layer.transpose_b))


@converts(layers.Embed)
def embed(layer: layers.Embed, call: Call, bottom: Blob) -> str:
    table, *bias = call.params
    return call.chain("Add", call.op("Gather", table, call.indices(bottom)), *bias)


@converts(layers.Parameter)
def parameter(layer: layers.Parameter, call: Call) -> str:
    return call.name(call.params[0])


@converts(layers.Reduction)
def reduction(layer: layers.Reduction, call: Call, bottom: Blob) -> str:
    axes = list(range(canonical_axis(layer.axis, bottom.shape), len(bottom.dims)))
    if layer.operation == "SUM":
        return call.affine(call.op("ReduceSum", bottom, axes, keepdims=0), layer.coeff)
    kind = {"ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}[layer.operation]
    return call.affine(call.op(kind, bottom, axes=axes, keepdims=0), layer.coeff)


@converts(layers.BatchReindex)
def batch_reindex(layer: layers.BatchReindex, call: Call, items: Blob, order: Blob) -> str:
    return call.op("Gather", items, call.indices(order))


@converts(layers.ArgMax)
def argmax(layer: layers.ArgMax, call: Call, bottom: Blob) -> str:
    shape, axis = layer._search(bottom.shape)
    call.fixed(bottom.dims[1:] if layer.axis is None else [bottom.dims[axis]])
    searched = call.op("Flatten", bottom) if layer.axis is None else bottom
    backwards = call.op("Slice", searched, [-1], [-shape[axis] - 1], [axis], [-1])  # ONNX gives a tie to the first
    values, places = call.ops("TopK", 2, backwards, [layer.top_k], axis=axis)
    if layer.out_max_val and layer.axis is not None:
        return values
    top = call.op("Sub", shape[axis] - 1, call.op("Cast", places, to=np.float32))
    if layer.axis is not None:
        return top
    return call.reshape(call.op("Concat", top, values, axis=1) if layer.out_max_val else top, call.top_dims[0])
