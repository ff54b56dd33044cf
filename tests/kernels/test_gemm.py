import itertools

import pytest
import torch

from torchdag import kernels


@pytest.fixture(autouse=True)
def _extension():
    kernels.load_extension()


def laid_out(rows, columns, layout):
    """Whole numbers, so that every order of summing gives the same result."""
    values = torch.randint(-4, 5, (2 * max(rows, columns) + 300,) * 2).float()
    view = {"rows": values[1:, 3:], "columns": values.t()[1:, 3:], "scattered": values[::2, ::2]}[layout]
    return view[:rows, :columns]


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (5, 17, 3), (7, 33, 80), (32, 64, 64), (200, 300, 129)]
)
def test_every_layout_gives_the_product_and_writes_nothing_else(rows, depth, columns):
    layouts = ("rows", "columns", "scattered")
    for left, right, first in itertools.product(layouts, layouts, ("none", "bias", "out")):
        a, b = laid_out(rows, depth, left), laid_out(depth, columns, right)
        page = torch.full((rows + 2, columns + 2), 7.0)
        out, wanted = page[1:-1, 1:-1], page.clone()
        start = {"none": None, "bias": laid_out(1, columns, "rows").expand(rows, columns), "out": out}[first]
        wanted[1:-1, 1:-1] = a @ b + (0 if start is None else start)
        torch.ops.torchdag.gemm(a[None], b[None], start if start is None else start[None], 0, out[None])
        assert torch.equal(page, wanted)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError):
        torch.ops.torchdag.gemm(torch.ones(1, 2, 3), torch.ones(1, 4, 5), None, 0, torch.ones(1, 2, 5))
