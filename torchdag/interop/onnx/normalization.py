"""Layers that normalise."""

from __future__ import annotations

import numpy as np
import torch

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, NodeContext, converts
from torchdag.layers.base import require
from torchdag.layers.normalization import ChannelNorm


@converts(layers.BatchNorm, layers.BN)
def channel_norm(layer: ChannelNorm, ctx: NodeContext, bottom: Blob) -> str:
    remedy = "remove use_global_stats: false" if isinstance(layer, layers.BatchNorm) else "use bn_mode: INFERENCE"
    require(not layer.uses_batch(False), f"it uses each batch's own statistics; {remedy}.")
    require(
        not layer.uses_batch(ctx.node.training),
        'it uses each batch\'s own statistics in the train phase; export net.with_state(phase="test").',
    )
    params, gain = [param.reshape(-1) for param in ctx.params], layer.gain_index
    affine = [np.ones_like(params[0]), np.zeros_like(params[0])] if gain is None else params[gain : gain + 2]
    if (stored := layer.stored([torch.tensor(param, device="cpu") for param in params])) is None:
        factor, bias = (param.reshape(-1, *[1] * (len(bottom.dims) - 2)) for param in affine)
        return ctx.op("Add", ctx.op("Mul", bottom, factor), bias)
    statistics = *affine, *(statistic.numpy() for statistic in stored)
    if len(bottom.dims) > 1:
        return ctx.op("BatchNormalization", bottom, *statistics, epsilon=layer.epsilon)
    top = ctx.op("BatchNormalization", ctx.unsqueeze(bottom, 1), *statistics, epsilon=layer.epsilon)
    return ctx.reshape(top, bottom.dims)


@converts(layers.LayerNorm)
def layer_norm(layer: layers.LayerNorm, ctx: NodeContext, bottom: Blob) -> str:
    gain = [] if layer.scale_term else [np.ones(ctx.fixed(bottom.dims[layer.axis :]), np.float32)]
    return ctx.op("LayerNormalization", bottom, *gain, *ctx.params, axis=layer.axis, epsilon=layer.eps)


@converts(layers.MVN)
def mvn(layer: layers.MVN, ctx: NodeContext, bottom: Blob) -> str:
    (dims,) = ctx.top_dims
    blob, axes = ctx.reshape(bottom, dims), list(range(1 if layer.across_channels else 2, len(dims)))
    centred = ctx.op("Sub", blob, ctx.op("ReduceMean", blob, axes=axes))
    if not layer.normalize_variance:
        return centred
    deviation = ctx.op("Sqrt", ctx.op("ReduceMean", ctx.op("Mul", centred, centred), axes=axes))
    return ctx.op("Div", centred, ctx.op("Add", deviation, layer.eps))


@converts(layers.LRN)
def lrn(layer: layers.LRN, ctx: NodeContext, bottom: Blob) -> str:
    size = layer.local_size
    if layer.norm_region == "ACROSS_CHANNELS":
        require(layer.alpha > 0 and layer.beta > 0, "onnxruntime needs an alpha and a beta above 0.")
        return ctx.op("LRN", bottom, size=size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
    window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "count_include_pad": 1}
    base = ctx.affine(ctx.op("AveragePool", ctx.op("Mul", bottom, bottom), **window), layer.alpha, 1)
    return ctx.op("Mul", bottom, ctx.op("Pow", base, -layer.beta))


@converts(layers.Normalize)
def normalize(layer: layers.Normalize, ctx: NodeContext, bottom: Blob) -> str:
    squares = ctx.op("ReduceSum", ctx.op("Mul", bottom, bottom), layer.axes(bottom.shape))
    unit = ctx.op("Div", bottom, ctx.op("Sqrt", ctx.op("Add", squares, layer.eps)))
    return ctx.op("Mul", unit, ctx.params[0].reshape(-1, *[1] * (len(bottom.dims) - 2)))
