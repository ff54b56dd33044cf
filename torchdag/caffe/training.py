"""The engine's training loop, run through pycaffe's nets, whose blobs feed and show each iteration."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat

import torch
from torch import Tensor

from torchdag.caffe.mode import is_logging
from torchdag.caffe.param_blobs import in_step
from torchdag.caffe.runner import BlobRunner
from torchdag.dense import plain_tensors
from torchdag.net import Net
from torchdag.scope import Scope
from torchdag.solvers.evaluation import Evaluator
from torchdag.solvers.loop import TrainingLoop
from torchdag.solvers.progress import Progress
from torchdag.solvers.settings import Settings
from torchdag.solvers.step import Batch, TrainingStep


class BlobEvaluator(Evaluator):
    def __init__(self, test: tuple[Net, int], parent: Scope) -> None:
        super().__init__(test, parent)
        self.runner = BlobRunner(self.net, self.scope)

    def run_batch(self, batch: Batch) -> tuple[dict[str, Tensor], float]:
        loss = self.runner.forward()
        return _outputs(self.runner), loss


class BlobLoop(TrainingLoop):
    def __init__(self, runner: BlobRunner, step: TrainingStep, tests: Sequence[BlobEvaluator]) -> None:
        super().__init__(step, tests)
        self.runner = runner
        self.hooks: list[tuple[Callable[[], object], Callable[[], object]]] = []

    def train_to(self, last: int, settings: Settings) -> None:
        self.losses = deque(maxlen=settings.average_loss)
        self.run(replace(settings, max_iter=last), repeat({}), self.progress(settings), last_test=False)

    def progress(self, settings: Settings) -> Progress:
        return Progress(settings, self.step.iteration, None, is_logging(), bar=False)

    def train(self, batches: Sequence[Batch], settings: Settings) -> tuple[dict[str, Tensor], list[Tensor]]:
        runner, loss = self.runner, 0.0
        runner.zero_param_diffs()
        for on_start, _ in self.hooks:
            on_start()
        for _ in batches:
            loss += runner.forward() / len(batches)
            runner.backward()
        outputs = _outputs(runner) if self.is_due(settings.display) else {}
        for _, on_gradients_ready in self.hooks:
            on_gradients_ready()
        self.apply_update(show=self.step.iteration + 1 == settings.max_iter or bool(self.hooks))
        return outputs, [torch.tensor(loss, dtype=torch.float64, device="cpu")]

    def apply_update(self, *, show: bool) -> None:
        """With `show`, each diff ends as the step that was subtracted, as in Caffe."""
        with in_step(self.runner.params.copies), plain_tensors():
            blobs = self.step.state.binding.blobs if show else {}
            blocks = {blob.block for parameter, blob in blobs.items() if parameter.learned}
            before = {block: block.data.clone() for block in blocks}
            self.step.update()
            for block, data in before.items():
                torch.sub(data, block.data, out=block.make_diff())

    def snapshot(self, settings: Settings) -> str:
        with in_step(self.runner.params.copies):
            return super().snapshot(settings)


def _outputs(runner: BlobRunner) -> dict[str, Tensor]:
    return {name: torch.from_numpy(runner.blobs[name].data.copy()) for name in runner.outputs}
