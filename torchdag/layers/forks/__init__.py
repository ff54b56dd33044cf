"""Layers from forks of Caffe that deployed models use."""

from torchdag.layers.forks.auto_crop import AutoCrop
from torchdag.layers.forks.bn import BN
from torchdag.layers.forks.detection_output import DetectionOutput
from torchdag.layers.forks.interp import Interp
from torchdag.layers.forks.lstm import Lstm
from torchdag.layers.forks.mobile import ConvolutionDepthwise, DepthwiseConvolution, ReLU6, ShuffleChannel
from torchdag.layers.forks.normalize import Normalize
from torchdag.layers.forks.ocr import CTCGreedyDecoder, Reverse, Transpose
from torchdag.layers.forks.prior_box import PriorBox, PriorBoxClustered
from torchdag.layers.forks.proposal import Proposal
from torchdag.layers.forks.rcnn import ROIPooling, SmoothL1Loss
from torchdag.layers.forks.regions import PSROIPooling, ROIAlign
from torchdag.layers.forks.selu import SeLu, SeLuDropout
from torchdag.layers.forks.senet import Axpy
from torchdag.layers.forks.suppression import NonMaximumSuppression
from torchdag.layers.forks.upsample import Upsample
from torchdag.layers.forks.yolo import Mish, Reorg
from torchdag.layers.forks.yolo_output import Yolov3DetectionOutput

__all__ = [
    "BN",
    "AutoCrop",
    "Axpy",
    "CTCGreedyDecoder",
    "ConvolutionDepthwise",
    "DepthwiseConvolution",
    "DetectionOutput",
    "Interp",
    "Lstm",
    "Mish",
    "NonMaximumSuppression",
    "Normalize",
    "PSROIPooling",
    "PriorBox",
    "PriorBoxClustered",
    "Proposal",
    "ROIAlign",
    "ROIPooling",
    "ReLU6",
    "Reorg",
    "Reverse",
    "SeLu",
    "SeLuDropout",
    "ShuffleChannel",
    "SmoothL1Loss",
    "Transpose",
    "Upsample",
    "Yolov3DetectionOutput",
]
