"""Activations, elementary functions, and layers that combine blobs element by element."""

from __future__ import annotations

from math import inf, nan

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, NodeContext, Operand, converts
from torchdag.kernels.twins.labels import ADDITIVE
from torchdag.layers.base import Layer, require
from torchdag.layers.elementary import ln
from torchdag.layers.recurrent import Continue

_SAME: dict[type[Layer], str] = {
    layers.AbsVal: "Abs",
    layers.BNLL: "Softplus",
    layers.Sigmoid: "Sigmoid",
    layers.TanH: "Tanh",
}


@converts(*_SAME)
def same(layer: Layer, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op(_SAME[type(layer)], bottom)


@converts(layers.ReLU)
def relu(layer: layers.ReLU, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("LeakyRelu", bottom, alpha=layer.negative_slope) if layer.negative_slope else ctx.op("Relu", bottom)


@converts(layers.PReLU)
def prelu(layer: layers.PReLU, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("PRelu", bottom, ctx.params[0].reshape(-1, *[1] * (len(bottom.dims) - 2)))


@converts(layers.ELU)
def elu(layer: layers.ELU, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Elu", bottom, alpha=layer.alpha)


@converts(layers.Swish)
def swish(layer: layers.Swish, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Mul", bottom, ctx.op("Sigmoid", ctx.affine(bottom, layer.beta)))


@converts(layers.Clip)
def clip(layer: layers.Clip, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Clip", bottom, layer.min, layer.max)


@converts(layers.ReLU6)
def relu6(layer: layers.ReLU6, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Clip", bottom, 0, 6)


@converts(layers.Threshold)
def threshold(layer: layers.Threshold, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Cast", ctx.op("Greater", bottom, layer.threshold), to=np.float32)


@converts(layers.Dropout)
def dropout(layer: layers.Dropout, ctx: NodeContext, bottom: Blob) -> str:
    require(
        not (ctx.node.training and layer.dropout_ratio),
        'it drops at random in the train phase; export net.with_state(phase="test").',
    )
    require(not (layer.sample_weights_test and layer.dropout_ratio), "it drops at random; remove sample_weights_test.")
    return ctx.affine(bottom, 1 if layer.scale_train else 1 - layer.dropout_ratio)


@converts(layers.Softmax)
def softmax(layer: layers.Softmax, ctx: NodeContext, bottom: Blob, mask: Blob | None = None) -> str:
    if mask is None:
        return ctx.op("Softmax", bottom, axis=layer.axis)
    masked = ctx.op("Equal", mask, 0)
    # A model cannot refuse an additive mask, as the layer does, so the rows that it would invert become NaN.
    scores = ctx.op("Where", ctx.op("LessOrEqual", mask, ADDITIVE), nan, ctx.op("Where", masked, -inf, bottom))
    return ctx.op("Where", masked, 0, ctx.op("Softmax", scores, axis=layer.axis))


@converts(layers.Power)
def power(layer: layers.Power, ctx: NodeContext, bottom: Blob) -> str:
    if layer.power * layer.scale == 0:
        inner = ctx.op("Expand", layer.shift, ctx.shape(bottom.dims, bottom))
    else:
        inner = ctx.affine(bottom, layer.scale, layer.shift)
    return inner if layer.power == 1 else ctx.op("Pow", inner, layer.power)


@converts(layers.Exp)
def exp(layer: layers.Exp, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.op("Exp", ctx.affine(bottom, layer.scale * ln(layer.base), layer.shift * ln(layer.base)))


@converts(layers.Log)
def log(layer: layers.Log, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.affine(ctx.op("Log", ctx.affine(bottom, layer.scale, layer.shift)), 1 / ln(layer.base))


@converts(layers.Add, layers.Multiply)
def broadcasting(layer: Layer, ctx: NodeContext, *bottoms: Blob) -> str:
    return ctx.chain("Add" if isinstance(layer, layers.Add) else "Mul", *bottoms)


@converts(layers.Eltwise)
def eltwise(layer: layers.Eltwise, ctx: NodeContext, *bottoms: Blob) -> str:
    if layer.operation == "SUM":
        return ctx.chain("Add", *map(ctx.affine, bottoms, layer.coeff or [1] * len(bottoms)))
    return ctx.chain("Mul" if layer.operation == "PROD" else "Max", *bottoms)


@converts(layers.Scale, layers.Bias)
def spanning(layer: layers.Scale | layers.Bias, ctx: NodeContext, bottom: Blob, *given: Blob) -> str:
    """The operands are the second bottom, if there is one, and then the parameters."""
    axes = len(bottom.dims) - layer.operand_axes([blob.shape for blob in (bottom, *given)]).start
    operands: list[Operand] = [ctx.unsqueeze(blob, axes - len(blob.dims)) for blob in given]
    operands += [param.reshape(param.shape + (1,) * (axes - param.ndim)) for param in ctx.params]
    top = bottom.name if isinstance(layer, layers.Bias) else ctx.op("Mul", bottom, operands.pop(0))
    return ctx.chain("Add", top, *operands)


@converts(Continue)
def continued(layer: Layer, ctx: NodeContext, state: Blob, cont: Blob) -> str:
    flags = ctx.unsqueeze(cont, 1)
    return ctx.op("Where", ctx.op("Equal", flags, 0), 0, ctx.op("Mul", state, flags))


@converts(layers.LSTMUnit)
def lstm_unit(layer: layers.LSTMUnit, ctx: NodeContext, c_prev: Blob, gates: Blob, cont: Blob) -> list[str]:
    *logits, g = ctx.ops("Split", 4, gates, axis=-1)
    i, f, o = (ctx.op("Sigmoid", gate) for gate in logits)
    c = ctx.op("Add", ctx.op("Mul", i, ctx.op("Tanh", g)), ctx.op("Mul", f, continued(layer, ctx, c_prev, cont)))
    return [c, ctx.op("Mul", o, ctx.op("Tanh", c))]
