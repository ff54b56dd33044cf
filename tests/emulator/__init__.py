"""An emulated CUDA device for the CPU build of torch. Importing this turns it on: see README.md."""

from emulator import native

# isort: split
from emulator import cuda, kernels, operators

cuda.install()
operators.install()
kernels.install()


def recorded_on_streams():
    """How often memory has been marked as in use on another stream, from Python or C++."""
    return native.number("recorded_on_streams").value
