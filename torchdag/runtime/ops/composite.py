"""A composite layer's forward and backward as ops. Each plan traces its code anew, on that plan's sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from torch import Tensor

from torchdag.layers.composite import Composite
from torchdag.runtime.ops.layers import LayerBackward, LayerForward
from torchdag.runtime.ops.op import Setting
from torchdag.runtime.trace.ir import Origin, Saved
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.tracer.body import Operation
from torchdag.runtime.tracer.forward import Announce
from torchdag.runtime.tracer.running import run_backward, run_forward


def announcer() -> Announce:
    """Gives each operation's calls an origin of their own, for profiles and errors."""
    recorder = Recorder.current()
    outer = recorder.origin

    def announce(operation: Operation) -> None:
        recorder.origin = Origin(outer.kind, operation.name or outer.name, operation.type, chains=outer.chains)

    return announce


@dataclass(frozen=True, eq=False)
class CompositeForward(LayerForward):
    def __call__(self, setting: Setting, *values: Tensor) -> list[Tensor | Saved]:
        node, count = self.node, len(self.node.bottoms)
        assert isinstance(node.layer, Composite)
        bottoms, params, key = (
            values[:count],
            values[count : count + len(self.params)],
            values[count + len(self.params)],
        )
        ctx = self.context(setting, Saved((), [tuple(bottom.shape) for bottom in bottoms], ()), params)
        captured, inputs = node.layer.trace(ctx, bottoms)
        changed = {index: ctx.params[index - count] for index in captured.changed}
        inputs = [it.clone() if index in changed else it for index, it in enumerate(inputs)]  # backward reads the old
        tensors = dict(zip(captured.body.inputs, inputs, strict=True)) | captured.constants

        roots = [index for index in range(count) if node.differentiable(index)]
        roots += [index for index, is_statistic in enumerate(self.is_statistic, count) if not is_statistic]
        outputs, saved = run_forward(
            captured.body,
            tensors,
            roots if self.saving else (),
            len(node.tops),
            key.to(setting.device),
            node.name,
            announcer(),
        )
        tops = [_own(top) for top in outputs[: len(node.tops)]]
        for statistic, new in zip(changed.values(), [*map(_own, outputs[len(tops) :])], strict=True):
            statistic.copy_(new)
        return [*tops, replace(saved, bottom_shapes=ctx.bottom_shapes, top_shapes=[tuple(top.shape) for top in tops])]


def _own(result: Tensor) -> Tensor:
    """A result that lies in a parameter must stay as it is when that is updated."""
    return result.clone() if Recorder.current().view(result).buffer.given else result


@dataclass(frozen=True, eq=False)
class CompositeBackward(LayerBackward):
    def __call__(self, setting: Setting, saved: Saved, *values: Any) -> list[Tensor]:
        seeded, count = [*compress(range(len(self.has_diff)), self.has_diff)], len(self.node.bottoms)
        diffs = {index: diff.to(setting.device) for index, diff in zip(seeded, values, strict=False)}
        learning = compress(range(count, count + len(self.need.params)), self.need.params)
        totals = dict(zip(learning, values[len(seeded) + len(self.need.params) :], strict=True))
        wanted = [*compress(range(count), self.need.bottoms)]
        return [it.to(setting.dtype) for it in run_backward(saved, diffs, wanted, totals, setting.device, announcer())]
