"""A player that captures a tape as CUDA graphs, so that a run costs a few launches however long it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from torchdag.runtime.replay.python import PythonPlayer
from torchdag.runtime.replay.tape import Instruction, Tape, calls_in, views_of
from torchdag.runtime.trace.ir import View
from torchdag.runtime.trace.schemas import schema_of
from torchdag.runtime.trace.sizes import Sizes

_WAIT_FOR_THE_DEVICE = ("torchdag::host", "torchdag::indices", "torchdag::masked_places", "aten::_linalg_check_errors")


class CudaGraphs:
    """Graphs that share their memory, and so must be replayed in the order of their capture."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """What repeats the launches. Capturing them runs none."""
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._device), capturing:
            launch()
        return graph.replay


class GraphPlayer(PythonPlayer):
    """A graph has fixed addresses. So this player works on copies of the given tensors that are `fresh` in each run,
    captures anew if another one moves, and hands out copies of its results.

    Tasks that need the host run between graphs. A tape that cannot be split in that way is just played.
    """

    def __init__(self, tape: Tape, sizes: Sizes, fresh: Collection[int]) -> None:
        super().__init__(tape, sizes)
        self._fresh = fresh
        self._addresses: list[int] | None = None
        self._actions: list[Callable[[], None]] = []
        devices = {device for _, device in tape.bases if device.type == CudaGraphs.device_type}
        self._device = devices.pop() if len(devices) == 1 else None
        outside = [call for task in tape.tasks if not self._is_capturable(task) for call in calls_in([task])]
        made = {view.buffer for call in calls_in(tape.tasks) for view in call.results if view}
        if any(view.buffer in made for call in outside for view in views_of(call)):
            self._device = None

    def _is_capturable(self, task: Instruction) -> bool:
        return all(
            schema_of(call.op).name not in _WAIT_FOR_THE_DEVICE
            and all(self._tape.bases[view.buffer][1] == self._device for view in views_of(call))
            for call in calls_in([task])
        )

    def replay(self, given: Sequence[Tensor]) -> list[Tensor]:
        addresses = [tensor.data_ptr() for index, tensor in enumerate(given) if index not in self._fresh]
        if self._device is None or self._timings is not None or addresses != self._addresses:
            # This also lets libraries set themselves up, which they may not do during a capture.
            self._actions, self._addresses = [], None
            results = super().replay(given)
            self._addresses = addresses
            return results
        with torch.inference_mode(False), torch.no_grad():
            if self._actions:
                self._failed = -1
                for index in self._fresh:
                    _bytes(self._bases[index], self._tape, index).copy_(_bytes(given[index], self._tape, index))
                for action in self._actions:
                    action()
            else:
                self._actions = list(self._capture(given, CudaGraphs(self._device)))
            return [self._bases[base].clone() for base in self._tape.returned]

    def _capture(self, given: Sequence[Tensor], graphs: CudaGraphs) -> Iterator[Callable[[], None]]:
        """Yield what repeats each stretch of tasks. Each also runs now, since the host may need its results."""
        self.open([_bytes(it, self._tape, i).clone() if i in self._fresh else it for i, it in enumerate(given)])
        for is_capturable, tasks in itertools.groupby(self._tape.tasks, self._is_capturable):
            action: Callable[[], None] = partial(self._run_plainly, stretch := list(tasks))
            # Tasks that only make or drop memory leave nothing to repeat.
            launches = any(call.op is not torch.ops.aten.empty_strided.default for call in calls_in(stretch))
            if is_capturable and launches:
                action = graphs.capture(action)
            action()
            if not is_capturable or launches:
                yield action


def _bytes(tensor: Tensor, tape: Tape, base: int) -> Tensor:
    return View(base, torch.uint8, 0, (tape.bases[base][0],), (1,)).within(tensor)
