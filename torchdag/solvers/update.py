"""The ops of a solver's update, and the tensors that they keep between iterations."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.errors import DefinitionError
from torchdag.graph.parameters import Parameter
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.params import Binding
from torchdag.scope import ParamBlock, Scope, plain_tensors
from torchdag.solvers.optimizers import Optimizer

RATE = "rate()"  # a tensor, since a number would freeze into the plan
DIFF_SCALE = "diff_scale()"


def history(parameter: Parameter, index: int) -> str:
    return f"history({parameter.slot[0]}, {parameter.slot[1]}, {index})"


class SolverState(dict[str, Tensor]):
    """The rate and the history, by the names that ops use. Other names are the parameters'."""

    def __init__(self, binding: Binding, scope: Scope, optimizer: Optimizer) -> None:
        self.binding = binding
        self.parameters = _distinct(binding)
        learned = [parameter for parameter in self.parameters if parameter.lr_mult]
        for device, group in _by_device([binding[names.param(item.slot)] for item in learned]).items():
            slots = [(learned[position], index) for index in range(optimizer._history_size) for position in group]
            block = ParamBlock([parameter.shape for parameter, _ in slots], device, scope.dtype, wide=True)
            for (parameter, index), blob in zip(slots, block.blobs(), strict=True):
                self[history(parameter, index)] = blob.within(block.data)
        self._history = list(self.values())
        with plain_tensors():
            self[RATE] = torch.zeros(1, dtype=torch.float64, device="cpu")
        self.rate = self[RATE].numpy()

    def tensors(self) -> list[Tensor]:
        """The parameters and their history."""
        return [*(self[names.param(parameter.slot)] for parameter in self.parameters), *self._history]

    def __missing__(self, name: str) -> Tensor:
        self[name] = tensor = self.binding[name]
        return tensor


def _distinct(binding: Binding) -> list[Parameter]:
    """Nets may share a parameter, which is updated once."""
    first: dict[tuple[ParamBlock, int], Parameter] = {}
    for parameter, blob in binding.blobs.items():
        other = first.setdefault((blob.block, blob.offset), parameter)
        if not other.lr_mult:
            first[blob.block, blob.offset] = parameter  # one net may leave to another what it does not train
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


def diff_names(parameters: Sequence[Parameter]) -> tuple[str, ...]:
    return tuple(names.diff(names.param(parameter.slot)) for parameter in parameters)


def zero_op(parameters: Sequence[Parameter]) -> Op:
    def zero(setting: Setting, *diffs: Tensor) -> list[Tensor]:
        for diff in diffs:
            diff.zero_()
        return []

    return Op("update", "zero_diffs", "Zero", zero, updates=diff_names(parameters))


def update_ops(optimizer: Optimizer, learned: Sequence[Parameter], iter_size: int, clip: float | None) -> list[Op]:
    """As in Caffe: clip the summed diffs, divide them by `iter_size`, decay, apply. The diffs end as zeros."""
    count, scaled = len(learned), clip is not None or iter_size > 1

    def scale(setting: Setting, *diffs: Tensor) -> list[Tensor]:
        dtype = wide_dtype(setting.dtype)
        if clip is None:
            return [torch.full((1,), 1 / iter_size, dtype=dtype, device=setting.device)]
        norms = torch.stack([torch.linalg.vector_norm(diff, dtype=dtype).to(setting.device) for diff in diffs])
        return [(clip / iter_size / torch.linalg.vector_norm(norms).clamp(min=clip)).reshape(1)]

    def apply(setting: Setting, rate: Tensor, *rest: Tensor) -> list[Tensor]:
        diff_scale, state = (rest[0], rest[1:]) if scaled else (None, rest)
        for device, group in _by_device(state[:count]).items():
            data, diffs, *slots = (
                [state[start + position] for position in group] for start in range(0, len(state), count)
            )
            torch.ops.torchdag.update(
                type(optimizer).__name__,
                data,
                diffs,
                [tensor for slot in slots for tensor in slot],
                [learned[position].lr_mult for position in group],
                [learned[position].decay_mult * optimizer.weight_decay for position in group],
                rate,
                None if diff_scale is None else diff_scale.to(device),
                *optimizer._coefficients(),
                optimizer.regularization_type == "L1",
            )
        return []

    if not learned:
        return []
    state = (
        *(names.param(parameter.slot) for parameter in learned),
        *diff_names(learned),
        *(history(parameter, index) for index in range(optimizer._history_size) for parameter in learned),
    )
    update = Op("update", "update", type(optimizer).__name__, apply, (RATE, *[DIFF_SCALE] * scaled), updates=state)
    if not scaled:
        return [update]
    return [Op("update", "scale_diffs", "Clip", scale, diff_names(learned) if clip else (), (DIFF_SCALE,)), update]
