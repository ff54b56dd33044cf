"""The passes in order: filter, wire, insert Splits, infer shapes, share parameters. A step gets the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torchdag import limits
from torchdag.errors import DefinitionError
from torchdag.graph.alignment import aligned
from torchdag.graph.filtering import filter_layers, name_uniquely, unique_names
from torchdag.graph.graph import Graph
from torchdag.graph.node import Inside, Node
from torchdag.graph.open_inputs import GIVE_A_SHAPE, IMAGE, assume_shapes
from torchdag.graph.parameters import Parameter, Slot, Use, collect_uses, share_parameters
from torchdag.graph.shapes import explaining, node_shapes
from torchdag.graph.splits import insert_splits
from torchdag.graph.steps import build_step
from torchdag.graph.wiring import wire
from torchdag.layers import InitialState, Input, Shape, Unroll
from torchdag.layers.base import require
from torchdag.layers.composite import Composite
from torchdag.layers.definition import LayerDef, NetDef
from torchdag.layers.looping import Looping


def build_graph(net: NetDef) -> Graph:
    try:
        _check_size(net)
        return _with_open_inputs(net, name_uniquely(filter_layers(net.layers, net.state)))
    except DefinitionError as error:
        raise DefinitionError(f"{net.source}: {error}" if net.source else str(error)) from None


def _with_open_inputs(net: NetDef, layers: Sequence[LayerDef]) -> Graph:
    """A size of 1 x 1 is taken for a placeholder only if the net does not work at that size, but does at an image's."""
    settled, shapeless = assume_shapes(layers, placeholders=False)
    try:
        return _assemble(net, settled, shapeless)
    except DefinitionError as error:
        enlarged, assumed = assume_shapes(layers, placeholders=True)
        if assumed != shapeless:
            with suppress(DefinitionError):
                return _assemble(net, enlarged, assumed)
        if not shapeless:
            raise
        raise DefinitionError(
            f"{error}\nThe input(s) {shapeless} have no shape, so {IMAGE} was tried. "
            f"To give the real one, {GIVE_A_SHAPE.format(shapeless[0])}."
        ) from None


def _assemble(net: NetDef, layers: Sequence[LayerDef], assumed_inputs: Sequence[str]) -> Graph:
    assembler = Assembler(net)
    graph = assembler.graph(*wire(layers, net))
    assembler.slots.update(share_parameters(graph.uses))
    return replace(graph, assumed_inputs=tuple(assumed_inputs))


def _check_size(net: NetDef) -> None:
    count, pending = 0, [(net, 0)]
    while pending:
        inner, depth = pending.pop()
        limits.LOOPS.check(depth, "The net")
        limits.LAYERS.check(count := count + len(inner.layers), "The net")
        pending += [(item.layer.step, depth + 1) for item in inner.layers if isinstance(item.layer, Unroll)]


@dataclass(frozen=True)
class Assembler:
    """Makes the graphs of a net and of its steps, which all find their parameters in one table."""

    net: NetDef
    slots: dict[Slot, Parameter] = field(default_factory=dict)

    def graph(self, wired: Sequence[Node], blob_names: Mapping[str, str]) -> Graph:
        nodes, shapes, uses = list[Node](), dict[str, Shape](), {}
        for unsettled in insert_splits(wired, blob_names):
            bottoms = [shapes[value] for value in unsettled.bottoms]
            node, tops, uses[unsettled.name] = self.settle(aligned(unsettled, nodes, shapes), bottoms)
            nodes.append(node)
            shapes.update(zip(node.tops, tops, strict=True))
        fed = [node for node in nodes if node.is_input]
        fed += [node for node in nodes if isinstance(node.layer, InitialState)]
        inputs = {blob_names.get(top, top): top for node in fed for top in node.tops}
        outputs = _outputs(wired, blob_names)
        return Graph(
            self.net.name, nodes, blob_names, inputs, outputs, shapes, uses, self.slots, self.net.force_backward
        )

    def settle(self, node: Node, bottoms: Sequence[Shape]) -> tuple[Node, list[Shape], list[Use]]:
        """The node with its step if it has one, the shapes of its tops, and its parameters."""
        if isinstance(node.layer, Looping):
            with explaining(node, bottoms):
                step, tops, uses = build_step(node, node.layer, bottoms, self.net.state, self.graph)
            return replace(node, step=step), tops, uses
        if isinstance(node.layer, Composite):
            with explaining(node, bottoms):
                inside = self._inside(node, node.layer, bottoms)
            uses = collect_uses(node, node.layer.params(bottoms))
            uses = [use._replace(slot=it.slot) for use, it in zip(uses, node.layer.holdings(), strict=True)]
            return replace(node, inside=inside), inside.outline.top_shapes, uses
        tops, params = node_shapes(node, bottoms)
        return node, tops, collect_uses(node, params)

    def _inside(self, node: Node, layer: Composite, bottoms: Sequence[Shape]) -> Inside:
        names = tuple(unique_names(node.bottom_names))
        outline = layer.outline(bottoms, names)
        require(len(outline.top_shapes) == len(node.tops), f"its code gives {len(outline.top_shapes)} tensor(s).")
        parts = [("inputs()", Input(shape=tuple(bottoms)), (), names)] if names else []
        nodes = [
            Node(name, part, reads, writes, (0.0,) * len(writes), (True,) * len(reads))
            for name, part, reads, writes in (*parts, *outline.operators)
        ]
        return Inside(self.graph(nodes, {top: top for inner in nodes for top in inner.tops}), outline, node.tops)


def _outputs(nodes: Sequence[Node], blob_names: Mapping[str, str]) -> tuple[str, ...]:
    """The blobs that no layer reads, and those with a loss weight."""
    read = {bottom for node in nodes for bottom in node.bottoms}
    return tuple(
        top
        for node in nodes
        for top, weight in zip(node.tops, node.loss_weights, strict=True)
        if blob_names.get(top) == top and (weight or top not in read)
    )
