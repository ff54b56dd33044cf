"""Export to ONNX. Importing this fills the table of converters, but does not import onnx."""

from torchdag.interop.onnx import detection, elementwise, linear, loops, normalization, shaping, windows  # noqa: F401
from torchdag.interop.onnx.export import export_onnx

__all__ = ["export_onnx"]
