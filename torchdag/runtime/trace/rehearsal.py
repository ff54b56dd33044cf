"""Record a user's layer, and make sure that replaying its calls is the same as running it.

No list of forbidden calls decides that. The code cannot read values, since its tensors have none. It is recorded twice,
once with plain numbers for sizes, and must make the same calls. And each run of the plan first looks whether the Python
values around the code are still the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchdag.errors import RunError
from torchdag.runtime.trace.hidden_state import find_state
from torchdag.runtime.trace.ir import Buffer, Call, View, all_calls
from torchdag.runtime.trace.placeholders import FloatSize, Placeholder, Size, map_numbers, present_value
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.refusals import NOT_REPLAYABLE
from torchdag.runtime.trace.surroundings import Surroundings
from torchdag.runtime.trace.variables import GeneratorState


class Unrepeatable(RunError):
    """The code has a state that we cannot find. Recording has moved that on, so it is too late to run it in Python."""


class _Spelling(NamedTuple):
    """What some code did for the shape at hand, in terms that do not depend on its recorder."""

    words: str
    constants: list[Tensor]

    def is_like(self, other: _Spelling) -> bool:
        with _disable_current_modes():
            return self.words == other.words and all(map(_same_bytes, self.constants, other.constants))


def record_users_code(layer: object, method: str, run: Callable[..., Any], *args: Any) -> Any:
    """Record `run(*args)`, which calls this method of the layer.

    If a replay might differ from it, this raises, and leaves the Python values around the layer as they were.
    """
    before = Surroundings(layer, names=[method])
    try:
        rehearsed = _rehearse(run, args)
        # The rehearsal has filled the layer's caches. What changes from here on does so in every call.
        after = before.anew() if before.changed() else before
        result, recorded = _record(Recorder.current(), run, args)
        rewritten = {variable: variable.read() for variable in after.changed()}
        kept = Surroundings(*rewritten.values()).objects
        if any(type(kept[key]) in (Placeholder, Size, FloatSize) for key in kept.keys() - after.objects.keys()):
            raise RunError(f"It keeps a tensor or a size in a variable, {NOT_REPLAYABLE}")
        if state := find_state(after, lambda: _rehearse(run, args)):
            raise RunError(f"It {state}, {NOT_REPLAYABLE}")
        # The first rehearsal differs if it filled a cache.
        if not recorded.is_like(rehearsed) and not recorded.is_like(_rehearse(run, args)):
            raise Unrepeatable(f"It makes other calls each time that it runs, {NOT_REPLAYABLE}")
        after.restore()

        # A plan reads an array anew in each run if a tensor shares its memory, as from torch.from_numpy.
        with _disable_current_modes():
            shared = {constant.data_ptr() for constant in recorded.constants}
        if any(type(it) is not np.ndarray or it.ctypes.data not in shared for it in after.too_large):
            raise RunError("It reads a list or an array that is too large to check for changes. Make that a tensor.")
    except Exception:
        before.restore()
        raise
    # The code does not read its counters and logs, which each recording changes.
    for variable in after.variables:
        now = rewritten.get(variable, variable.values)
        if type(variable) is not GeneratorState and len(now) == len(variable.values):
            variable.ignored = variable.differences(now) if variable in rewritten else ()
            Recorder.current().trace.watched.append(variable)
    return result


def _rehearse(run: Callable[..., Any], args: Sequence[Any]) -> _Spelling:
    """Record the code on plain numbers, with a recorder of its own."""
    outer, recorder, buffers = Recorder.current(), Recorder(is_rehearsal=True), dict[Buffer, Buffer]()

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return present_value(value)
        view = map_numbers(present_value, outer.view(value))
        buffer = buffers.setdefault(view.buffer, Buffer(present_value(view.buffer.size), view.buffer.device))
        return recorder.placeholder(view._replace(buffer=buffer, moves=()))

    args = map_numbers(stand_in, args)
    with _disable_current_modes(), recorder.recording():
        return _record(recorder, run, args)[1]


def _record(recorder: Recorder, run: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, _Spelling]:
    numbers: dict[Buffer, int] = {}

    def spell(value: Any) -> Any:
        if isinstance(value, Call):
            return value.op, spell(list(value.args.items())), spell(value.results)
        if isinstance(value, Tensor):
            value = recorder.view(value)
        if type(value) is View:
            view = map_numbers(present_value, value)
            strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
            return numbers.setdefault(view.buffer, len(numbers)), view.dtype, view.offset, view.shape, strides
        return [*map(spell, value)] if isinstance(value, list | tuple) else present_value(value)

    # Placeholders of its own, since the code may change their shapes or have autograd follow them.
    args = map_numbers(lambda it: recorder.placeholder(recorder.view(it)) if isinstance(it, Tensor) else it, args)
    map_numbers(spell, args)
    given, start = len(numbers), len(recorder.trace.calls)
    result = run(*args)
    words = repr(spell([*all_calls(recorder.trace.calls[start:]), result]))
    constants = [recorder.constant(buffer) for buffer in list(numbers)[given:]]
    return result, _Spelling(words, [it for it in constants if it is not None])


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() or torch.equal(one, other)
