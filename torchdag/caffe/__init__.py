"""pycaffe's interface, on torchdag: `import torchdag.caffe as caffe`."""

from typing import NoReturn

from torchdag.caffe import io, proto
from torchdag.caffe.classifier import Classifier
from torchdag.caffe.consent import install
from torchdag.caffe.lacking import refuse
from torchdag.caffe.layer import TEST, TRAIN, Layer, layer_type_list
from torchdag.caffe.mode import Timer, init_log, log, set_device, set_mode_cpu, set_mode_gpu, set_random_seed
from torchdag.caffe.net import Net
from torchdag.caffe.net_spec import NetSpec, layers, params, to_proto
from torchdag.caffe.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)

__version__ = "1.0.0"  # of the interface, which is what scripts ask for

__all__ = [
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Classifier",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Timer",
    "get_solver",
    "init_log",
    "install",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
    "to_proto",
]


def __getattr__(name: str) -> NoReturn:
    refuse("caffe", name, __all__)
