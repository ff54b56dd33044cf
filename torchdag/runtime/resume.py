"""Run ops that take up where an earlier run left off. Its values pass through the new plan, which keeps them too."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from torch import Tensor

from torchdag.layers.definition import NetDef
from torchdag.runtime.ops.op import flatten
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.plan import Result
from torchdag.runtime.plan.record import Request
from torchdag.runtime.plan.stages import new_plan
from torchdag.scope import Scope


def resume(
    request: Request, key: Hashable, scope: Scope, stored: Mapping[str, Tensor], plans: PlanCache, net: NetDef
) -> tuple[dict[str, Tensor], Result]:
    """`key` tells the request's ops apart from others."""
    tensors, signature = flatten(request.feeds)
    key = (key, request.frozen, *request.returns.items(), *signature)
    plan = plans.get(key) or plans.add(key, new_plan(request, scope, stored, net, plans))
    return plan.run(scope, tensors, stored)
