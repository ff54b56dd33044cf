"""The request of `backward`, checked against the forward that it follows."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from torchdag.errors import RunError
from torchdag.graph.backward import default_parameters, index_readers, passes_gradient, refuse_index_gradients
from torchdag.graph.cut import Cut, loss_weights
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Parameter
from torchdag.graph.ranges import LayerRange, find_range
from torchdag.layers import Shape
from torchdag.runtime import refs
from torchdag.runtime.ops.from_graph import backward_ops, given_diff_ops, zeros_op
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.results import Kept
from torchdag.runtime.trace.placeholders import as_size, map_numbers


def backward_job(
    graph: Graph, cut: Cut, seeded: Collection[str], wrt: Mapping[str, str], parameters: Collection[Parameter]
) -> Job:
    """A job that is fed the diffs of the `seeded` values. It returns, by name, those of `wrt` that a diff reaches."""
    ops = [*given_diff_ops(seeded), *backward_ops(graph, cut, parameters, seeded, wrt.values())]
    written = {ref for op in ops for ref in op.writes}
    returns = {name: refs.diff(value) for name, value in wrt.items() if refs.diff(value) in written}
    return Job(ops, [*map(refs.given, seeded)], returns)


class Backward(NamedTuple):
    """Its feeds are the given diffs, and its earlier run is the forward."""

    wrt: tuple[str, ...] | None
    start: str | None
    end: str | None

    def job(self, inputs: Inputs) -> Job:
        assert inputs.earlier is not None
        graph, forward = inputs.graph, inputs.earlier
        if (cut := forward.cut) is None:
            raise RunError(
                "backward needs a forward of this net in this scope first; Solver.step and Program keep nothing for it."
            )
        layers = find_range(graph, self.end, self.start)
        latest = forward.aliases if self.start is None else layers.values_at(layers.stop)
        entering = {} if self.end is None else layers.values_at(layers.first)
        # An input may be declared anywhere, and is there from the first layer on.
        seeds = {
            latest.get(name) or graph.value(name, prefer_input=self.start is not None): tuple(diff.shape)
            for name, diff in inputs.feeds.items()
        }
        wrt = {
            name: entering.get(name) or graph.inputs.get(name) or latest.get(name) or graph.value(name)
            for name in self.wrt or ()
        }
        shapes = _shapes(forward, cut)
        for value in (*seeds, *wrt.values()):
            if value not in shapes:
                raise RunError(f'The last forward did not compute "{value}". Add it to that call\'s outputs.')
        for value, shape in seeds.items():
            if shape != shapes[value]:
                raise RunError(f'The diff for "{value}" has the shape {shape}, but the blob has {shapes[value]}.')
        refuse_index_gradients(graph, cut, wrt.values())
        for value in wrt.values():
            if value not in entering.values():
                cut.refuse_inner(value, "that blob's diff would lack a part")

        is_range = self.start is not None or self.end is not None
        if is_range:
            whole, cut = cut, _within(cut, layers, seeds, wrt)
            if self.end is not None and self.wrt is None:  # the diffs that a backward of the earlier layers needs
                border, labels = cut.fed & {*layers.entering, *seeds}, index_readers(graph)
                wrt = {
                    graph.blob_names.get(value, value): value
                    for value in shapes
                    if value in border and (value not in labels or passes_gradient(whole.nodes, value))
                }
        if not seeds and not cut.loss_weights:
            cause = "the last forward's outputs left the losses out" if loss_weights(graph) else "the net has no loss"
            raise RunError(
                f"backward has nothing to start from, as {'these layers have no loss' if is_range else cause}. "
                f'Give it the diff of a blob: net.backward(scope, {{"{(graph.outputs or ("top",))[-1]}": diff}}).'
            )

        job = backward_job(graph, cut, seeds, wrt, inputs.stored.unfrozen(default_parameters(graph)))
        zeros = [zeros_op(value, shapes[value]) for name, value in wrt.items() if name not in job.returns]
        return job._replace(
            ops=[*job.ops, *zeros],
            returns={name: refs.diff(value) for name, value in wrt.items()},
            keep={refs.diff(value) for value in (*graph.blobs, *forward.aliases.values())},
            leaves="diffs",
        )


def _shapes(forward: Kept, cut: Cut) -> dict[str, Shape]:
    """The shapes of the values that the forward was fed or computed."""
    shapes = {value: forward.views[refs.blob(value)].shape for value in sorted(cut.fed)}
    for node in cut.nodes:
        for top, shape in zip(node.tops, forward.views[refs.saved(node.name)].top_shapes, strict=True):
            shapes.setdefault(top, shape)
    return map_numbers(as_size, shapes)


def _within(cut: Cut, layers: LayerRange, seeded: Collection[str], wrt: Mapping[str, str]) -> Cut:
    """The cut's layers in the range. A given diff of an earlier blob passes through, as for a skip connection."""
    inside = {node.name for node in layers.nodes}
    nodes = [node for node in cut.nodes if node.name in inside]
    later = {top for node in layers.graph.nodes[layers.stop :] for top in node.tops}
    for value in seeded:
        if value in later and value not in cut.fed:
            raise RunError(f'The diff for "{value}" would be lost, as its layer comes after start.')
    written = {top for node in nodes for top in node.tops}
    reached = written.union(seeded, *(node.bottoms for node in nodes))
    for name, value in wrt.items():
        if value not in reached:
            raise RunError(
                f'The layers from start to end neither read nor write "{name}", so it gets no diff from them.'
            )
    own = {top for node in layers.own for top in node.tops}
    fed = cut.fed | {*layers.entering, *seeded}.difference(written)
    return Cut(nodes, fed, {top: weight for top, weight in cut.loss_weights.items() if top in own})
