"""A graph in Graphviz's DOT: layers are boxes, blobs are arrows, and a loop's step is a frame around both."""

from __future__ import annotations

import itertools
import math
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any

from torchdag.errors import Error
from torchdag.graph.backward import default_parameters
from torchdag.graph.cut import whole
from torchdag.graph.graph import Graph
from torchdag.graph.node import Inside, Node, Step
from torchdag.graph.ranges import is_inserted
from torchdag.optional import need
from torchdag.runtime.ops.from_graph import backward_ops
from torchdag.runtime.ops.loop_backward import LoopBackward
from torchdag.runtime.ops.op import Op

_BACKWARD, _FORWARD_ONLY, _BLOB = "#b9d7f5", "#eeeeee", "#fff3c4"
_ROLES = {"sequence": "each frame", "static": "static", "state": "state"}

Running = Mapping[str, Any]  # the layers that run backward, each with the same for its step


def picture_of(graph: Graph, phase: str, rankdir: str = "TB") -> Any:
    font = {"fontname": "Helvetica", "fontsize": "11"}
    seeded = graph.outputs if graph.force_backward else ()
    running = _running(backward_ops(graph, whole(graph), default_parameters(graph), seeded))

    title = f"{graph.name}, {phase} phase" if graph.name else f"{phase} phase"
    legend = "Blue layers run backward" if running else "No layer runs backward"
    picture = _graphviz().Digraph(
        "net",
        graph_attr={"rankdir": rankdir, "ranksep": "0.25", "label": _text(title, legend), "labelloc": "t", **font},
        node_attr={"shape": "box", "style": "filled,rounded", "height": "0.3", "margin": "0.1,0.04", **font},
        edge_attr={**font, "fontsize": "9", "arrowsize": "0.6"},
    )
    sketch = _Sketch(picture)
    sources = sketch.layers(picture, graph, running, {})
    for value, (top, weight) in _ends(graph).items():
        note = f"loss weight {weight:g}" if weight else ""
        picture.edge(sources[top], sketch.blob(picture, _name(graph, value), _shape(graph, value), note))
    return picture


