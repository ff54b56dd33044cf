import pytest
import torch
from agreement import assert_same, close

import torchdag as td
from torchdag.layers import Filler, Param


class Gated(td.Layer):
    bottom_count = top_count = (2, 2)

    def params(self, bottoms):
        return [Param(bottoms[0][1:], Filler(type="gaussian"))]

    def forward(self, ctx, x, gate):
        y = x * (gate * ctx.params[0]).sigmoid()
        return y, y.softmax(1) / len(x) + gate.detach()


class Centered(td.Layer):
    """Its result depends on the statistic both before and after the update."""

    def params(self, bottoms):
        return [Param(bottoms[0][1:], Filler(value=1), learned=False)]

    def forward(self, ctx, x):
        y = x * ctx.params[0]
        ctx.params[0].lerp_(x.detach().mean(0), 0.5)
        return y * ctx.params[0]


class Noisy(td.Layer):
    random = True

    def forward(self, ctx, x):
        return x * ctx.uniform(x.shape) * ctx.uniform(x.shape)


class Picked(td.Layer):
    bottom_count, index_bottoms = (2, 2), (1,)

    def top_shapes(self, bottoms, tops):
        return [bottoms[1]]

    def forward(self, ctx, x, label):
        return x.log_softmax(1).gather(1, label.long())


class Branching(td.Layer):
    def forward(self, ctx, x):
        return x * 2 if x.sum() > 0 else x * 3


@pytest.fixture(params=[False, True], ids=["called", "replayed"])
def module_of(request):
    def module_of(kind, *shapes, tops=1):
        layer = type(kind.__name__, (kind,), {"replayable": request.param})()
        b = td.Builder()
        b.add(layer, *(b.input(f"x{index}", shape) for index, shape in enumerate(shapes)), name="it", tops=tops)
        return td.as_module(b.build(), td.Scope(dtype=torch.float64))

    return module_of


def test_bottoms_and_parameters(module_of):
    module = module_of(Gated, (2, 3), (2, 3), tops=2)
    for batch in 2, 5:
        x, gate = torch.randn(batch, 3, requires_grad=True), torch.randn(batch, 3, requires_grad=True)
        y = x * (gate * module.it.param0).sigmoid()
        assert_same(module(x, gate), (y, y.softmax(1) / batch + gate.detach()), [x, gate, module.it.param0])


def test_statistics_change_once(module_of):
    module, mean = module_of(Centered, (2, 3)), torch.ones(3)
    for _ in range(2):
        x = torch.randn(4, 3, requires_grad=True)
        before, mean = mean, mean.lerp(x.detach().mean(0), 0.5)
        assert_same(module(x), x * before * mean, [x])
        close(module.it.param0, mean)


def test_backward_sees_forwards_draws(module_of):
    module, x = module_of(Noisy, (2, 3)), torch.ones(4, 3, requires_grad=True)
    first, second = module(x), module(x)
    assert not torch.equal(first, second)
    for y in first, second:
        close(torch.autograd.grad(y.sum(), x)[0], y)


def test_labels(module_of):
    x, label = torch.randn(4, 3, requires_grad=True), torch.randint(3, (4, 1))
    assert_same(module_of(Picked, (2, 3), (2, 1))(x, label), x.log_softmax(1).gather(1, label), [x])


def test_check_gradients_passes_and_a_branch_on_a_value_is_refused():
    td.check_gradients(Noisy(), (2, 3))
    with pytest.raises(td.Error, match=r"test_derived_backward.py, line \d+.*torch.where"):
        td.check_gradients(Branching(), (2, 3))
