"""Has torchdag compile its CUDA sources, written and generated, with the C++ compiler."""

import os

from filelock import FileLock

from emulator import build
from torchdag.kernels import extension, nvrtc
from torchdag.kernels.build import Recipe

_INCLUDE = build.FOLDER / "include"
_HEADERS = sorted(_INCLUDE.rglob("*.h"))
# A GPU faults on a misaligned load, so here the process dies of one.
_FLAGS = (f"-I{_INCLUDE}", "-ffp-contract=off", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
_LAUNCHER = """
extern "C" int launch_fused(unsigned blocks, unsigned threads, void** arguments, void* stream) {
  return cudaLaunchKernel(fused, dim3(blocks), dim3(threads), arguments, 0, static_cast<cudaStream_t>(stream));
}
"""


def recipe(folder):
    kernels = sorted(folder.glob("cuda/*.cu"))
    sources = (*sorted(folder.glob("cuda/*.cpp")), *map(_including, kernels))
    headers = (*kernels, *sorted(folder.glob("cuda/*.*h")), *sorted(folder.glob("common/*.h")), *_HEADERS)
    return Recipe("torchdag_emulated_cuda", sources, headers, (*_FLAGS, f"-I{folder / 'cuda'}"))


def _including(kernel):
    """A C++ file that includes the kernel's, since torch would give a file named .cu to nvcc."""
    path = build.CACHE / f"{kernel.stem}_kernel.cpp"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_text(f'#include "{kernel.name}"\n')
    return path


def cubin(source, capability):
    flags = (*_FLAGS, "-std=c++17", "-nostdinc", "-include", "nvrtc_builtins.h")
    return os.fsencode(build.library(source + _LAUNCHER, flags, _HEADERS)) + b"\0"


def install():
    extension._RECIPES["cuda"] = recipe
    nvrtc.cubin = cubin