class _Sketch:
    """A picture while it is drawn. Its nodes go by numbers, so that names appear in labels alone."""

    def __init__(self, picture: Any) -> None:
        self._picture, self._numbers = picture, map(str, itertools.count())

    def blob(self, canvas: Any, *lines: str) -> str:
        canvas.node(number := next(self._numbers), _text(*lines), shape="ellipse", fillcolor=_BLOB, margin="0.02")
        return number

    def layers(self, canvas: Any, graph: Graph, running: Running, roles: Mapping[str, str]) -> dict[str, str]:
        """Draws the layers, and returns the node that each value comes from."""
        sources: dict[str, str] = {}
        labels: dict[str, str] = {}  # an input's ellipse and a Split's bottom have said it all
        for node in graph.nodes:
            if node.is_input:
                for top in node.tops:
                    sources[top] = self.blob(canvas, _name(graph, top), _shape(graph, top), roles.get(top, ""))
                continue
            if node.inside is not None and node.inside.outline.operators:
                heads, tails = self._inside(canvas, node, node.inside, node.name in running)
            elif node.step is None:
                box = self._box(canvas, graph, node, _BACKWARD if node.name in running else _FORWARD_ONLY)
                heads, tails = [box] * len(node.bottoms), [box] * len(node.tops)
            else:
                heads, tails = self._loop(canvas, node, node.step, running.get(node.name, {}))
            for bottom, head in zip(node.bottoms, heads, strict=True):
                self._picture.edge(sources[bottom], head, labels.get(bottom))
            sources.update(zip(node.tops, tails, strict=True))
            if not is_inserted(graph, node):
                for top in node.tops:
                    name = _name(graph, top)
                    labels[top] = _text("" if name == node.name else f" {name}", f" {_shape(graph, top)}")
        return sources

    def _box(self, canvas: Any, graph: Graph, node: Node, color: str) -> str:
        number = next(self._numbers)
        if is_inserted(graph, node):
            canvas.node(number, "Split", shape="diamond", style="filled", fillcolor=color, fontsize="9", margin="0")
        else:
            count = sum(math.prod(use.param.shape) for use in graph.uses[node.name])
            label = _text(node.name, node.layer.type, f"{count:,} parameters" if count else "")
            canvas.node(number, label, fillcolor=color)
        return number

    def _inside(self, canvas: Any, node: Node, inside: Inside, runs_backward: bool) -> tuple[list[str], list[str]]:
        """As `_loop`, for the ops of torch code."""
        with canvas.subgraph(name=f"cluster{next(self._numbers)}") as frame:
            frame.attr(label=_text(f"{node.name} ({node.layer.type})"), labeljust="l", style="rounded", color="#777777")
            sources = self.layers(frame, inside.graph, dict.fromkeys(inside.learning() if runs_backward else ()), {})
            tails = [sources.get(result) or self.blob(frame, "parameter") for result in inside.outline.results]
        return [sources[value] for value in inside.graph.inputs.values()], tails

    def _loop(self, canvas: Any, node: Node, step: Step, running: Running) -> tuple[list[str], list[str]]:
        """Draws a loop's step, and returns where the layer's bottoms end, and where its tops start."""
        roles = dict.fromkeys(step.states, "state") | {inlet.value: _ROLES[inlet.kind] for inlet in step.inlets}
        title = _text(f"{node.name} ({node.layer.type}{', last frame first' if step.reverse else ''})")
        with canvas.subgraph(name=f"cluster{next(self._numbers)}") as frame:
            frame.attr(label=title, labeljust="l", style="rounded", color="#777777")
            sources = self.layers(frame, step.graph, running, roles)
        for earlier, later in step.states.items():  # turned round, since dot lays out a DAG best
            self._picture.edge(sources[earlier], sources[later], " next frame", style="dashed", dir="back")
        tails = [step.states[outlet.value] if outlet.kind == "final" else outlet.value for outlet in step.outlets]
        return [sources[inlet.value] for inlet in step.inlets], [sources[value] for value in tails]


def _running(ops: Iterable[Op]) -> Running:
    return {
        op.name: _running(op.run.backward_ops) if isinstance(op.run, LoopBackward) else {}
        for op in ops
        if op.type != "Seed"
    }


def _ends(graph: Graph) -> dict[str, tuple[str, float]]:
    """The outputs and the losses, each with the top that carries it, which may be a Split's, and its loss weight."""
    ends = {name: (name, 0.0) for name in graph.outputs}
    for node in graph.nodes:
        for top, weight in zip(node.tops, node.loss_weights, strict=True):
            if weight:
                ends[node.bottoms[0] if is_inserted(graph, node) else top] = top, weight
    return ends


def _name(graph: Graph, value: str) -> str:
    return graph.blob_names.get(value) or value.lstrip("@")  # a loss without a top goes by its layer's name


def _shape(graph: Graph, value: str) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, graph.shapes[value])) or "scalar"


def _text(*lines: str) -> str:
    """A label in which nothing is markup. Characters that cannot be shown are spelt as Python spells them."""
    graphviz = _graphviz()
    shown = ("".join(char if char.isprintable() else repr(char)[1:-1] for char in line) for line in lines if line)
    return graphviz.nohtml("\\n".join(graphviz.escape(line.replace("&", "&amp;")) for line in shown))


def _graphviz() -> Any:
    return need("graphviz", "draw", "Drawing a net")


def render(picture: Any, format: str) -> bytes:
    try:
        return picture.pipe(format, quiet=True)
    except _graphviz().ExecutableNotFound:
        raise Error(
            "Drawing an image needs Graphviz's program dot, which is not on PATH. Install it with `apt install "
            "graphviz`, `brew install graphviz` or `conda install graphviz`, or save a .dot file, which needs none."
        ) from None
    except (subprocess.CalledProcessError, OSError) as error:
        reason = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or error
        raise Error(f"Graphviz's dot could not draw the net as {format}: {reason}. Try .svg or .dot.") from None
