"""The engine's training loop, with its passes sent through pycaffe's nets, whose blobs feed and show each iteration."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from torchdag.caffe.mode import is_logging
from torchdag.caffe.net import Net
from torchdag.caffe.param_blobs import in_step
from torchdag.scope import plain_tensors
from torchdag.solvers import Solver
from torchdag.solvers.optimizers import Optimizer
from torchdag.solvers.progress import Progress
from torchdag.solvers.scoring import Scorer
from torchdag.solvers.stepper import Batch


class BlobScorer(Scorer):
    def __init__(self, plain: Scorer) -> None:
        vars(self).update(vars(plain))
        self.shown = Net._around(plain.net, plain.scope)

    def _run(self, batch: Batch) -> tuple[dict[str, Tensor], float]:
        loss = forward(self.shown)
        return _outputs(self.shown), loss


class BlobSolver(Solver):
    tests: tuple[BlobScorer, ...]

    def __init__(self, shown: Net, optimizer: Optimizer, **options: Any) -> None:
        super().__init__(shown._net, shown._scope, optimizer, **options)
        self.shown, self.tests = shown, tuple(map(BlobScorer, self.tests))
        self.hooks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._last = 0

    def train_to(self, last: int, *, snapshot_after_train: bool) -> None:
        run = replace(self.settings, max_iter=last, snapshot_after_train=snapshot_after_train)
        self._last, self._losses = last, deque(maxlen=run.average_loss)
        self._loop(run, repeat({}), self.progress(), last_test=False)

    def progress(self) -> Progress:
        return Progress(self.settings, self.iteration, None, is_logging(), bar=False)

    def _step_with_loss(self, batches: Sequence[Batch], debug: bool) -> tuple[dict[str, Tensor], float]:
        net, loss = self.shown, 0.0
        net.clear_param_diffs()
        for on_start, _ in self.hooks:
            on_start()
        for _ in batches:
            loss += forward(net) / len(batches)
            net._backward(len(net.layers) - 1, 0)
        outputs = _outputs(net) if self._is_due(self.settings.display) else {}
        for _, on_gradients_ready in self.hooks:
            on_gradients_ready()
        self.apply_update(show=self.iteration + 1 == self._last or bool(self.hooks))
        return outputs, loss

    def apply_update(self, *, show: bool) -> None:
        """With `show`, each diff ends as the step that was subtracted, as in Caffe."""
        with in_step(self.shown._params.copies), plain_tensors():
            blobs = self._state.binding.blobs if show else {}
            blocks = {blob.block for parameter, blob in blobs.items() if parameter.learned}
            before = {block: block.data.clone() for block in blocks}
            self.update()
            for block, data in before.items():
                torch.sub(data, block.data, out=block.make_diff())

    def snapshot(self, *arguments: Any, **options: Any) -> str:
        with in_step(self.shown._params.copies):
            return super().snapshot(*arguments, **options)


def forward(net: Net) -> float:
    return net._forward(0, len(net.layers) - 1)


def _outputs(net: Net) -> dict[str, Tensor]:
    return {name: torch.from_numpy(net.blobs[name].data.copy()) for name in net.outputs}
