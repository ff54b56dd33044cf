"""Makes `import caffe` find this package."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def caffe_modules() -> dict[str, ModuleType]:
    """This package's modules by their names in pycaffe. Importing the package has loaded them all."""
    return {
        name.removeprefix("torchdag."): module
        for name, module in sys.modules.copy().items()
        if f"{name}.".startswith("torchdag.caffe.") and not name.endswith("__main__")
    }


@contextmanager
def importing_as_caffe() -> Iterator[None]:
    """For the module of a Python layer, whose class must extend our Layer even where real Caffe is installed."""
    modules = caffe_modules()
    hidden = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(hidden)
