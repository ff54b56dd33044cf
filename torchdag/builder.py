"""Builder: define a net in Python, layer by layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, TypedDict, overload

import torch
from torch.utils._pytree import tree_leaves
from typing_extensions import Unpack

from torchdag import unnamed
from torchdag.errors import DefinitionError, suggest
from torchdag.graph.build import Assembler, build_graph
from torchdag.graph.filtering import filter_layers, name_uniquely
from torchdag.graph.wiring import make_node
from torchdag.layers import Input, Shape
from torchdag.layers.base import Layer
from torchdag.layers.definition import LayerDef, NetDef, ParamSpec, Rule, State
from torchdag.layers.options import as_tuple
from torchdag.net import Net, NetOptions, engine_of, graph_of
from torchdag.renaming import relocated, with_named_params, with_own_params
from torchdag.tops import Top
from torchdag.traced.applying import applied
from torchdag.traced.code import Code, tensors_held


class LayerOptions(TypedDict, total=False):
    """What a prototxt says of a layer besides its type, its own options and its wiring."""

    name: str
    loss_weight: float | Sequence[float]
    params: ParamSpec | Sequence[ParamSpec]
    propagate_down: bool | Sequence[bool]
    include: Rule | Sequence[Rule]
    exclude: Rule | Sequence[Rule]
    device: torch.device | str
    execution_chain: str | Sequence[str]


class Builder:
    """Checks each layer's shapes as it is added. Automatic names start with the net's, as in `mlp/relu1`."""

    def __init__(self, name: str | None = None) -> None:
        # Nets of one name would share their automatically named layers' parameters by accident.
        name = name or unnamed.new_name()
        self._net = NetDef(name, state=State("train"))
        self._layers: list[LayerDef] = []
        self._tops: dict[str, Top] = {}
        self._dropped_inputs: dict[str, Shape] = {}
        self._taken: set[str] = set()
        self._weighted: set[str] = set()  # the names that parameters go by
        self._counts: Counter[str] = Counter()
        self._applied: dict[torch.Tensor, tuple[str, int]] = {}  # the slots of the parameters of applied modules

    @classmethod
    def from_net(cls, net: Net, upto: str | Sequence[str] | None = None) -> Builder:
        """Start from a net: all of it, or the layers that the blobs or layers named in `upto` need.

        They keep their names, so they find the same parameters in a scope or a weights file.
        """
        builder = cls(net.name or "net")
        graph, definition = graph_of(net), engine_of(net).definition
        state = replace(definition.state, phase="train")
        builder._net = replace(definition, name=builder._net.name, layers=(), state=state, source="")
        layers = _uniquely_named(definition)
        builder._taken = {name for layer in layers for name in (layer.name, *layer.tops)}
        builder._layers = layers if upto is None else _trunk(layers, _several(upto, str))
        kept = {layer.name for layer in builder._layers}
        builder._weighted = {use.slot[0] for name in kept for use in graph.uses.get(name, ())}
        tops = {top for layer in builder._layers for top in layer.tops}
        for node in graph.nodes:
            for value in node.tops:
                name, shape = graph.blob_names.get(value, ""), graph.shapes[value]
                if node.name in kept and name in tops:
                    builder._tops[name] = builder._top(name, shape)
                elif node.is_input:
                    builder._dropped_inputs[name] = shape
        return builder

    def __getitem__(self, name: str) -> Top:
        if name not in self._tops and name in self._dropped_inputs:
            return self.input(name, self._dropped_inputs[name])  # such as the labels of the old head
        if name not in self._tops:
            raise DefinitionError(f'The builder has no blob "{name}".{suggest(name, self._tops)}')
        return self._tops[name]

    def input(self, name: str, shape: Sequence[int]) -> Top:
        """Declare an input. Calls may feed other shapes, such as another batch size."""
        return self.add(Input(shape=(as_tuple(shape),)), name=name)

    @overload
    def add(
        self, layer: Layer, *bottoms: Top | str, top: str | None = None, **options: Unpack[LayerOptions]
    ) -> Top: ...

    @overload
    def add(
        self, layer: Layer, *bottoms: Top | str, tops: int | Sequence[str], **options: Unpack[LayerOptions]
    ) -> tuple[Top, ...]: ...

    def add(
        self,
        layer: Layer,
        *bottoms: Top | str,
        top: str | None = None,
        tops: int | Sequence[str] | None = None,
        **options: Unpack[LayerOptions],
    ) -> Top | tuple[Top, ...]:
        """Add a layer and return its top, which has the layer's name unless `top` is given.

        With `tops`, a count or a list of names, it returns a tuple.
        """
        if isinstance(layer, torch.nn.Module):
            raise DefinitionError(
                f"add takes one of torchdag's layers, but {type(layer).__name__} is a torch module. "
                "Use b.apply(module, bottom), or td.from_torch(model, *examples) for a whole model."
            )
        if not isinstance(layer, Layer):
            raise DefinitionError(f"add takes a layer such as ReLU() and then its bottoms, not {layer!r}.")
        known = [*LayerOptions.__annotations__, "top", "tops"]
        for option in options:
            if option not in known:
                raise DefinitionError(f'add has no option "{option}".{suggest(option, known)}')
        name = options.get("name") or self._automatic_name(layer.type)
        top_names: tuple[str, ...]
        if tops is None:
            top_names = (top or name,) if layer.top_count[1] != 0 else ()
        else:
            top_names = (
                tuple(f"{name}_{index}" for index in range(tops)) if isinstance(tops, int) else _several(tops, str)
            )
        sources = [self._source(bottom) for bottom in bottoms]
        definition = LayerDef(
            name,
            layer,
            tuple(source.name for source in sources),
            top_names,
            loss_weights=tuple(map(float, _several(options.get("loss_weight", ()), Real))),
            params=_several(options.get("params", ()), ParamSpec),
            propagate_down=_several(options.get("propagate_down", ()), bool),
            include=_several(options.get("include", ()), Rule),
            exclude=_several(options.get("exclude", ()), Rule),
            device=str(options["device"]) if options.get("device") else None,
            chains=_several(options.get("execution_chain", ()), str),
        )
        node = make_node(definition, definition.bottoms, definition.tops, training=True)
        _, shapes, uses = Assembler(self._net).settle(node, [source.shape for source in sources])
        taken = [top for top in top_names if top in self._tops and top not in definition.bottoms]
        if taken and not (definition.include or definition.exclude):
            raise DefinitionError(f'{node} writes the top "{taken[0]}", which exists already. Give it another name.')
        results = tuple(map(self._top, top_names, shapes))
        self._layers.append(definition)
        self._weighted.update(use.slot[0] for use in uses)
        self._taken.update((name, *top_names))
        self._tops.update((result.name, result) for result in results)
        return results[0] if tops is None and results else results

    def apply(
        self,
        function: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] = {},
        top: str | None = None,
        tops: Sequence[str] | None = None,
        **options: Unpack[LayerOptions],
    ) -> Any:
        """Add a layer that computes `function(*args, **kwargs)` in torch, where each top stands for its tensor.

        It returns a top, or a tuple if the function gives several tensors. A module's parameters become the layer's,
        and the layers that apply the same module share them.
        """
        if not callable(function) or isinstance(function, type):
            raise DefinitionError(f"apply takes a torch function or module and then its arguments, not {function!r}.")
        leaves = tree_leaves((args, dict(kwargs)))
        if any(isinstance(leaf, torch.nn.Parameter) for leaf in leaves):
            raise DefinitionError("A Parameter given as an argument would not be trained. Use it inside a module.")
        bottoms = [self._source(leaf) for leaf in leaves if isinstance(leaf, Top)]
        kind = getattr(function, "__name__", type(function).__name__).strip("_")
        name = options.setdefault("name", self._automatic_name(kind if kind.isidentifier() else "apply"))

        code = Code(function, args, kwargs, "", Top)
        slots = {}
        for index, (weight, tensor) in enumerate(zip(code.weights, tensors_held(function), strict=True)):
            slot = slots[tensor] = self._applied.get(tensor, (f"{name}.{weight.layer}".rstrip("."), weight.position))
            code.weights[index] = weight._replace(
                layer=slot[0], position=slot[1], keys=weight.keys and (weight.key_in(slot[0]),)
            )
        options.setdefault("params", [ParamSpec(lr_mult=None if weight.trains else 0) for weight in code.weights])
        layer, results = applied(code, [it.shape for it in bottoms], [it.dtype for it in bottoms])
        names = tops or ([top or name] if len(results) == 1 else len(results))
        added = [
            it if result.dtype.is_floating_point else replace(it, dtype=result.dtype)
            for it, result in zip(self.add(layer, *bottoms, tops=names, **options), results, strict=True)
        ]
        self._tops.update((it.name, it) for it in added)
        self._applied |= slots
        return added[0] if len(added) == 1 and tops is None else tuple(added)

    def embed(
        self,
        net: Net,
        inputs: Mapping[str, Top | str],
        *,
        name: str | None = None,
        prefix: str = "",
        share: bool = False,
    ) -> dict[str, Top]:
        """Add all layers of a net, with `inputs` connected to blobs of this one. Returns its blobs by their old names.

        They are now called `<name>/<blob>`, and inputs that were not connected become inputs of this net. Layers with
        parameters keep their names, so both nets find the same ones in a scope; a `prefix` gives them new ones.
        """
        if not isinstance(net, Net) or not isinstance(inputs, Mapping):
            raise DefinitionError('embed takes a Net, and a mapping from its inputs to blobs, as in {"x": top}.')
        graph, definition = graph_of(net), engine_of(net).definition
        for blob in inputs:
            if blob not in graph.inputs:
                raise DefinitionError(f'The net has no input "{blob}"; its inputs are {net.inputs}.')
        weighted = {prefix + layer for layer, _ in graph.slots}
        again = weighted & self._weighted
        if again and not share:
            raise DefinitionError(
                f'This net already has parameters under the name "{min(again)}". Pass a prefix such as "second/" to '
                "give the embedded net its own, or share=True to use the same."
            )
        space = name or self._automatic_name(net.name or "net")
        counts = Counter(prefix + layer for layer, _ in graph.slots if prefix + layer in again)
        own = {node.name for node in graph.nodes if (node.name, 0) in graph.slots}
        layers = [
            with_own_params(layer, prefix)
            for layer in relocated(
                _uniquely_named(definition),
                {blob: self._source(source).name for blob, source in inputs.items()},
                lambda blob: f"{space}/{blob}",
                lambda layer: prefix + layer if layer in own else f"{space}/{layer.removeprefix(net.name + '/')}",
            )
        ]
        earlier = [with_named_params(layer, counts) for layer in self._layers]
        layers = [
            replace(with_named_params(layer, counts), name=f"{space}/{layer.name}") if layer.name in again else layer
            for layer in layers
        ]
        state = replace(self._net.state, phase=definition.state.phase)
        joined = build_graph(replace(self._net, layers=(*earlier, *layers), state=state))
        self._layers = earlier + layers
        self._weighted |= weighted
        self._taken.update((space, *(taken for layer in layers for taken in (layer.name, *layer.tops))))
        tops = {blob: f"{space}/{blob}" for blob in graph.blobs if f"{space}/{blob}" in joined.shapes}
        self._tops.update((top, self._top(top, joined.shapes[top])) for top in tops.values())
        return {blob: self._tops[top] for blob, top in tops.items()}

    def build(self, **options: Unpack[NetOptions]) -> Net:
        """The net so far, in the train phase unless another is given. The builder can go on."""
        return Net(replace(self._net, layers=tuple(self._layers)), **options)

    def _top(self, name: str, shape: Shape) -> Top:
        return Top(name, shape, apply=self.apply)

    def _source(self, bottom: Top | str) -> Top:
        if isinstance(bottom, str):
            return self[bottom]
        if not isinstance(bottom, Top):
            raise DefinitionError(
                f"A bottom is what input or add returned, or a blob's name, not a {type(bottom).__name__}."
            )
        if self[bottom.name] is not bottom:
            raise DefinitionError(
                f'This handle to "{bottom.name}" is from another builder, or a later layer has rewritten that blob. '
                "Use the newer handle, or give the later layer's top a name of its own."
            )
        return bottom

    def _automatic_name(self, kind: str) -> str:
        while True:
            self._counts[kind] += 1
            if (name := f"{self._net.name}/{kind.lower()}{self._counts[kind]}") not in self._taken:
                return name


def _uniquely_named(net: NetDef) -> list[LayerDef]:
    """The layers of all phases. Those of the present one have the names that they have in its graph."""
    active = filter_layers(net.layers, net.state)
    renamed = dict(zip(map(id, active), name_uniquely(active), strict=True))
    return [renamed.get(id(layer), layer) for layer in net.layers]


def _several(value: Any, kind: Any) -> tuple[Any, ...]:
    values = as_tuple(value)
    if not all(isinstance(item, kind) for item in values):
        raise DefinitionError(f"The builder needs a {kind.__name__} or a list of them here, not {value!r}.")
    return values


def _trunk(layers: Sequence[LayerDef], ends: Sequence[str]) -> list[LayerDef]:
    """The layers, of any phase, that the named blobs or layers depend on."""
    blobs, layer_names = {top for layer in layers for top in layer.tops}, {layer.name for layer in layers}
    for end in ends:
        if end not in blobs and end not in layer_names:
            raise DefinitionError(f'The net has no blob or layer "{end}".{suggest(end, blobs | layer_names)}')
    needed = blobs.intersection(ends)
    trunk = []
    for layer in reversed(layers):
        if needed.isdisjoint(layer.tops) and (layer.name not in ends or layer.name in blobs):
            continue
        needed.update(layer.bottoms)
        if isinstance(layer.layer, Input) and layer.name not in ends:
            tops = tuple(top for top in layer.tops if top in needed)
            declared = layer.layer.shape
            shapes = declared if len(declared) == 1 else tuple(declared[layer.tops.index(top)] for top in tops)
            layer = replace(layer, layer=Input(shape=shapes), tops=tops, loss_weights=())
        trunk.append(layer)
    return trunk[::-1]
