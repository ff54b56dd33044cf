"""The table from layer class to converter, the walk that applies it, and what a converter writes with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from torchdag.errors import DefinitionError
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.parameters import Parameter
from torchdag.graph.sizes import Dim, Sizes, Varying
from torchdag.interop.onnx.model import Array, Body, Op
from torchdag.layers import Shape
from torchdag.layers.base import Layer, require
from torchdag.layers.composite import Composite

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[type[Layer], Callable[..., Any]] = {}  # by exact class: a subclass may compute anything


def converts(*classes: type[Layer]) -> Callable[[Converter], Converter]:
    """A converter takes the layer, a NodeContext and the bottoms. It returns the top's name, or a list for several.

    It refuses options with `require`.
    """

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(classes, converter))
        return converter

    return register


class NeedsFixed(Exception):
    """A converter has to know a size that varies. The export starts again, with that size fixed."""

    def __init__(self, dim: Varying, node: Node) -> None:
        self.dim, self.node = dim, node


@dataclass(frozen=True)
class Blob:
    name: str  # in the model
    dims: tuple[Dim, ...]

    @property
    def shape(self) -> Shape:
        """The shape for the declared inputs, to resolve axes with. A size for the model comes from `ctx.fixed`."""
        return tuple(dim.size if isinstance(dim, Varying) else dim for dim in self.dims)


# A number stands for a float32 constant, and a list for one of int64.
Operand = Blob | str | float | Sequence[int] | Array


@dataclass
class Writer:
    """One attempt at a model."""

    graph: Graph
    params: Mapping[Parameter, Array]
    sizes: Sizes
    body: Body
    reserved: dict[str, str] = field(default_factory=dict)  # the names that the net's outputs get, by value
    state_inputs: dict[str, str] = field(default_factory=dict)  # and the first states of its loops
    constants: dict[str, Array] = field(default_factory=dict)
    refusals: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)
    _by_address: dict[Any, str] = field(default_factory=dict)

    def new_name(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken or not name:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name

    def constant(self, array: Array, name: str) -> str:
        """The array's name in the model. Layers that share a parameter share its constant."""
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key not in self._by_address:
            self._by_address[key] = self.new_name(name)
            self.constants[self._by_address[key]] = array
        return self._by_address[key]

    def convert(self, graph: Graph, nodes: Sequence[Node], names: dict[str, str]) -> None:
        """Adds the layers to the present body, and their tops to `names`, which has the model's name for each value."""
        for node in nodes:
            bottoms = [Blob(names[bottom], self.sizes.dims(graph, bottom)) for bottom in node.bottoms]
            start = len(self.body.ops)
            try:
                require(node.live_rows is None, "it must not see the masked rows, which ONNX cannot leave out.")
                converter = CONVERTERS.get(type(node.layer), _refuse)
                result = converter(node.layer, NodeContext(self, graph, node), *bottoms)
            except DefinitionError as error:
                self.refusals[f"{node}: {error}"] = None
                result = list(node.tops)
            tops = result if isinstance(result, list) else [result]

            # What the layer computed itself goes by its blob's name. The rest is a bottom or a constant.
            ops, reserved = self.body.ops[start:], self.reserved if graph is self.graph else {}
            computed = {name for op in ops for name in op.outputs}
            renamed = {
                top: reserved.get(value) or self.new_name(value)
                for value, top in zip(node.tops, tops, strict=True)
                if top in computed
            }
            for op in ops:
                for listed in (op.inputs, op.outputs):
                    listed[:] = [renamed.get(name, name) for name in listed]
            names.update((value, renamed.get(top, top)) for value, top in zip(node.tops, tops, strict=True))


def _refuse(layer: Layer, ctx: NodeContext, *bottoms: Blob) -> None:
    cls = type(layer)
    if isinstance(layer, Composite):
        raise DefinitionError(
            "it is torch code. Call model.load_state_dict(net.state_dict(scope)), and then torch.onnx.export."
        )
    if layer.is_loss:
        raise DefinitionError("it is a loss.")
    if not cls.__module__.startswith("torchdag.") or layer.imports_code:
        raise DefinitionError(f"it runs Python code of its own ({cls.__module__}.{cls.__qualname__}).")
    if layer.dynamic and not bottoms:
        raise DefinitionError("it is a data layer; put an Input layer in its place.")
    raise DefinitionError("this type has no counterpart in ONNX.")


