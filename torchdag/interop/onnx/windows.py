"""Convolution, pooling and resizing."""

from __future__ import annotations

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.model import Array
from torchdag.interop.onnx.writer import Blob, NodeContext, converts
from torchdag.layers.base import canonical_axis, require


@converts(layers.Convolution, layers.ConvolutionDepthwise, layers.DepthwiseConvolution, layers.Deconvolution)
def convolution(layer: layers.Convolution, ctx: NodeContext, *bottoms: Blob) -> list[str]:
    shape = bottoms[0].shape
    if isinstance(layer, layers.ConvolutionDepthwise):
        layer = layer.as_convolution(shape)
    axis, (kernel, stride, pad, dilation) = canonical_axis(layer.axis, shape), layer.geometry(shape)
    require(1 <= len(kernel) <= 3, f"it has {len(kernel)} spatial axes, and only 1 to 3 are exported.")
    kind = "ConvTranspose" if isinstance(layer, layers.Deconvolution) else "Conv"
    window = {"kernel_shape": kernel, "strides": stride, "pads": pad * 2, "dilations": dilation, "group": layer.group}
    if axis == 1:
        return [ctx.op(kind, bottom, *ctx.params, **window) for bottom in bottoms]
    batches = [ctx.reshape(bottom, (-1, *ctx.fixed(bottom.dims[axis:]))) for bottom in bottoms]
    tops = [ctx.op(kind, batch, *ctx.params, **window) for batch in batches]
    return list(map(ctx.reshape, tops, ctx.top_dims, bottoms))


@converts(layers.Pooling)
def pooling(layer: layers.Pooling, ctx: NodeContext, bottom: Blob) -> list[str]:
    require(layer.pool != "STOCHASTIC", "STOCHASTIC pooling has no counterpart in ONNX.")
    if layer.global_pooling and len(ctx.node.tops) == 1:
        return [ctx.op("GlobalMaxPool" if layer.pool == "MAX" else "GlobalAveragePool", bottom)]

    # Runtimes disagree on ceil_mode, and none has Caffe's rule. So the far sides get just the padding that they need.
    plane, counts = np.array(ctx.fixed(bottom.dims[2:])), np.array(layer.top_shapes([bottom.shape], 1)[0][2:])
    kernel, stride, pad = map(np.array, layer.window())
    kernel = plane if layer.global_pooling else kernel
    inside = np.minimum(counts, -(-(plane + pad) // stride))  # the windows that start before the bottom's end
    far = np.maximum((inside - 1) * stride + kernel - plane - pad, 0)
    window = {"kernel_shape": kernel.tolist(), "strides": stride.tolist(), "pads": [*pad.tolist(), *far.tolist()]}
    if layer.pool == "MAX":
        top, *masks = ctx.ops("MaxPool", len(ctx.node.tops), bottom, **window)
    else:
        top, masks = ctx.op("AveragePool", bottom, count_include_pad=1, **window), []
        if (far > pad).any():
            top = ctx.op("Mul", top, np.outer(*map(_overhang_gain, inside, kernel, far - pad)))
    # ONNX counts a winner's place through the whole blob, and Caffe within its plane.
    masks = [ctx.op("Cast", ctx.op("Mod", mask, [plane.prod()]), to=np.float32) for mask in masks]
    if (inside == counts).all():
        return [top, *masks]
    empty = float(np.finfo(np.float32).min) if layer.pool == "MAX" else 0
    outside = [0] * 6 + (counts - inside).tolist()
    return [ctx.op("Pad", top, outside, empty), *(ctx.op("Pad", mask, outside, -1) for mask in masks)]


def _overhang_gain(count: int, kernel: int, overhang: int) -> Array:
    """A factor for each window of an axis. Caffe's divisor counts the padding, but not what lies beyond it."""
    return np.array([1] * (count - 1) + [kernel / (kernel - max(overhang, 0))], np.float32)


@converts(layers.SPP)
def pyramid(layer: layers.SPP, ctx: NodeContext, bottom: Blob) -> str:
    ctx.fixed(bottom.dims[2:])
    levels = [pooling(level, ctx, bottom)[0] for level, _ in layer.levels(bottom.shape)]
    return levels[0] if len(levels) == 1 else ctx.op("Concat", *(ctx.op("Flatten", top) for top in levels), axis=1)


@converts(layers.Interp)
def interp(layer: layers.Interp, ctx: NodeContext, bottom: Blob, *_sized: Blob) -> str:
    cropped, (dims,) = bottom.name, ctx.top_dims
    if layer.pad_beg or layer.pad_end:
        ends = [size + layer.pad_end for size in ctx.fixed(bottom.dims[2:])]
        cropped = ctx.op("Slice", bottom, [-layer.pad_beg] * 2, ends, [2, 3])
    sizes = ctx.shape((*dims[:2], *ctx.fixed(dims[2:])), bottom)
    return ctx.op("Resize", cropped, "", "", sizes, mode="linear", coordinate_transformation_mode="align_corners")
