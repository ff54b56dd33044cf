"""An ONNX model as plain records, and their translation into protobuf's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdag.formats.blobs import require_room
from torchdag.formats.files import FilePath
from torchdag.version import __version__

OPSET = 17  # the first with LayerNormalization
IR_VERSION = 8  # the one that came with it; runtimes refuse a newer one than they know
_HEADER_BYTES = 256  # more than a tensor takes besides its name and its numbers

Array = NDArray[Any]


class Port(NamedTuple):
    """An input or an output, which holds float32. A size that varies is a name, or None."""

    name: str
    dims: Sequence[int | str | None]


class Op(NamedTuple):
    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass
class Body:
    """The model's graph, or that of a loop."""

    name: str
    ops: list[Op] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)


def model_proto(onnx: Any, body: Body, constants: dict[str, Array], path: FilePath) -> Any:
    """The ModelProto. `path` is for the error about a model that is too large."""
    model = onnx.helper.make_model(
        _graph_proto(onnx.helper, body),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="torchdag",
        producer_version=__version__,
    )
    size = sum(array.nbytes + len(name.encode()) + _HEADER_BYTES for name, array in constants.items())
    require_room(path, model.ByteSize() + size, "Export a part of the net, by naming earlier outputs.")
    for name, array in constants.items():  # in place, since each of onnx's helpers would copy the weights
        tensor = model.graph.initializer.add(name=name, dims=array.shape)
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.raw_data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return model


def _graph_proto(helper: Any, body: Body) -> Any:
    def attribute(value: Any) -> Any:
        if isinstance(value, Body):
            return _graph_proto(helper, value)
        return helper.np_dtype_to_tensor_dtype(np.dtype(value)) if isinstance(value, type) else value

    def ports(ports: Sequence[Port]) -> list[Any]:
        return [helper.make_tensor_value_info(name, attribute(np.float32), dims) for name, dims in ports]

    nodes = [
        helper.make_node(kind, inputs, outputs, outputs[0], **{key: attribute(it) for key, it in attributes.items()})
        for kind, inputs, outputs, attributes in body.ops
    ]
    return helper.make_graph(nodes, body.name, ports(body.inputs), ports(body.outputs))
