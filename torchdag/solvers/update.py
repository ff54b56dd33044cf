"""The ops of a solver's update, and the tensors that they keep between iterations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchdag.blobs import ParamBlock, is_half
from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError
from torchdag.graph.parameters import Parameter
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.params import Binding, Stored
from torchdag.runtime.refs import Ref
from torchdag.runtime.state import ScopeState
from torchdag.solvers.optimizers import Optimizer, coefficients, counts_steps, history_size

DIFF_SCALE = Ref("diff_scale")


class SolverState(Stored):
    """A binding's parameters and diffs, and beside them the rate and the optimizer's history."""

    def __init__(self, binding: Binding, scope: ScopeState, optimizer: Optimizer | None) -> None:
        self.binding, self.parameters = binding, _distinct(binding)
        self.placement, self.half_spans = binding.placement, binding.half_spans
        self.history: dict[Ref, Tensor] = {}
        learned = [parameter for parameter in self.parameters if parameter.lr_mult]
        self._masters = master_refs(learned) if is_half(scope.dtype) else ()
        count = 0 if optimizer is None else history_size(optimizer)
        for device, group in _by_device([binding[refs.param(item.slot)] for item in learned]).items():
            slots = [(learned[position], index) for index in range(count) for position in group]
            block = ParamBlock([parameter.shape for parameter, _ in slots], device, scope.dtype, wide=True)
            for (parameter, index), blob in zip(slots, block.blobs(), strict=True):
                self.history[refs.history(parameter.slot, index)] = blob.data
        with plain_tensors():
            own = {ref: torch.zeros(1, dtype=torch.float64, device=scope.device) for ref in (refs.RATE, refs.ITERATION)}
            self.gradient_norm = torch.zeros((), dtype=wide_dtype(scope.dtype), device=scope.device)
            # How often each parameter has been updated, if the optimizer counts that.
            self._steps = {
                refs.history(item.slot, count): binding.blobs[item].block.data.new_zeros((), dtype=torch.float64)
                for item in (learned if counts_steps(optimizer) else [])
            }
        self._own = self.history | own | self._steps | {refs.GRADIENT_NORM: self.gradient_norm}
        self._rate = own[refs.RATE].numpy() if scope.device.type == "cpu" else None  # quicker to set than a tensor

    def set_rate(self, rate: float) -> None:
        if self._rate is not None:
            self._rate[0] = rate
        else:
            self._own[refs.RATE].fill_(rate)  # The number travels with a launch, so nothing waits.

    @property
    def steps(self) -> list[float]:
        """The counts of updates, in the order of the parameters. Empty unless the optimizer keeps them."""
        return [steps.item() for steps in self._steps.values()]

    @steps.setter
    def steps(self, counts: Sequence[float]) -> None:
        for steps, count in zip(self._steps.values(), counts, strict=True):
            steps.fill_(count)

    @property
    def counted(self) -> int:
        """How many such counts there are."""
        return len(self._steps)

    def __getitem__(self, ref: Ref) -> Tensor:
        return self._own[ref] if ref in self._own else self.binding[ref]

    def for_plan(self, ref: Ref) -> Tensor:
        return self._own[ref] if ref in self._own else self.binding.for_plan(ref)

    def touch(self) -> None:
        self.binding.touch()

    def for_user(self, ref: Ref) -> Tensor:
        return self._own[ref] if ref in self._own else self.binding.for_user(ref)

    def tensors(self) -> list[Tensor]:
        """The parameters, their masters and their history."""
        params = [refs.param(parameter.slot) for parameter in self.parameters]
        return [self[ref] for ref in (*params, *self._masters, *self.history)]


def _distinct(binding: Binding) -> list[Parameter]:
    """The binding's parameters, with one that several nets share listed once, so that it is updated once."""
    first: dict[tuple[ParamBlock, int], Parameter] = {}
    for parameter, blob in binding.blobs.items():
        other = first.setdefault(blob.place, parameter)
        if not other.lr_mult:
            first[blob.place] = parameter  # one net may leave to another what it does not train
        elif parameter.lr_mult and (other.lr_mult, other.decay_mult) != (parameter.lr_mult, parameter.decay_mult):
            raise DefinitionError(
                f'The nets share the parameters of layer "{parameter.slot[0]}", but give them different lr_mult or '
                "decay_mult values. Make them agree, or use a solver for each net."
            )
    return list(first.values())


