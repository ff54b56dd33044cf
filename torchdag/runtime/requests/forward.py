"""The requests of `forward` and `predict`, for a whole net and for a range of its layers."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.cut import Cut, cut_graph, loss_weights
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.ranges import LayerRange
from torchdag.runtime import refs
from torchdag.runtime.engine import Engine
from torchdag.runtime.feeds import Feeds, name_list, require_mapping
from torchdag.runtime.ops.from_graph import feed_ops, forward_ops, loss_op
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.results import Carried
from torchdag.runtime.state import ScopeState


def forward_job(
    graph: Graph, feeds: Iterable[str], outputs: Collection[str] | None, *, whole: bool, saving: bool, copy: bool
) -> tuple[Job, Cut]:
    """A job that keeps nothing, and the layers that it runs.

    `whole` also runs the losses and the layers without tops. With `saving`, layers leave what their backward reads.
    With `copy`, no value lies in the caller's memory.
    """
    fed = [graph.value(name, prefer_input=True) for name in feeds]
    wanted = {name: graph.value(name) for name in (graph.outputs if outputs is None else outputs)}
    losses = loss_weights(graph) if saving and whole else {}
    cut = cut_graph(graph, fed, [*wanted.values(), *losses], sinks=whole)
    for value in fed:
        cut.refuse_inner(value, "feeding that blob would have no effect")
    ops = [*feed_ops(graph, fed, copy=copy), *forward_ops(graph, cut, saving=saving)]
    if saving:
        ops.append(loss_op(cut.loss_weights))
    returns = {name: refs.blob(value) for name, value in wanted.items()}
    traced = {refs.blob(top) for node in cut.nodes if node.inside is not None for top in node.tops}
    return Job(ops, [*map(refs.blob, fed)], returns, own_dtypes=traced, reports="after_run"), cut


class Forward(NamedTuple):
    outputs: tuple[str, ...] | None
    keep: bool  # False for `predict`

    def job(self, inputs: Inputs) -> Job:
        graph, whole = inputs.graph, self.outputs is None
        job, cut = forward_job(graph, inputs.feeds, self.outputs, whole=whole, saving=self.keep, copy=self.keep)
        if not self.keep:
            return job._replace(reports="later")
        blobs = map(refs.blob, (*graph.blobs, *cut.fed, *cut.loss_weights))
        keep = {*blobs, refs.LOSS, *(refs.saved(node.name) for node in cut.nodes)}
        return job._replace(keep=keep, leaves="blobs", cut=cut)


class ForwardRange(NamedTuple):
    layers: LayerRange
    outputs: tuple[str, ...] | None
    keep: bool
    reconnect: bool
    # What the last forward did before these layers, so that a backward can go on into that:
    earlier_nodes: tuple[Node, ...]
    earlier_fed: frozenset[str]

    def job(self, inputs: Inputs) -> Job:
        graph, layers = inputs.graph, self.layers
        fed = [layers.fed_value(name) for name in inputs.feeds]
        for value in layers.entering:
            if value not in fed and refs.blob(value) not in inputs.carried:
                raise RunError(
                    f'These layers read "{graph.blob_names.get(value, value)}", which was not fed and which no forward '
                    "in this scope has kept as they need it. Feed it, or start at an earlier layer."
                )
        layers.refuse_unread(fed)
        cut = self._cut(inputs, fed)
        ops = feed_ops(graph, fed, copy=self.keep) + forward_ops(
            graph, Cut(layers.nodes, cut.fed, {}), saving=self.keep
        )
        if self.keep:
            ops.append(loss_op(cut.loss_weights))

        present = {*inputs.carried, *(ref for op in ops for ref in op.writes)}
        aliases, returns = layers.values_at(layers.stop), {}
        for name in layers.leaving if self.outputs is None else self.outputs:
            returns[name] = refs.blob(aliases.get(name) or graph.value(name))
            if returns[name] not in present:
                raise RunError(f'"{name}" is not computed up to layer "{graph.nodes[layers.stop - 1].name}".')
        job = Job(ops, [*map(refs.blob, fed)], returns)
        if not self.keep:
            return job
        if self.reconnect:
            cut = replace(
                cut, fed=cut.fed - self._reconnected(inputs, dict(zip(fed, inputs.feeds.values(), strict=True)))
            )
        return job._replace(keep=present, leaves="blobs", cut=cut, aliases=aliases)

    def _cut(self, inputs: Inputs, fed: Collection[str]) -> Cut:
        """The earlier layers and these together."""
        positions = {node.name: index for index, node in enumerate(inputs.graph.nodes)}
        nodes = sorted([*self.earlier_nodes, *self.layers.nodes], key=lambda node: positions[node.name])
        all_fed = self.earlier_fed.union(fed)
        present = all_fed.union(*(node.tops for node in self.layers.nodes))
        weights = {
            top: weight
            for top, weight in loss_weights(inputs.graph).items()
            if top in present or refs.blob(top) in inputs.carried
        }
        return Cut(nodes, all_fed, weights)

    def _reconnected(self, inputs: Inputs, fed: dict[str, Tensor]) -> set[str]:
        """The fed values that have the shape which an earlier layer gave them."""
        found = set()
        for node in self.earlier_nodes:
            for top, shape in zip(node.tops, inputs.carried[refs.saved(node.name)].top_shapes, strict=True):
                tensor = fed.get(top, inputs.carried.get(refs.blob(top)))
                if tensor is not None and tensor.shape == shape:
                    found.add(top)
        return found


def forward_range(
    engine: Engine,
    scope: ScopeState,
    layers: LayerRange,
    feeds: Feeds | None,
    outputs: Iterable[str] | None,
    *,
    keep: bool,
    reconnect: bool = False,
) -> dict[str, Tensor]:
    """Run a range of layers on what is fed, and otherwise on what the last forward left of the earlier layers.

    A fed value has no producer. With `reconnect` its diff still goes on to the layer that last wrote it, as in Caffe.
    """
    graph, run = engine.graph, scope.runs.get(engine.key)
    carried, nodes, earlier_fed = Carried({}), tuple[Node, ...](), frozenset[str]()
    if run is not None and (cut := run.values.kept.cut) is not None and layers.first > 0:
        done = {node.name for node in graph.nodes[: layers.first]} - {node.name for node in layers.nodes}
        # An input may be declared anywhere, and is there from the first layer on.
        tops = {top for node in graph.nodes if node.name in done or node.is_input for top in node.tops}
        tops.difference_update(map(layers.fed_value, require_mapping(feeds)))
        carried = run.values.carry([*map(refs.blob, tops), *map(refs.saved, done)])
        nodes, earlier_fed = tuple(node for node in cut.nodes if node.name in done), cut.fed & tops
    request = ForwardRange(layers, name_list(outputs), keep, reconnect, nodes, earlier_fed)
    return engine.run(request, scope, feeds, carried=carried)[0]
