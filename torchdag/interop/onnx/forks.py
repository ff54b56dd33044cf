"""The layers of SegNet, SENet, YOLO, self-normalising nets and the text nets."""

from __future__ import annotations

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, NodeContext, converts
from torchdag.layers.base import require
from torchdag.layers.forks.lstm import ClipDiff
from torchdag.layers.forks.selu import LAMBDA

_END = 2**31 - 1


@converts(layers.Upsample)
def upsample(layer: layers.Upsample, ctx: NodeContext, bottom: Blob, mask: Blob | None = None) -> str:
    if mask is None:
        scales = np.array([1, 1, *layer.scales], np.float32)
        rounding = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return ctx.op("Resize", bottom, "", scales, mode="nearest", **rounding)
    (dims,) = ctx.top_dims
    height, width = ctx.fixed(dims[2:])
    zeros = ctx.op("Expand", 0, ctx.shape((*dims[:2], height * width), bottom))
    places, elements = (ctx.op("Reshape", blob, [0, 0, -1]) for blob in (ctx.indices(mask), bottom))
    return ctx.op("Reshape", ctx.op("ScatterElements", zeros, places, elements, axis=2), [0, 0, height, width])


@converts(layers.Axpy)
def axpy(layer: layers.Axpy, ctx: NodeContext, a: Blob, x: Blob, y: Blob) -> str:
    return ctx.op("Add", ctx.op("Mul", x, ctx.unsqueeze(a, len(x.dims) - len(a.dims))), y)


@converts(layers.Mish)
def mish(layer: layers.Mish, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Mul", bottom, ctx.op("Tanh", ctx.op("Softplus", bottom)))


@converts(layers.Reorg)
def reorg(layer: layers.Reorg, ctx: NodeContext, bottom: Blob) -> str:
    shape, order = layer.shuffle((0, *ctx.fixed(bottom.dims[1:])), to_space=layer.reverse)  # 0 copies the batch size
    shuffled = ctx.op("Transpose", ctx.op("Reshape", bottom, shape), perm=order)
    return ctx.op("Reshape", shuffled, (0, *ctx.fixed(ctx.top_dims[0][1:])))


@converts(layers.SeLu)
def selu(layer: layers.SeLu, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Selu", bottom, alpha=layer.alpha, gamma=LAMBDA)


@converts(layers.SeLuDropout)
def selu_dropout(layer: layers.SeLuDropout, ctx: NodeContext, bottom: Blob) -> str:
    require(not ctx.node.training, 'it drops at random in the train phase; export net.with_state(phase="test").')
    return bottom.name


@converts(ClipDiff)
def clip_diff(layer: ClipDiff, ctx: NodeContext, bottom: Blob) -> str:
    return bottom.name


@converts(layers.Reverse)
def reverse(layer: layers.Reverse, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Slice", bottom, [-1], [-_END], [layer.axis], [-1])


@converts(layers.CTCGreedyDecoder)
def ctc_decoder(layer: layers.CTCGreedyDecoder, ctx: NodeContext, scores: Blob, goes_on: Blob | None = None) -> str:
    def differs(first: str, second: str | float) -> str:
        return ctx.op("Cast", ctx.op("Not", ctx.op("Equal", first, second)), to=np.float32)

    def with_first_frame(blob: str, value: float) -> str:
        return ctx.op("Pad", blob, [1, 0, 0, 0], value)

    def without_first_frame(blob: str | Blob) -> str:
        return ctx.op("Slice", blob, [1], [_END], [0])

    time = np.array(0, np.int64)
    ctx.fixed(scores.dims[2:])
    best = ctx.op("Cast", ctx.op("ArgMax", ctx.op("Reshape", scores, [0, 0, -1]), axis=2, keepdims=0), to=np.float32)
    kept = differs(best, layer.blank([blob.shape for blob in (scores, goes_on) if blob]))
    if layer.ctc_merge_repeated:
        kept = ctx.op("Mul", kept, differs(best, ctx.op("Slice", with_first_frame(best, -1), [0], [-1], [0])))
    if goes_on:
        stops = with_first_frame(ctx.op("Sub", 1, differs(without_first_frame(goes_on), 0)), 0)
        kept = ctx.op("Mul", kept, ctx.op("Sub", 1, differs(ctx.op("CumSum", stops, time), 0)))
    ranks = ctx.op("Cast", ctx.op("Mul", ctx.op("CumSum", kept, time), kept), to=np.int64)
    unset = with_first_frame(ctx.op("Expand", -1, ctx.op("Shape", best)), -1)
    labels = without_first_frame(ctx.op("ScatterElements", unset, ranks, best, axis=0))
    return ctx.unsqueeze(ctx.op("Transpose", labels, perm=[1, 0]), 2)
