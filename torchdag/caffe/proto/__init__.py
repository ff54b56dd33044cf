"""Caffe's protobuf messages."""

from torchdag.caffe.proto import caffe_pb2

__all__ = ["caffe_pb2"]
