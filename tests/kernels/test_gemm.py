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


@pytest.mark.parametrize("rows", [1, 2, 3, 6, 7])
@pytest.mark.parametrize(("depth", "columns"), [(7, 9), (8, 8), (16, 1), (17, 15), (40, 33), (131, 70), (1100, 261)])
def test_a_few_rows_times_weights_as_a_layer_keeps_them(rows, depth, columns):
    """The NaNs around each factor show a read of what is not its own."""
    generator = torch.Generator().manual_seed(0)

    def factor(count):
        page = torch.full((2, count + 1, depth + 3), torch.nan)
        return page[:, :count, 1 : depth + 1].normal_(generator=generator)

    a, b = factor(rows), factor(columns).transpose(1, 2)
    for first in ("none", "bias", "out"):
        page = torch.full((2, rows + 2, columns + 2), 7.0)
        out, wanted = page[:, 1:-1, 1:-1], page.double()
        start = {"none": None, "bias": torch.randn(columns, generator=generator).expand_as(out), "out": out}[first]
        wanted[:, 1:-1, 1:-1] = a.double() @ b.double() + (0 if start is None else start)
        torch.ops.torchdag.gemm(a, b, start, 0, out)
        torch.testing.assert_close(page.double(), wanted, rtol=1e-5, atol=1e-5 * depth**0.5)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_few_rows_give_the_same_bits_on_any_number_of_threads(rows):
    a, b = torch.randn(1, rows, 1001), torch.randn(1, 1003, 1001).transpose(1, 2)
    results, threads = torch.empty(3, 1, rows, 1003), torch.get_num_threads()
    try:
        for count, out in enumerate(results, 1):
            torch.set_num_threads(count)
            torch.ops.torchdag.gemm(a, b, None, 0, out)
    finally:
        torch.set_num_threads(threads)
    assert (results == results[0]).all()


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError):
        torch.ops.torchdag.gemm(torch.ones(1, 2, 3), torch.ones(1, 4, 5), None, 0, torch.ones(1, 2, 5))
