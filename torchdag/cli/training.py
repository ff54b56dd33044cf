"""The train command, in one process or as one of several ranks."""

from __future__ import annotations

import warnings
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from typing import Any

from torchdag.cli import opening, ranks
from torchdag.cli.reporting import reported
from torchdag.errors import RunError
from torchdag.solvers.solver import Solver, join_group


def train(args: Namespace) -> None:
    """Train or fine-tune a net."""
    if args.snapshot and args.weights:
        raise RunError("Give -snapshot to resume or -weights to fine-tune, not both.")
    devices, place = opening.devices(args), ranks.torchrun_place()
    if place is not None:
        if len(devices) <= place and set(devices) - {"cpu"}:
            raise RunError(f"torchrun has started more processes here than there are devices in {devices}.")
        solver = _load(args, devices[place % len(devices)] if devices else None)
        _solve(args, solver, {"backend": ranks.backend(devices or [str(solver.scope.device)])})
    elif len(devices) > 1:
        solver = _load(args, devices[0])  # first, so that a mistake is reported once
        with ranks.started(devices, partial(_follow, args)) as meeting:
            _solve(args, solver, meeting)
    else:
        _solve(args, _load(args, opening.device(args)), None)


def _follow(args: Namespace, device: str, meeting: dict[str, Any]) -> int:
    warnings.simplefilter("ignore")  # the root has shown them
    args.sigint_effect = None
    return reported(lambda: _solve(args, _load(args, device), meeting))


def _load(args: Namespace, device: str | None) -> Solver:
    solver = Solver.load(
        args.solver,
        device,
        weights=[] if args.snapshot else args.weights,
        allow_python=args.allow_python,
        level=args.level,
        stages=args.stage,
    )
    for net in (solver.net, *(test.net for test in solver.tests)):
        opening.require_data_layers(net, args.solver)
    if solver.settings.max_iter is None:
        raise RunError(f"{args.solver} has no max_iter. Add the number of iterations to train for.")
    return solver


def _solve(args: Namespace, solver: Solver, meeting: dict[str, Any] | None) -> None:
    with nullcontext() if meeting is None else ranks.joined(solver.scope.device, **meeting) as group:
        join_group(solver, group)
        if not (args.resume and solver.restore()) and args.snapshot:
            solver.restore(args.snapshot)
        solver.solve(
            sigint_effect=args.sigint_effect, sighup_effect=args.sighup_effect, sigterm_effect=args.sigterm_effect
        )
