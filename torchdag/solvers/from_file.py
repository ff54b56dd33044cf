"""The optimizer, the settings and the device that a solver file's fields stand for."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from torchdag.errors import DefinitionError, suggest
from torchdag.formats.files import FilePath
from torchdag.formats.solvers import SolverDef
from torchdag.solvers import schedules
from torchdag.solvers.optimizers import OPTIMIZERS, AdamW, Optimizer
from torchdag.solvers.settings import Settings

_POLICIES: dict[str, Any] = {"fixed": None} | {
    name.lower(): getattr(schedules, name) for name in schedules.__all__ if name != "Warmup"
}


def optimizer_of(solver: SolverDef) -> Optimizer:
    values, name = solver.fields, solver.fields["type"]
    if "solver_type" in solver.given:
        if "type" in solver.given:
            raise DefinitionError("it has both type and the older solver_type. Keep one.")
        name = {name.upper(): name for name in OPTIMIZERS}[values["solver_type"]]
    for what, choice, known in (("type", name, OPTIMIZERS), ("lr_policy", values["lr_policy"], _POLICIES)):
        if choice not in known:
            problem = f'its {what} is "{choice}"' if choice else f"it has no {what}"
            raise DefinitionError(f"{problem}; use one of {', '.join(known)}.{suggest(choice, known)}")
    if "base_lr" not in solver.given:
        raise DefinitionError("it has no base_lr, so it would learn nothing. Add one, such as base_lr: 0.01.")
    optimizer = OPTIMIZERS[name]
    if optimizer is AdamW:
        return _adamw_of(solver)
    if values["momentum"] and "momentum" not in _taken(optimizer, solver):
        raise DefinitionError(f"{name} has no momentum, but it is set to {values['momentum']}. Remove it.")
    return optimizer(lr=values["base_lr"], schedule=_schedule_of(solver), **_taken(optimizer, solver))


def _adamw_of(solver: SolverDef) -> AdamW:
    """A file has Adam's names for the settings. What it leaves out is as in torch."""
    given = {name: solver.fields[name] for name in solver.given & solver.fields.keys()}
    return AdamW(
        lr=given["base_lr"],
        betas=(given.get("momentum", AdamW.betas[0]), given.get("momentum2", AdamW.betas[1])),
        eps=given.get("delta", AdamW.eps),
        weight_decay=given.get("weight_decay", AdamW.weight_decay),
        regularization_type=solver.fields["regularization_type"],
        schedule=_schedule_of(solver),
    )


def _schedule_of(solver: SolverDef) -> Callable[[int], float] | None:
    policy, warmup_iter = _POLICIES[solver.fields["lr_policy"]], solver.fields["warmup_iter"]
    options = _taken(policy, solver) if policy else {}
    if warmup_iter and "max_iter" in options:  # the policy starts after the warm-up, and is to end with the run
        if options["max_iter"] <= warmup_iter:
            raise DefinitionError(f"its max_iter, {options['max_iter']}, must be above its warmup_iter, {warmup_iter}.")
        options["max_iter"] -= warmup_iter
    schedule = policy and policy(**options)
    return schedules.Warmup(warmup_iter, schedule, solver.fields["start_factor"]) if warmup_iter else schedule


def settings_of(solver: SolverDef, path: FilePath) -> dict[str, Any]:
    """The keyword arguments for a Solver."""
    values, file = solver.fields, Path(path)
    prefix = os.path.expanduser(values["snapshot_prefix"]) or str(file.with_suffix(""))
    if os.path.isdir(prefix) or prefix.endswith("/"):
        prefix = os.path.join(prefix, file.stem)
    if values["snapshot_diff"]:
        warnings.warn(f"{path}: snapshot_diff has no effect, since each update zeroes the diffs.", stacklevel=3)
    return _taken(Settings, solver) | {
        "max_iter": values["max_iter"] if "max_iter" in solver.given else None,
        "snapshot_prefix": prefix,
        "iter_size": values["iter_size"],
        "clip_gradients": values["clip_gradients"] if values["clip_gradients"] >= 0 else None,
    }


def _taken(cls: Any, solver: SolverDef) -> dict[str, Any]:
    return {field.name: solver.fields[field.name] for field in fields(cls) if field.name in solver.fields}


def device_of(solver: SolverDef, path: FilePath) -> str:
    """As for `caffe train`, only a solver_mode that is written out asks for a GPU."""
    if "solver_mode" not in solver.given or solver.fields["solver_mode"] == "CPU":
        return "cpu"
    if torch.cuda.is_available():
        return f"cuda:{os.environ.get('LOCAL_RANK', solver.fields['device_id'])}"  # torchrun numbers its processes
    warnings.warn(f"{path} has solver_mode: GPU, but torch sees no GPU. Running on the CPU.", stacklevel=3)
    return "cpu"
