"""Net: an immutable DAG of layers, which runs against any scope."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypedDict

from torch import Tensor
from typing_extensions import Unpack

from torchdag import limits, state_dicts, torch_habits, weights
from torchdag.blobs import Blob
from torchdag.dot import picture_of, render
from torchdag.errors import DefinitionError, Error, RunError, suggest
from torchdag.formats.binary_nets import suspecting_a_swap
from torchdag.formats.files import Readable
from torchdag.formats.prototxt import format_net, parse_net, read_net, write_net
from torchdag.formats.unknown import refuse_unread
from torchdag.graph.build import build_graph
from torchdag.graph.graph import Graph
from torchdag.graph.open_inputs import GIVE_A_SHAPE
from torchdag.graph.part import take_part
from torchdag.graph.ranges import find_range
from torchdag.graph.summary import LayerInfo, format_table, list_layers
from torchdag.layers import Shape
from torchdag.layers.base import Cursor
from torchdag.layers.definition import NetDef, State
from torchdag.layers.options import as_tuple, whole_number
from torchdag.runtime.engine import Engine
from torchdag.runtime.feeds import Feeds, name_list
from torchdag.runtime.params import create_params
from torchdag.runtime.passes import OPTIMIZATIONS
from torchdag.runtime.replay.executors import find_executor
from torchdag.runtime.requests.backward import Backward
from torchdag.runtime.requests.forward import Forward, forward_range
from torchdag.runtime.state import ScopeState
from torchdag.scope import Scope, state_of

Path = str | os.PathLike[str]


class NetOptions(TypedDict, total=False):
    """What `load`, `parse`, `with_state` and `Builder.build` take. What is left out stays as it was defined."""

    phase: str | None
    stages: Iterable[str] | None
    level: int | None
    force_backward: bool | None
    executor: str | None
    """Either "simple", "dag", "cuda_graph", or a name given to `register_executor`."""
    workers: int | None
    debug_info: bool | None
    disable: Iterable[str] | None
    """The optimisations to switch off, out of `Net.OPTIMIZATIONS`."""
    outputs: Iterable[str] | None
    """The blobs that the net is to give. It has only the layers that they need, so the others may be unknown."""
    shapes: Mapping[str, Sequence[int]] | None
    """Blobs that become inputs of these shapes, in place of the layers that write them."""


class Net:
    """Make one with `Net.load`, `Net.parse` or a `Builder`. All of its state lives in the scopes that it runs in."""

    OPTIMIZATIONS = OPTIMIZATIONS

    def __init__(self, definition: NetDef, **options: Unpack[NetOptions]) -> None:
        if not isinstance(definition, NetDef):
            raise DefinitionError("Make a net with Net.load(path), Net.parse(text) or a Builder.")
        # `with_state` starts again from the whole, since another state may need other layers for the same part.
        self._whole = _configure(definition, {key: value for key, value in options.items() if value is not None})
        self._part = _part_options(options)
        self._definition = _part_of(self._whole, self._part)
        self._graph = build_graph(self._definition)
        if outputs := self._part.get("outputs"):
            self._graph = replace(self._graph, outputs=outputs)
        self._engine = Engine(self._graph, self._definition)
        for name in self._graph.assumed_inputs:
            warnings.warn(
                f'The input "{name}" has no real shape, so the parameters are made for '
                f"{self._graph.shapes[self._graph.inputs[name]]}. Calls may feed other sizes. If the weights do not "
                f"fit, give the real one: {GIVE_A_SHAPE.format(name)}.",
                stacklevel=3,
            )

    @classmethod
    def load(cls, path: Path, *, allow_python: bool = False, **options: Unpack[NetOptions]) -> Net:
        """Read a prototxt, or the definition in a binary net such as a caffemodel from Caffe."""
        if isinstance(path, str) and "{" in path and not os.path.exists(path) and "layer" in path:
            raise DefinitionError("Net.load takes a path. For the text of a prototxt, use Net.parse.")
        with suspecting_a_swap(path):
            return cls(read_net(path, allow_python, in_part=_is_partial(options)), **options)

    @classmethod
    def parse(cls, text: str, *, allow_python: bool = False, **options: Unpack[NetOptions]) -> Net:
        return cls(parse_net(text, allow_python=allow_python, in_part=_is_partial(options)), **options)

    def with_state(self, **options: Unpack[NetOptions]) -> Net:
        """The same definition under another phase, stages or level. In one scope, the two share parameters."""
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        return Net(self._whole, **(self._part | given))

    def to_prototxt(self) -> str:
        return format_net(self._definition)

    def save(self, path: Path) -> None:
        """Write the definition as prototxt, with the layers of every phase. Of a part, it has just that part."""
        write_net(self._definition, path)

    @property
    def name(self) -> str:
        return self._definition.name

    @property
    def phase(self) -> str:
        return self._definition.state.phase

    @property
    def inputs(self) -> list[str]:
        """Last come the first states of loops, which are zeros unless they are fed."""
        return list(self._graph.inputs)

    @property
    def outputs(self) -> list[str]:
        """The blobs that no layer reads, and those with a loss weight."""
        return list(self._graph.outputs)

    @cached_property
    def shapes(self) -> Mapping[str, Shape]:
        """Each blob's shape, for the declared input shapes."""
        return MappingProxyType({name: self._graph.shapes[name] for name in self._graph.blobs})

    @cached_property
    def layers(self) -> tuple[LayerInfo, ...]:
        """The layers after filtering and Split insertion."""
        return list_layers(self._graph)

    def __str__(self) -> str:
        return f"{self!r}\n{format_table(self._graph)}"

    def __repr__(self) -> str:
        return f"Net({self.name!r}, phase={self.phase!r}, inputs={self.inputs}, outputs={self.outputs})"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """What a notebook shows: the table of layers, and the picture if Graphviz can make it."""
        views = {"text/plain": str(self)}
        with suppress(Error):
            views["image/svg+xml"] = render(picture_of(self._graph, self.phase), "svg").decode()
        return views

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Net, **self._part) if self._part else Net, (self._whole,)

    if not TYPE_CHECKING:  # a type checker should go on refusing unknown attributes

        def __getattr__(self, name: str) -> Any:
            raise torch_habits.no_such_attribute(self, name)

    def init(self, scope: Scope, seed: int = 0) -> None:
        """Create and fill the parameters that the scope cannot already see. The first call also seeds the scope."""
        create_params(self._graph, state_of(scope), seed)
        if not state_of(scope).shared.random.is_seeded:
            scope.seed(seed)

    def params(self, scope: Scope) -> dict[str, list[Blob]]:
        """Each layer's parameters, in Caffe's order and shapes."""
        return {name: list(blobs) for name, blobs in self._engine.bind(state_of(scope)).by_layer(self._graph).items()}

    def load_weights(
        self, scope: Scope, path: Readable | Sequence[Readable], strict: bool = True, *, seed: int = 0
    ) -> list[str]:
        """Read a caffemodel, HDF5, safetensors or torch file, or several, of which the later override the earlier.

        Each is a path, bytes or a binary file object. With `strict=False`, the layers that they do not fit are filled
        anew and returned.
        """
        return weights.load_weights(self._graph, state_of(scope), path, strict, seed)

    def save_weights(self, scope: Scope, path: Path) -> None:
        """The suffix picks HDF5 (`.h5`, `.hdf5`), `.safetensors`, torch's (`.pt`, `.pth`), or else a caffemodel."""
        state_of(scope).wait_for_checks()
        weights.save_weights(self._graph, state_of(scope), path)

    def state_dict(self, scope: Scope) -> dict[str, Tensor]:
        """Copies of the parameters and statistics, under the keys that `as_module` gives them."""
        state_of(scope).wait_for_checks()
        return state_dicts.read_state(self._phases, self._entries, state_of(scope))

    def load_state_dict(
        self, scope: Scope, state: Mapping[str, Any], strict: bool = True
    ) -> state_dicts.IncompatibleKeys:
        """Copy a state dict into the scope, creating the parameters that it cannot see yet. An error changes nothing.

        With `strict=False`, keys may be missing or unexpected, and both kinds are returned.
        """
        return state_dicts.write_state(self._phases, self._entries, state_of(scope), state, strict)

    @cached_property
    def _phases(self) -> list[Graph]:
        """This net's graph, and the other phase's if that may have other layers."""
        if any(layer.include or layer.exclude for layer in self._whole.layers):
            with suppress(Error):  # its data may be missing, say
                return [self._graph, graph_of(self.with_state(phase="test" if self.phase == "train" else "train"))]
        return [self._graph]

    @cached_property
    def _entries(self) -> dict[str, state_dicts.Entry]:
        return state_dicts.entries_of(*self._phases)

    def forward(
        self,
        scope: Scope,
        feeds: Feeds | None = None,
        outputs: Iterable[str] | None = None,
        *,
        start: str | None = None,
        end: str | None = None,
    ) -> dict[str, Tensor]:
        """Compute the outputs. The blobs stay readable in the scope, and `backward` may follow.

        With `start` or `end` it runs the layers from one to the other, on what is fed and what the last forward left.
        """
        return self._forward(state_of(scope), feeds, outputs, start, end, keep=True)

    def predict(
        self,
        scope: Scope,
        feeds: Feeds | None = None,
        outputs: Iterable[str] | None = None,
        *,
        start: str | None = None,
        end: str | None = None,
    ) -> dict[str, Tensor]:
        """The values that `forward` gives, computed the fastest way. It keeps nothing."""
        return self._forward(state_of(scope), feeds, outputs, start, end, keep=False)

    def _forward(
        self, scope: ScopeState, feeds: Any, outputs: Any, start: str | None, end: str | None, *, keep: bool
    ) -> dict[str, Tensor]:
        with scope.claim():
            if start is None and end is None:
                is_inference = not keep or self.phase == "test"
                return self._engine.run(Forward(name_list(outputs), keep), scope, feeds, is_inference=is_inference)[0]
            return forward_range(self._engine, scope, find_range(self._graph, start, end), feeds, outputs, keep=keep)

    def loss(self, scope: Scope) -> Tensor:
        """The sum of `loss_weight * sum(top)` in the last forward or solver step."""
        return self._engine.loss(state_of(scope))

    def backward(
        self,
        scope: Scope,
        diffs: Feeds | None = None,
        wrt: Iterable[str] | None = None,
        *,
        start: str | None = None,
        end: str | None = None,
    ) -> dict[str, Tensor]:
        """Add the gradient of the losses and the given `diffs` to the parameters' diffs; return it for `wrt`.

        It runs from the layer `start` down to `end`. With an `end` and no `wrt`, it returns the `diffs` to go on with.
        """
        state = state_of(scope)
        with state.claim():
            forward = self._engine.last_run(state, "backward").values
            return self._engine.run(Backward(name_list(wrt), start, end), state, diffs, earlier=forward)[0]

    def cursor(self, scope: Scope, layer: str) -> Cursor:
        """What the scope keeps for a data layer. Setting its `calls` to 0 starts the data again."""
        cursors = state_of(scope).cursors_of(self._graph)
        if layer not in cursors:
            raise RunError(f'The net has no data layer "{layer}".{suggest(layer, cursors)}')
        return cursors[layer]

    def zero_diffs(self, scope: Scope) -> None:
        state = state_of(scope)
        with state.shared.lock:
            self._engine.bind(state).zero_diffs()


