"""A plan: a program recorded for given shapes, optimised, placed in memory, and ready to replay."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.errors import Error, RunError
from torchdag.kernels.tape import View, new_player, new_pool
from torchdag.runtime import op as names
from torchdag.runtime.assembly import Assembly
from torchdag.runtime.host import HOST, Held
from torchdag.runtime.op import Op, Setting
from torchdag.runtime.passes import optimize
from torchdag.runtime.recorder import Recorder
from torchdag.runtime.trace import Trace, map_views
from torchdag.scope import Scope, plain_tensors

UNIFORM = torch.ops.torchdag.uniform.default


class Result(NamedTuple):
    """The values that a run kept. Their memory goes back to the pool when this is dropped."""

    plan: Plan
    bases: list[Tensor]
    session: Held | None  # what layers that run in Python saved

    def tensor(self, name: str) -> Tensor:
        view = self.plan.kept[name]
        with plain_tensors():
            return view.within(self.bases[view.buffer])


class Request(NamedTuple):
    """What to plan."""

    ops: Sequence[Op]
    feeds: Mapping[str, Tensor]  # examples of what each run will pass, in this order
    earlier: Sequence[Result] = ()  # likewise: results whose values the ops read, a later one hiding an earlier
    keep: Collection[str] = ()
    returns: Mapping[str, str] = {}  # the caller's name -> the value's


class Plan:
    """It holds no memory and no parameter, so it serves every scope of a family, in any number of threads."""

    kept: dict[str, Any]  # views, and what layers saved, on the bases of a Result

    def __init__(self, request: Request, scope: Scope, stored: Mapping[str, Tensor], disabled: frozenset[str]) -> None:
        kernels.load_extension(scope.device)
        family = scope._family
        if family.pool is None:
            family.pool = new_pool()
        self._pool = None if "native_replay" in disabled else family.pool
        self.last_used = 0
        self.detail: Any = None  # for whoever asked for the plan
        self.returns = tuple(request.returns)

        known = {*request.feeds, *(name for result in request.earlier for name in result.plan.kept)}
        needed = [name for name in _unwritten(request.ops) if name not in known]
        self._ambient = [name for name in needed if name in (names.RANDOM_KEY, names.SESSION)]
        self._stored = [name for name in needed if name not in self._ambient]

        with plain_tensors():
            examples = {name: stored[name] for name in self._stored}
            for name in self._ambient:
                examples[name] = torch.zeros(1, dtype=torch.int64, device=_ambient_device(name, scope))
            trace = _record(request, examples, Setting(scope.device, scope.dtype, disabled))
        optimize(trace, disabled)
        assembly = Assembly(trace, reuse_memory="reuse_memory" not in disabled)
        self.tape, self.kept, self._origins = assembly.tape, assembly.kept, assembly.origins
        self._constants, self._callbacks = trace.constants, trace.callbacks
        self._changes_state = any(view.buffer.given for call in trace.calls for view in call.updated)
        # A run that draws nothing, such as a test between training steps, must not shift the draws of others.
        self._draws = any(call.op is UNIFORM or call.op is HOST for call in trace.calls)
        self._players: list[Any] = []  # idle ones

    def run(self, scope: Scope, given: list[Tensor], stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Result]:
        """`given` lists the feeds and then the bases of the earlier results; this adds to it."""
        given += [stored[name] for name in self._stored]
        session = None
        for name in self._ambient:
            if name == names.SESSION:
                session = Held([])
                number = session.number
            else:
                number = scope._family.next_key() if self._draws else 0
            given.append(torch.full((1,), number, dtype=torch.int64, device=_ambient_device(name, scope)))
        given += self._constants
        try:
            player = self._players.pop()
        except IndexError:
            player = _Player(new_player(self.tape, self._pool))
        try:
            if self._changes_state:
                with scope._family.lock:
                    results = player.replay(given)
            else:
                results = player.replay(given)
        except Exception:
            step = player.failed_step()
            with blaming(self._origins[step] if step >= 0 else None):
                raise
        finally:
            self._players.append(player)
        return dict(zip(self.returns, results, strict=False)), Result(self, results[len(self.returns) :], session)


class _Player:
    """Looking a native object's method up costs more than calling it."""

    def __init__(self, player: Any) -> None:
        self.replay, self.failed_step = player.replay, player.failed_step


@contextmanager
def blaming(op: Op | None) -> Iterator[None]:
    """Say which op an error came from."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, Error)
        message = str(error) if ours or isinstance(error, IndexError) else f"{type(error).__name__}: {error}"
        if op is not None and not (ours and f'"{op.name}"' in message):
            message = f"{op}: {message}"
        raise RunError(message) from (error.__cause__ if ours else error)


def _ambient_device(name: str, scope: Scope) -> torch.device:
    return scope.device if name == names.RANDOM_KEY else torch.device("cpu")


def _unwritten(ops: Sequence[Op]) -> list[str]:
    """What the ops use before any of them has written it."""
    written: set[str] = set()
    needed: dict[str, None] = {}
    for op in ops:
        needed.update((name, None) for name in (*op.reads, *op.updates) if name not in written)
        written.update(op.writes)
    return list(needed)


def _record(request: Request, stored: Mapping[str, Tensor], setting: Setting) -> Trace:
    recorder = Recorder()
    feeds = {name: recorder.give(tensor) for name, tensor in request.feeds.items()}
    used = {*_unwritten(request.ops), *request.returns.values()}
    values: dict[str, Any] = {}
    for result in request.earlier:
        bases = [recorder.give(base) for base in result.bases]
        for name in used & result.plan.kept.keys():
            values[name] = map_views(lambda view: view.within(bases[view.buffer]), result.plan.kept[name])  # noqa: B023
    values |= feeds | {name: recorder.give(tensor) for name, tensor in stored.items()}

    # Each value is handed over after its last use, so that recording needs no more memory than a run.
    last_uses = {name: op for op in request.ops for name in (*op.reads, *op.updates, *op.writes)}
    keep, returned = set(request.keep), dict[str, list[View]]()
    for name in request.returns.values():
        returned.setdefault(name, []).append(None)  # type: ignore[arg-type]

    def hand_over(name: str) -> None:
        value = values.pop(name)
        if name in keep:
            if isinstance(value, Tensor) and 0 in value.stride():
                value = value.contiguous()  # a user may write into it
            recorder.trace.kept[name] = map_views(recorder.view, value, Tensor)
        for index in range(len(returned.get(name, ()))):
            copy = value.to(setting.device, setting.dtype, copy=True, memory_format=torch.contiguous_format)
            returned[name][index] = recorder.view(copy)

    with recorder.recording():
        for op in request.ops:
            recorder.origin = op
            with blaming(op):
                results = op.run(setting, *[values[name] for name in (*op.reads, *op.updates)])
            values.update(zip(op.writes, results, strict=True))
            del results
            for name in dict.fromkeys((*op.reads, *op.updates, *op.writes)):
                if last_uses[name] is op:
                    hand_over(name)
        for name in list(values):
            hand_over(name)
    trace = recorder.finish()
    trace.returned = [returned[name].pop() for name in request.returns.values()]
    return trace
