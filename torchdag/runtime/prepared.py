"""Values that depend only on parameters, such as packed weights. They are kept until a parameter may have changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch._C import _DisableAutocast

from torchdag.blobs import ALIGNMENT
from torchdag.dense import plain_tensors
from torchdag.runtime.refs import Ref
from torchdag.runtime.replay.python import invoke
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.ir import Recipe

PAYING_CALLS = 8


class Prepared:
    """One net's prepared values for one set of parameters. Plans with the same recipe share its value."""

    def __init__(self, earlier: Prepared | None) -> None:
        self.is_current, self.calls = True, 0
        # Preparing costs several calls. If the parameters changed that soon last time, wait and see whether they stay.
        self.wait = PAYING_CALLS if earlier is not None and earlier.calls < PAYING_CALLS else 0
        self._by_plan: WeakKeyDictionary[object, list[Tensor]] = WeakKeyDictionary()
        self._by_recipe: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def discard(self) -> None:
        self.is_current = False
        self._by_plan = WeakKeyDictionary()

    def values(self, plan: object, recipes: Sequence[Recipe], param: Callable[[Ref], Tensor]) -> list[Tensor]:
        by_plan = self._by_plan
        if (values := by_plan.get(plan)) is None:
            found = {it.key: value for it in recipes if (value := self._by_recipe.get(it.key)) is not None}
            missing = {recipe.key: recipe for recipe in recipes if recipe.key not in found}.values()
            for recipe, memory in zip(missing, _allocate([recipe.bases[0] for recipe in missing]), strict=True):
                found[recipe.key] = self._by_recipe[recipe.key] = _compute(recipe, param, memory)
            # Not from `_by_recipe`, where another thread may have put a value that has been dropped since.
            values = by_plan[plan] = [found[recipe.key] for recipe in recipes]
        return values


def _allocate(sizes: Sequence[int]) -> list[Tensor]:
    """Bytes that follow each other as a run reads them. numpy asks for huge pages, from which weights stream faster."""
    *starts, end = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
    with plain_tensors():
        memory = torch.from_numpy(np.empty(end + ALIGNMENT, np.uint8))
        first = -memory.data_ptr() % ALIGNMENT
        return [memory[first + start :][:size] for start, size in zip(starts, sizes, strict=True)]


def _compute(recipe: Recipe, param: Callable[[Ref], Tensor], memory: Tensor) -> Tensor:
    with plain_tensors(), torch.no_grad(), _DisableAutocast():
        bases = {0: memory} | {
            index: param(it) if isinstance(it, Ref) else torch.empty(it, dtype=torch.uint8, device="cpu")
            for index, it in enumerate(recipe.bases[1:], 1)
        }
        for call in recipe.calls:
            with blaming(call.origin):
                invoke(call, bases, {})
    return bases[0]
