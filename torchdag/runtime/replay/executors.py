"""Executors: what decides when, and on which thread or stream, each task of a plan runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.errors import DefinitionError, RunError, suggest
from torchdag.runtime.replay.cuda_graph import GraphPlayer
from torchdag.runtime.replay.native import NativePlayer
from torchdag.runtime.replay.python import PythonPlayer
from torchdag.runtime.replay.tape import Instruction, Release, Schedule, Tape, calls_in
from torchdag.runtime.trace.ir import NO_ORIGIN
from torchdag.runtime.trace.sizes import Sizes

Player = NativePlayer | PythonPlayer
Replay = Callable[[list[Tensor]], list[Tensor]]


class Resources:
    """The idle memory, threads and players of a root scope."""

    def __init__(self) -> None:
        self.thread_pools: list[Any] = []
        self.idle_players: WeakKeyDictionary[Any, list[tuple[Player | GraphPlayer, Replay]]] = (
            WeakKeyDictionary()
        )  # by plan

    @cached_property
    def memory_pool(self) -> Any:
        return torch.classes.torchdag.MemoryPool()


class Executor(NamedTuple):
    # Gives a player, and what runs it once.
    prepare: Callable[[Schedule, Sizes, Resources], tuple[Player | GraphPlayer, Replay]]
    concurrent: bool  # whether tasks may run side by side, so that the plan must say which wait for which


class Tasks:
    """One run of a plan, as an executor of your own sees it. Tasks in their own order are always a valid schedule."""

    def __init__(self, player: Player, schedule: Schedule, names: Sequence[str]) -> None:
        self.after: Sequence[Sequence[int]] = schedule.after
        """For each task, the earlier ones that must have finished before it starts."""
        self.names: Sequence[str] = names
        self.workers = schedule.workers
        self._run_task = player.run_task
        self._finished: dict[int, bool] = {}  # of those that have started
        self._running: list[threading.Lock] = []  # each is held while its task runs; Ctrl-C could upset a count
        self._lock, self._closed = threading.Lock(), False

    def __len__(self) -> int:
        return len(self.after)

    def run(self, task: int) -> None:
        """Run one task. Any thread may call this, and the GIL is released meanwhile."""
        with (running := threading.Lock()):
            with self._lock:
                if self._closed or task not in range(len(self)) or task in self._finished:
                    raise RunError(
                        f"The executor ran task {task!r} twice, or after it returned, or there is no such task."
                    )
                if waiting := [earlier for earlier in self.after[task] if not self._finished.get(earlier)]:
                    raise RunError(f"The executor started task {task} before the task(s) {waiting} had finished.")
                self._finished[task] = False
                self._running.append(running)
            self._run_task(task)
            self._finished[task] = True

    def close(self) -> int:
        """For the engine: wait for the running tasks, whose memory is about to go. Returns how many did not finish."""
        with self._lock:
            self._closed = True
        for running in self._running:
            running.acquire()
        return len(self) - sum(self._finished.values())


def _simple(schedule: Schedule, sizes: Sizes, resources: Resources) -> tuple[Player, Replay]:
    player: Player
    if schedule.is_native and kernels.load_extension():
        player = NativePlayer(schedule.tape, sizes, resources.memory_pool)
    else:
        player = PythonPlayer(schedule.tape, sizes)
    return player, player.replay


def _cuda_graph(schedule: Schedule, sizes: Sizes, resources: Resources) -> tuple[Player | GraphPlayer, Replay]:
    plain, replay = _simple(schedule, sizes, resources)
    if schedule.device.type != "cuda":
        return plain, replay
    player = GraphPlayer(plain, schedule)
    return player, player.replay


def _dag(schedule: Schedule, sizes: Sizes, resources: Resources) -> tuple[Player, Replay]:
    player, in_order = _simple(schedule, sizes, resources)
    devices = [device for device in {device for _, device in schedule.tape.bases} if device.type != "cpu"]
    if isinstance(player, PythonPlayer) or len(devices) > 1 or any(device.type != "cuda" for device in devices):
        return player, in_order
    player.set_schedule(schedule.after)
    if devices:
        lanes, on_streams = _stream_lanes(schedule), player.replay_on_streams
        return player, lambda given: on_streams(given, devices[0], lanes)
    on_threads, idle = player.replay_on_threads, resources.thread_pools

    def replay(given: list[Tensor]) -> list[Tensor]:
        try:
            threads = idle.pop()
        except IndexError:
            threads = torch.classes.torchdag.ThreadPool()
        try:
            return on_threads(given, threads, schedule.workers)
        finally:
            idle.append(threads)

    return player, replay


def _stream_lanes(schedule: Schedule) -> list[int]:
    """Each task's stream: that of a task which it waits for and which was the last there, or else the next in turn."""
    makers = _makers(schedule.tape)
    lanes: list[int] = []
    tails, turn = [-1] * schedule.workers, 0
    for index, earlier in enumerate(schedule.after):
        if index in makers:
            lanes.append(lanes[makers[index]])
            continue
        lane = next((lanes[other] for other in reversed(earlier) if tails[lanes[other]] == other), None)
        if lane is None:
            lane, turn = turn, (turn + 1) % schedule.workers
        lanes.append(lane)
        tails[lane] = index
    return lanes


def _makers(tape: Tape) -> dict[int, int]:
    """For each release, the task that allocated the memory, which must go back on that task's stream."""
    made = {
        view.buffer: index
        for index, task in enumerate(tape.tasks)
        for call in calls_in([task])
        for view in filter(None, call.results)
    }
    return {index: made[task.bases[0]] for index, task in enumerate(tape.tasks) if isinstance(task, Release)}


def _task_name(task: Instruction) -> str:
    return next((str(call.origin) for call in calls_in([task]) if call.origin is not NO_ORIGIN), "Memory")


_BUILT_IN = {
    "simple": Executor(_simple, concurrent=False),
    "dag": Executor(_dag, concurrent=True),
    "cuda_graph": Executor(_cuda_graph, concurrent=False),
}
_executors = dict(_BUILT_IN)
Function = TypeVar("Function", bound=Callable[[Tasks], None])


def register_executor(name: str, function: Function) -> Function:
    """Let nets name an executor: `function(tasks)` calls `tasks.run(i)` once for each task, and then returns."""
    if not isinstance(name, str) or name in _BUILT_IN or not callable(function):
        raise DefinitionError(
            f"register_executor takes a name other than {', '.join(_BUILT_IN)}, and a function of tasks."
        )

    def prepare(schedule: Schedule, sizes: Sizes, resources: Resources) -> tuple[Player, Replay]:
        player, names = _simple(schedule, sizes, resources)[0], [_task_name(task) for task in schedule.tape.tasks]

        def replay(given: list[Tensor]) -> list[Tensor]:
            tasks = Tasks(player, schedule, names)
            try:
                player.open(given)
                function(tasks)
            finally:
                unfinished, results = tasks.close(), player.close()
            if unfinished:
                raise RunError(f'The executor "{name}" returned with {unfinished} task(s) unfinished.')
            return results

        return player, replay

    _executors[name] = Executor(prepare, concurrent=True)
    return function


def find_executor(name: str) -> Executor:
    if not isinstance(name, str) or name not in _executors:
        hint = suggest(str(name), _executors) or " Add your own with torchdag.register_executor before making the net."
        raise DefinitionError(f'There is no executor "{name}"; there are {", ".join(_executors)}.{hint}')
    return _executors[name]
