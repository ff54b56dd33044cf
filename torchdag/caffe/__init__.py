"""pycaffe's interface, on torchdag."""

from torchdag.caffe.layer import TEST, TRAIN, Layer

__all__ = ["TEST", "TRAIN", "Layer"]
