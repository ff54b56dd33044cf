"""Epilogues, packed weights, depthwise products and Winograd's kernel, at odd sizes against float64."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from torchdag.kernels import twins
from torchdag.kernels.panels import panel_width

STAGES = ("scale", "shift", "start", "slope", "low", "high")
ENDINGS = [(), STAGES, *((stage,) for stage in STAGES)]


@pytest.fixture
def device():
    """These have no kernels for a GPU."""
    return "cpu"


def among_nans(randn, *shape):
    """A read of anything beside the tensor shows in the result."""
    inside = torch.full([size + 2 for size in shape], math.nan)[(slice(1, -1),) * len(shape)]
    return inside.copy_(randn(*shape))


def assert_computes(randn, call, sums, stages, tolerance):
    """`call(start, out, scale, shift, slope, low, high)` makes the float64 `sums`, and writes nothing beside `out`."""
    given = {name: among_nans(randn, sums.shape[0], sums.shape[-1]) for name in ("scale", "shift", "slope")}
    given |= {"start": among_nans(randn, *sums.shape), "low": -0.5, "high": 2.0}
    scale, shift, start, slope, low, high = (given[name] if name in stages else None for name in STAGES)

    def spread(numbers, neutral):
        return neutral if numbers is None else numbers[(slice(None), *[None] * (sums.dim() - 2))]

    result = sums * spread(scale, 1) + spread(shift, 0) + (0 if start is None else start)
    result = result.where(result > 0, result * spread(slope, 1)).clamp(low or -math.inf, high or math.inf)
    page, inside = randn(*(size + 2 for size in sums.shape)), (slice(1, -1),) * sums.dim()
    wanted = page.double()
    wanted[inside] = result
    call(start, page[inside], scale, shift, slope, low, high)
    assert_close(page.double(), wanted, rtol=0, atol=tolerance, equal_nan=True)


def packed(b):
    width = panel_width(b.shape[-1])
    return F.pad(b, (0, -b.shape[-1] % width)).unflatten(-1, (-1, width)).movedim(-2, 1).contiguous()


@pytest.mark.parametrize(
    ("groups", "rows", "depth", "columns"),
    [(1, 1, 1, 1), (2, 3, 40, 21), (3, 7, 5, 16), (1, 215, 33, 145), (2, 13, 2100, 70), (1, 50, 300, 531)],
)
@pytest.mark.parametrize("layout", ["rows", "columns", "packed"])
def test_each_stage_of_an_epilogue(ops, randn, groups, rows, depth, columns, layout):
    a, b = among_nans(randn, groups, rows, depth), among_nans(randn, groups, depth, columns)
    given = {"rows": b, "columns": b.mT.contiguous().mT, "packed": packed(b)}[layout]
    sums = a.double() @ b.double()
    for stages in ENDINGS:
        assert_computes(
            randn, lambda start, *rest: ops.gemm(a, given, start, 0, *rest), sums, stages, 3e-5 * depth**0.5
        )


def test_an_activation_keeps_nan(ops, randn):
    a, b = randn(1, 9, 4), randn(1, 4, 19)
    a[0, 2, 1], a[0, 5, 0] = math.nan, math.inf
    sums = a.double() @ b.double()
    for stages in ENDINGS:
        assert_computes(randn, lambda start, *rest: ops.gemm(a, b, start, 0, *rest), sums, stages, 1e-5)


@pytest.mark.parametrize("channels", [2, 16, 27, 81, 150])
@pytest.mark.parametrize(("kernel", "stride", "flipped"), [(3, 1, 0), (3, 2, 2), (5, 1, 2), (17, 1, 0)])
def test_a_depthwise_product(ops, randn, threads, channels, kernel, stride, flipped):
    threads(3)
    x, weight = among_nans(randn, 2, 19, 22, channels), randn(kernel, kernel, channels)
    windows = x.unfold(1, kernel, stride).unfold(2, kernel, stride).movedim(3, -1)[None]
    filters = weight.flip([0, 1][:flipped]).movedim(-1, 0)[:, None]
    sums = F.conv2d(x.movedim(-1, 1).double(), filters.double(), stride=stride, groups=channels).movedim(1, -1)[None]
    for b, stages in zip((weight[None], packed(weight[None])), ENDINGS, strict=False):
        assert_computes(
            randn, lambda start, *it, b=b: ops.gemm(windows, b, start, flipped, *it, True), sums, stages, 2e-4
        )


def by_winograd(ops, x, weight, flipped):
    """The call, and the float64 sums. x is (N, H, W, C)."""
    windows, b, width = x.unfold(1, 3, 1).unfold(2, 3, 1)[None], weight.movedim(0, -1)[None], panel_width(len(weight))
    filters = torch.full((-(-len(weight) // width), 36, x.shape[-1], width), math.nan)
    ops.winograd_filters(b, bool(flipped), filters)
    terms = windows.double().unsqueeze(-1) * b.flip([2, 3][:flipped])  # torch's convolution may spread a NaN
    return lambda start, *rest: ops.winograd(filters, windows, b, start, flipped, *rest), terms.sum((4, 5, 6))


@pytest.mark.parametrize(
    ("batch", "height", "width", "inputs", "outputs"),
    [(1, 1, 1, 1, 1), (2, 4, 8, 16, 16), (3, 5, 7, 19, 37), (1, 30, 27, 8, 70), (5, 2, 3, 130, 90), (1, 6, 9, 33, 200)],
)
@pytest.mark.parametrize(("flipped", "count"), [(0, 1), (2, 3)])
def test_winograd(ops, randn, threads, batch, height, width, inputs, outputs, flipped, count):
    threads(count)
    x, weight = (
        among_nans(randn, batch, height + 2, width + 2, inputs),
        randn(outputs, inputs, 3, 3) / (3 * inputs**0.5),
    )
    call, sums = by_winograd(ops, x, weight, flipped)
    for stages in ENDINGS:
        assert_computes(randn, call, sums, stages, 5e-5)


def test_winograd_multiplies_by_the_transformed_filters(native, randn):
    """It does not just fall back on the plain product."""
    x, weight, filters = randn(1, 7, 8, 5), randn(9, 5, 3, 3), torch.empty(1, 36, 5, 16)
    twins.winograd_filters(weight.movedim(0, -1)[None], False, filters)
    out, unused = torch.empty(1, 1, 5, 6, 9), torch.zeros(1, 5, 3, 3, 9)
    native.winograd(filters, x.unfold(1, 3, 1).unfold(2, 3, 1)[None], unused, None, 0, out)
    assert_close(out[0].movedim(-1, 1), F.conv2d(x.movedim(-1, 1), weight), rtol=0, atol=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_winograd_keeps_what_is_not_finite_where_it_belongs(native, randn, value):
    for y, stages in itertools.product((0, 4, 10), ENDINGS[:2]):
        x, weight = randn(2, 11, 9, 17), randn(20, 17, 3, 3) / 12
        x[1, y, 8 - y // 2, 16] = value
        assert_computes(randn, *by_winograd(native, x, weight, 0), stages, 5e-5)
    weight[3, 2, 1, 0] = value
    assert_computes(randn, *by_winograd(native, randn(2, 11, 9, 17), weight, 0), STAGES, 5e-5)


def test_arguments_that_do_not_fit_are_refused(native, randn):
    a, out = randn(1, 2, 3), randn(1, 2, 40)
    for b in randn(1, 2, 3, 16), randn(1, 8, 3, 5), randn(1, 3, 3, 32)[..., :16], randn(1, 1, 3, 128):
        with pytest.raises(RuntimeError, match="do not fit|panels must"):
            native.gemm(a, b, None, 0, out)
    for scale in randn(1, 39), randn(40), randn(1, 80)[:, ::2]:
        with pytest.raises(RuntimeError, match="a contiguous row for each group"):
            native.gemm(a, randn(1, 3, 40), None, 0, out, scale)
    with pytest.raises(RuntimeError, match="do not fit"):
        native.gemm(randn(1, 2, 3, 39), randn(1, 3, 40), None, 0, out, depthwise=True)
    with pytest.raises(RuntimeError, match="one pixel apart"):
        native.winograd(
            randn(1, 36, 2, 16), randn(1, 1, 2, 2, 2, 3, 3), randn(1, 2, 3, 3, 4), None, 0, randn(1, 1, 2, 2, 4)
        )
