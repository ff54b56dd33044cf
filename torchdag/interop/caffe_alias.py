"""Makes `import caffe` find torchdag.caffe, which is loaded only then."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def caffe_modules() -> dict[str, ModuleType]:
    package = importlib.import_module("torchdag.caffe")
    found = [module.name for module in pkgutil.walk_packages(package.__path__, "torchdag.caffe.")]
    names = ["torchdag.caffe", *(name for name in found if not name.endswith("__main__"))]
    return {name.removeprefix("torchdag."): importlib.import_module(name) for name in names}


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
