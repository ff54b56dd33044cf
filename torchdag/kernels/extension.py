"""Loads the native kernels on first use, and falls back to their twins when that fails."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from torchdag.kernels.build import Recipe, cpu_recipe, cuda_recipe
from torchdag.kernels.cache import load_library

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCE_FOLDER = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_RECIPES: dict[str, Callable[[Path], Recipe]] = {"cpu": cpu_recipe, "cuda": cuda_recipe}
_ADVICE = {
    "cpu": (
        "torchdag could not build its C++ extension. Results are the same, but nets run from Python on plain torch "
        "kernels, unfused, so they are up to several times slower. To mend it, install a C++ compiler "
        "(apt install g++, or xcode-select --install) or point CXX at one. `torchdag build` tries again."
    ),
    "cuda": (
        "torchdag could not build its CUDA kernels. Results are the same, but element-wise runs, Split's backward, "
        "solver updates and random draws take several launches each. To mend it, install the CUDA toolkit that matches "
        "torch.version.cuda, and put nvcc on PATH or set CUDA_HOME. `torchdag build --cuda` tries again."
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
    loaded = _load_once("cpu")
    if loaded and torch.device(device).type == "cuda":
        _load_once("cuda")
    return loaded


def has_kernels(device: torch.device) -> bool:
    """Whether our ops are native on the device, and not their twins."""
    return load_extension(device) and _loaded.get(device.type, False)


def _load_once(kind: str) -> bool:
    if kind in _loaded:
        return _loaded[kind]
    with _lock:
        if kind not in _loaded:
            try:
                load_library(_RECIPES[kind](SOURCE_FOLDER))
            except (OSError, RuntimeError) as error:
                _loaded[kind] = False  # Before the warning, which a filter may turn into an exception.
                message = f"{_ADVICE[kind]} TORCHDAG_EXTENSION=0 turns the extension off. The cause: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            else:
                _loaded[kind] = True
        return _loaded[kind]
