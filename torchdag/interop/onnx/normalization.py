"""Layers that normalise."""

from __future__ import annotations

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, Call, converts
from torchdag.layers.base import require


@converts(layers.BatchNorm)
def batch_norm(layer: layers.BatchNorm, call: Call, bottom: Blob) -> str:
    require(layer.use_global_stats is not False, "it uses each batch's own statistics; remove use_global_stats: false.")
    require(
        layer.use_global_stats or not call.node.training,
        'it uses each batch\'s own statistics in the train phase; export net.with_state(phase="test").',
    )
    mean_sum, variance_sum, (weight,) = call.params
    share = 1 / weight if weight else np.float32(0)
    statistics = np.ones_like(mean_sum), np.zeros_like(mean_sum), mean_sum * share, variance_sum * share
    if len(bottom.dims) > 1:
        return call.op("BatchNormalization", bottom, *statistics, epsilon=layer.eps)
    top = call.op("BatchNormalization", call.unsqueeze(bottom, 1), *statistics, epsilon=layer.eps)
    return call.reshape(top, bottom.dims)


@converts(layers.LayerNorm)
def layer_norm(layer: layers.LayerNorm, call: Call, bottom: Blob) -> str:
    gain = [] if layer.scale_term else [np.ones(call.fixed(bottom.dims[layer.axis :]), np.float32)]
    return call.op("LayerNormalization", bottom, *gain, *call.params, axis=layer.axis, epsilon=layer.eps)


@converts(layers.MVN)
def mvn(layer: layers.MVN, call: Call, bottom: Blob) -> str:
    (dims,) = call.top_dims
    blob, axes = call.reshape(bottom, dims), list(range(1 if layer.across_channels else 2, len(dims)))
    centred = call.op("Sub", blob, call.op("ReduceMean", blob, axes=axes))
    if not layer.normalize_variance:
        return centred
    deviation = call.op("Sqrt", call.op("ReduceMean", call.op("Mul", centred, centred), axes=axes))
    return call.op("Div", centred, call.op("Add", deviation, layer.eps))


@converts(layers.LRN)
def lrn(layer: layers.LRN, call: Call, bottom: Blob) -> str:
    size = layer.local_size
    if layer.norm_region == "ACROSS_CHANNELS":
        require(layer.alpha > 0 and layer.beta > 0, "onnxruntime needs an alpha and a beta above 0.")
        return call.op("LRN", bottom, size=size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
    window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "count_include_pad": 1}
    base = call.affine(call.op("AveragePool", call.op("Mul", bottom, bottom), **window), layer.alpha, 1)
    return call.op("Mul", bottom, call.op("Pow", base, -layer.beta))


@converts(layers.Normalize)
def normalize(layer: layers.Normalize, call: Call, bottom: Blob) -> str:
    squares = call.op("ReduceSum", call.op("Mul", bottom, bottom), layer.axes(bottom.shape))
    unit = call.op("Div", bottom, call.op("Sqrt", call.op("Add", squares, layer.eps)))
    return call.op("Mul", unit, call.params[0].reshape(-1, *[1] * (len(bottom.dims) - 2)))
