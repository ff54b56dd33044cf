"""Caffe's data layers, and its ways to read images and means. Importing this registers the layers."""

from torchdag.data.datums import Data
from torchdag.data.dummy import DummyData
from torchdag.data.hdf5 import HDF5Data, HDF5Output
from torchdag.data.image_lists import ImageData
from torchdag.data.images import read_image
from torchdag.data.memory import MemoryData, set_arrays
from torchdag.data.transform import read_mean

__all__ = [
    "Data",
    "DummyData",
    "HDF5Data",
    "HDF5Output",
    "ImageData",
    "MemoryData",
    "read_image",
    "read_mean",
    "set_arrays",
]
