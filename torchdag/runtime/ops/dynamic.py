"""The forward of a layer whose tops' shapes depend on values, which runs in Python between two plans."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchdag.dense import check_memory
from torchdag.errors import RunError
from torchdag.graph.backward import index_readers
from torchdag.runtime.ops.layers import Forward
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.trace.host import Handle
from torchdag.runtime.trace.ir import Saved
from torchdag.scope import Scope


@dataclass(frozen=True, eq=False)
class DynamicForward(Forward):
    def op(self, fed: frozenset[str]) -> Op:
        return replace(super().op(fed), between_plans=self.run_now)

    def __call__(self, setting: Setting, *values: Tensor) -> NoReturn:
        raise RunError("Its shapes depend on values, so it cannot be a part of a step net.")

    @cached_property
    def labels(self) -> set[str]:
        """Half types cannot count far, so these tops keep their dtype."""
        return set(self.node.tops).intersection(index_readers(self.graph))

    @cached_property
    def unused(self) -> set[str]:
        """No layer computes with these tops, so they keep an integer dtype too."""
        return set(self.node.tops).difference(*(node.bottoms for node in self.graph.nodes if node.tops))

    def top_dtype(self, name: str, top: Tensor, setting: Setting) -> torch.dtype:
        is_label = name in self.labels or (name in self.unused and not top.is_floating_point())
        return top.dtype if is_label else setting.dtype

    def run_now(
        self, scope: Scope, setting: Setting, values: Sequence[Tensor]
    ) -> tuple[list[Tensor | Saved], Handle | None]:
        """The op's writes, and what holds the values that the layer saved."""
        node, rest = self.node, iter(values)
        bottoms = [self.cast(setting, index, next(rest)).clone() for index in range(len(node.bottoms))]
        params = [next(rest) for _ in self.param_names]
        params = [
            param.clone() if is_statistic and name in setting.frozen else param
            for name, param, is_statistic in zip(self.param_names, params, self.is_statistic, strict=True)
        ]
        shapes = Saved((), [tuple(bottom.shape) for bottom in bottoms], [self.graph.shapes[top] for top in node.tops])
        ctx = self.context(setting, shapes, params, next(rest) if node.layer.random else None)

        ctx.cursor = cursor = scope._cursor(node.cursor_key)
        with scope._family.lock if any(self.is_statistic) else cursor.lock:
            cursor.seed = zlib.crc32(repr((scope._family.first_seed, node.name, node.training)).encode())
            result = node.layer.forward(ctx, *bottoms)
            results: list[Any] = (
                list(result) if isinstance(result, list | tuple) else [] if result is None else [result]
            )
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
        kept = Handle(ctx.saved) if self.saving else None
        ticket = torch.full((), kept.number if kept else 0, dtype=torch.int64, device="cpu")
        return [*tops, Saved((ticket,), shapes.bottom_shapes, [tuple(top.shape) for top in tops])], kept
