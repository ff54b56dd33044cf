"""Products in groups, whose rows and depth span several axes."""

import itertools

import pytest
import torch
from torch.nn import functional as F


@pytest.fixture
def device():
    """The product has no kernel for a GPU."""
    return "cpu"


@pytest.fixture
def whole(randn):
    """Makes whole numbers, for which every order of summing gives the same result."""
    return lambda *shape: randn(*shape).mul_(2).round_()


def laid_out(make, shape, layout):
    if layout == "reversed axes":
        return make(*shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "columns first":
        return make(shape[-1], *shape[:-1]).movedim(0, -1)
    return make(*(size + (layout == "padded") for size in shape))[tuple(map(slice, shape))]


def reference(a, b, flipped):
    depth, rows = "klm"[: b.dim() - 2], "pqr"[: a.dim() - b.dim() + 1]
    # Running a's axes backwards is the same as running b's backwards.
    return torch.einsum(f"g{rows}{depth},g{depth}c->g{rows}c", a, b.flip([-2 - axis for axis in range(flipped)]))


@pytest.mark.parametrize(
    ("groups", "rows", "depth", "columns"),
    [
        (3, (5,), (7,), 1),
        (2, (2, 3, 4), (3, 1, 2), 16),
        (5, (1, 7), (2, 9), 21),
        (1, (15, 14), (3, 5), 70),  # more rows than one table of offsets holds
        (2, (3, 3), (3, 3, 130), 33),  # deeper than one panel
        (1, (30,), (2, 20), 320),  # b's rows lie far apart
    ],
    ids=str,
)
def test_every_layout_gives_the_product_and_writes_nothing_else(ops, whole, groups, rows, depth, columns):
    layouts, shape = ("dense", "padded", "reversed axes", "columns first"), (groups, *rows, columns)
    starts = itertools.cycle(["none", "bias", "out", "other", "none"])
    for left, right, flipped in itertools.product(layouts, layouts, range(len(depth) + 1)):
        a, b = laid_out(whole, (groups, *rows, *depth), left), laid_out(whole, (groups, *depth, columns), right)
        page, inside = whole(*(size + 2 for size in shape)), (slice(1, -1),) * len(shape)
        out, wanted = page[inside], page.clone()
        bias = whole(groups, *[1] * len(rows), columns).expand(shape)
        start = {"none": None, "bias": bias, "out": out, "other": whole(*shape)}[next(starts)]
        wanted[inside] = reference(a, b, flipped) + (0 if start is None else start)
        ops.gemm(a, b, start, flipped, out)
        assert torch.equal(page, wanted), (left, right, flipped)


@pytest.mark.parametrize("flipped", [0, 2])
def test_a_product_over_overlapping_windows_is_a_convolution(ops, whole, flipped):
    x, weight, out = whole(2, 6, 9, 8), whole(10, 3, 3, 2), whole(2, 4, 7, 10)
    windows = x.unfold(2, 3, 2).unfold(3, 2, 1).unflatten(1, (2, 3)).permute(1, 0, 3, 4, 2, 5, 6)
    filters = weight.unflatten(0, (2, 5)).movedim(1, -1)
    ops.gemm(windows, filters, None, flipped, out.unflatten(3, (2, 5)).movedim(3, 0))
    assert torch.equal(out.movedim(3, 1), F.conv2d(x, weight.flip([2, 3][:flipped]), stride=(2, 1), groups=2))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(("groups", "rows", "columns"), [(1, (25, 31), 40), (2, (7, 9), 200), (3, (1, 2), 3000)])
def test_threads_share_rows_groups_and_panels(native, whole, threads, count, groups, rows, columns):
    threads(count)
    a, b, out = whole(groups, *rows, 3, 70), whole(groups, 3, 70, columns), whole(groups, *rows, columns)
    wanted = out + reference(a, b, 1)
    native.gemm(a, b, out, 1, out)
    assert torch.equal(out, wanted)


def test_without_a_start_a_nan_in_out_is_overwritten(ops, whole):
    a, b, out = whole(2, 3, 1100), whole(2, 1100, 5), torch.full((2, 3, 5), torch.nan)
    ops.gemm(a, b, None, 0, out)
    assert torch.equal(out, a @ b)
