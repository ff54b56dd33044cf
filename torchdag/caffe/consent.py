"""A prototxt names the modules of its Python layers, and importing one runs it. So someone has to agree."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from torchdag.caffe.alias import caffe_modules
from torchdag.caffe.layer import Layer
from torchdag.caffe.python_layer import Python
from torchdag.errors import DefinitionError
from torchdag.graph.filtering import filter_layers
from torchdag.graph.node import describe
from torchdag.layers.definition import LayerDef, NetDef

is_given = False  # for the whole process, by `install`


def install(*, allow_python: bool = False) -> None:
    """From now on, `import caffe` gives this package. `allow_python` lets every net import its Python layers."""
    global is_given
    sys.modules.update(caffe_modules())
    is_given = allow_python or is_given


def require_consent(net: NetDef, allow_python: bool) -> NetDef:
    """The net, in which a layer that may not be imported is served without, where that can be done."""
    if allow_python or is_given or os.environ.get("TORCHDAG_ALLOW_PYTHON") == "1":
        return net
    for definition in filter_layers(net.layers, net.state):
        layer = definition.layer
        if _needs_consent(definition) and layer.without_import() is None:
            raise DefinitionError(
                f"{net.source}: {describe(definition.name, layer)} would import and run the module "
                f'"{getattr(layer, "module", "")}". If you trust this net and that code, import the module first '
                "(its class must extend caffe.Layer), pass allow_python=True, run python -m torchdag.caffe "
                "--allow-python, or set TORCHDAG_ALLOW_PYTHON=1."
            )
    layers = (
        replace(it, layer=it.layer.without_import() or it.layer) if _needs_consent(it) else it for it in net.layers
    )
    return replace(net, layers=tuple(layers))


def _needs_consent(definition: LayerDef) -> bool:
    layer = definition.layer
    return layer.imports_code and not (isinstance(layer, Python) and _is_imported(layer))


def _is_imported(layer: Python) -> bool:
    # Not getattr, with which a lazy module would import something.
    cls = getattr(sys.modules.get(layer.module), "__dict__", {}).get(layer.layer)
    return isinstance(cls, type) and issubclass(cls, Layer)
