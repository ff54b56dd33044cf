"""The built-in layers, and what a layer of your own needs. Importing this registers every built-in type."""

from torchdag.layers.activations import Dropout, ReLU, Sigmoid, Softmax, TanH
from torchdag.layers.arithmetic import Eltwise, Reduction, Scale
from torchdag.layers.base import Context, Param, Shape
from torchdag.layers.broadcasting import Add, MatMul, Multiply
from torchdag.layers.convolution import Convolution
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
from torchdag.layers.losses import Accuracy, EuclideanLoss, SoftmaxWithLoss
from torchdag.layers.lstm_unit import LSTMUnit
from torchdag.layers.normalization import LRN, BatchNorm, LayerNorm
from torchdag.layers.pooling import Pooling
from torchdag.layers.recurrent import LSTM, RNN
from torchdag.layers.shaping import Concat, Flatten, Permute, Reshape, Slice
from torchdag.layers.wiring import Input, Silence, Split

__all__ = [
    "LRN",
    "LSTM",
    "RNN",
    "Accuracy",
    "Add",
    "BatchNorm",
    "Concat",
    "Context",
    "Convolution",
    "ConvolutionDepthwise",
    "DetectionOutput",
    "Dropout",
    "Eltwise",
    "Embed",
    "EuclideanLoss",
    "Filler",
    "Flatten",
    "InitialState",
    "InnerProduct",
    "Input",
    "Interp",
    "LSTMUnit",
    "LayerNorm",
    "MatMul",
    "Multiply",
    "NonMaximumSuppression",
    "Normalize",
    "Param",
    "Permute",
    "Pooling",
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
    "Silence",
    "Slice",
    "SmoothL1Loss",
    "Softmax",
    "SoftmaxWithLoss",
    "Split",
    "TanH",
    "Unroll",
]
