"""Where the native sources lie, and where what is built from them is kept."""

from __future__ import annotations

import hashlib
import os
import platform
import sys
import sysconfig
from pathlib import Path

import torch

from torchdag.kernels.build import Recipe

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCE_FOLDER = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


def cache_folder(recipe: Recipe) -> Path:
    """The library's folder in the user's cache, where it is built."""
    return cache_root() / _folder_name(recipe)


def shared_folder(recipe: Recipe) -> Path | None:
    """The library's folder in the Python environment. A cache that the user chose is the only place to look."""
    if os.environ.get("TORCH_EXTENSIONS_DIR"):
        return None
    return Path(sysconfig.get_path("data"), "lib", "torchdag", _folder_name(recipe))


def _folder_name(recipe: Recipe) -> str:
    """A name for everything that the library depends on, which cpp_extension's own naming is not."""
    facts = (
        [(path.name, digest(path.read_bytes())) for path in recipe.sources + recipe.headers],
        (recipe.cxx_flags, recipe.nvcc_flags),
        (str(torch.__version__), torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        (sys.implementation.cache_tag, sys.platform, platform.machine(), platform.libc_ver()),
    )
    return f"{recipe.name}-{digest(repr(facts).encode())}"


def cache_root() -> Path:
    if root := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(root).absolute()
    # cpp_extension's default, worked out here because importing it is slow and logs.
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "torch_extensions"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "torch_extensions"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
