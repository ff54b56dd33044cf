"""What goes into each native library, and how torch.utils.cpp_extension is run on it."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from torchdag.kernels.build_log import is_transient, telling_lines

# The instruction sets that torch's own kernels use at each level; at::vec picks its code by the macro.
_CAPABILITY_FLAGS = {
    "AVX2": ("-mavx2", "-mfma", "-mf16c"),
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c", "-mprefer-vector-width=512"),
}

# cpp_extension finds its tools through the environment, logs, and loads what it builds. In a process of its own
# none of that touches the user's, and a library that cannot be loaded is never published.
_BUILD_SCRIPT = """
import json, os, sys
from torch.utils import cpp_extension

# It gives this path to the linker unquoted, so the path must have no space.
os.symlink(cpp_extension.TORCH_LIB_PATH, "torch-lib")
cpp_extension.TORCH_LIB_PATH = "torch-lib"
cpp_extension.load(**json.loads(sys.argv[1]), is_python_module=False)
"""


class LastingFailure(RuntimeError):
    """A build failed, and would fail again with the same sources and tools."""


@dataclass(frozen=True)
class Recipe:
    """One library's sources and flags."""

    name: str
    sources: tuple[Path, ...]
    headers: tuple[Path, ...]
    cxx_flags: tuple[str, ...]
    nvcc_flags: tuple[str, ...] = ()


def cpu_recipe(folder: Path) -> Recipe:
    """Every ``.cpp`` file outside ``cuda``, for the vector instructions that torch itself uses on this CPU."""
    # Without OpenMP at::parallel_for runs on one thread. Apple's compiler takes the flag only indirectly.
    openmp = ("-Xpreprocessor", "-fopenmp") if sys.platform == "darwin" else ("-fopenmp",)
    # Loops with roots or choices are vectorised only if they need not set errno or raise exceptions in order.
    flags: tuple[str, ...] = ("-O3", "-fno-math-errno", "-fno-trapping-math", *openmp)
    capability = torch.backends.cpu.get_cpu_capability()
    if capability in _CAPABILITY_FLAGS:
        flags += (*_CAPABILITY_FLAGS[capability], f"-DCPU_CAPABILITY={capability}", f"-DCPU_CAPABILITY_{capability}")
    sources = tuple(path for path in _files(folder, "**/*.cpp") if path.parent != folder / "cuda")
    headers = tuple(path for path in _files(folder, "**/*.h") if path.parent != folder / "cuda")
    return Recipe("torchdag_cpu", sources, headers, flags)


def cuda_recipe(folder: Path, capabilities: Collection[tuple[int, int]] = ()) -> Recipe:
    """Everything in the folder's ``cuda`` subfolder, for these compute capabilities or else the GPUs present."""
    if torch.version.cuda is None:
        raise RuntimeError(f"torch {torch.__version__} was built without CUDA")
    if not capabilities:
        if not torch.cuda.is_available():
            raise RuntimeError("torch sees no NVIDIA GPU")
        capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    targets = [f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}" for major, minor in sorted(capabilities)]
    sources = _files(folder, "cuda/*.cpp", "cuda/*.cu")
    headers = _files(folder, "common/*.h", "cuda/*.h", "cuda/*.cuh")
    return Recipe("torchdag_cuda", sources, headers, ("-O3",), ("-O3", *targets))


def _files(folder: Path, *patterns: str) -> tuple[Path, ...]:
    return tuple(sorted(path for pattern in patterns for path in folder.glob(pattern)))


def build(recipe: Recipe, directory: Path, environment: dict[str, str]) -> Path:
    """Compiles the library in an empty directory and returns its path, or raises RuntimeError."""
    arguments = {
        "name": recipe.name,
        "sources": [str(source) for source in recipe.sources],
        "extra_cflags": recipe.cxx_flags,
        "extra_cuda_cflags": recipe.nvcc_flags,
        "build_directory": str(directory),
    }
    result = subprocess.run(
        [sys.executable, "-c", _BUILD_SCRIPT, json.dumps(arguments)],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode == 0:
        return directory / f"{recipe.name}.so"
    message = f"the build ended with status {result.returncode}:\n{telling_lines(result.stdout)}"
    if result.returncode < 0 or is_transient(result.stdout):
        raise RuntimeError(message)
    raise LastingFailure(message)


def cuda_toolkit() -> Path | None:
    """The CUDA toolkit's folder. torch's own guess is wrong when the nvcc on PATH is a link or a wrapper script."""
    nvcc = shutil.which("nvcc")
    candidates = [Path(nvcc).resolve().parent.parent] if nvcc else []
    candidates.append(Path("/usr/local/cuda"))
    return next((folder for folder in candidates if (folder / "include" / "cuda_runtime.h").exists()), None)
