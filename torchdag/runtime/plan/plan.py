"""A plan: a job recorded for a family of shapes, optimised, placed in memory, and ready to replay."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.blobs import is_half
from torchdag.dense import plain_tensors
from torchdag.graph.graph import Graph
from torchdag.layers.definition import NetDef
from torchdag.runtime import refs
from torchdag.runtime.error_flag import RECORD_SIZE
from torchdag.runtime.ops.op import Setting, unwritten
from torchdag.runtime.params import Stored
from torchdag.runtime.passes import optimize, usable
from torchdag.runtime.passes.checks import can_be_spoiled, has_checks
from torchdag.runtime.plan.assemble import Assembly
from torchdag.runtime.plan.job import Job, Request
from torchdag.runtime.plan.record import record, take_inputs
from torchdag.runtime.plan.shapes import Passed, exactly, tie_sizes_of_many_feeds
from torchdag.runtime.replay.executors import find_executor
from torchdag.runtime.replay.tape import Schedule, all_instructions
from torchdag.runtime.results import Kept
from torchdag.runtime.state import ScopeState
from torchdag.runtime.trace.compiled import compile_guards
from torchdag.runtime.trace.host import HOST
from torchdag.runtime.trace.ir import NO_ORIGIN, Call, Trace, View, all_calls
from torchdag.runtime.trace.placeholders import planning
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.sizes import Assumptions, symbol

UNIFORM = torch.ops.torchdag.uniform.default

# While this is set, it hears each stage of each new plan: the stage's name, and its ops, trace or tape.
plan_listener: ContextVar[Callable[[str, Any], None] | None] = ContextVar("plan_listener", default=None)


def make_plan(
    request: Request, graph: Graph, passed: Passed, stored: Stored, scope: ScopeState, net: NetDef, is_steady: bool
) -> "Plan":
    """A plan for as many shapes as can share it. With `is_steady`, it may count on values that are prepared once."""
    kernels.load_extension(scope.device)
    optimizations, unrecordable = usable(net.disabled, scope.device), dict[type, str]()
    if not is_steady:
        optimizations -= {"prepare_weights"}

    def attempt(optimizations: frozenset[str], unrecordable: dict[type, str]) -> Plan:
        setting = Setting(scope.device, scope.dtype, stored.frozen, optimizations, unrecordable=unrecordable)
        return Plan(request, graph, passed, stored, setting, net)

    while True:
        if "symbolic_sizes" in optimizations:
            with suppress(Exception):  # A user's layer may need real numbers. Any other fault comes up again below.
                return attempt(optimizations, dict(unrecordable))
        known = len(unrecordable)
        try:
            return attempt(optimizations - {"symbolic_sizes"}, unrecordable)
        except Exception:
            if len(unrecordable) == known:
                raise


def _may_write(call: Call) -> list[View]:
    """Python code can write to any tensor that it gets."""
    return [*call.reads, *call.updated] if call.op is HOST else call.updated


class Plan:
    """A plan holds no memory and no parameter, so it serves any number of scopes, in any threads."""

    def __init__(
        self, request: Request, graph: Graph, passed: Passed, stored: Stored, setting: Setting, net: NetDef
    ) -> None:
        self._show = plan_listener.get() or (lambda stage, what: None)
        self.request, self.executor = request, find_executor(net.executor)
        assumptions = Assumptions(passed.sizes)
        with planning(assumptions), plain_tensors():
            settle = assumptions.axis if "symbolic_sizes" in setting.optimizations else assumptions.fixed
            symbols = [symbol(index) for index in range(len(passed.sizes))]
            for size in symbols:
                settle(size)
            tie_sizes_of_many_feeds(passed)
            job, trace = self._record(request, graph, passed, stored, setting, net)
            # A run that draws nothing, such as a test between training steps, must not shift the draws of others.
            self.draws = any(call.op is UNIFORM or call.op is HOST for call in all_calls(trace.calls))
            self.calls_python = any(call.op is HOST for call in all_calls(trace.calls))
            optimize(trace, setting.optimizations, self._show)
            self._show("optimized", trace)
            assembly = Assembly(
                trace, reuse_memory="reuse_memory" not in net.disabled, concurrent=self.executor.concurrent
            )
            self._show("tape", tape := assembly.tape)
            self._show("shapes", passed)
        self._first_sizes, self._guards = passed.sizes, assumptions.guards
        self._fixed = {index: it for index, it in enumerate(map(assumptions.simplified, symbols)) if type(it) is int}

        self.kept = Kept(assembly.kept, assembly.kept_bases, job.cut, job.aliases)
        self.constants, self.remembered, self._callbacks = trace.constants, trace.remembered, trace.callbacks
        self.recipes = list(trace.prepared.values())
        self.origins = [getattr(instruction, "origin", NO_ORIGIN) for instruction in all_instructions(tape.tasks)]
        sets_flag = has_checks(trace)
        self.uses_error_flag = sets_flag or any(refs.ERROR_RECORD in op.reads for op in job.ops)
        may_report_later = trace.returns_unchecked and all(map(can_be_spoiled, trace.returned))
        self.waits_for_checks = sets_flag and not may_report_later
        own = {view.buffer for view in (*trace.remembered.values(), *(trace.error_flag or ()))}
        updated = {view.buffer for call in all_calls(trace.calls) for view in call.updated}
        self.changes_state = any(buffer.given for buffer in updated - own)
        self.watched, self.last_used = trace.watched, 0

        for device in {device for _, device in tape.bases}:
            kernels.load_extension(device)  # a layer may name its own
        end = tape.given - len(self.recipes) - len(self.remembered) - len(self.constants)
        earlier = len(passed.earlier.bases) if passed.earlier else 0
        fresh = set(range(end - len(self.ambient) - len(self._stored) - earlier))
        fresh |= {base for base, ref in enumerate(self.ambient, end - len(self.ambient)) if ref not in refs.ERROR_FLAG}
        is_native = "native_replay" not in net.disabled
        self.schedule = Schedule(tape, assembly.after, fresh, len(self.returns), setting.device, net.workers, is_native)
        self._stored_tensors: WeakKeyDictionary[Stored, list[Tensor]] = WeakKeyDictionary()
        self._stored_bounds: WeakKeyDictionary[Stored, list[int]] = WeakKeyDictionary()
        self.feed_count = len(passed.feeds)

    def _record(
        self, request: Request, graph: Graph, passed: Passed, stored: Stored, setting: Setting, net: NetDef
    ) -> tuple[Job, Trace]:
        recorder = Recorder()
        inputs = take_inputs(recorder, graph, passed, stored)
        job, self.next_stage = request.job(inputs).first_stage()
        self._show("ops", job.ops)
        self.leaves, self.returns = job.leaves, tuple(job.returns)
        self.saved = [ref for op in job.ops for ref in op.writes if ref.kind == "saved"]
        self.has_forward = any(op.kind == "forward" for op in job.ops)
        needed = unwritten(job.ops)
        if net.debug_info:
            needed.append(refs.LOG)
        if job.reports != "at_once" and setting.device.type != "cpu":
            needed += [ref for ref in refs.ERROR_FLAG if ref not in needed]
        self._stored = [ref for ref in needed if ref.is_stored]
        self.uses_half_diffs = is_half(setting.dtype) and any(ref.kind == "param_diff" for ref in self._stored)
        self.ambient = [ref for ref in needed if ref in refs.AMBIENT]

        others = {ref: exactly(stored.for_plan(ref)) for ref in self._stored}
        for ref in self.ambient:
            device = setting.device if ref in (refs.RANDOM_KEY, refs.ERROR_RECORD) else torch.device("cpu")
            others[ref] = View(device, torch.int64, 0, (RECORD_SIZE if ref == refs.ERROR_RECORD else 1,), (1,))
        trace = record(recorder, job, inputs, others, setting)
        written = [view for call in all_calls(trace.calls) for view in _may_write(call)]
        self.touches_params = any(view.buffer in trace.params for view in written)
        if "prepare_weights" in setting.optimizations and not self.touches_params:
            trace.steady = trace.params
        self._show("recorded", trace)
        return job, trace

    def serves(self, sizes: tuple[int, ...]) -> bool:
        """Whether planning for these sizes would have made this very plan."""
        if any(sizes[index] != value for index, value in self._fixed.items()):
            return False
        return sizes == self._first_sizes or self._passes_guards(sizes)

    def is_outdated(self) -> bool:
        """Whether a Python value has changed that a user's layer may have read when it was recorded."""
        return any(place.has_changed() for place in self.watched)

    @cached_property
    def _passes_guards(self) -> Callable[[tuple[int, ...]], bool]:
        return compile_guards(self._guards)

    def stored_tensors(self, stored: Stored) -> list[Tensor]:
        if (tensors := self._stored_tensors.get(stored)) is None:
            tensors = self._stored_tensors[stored] = [stored.for_plan(ref) for ref in self._stored]
        return tensors

    def stored_bounds(self, stored: Stored) -> list[int]:
        """The addresses at which the stored tensors' storages start and end, in order."""
        if (bounds := self._stored_bounds.get(stored)) is None:
            storages = [tensor.untyped_storage() for tensor in self.stored_tensors(stored)]
            spans = {(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages}
            bounds = self._stored_bounds[stored] = sorted(address for span in spans for address in span)
        return bounds
