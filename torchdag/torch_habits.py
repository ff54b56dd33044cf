"""What to tell someone who writes what works in torch: each message names our equivalent."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchdag.errors import DefinitionError

_MOVE = "Its scope has the device and the dtype: use torchdag.Scope(device, dtype), or scope.copy(device, dtype)."
_PARAMETERS = "Use net.params(scope) or net.state_dict(scope). A Solver finds them by itself."
_MODULE_METHODS = {
    "eval": 'A net never changes: net.with_state(phase="test") gives one that runs on the same scope.',
    "train": 'A net never changes: net.with_state(phase="train") gives one that runs on the same scope.',
    "training": 'Read net.phase, which is "train" or "test".',
    "zero_grad": "Use net.zero_diffs(scope). A solver's step and update do that by themselves.",
    "requires_grad_": "Use scope.freeze(layer) and scope.unfreeze(layer).",
    **dict.fromkeys(("parameters", "named_parameters", "buffers", "named_buffers"), _PARAMETERS),
    **dict.fromkeys(("modules", "named_modules", "children", "named_children"), "Use net.layers."),
    **dict.fromkeys(("to", "cuda", "cpu", "float", "double", "half", "bfloat16"), _MOVE),
}

_AS_IN_TORCH = "For torch's own Adam, use torchdag.AdamW(lr, betas, eps, weight_decay=0)."
_NO_PARAMETERS = "A Solver finds them in its net and scope, as in torchdag.Solver(net, scope, torchdag.AdamW(lr=1e-3))."
_OPTIMIZER_ARGUMENTS = {
    "params": f"{_NO_PARAMETERS} For a group's own rate or decay, give its layers a ParamSpec(lr_mult, decay_mult).",
    "betas": f"In torchdag.Adam they are momentum and momentum2. {_AS_IN_TORCH}",
    "eps": f"In Caffe's optimizers it is delta, if they have one. {_AS_IN_TORCH}",
    "alpha": "In torchdag.RMSProp it is rms_decay.",
    "rho": "In torchdag.AdaDelta it is momentum.",
    "nesterov": "Use torchdag.Nesterov(lr, momentum).",
    "lr_decay": "Use schedule=torchdag.schedules.Inv(gamma=lr_decay, power=1).",
    "maximize": "Give the loss a negative loss_weight.",
    "decoupled_weight_decay": "Use torchdag.AdamW.",
    **dict.fromkeys(("foreach", "fused", "capturable"), "Leave it out: the update is always one fused kernel."),
    **dict.fromkeys(
        ("amsgrad", "dampening", "centered", "differentiable", "initial_accumulator_value"),
        "If you need it, train torchdag.as_module(net, scope) with torch's optimizer.",
    ),
}


def no_such_attribute(net: object, name: str) -> AttributeError:
    message = f"{type(net).__name__!r} object has no attribute {name!r}"
    return AttributeError(f"{message}. {_MODULE_METHODS[name]}" if name in _MODULE_METHODS else message)


def check_optimizer_arguments(
    optimizer: str, known: Collection[str], values: Sequence[Any], named: Mapping[str, Any]
) -> None:
    if values and isinstance(values[0], Iterator | list | tuple | Mapping):
        raise DefinitionError(f"{optimizer} takes no parameters: its first argument is lr. {_NO_PARAMETERS}")
    for name in named:
        if name in _OPTIMIZER_ARGUMENTS and name not in known:
            raise DefinitionError(
                f'{optimizer} has no setting "{name}", only {", ".join(known)}. {_OPTIMIZER_ARGUMENTS[name]}'
            )


def check_solver_arguments(net: object, *others: object) -> None:
    if isinstance(net, torch.nn.Module):
        raise DefinitionError(
            "A Solver takes a Net, not a torch module. Make one with net, scope = torchdag.from_torch(model, *inputs)."
        )
    for other in others:
        if isinstance(other, torch.optim.Optimizer):
            raise DefinitionError(
                f"A Solver takes one of our optimizers, such as torchdag.AdamW(lr=1e-3) or torchdag.SGD(lr=0.01), not "
                f"torch's {type(other).__name__}. To keep that one, train torchdag.as_module(net, scope) with it."
            )
