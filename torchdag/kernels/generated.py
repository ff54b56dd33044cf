"""The compiled kernels of fused programs on a GPU. Planning compiles each, and its first launch asks for it here."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from torchdag.kernels import nvrtc
from torchdag.kernels.codegen import Form, kernel_source


def compiles(form: Form, device: torch.device) -> bool:
    """Whether the form has a kernel for the device. If not, its calls are better left to torch."""
    if not form.fits():
        return False
    try:
        _image(form, torch.cuda.get_device_capability(device))
    except RuntimeError as error:
        message = f"torchdag could not compile a fused CUDA kernel, so torch's kernels take its place: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


@cache
def _image(form: Form, capability: tuple[int, int]) -> bytes:
    return nvrtc.cubin(kernel_source(form), capability)


def _fused_image(form: Sequence[int], device: int) -> Tensor:
    image = _image(Form.from_numbers(form), torch.cuda.get_device_capability(device))
    return torch.frombuffer(bytearray(image), dtype=torch.uint8)


_library = torch.library.Library("torchdag", "FRAGMENT")
_library.define("fused_image(int[] form, int device) -> Tensor")
_library.impl("fused_image", _fused_image, "CompositeExplicitAutograd")
