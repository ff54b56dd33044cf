"""A plan: a job recorded for given shapes, optimised, placed in memory, and ready to replay."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.dense import plain_tensors
from torchdag.layers.definition import NetDef
from torchdag.runtime import refs
from torchdag.runtime.debug import DebugInfo, Magnitude
from torchdag.runtime.ops.op import Setting, unwritten
from torchdag.runtime.params import Stored
from torchdag.runtime.passes import optimize, usable
from torchdag.runtime.plan.assemble import Assembly
from torchdag.runtime.plan.job import Inputs, Job, timings
from torchdag.runtime.plan.record import record
from torchdag.runtime.refs import Ref
from torchdag.runtime.replay.executors import Player, Replay, Schedule, find_executor
from torchdag.runtime.replay.tape import all_instructions
from torchdag.runtime.results import Carried, Kept, Result
from torchdag.runtime.state import ScopeState
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.host import HOST, Handle
from torchdag.runtime.trace.ir import NO_ORIGIN, all_calls

UNIFORM = torch.ops.torchdag.uniform.default

# While this is set, it hears each stage of each new plan: the stage's name, and its ops, trace or tape.
plan_listener: ContextVar[Callable[[str, Any], None] | None] = ContextVar("plan_listener", default=None)


class Plan:
    """A plan holds no memory and no parameter, so it serves a root scope and its descendants, in any threads."""

    def __init__(self, job: Job, inputs: Inputs, scope: ScopeState, net: NetDef) -> None:
        kernels.load_extension(scope.device)
        job, self.next_stage = job.first_stage()
        self.leaves, self._returns = job.leaves, tuple(job.returns)
        needed = unwritten(job.ops)
        if net.debug_info:
            needed.append(refs.LOG)
        self._stored = [ref for ref in needed if ref.is_stored]
        self._ambient = [ref for ref in needed if ref in refs.AMBIENT]
        self._saved = [ref for op in job.ops for ref in op.writes if ref.kind == "saved"]
        self._continues_log = all(op.kind != "forward" for op in job.ops)

        show = plan_listener.get() or (lambda stage, what: None)
        show("ops", job.ops)
        setting = Setting(scope.device, scope.dtype, inputs.stored.frozen, usable(net.disabled))
        with plain_tensors():
            others = {ref: inputs.stored[ref] for ref in self._stored}
            others |= {ref: _number(0, scope.device if ref == refs.RANDOM_KEY else "cpu") for ref in self._ambient}
            trace = record(job, inputs, others, setting)
        show("recorded", trace)
        # A run that draws nothing, such as a test between training steps, must not shift the draws of others.
        self._draws = any(call.op is UNIFORM or call.op is HOST for call in all_calls(trace.calls))
        optimize(trace, setting.optimizations, show)
        show("optimized", trace)
        self._executor = find_executor(net.executor)
        assembly = Assembly(
            trace, reuse_memory="reuse_memory" not in net.disabled, concurrent=self._executor.concurrent
        )
        tape = assembly.tape
        show("tape", tape)

        self._kept = Kept(assembly.kept, job.cut, job.aliases)
        self._constants, self._callbacks, self._remembered = trace.constants, trace.callbacks, trace.remembered
        self._origins = [getattr(instruction, "origin", NO_ORIGIN) for instruction in all_instructions(tape.tasks)]
        self.size, self.last_used = len(self._origins), 0  # for the cache
        own = {view.buffer for view in trace.remembered.values()}
        updated = {view.buffer for call in all_calls(trace.calls) for view in call.updated}
        self._changes_state = any(buffer.given for buffer in updated - own)

        for device in {device for _, device in tape.bases}:
            kernels.load_extension(device)  # a layer may name its own
        end = tape.given - len(self._remembered) - len(self._constants)
        fresh = {*range(end - len(others)), *range(end - len(self._ambient), end)}
        resources, is_native = scope.shared.resources, "native_replay" not in net.disabled
        self._schedule = Schedule(tape, assembly.after, fresh, scope.device, net.workers, resources, is_native)
        self._idle_players: list[tuple[Player, Replay]] = []
        self._stored_tensors: WeakKeyDictionary[Stored, list[Tensor]] = WeakKeyDictionary()

    def run(
        self, scope: ScopeState, stored: Stored, given: list[Tensor], carried: Carried | None, earlier: Result | None
    ) -> tuple[dict[str, Tensor], Result]:
        """`given` has the tensors of the feeds and the carried values. This adds the others, in `record`'s order."""
        sessions: dict[Ref, Handle] = {}
        if earlier is not None:
            given += earlier.bases
            sessions.update(earlier.sessions)
        if carried is not None:
            sessions.update(carried.sessions)
        if (tensors := self._stored_tensors.get(stored)) is None:
            tensors = self._stored_tensors[stored] = [stored[ref] for ref in self._stored]
        given += tensors
        handles = {}
        for ref in self._ambient:
            if ref == refs.RANDOM_KEY:
                given.append(scope.new_random_key() if self._draws else _number(0, scope.device))
            else:
                handles[ref] = Handle([])
                given.append(_number(handles[ref].number, "cpu"))
        given += self._constants
        if self._remembered:
            given += self._recall(scope)

        results = self._replay(scope, given)
        for ref, handle in handles.items():
            if ref == refs.SESSION:
                sessions.update(dict.fromkeys(self._saved, handle))
            elif handle.content:
                self._report(scope, handle.content)
        return dict(zip(self._returns, results, strict=False)), Result(
            self._kept, results[len(self._returns) :], sessions
        )

    def _replay(self, scope: ScopeState, given: list[Tensor]) -> list[Tensor]:
        try:
            idle = self._idle_players.pop()
        except IndexError:
            idle = self._executor.prepare(self._schedule)
        player, replay = idle
        if (timed := timings.get()) is not None:
            player.start_timing()
        try:
            if not self._changes_state:
                return replay(given)
            with scope.shared.lock:
                return replay(given)
        except Exception:
            failed = player.failed_step()
            with blaming(self._origins[failed] if failed >= 0 else NO_ORIGIN):
                raise
        finally:
            if timed is not None:
                timed.append((self._origins, player.stop_timing()))
            self._idle_players.append(idle)

    def _recall(self, scope: ScopeState) -> list[Tensor]:
        """The states that loops carry in the scope. Another batch size starts from zeros again."""
        tensors = []
        for (step, index), view in self._remembered.items():
            states = scope.loop_states.setdefault(step, {})
            if index not in states or states[index].shape != view.shape:
                with plain_tensors():
                    states[index] = torch.zeros(view.shape, dtype=view.dtype, device=view.buffer.device)
            tensors.append(states[index])
        return tensors

    def _report(self, scope: ScopeState, readings: list[Magnitude]) -> None:
        print(DebugInfo(readings), file=sys.stderr)
        earlier = scope.debug_info.readings if self._continues_log and scope.debug_info else []
        scope.debug_info = DebugInfo([old for old in earlier if old.kind == "forward"] + readings)


def _number(number: int, device: torch.device | str) -> Tensor:
    return torch.full((1,), number, dtype=torch.int64, device=device)
