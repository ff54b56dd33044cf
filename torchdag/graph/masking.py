"""`reset` and `mask` as layers added to a step.

A masked row repeats the first frame in which it is live: it reads that frame's inputs as *stand-ins*, and its results
are dropped. So it computes nothing that a live row does not, and its diffs of zero meet no NaN on their way back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torchdag.graph.graph import Graph
from torchdag.graph.node import LiveRows, Masking, Node
from torchdag.graph.rows import Rows, find_rows
from torchdag.layers import Add, Eltwise, Split
from torchdag.layers.base import Layer, is_built_in, require
from torchdag.layers.composite import Composite
from torchdag.layers.looping import Looping
from torchdag.layers.masking import DiscountMasked, PickRows
from torchdag.layers.normalization import ChannelNorm


@dataclass
class Wiring:
    """A step before it is a graph."""

    nodes: list[Node]
    blob_names: Mapping[str, str]
    inputs: list[str]  # the sequences, the static inputs and the states; under a mask, then the stand-ins
    states: dict[str, str]
    results: list[str]
    is_loss: list[bool]  # for each result

    def intercept(self, value: str, flags: str, layer: PickRows, *others: str) -> None:
        """Put a layer between an input and its readers."""
        fed = f"fed_as({value})"
        self.nodes.insert(0, replace(_node(value, layer, flags, fed, *others), bottom_names=(flags, value, *others)))
        self.inputs[self.inputs.index(value)] = fed
        self.states = {fed if earlier == value else earlier: later for earlier, later in self.states.items()}


def _node(top: str, layer: Layer, *bottoms: str) -> Node:
    return Node(f"mask({top})", layer, bottoms, (top,), (0.0,), (True,) * len(bottoms), bottom_names=bottoms)


def apply_reset(wiring: Wiring, reset: str) -> None:
    for state in list(wiring.states):
        wiring.intercept(state, reset, PickRows(flag=False))


def apply_mask(wiring: Wiring, mask: str, reset: str | None, sequence_count: int, unmasked: Graph) -> Masking:
    """Masks the step, and resets it. In a masked row the states hold, and the other results are zeros."""
    require(len(unmasked.shapes[mask]) == 1, f'the mask "{mask}" must have the shape (T, batch).')
    sequences = [value for value in wiring.inputs[:sequence_count] if value != mask]
    statics = [value for value in wiring.inputs[sequence_count:] if value not in wiring.states]
    rows = find_rows(unmasked, mask, list(wiring.states), sequences, statics, wiring.results)
    step = _Step(unmasked, mask, rows, _computed_from(rows.axes.keys() - {mask}, wiring.nodes))
    aware = _computed_from({mask}, wiring.nodes)
    trusted = {node.name for node in wiring.nodes if not aware.isdisjoint(node.bottoms)}

    read_further = _check_totals(wiring, step)
    wiring.nodes = [masked for node in wiring.nodes for masked in _mask_node(node, step, read_further)]
    trusted.update(node.name for node in wiring.nodes if node.live_rows or node.in_float32)

    padded = [*(value for value in sequences if value in rows.axes and value != reset), *wiring.states]
    places = {f"stand_in({value})": (wiring.inputs.index(value), rows.axes.get(value, 0)) for value in padded}
    for value, (stand_in, (_, axis)) in zip(padded, places.items(), strict=True):
        wiring.intercept(value, mask, PickRows(axis=axis), stand_in)
    _mask_results(wiring, step)
    if reset:
        apply_reset(wiring, reset)
    stand_ins = {stand_in: (wiring.inputs[index], axis) for stand_in, (index, axis) in places.items()}
    wiring.inputs += stand_ins
    return Masking(mask, reset, stand_ins, rows.axes, frozenset(trusted))


@dataclass(frozen=True)
class _Step:
    """What is known of the step before it is masked."""

    graph: Graph
    mask: str
    rows: Rows
    from_rows: set[str]  # the values with rows, and all that is computed from them

    def has_rows(self, value: str) -> bool:
        return value in self.rows.axes

    def reduces(self, node: Node) -> bool:
        """Whether a layer makes one number of all rows, as a loss does."""
        shapes = self.graph.shapes
        reads_rows = any(shapes[bottom] and bottom in self.from_rows for bottom in node.bottoms)
        return reads_rows and bool(node.tops) and shapes[node.tops[0]] == ()

    def no_rows(self, what: str) -> str:
        return f"the mask covers {self.graph.shapes[self.mask][0]} rows, so {what} needs that batch as its first axis."


def _computed_from(values: set[str], nodes: Sequence[Node]) -> set[str]:
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.bottoms):
            found.update(node.tops)
    return found


def _mask_results(wiring: Wiring, step: _Step) -> None:
    held = {later: f"held({earlier})" for earlier, later in wiring.states.items()}
    for earlier, later in wiring.states.items():
        wiring.nodes.append(_node(f"held({earlier})", PickRows(), step.mask, later, earlier))
    wiring.states = {earlier: f"held({earlier})" for earlier in wiring.states}

    pooled = _computed_from({top for node in wiring.nodes if node.live_rows for top in node.tops}, wiring.nodes)
    for index, (value, is_loss) in enumerate(zip(wiring.results, wiring.is_loss, strict=True)):
        if value in held and not is_loss:
            wiring.results[index] = held[value]
            continue
        is_array = bool(step.graph.shapes[value])
        require(step.has_rows(value) or not (is_loss and is_array), step.no_rows(f'the loss "{value}"'))
        require(value not in step.rows.reshaped, step.no_rows(f'the output "{value}"'))
        if step.has_rows(value) or value in pooled:
            wiring.results[index] = f"masked({value}, {index})"
            layer = PickRows(axis=step.rows.axes.get(value))
            wiring.nodes.append(_node(wiring.results[index], layer, step.mask, value))


def _check_totals(wiring: Wiring, step: _Step) -> set[str]:
    """Totals may be added up to a loss, but to nothing else. Gives the totals that other layers compute with."""
    totals: dict[str, set[str]] = {}  # each with the reducing layers' tops that it is a sum of
    read_further: set[str] = set()
    bent: dict[str, Node] = {}
    for node in wiring.nodes:
        layer = node.layer
        adds = isinstance(layer, Add | Split) or (isinstance(layer, Eltwise) and layer.operation == "SUM")
        culprit = next((bent[bottom] for bottom in node.bottoms if bottom in bent), None)
        terms = {term for bottom in node.bottoms for term in totals.get(bottom, ())}
        if adds and all(bottom in totals for bottom in node.bottoms):
            totals.update((top, terms) for top in node.tops)
            continue
        if node.tops:
            read_further |= terms
        if step.reduces(node):
            totals[node.tops[0]] = {node.tops[0]}
        elif culprit or terms:
            bent.update((top, culprit or node) for top in node.tops if not step.graph.shapes[top])
    for value, is_loss in zip(wiring.results, wiring.is_loss, strict=True):
        require(
            not (is_loss and value in bent),
            f"{bent.get(value)} comes after the batch is reduced, so the mask cannot keep padding out of the loss "
            f'"{value}". Put it before the reduction, or outside the loop.',
        )
    return read_further


def _mask_node(node: Node, step: _Step, read_further: set[str]) -> Iterator[Node]:
    """A layer whose rows may affect each other must not see the masked ones."""
    layer, reads_rows = node.layer, any(map(step.has_rows, node.bottoms))
    if isinstance(layer, Composite | Looping):
        require(
            not reads_rows or all(step.graph.shapes[top] for top in node.tops),
            f"{node} reduces the batch to one number, from which the mask cannot take the padding out again. "
            'Have it give one number for each row, as reduction="none" does; a loss weight sums them.',
        )
        yield node
    elif step.reduces(node):
        require(reads_rows and step.rows.reshaped.isdisjoint(node.bottoms), step.no_rows(f"a bottom of {node}"))
        is_ours = is_built_in(layer) and layer.replayable and not step.graph.uses[node.name]
        if is_ours and node.tops[0] not in read_further:
            yield from _discounted(node, step)
        else:
            yield _on_live_rows(node, step)
    else:
        may_mix = not layer.replayable or (isinstance(layer, ChannelNorm) and layer.uses_batch(node.training))
        can_pick = reads_rows and step.rows.reshaped.isdisjoint((*node.bottoms, *node.tops))
        yield _on_live_rows(node, step) if may_mix and can_pick else node


def _on_live_rows(node: Node, step: _Step) -> Node:
    bottoms, tops = (tuple(map(step.rows.axes.get, values)) for values in (node.bottoms, node.tops))
    return replace(node, live_rows=LiveRows(step.mask, bottoms, tops, is_total=step.reduces(node)))


def _discounted(node: Node, step: _Step) -> Iterator[Node]:
    """Our own losses are sums or means, and finite on zeros. So one runs with its masked rows blanked, and what blank
    rows add is taken off again. Unlike leaving those rows out, that keeps the shapes fixed, and can be replayed.
    """
    totals = []
    for flag, role in ((True, "masked"), (None, "blank")):
        bottoms = list(node.bottoms)
        for index, bottom in enumerate(node.bottoms):
            if step.has_rows(bottom):
                fill = getattr(node.layer, "ignore_label", None) if node.reads_index(index) else None
                bottoms[index] = f"{role}({node.name}, bottom {index})"
                layer = PickRows(flag=flag, fill=fill or 0, axis=step.rows.axes[bottom])
                yield _node(bottoms[index], layer, step.mask, bottom)
        totals.append(f"{role}({node.tops[0]})")
        name = node.name if flag else f"blank({node.name})"
        yield replace(node, name=name, bottoms=tuple(bottoms), tops=(totals[-1],), loss_weights=(0.0,), in_float32=True)
    yield replace(_node(node.tops[0], DiscountMasked(), step.mask, *totals), in_float32=True)

    if others := node.tops[1:]:
        rest = replace(node, name=f"rest({node.name})", tops=(f"unmasked({node.tops[0]})", *others))
        yield replace(rest, in_float32=True) if all(map(step.has_rows, others)) else _on_live_rows(rest, step)
