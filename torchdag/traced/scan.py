"""scan: a loop over time whose cell is plain torch code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchdag.dense import sent_to
from torchdag.errors import DefinitionError, RunError
from torchdag.runtime.replay.executors import find_executor
from torchdag.runtime.trace.mixing import RowsMixed
from torchdag.runtime.trace.surroundings import code_of
from torchdag.runtime.tracer.loops import UsersStep, scan_tensors
from torchdag.runtime.tracer.masks import RowMask, has_rows
from torchdag.runtime.tracer.rewrites.recurrent import refuse_packing
from torchdag.runtime.tracer.tracer import current_tracer
from torchdag.traced.eager import scan_eagerly
from torchdag.traced.live_rows import scan_live_rows

FRAMES_BETWEEN_CHECKS = 16  # of whether every row has stopped


def scan(
    cell: Callable[[Any, Any], tuple[Any, Any]],
    xs: Any,
    state: Any,
    lengths: Tensor | Sequence[int] | None = None,
    reverse: bool = False,
    *,
    steps: int | None = None,
    until: Callable[[Any, Any], Tensor] | None = None,
    executor: str = "simple",
) -> tuple[Any, Any]:
    """Run `y, state = cell(x, state)` for each frame of `xs`. Gives the stacked `y`s and the last state.

    `xs`, `y` and `state` are tensors or nested tuples of them, with time on the first axis of `xs` and the batch on the
    next. With `xs=None`, `steps` is the number of frames. A row ends after its `lengths`, or after the frame for which
    `until(y, state)` is true; from then on its state holds and its `y` is zeros. `executor` is as for a net: on a
    GPU, "cuda_graph" makes the whole loop one launch.
    """
    find_executor(executor)
    loop = _Loop(cell, xs, state, until, executor, has_lengths=lengths is not None)
    sequences, carries, mask = loop.sequences(steps), list(loop.first), loop.mask
    if mask is not None:
        sequences.append(loop.within(lengths, sequences[0].shape[0]))
    if until is not None:
        carries.append(torch.zeros(loop.batch(), dtype=torch.bool, device=loop.device))

    if (tracer := current_tracer.get()) is not None:
        last, stacks = scan_tensors(tracer, loop, sequences, carries, reverse, mask)
    elif mask is None:
        last, stacks = scan_eagerly(loop, sequences, carries, reverse, loop.batch_axis(), None)
    else:
        last, stacks = _scan_masked(loop, sequences, carries, reverse, mask)
    return loop.as_ys(stacks), loop.as_state(last[: len(loop.first)])


def _scan_masked(
    step: UsersStep, sequences: list[Tensor], carries: list[Tensor], reverse: bool, mask: RowMask
) -> tuple[list[Tensor], list[Tensor]]:
    *xs, within = sequences
    # The cell is traced on the first frame's real numbers, where the padding of an empty row must do as an index.
    for index, x in enumerate(xs):
        if not x.is_floating_point() and has_rows(x, within):
            sequences[index] = torch.where(within.reshape(*within.shape, *[1] * (x.dim() - 2)), x, x.new_zeros(()))
    try:
        if mask.stops and not reverse:
            return _until_all_stop(step, sequences, carries, mask)
        return scan_eagerly(step, sequences, carries, reverse, (len(xs), 1), mask)
    except RowsMixed:
        return scan_live_rows(step, sequences, carries, reverse, mask)


def _until_all_stop(
    step: UsersStep, sequences: list[Tensor], carries: list[Tensor], mask: RowMask
) -> tuple[list[Tensor], list[Tensor]]:
    count, done, parts = len(sequences[0]), 0, list[list[Tensor]]()
    while not parts or (done < count and not carries[-1].all()):
        stretch = [sequence[done : done + FRAMES_BETWEEN_CHECKS] for sequence in sequences]
        carries, stacks = scan_eagerly(step, stretch, carries, False, (len(stretch) - 1, 1), mask)
        parts.append(stacks)
        done += len(stretch[0])
    parts.append([stack.new_zeros(count - done, *stack.shape[1:]) for stack in stacks])
    return carries, [torch.cat(stretches) for stretches in zip(*parts, strict=True)]


class _Loop(UsersStep):
    """A call's arguments, checked, and its cell as a function of lists of tensors."""

    def __init__(self, cell: Any, xs: Any, state: Any, until: Any, executor: str, *, has_lengths: bool) -> None:
        if isinstance(cell, nn.RNNBase):
            raise DefinitionError(
                f"scan takes a cell for one frame, such as nn.{type(cell).__name__}Cell. "
                f"A model that holds an nn.{type(cell).__name__} can go through td.from_torch."
            )
        if not callable(cell):
            raise DefinitionError(f"scan takes a cell, `y, state = cell(x, state)`, and then xs; not {cell!r}.")
        if isinstance(xs, nn.utils.rnn.PackedSequence):
            refuse_packing()
        self._cell, self._until, self.executor = cell, until, executor
        self.functions, self.code = (cell, until), (code_of(cell), code_of(until))
        self._xs, self._as_xs = _flatten("xs", xs)
        self.first, self.as_state = _flatten("state", state)
        self.mask = RowMask(len(self.first), until is not None) if has_lengths or until is not None else None
        self.as_ys: Callable[[Sequence[Tensor]], Any] = list
        self.device = next((tensor.device for tensor in (*self._xs, *self.first)), torch.get_default_device())

    def sequences(self, steps: int | None) -> list[Tensor]:
        if not self._xs:
            if not isinstance(steps, int) or steps < 0:
                raise RunError(f"With xs=None, give the number of frames as steps=n, not {steps!r}.")
            return [torch.zeros(steps, dtype=torch.bool, device=self.device)]
        counts = [sequence.shape[0] if sequence.dim() else None for sequence in self._xs]
        if any(count is None or count != (counts[0] if steps is None else steps) for count in counts):
            expected = "" if steps is None else f" Leave out steps={steps}."
            raise RunError(f"Each of xs needs the same number of frames on its first axis, not {counts}.{expected}")
        return list(self._xs)

    def batch_axis(self) -> tuple[int, int] | None:
        """Where the batch size can be read: a tensor among the sequences and, counted from the end, the states."""
        if self._xs and self._xs[0].dim() > 1:
            return 0, 1
        return next(((-1 - index, 0) for index, it in enumerate(self.first[::-1]) if it.dim() and not self._xs), None)

    def batch(self) -> int:
        if self._xs and self._xs[0].dim() > 1:
            return self._xs[0].shape[1]
        if self._xs or not self.first or not self.first[0].dim():
            raise RunError("lengths and until work on rows, so xs needs the shape (T, B, ...), and a state (B, ...).")
        return self.first[0].shape[0]

    def within(self, lengths: Any, count: int) -> Tensor:
        """For each frame and row, whether the row has that frame."""
        if lengths is None:
            return torch.ones(count, self.batch(), dtype=torch.bool, device=self.device)
        lengths, batch = torch.as_tensor(lengths), self.batch()
        lengths = sent_to(self.device, lengths) if current_tracer.get() is None else lengths.to(self.device)
        if lengths.dim() == 2 or lengths.dtype == torch.bool:
            raise RunError(
                f"lengths holds one whole number for each row, but this is a mask of shape {tuple(lengths.shape)}. "
                "Pass lengths=mask.sum(0) for a mask of shape (T, B)."
            )
        if lengths.shape != (batch,) or lengths.is_floating_point():
            raise RunError(
                f"lengths needs {batch} whole numbers, one for each row, but has the shape {tuple(lengths.shape)} in "
                f"{lengths.dtype}. Time is the first axis of xs, and the batch the second."
            )
        return torch.arange(count, device=self.device).unsqueeze(1) < lengths

    def __call__(self, frames: list[Tensor], carries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        self._refuse_layer_axis()
        y, state = self._call(self._as_xs(frames), self.as_state(carries))
        ys, self.as_ys = _flatten("The cell's y", y)
        following = _flatten("The cell's state", state)[0]
        if self.mask is None:
            return following, ys

        rows = frames[-1].shape
        for result in (*following, *ys):
            if result.shape[:1] != rows:
                raise RunError(
                    f"With lengths or until, each y and each state needs the {rows[0]} rows on its first axis, "
                    f"but one has the shape {tuple(result.shape)}."
                )
        if self._until is not None:
            stops = self._until(y, state)
            if not isinstance(stops, Tensor) or stops.dtype != torch.bool or stops.shape != rows:
                raise RunError(f"until must give one bool for each of the {rows[0]} rows, as in `y == end`.")
            following.append(stops)
        return following, ys

    def _call(self, x: Any, state: Any) -> tuple[Any, Any]:
        returned = self._cell(x, state)
        if isinstance(self._cell, nn.RNNCellBase):  # these return only their state
            returned = returned[0] if isinstance(returned, tuple) else returned, returned
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise DefinitionError(f"A cell returns a pair, (y, state), but this one gave a {type(returned).__name__}.")
        if _count_leaves(returned[1]) != len(self.first):
            raise DefinitionError(
                f"The cell returns a state of {_count_leaves(returned[1])} tensor(s), but was given {len(self.first)}. "
                "Give it a first state like the one that it returns, such as zeros."
            )
        return returned[0], _ordered_like(state, returned[1])

    def _refuse_layer_axis(self) -> None:
        """nn.LSTM's states have an axis for the layers, which broadcasting would let through."""
        if not self._xs or self._xs[0].dim() != 3:
            return
        batch = self._xs[0].shape[1]
        for state in self.first:
            if state.dim() == 3 and state.shape[0] == 1 and state.shape[1] == batch and batch != 1:
                raise RunError(
                    f"A state has the shape {tuple(state.shape)}, as nn.LSTM's (1, B, H). "
                    "scan takes the batch first, (B, H): pass state[0], or state.squeeze(0)."
                )


def _ordered_like(given: Any, returned: Any) -> Any:
    """The state that a cell has returned, with each dict's keys in the order of the one that it was given."""
    if isinstance(given, dict) and isinstance(returned, dict) and given.keys() == returned.keys():
        return {key: _ordered_like(given[key], returned[key]) for key in given}
    if isinstance(given, dict) or isinstance(returned, dict):
        keys = [f"the keys {list(it)}" if isinstance(it, dict) else "no keys" for it in (returned, given)]
        raise DefinitionError(f"The cell returns a state with {keys[0]}, but was given one with {keys[1]}.")
    if isinstance(given, tuple | list) and isinstance(returned, tuple | list) and len(given) == len(returned):
        items = [*map(_ordered_like, given, returned)]
        return type(returned)(*items) if hasattr(returned, "_fields") else type(returned)(items)
    return returned


def _count_leaves(tree: Any) -> int:
    return sum(leaf is not None for leaf in tree_flatten(tree)[0])


def _flatten(what: str, tree: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """The tensors of a nest, and a function that puts others in their places."""
    leaves, structure = tree_flatten(tree)
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, Tensor):
            raise RunError(f"{what} must be a tensor or a tuple of tensors, but holds a {type(leaf).__name__}.")
    is_tensor = [leaf is not None for leaf in leaves]

    def rebuild(tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        return tree_unflatten([next(rest) if it else None for it in is_tensor], structure)

    return [leaf for leaf in leaves if leaf is not None], rebuild
