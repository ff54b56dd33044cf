"""Loads the native kernels on first use, and falls back to their twins when that fails."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from torchdag.kernels import self_check
from torchdag.kernels.build import Recipe, cpu_recipe, cuda_recipe
from torchdag.kernels.cache import load_library
from torchdag.kernels.folders import SOURCE_FOLDER as SOURCE_FOLDER

_RECIPES: dict[str, Callable[[Path], Recipe]] = {"cpu": cpu_recipe, "cuda": cuda_recipe}
_ADVICE = {
    "cpu": (
        "torchdag could not build its C++ extension. Results are the same, but nets run from Python on plain torch "
        "kernels, unfused, so they are up to several times slower. To mend it, install a C++ compiler "
        "(apt install g++, or xcode-select --install) or point CXX at one. `torchdag build` tries again."
    ),
    "cuda": (
        "torchdag could not use its CUDA kernels. Results are the same, but solver updates, label checks and random "
        "draws take many launches each, made from Python. To mend it, install the CUDA toolkit that matches "
        "torch.version.cuda, and put nvcc on PATH or set CUDA_HOME. `torchdag build --cuda` tries again."
    ),
    "generated": (
        "torchdag could not generate CUDA kernels. Results are the same, but each element-wise op takes a launch of "
        "its own. It needs Linux, an NVIDIA GPU, and the NVRTC library that comes with torch."
    ),
}

_lock = threading.RLock()
_loaded: dict[str, bool] = {}


def load_extension(device: torch.device | str = "cpu") -> bool:
    """Loads the native kernels for a device, building them the first time on this machine.

    Returns whether the CPU library, which also holds native replay, is loaded. A library that cannot be built costs
    one warning, and its ops run as their twins. ``TORCHDAG_EXTENSION=0`` in the environment skips both, silently.
    """
    if os.environ.get("TORCHDAG_EXTENSION") == "0":
        return _loaded.get("cpu", False)  # A library cannot be unloaded.
    loaded = _once("cpu", lambda: load_library(_RECIPES["cpu"](SOURCE_FOLDER)))
    if loaded and _is_served(torch.device(device)):
        _once("cuda", lambda: _load_cuda(torch.device(device)))
    return loaded


def has_kernels(device: torch.device) -> bool:
    """Whether our ops are native on the device, and not their twins."""
    return load_extension(device) and _loaded.get(device.type, False)


def can_fuse(device: torch.device) -> bool:
    """Whether fused programs have kernels on the device. On a GPU they are generated, which needs no toolkit."""
    if not load_extension():
        return False
    if _is_served(device):
        return _once("generated", lambda: self_check.check_generated(device))
    return device.type == "cpu"


def _is_served(device: torch.device) -> bool:
    """Whether the device is a GPU that our kernels may run on."""
    return device.type == "cuda" and os.environ.get("TORCHDAG_EXTENSION") not in ("0", "cpu")


def _load_cuda(device: torch.device) -> None:
    load_library(_RECIPES["cuda"](SOURCE_FOLDER))
    try:
        self_check.check_library(device)
    except RuntimeError:
        torch.ops.torchdag.use_cuda_kernels(False)
        raise


def _once(kind: str, load: Callable[[], None]) -> bool:
    if kind in _loaded:
        return _loaded[kind]
    with _lock:
        if kind not in _loaded:
            try:
                load()
            except (OSError, RuntimeError) as error:
                _loaded[kind] = False  # Before the warning, which a filter may turn into an exception.
                switch = "0 turns the extension off" if kind == "cpu" else "cpu turns our CUDA kernels off"
                message = f"{_ADVICE[kind]} TORCHDAG_EXTENSION={switch}. The cause: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            else:
                _loaded[kind] = True
        return _loaded[kind]
