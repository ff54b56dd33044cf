"""pycaffe's solvers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from torchdag.caffe.consent import require_consent
from torchdag.caffe.mode import log, new_scope
from torchdag.caffe.net import Net, net_around
from torchdag.caffe.param_blobs import in_step
from torchdag.caffe.runner import BlobRunner
from torchdag.caffe.training import BlobEvaluator, BlobLoop
from torchdag.errors import DefinitionError, RunError
from torchdag.formats.files import FilePath
from torchdag.formats.solvers import SolverDef, locate, read_solver
from torchdag.layers.options import whole_number
from torchdag.net import Net as EngineNet
from torchdag.solvers.from_file import optimizer_of, settings_of
from torchdag.solvers.settings import Settings
from torchdag.solvers.step import TrainingStep


class SolverParameter:
    """`solver.param`, of which only `base_lr` can be set."""

    __slots__ = ("_fields", "_step")

    def __init__(self, definition: SolverDef, step: TrainingStep) -> None:
        self._fields, self._step = definition.fields, step

    @property
    def base_lr(self) -> float:
        return self._step.optimizer.lr

    @base_lr.setter
    def base_lr(self, value: float) -> None:
        self._step.set_lr(value)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f'A solver has no setting "{name}".')
        return self._fields[name]


class Solver:
    type: ClassVar[str]

    def __init__(self, path: FilePath, *, allow_python: bool = False) -> None:
        definition = self._with_own_type(read_solver(path, allow_python=True), path)
        train_net = require_consent(definition.train_net, allow_python)
        test_definitions = [(require_consent(net, allow_python), count) for net, count in definition.tests]
        seed = definition.fields["random_seed"]
        runner = BlobRunner(EngineNet(train_net), new_scope(seed if seed >= 0 else None))
        runner.params.is_trained = True
        test_nets = [(EngineNet(net), count) for net, count in test_definitions]
        try:
            optimizer, options = optimizer_of(definition), settings_of(definition, path)
            iter_size, clip_gradients = options.pop("iter_size"), options.pop("clip_gradients")
            self._settings = Settings().changed(options)
            step = TrainingStep(runner.net, runner.scope, optimizer, iter_size, clip_gradients)
            tests = [BlobEvaluator(test, runner.scope) for test in test_nets]
        except DefinitionError as error:
            raise DefinitionError(f"{path}: {error}") from None
        self._loop = BlobLoop(runner, step, tests)
        self.net, self.test_nets = net_around(runner), [net_around(test.runner) for test in tests]
        self.param = SolverParameter(definition, step)

        paths = [locate(name, path, "weights file") for name in definition.weights]
        absent = list(self.net.params) if paths else []
        for weights in paths:
            for test in tests:
                test.runner.params.load(weights)
            absent = [layer for layer in runner.params.load(weights) if layer in absent]
        if absent:
            warnings.warn(f"The weights {', '.join(paths)} lack the layers {absent}, which start afresh.", stacklevel=2)

    def _with_own_type(self, definition: SolverDef, path: FilePath) -> SolverDef:
        """The definition with this class's type, which decides, as in pycaffe."""
        if definition.given & {"type", "solver_type"} and (named := _type_of(definition)).lower() != self.type.lower():
            warnings.warn(
                f"{path} asks for {named}, but this is {self.type}. To obey it, use get_solver.", stacklevel=3
            )
        return replace(
            definition, fields={**definition.fields, "type": self.type}, given=definition.given - {"solver_type"}
        )

    @property
    def iter(self) -> int:
        return self._loop.step.iteration

    @property
    def lr(self) -> float:
        """The learning rate of the next iteration."""
        return self._loop.rate

    def add_callback(self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]) -> None:
        self._loop.hooks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def step(self, iterations: int) -> None:
        """Make iterations, with the tests and snapshots that fall due."""
        last = self.iter + whole_number("The number of iterations", iterations, least=0)
        self._loop.train_to(last, replace(self._settings, snapshot_after_train=False))

    def solve(self, resume_file: FilePath | None = None) -> None:
        loop, settings = self._loop, self._settings
        if settings.max_iter is None:
            raise RunError("solve needs a max_iter in the solver's file. Add one, or call step.")
        if resume_file is not None:
            self.restore(resume_file)
        loop.train_to(settings.max_iter, settings)
        if loop.is_due(settings.display):
            log(f"Iteration {self.iter}, loss = {loop.runner.forward():.6g}")
        if loop.is_due(settings.test_interval):
            loop.report_tests(loop.progress(settings))

    def apply_update(self) -> None:
        """After forward and backward calls of your own. It does not clear the diffs."""
        self._loop.apply_update(show=True)

    def snapshot(self) -> None:
        log(f"Snapshot: {self._loop.snapshot(self._settings)}")

    def restore(self, path: FilePath) -> None:
        with in_step(self._loop.runner.params.copies):
            self._loop.restore(path, self._settings.snapshot_prefix)


class SGDSolver(Solver):
    type = "SGD"


class NesterovSolver(SGDSolver):
    type = "Nesterov"


class AdaGradSolver(SGDSolver):
    type = "AdaGrad"


class RMSPropSolver(SGDSolver):
    type = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    type = "AdaDelta"


class AdamSolver(SGDSolver):
    type = "Adam"


_CLASSES: list[type[Solver]] = [SGDSolver, NesterovSolver, AdaGradSolver, RMSPropSolver, AdaDeltaSolver, AdamSolver]


def get_solver(path: FilePath, *, allow_python: bool = False) -> Solver:
    """A solver of the type that the file names."""
    name = _type_of(read_solver(path, allow_python=True))
    for cls in _CLASSES:
        if cls.type.lower() == name.lower():  # the older solver_type is in capitals
            return cls(path, allow_python=allow_python)
    raise DefinitionError(f'{path}: its type is "{name}"; use one of {", ".join(cls.type for cls in _CLASSES)}.')


def _type_of(definition: SolverDef) -> str:
    return definition.fields["solver_type" if "solver_type" in definition.given else "type"]
