"""Export to ONNX. Importing this fills the table of converters, but does not import onnx."""

from torchdag.interop.onnx import (  # noqa: F401
    detection,
    elementwise,
    forks,
    linear,
    loops,
    normalization,
    regions,
    shaping,
    windows,
)
from torchdag.interop.onnx.export import export_onnx

__all__ = ["export_onnx"]
