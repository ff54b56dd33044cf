"""The twin of the solvers' update, with each rule's step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdag.kernels.twins.arguments import check, check_contiguous, math_dtype_of, require


class _Settings(NamedTuple):
    rate: Tensor
    momentum: float
    momentum2: float
    delta: Tensor | float


def _sgd_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    (velocity,) = history
    return velocity.mul_(settings.momentum).add_(settings.rate * gradient)


def _nesterov_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    return settings.momentum * _sgd_step(gradient, history, settings) + settings.rate * gradient


def _adagrad_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    (squares,) = history
    return settings.rate * gradient / (squares.addcmul_(gradient, gradient).sqrt() + settings.delta)


def _rmsprop_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    (mean_square,) = history
    mean_square.mul_(settings.momentum2).addcmul_(gradient, gradient, value=1 - settings.momentum2)
    return settings.rate * gradient / (mean_square.sqrt() + settings.delta)


def _adadelta_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    mean_square, mean_square_step = history
    mean_square.mul_(settings.momentum).addcmul_(gradient, gradient, value=1 - settings.momentum)
    step = gradient * ((mean_square_step + settings.delta) / (mean_square + settings.delta)).sqrt()
    mean_square_step.mul_(settings.momentum).addcmul_(step, step, value=1 - settings.momentum)
    return settings.rate * step


def _adam_step(gradient: Tensor, history: Sequence[Tensor], settings: _Settings) -> Tensor:
    mean, mean_square = history
    mean.mul_(settings.momentum).add_(gradient, alpha=1 - settings.momentum)
    mean_square.mul_(settings.momentum2).addcmul_(gradient, gradient, value=1 - settings.momentum2)
    return settings.rate * mean / (mean_square.sqrt() + settings.delta)


def _count_step(steps: Tensor, settings: _Settings) -> _Settings:
    """Counts one of AdamW's updates of a parameter, and folds the bias corrections into its settings."""
    step = steps.add_(1).reshape(())
    correction, root_correction2 = (
        1 - torch.pow(settings.momentum, step),
        (1 - torch.pow(settings.momentum2, step)).sqrt(),
    )
    return settings._replace(
        rate=settings.rate * root_correction2 / correction, delta=settings.delta * root_correction2
    )


# For each rule: its history tensors per parameter, and the function that advances them and gives the step.
_RULES: dict[str, tuple[int, Callable[[Tensor, Sequence[Tensor], _Settings], Tensor]]] = {
    "SGD": (1, _sgd_step),
    "Nesterov": (1, _nesterov_step),
    "AdaGrad": (1, _adagrad_step),
    "RMSProp": (1, _rmsprop_step),
    "AdaDelta": (2, _adadelta_step),
    "Adam": (2, _adam_step),
    "AdamW": (2, _adam_step),
}


def update(
    rule: str,
    data: Sequence[Tensor],
    diffs: Sequence[Tensor],
    history: Sequence[Tensor],
    lr_mults: Sequence[float],
    decays: Sequence[float],
    rate: Tensor,
    diff_scale: Tensor | None,
    momentum: float,
    momentum2: float,
    delta: float,
    l1: bool,
    masters: Sequence[Tensor],
    failed: Tensor | None = None,
) -> None:
    """Applies one of the update rules to every parameter, then zeroes its diff.

    ``history`` holds every parameter's first slot, then every second slot. For the half types, it and the diffs are
    float32, and so are the ``masters``: the data before it was rounded. A master counts where it still rounds to the
    data, which may have been changed since.
    ``rate`` is a float64 tensor, so that a replayed call sees the current one; for Adam it includes the bias
    correction. RMSProp takes its ``rms_decay`` as ``momentum2``. AdamW has a third slot, a float64 number that
    counts the parameter's updates, and makes its own corrections from that.
    On a GPU, ``failed`` is the first number of a record of ``flag_indices``. If it is set, only the diffs change.
    """
    require(rule in _RULES, f'update: unknown rule "{rule}"')
    slots, step = _RULES[rule]
    count = len(data)
    require(
        len(diffs) == len(lr_mults) == len(decays) == count, "update: data, diffs, lr_mults and decays differ in length"
    )
    needed = (slots + (rule == "AdamW")) * count
    require(len(history) == needed, f"update: {rule} needs {needed} history tensors, got {len(history)}")
    history, step_counts = history[: slots * count], history[slots * count :]
    if not data:
        return
    dtype, device = data[0].dtype, data[0].device
    math_dtype = math_dtype_of("update: data", data[0])
    for steps in step_counts:
        check("update: a count of steps", steps, torch.float64, device)
    check("update: rate", rate, torch.float64, device)
    if failed is not None:
        check("update: failed", failed, torch.int64, device)
    if diff_scale is not None:
        check("update: diff_scale", diff_scale, math_dtype, device)
    master_count = 0 if dtype == math_dtype else count
    require(len(masters) == master_count, f"update: the data needs {master_count} masters, got {len(masters)}")
    for index, values in enumerate(data):
        check_contiguous("update: data", values, dtype, device, values.shape)
        check_contiguous("update: a diff", diffs[index], math_dtype, device, values.shape)
        if masters:
            check_contiguous("update: a master", masters[index], math_dtype, device, values.shape)
        for slot in history[index::count]:
            check_contiguous("update: a history tensor", slot, math_dtype, device, values.shape)

    has_failed = None if failed is None else failed.reshape(()) != 0
    for index, (values, gradient) in enumerate(zip(data, diffs, strict=True)):
        changed = [values, *history[index::count], *step_counts[index::count], *masters[index::count]]
        before = [] if has_failed is None else [tensor.clone() for tensor in changed]
        if diff_scale is not None:
            gradient *= diff_scale.reshape(())
        start = masters[index].where(masters[index].to(dtype) == values, values) if masters else values
        pull = start.sign() if l1 else start
        settings = _Settings(rate.reshape(()) * lr_mults[index], momentum, momentum2, delta)
        if rule == "AdamW":
            start = start - (settings.rate * decays[index]) * pull.to(math_dtype)
            settings = _count_step(step_counts[index], settings)
        elif decays[index]:
            gradient.add_(pull, alpha=decays[index])
        result = start - step(gradient, history[index::count], settings)
        values.copy_(result)
        if masters:
            masters[index].copy_(result)
        gradient.zero_()
        if has_failed is not None:
            for tensor, old in zip(changed, before, strict=True):
                torch.where(has_failed, old, tensor, out=tensor)
