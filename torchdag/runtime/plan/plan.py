"""A plan: a program recorded for given shapes, optimised, placed in memory, and ready to replay."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers.definition import NetDef
from torchdag.runtime.debug import DebugInfo
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.evaluate import blaming
from torchdag.runtime.ops.op import Setting
from torchdag.runtime.passes import optimize, usable
from torchdag.runtime.plan.assemble import Assembly
from torchdag.runtime.plan.record import Request, record, unwritten
from torchdag.runtime.replay import cuda_graph as graphs
from torchdag.runtime.replay.executors import Player, Replay, Schedule, find_executor
from torchdag.runtime.replay.native import NativePlayer
from torchdag.runtime.replay.python import PythonPlayer
from torchdag.runtime.replay.tape import all_instructions, calls_in
from torchdag.runtime.trace.host import HOST, Handle
from torchdag.runtime.trace.ir import NO_ORIGIN, Origin, all_calls, map_views
from torchdag.scope import Scope, plain_tensors

UNIFORM = torch.ops.torchdag.uniform.default

# While it is set, each run adds its steps' origins and its player's timings.
timings: ContextVar[list[tuple[list[Origin], list[int]]] | None] = ContextVar("timings", default=None)


class Result(NamedTuple):
    """The values that a run kept. Their memory goes back to the pool when this is dropped."""

    plan: Plan
    bases: list[Tensor]
    session: Handle | None  # what layers that run in Python saved

    def tensor(self, name: str) -> Any:
        """A tensor, or what a layer saved."""
        with plain_tensors():
            return map_views(lambda view: view.within(self.bases[view.buffer]), self.plan.kept[name])


class Plan:
    """It holds no memory and no parameter, so it serves every scope of a family, in any number of threads."""

    kept: dict[str, Any]  # views, and what layers saved, on the bases of a Result

    def __init__(self, request: Request, scope: Scope, stored: Mapping[str, Tensor], net: NetDef) -> None:
        kernels.load_extension(scope.device)
        family = scope._family
        if family.pool is None:
            family.pool = torch.classes.torchdag.MemoryPool() if kernels.load_extension() else None
        self._pool = None if "native_replay" in net.disabled else family.pool
        self.last_used = 0
        self.detail: Any = None  # for whoever asked for the plan
        self.returns = tuple(request.returns)

        known = {*request.feeds, *(name for result in request.earlier for name in result.plan.kept)}
        needed = [name for name in unwritten(request.ops) if name not in known] + [names.LOG] * net.debug_info
        self._ambient = [name for name in needed if name in (names.RANDOM_KEY, names.SESSION, names.LOG)]
        self._stored = [name for name in needed if name not in self._ambient]
        self._continues_log = all(op.kind != "forward" for op in request.ops)

        with plain_tensors():
            examples = {name: stored[name] for name in self._stored}
            for name in self._ambient:
                examples[name] = torch.zeros(1, dtype=torch.int64, device=_ambient_device(name, scope))
            setting = Setting(scope.device, scope.dtype, request.frozen, usable(net.disabled))
            trace = record(request, examples, setting)
        # A run that draws nothing, such as a test between training steps, must not shift the draws of others.
        self._draws = any(call.op is UNIFORM or call.op is HOST for call in all_calls(trace.calls))
        optimize(trace, setting.optimizations)
        concurrent = net.executor not in ("simple", "cuda_graph")
        assembly = Assembly(trace, reuse_memory="reuse_memory" not in net.disabled, concurrent=concurrent)
        self.tape, self.kept = assembly.tape, assembly.kept
        self._origins = [getattr(it, "origin", NO_ORIGIN) for it in all_instructions(self.tape.tasks)]
        self.size = len(self._origins)  # in steps, with those inside loops
        self._constants, self._callbacks, self._remembered = trace.constants, trace.callbacks, trace.remembered
        for device in {device for _, device in self.tape.bases}:
            kernels.load_extension(device)  # a layer may name its own
        self._executor = find_executor(net.executor)
        self._captures = net.executor == "cuda_graph" and scope.device.type == graphs.CudaGraphs.device_type
        self._schedule = Schedule(self.tape, assembly.after, self._task_names(concurrent), net.workers, family.crews)

        calls, own = list(all_calls(trace.calls)), {view.buffer for view in trace.remembered.values()}
        self._changes_state = any(
            view.buffer.given and view.buffer not in own for call in calls for view in call.updated
        )
        self._players: list[tuple[Player, Replay]] = []  # idle ones

    def run(self, scope: Scope, given: list[Tensor], stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Result]:
        """`given` lists the feeds and then the bases of the earlier results; this adds to it."""
        given += [stored[name] for name in self._stored]
        held: dict[str, Handle] = {}
        for name in self._ambient:
            if name == names.RANDOM_KEY:
                number = scope._family.next_key() if self._draws else 0
            else:
                number = held.setdefault(name, Handle([])).number
            given.append(torch.full((1,), number, dtype=torch.int64, device=_ambient_device(name, scope)))
        given += self._constants
        if self._remembered:
            given += self._recall(scope)
        try:
            player, replay = idle = self._players.pop()
        except IndexError:
            player = self._new_player()
            player, replay = idle = player, self._executor(player, self._schedule)
        if (timed := timings.get()) is not None:
            player.start_timing()
        try:
            if self._changes_state:
                with scope._family.lock:
                    results = replay(given)
            else:
                results = replay(given)
        except Exception:
            step = player.failed_step()
            with blaming(self._origins[step] if step >= 0 else NO_ORIGIN):
                raise
        finally:
            if timed is not None:
                timed.append((self._origins, player.stop_timing()))
            self._players.append(idle)
        if names.LOG in held:
            self._report(scope, held[names.LOG].content)
        result = Result(self, results[len(self.returns) :], held.get(names.SESSION))
        return dict(zip(self.returns, results, strict=False)), result

    def _new_player(self) -> Player:
        if self._captures:
            ambient = self.tape.given - len(self._remembered) - len(self._constants) - len(self._ambient)
            return graphs.GraphPlayer(
                self.tape, {*range(ambient - len(self._stored)), *range(ambient, ambient + len(self._ambient))}
            )
        return PythonPlayer(self.tape) if self._pool is None else NativePlayer(self.tape, self._pool)

    def _recall(self, scope: Scope) -> list[Tensor]:
        """What loops remember in the scope. Another batch size starts from zeros again."""
        if scope._memory is None:
            scope._memory = WeakKeyDictionary()
        tensors = []
        for (owner, index), view in self._remembered.items():
            memory = scope._memory.setdefault(owner, {})
            if index not in memory or memory[index].shape != view.shape:
                with plain_tensors():
                    memory[index] = torch.zeros(view.shape, dtype=view.dtype, device=view.buffer.device)
            tensors.append(memory[index])
        return tensors

    def _report(self, scope: Scope, readings: list[Any]) -> None:
        if readings:
            print(DebugInfo(readings), file=sys.stderr)
            earlier = scope._debug_info.readings if self._continues_log and scope._debug_info else []
            scope._debug_info = DebugInfo([old for old in earlier if old.kind == "forward"] + readings)

    def _task_names(self, wanted: bool) -> list[str]:
        ops = [
            [it.origin for it in calls_in([task]) if it.origin is not NO_ORIGIN] for task in self.tape.tasks * wanted
        ]
        return [str(found[0]) if found else "Memory" for found in ops]


def _ambient_device(name: str, scope: Scope) -> torch.device:
    return scope.device if name == names.RANDOM_KEY else torch.device("cpu")
