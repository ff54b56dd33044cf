"""torchdag: a neural-net engine without autograd, on torch's tensors and kernels."""

import sys

from torchdag import cells, data, layers
from torchdag.blobs import Blob
from torchdag.builder import Builder
from torchdag.caffe import python_layer  # it registers the layer
from torchdag.errors import Error
from torchdag.explaining import explain
from torchdag.gradient_check import check_gradients
from torchdag.interop.drawing import draw
from torchdag.interop.module import as_module
from torchdag.interop.onnx import export_onnx
from torchdag.layers.base import Layer
from torchdag.layers.definition import ParamSpec, Rule
from torchdag.layers.registry import register_layer
from torchdag.net import Net
from torchdag.profiling import profile
from torchdag.program import Program
from torchdag.recurrent import unroll
from torchdag.runtime.replay.executors import register_executor
from torchdag.scope import Scope
from torchdag.solvers import SGD, AdaDelta, AdaGrad, Adam, AdamW, Nesterov, RMSProp, Solver, schedules
from torchdag.traced.importing import from_torch
from torchdag.traced.scan import scan
from torchdag.version import __version__ as __version__

sys.modules["torchdag.interop.python_layer"] = python_layer  # where nets that 0.1 pickled look for its class

__all__ = [
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Blob",
    "Builder",
    "Error",
    "Layer",
    "Nesterov",
    "Net",
    "ParamSpec",
    "Program",
    "RMSProp",
    "Rule",
    "Scope",
    "Solver",
    "as_module",
    "cells",
    "check_gradients",
    "data",
    "draw",
    "explain",
    "export_onnx",
    "from_torch",
    "layers",
    "profile",
    "register_executor",
    "register_layer",
    "scan",
    "schedules",
    "unroll",
]
