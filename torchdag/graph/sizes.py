"""Which sizes vary from call to call. The layers' own shape rules tell, when they are given larger inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, islice
from typing import NamedTuple

from torchdag.errors import DefinitionError
from torchdag.graph.cut import cut_graph
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node, Step
from torchdag.graph.shapes import explaining, frame_count, node_shapes, outlet_shape
from torchdag.layers import Shape
from torchdag.layers.base import require
from torchdag.layers.looping import Looping

_GROWTH = 61  # so large that no stride hides it
_TRIALS = 512  # of the smallest and of the largest sets of axes that might have to grow together

Shapes = dict[tuple[Graph, str], Shape]  # by value, in a net and in its steps


class Axis(NamedTuple):
    """An axis whose size the caller or the data decide."""

    value: str
    position: int


Group = frozenset[Axis]  # axes that grow together


@dataclass(frozen=True)
class Varying:
    """A size that follows some groups, with what it becomes as each of them grows."""

    size: int
    grown: frozenset[tuple[Group, int]]

    @property
    def groups(self) -> list[Group]:
        return [group for group, _ in self.grown]


Dim = int | Varying


@dataclass
class Sizes:
    """The sizes of all values, and which of them vary. Without `shapes`, they are the declared ones."""

    shapes: Shapes = field(default_factory=dict)
    grown: dict[Group, Shapes] = field(default_factory=dict)
    fixed: dict[Axis, Node] = field(default_factory=dict)  # those that cannot vary, and the layer that is the cause

    def dims(self, graph: Graph, value: str) -> tuple[Dim, ...]:
        dims: list[Dim] = []
        for axis, size in enumerate(self.shapes.get((graph, value), graph.shapes[value])):
            trials = ((group, shapes[graph, value][axis]) for group, shapes in self.grown.items())
            grown = frozenset(trial for trial in trials if trial[1] != size)
            dims.append(Varying(size, grown) if grown else size)
        return tuple(dims)

    def fix(self, group: Group, cause: Node) -> None:
        del self.grown[group]
        self.fixed.update(dict.fromkeys(sorted(group), cause))


def find_sizes(graph: Graph, nodes: Sequence[Node], inputs: Mapping[str, Shape], axes: Sequence[Axis]) -> Sizes:
    """Let each of the axes vary, together with as few others as it takes."""
    declared = _Trial()
    declared.run(graph, nodes, inputs)
    sizes, left = Sizes(declared.shapes), list(axes)

    def size(axis: Axis) -> int:
        return sizes.shapes[graph, axis.value][axis.position]

    while left:
        axis, failures = left.pop(0), []
        # It may need a group that does not need it, as when a mask would also broadcast.
        groups = [*(frozenset([other]) for other in left), *sizes.grown]
        for others in subsets([group for group in groups if size(min(group)) == size(axis)]):
            trial = _Trial(graph, frozenset([axis]).union(*others))
            try:
                trial.run(graph, nodes, inputs)
            except DefinitionError:
                failures.append((len(trial.shapes), trial.node))
                continue
            sizes.grown[trial.group] = trial.shapes
            left = [other for other in left if other not in trial.group]
            break
        else:
            sizes.fixed[axis] = max(failures, key=lambda failure: failure[0])[1]
    return sizes


def grow(graph: Graph, group: Group) -> dict[str, Shape]:
    """The shapes of all values when some axes of the inputs grow. Raises where a layer does not allow that."""
    trial, nodes = _Trial(graph, group), [node for node in graph.nodes if not node.is_input]
    trial.run(graph, nodes, {value: graph.shapes[value] for value in graph.required_inputs.values()})
    return {value: trial.shapes[graph, value] for value in graph.shapes}


def subsets(groups: Sequence[Group]) -> Iterator[tuple[Group, ...]]:
    """The smallest come first."""
    counts = range(len(groups) + 1)
    orders = [counts, counts[::-1]] if 2 ** len(groups) > _TRIALS else [counts]
    for order in orders:
        yield from islice(chain.from_iterable(combinations(groups, count) for count in order), _TRIALS)


def step_nodes(step: Step) -> Sequence[Node]:
    """The step's nodes that the loop's tops need."""
    wanted = [*(outlet.value for outlet in step.outlets), *step.states.values()]
    return cut_graph(step.graph, step.fed, wanted, losses=False).nodes


@dataclass
class _Trial:
    """Shape inference with some axes of a graph grown. It raises DefinitionError where `node` does not allow that."""

    graph: Graph | None = None
    group: Group = frozenset()
    shapes: Shapes = field(default_factory=dict)
    node: Node = field(init=False)

    def run(self, graph: Graph, nodes: Sequence[Node], inputs: Mapping[str, Shape]) -> None:
        self._note(graph, inputs, inputs.values())
        for node in nodes:
            self.node, bottoms = node, [self.shapes[graph, bottom] for bottom in node.bottoms]
            if node.step:
                with explaining(node, bottoms):
                    tops = self._loop(node, node.step, bottoms)
            else:
                tops, params = node_shapes(node, bottoms)
                for param, use in zip(params, graph.uses[node.name], strict=True):
                    require(
                        param.shape == use.param.shape,
                        f"{node} has a parameter of shape {use.param.shape}, but would need {param.shape}.",
                    )
            self._note(graph, node.tops, tops)

    def _note(self, graph: Graph, values: Collection[str], shapes: Collection[Shape]) -> None:
        for value, shape in zip(values, shapes, strict=True):
            grows = [graph is self.graph and (value, axis) in self.group for axis in range(len(shape))]
            self.shapes[graph, value] = tuple(
                max(size, 1) * _GROWTH if grown else size for size, grown in zip(shape, grows, strict=True)
            )

    def _loop(self, node: Node, step: Step, bottoms: Sequence[Shape]) -> list[Shape]:
        assert isinstance(node.layer, Looping)
        fed = list(zip(step.inlets, bottoms, strict=True))
        count = frame_count([shape for inlet, shape in fed if inlet.kind == "sequence"])
        frames = {inlet.value: shape[1:] if inlet.kind == "sequence" else shape for inlet, shape in fed}
        frames.update(zip(step.states, node.layer.remembered(bottoms), strict=False))
        frames.update((stand_in, frames[value]) for stand_in, (value, _) in step.stand_ins.items())
        self.run(step.graph, step_nodes(step), frames)
        self.node = node
        for earlier, later in step.states.items():
            before, after = frames[earlier], self.shapes[step.graph, later]
            require(before == after, f"a state of shape {before} becomes one of shape {after}.")
        return [outlet_shape(outlet, self.shapes[step.graph, outlet.value], count) for outlet in step.outlets]
