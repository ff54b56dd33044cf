"""Which of a masked step's values have a row for each sequence. An axis may have the batch's size by chance."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from torchdag.graph.graph import Graph
from torchdag.graph.sizes import Axis, Group, grow, subsets
from torchdag.layers import Shape


class Rows(NamedTuple):
    axes: dict[str, int]  # for each value with rows, their axis
    reshaped: set[str]  # these values grow with the batch, but no axis of theirs is the batch


def find_rows(step: Graph, mask: str, states: Sequence[str], sequences: Sequence[str], statics: Sequence[str]) -> Rows:
    """Let the batch grow, and see what has to grow with it."""
    (batch,) = step.shapes[mask]

    def axes(values: Sequence[str]) -> list[Axis]:
        """The batch is a value's first axis, or the second, after the frames of an inner loop."""
        return [Axis(value, axis) for value in values for axis in (0, 1) if step.shapes[value][axis:][:1] == (batch,)]

    sure = {Axis(value, 0) for value in (mask, *states) if step.shapes[value]}
    sure.update(axis for axis in axes(sequences) if axes([axis.value]) == [Axis(axis.value, 0)])
    unsure = [axis for axis in axes([*sequences, *statics]) if axis not in sure]
    for others in subsets([frozenset([axis]) for axis in unsure]):
        group = frozenset(sure).union(*others)
        if (grown := _grown(step, group)) is not None:
            break
    else:  # the step takes only its declared batch size
        return _by_first_axis(step, batch, [mask, *states, *sequences])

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
