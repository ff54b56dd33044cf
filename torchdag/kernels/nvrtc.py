"""Compiles CUDA source with NVRTC, the compiler that comes with every CUDA build of torch. It needs no GPU."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import sys
import tempfile
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from torchdag.kernels.folders import cache_root, digest

# Merging a product into a sum would round one of its uses otherwise than the rest, so that x * y - x * y is not 0.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--verbose")


def cubin(source: str, capability: tuple[int, int]) -> bytes:
    """The source's machine code for a kind of GPU, from the cache on disk if that has it."""
    path = cache_root() / "torchdag_kernels" / digest(repr((source, capability, _OPTIONS, _version())).encode())
    with contextlib.suppress(OSError):
        # A file starts with the digest of the rest, because loading a truncated image can crash the process.
        check, _, image = path.read_bytes().partition(b"\n")
        if check == digest(image).encode():
            return image
    image, _ = compile_source(source, capability)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, "image").write_bytes(digest(image).encode() + b"\n" + image)
            Path(scratch, "image").replace(path)
    return image


def compile_source(source: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """The machine code, and the compiler's log, which tells the registers and the local memory that it uses."""
    nvrtc, program = _library(), c_void_p()
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture=sm_{capability[0]}{capability[1]}")]

    def read(what: str) -> bytes:
        size = c_size_t()
        _check(getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size)))
        content = ctypes.create_string_buffer(size.value)
        _check(getattr(nvrtc, f"nvrtcGet{what}")(program, content))
        return content.raw

    _check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"fused.cu", 0, None, None))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(status, log)
        return read("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _check(status: int, log: str = "") -> None:
    if status != 0:
        raise RuntimeError(f"{_library().nvrtcGetErrorString(status).decode()}\n{log[:2000]}".strip())


@cache
def _version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _check(_library().nvrtcVersion(byref(major), byref(minor)))
    return major.value, minor.value


@cache
def _library() -> ctypes.CDLL:
    """pip puts NVRTC under `nvidia` in site-packages, and conda or a toolkit where the system looks."""
    major = torch.version.cuda.partition(".")[0] if torch.version.cuda else "*"
    name = "libnvrtc.so.11.2" if major == "11" else f"libnvrtc.so.{major}"
    found = [path for entry in sys.path for path in glob.glob(os.path.join(glob.escape(entry), "nvidia/*/lib", name))]
    if found:
        for builtins in Path(found[0]).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))  # NVRTC opens this by its name alone.
    nvrtc = ctypes.CDLL(found[0] if found else name)
    nvrtc.nvrtcGetErrorString.restype = c_char_p
    return nvrtc
