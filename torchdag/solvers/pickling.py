"""A solver as plain data, for pickle and deepcopy. This is a stored format: later versions must go on reading it.

Of our classes it names only Net, Scope and Solver. A user's own schedule, callbacks and test batches are held as they
are.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from torchdag.dense import plain_tensors
from torchdag.errors import RunError
from torchdag.runtime.pickling import VERSION, check_version
from torchdag.scope import Scope
from torchdag.solvers import schedules, snapshots
from torchdag.solvers.evaluation import Evaluator
from torchdag.solvers.loop import TrainingLoop
from torchdag.solvers.optimizers import OPTIMIZERS
from torchdag.solvers.settings import Settings
from torchdag.solvers.step import TrainingStep

_OURS: dict[str, Any] = OPTIMIZERS | {name: getattr(schedules, name) for name in schedules.__all__}


def pack(loop: TrainingLoop, scope: Scope, settings: Settings) -> dict[str, Any]:
    step = loop.step
    if step.group is not None:
        raise RunError("A solver that is one of several ranks cannot be pickled or copied. Use solver.snapshot().")
    step.scope.wait_for_checks()
    with step.scope.shared.lock, plain_tensors():
        return {
            "version": VERSION,
            "nets": step.nets,
            "scope": scope,
            "optimizer": _by_name(replace(step.optimizer, schedule=step.given_schedule)),
            "resumed_at": step.resumed_at,
            "iter_size": step.iter_size,
            "clip_gradients": step.clip_gradients,
            "settings": {field.name: getattr(settings, field.name) for field in fields(settings)},
            "tests": [(test.net, test.batches, test.scope) for test in loop.tests],
            "iteration": step.iteration,
            "history": {ref.subject: tensor.clone() for ref, tensor in step.state.history.items()},
            "gradient_norm": step.state.gradient_norm.item(),
            "progress": snapshots.progress_of(step, loop.losses, loop.nets()),
        }


def unpack(packed: dict[str, Any]) -> tuple[TrainingLoop, Scope, Settings]:
    check_version(packed, "solver")
    scope, optimizer = packed["scope"], _from_name(packed["optimizer"])
    step = TrainingStep(packed["nets"], scope, optimizer, packed["iter_size"], packed["clip_gradients"])
    step.iteration = packed["iteration"]
    step.resume_schedule(*packed.get("resumed_at", (0, 0)))
    with plain_tensors():
        step.state.gradient_norm.fill_(packed["gradient_norm"])
        for ref, tensor in step.state.history.items():
            tensor.copy_(packed["history"][ref.subject])
    loop = TrainingLoop(step, [Evaluator((net, batches), scope) for net, batches, _ in packed["tests"]])
    for test, (_, _, own_scope) in zip(loop.tests, packed["tests"], strict=True):
        test.scope = own_scope
    go_on = snapshots.read_progress(packed["progress"], step, loop.losses, loop.nets())
    go_on()
    return loop, scope, Settings(**packed["settings"])


def _by_name(value: Any) -> Any:
    """One of our optimizers or schedules as a dict of its type's name and its settings, and anything else as it is."""
    if type(value) not in _OURS.values():
        return value
    return {"type": type(value).__name__} | {item.name: _by_name(getattr(value, item.name)) for item in fields(value)}


def _from_name(value: Any) -> Any:
    if type(value) is not dict:
        return value
    return _OURS[value["type"]](**{name: _from_name(item) for name, item in value.items() if name != "type"})
