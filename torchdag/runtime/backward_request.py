"""What a call of `backward` asks for, checked against the forward that it follows."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.backward import (
    default_parameters,
    diff_flow,
    index_readers,
    passes_gradient,
    refuse_index_gradients,
)
from torchdag.graph.cut import Cut, loss_weights
from torchdag.graph.graph import Graph
from torchdag.graph.ranges import Stretch, find_stretch
from torchdag.layers import Shape
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.from_graph import backward_ops, seed_feed_ops
from torchdag.runtime.params import Binding
from torchdag.runtime.plan.record import Request
from torchdag.runtime.results import Run


def backward_request(
    graph: Graph,
    run: Run,
    diffs: dict[str, Tensor],
    wanted: Sequence[str] | None,
    ends: tuple[str | None, str | None],
    binding: Binding,
) -> tuple[Request, dict[str, Shape]]:
    """The request, and the shape of each diff to return. Those that the request does not return are zeros."""
    if (cut := run.cut) is None:
        raise RunError(
            "backward needs a forward of this net in this scope first; Solver.step and Program keep nothing for it."
        )
    start, end = ends
    stretch = find_stretch(graph, end, start)
    latest = run.aliases if start is None else stretch.values_at(stretch.stop)
    # An input may be declared anywhere, and is there from the first layer on.
    seeds = {latest.get(name) or graph.value(name, prefer_input=start is not None): it for name, it in diffs.items()}
    entering = {} if end is None else stretch.values_at(stretch.first)
    wrt = {
        name: entering.get(name) or graph.inputs.get(name) or latest.get(name) or graph.value(name)
        for name in wanted or ()
    }
    shapes = _shapes(run, cut)
    for value in (value for value in (*seeds, *wrt.values()) if value not in shapes):
        raise RunError(f'The last forward did not compute "{value}". Add it to that call\'s outputs.')
    for value, tensor in seeds.items():
        if tensor.shape != shapes[value]:
            raise RunError(
                f'The diff for "{value}" has the shape {tuple(tensor.shape)}, but the blob has {shapes[value]}.'
            )
    refuse_index_gradients(graph, cut, wrt.values())

    if ends != (None, None):
        whole, cut = cut, _within(cut, stretch, seeds)
        reached = {*seeds, *(value for node in cut.nodes for value in (*node.bottoms, *node.tops))}
        for name in (name for name, value in wrt.items() if value not in reached):
            raise RunError(
                f'The layers from start to end neither read nor write "{name}", so it gets no diff from them.'
            )
        if end is not None and wanted is None:
            labels = index_readers(graph)
            border = [value for value in shapes if value in cut.fed and value in {*stretch.entering, *seeds}]
            wrt = {
                graph.blob_names.get(value, value): value
                for value in border
                if value not in labels or passes_gradient(whole.nodes, value)
            }
    if not seeds and not cut.loss_weights:
        cause = "the last forward's outputs left the losses out" if loss_weights(graph) else "the net has no loss"
        raise RunError(
            f"backward has nothing to start from, as {'these layers have no loss' if any(ends) else cause}. "
            f'Give it the diff of a blob: net.backward(scope, {{"{(graph.outputs or ("top",))[-1]}": diff}}).'
        )

    flow = diff_flow(graph, cut, seeds, wrt.values(), set(binding.unfrozen(default_parameters(graph))))
    ops = [*seed_feed_ops(seeds), *backward_ops(graph, cut, flow, seeds)]
    written = {name for op in ops for name in op.writes}
    request = Request(
        ops,
        {names.fed(names.given(value)): tensor for value, tensor in seeds.items()},
        earlier=[run.values],
        keep={names.diff(value) for value in (*graph.blobs, *run.aliases.values())},
        returns={name: names.diff(value) for name, value in wrt.items() if names.diff(value) in written},
    )
    return request, {name: shapes[value] for name, value in wrt.items()}


def _shapes(run: Run, cut: Cut) -> dict[str, Shape]:
    """Of the values that the forward computed or was fed."""
    kept = run.values.plan.kept
    shapes: dict[str, Shape] = {}
    for node in cut.nodes:
        shapes.update(zip(node.tops, kept[names.saved(node.name)].top_shapes, strict=True))
    return {value: kept[value].shape for value in sorted(cut.fed)} | {
        value: shape for value, shape in shapes.items() if value not in cut.fed
    }


def _within(cut: Cut, stretch: Stretch, seeds: Collection[str]) -> Cut:
    """The cut's layers in the stretch. A given diff of an earlier blob passes through, as for a skip connection."""
    inside = {node.name for node in stretch.nodes}
    nodes = [node for node in cut.nodes if node.name in inside]
    own, written = ({top for node in group for top in node.tops} for group in (stretch.own, nodes))
    later = {top for node in stretch.graph.nodes[stretch.stop :] for top in node.tops}
    for value in later.intersection(seeds).difference(cut.fed):
        raise RunError(f'The diff for "{value}" would be lost, as its layer comes after start.')
    fed = {*stretch.entering, *seeds}.difference(written) | cut.fed
    return Cut(nodes, frozenset(fed), {top: weight for top, weight in cut.loss_weights.items() if top in own})
