"""Common ops and their backward rules leave sizes open, so that other sizes need no new plan."""

import pytest
import torch
from against_autograd import assert_agrees
from nets import new_plans
from torch.nn import functional as F

import torchdag as td


def written_through_views(x):
    y = x * 2
    y[:, 1:3] = x[:, :2].sin()
    y[0].mul_(3)
    y.diagonal(0, 2, 3).zero_()
    return y


FUNCTIONS = {
    "parts": lambda x: x[1:, ::2, -1] * x[0, :2, 0],
    "writes through views": written_through_views,
    "sums and means": lambda x: x.sum((0, 2)).mean() + x.mean(0) + x.var(3, keepdim=True) + x.amax(1, True),
    "group norm": lambda x: F.group_norm(x, 2),
    "layer norm": lambda x: F.layer_norm(x.movedim(1, -1), (4,)),
    "padding": lambda x: F.pad(F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (1, 1, 1, 1), "replicate"), (2, 0)),
    "pooling": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2),
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x, 3) + F.adaptive_max_pool2d(x, 3),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic") + F.interpolate(x, scale_factor=2),
    "pixel shuffle": lambda x: F.pixel_shuffle(x.repeat(1, 2, 1, 1), 2),
    "cross entropy": lambda x: F.cross_entropy(x, x.argmin(1)) + F.binary_cross_entropy(x.sigmoid(), (x > 0).double()),
    "sorting": lambda x: x.sort(3).values.cumsum(2) + x.topk(2, 1).values.sum(1, True),
    "checks": lambda x: torch._assert_async((x == x).all(), "NaN") or x * 2,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_sizes_need_no_new_plan(name):
    def function(x):
        return (FUNCTIONS[name](x),)

    torch.manual_seed(0)
    first, second = torch.randn(3, 4, 6, 8, dtype=torch.float64), torch.randn(5, 4, 8, 10, dtype=torch.float64)
    net, scope = td.from_torch(function, first)
    assert_agrees(net, scope, function, [first])
    with new_plans() as made:
        assert_agrees(net, scope, function, [second])
    assert not made