def engine_of(net: Net) -> Engine:
    """The inside of a net, with its definition and its graph, for the rest of the package."""
    return net._engine  # noqa: SLF001  # the one way in


def graph_of(net: Net) -> Graph:
    return engine_of(net).graph


def _is_partial(options: NetOptions) -> bool:
    return bool(options.get("outputs") or options.get("shapes"))


def _part_options(options: NetOptions) -> dict[str, Any]:
    """Those of `outputs` and `shapes` that are given, as copies."""
    outputs, shapes = as_tuple(options.get("outputs") or ()), options.get("shapes") or {}
    if not all(isinstance(name, str) for name in outputs):
        raise DefinitionError(f'outputs takes the names of blobs, as in ["fc7"], not {outputs!r}.')
    if not isinstance(shapes, Mapping) or not all(isinstance(shape, Sequence) for shape in shapes.values()):
        raise DefinitionError(f'shapes maps blobs to shapes, as in {{"data": (1, 3, 227, 227)}}, not {shapes!r}.')
    part = {
        "outputs": tuple(dict.fromkeys(outputs)),
        "shapes": {name: tuple(shape) for name, shape in shapes.items()},
    }
    return {key: value for key, value in part.items() if value}


def _part_of(whole: NetDef, options: Mapping[str, Any]) -> NetDef:
    try:
        part = take_part(whole, options.get("outputs", ()), options.get("shapes", {})) if options else whole
        refuse_unread(part.layers)
    except DefinitionError as error:
        raise DefinitionError(f"{whole.source}: {error}" if whole.source else str(error)) from None
    return part


