"""Which of a masked step's values have a row for each sequence. An axis may have the batch's size by chance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torchdag.graph.graph import Graph
from torchdag.graph.sizes import Axis, Group, grow, subsets
from torchdag.layers import Reshape, Shape


class Rows(NamedTuple):
    axes: dict[str, int]  # for each value with rows, their axis
    reshaped: set[str]  # these values grow with the batch, but no axis of theirs is the batch


def find_rows(
    step: Graph,
    mask: str,
    states: Sequence[str],
    sequences: Sequence[str],
    statics: Sequence[str],
    results: Sequence[str],
) -> Rows:
    """Let the batch grow, and see what has to grow with it."""
    (batch,) = step.shapes[mask]
    step = _with_open_batch(step, batch)

    def axes(values: Sequence[str]) -> list[Axis]:
        """The batch is a value's first axis, or the second, after the frames of an inner loop."""
        return [Axis(value, axis) for value in values for axis in (0, 1) if step.shapes[value][axis:][:1] == (batch,)]

    def groups() -> Iterator[Group]:
        """The likeliest first: a sequence whose width equals the batch still has its rows along the first axis."""
        sure = {Axis(value, 0) for value in (mask, *states) if step.shapes[value]}
        usual = sure.union(*(axes([value])[:1] for value in sequences))
        sure.update(axis for axis in axes(sequences) if axes([axis.value]) == [Axis(axis.value, 0)])
        unsure = [axis for axis in axes([*sequences, *statics]) if axis not in sure]
        for given, optional in ((usual, axes(statics)), (sure, unsure)):
            for others in subsets([frozenset([axis]) for axis in optional]):
                yield frozenset(given).union(*others)

    # What the step gives out, or a loss reads, has rows even if it comes from static inputs alone.
    ends = [*results, *(bottom for node in step.nodes if node.layer.is_loss for bottom in node.bottoms)]
    ends = [value for value in ends if step.shapes[value][:1] == (batch,)]
    best: tuple[int, Group, dict[str, Shape]] | None = None
    for group in groups():
        if (grown := _grown(step, group)) is None:
            continue
        left_out = sum(grown[value] == step.shapes[value] for value in ends)
        if best is None or left_out < best[0]:
            best = left_out, group, grown
        if not left_out:
            break
    if best is None:  # the step takes only its declared batch size
        return _by_first_axis(step, batch, [mask, *states, *sequences, *ends])
    _, group, grown = best

    # Sequences have rows even if nothing ties them to the states. A declared batch of 1 broadcasts, so ties nothing.
    for axis in axes([*sequences, *statics] if batch == 1 else sequences):
        if all(other.value != axis.value for other in group) and (more := _grown(step, group | {axis})) is not None:
            group, grown = group | {axis}, more

    rows = Rows({}, set())
    for value, shape in grown.items():
        changed = [axis for axis, size in enumerate(step.shapes[value]) if shape[axis] != size]
        if len(changed) == 1 and shape[changed[0]] == grown[mask][0]:
            rows.axes[value] = changed[0]
        elif changed:
            rows.reshaped.add(value)
    return rows


def _with_open_batch(step: Graph, batch: int) -> Graph:
    """A Reshape may spell out the batch size that it keeps. With a 0 in its place, the batch can grow."""
    nodes = []
    for node in step.nodes:
        layer = node.layer
        if isinstance(layer, Reshape) and layer.axis == 0 and layer.shape[:1] == (batch,):
            first = 0 if step.shapes[node.bottoms[0]][:1] == (batch,) else batch
            node = replace(node, layer=replace(layer, shape=(first, *layer.shape[1:])))
        nodes.append(node)
    return replace(step, nodes=nodes)


def _grown(step: Graph, group: Group) -> dict[str, Shape] | None:
    # Users' layers and torch code refuse a shape with any kind of error.
    with suppress(Exception):
        return grow(step, group)
    return None


def _by_first_axis(step: Graph, batch: int, inputs: Sequence[str]) -> Rows:
    derived = set(inputs)
    for node in step.nodes:
        if not derived.isdisjoint(node.bottoms):
            derived.update(node.tops)
    return Rows({value: 0 for value in derived if step.shapes[value][:1] == (batch,)}, set())
