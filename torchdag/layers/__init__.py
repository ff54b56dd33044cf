"""The built-in layers, and what a layer of your own needs. Importing this registers every built-in type."""

from torchdag.layers.activations import BNLL, ELU, Clip, Dropout, PReLU, ReLU, Sigmoid, Softmax, Swish, TanH, Threshold
from torchdag.layers.arithmetic import Bias, Eltwise, Reduction, Scale
from torchdag.layers.base import Context, Param, Shape
from torchdag.layers.batch_losses import ContrastiveLoss, EuclideanLoss, HingeLoss, MultinomialLogisticLoss
from torchdag.layers.broadcasting import Add, MatMul, Multiply
from torchdag.layers.convolution import Convolution, Deconvolution, Im2col
from torchdag.layers.elementary import AbsVal, Exp, Log, Power
from torchdag.layers.fillers import Filler
from torchdag.layers.forks import (
    ConvolutionDepthwise,
    DetectionOutput,
    Interp,
    NonMaximumSuppression,
    Normalize,
    PriorBox,
    ReLU6,
    ROIPooling,
    ShuffleChannel,
    SmoothL1Loss,
)
from torchdag.layers.linear import Embed, InnerProduct
from torchdag.layers.looping import InitialState, Unroll
from torchdag.layers.losses import Accuracy, InfogainLoss, SigmoidCrossEntropyLoss, SoftmaxWithLoss
from torchdag.layers.lstm_unit import LSTMUnit
from torchdag.layers.normalization import LRN, MVN, BatchNorm, LayerNorm
from torchdag.layers.pooling import Pooling
from torchdag.layers.pyramid import SPP
from torchdag.layers.recurrent import LSTM, RNN
from torchdag.layers.selection import ArgMax, BatchReindex, Filter
from torchdag.layers.shaping import Concat, Crop, Flatten, Permute, Reshape, Slice, Tile
from torchdag.layers.wiring import Input, Parameter, Silence, Split

__all__ = [
    "BNLL",
    "ELU",
    "LRN",
    "LSTM",
    "MVN",
    "RNN",
    "SPP",
    "AbsVal",
    "Accuracy",
    "Add",
    "ArgMax",
    "BatchNorm",
    "BatchReindex",
    "Bias",
    "Clip",
    "Concat",
    "Context",
    "ContrastiveLoss",
    "Convolution",
    "ConvolutionDepthwise",
    "Crop",
    "Deconvolution",
    "DetectionOutput",
    "Dropout",
    "Eltwise",
    "Embed",
    "EuclideanLoss",
    "Exp",
    "Filler",
    "Filter",
    "Flatten",
    "HingeLoss",
    "Im2col",
    "InfogainLoss",
    "InitialState",
    "InnerProduct",
    "Input",
    "Interp",
    "LSTMUnit",
    "LayerNorm",
    "Log",
    "MatMul",
    "MultinomialLogisticLoss",
    "Multiply",
    "NonMaximumSuppression",
    "Normalize",
    "PReLU",
    "Param",
    "Parameter",
    "Permute",
    "Pooling",
    "Power",
    "PriorBox",
    "ROIPooling",
    "ReLU",
    "ReLU6",
    "Reduction",
    "Reshape",
    "Scale",
    "Shape",
    "ShuffleChannel",
    "Sigmoid",
    "SigmoidCrossEntropyLoss",
    "Silence",
    "Slice",
    "SmoothL1Loss",
    "Softmax",
    "SoftmaxWithLoss",
    "Split",
    "Swish",
    "TanH",
    "Threshold",
    "Tile",
    "Unroll",
]
