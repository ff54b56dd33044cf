"""`reset` and `mask` as layers added to a step, so that the loop around it knows of neither."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.layers import Add, Eltwise, Split
from torchdag.layers.base import Layer, require
from torchdag.layers.composite import Composite
from torchdag.layers.masking import DiscountMasked, PickRows


@dataclass
class Wiring:
    """A step before it is a graph."""

    nodes: list[Node]
    blob_names: Mapping[str, str]
    inputs: list[str]  # the sequences, the static inputs and the states
    states: dict[str, str]
    results: list[str]
    is_loss: list[bool]  # for each result

    def intercept(self, value: str, flags: str, layer: PickRows) -> None:
        """Put a layer between an input and its readers."""
        fed = f"fed_as({value})"
        self.nodes.insert(0, replace(_node(value, layer, flags, fed), bottom_names=(flags, value)))
        self.inputs[self.inputs.index(value)] = fed
        self.states = {fed if earlier == value else earlier: later for earlier, later in self.states.items()}


def _node(top: str, layer: Layer, *bottoms: str) -> Node:
    return Node(f"mask({top})", layer, bottoms, (top,), (0.0,), (True,) * len(bottoms), bottom_names=bottoms)


def apply_reset(wiring: Wiring, reset: str) -> None:
    for state in list(wiring.states):
        wiring.intercept(state, reset, PickRows(flag=False))


def apply_mask(wiring: Wiring, mask: str, sequences: Sequence[str], unmasked: Graph) -> None:
    """Masks the step. In a masked row, sequences read as zeros, the states hold, and the other results are zeros."""
    batch = unmasked.shapes[mask]
    require(len(batch) == 1, f'the mask "{mask}" must have the shape (T, batch).')
    has_rows = {value for value, shape in unmasked.shapes.items() if shape[:1] == batch}
    _refuse_bent_totals(wiring, unmasked)
    wiring.nodes = [masked for node in wiring.nodes for masked in _mask_totals(node, mask, has_rows, unmasked)]

    held = {later: f"held({earlier})" for earlier, later in wiring.states.items()}
    wiring.nodes += [
        _node(f"held({earlier})", PickRows(), mask, later, earlier) for earlier, later in wiring.states.items()
    ]
    wiring.states = {earlier: f"held({earlier})" for earlier in wiring.states}
    for index, (value, is_loss) in enumerate(zip(wiring.results, wiring.is_loss, strict=True)):
        if value in held and not is_loss:
            wiring.results[index] = held[value]
        elif value in has_rows:
            wiring.results[index] = f"masked({value}, {index})"
            wiring.nodes.append(_node(wiring.results[index], PickRows(), mask, value))
        else:
            require(not (is_loss and unmasked.shapes[value]), _no_rows(f'the loss "{value}"', batch))
    for value in sequences:
        if value in has_rows:
            wiring.intercept(value, mask, PickRows())


def _reduces(node: Node, graph: Graph) -> bool:
    return bool(node.tops) and graph.shapes[node.tops[0]] == () and any(graph.shapes[bottom] for bottom in node.bottoms)


def _refuse_bent_totals(wiring: Wiring, unmasked: Graph) -> None:
    """Totals may be added up, but any other function of one would give a masked frame a loss."""
    totals: set[str] = set()
    bent: dict[str, Node] = {}
    for node in wiring.nodes:
        layer = node.layer
        adds = isinstance(layer, Add | Split) or (isinstance(layer, Eltwise) and layer.operation == "SUM")
        culprit = next((bent[bottom] for bottom in node.bottoms if bottom in bent), None)
        if _reduces(node, unmasked):
            totals.add(node.tops[0])
        elif adds and totals.issuperset(node.bottoms):
            totals.update(node.tops)
        elif culprit or totals.intersection(node.bottoms):
            bent.update((top, culprit or node) for top in node.tops if not unmasked.shapes[top])
    for value, is_loss in zip(wiring.results, wiring.is_loss, strict=True):
        require(
            not (is_loss and value in bent),
            f"{bent.get(value)} comes after the batch is reduced, so the mask cannot keep padding out of the loss "
            f'"{value}". Put it before the reduction, or outside the loop.',
        )


def _mask_totals(node: Node, mask: str, has_rows: set[str], unmasked: Graph) -> Iterator[Node]:
    """A layer that reduces rows to one number, as a loss does, must leave the masked ones out.

    It runs with those rows blanked, and what blank rows add is taken off again. That needs no help from the layer.
    """
    shapes = unmasked.shapes
    if isinstance(node.layer, Composite) and has_rows.intersection(node.bottoms):
        require(
            all(shapes[top] for top in node.tops),
            f"{node} is torch code that reduces the batch to one number, from which the mask cannot take the padding "
            'out again. Have it give one number for each row, as reduction="none" does; a loss weight sums them.',
        )
    if not _reduces(node, unmasked):
        yield node
        return
    require(has_rows.intersection(node.bottoms), _no_rows(f"a bottom of {node}", shapes[mask]))
    require(not unmasked.uses[node.name], f"{node} has parameters and reduces the batch, so it cannot be masked.")
    totals = []
    for flag, role in ((True, "masked"), (None, "blank")):
        bottoms = list(node.bottoms)
        for index, bottom in enumerate(node.bottoms):
            if bottom in has_rows:
                fill = getattr(node.layer, "ignore_label", None) if node.reads_index(index) else None
                bottoms[index] = f"{role}({node.name}, bottom {index})"
                yield _node(bottoms[index], PickRows(flag=flag, fill=fill or 0), mask, node.bottoms[index])
        totals.append(f"{role}({node.tops[0]})")
        others = node.tops[1:] if flag else ()
        yield replace(
            node,
            name=node.name if flag else f"blank({node.name})",
            bottoms=tuple(bottoms),
            tops=(totals[-1], *others),
            loss_weights=(0.0,) * (1 + len(others)),
        )
    yield _node(node.tops[0], DiscountMasked(), mask, *totals)


def _no_rows(what: str, batch: Sequence[int]) -> str:
    return f"the mask covers {batch[0]} rows, so {what} needs that batch as its first axis."
