"""Activations, elementary functions, and layers that combine blobs element by element."""

from __future__ import annotations

from math import inf

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, Call, Operand, converts
from torchdag.layers.base import Layer, require
from torchdag.layers.elementary import _ln
from torchdag.layers.recurrent import Continue

_SAME: dict[type[Layer], str] = {
    layers.AbsVal: "Abs",
    layers.BNLL: "Softplus",
    layers.Sigmoid: "Sigmoid",
    layers.TanH: "Tanh",
}


@converts(*_SAME)
def same(layer: Layer, call: Call, bottom: Blob) -> str:
    return call.op(_SAME[type(layer)], bottom)


@converts(layers.ReLU)
def relu(layer: layers.ReLU, call: Call, bottom: Blob) -> str:
    return call.op("LeakyRelu", bottom, alpha=layer.negative_slope) if layer.negative_slope else call.op("Relu", bottom)


@converts(layers.PReLU)
def prelu(layer: layers.PReLU, call: Call, bottom: Blob) -> str:
    return call.op("PRelu", bottom, call.params[0].reshape(-1, *[1] * (len(bottom.dims) - 2)))


@converts(layers.ELU)
def elu(layer: layers.ELU, call: Call, bottom: Blob) -> str:
    return call.op("Elu", bottom, alpha=layer.alpha)


@converts(layers.Swish)
def swish(layer: layers.Swish, call: Call, bottom: Blob) -> str:
    return call.op("Mul", bottom, call.op("Sigmoid", call.affine(bottom, layer.beta)))


@converts(layers.Clip)
def clip(layer: layers.Clip, call: Call, bottom: Blob) -> str:
    return call.op("Clip", bottom, layer.min, layer.max)


@converts(layers.ReLU6)
def relu6(layer: layers.ReLU6, call: Call, bottom: Blob) -> str:
    return call.op("Clip", bottom, 0, 6)


@converts(layers.Threshold)
def threshold(layer: layers.Threshold, call: Call, bottom: Blob) -> str:
    return call.op("Cast", call.op("Greater", bottom, layer.threshold), to=np.float32)


@converts(layers.Dropout)
def dropout(layer: layers.Dropout, call: Call, bottom: Blob) -> str:
    require(
        not (call.node.training and layer.dropout_ratio),
        'it drops at random in the train phase; export net.with_state(phase="test").',
    )
    return call.affine(bottom, 1 if layer.scale_train else 1 - layer.dropout_ratio)


@converts(layers.Softmax)
def softmax(layer: layers.Softmax, call: Call, bottom: Blob, mask: Blob | None = None) -> str:
    if mask is None:
        return call.op("Softmax", bottom, axis=layer.axis)
    masked = call.op("Equal", mask, 0)
    return call.op("Where", masked, 0, call.op("Softmax", call.op("Where", masked, -inf, bottom), axis=layer.axis))


@converts(layers.Power)
def power(layer: layers.Power, call: Call, bottom: Blob) -> str:
    if layer.power * layer.scale == 0:
        inner = call.op("Expand", layer.shift, call.shape(bottom.dims, bottom))
    else:
        inner = call.affine(bottom, layer.scale, layer.shift)
    return inner if layer.power == 1 else call.op("Pow", inner, layer.power)


@converts(layers.Exp)
def exp(layer: layers.Exp, call: Call, bottom: Blob) -> str:
    return call.op("Exp", call.affine(bottom, layer.scale * _ln(layer.base), layer.shift * _ln(layer.base)))


@converts(layers.Log)
def log(layer: layers.Log, call: Call, bottom: Blob) -> str:
    return call.affine(call.op("Log", call.affine(bottom, layer.scale, layer.shift)), 1 / _ln(layer.base))


@converts(layers.Add, layers.Multiply)
def broadcasting(layer: Layer, call: Call, *bottoms: Blob) -> str:
    return call.chain("Add" if isinstance(layer, layers.Add) else "Mul", *bottoms)


@converts(layers.Eltwise)
def eltwise(layer: layers.Eltwise, call: Call, *bottoms: Blob) -> str:
    if layer.operation == "SUM":
        return call.chain("Add", *map(call.affine, bottoms, layer.coeff or [1] * len(bottoms)))
    return call.chain("Mul" if layer.operation == "PROD" else "Max", *bottoms)


@converts(layers.Scale, layers.Bias, Continue)
def spanning(layer: layers.Scale | layers.Bias, call: Call, bottom: Blob, *given: Blob) -> str:
    """The operands are the second bottom, if there is one, and then the parameters."""
    trailing = len(bottom.dims) - layer._span([blob.shape for blob in (bottom, *given)]).stop
    operands: list[Operand] = [call.unsqueeze(blob, trailing) for blob in given]
    operands += [param.reshape(param.shape + (1,) * trailing) for param in call.params]
    top = bottom.name if isinstance(layer, layers.Bias) else call.op("Mul", bottom, operands.pop(0))
    return call.chain("Add", top, *operands)


@converts(layers.LSTMUnit)
def lstm_unit(layer: layers.LSTMUnit, call: Call, c_prev: Blob, gates: Blob, cont: Blob) -> list[str]:
    *logits, g = call.ops("Split", 4, gates, axis=-1)
    i, f, o = (call.op("Sigmoid", gate) for gate in logits)
    c = call.op("Add", call.op("Mul", i, call.op("Tanh", g)), call.chain("Mul", call.unsqueeze(cont, 1), f, c_prev))
    return [c, call.op("Mul", o, call.op("Tanh", c))]
