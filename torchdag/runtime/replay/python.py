"""The Python player: the twin of the native one, for machines without a compiler."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast

from torchdag.runtime.replay.tape import Instruction, Release, Repeat, Tape, all_instructions, with_sizes
from torchdag.runtime.trace.ir import Call, Clock, View, map_views
from torchdag.runtime.trace.sizes import Sizes


class PythonPlayer:
    """Serves one run of a tape at a time, with no threads or streams of its own."""

    def __init__(self, tape: Tape, sizes: Sizes) -> None:
        self._for_any_shape = tape
        self.resize(sizes)
        self._bases: dict[int, Tensor] = {}
        self._failed = -1
        self._timings: list[int] | None = None

    def resize(self, sizes: Sizes) -> None:
        self.sizes, self._tape = sizes, with_sizes(self._for_any_shape, sizes)
        self._numbers = {id(it): number for number, it in enumerate(all_instructions(self._tape.tasks))}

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

    def _run_plainly(self, instructions: Sequence[Instruction]) -> None:
        with torch.inference_mode(False), torch.no_grad(), _DisableAutocast():
            self._run(instructions, {})

    def _run(self, instructions: Sequence[Instruction], frames: dict[Clock, int]) -> None:
        for instruction in instructions:
            if isinstance(instruction, Release):
                for base in instruction.bases:
                    del self._bases[base]
            elif isinstance(instruction, Repeat):
                order = range(instruction.clock.count)
                for frame in reversed(order) if instruction.reverse else order:
                    self._run(instruction.body, {**frames, instruction.clock: frame})
            else:
                start = time.monotonic_ns()
                try:
                    invoke(instruction, self._bases, frames)
                except BaseException:
                    if self._failed < 0:
                        self._failed = self._numbers[id(instruction)]
                    raise
                if self._timings is not None:
                    if torch.cuda.is_initialized():
                        torch.cuda.synchronize()
                    self._timings += self._numbers[id(instruction)], 0, start, time.monotonic_ns()


def invoke(call: Call, bases: dict[int, Tensor], frames: dict[Clock, int]) -> None:
    """Make a call whose views lie in the bases. A result that it allocates becomes a base."""

    def resolve(view: View) -> Tensor:
        offset = view.offset + sum(frames[clock] * stride for clock, stride in view.moves)
        return view._replace(offset=offset).within(bases[view.buffer])

    results = call.op(**{name: map_views(resolve, value) for name, value in call.args.items()})
    groups = results if isinstance(results, tuple) else (results,)
    flat = [item for group in groups for item in (group if isinstance(group, list) else [group])]
    for view, result in zip(call.results, flat, strict=False):
        if view is not None:
            if result.stride() != view.strides:
                result = result.new_empty_strided(view.shape, view.strides).copy_(result)
            bases[view.buffer] = result
