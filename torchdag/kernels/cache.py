"""Keeps built libraries on disk, safe against killed builds, concurrent builds and damaged files."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from torchdag.kernels.build import Recipe, build


def load_library(recipe: Recipe) -> None:
    """Loads the recipe's library into this process, building it first unless the cache has it."""
    if not recipe.sources:
        raise RuntimeError("its sources are missing from this installation")
    folder = cache_folder(recipe)
    if _load_cached(folder):
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RuntimeError(f"{error}. Set TORCH_EXTENSIONS_DIR to a folder that can be written.") from error
    # The system releases this lock when its holder dies, unlike the one that cpp_extension takes.
    with FileLock(folder / "lock"):
        if not _load_cached(folder):
            _remove_leftovers(folder)
            torch.ops.load_library(str(_build_and_publish(recipe, folder)))


def cache_folder(recipe: Recipe) -> Path:
    """A folder named for everything that the library depends on, which cpp_extension's own naming is not."""
    facts = (
        [(path.name, _digest(path.read_bytes())) for path in recipe.sources + recipe.headers],
        (recipe.cxx_flags, recipe.nvcc_flags),
        (str(torch.__version__), torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        (sys.implementation.cache_tag, sys.platform, platform.machine(), platform.libc_ver()),
    )
    return _cache_root() / f"{recipe.name}-{_digest(repr(facts).encode())}"


def _cache_root() -> Path:
    if root := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(root).absolute()
    # cpp_extension's default, worked out here because importing it is slow and logs.
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "torch_extensions"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "torch_extensions"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _load_cached(folder: Path) -> bool:
    for library in folder.glob("*.so"):
        try:
            # A library is named by its digest, because loading a truncated one can crash the process.
            if _digest(library.read_bytes()) == library.stem:
                torch.ops.load_library(str(library))
                return True
        except OSError:
            continue  # Just removed by another process, or linked against something that is gone.
    return False


def _remove_leftovers(folder: Path) -> None:
    for library in folder.glob("*.so"):
        library.unlink()
    for directory in folder.glob("build-*"):
        shutil.rmtree(directory, ignore_errors=True)


def _build_and_publish(recipe: Recipe, folder: Path) -> Path:
    # A fresh directory each time: the compilers of a killed build may still be writing to the last one.
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder, ignore_cleanup_errors=True) as directory:
        library = build(recipe, Path(directory))
        return library.replace(folder / f"{_digest(library.read_bytes())}.so")