@dataclass(frozen=True)
class NodeContext:
    """All that the conversion of one layer may use besides its bottoms."""

    writer: Writer
    graph: Graph
    node: Node

    @property
    def params(self) -> list[Array]:
        uses = self.graph.uses[self.node.name]
        return [self.writer.params[self.graph.slots[use.slot]].reshape(use.param.shape) for use in uses]

    @property
    def top_dims(self) -> list[tuple[Dim, ...]]:
        return [self.writer.sizes.dims(self.graph, top) for top in self.node.tops]

    def fixed(self, dims: Sequence[Dim]) -> Shape:
        """Sizes that go into the model as numbers."""
        for dim in dims:
            if isinstance(dim, Varying):
                raise NeedsFixed(dim, self.node)
        return tuple(dim for dim in dims if isinstance(dim, int))

    def name(self, operand: Operand) -> str:
        if isinstance(operand, Blob | str):
            return operand if isinstance(operand, str) else operand.name
        if not isinstance(operand, np.ndarray):
            with np.errstate(over="ignore"):  # a bound beyond float32 is as good as infinite
                operand = np.array(operand, np.int64 if isinstance(operand, Sequence) else np.float32)
        return self.writer.constant(operand, f"{self.node.name}/constant")

    def ops(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """An op with `count` outputs."""
        outputs = [self.writer.new_name(f"{self.node.name}/{kind}") for _ in range(count)]
        self.writer.body.ops.append(Op(kind, [*map(self.name, inputs)], outputs, attributes))
        return list(outputs)

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def chain(self, kind: str, first: Operand, *others: Operand) -> str:
        """A binary op over any number of operands."""
        for other in others:
            first = self.op(kind, first, other)
        return self.name(first)

    def affine(self, blob: Operand, scale: float, shift: float = 0) -> str:
        product = blob if scale == 1 else self.op("Mul", blob, scale)
        return self.op("Add", product, shift) if shift else self.name(product)

    def unsqueeze(self, blob: Operand, count: int) -> str:
        """The blob with `count` more axes at the end."""
        return self.op("Unsqueeze", blob, range(-count, 0)) if count else self.name(blob)

    def indices(self, blob: Blob) -> str:
        """Indices for Gather, which refuses an index that is too large, but would count a negative one from the end."""
        return self.op("Cast", self.op("Where", self.op("Less", blob, 0), 2**30, blob), to=np.int64)

    def shape(self, dims: Sequence[Dim], source: Blob) -> Operand:
        """The sizes as a tensor. Those that vary are read from the axes of `source` that have them."""
        known = self.fixed([dim for dim in dims if isinstance(dim, int) or dim not in source.dims])
        if len(known) == len(dims):
            return known
        shape = self.op("Shape", source)
        parts = [[dim] if isinstance(dim, int) else self.op("Gather", shape, [source.dims.index(dim)]) for dim in dims]
        return self.op("Concat", *parts, axis=0)

    def reshape(self, blob: Operand, dims: Sequence[Dim], source: Blob | None = None) -> str:
        """One of the sizes that vary is inferred. Any others are those of axes of `source`, by default the blob."""
        if isinstance(blob, Blob):
            if blob.dims == tuple(dims):
                return blob.name
            source = source or blob
        source = source or Blob("", ())
        varying = [axis for axis, dim in enumerate(dims) if isinstance(dim, Varying)]
        sizes, attributes = list(dims), {"allowzero": 1} if 0 in dims else {}
        if varying and not attributes:
            sizes[next((axis for axis in varying if dims[axis] not in source.dims), varying[-1])] = -1
            for axis in varying:
                if source is blob and source.dims[axis : axis + 1] == (sizes[axis],):
                    sizes[axis] = 0  # copies it
        return self.op("Reshape", blob, self.shape(sizes, source), **attributes)
