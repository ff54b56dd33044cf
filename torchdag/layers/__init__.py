"""The built-in layers, and what a layer of your own needs. Importing this registers every built-in type."""

from torchdag.layers.activations import Dropout, ReLU, Sigmoid, Softmax, TanH
from torchdag.layers.arithmetic import Eltwise, Reduction, Scale
from torchdag.layers.base import Context, Param, Shape
from torchdag.layers.broadcasting import Add, MatMul, Multiply
from torchdag.layers.convolution import Convolution
from torchdag.layers.fillers import Filler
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
    "Dropout",
    "Eltwise",
    "Embed",
    "EuclideanLoss",
    "Filler",
    "Flatten",
    "InitialState",
    "InnerProduct",
    "Input",
    "LSTMUnit",
    "LayerNorm",
    "MatMul",
    "Multiply",
    "Param",
    "Permute",
    "Pooling",
    "ReLU",
    "Reduction",
    "Reshape",
    "Scale",
    "Shape",
    "Sigmoid",
    "Silence",
    "Slice",
    "Softmax",
    "SoftmaxWithLoss",
    "Split",
    "TanH",
    "Unroll",
]
