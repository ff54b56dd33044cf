"""A player that captures a whole tape as one CUDA graph, so that a run is one launch however long it is.

A graph has fixed sizes and addresses. So there is one for each shape and each place of the parameters, and it works on
copies of the feeds. What a run keeps is not copied: it stays in the graph's memory, and that graph rests until then.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.dense import check_memory, count_holders, plain_tensors
from torchdag.runtime.replay import capture
from torchdag.runtime.replay.native import NativePlayer
from torchdag.runtime.replay.python import PythonPlayer
from torchdag.runtime.replay.tape import Schedule, calls_in, views_of
from torchdag.runtime.trace.ir import Call, View
from torchdag.runtime.trace.schemas import aten, schema_of
from torchdag.runtime.trace.sizes import Sizes

MOST_KEYS = 1024
LONGEST_PAUSE = 256  # plain runs, between an eviction and the next capture
_WAIT_FOR_THE_DEVICE = ("torchdag::indices", "torchdag::masked_places", "torchdag::ctc", "aten::_linalg_check_errors")


class _Graphs:
    """The graphs for one shape and one set of addresses. There are several while earlier runs' values are alive."""

    def __init__(self) -> None:
        self.all: list[_Graph] = []
        self.plain_runs = 0
        # A plain run lets libraries set themselves up, which they cannot do in a capture.
        self.plain_runs_needed: float = 1

    def deserve_another(self) -> bool:
        """Only graphs that are used again earn more. If a user keeps each run's values, none is."""
        reused = sum(graph.replays > 1 for graph in self.all)
        return self.plain_runs >= self.plain_runs_needed and len(self.all) <= 2 * reused


