"""pycaffe's solvers. Forward and backward go through `solver.net`, so that its blobs feed and show each iteration."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

import torchdag as td
from torchdag.caffe.consent import require_consent
from torchdag.caffe.mode import log, new_scope
from torchdag.caffe.net import Net
from torchdag.caffe.param_blobs import in_step
from torchdag.errors import DefinitionError, RunError
from torchdag.formats.files import FilePath
from torchdag.formats.solvers import SolverDef, locate, read_solver
from torchdag.layers.options import whole_number
from torchdag.scope import plain_tensors
from torchdag.solvers.loading import rule_of, settings_of
from torchdag.solvers.progress import output_lines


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
            rule, settings = rule_of(definition), settings_of(definition, path)
            self._solver = td.Solver(self.net._net, self.net._scope, rule, tests=tests, **settings)
        except DefinitionError as error:
            raise DefinitionError(f"{path}: {error}") from None
        self.test_nets = [Net._around(test.net, test.scope) for test in self._solver.tests]
        self.param = SolverParameter(definition, self._solver)
        self._test_iters, self._iter_size = [count for _, count in tests], definition.fields["iter_size"]
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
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
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def step(self, iterations: int) -> None:
        """With the tests and snapshots that fall due."""
        settings, net, top = self._solver.settings, self.net, len(self.net.layers) - 1
        losses: deque[float] = deque(maxlen=settings.average_loss)
        for left in reversed(range(whole_number("The number of iterations", iterations, least=0))):
            net.clear_param_diffs()
            if self._is_due(settings.test_interval) and (self.iter or settings.test_initialization):
                self._test()
            for on_start, _ in self._callbacks:
                on_start()
            loss = 0.0
            for _ in range(self._iter_size):
                loss += net._forward(0, top) / self._iter_size
                net._backward(top, 0)
            losses.append(loss)
            if self._is_due(settings.display):
                title = f"Iteration {self.iter}, loss = {sum(losses) / len(losses):.6g}, lr = {self.lr:.6g}"
                _log_outputs(title, "Train", _outputs(net))
            for _, on_gradients_ready in self._callbacks:
                on_gradients_ready()
            self._update(show=not left or bool(self._callbacks))
            if self._is_due(settings.snapshot):
                self.snapshot()

    def solve(self, resume_file: FilePath | None = None) -> None:
        settings = self._solver.settings
        if settings.max_iter is None:
            raise RunError("solve needs a max_iter in the solver's file. Add one, or call step.")
        if resume_file is not None:
            self.restore(resume_file)
        self.step(max(settings.max_iter - self.iter, 0))
        if settings.snapshot_after_train and not self._is_due(settings.snapshot):
            self.snapshot()
        if self._is_due(settings.display):
            log(f"Iteration {self.iter}, loss = {self.net._forward(0, len(self.net.layers) - 1):.6g}")
        if self._is_due(settings.test_interval):
            self._test()

    def apply_update(self) -> None:
        """After forward and backward calls of your own. It does not clear the diffs."""
        self._update(show=True)

    def _update(self, *, show: bool) -> None:
        """With `show`, each diff ends as the step that was subtracted, as in Caffe."""
        with in_step(self.net._params.copies), plain_tensors():
            blobs = self.net._net._runner.bind(self.net._scope)[0].blobs if show else {}
            blocks = {blob.block for parameter, blob in blobs.items() if parameter.learned}
            before = {block: block.data.clone() for block in blocks}
            self._solver.update()
            for block, data in before.items():
                torch.sub(data, block.data, out=block.make_diff())

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _test(self) -> None:
        for index, (net, count) in enumerate(zip(self.test_nets, self._test_iters, strict=True)):
            means: dict[str, Tensor] = {}
            for _ in range(count):
                net._forward(0, len(net.layers) - 1)
                for name, values in _outputs(net).items():
                    total = means.get(name, values.new_zeros(values.shape))
                    # Outputs whose shapes vary have only an overall mean.
                    means[name] = (
                        total + values / count if total.shape == values.shape else total.mean() + values.mean() / count
                    )
            _log_outputs(f"Iteration {self.iter}, Testing net (#{index})", "Test", means)

    def snapshot(self) -> None:
        with in_step(self.net._params.copies):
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


def _outputs(net: Net) -> dict[str, Tensor]:
    return {name: torch.from_numpy(net.blobs[name].data) for name in net.outputs}


def _log_outputs(title: str, phase: str, outputs: Mapping[str, Tensor]) -> None:
    log(
        "\n".join(
            [title, *(f"    {phase} net output #{index}: {line}" for index, line in enumerate(output_lines(outputs)))]
        )
    )
