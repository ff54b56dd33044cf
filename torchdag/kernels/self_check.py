"""Holds each CUDA kernel to its twin once in a process, before anything counts on it.

GPUs, drivers and compilers come in more combinations than can be tested, and torch's own kernels are a safe fallback.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchdag.dense import plain_tensors
from torchdag.kernels import twins
from torchdag.kernels.formulas import NUMBERS

_SIZE = 1027  # more than a block, and no multiple of a vector

# Takes the ops and a device, and gives the tensors that the op has written.
_Case = Callable[[Any, torch.device], list[Tensor]]


def check_library(device: torch.device) -> None:
    """Raises RuntimeError if a kernel of the CUDA library is wrong."""
    for case in _split_backward, _update, _flag_indices, _uniform:
        _compare(case, device)


def check_generated(device: torch.device) -> None:
    """Raises OSError or RuntimeError if a fused kernel cannot be compiled or launched, or is wrong."""
    _compare(_fused, device)


def _compare(case: _Case, device: torch.device) -> None:
    with _disable_current_modes(), plain_tensors():
        for ours, expected in zip(case(torch.ops.torchdag, device), case(twins, torch.device("cpu")), strict=True):
            if not torch.allclose(ours.cpu().double(), expected.double(), rtol=1e-4, atol=1e-5):
                raise RuntimeError(f"the kernel {case.__name__[1:]} gave other results than its twin")


def _rows(count: int, device: torch.device) -> list[Tensor]:
    """Exact numbers, the same for both sides. The first call of a function such as sin is not always accurate."""
    values = (torch.arange(count * _SIZE, dtype=torch.float32, device="cpu") * 37 % 101 - 50) / 32
    return [row.to(device, copy=True) for row in values.view(count, _SIZE)]


def _split_backward(ops: Any, device: torch.device) -> list[Tensor]:
    *tops, bottom = _rows(4, device)
    ops.split_backward(tops, bottom)
    return [bottom]


def _update(ops: Any, device: torch.device) -> list[Tensor]:
    data, diff, mean, square = _rows(4, device)
    rate, steps = (torch.full((1,), value, dtype=torch.float64, device=device) for value in (0.1, 2))
    history = [mean, square.abs_(), steps]
    ops.update("AdamW", [data], [diff], history, [2.0], [0.1], rate, None, 0.9, 0.99, 1e-3, False, [])
    return [data, diff, *history]


def _flag_indices(ops: Any, device: torch.device) -> list[Tensor]:
    labels = torch.arange(_SIZE, device=device)  # the last is out of range
    out, record = torch.empty_like(labels), labels.new_zeros(4)
    notice = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    ops.flag_indices(labels, _SIZE - 1, False, 3, -1, 7, out, record, notice)
    return [out, record, notice]  # reading the first waits for the last


def _uniform(ops: Any, device: torch.device) -> list[Tensor]:
    (out,) = _rows(1, device)
    ops.uniform(torch.full((1,), 5, dtype=torch.int64, device=device), 3, out)
    return [out]


def _fused(ops: Any, device: torch.device) -> list[Tensor]:
    first, second, out = (row.view(13, 79) for row in _rows(3, device))
    code = [NUMBERS["mul_add"], 4, 0, 3, 1, NUMBERS["tanh"], 2, 4, 4, 4]  # out = tanh(first * 0.5 + second)
    ops.fused(code, [0.5], [first, second[:1].expand(13, 79)], [out], [])
    return [out]