class _Graph:
    def __init__(
        self, owner: _Graphs, schedule: Schedule, feeds: dict[int, Tensor], run: Callable[[dict[int, Tensor]], Any]
    ) -> None:
        """Captures `run`, which takes tensors in the place of these feeds, and gives the tape's results."""

        def launch() -> tuple[dict[int, Tensor], list[Tensor]]:
            copies = {base: torch.empty_like(feed) for base, feed in feeds.items()}
            return copies, run(copies)

        self._owner, self.device = weakref.ref(owner), schedule.device
        self._graph, (copies, results), self.bytes = capture.capture(self.device, launch)
        self._feeds, self._outputs = list(copies.values()), results[: schedule.outputs]
        # What a run only passes on, such as a parameter, is taken from each run's own tensors.
        bases = schedule.tape.returned[schedule.outputs :]
        self._kept: list[Tensor | int] = [
            base if base < schedule.tape.given and base not in feeds else tensor
            for base, tensor in zip(bases, results[schedule.outputs :], strict=True)
        ]
        self._storages = [tensor.untyped_storage() for tensor in self._kept if isinstance(tensor, Tensor)]
        self._own_holders = self._holders()
        self._stream = torch.cuda.current_stream(self.device)
        self.last_used, self.replays = next(capture.clock), 0

    def _holders(self) -> int:
        return sum(map(count_holders, self._storages))

    def is_free(self) -> bool:
        """Whether all that its last run kept has been dropped."""
        return self._holders() <= self._own_holders

    def replay(self, feeds: list[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        if (stream := torch.cuda.current_stream(self.device)) != self._stream:
            stream.wait_stream(self._stream)  # The last replay may still be running there.
            self._stream = stream
        if feeds:
            torch._foreach_copy_(self._feeds, feeds)  # one launch for all
        self._graph.replay()
        self.last_used, self.replays = next(capture.clock), self.replays + 1
        kept = [given[it] if isinstance(it, int) else it.detach() for it in self._kept]
        return [*(output.clone() for output in self._outputs), *kept]

    def evict(self) -> None:
        if (owner := self._owner()) is not None:
            owner.all.remove(self)
            # Shapes that take turns must not capture and evict each other in every round.
            owner.plain_runs, owner.plain_runs_needed = 0, min(4 * owner.plain_runs_needed, LONGEST_PAUSE)


class GraphPlayer:
    """Serves one run at a time. Those that have no graph go to the plain `player`."""

    def __init__(self, player: NativePlayer | PythonPlayer, schedule: Schedule) -> None:
        self._player, self._schedule, self.sizes = player, schedule, player.sizes
        tape = schedule.tape
        calls = [call for call in calls_in(tape.tasks) if call.op is not aten.empty_strided.default]
        used = {*tape.returned, *(view.buffer for call in calls for view in views_of(call))}
        self._fresh = [base for base in range(tape.given) if base in used and base in schedule.fresh]
        self._fixed = [base for base in range(tape.given) if base in used and base not in schedule.fresh]
        self._by_key: dict[Hashable, _Graphs] = {}
        self._is_timed = self._has_warned = False
        self._obstacle = next(filter(None, map(self._obstacle_in, calls)), None)
        self._may_capture = bool(calls)

    def _obstacle_in(self, call: Call) -> str | None:
        """Why the call cannot be in a graph, if it cannot."""
        name, schedule = schema_of(call.op).name, self._schedule
        if name == "torchdag::host":
            return f"{call.origin} runs in Python"
        if name in _WAIT_FOR_THE_DEVICE:
            return f"{call.origin} waits for the GPU, to read values"
        for view in views_of(call):
            device = schedule.tape.bases[view.buffer][1]
            if device != schedule.device and view is not call.args.get("notice"):  # which a GPU can write to
                return f"{call.origin} uses a tensor on {device}"
        if any(view.buffer in schedule.fresh for view in call.updated):
            return f"{call.origin} changes an earlier run's value"
        return None

    def resize(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def failed_step(self) -> int:
        return self._player.failed_step()

    def start_timing(self) -> None:
        self._is_timed = True
        self._player.start_timing()

    def stop_timing(self) -> list[int]:
        self._is_timed = False
        return self._player.stop_timing()

    def replay(self, given: list[Tensor]) -> list[Tensor]:
        if self._obstacle is not None:
            self._warn(self._obstacle)
        elif not (self._is_timed or torch.cuda.is_current_stream_capturing()):
            with capture.lock, plain_tensors():
                feeds = [self._as_dense(base, given[base]) for base in self._fresh]
                if graph := self._find_graph(feeds, given):
                    return graph.replay(feeds, given)
        return self._play(given)

    def _play(self, given: list[Tensor]) -> list[Tensor]:
        if self._player.sizes is not self.sizes:
            self._player.resize(self.sizes)
        return self._player.replay(given)

    def _as_dense(self, base: int, tensor: Tensor) -> Tensor:
        """The tensor or, if it has gaps or repeats, all the bytes that it spans."""
        check_memory("A feed", tensor)
        if tensor.is_contiguous():
            return tensor
        size = self.sizes.value(self._schedule.tape.bases[base][0])
        return View(base, torch.uint8, 0, (size,), (1,)).within(tensor)

    def _find_graph(self, feeds: list[Tensor], given: list[Tensor]) -> _Graph | None:
        # Libraries set themselves up thread by thread.
        key = self.sizes.given, threading.get_ident(), _settings(), *[given[base].data_ptr() for base in self._fixed]
        if (graphs := self._by_key.get(key)) is None:
            if len(self._by_key) >= MOST_KEYS:
                del self._by_key[min(self._by_key, key=lambda key: bool(self._by_key[key].all))]
            graphs = self._by_key[key] = _Graphs()
        for graph in graphs.all:
            if graph.is_free():
                return graph
        if self._may_capture and graphs.deserve_another():
            return self._capture(graphs, feeds, given)
        graphs.plain_runs += 1
        return None

    def _capture(self, graphs: _Graphs, feeds: list[Tensor], given: list[Tensor]) -> _Graph | None:
        def run(copies: dict[int, Tensor]) -> list[Tensor]:
            return self._play([copies.get(base, tensor) for base, tensor in enumerate(given)])

        tape, device = self._schedule.tape, self._schedule.device
        needed = sum(self.sizes.value(tape.bases[base][0]) for base in (*tape.pooled, *self._fresh))  # at least
        if needed <= capture.most_bytes(device):
            capture.make_room(device, needed)
            try:
                graph = _Graph(graphs, self._schedule, dict(zip(self._fresh, feeds, strict=True)), run)
            except RuntimeError as error:
                self._may_capture = False
                self._warn(f"its capture failed ({str(error).strip().splitlines()[0]})")
                return None
            if (needed := graph.bytes) <= capture.most_bytes(device):
                capture.make_room(device, needed)
                capture.residents.add(graph)
                graphs.all.append(graph)
                return graph
        graphs.plain_runs_needed = float("inf")
        self._warn(f"its graph would take {needed:,} bytes, over {capture.MEMORY_SHARE:.0%} of the GPU's memory")
        return None

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f'A plan runs without a CUDA graph, as under the executor "simple": {reason}.'
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _settings() -> tuple[Any, ...]:
    """Those of torch's settings that choose kernels, which a graph would freeze."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # since torch 2.9, in which the older names can raise
        precisions = matmul.fp32_precision, cudnn.conv.fp32_precision
    else:
        precisions = matmul.allow_tf32, cudnn.allow_tf32
    return *precisions, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