def _by_device(tensors: Sequence[Tensor]) -> dict[torch.device, list[int]]:
    groups: dict[torch.device, list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault(tensor.device, []).append(position)
    return groups


def diff_refs(parameters: Sequence[Parameter]) -> tuple[Ref, ...]:
    return tuple(refs.param_diff(parameter.slot) for parameter in parameters)


def master_refs(parameters: Sequence[Parameter]) -> tuple[Ref, ...]:
    return tuple(refs.master(parameter.slot) for parameter in parameters)


def history_refs(optimizer: Optimizer, parameters: Sequence[Parameter]) -> tuple[Ref, ...]:
    """In the kernel's order: each parameter's first tensor, then each one's second, and last any counts of steps."""
    count = history_size(optimizer) + counts_steps(optimizer)
    return tuple(refs.history(parameter.slot, index) for index in range(count) for parameter in parameters)


def zero_op(parameters: Sequence[Parameter]) -> Op:
    def zero(setting: Setting, *diffs: Tensor) -> list[Tensor]:
        for diff in diffs:
            diff.zero_()
        return []

    return Op("update", "zero_diffs", "Zero", zero, updates=diff_refs(parameters))


def update_ops(
    optimizer: Optimizer,
    learned: Sequence[Parameter],
    iter_size: int,
    clip: float | None,
    ranks: int = 1,
    *,
    half: bool,
    heeds_flag: bool = False,
) -> list[Op]:
    """As in Caffe: clip the summed diffs, divide them by `iter_size`, decay, apply. The diffs end as zeros.

    For a scope in a `half` type, the parameters' masters are updated too. With `heeds_flag`, no update is made
    while the scope's error flag is set, and the device counts those that are made.
    """
    # The ranks' diffs come summed, and it is their mean that is clipped.
    batches, limit = iter_size * ranks, math.inf if clip is None else clip * ranks
    count, scaled = len(learned), clip is not None or batches > 1
    optimizer = replace(optimizer, schedule=None)  # plans outlive the solver, and a user's function may hold anything

    def average(setting: Setting) -> list[Tensor]:
        return [torch.full((1,), 1 / batches, dtype=wide_dtype(setting.dtype), device=setting.device)]

    def clip_and_average(setting: Setting, *tensors: Tensor) -> list[Tensor]:
        *diffs, gradient_norm = tensors
        norms = [torch.linalg.vector_norm(diff, dtype=gradient_norm.dtype).to(setting.device) for diff in diffs]
        norm = torch.linalg.vector_norm(torch.stack(norms))
        gradient_norm.copy_(norm if ranks == 1 else norm / ranks)
        return average(setting) if limit == math.inf else [(limit / batches / norm.clamp(min=limit)).reshape(1)]

    def apply(setting: Setting, rate: Tensor, *rest: Tensor) -> list[Tensor]:
        failed, rest = (rest[0][:1], rest[1:]) if heeds_flag else (None, rest)
        diff_scale, state = (rest[0], rest[1:]) if scaled else (None, rest)
        for device, group in _by_device(state[:count]).items():
            data, diffs, *slots = (
                [state[start + position] for position in group] for start in range(0, len(state), count)
            )
            masters = slots.pop() if half else []
            torch.ops.torchdag.update(
                type(optimizer).__name__,
                data,
                diffs,
                [tensor for slot in slots for tensor in slot],
                [learned[position].lr_mult for position in group],
                [learned[position].decay_mult * optimizer.weight_decay for position in group],
                rate.to(device),
                None if diff_scale is None else diff_scale.to(device),
                *coefficients(optimizer),
                optimizer.regularization_type == "L1",
                masters,
                failed,
            )
        return []

    counting = [Op("update", "count", "Count", _count, (refs.ERROR_RECORD,), updates=(refs.ITERATION,))]
    if not learned:
        return counting if heeds_flag else []
    state = (
        *(refs.param(parameter.slot) for parameter in learned),
        *diff_refs(learned),
        *history_refs(optimizer, learned),
        *(master_refs(learned) if half else ()),
    )
    reads = [refs.RATE]
    if heeds_flag:
        reads.append(refs.ERROR_RECORD)
    if scaled:
        reads.append(DIFF_SCALE)
    ops = [Op("update", "update", type(optimizer).__name__, apply, tuple(reads), updates=state)]
    if clip is not None:
        diffs, norm = diff_refs(learned), (refs.GRADIENT_NORM,)
        ops.insert(0, Op("update", "scale_diffs", "Clip", clip_and_average, diffs, (DIFF_SCALE,), norm))
    elif scaled:
        ops.insert(0, Op("update", "scale_diffs", "Clip", average, writes=(DIFF_SCALE,)))
    return ops + counting if heeds_flag else ops


def _count(setting: Setting, error_record: Tensor, iteration: Tensor) -> list[Tensor]:
    has_failed = error_record.view(torch.bool)[:1]
    iteration.copy_(torch.where(has_failed, iteration, iteration + 1))
    return []
