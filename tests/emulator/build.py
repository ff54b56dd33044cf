"""Compiles the emulator's libraries, once for each content. It runs before torch is imported, so it cannot use it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).resolve().parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
_VERSION = importlib.metadata.version("torch")
CACHE = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions") / "emulator"


def digest(*texts, files=()):
    contents = [text.encode() for text in texts] + [path.read_bytes() for path in sorted(files)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:20]


def library(source, flags, headers=()):
    """The path of a shared library made from this text."""
    # Checkouts share a library, wherever they lie.
    settings = " ".join(flags).replace(str(FOLDER), "")
    path = CACHE / f"{digest(source, settings, _VERSION, files=headers)}.so"
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            compiler, draft = shlex.split(os.environ.get("CXX", "c++")), path.with_suffix(".draft")
            command = [*compiler, "-shared", "-fPIC", "-x", "c++", "-", *flags, "-o", draft]
            result = subprocess.run(command, input=source, capture_output=True, text=True)
            if result.returncode != 0:
                raise RuntimeError(f"The emulator could not compile a library:\n{result.stderr[:6000]}")
            draft.replace(path)
    return path


def device_library():
    flags = (f"-I{FOLDER / 'device'}", f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}")
    flags += ("-std=c++20", "-ltorch_cpu", "-lc10", "-Wl,-soname,libtorch_cuda.so")
    return library('#include "device.cpp"', flags, (FOLDER / "device").iterdir())


def driver_library():
    return library((FOLDER / "driver.cpp").read_text(), ("-ldl", "-Wl,-soname,libcuda.so.1"))
