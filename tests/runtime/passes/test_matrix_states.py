"""Sums along rows and products of a matrix and a vector, fused with their neighbours, against autograd."""

import itertools

import pytest
import torch
from against_autograd import assert_agrees
from torch.testing import assert_close
from torch_cells import CELLS, loop

import torchdag as td


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def assert_like_autograd(function, *shapes):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert_agrees(*td.from_torch(Apply(function), *inputs), function, inputs)


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_sums_over_any_axes_of_any_layout(order):
    def sums(x, y):
        terms = (x * y).permute(order).tanh()
        totals = (terms.sum(dims) for dims in (0, 1, 2, (0, 1), (0, 2), (1, 2)))
        return (*totals, terms - terms.mean(2, keepdim=True), terms * terms.sum(1, keepdim=True))

    assert_like_autograd(sums, (3, 19, 33), (3, 1, 33))


@pytest.mark.parametrize("shape", [(2, 2_000_000), (2, 5000, 300)], ids=["rows", "columns"])
def test_a_long_sum_keeps_its_digits(shape):
    net, scope = td.from_torch(lambda x: x.mean(1), torch.zeros(2, 3, *shape[2:]))
    for x in torch.full((2, 3, *shape[2:]), 0.1), torch.full(shape, 0.1):
        assert_close(net.predict(scope, {"x": x})["output"], x[:, 0], rtol=1e-6, atol=0)


def test_a_matrix_times_a_vector_from_either_side():
    def products(x, y):
        return x.exp() @ y, x.mT @ y, y.mT @ x, y.mT @ x.tanh().mT, x[:, ::2, ::2] @ y[:, ::2], y.mT @ y

    assert_like_autograd(products, (3, 21, 21), (3, 21, 1))


@pytest.mark.parametrize("batch", [1, 3, 9])
@pytest.mark.parametrize("name", ["selective", "fast-weights"])
def test_a_cell_with_a_matrix_state(name, batch):
    torch.manual_seed(0)
    cell = CELLS[name](35).double()
    xs, first = cell.frames(5, batch).double(), torch.randn_like(cell.start(batch)[0], dtype=torch.float64)

    def results(scan):
        ys, (last,) = scan(cell, xs, (first.requires_grad_(),))
        with torch.no_grad():
            unrecorded = scan(cell, xs, (first,))
        return (
            ys,
            last,
            unrecorded,
            torch.autograd.grad(ys.square().sum() + last.sin().sum(), [first, *cell.parameters()]),
        )

    assert_close(results(td.scan), results(loop))
