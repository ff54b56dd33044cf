"""torchdag: a neural-net engine without autograd, on torch's tensors and kernels."""

from torchdag import cells, data, layers
from torchdag.builder import Builder
from torchdag.errors import Error
from torchdag.gradient_check import check_gradients
from torchdag.layers.base import Layer
from torchdag.layers.definition import ParamSpec, Rule
from torchdag.layers.registry import register_layer
from torchdag.net import Net
from torchdag.profiling import profile
from torchdag.program import Program
from torchdag.recurrent import unroll
from torchdag.runtime.executors import register_executor
from torchdag.scope import Blob, Scope
from torchdag.solvers import SGD, Adam, Solver

__all__ = [
    "SGD",
    "Adam",
    "Blob",
    "Builder",
    "Error",
    "Layer",
    "Net",
    "ParamSpec",
    "Program",
    "Rule",
    "Scope",
    "Solver",
    "cells",
    "check_gradients",
    "data",
    "layers",
    "profile",
    "register_executor",
    "register_layer",
    "unroll",
]
