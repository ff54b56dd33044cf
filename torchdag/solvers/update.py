"""The ops of a solver's update, and the tensors that they keep between iterations."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.errors import DefinitionError
from torchdag.graph.parameters import Parameter
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import op as names
from torchdag.runtime.op import Op, Setting
from torchdag.runtime.params import Binding
from torchdag.scope import ParamBlock, Scope, plain_tensors
from torchdag.solvers.rules import UpdateRule

RATE = "rate()"  # a tensor, since a number would freeze into the plan
DIFF_SCALE = "diff_scale()"


def history(parameter: Parameter, index: int) -> str:
    return f"history({parameter.slot[0]}, {parameter.slot[1]}, {index})"


class SolverState(dict[str, Tensor]):
    """The rate and the history, by the names that ops use. Other names are the parameters'."""

    def __init__(self, binding: Binding, scope: Scope, rule: UpdateRule) -> None:
        self.binding = binding
        self.parameters = _distinct(binding)
        learned = [parameter for parameter in self.parameters if parameter.lr_mult]
        slots = [(parameter, index) for index in range(rule.history_size) for parameter in learned]
        block = ParamBlock([parameter.shape for parameter, _ in slots], scope.device, wide_dtype(scope.dtype))
        for (parameter, index), blob in zip(slots, block.blobs(), strict=True):
            self[history(parameter, index)] = blob.within(block.data)
        with plain_tensors():
            self[RATE] = torch.zeros(1, dtype=torch.float64, device="cpu")
        self.rate = self[RATE].numpy()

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


def diff_names(parameters: Sequence[Parameter]) -> tuple[str, ...]:
    return tuple(names.diff(names.param(parameter.slot)) for parameter in parameters)


def zero_op(parameters: Sequence[Parameter]) -> Op:
    def zero(setting: Setting, *diffs: Tensor) -> list[Tensor]:
        for diff in diffs:
            diff.zero_()
        return []

    return Op("update", "zero_diffs", "Zero", zero, updates=diff_names(parameters))


def update_ops(rule: UpdateRule, learned: Sequence[Parameter], iter_size: int, clip: float | None) -> list[Op]:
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
        torch.ops.torchdag.update(
            type(rule).__name__,
            state[:count],
            state[count : 2 * count],
            state[2 * count :],
            [parameter.lr_mult for parameter in learned],
            [parameter.decay_mult * getattr(rule, "weight_decay") for parameter in learned],  # noqa: B009
            rate,
            diff_scale,
            *(float(getattr(rule, name, 0)) for name in ("momentum", "momentum2", "delta")),
        )
        return []

    if not learned:
        return []
    state = (
        *(names.param(parameter.slot) for parameter in learned),
        *diff_names(learned),
        *(history(parameter, index) for index in range(rule.history_size) for parameter in learned),
    )
    update = Op("update", "update", type(rule).__name__, apply, (RATE, *[DIFF_SCALE] * scaled), updates=state)
    if not scaled:
        return [update]
    return [Op("update", "scale_diffs", "Clip", scale, diff_names(learned) if clip else (), (DIFF_SCALE,)), update]
