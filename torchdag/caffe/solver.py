"""pycaffe's solvers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torchdag as td
from torchdag.caffe.consent import require_consent
from torchdag.caffe.mode import log, new_scope
from torchdag.caffe.net import Net
from torchdag.caffe.param_blobs import in_step
from torchdag.caffe.training import BlobSolver, forward
from torchdag.errors import DefinitionError, RunError
from torchdag.formats.files import FilePath
from torchdag.formats.solvers import SolverDef, locate, read_solver
from torchdag.layers.options import whole_number
from torchdag.solvers.loading import optimizer_of, settings_of


class SolverParameter:
    """`solver.param`, of which only `base_lr` can be set."""

    __slots__ = ("_fields", "_solver")

    def __init__(self, definition: SolverDef, solver: td.Solver) -> None:
        self._fields, self._solver = definition.fields, solver

    @property
    def base_lr(self) -> float:
        return self._solver.lr

    @base_lr.setter
    def base_lr(self, value: float) -> None:
        self._solver.lr = value

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f'A solver has no setting "{name}".')
        return self._fields[name]


class Solver:
    type: ClassVar[str]

    def __init__(self, path: FilePath, *, allow_python: bool = False) -> None:
        definition = self._with_own_type(read_solver(path, allow_python=True), path)
        for net in (definition.train_net, *(net for net, _ in definition.tests)):
            require_consent(net, allow_python)
        seed = definition.fields["random_seed"]
        self.net = Net._around(td.Net(definition.train_net), new_scope(seed if seed >= 0 else None))
        self.net._is_trained = True
        tests = [(td.Net(net), count) for net, count in definition.tests]
        try:
            optimizer, settings = optimizer_of(definition), settings_of(definition, path)
            self._solver = BlobSolver(self.net, optimizer, tests=tests, **settings)
        except DefinitionError as error:
            raise DefinitionError(f"{path}: {error}") from None
        self.test_nets = [test.shown for test in self._solver.tests]
        self.param = SolverParameter(definition, self._solver)
        self._load([locate(name, path, "weights file") for name in definition.weights])

    def _with_own_type(self, definition: SolverDef, path: FilePath) -> SolverDef:
        """As in pycaffe, the class decides."""
        if definition.given & {"type", "solver_type"} and (named := _type_of(definition)).lower() != self.type.lower():
            warnings.warn(
                f"{path} asks for {named}, but this is {self.type}. To obey it, use get_solver.", stacklevel=3
            )
        return replace(
            definition, fields={**definition.fields, "type": self.type}, given=definition.given - {"solver_type"}
        )

    def _load(self, paths: list[str]) -> None:
        absent = list(self.net.params) if paths else []
        for path in paths:
            for net in self.test_nets:
                net._load(path, warn=False)
            absent = [layer for layer in self.net._load(path, warn=False) if layer in absent]
        if absent:
            warnings.warn(f"The weights {', '.join(paths)} lack the layers {absent}, which start afresh.", stacklevel=3)

    @property
    def iter(self) -> int:
        return self._solver.iteration

    @property
    def lr(self) -> float:
        """The learning rate of the next iteration."""
        return self._solver.rate

    def add_callback(self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]) -> None:
        self._solver.hooks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def step(self, iterations: int) -> None:
        """With the tests and snapshots that fall due."""
        last = self.iter + whole_number("The number of iterations", iterations, least=0)
        self._solver.train_to(last, snapshot_after_train=False)

    def solve(self, resume_file: FilePath | None = None) -> None:
        solver, settings = self._solver, self._solver.settings
        if settings.max_iter is None:
            raise RunError("solve needs a max_iter in the solver's file. Add one, or call step.")
        if resume_file is not None:
            self.restore(resume_file)
        solver.train_to(settings.max_iter, snapshot_after_train=settings.snapshot_after_train)
        if solver._is_due(settings.display):
            log(f"Iteration {self.iter}, loss = {forward(self.net):.6g}")
        if solver._is_due(settings.test_interval):
            solver._report_tests(solver.progress())

    def apply_update(self) -> None:
        """After forward and backward calls of your own. It does not clear the diffs."""
        self._solver.apply_update(show=True)

    def snapshot(self) -> None:
        log(f"Snapshot: {self._solver.snapshot()}")

    def restore(self, path: FilePath) -> None:
        with in_step(self.net._params.copies):
            self._solver.restore(path)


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
    """Of the type that the file names."""
    name = _type_of(read_solver(path, allow_python=True))
    for cls in _CLASSES:
        if cls.type.lower() == name.lower():  # the older solver_type is in capitals
            return cls(path, allow_python=allow_python)
    raise DefinitionError(f'{path}: its type is "{name}"; use one of {", ".join(cls.type for cls in _CLASSES)}.')


def _type_of(definition: SolverDef) -> str:
    return definition.fields["solver_type" if "solver_type" in definition.given else "type"]
