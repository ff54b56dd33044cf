"""What replays a tape, one run at a time: the native player, and its plain twin."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.kernels.extension import load_extension
from torchdag.kernels.tape import Clock, Invoke, Release, Repeat, Step, Tape, View, all_steps

# The numbers by which the dispatcher knows these.
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


def new_pool() -> Any:
    """Idle memory for native players to share."""
    return torch.classes.torchdag.Pool() if load_extension() else None


class NativePlayer:
    """csrc/tape.cpp, loaded with a tape."""

    def __init__(self, tape: Tape, pool: Any) -> None:
        self._native = native = torch.classes.torchdag.Tape(pool)
        # Looking a native method up costs more than calling it.
        self.replay, self._add_view, self._add_call = native.replay, native.add_view, native.add_call
        self._views: dict[tuple[View, int], int] = {}
        add_base = native.add_base
        for size, device in tape.bases:
            add_base(size, device)
        for self._task, task in enumerate(tape.tasks):
            for step in all_steps([task]):
                self._add(step)
        native.set_ends(tape.given, tape.pooled, tape.returned)
        self._views.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def _add(self, step: Step) -> None:
        if isinstance(step, Release):
            self._native.add_release(step.bases)
        elif isinstance(step, Repeat):
            inner = list(all_steps(step.steps))
            values = [value for call in inner if isinstance(call, Invoke) for value in call.args.values()]
            items = [item for value in values for item in (value if type(value) in (list, tuple) else [value])]
            views = [item for item in items if isinstance(item, View)]
            moving = {
                self._index(view): stride for view in views for clock, stride in view.moves if clock is step.clock
            }
            self._native.add_loop(len(inner), step.clock.count, step.reverse, list(moving), list(moving.values()))
        else:
            results = [-1 if view is None else self._index(view) for view in step.results]
            schema, values = step.op._schema, self._encode(list(step.args.values()))
            self._add_call(schema.name, schema.overload_name, list(step.args), values, results)

    def _index(self, view: View) -> int:
        key = view, self._task if view.moves else -1  # loops that run side by side cannot share a view that moves
        if key not in self._views:
            self._views[key] = len(self._views)
            self._add_view(*view[:5])
        return self._views[key]

    def _encode(self, value: Any) -> Any:
        if isinstance(value, View):
            return ("view", self._index(value))
        if isinstance(value, list | tuple):
            return tuple(map(self._encode, value))
        return _MEMORY_FORMATS.index(value) if isinstance(value, torch.memory_format) else value


class PlainPlayer:
    """The twin of the native player. It has no threads or streams of its own."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._numbers = {id(step): number for number, step in enumerate(all_steps(tape.tasks))}
        self._bases: dict[int, Tensor] = {}
        self._failed = -1
        self._timings: list[int] | None = None

    def replay(self, given: Sequence[Tensor]) -> list[Tensor]:
        try:
            self.open(given)
            self._run_plainly(self._tape.tasks)
            return self.close()
        finally:
            self._bases.clear()

    def open(self, given: Sequence[Tensor]) -> None:
        self._failed = -1
        for tensor, (size, _) in zip(given, self._tape.bases, strict=False):
            storage, needed = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size() + size
            if size and not tensor.is_meta and needed > (held := storage.nbytes() if storage.data_ptr() else 0):
                raise RuntimeError(
                    f"a tensor of shape {list(tensor.shape)} needs {needed} bytes, but its storage has {held}. "
                    "Do not resize the storage of a feed or a blob."
                )
        self._bases.update(enumerate(given))
        with torch.inference_mode(False):
            for base in self._tape.pooled:
                size, device = self._tape.bases[base]
                self._bases[base] = torch.empty(size, dtype=torch.uint8, device=device)

    def run_task(self, task: int) -> None:
        self._run_plainly([self._tape.tasks[task]])

    def close(self) -> list[Any]:
        bases, self._bases = self._bases, {}
        return [bases.get(base) for base in self._tape.returned]

    def failed_step(self) -> int:
        return self._failed

    def start_timing(self) -> None:
        self._timings = []

    def stop_timing(self) -> list[int]:
        timings, self._timings = self._timings or [], None
        return timings

    def _run_plainly(self, steps: Sequence[Step]) -> None:
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            self._run(steps, {})

    def _run(self, steps: Sequence[Step], frames: dict[Clock, int]) -> None:
        for step in steps:
            if isinstance(step, Release):
                for base in step.bases:
                    del self._bases[base]
            elif isinstance(step, Repeat):
                for frame in range(step.clock.count)[:: -1 if step.reverse else 1]:
                    self._run(step.steps, {**frames, step.clock: frame})
            else:
                start = time.monotonic_ns()
                try:
                    self._invoke(step, frames)
                except BaseException:
                    self._failed = self._numbers[id(step)] if self._failed < 0 else self._failed
                    raise
                if self._timings is not None:
                    if torch.cuda.is_initialized():
                        torch.cuda.synchronize()
                    self._timings += self._numbers[id(step)], 0, start, time.monotonic_ns()

    def _invoke(self, step: Invoke, frames: dict[Clock, int]) -> None:
        def resolve(value: Any) -> Any:
            if isinstance(value, View):
                offset = value.offset + sum(frames[clock] * stride for clock, stride in value.moves)
                return value._replace(offset=offset).within(self._bases[value.buffer])
            return [resolve(item) for item in value] if isinstance(value, list | tuple) else value

        results = step.op(**{name: resolve(value) for name, value in step.args.items()})
        groups = results if isinstance(results, tuple) else (results,)
        flat = [item for group in groups for item in (group if isinstance(group, list) else [group])]
        for view, result in zip(step.results, flat, strict=False):
            if view is not None:
                if result.stride() != view.strides:
                    result = result.new_empty_strided(view.shape, view.strides).copy_(result)
                self._bases[view.buffer] = result
