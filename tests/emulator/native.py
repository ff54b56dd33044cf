"""Loads the libraries that stand in for torch's and NVIDIA's."""

import ctypes
import sys

from emulator import build

if "torch" in sys.modules:
    raise ImportError("Import the emulator before torch, which looks for CUDA only once.")

_device = ctypes.CDLL(build.device_library(), ctypes.RTLD_GLOBAL)
_driver = ctypes.CDLL(build.driver_library())


def call(name, *numbers):
    function = _device[f"emulator_{name}"]
    function.restype = ctypes.c_char_p
    if error := function(*map(ctypes.c_int64, numbers)):
        raise RuntimeError(error.decode())


def number(name):
    """One of the device's numbers, to read or set through its `value`."""
    return ctypes.POINTER(ctypes.c_int64).in_dll(_device, f"emulator_{name}").contents


call("start")
