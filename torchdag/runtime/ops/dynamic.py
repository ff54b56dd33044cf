"""The forward of a layer whose tops' shapes depend on values, which runs in Python between two plans."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NoReturn

import torch
from torch import Tensor

from torchdag.dense import check_memory
from torchdag.errors import RunError
from torchdag.graph.labels import computes_exactly, exact_values
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.layers import LayerForward, as_list
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.results import Carried, Result
from torchdag.runtime.state import ScopeState
from torchdag.runtime.trace.host import Handle, as_outside
from torchdag.runtime.trace.ir import Saved


@dataclass(frozen=True, eq=False)
class DynamicForward(LayerForward):
    def op(self, fed: frozenset[str]) -> Op:
        return replace(super().op(fed), between_plans=partial(self.run_now, fed))

    def __call__(self, setting: Setting, *values: Tensor) -> NoReturn:
        raise RunError("Its shapes depend on values, so it cannot be a part of a step net.")

    @cached_property
    def labels(self) -> set[str]:
        """The tops that hold labels. They keep their dtype, since half types cannot count far."""
        return set(self.node.tops).intersection(exact_values(self.graph))

    @cached_property
    def unused(self) -> set[str]:
        """The tops that no layer computes with, which keep an integer dtype too."""
        return set(self.node.tops).difference(*(node.bottoms for node in self.graph.nodes if node.tops))

    def top_dtype(self, name: str, top: Tensor, setting: Setting) -> torch.dtype:
        is_label = name in self.labels or (name in self.unused and not top.is_floating_point())
        return top.dtype if is_label else setting.dtype

    def run_now(
        self, fed: frozenset[str], scope: ScopeState, earlier: Result, setting: Setting, values: Sequence[Tensor]
    ) -> Carried:
        node, rest, inner = self.node, iter(values), setting
        if computes_exactly(self.graph, node, self.labels):
            inner = setting._replace(dtype=wide_dtype(setting.dtype))
        bottoms = [self.cast(inner, index, next(rest)).clone() for index in range(len(node.bottoms))]
        params = [
            param.clone() if is_statistic and ref in setting.frozen else param
            for ref, is_statistic, param in zip(self.params, self.is_statistic, rest, strict=False)
        ]
        shapes = Saved((), [tuple(bottom.shape) for bottom in bottoms], [self.graph.shapes[top] for top in node.tops])
        ctx = self.context(inner, shapes, params, next(rest) if node.layer.random else None)

        ctx.cursor = cursor = scope.cursor(node.cursor_key)
        with scope.shared.lock if any(self.is_statistic) else cursor.lock:
            cursor.seed = zlib.crc32(repr((scope.shared.random.seed, node.name, node.training)).encode())
            with as_outside():
                results = as_list(self.forward(ctx, bottoms))
            if len(results) != len(node.tops) or not all(isinstance(top, Tensor) for top in results):
                raise RunError(f"forward must return one tensor for each of its {len(node.tops)} top(s).")
            for top in results:
                check_memory("What forward returned", top)
            tops = [
                torch.empty_like(
                    top,
                    dtype=self.top_dtype(name, top, setting),
                    device=setting.device,
                    memory_format=torch.contiguous_format,
                ).copy_(top)
                for name, top in zip(node.tops, results, strict=True)
            ]
            cursor.calls += 1
        handle = Handle(Saved(ctx.saved, shapes.bottom_shapes, [tuple(top.shape) for top in tops]))
        ticket = torch.full((), handle.number, dtype=torch.int64, device="cpu")
        saved = replace(handle.content, tensors=(ticket,), is_ticket=True)
        written = dict(zip(self.forward_writes(fed), [*tops, saved], strict=True))
        return Carried(written, {refs.saved(node.name): handle} if self.saving else {})
