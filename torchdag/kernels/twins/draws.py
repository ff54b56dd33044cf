"""The twin of the counter-based random draws."""

from __future__ import annotations

import torch
from torch import Tensor

from torchdag.kernels.twins.arguments import check, check_contiguous

# The hash of csrc/common/uniform_hash.h. torch has no unsigned arithmetic, but int64 products wrap to the same bits.
_LOW_32 = 2**32 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _fold64(bits: Tensor, shift: int) -> Tensor:
    return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))


def _mix64(bits: Tensor) -> Tensor:
    bits = _fold64(bits, 30) * _signed(0xBF58476D1CE4E5B9)
    bits = _fold64(bits, 27) * _signed(0x94D049BB133111EB)
    return _fold64(bits, 31)


def _mix32(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32
    return bits ^ (bits >> 16)


def uniform(key: Tensor, stream: int, out: Tensor) -> None:
    """Fills ``out`` with draws in [0, 1), bit for bit those of the native kernels."""
    check("uniform: key", key, torch.int64, out.device)
    check_contiguous("uniform: out", out, torch.float32, out.device, out.shape)
    stream_seed = _mix64(_mix64(key.reshape(1) + _signed(_GOLDEN)) + _signed(stream * _GOLDEN))
    for block, draws in enumerate(out.view(-1).split(2**32)):
        seed = _mix64(stream_seed + _signed(block * _GOLDEN))
        positions = torch.arange(len(draws), device=out.device)
        bits = _mix32(_mix32(positions ^ seed) + (seed >> 32))
        draws.copy_(bits >> 8).mul_(2.0**-24)
