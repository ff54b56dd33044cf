"""The twins of the matrix product and of the convolutions that are made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def gemm(
    a: Tensor,
    b: Tensor,
    start: Tensor | None,
    flipped: int,
    out: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    slope: Tensor | None = None,
    low: float | None = None,
    high: float | None = None,
    depthwise: bool = False,
) -> None:
    """Overwrites ``out``, which may be ``start``, with ``a @ b * scale + shift + start``.

    Results up to 0 are then multiplied by ``slope``, and all are clamped from ``low`` to ``high``.

    ``a`` is (groups, rows..., depth...), and its last ``flipped`` depth axes run backwards. With ``depthwise`` it has a
    last axis more, which gives each column its own ``a``. ``b`` is (groups, depth..., columns) or, packed, (groups,
    panels, depth..., a panel's columns). ``start`` and ``out`` are (groups, rows..., columns), and the others (groups,
    columns).
    """
    depth_end = a.dim() - depthwise
    if b.dim() == depth_end - out.dim() + 4:
        b = b.movedim(1, -2).flatten(-2)[..., : out.shape[-1]]
    rows = a.flip(list(range(depth_end - flipped, depth_end))).flatten(out.dim() - 1, depth_end - 1)
    rows = rows.flatten(1, out.dim() - 2)
    result = torch.einsum("grkc,gkc->grc" if depthwise else "grk,gkc->grc", rows, b.flatten(1, -2))
    if scale is not None:
        result = result * scale[:, None]
    if shift is not None:
        result = result + shift[:, None]
    if start is not None:
        result = result + start.flatten(1, -2)
    if slope is not None:
        result = result.where(result > 0, result * slope[:, None])
    result = result.clamp(-math.inf if low is None else low, math.inf if high is None else high)
    out.copy_(result.view(out.shape))


def winograd(filters: Tensor, *product: Any) -> None:
    """``gemm`` for the 3x3 windows of a blob, which the kernel speeds up with what ``winograd_filters`` made of b."""
    gemm(*product)


def winograd_filters(b: Tensor, flipped: bool, out: Tensor) -> None:
    """From (1, inputs, 3, 3, columns) to the filters' values at 6x6 points: (panels, 36, inputs, a panel's columns)."""
    points = [0, 0.625, -0.625, 1.5, -1.5]  # as in csrc/cpu/winograd.cpp, followed by infinity
    scales = [math.prod(point - other for other in points if other != point) for point in points]
    rows = [[point**power / scale for power in range(3)] for point, scale in zip(points, scales, strict=True)]
    powers, (panels, _, inputs, width) = b.new_tensor([*rows, [0, 0, 1]]), out.shape
    values = torch.einsum("py,qx,iyxc->pqic", powers, powers, b[0].flip(1, 2) if flipped else b[0])
    values = torch.nn.functional.pad(values, (0, panels * width - b.shape[-1]))
    out.copy_(values.reshape(36, inputs, panels, width).movedim(2, 0))


def mend_convolution_diff(
    top_diff: Tensor, weight: Tensor, stride: Sequence[int], pad: Sequence[int], dilation: Sequence[int], diff: Tensor
) -> None:
    """Has torch compute a convolution's bottom diff again if a weight is not finite.

    Our product pads the top's diff with zeros, and such a weight makes NaN of those.
    """
    if not weight.isfinite().all():
        window = stride, pad, dilation, False, [0] * len(pad), diff.shape[1] // weight.shape[1]
        diff.copy_(torch.ops.aten.convolution_backward(top_diff, diff, weight, None, *window, [True, False, False])[0])
