"""Layers from forks of Caffe that deployed models use."""

from torchdag.layers.forks.detection_output import DetectionOutput
from torchdag.layers.forks.interp import Interp
from torchdag.layers.forks.mobile import ConvolutionDepthwise, ReLU6, ShuffleChannel
from torchdag.layers.forks.normalize import Normalize
from torchdag.layers.forks.prior_box import PriorBox
from torchdag.layers.forks.rcnn import ROIPooling, SmoothL1Loss
from torchdag.layers.forks.suppression import NonMaximumSuppression

__all__ = [
    "ConvolutionDepthwise",
    "DetectionOutput",
    "Interp",
    "NonMaximumSuppression",
    "Normalize",
    "PriorBox",
    "ROIPooling",
    "ReLU6",
    "ShuffleChannel",
    "SmoothL1Loss",
]