def _configure(definition: NetDef, options: dict[str, Any]) -> NetDef:
    for name in options:
        if name not in NetOptions.__annotations__:
            raise DefinitionError(f'A net has no option "{name}".{suggest(name, NetOptions.__annotations__)}')
    state = definition.state
    phase: Any = str(options.get("phase", state.phase)).lower()
    if phase not in ("train", "test"):
        raise DefinitionError(f'The phase is "train" or "test", not {options["phase"]!r}.')
    disabled = frozenset(name_list(options.get("disable", definition.disabled)) or ())
    if unknown := disabled.difference(OPTIMIZATIONS):
        raise DefinitionError(
            f'There is no optimisation "{min(unknown, key=str)}"; there are {", ".join(OPTIMIZATIONS)}.'
        )
    executor = options.get("executor", definition.executor)
    find_executor(executor)
    workers = whole_number("workers", options.get("workers", definition.workers), least=1)
    limits.WORKERS.check(workers, "The net")
    return replace(
        definition,
        executor=executor,
        workers=workers,
        debug_info=bool(options.get("debug_info", definition.debug_info)),
        state=State(phase, options.get("level", state.level), name_list(options.get("stages", state.stages)) or ()),
        force_backward=options.get("force_backward", definition.force_backward),
        disabled=disabled,
    )
