"""Run ops that take up where an earlier run left off. Its values pass through the new plan, which keeps them too."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from torchdag.layers.definition import NetDef
from torchdag.runtime.cache import PlanCache
from torchdag.runtime.op import Saved
from torchdag.runtime.plan import Plan, Result
from torchdag.runtime.request import Request
from torchdag.scope import Scope


def resume(
    request: Request, key: Hashable, scope: Scope, stored: Mapping[str, Tensor], plans: PlanCache, net: NetDef
) -> tuple[dict[str, Tensor], Result]:
    """`key` tells the request's ops apart from others."""
    tensors: list[Tensor] = []
    signature: list[Any] = [key, request.frozen, *request.returns.items()]
    for name, value in request.feeds.items():
        parts = value.tensors if isinstance(value, Saved) else [value]
        tensors += [part for part in parts if part is not None]
        signature += (
            name,
            *(part is not None and (part.shape, part.stride(), part.dtype, part.device) for part in parts),
        )
        signature += (*value.bottom_shapes, *value.top_shapes) if isinstance(value, Saved) else ()
    plan = plans.get(tuple(signature)) or plans.add(tuple(signature), Plan(request, scope, stored, net))
    return plan.run(scope, tensors, stored)
