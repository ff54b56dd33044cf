"""A user's replayable layer gives what its code gives in plain torch, for every shape, whatever it does with sizes."""

import copy
import functools
import json
import math
import operator
import pickle

import numpy as np
import pytest
import torch
from nets import new_plans
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td

SHAPES = [(6, 4, 10), (7, 5, 12), (12, 9, 8), (1, 4, 10), (6, 1, 10), (9, 6, 14), (6, 4, 10)]
TABLE = torch.arange(4000.0).sin().view(20, 20, 10)


def written_through_views(x):
    top = torch.zeros(x.shape[0], x.shape[1], 2 * x.shape[2])
    top[..., 0::2], top[..., 1::2] = x.sin(), x.cos()
    return top


def reshaped_in_place(x):
    top = x.clone()
    top.unsqueeze_(0).transpose_(1, 3).squeeze_(0)
    return top * 2


def with_other_data(x):
    top, table = x.clone(), torch.zeros(2)
    top.data = x.double().mT * 3
    top.data.add_(1)
    table.data = TABLE[0, 0, :3]
    return top.float() + table.unsqueeze_(0).sum(1) + torch.arange(3.0).unsqueeze_(0).sum(1)


def as_image(function):
    return lambda x: function(torch.stack([x, x.sin()], 1).repeat(1, 1, 4, 1))


# One plan serves these for all sizes above 1.
SHARED = {
    "mean by hand": lambda x: x.sum(0) / x.shape[0] + 1 / (x.numel() + x.size(1)),
    "remainders": lambda x: x + x.shape[0] * 1e17 % 7.0 + -x.shape[1] // 3 + divmod(100, x.shape[2])[1] % -4,
    "positions": lambda x: x + (torch.arange(x.shape[0]).view(-1, 1, 1) / 7).sin(),
    "causal mask": lambda x: (x @ x.mT).masked_fill(torch.ones(x.shape[1], x.shape[1]).triu(1) > 0, -9).softmax(-1),
    "eye": lambda x: x @ x.mT - torch.eye(x.shape[1]),
    "slices": lambda x: x[:, :, 1:] - x[:, :, :-1] + x[-1, :, ::2].sum(),
    "halves": lambda x: x.chunk(2, -1)[0] * x[..., x.shape[-1] // 2 :] + F.glu(x),
    "part of a table": lambda x: x[..., :2] + TABLE[: x.shape[0], : x.shape[1], :2],
    "views": lambda x: x.permute(2, 0, 1).reshape(x.shape[2], -1).t().unflatten(0, x.shape[:2]).expand(2, -1, -1, -1),
    "written through views": written_through_views,
    "reshaped in place": reshaped_in_place,
    "other data": with_other_data,
    "copies": lambda x: copy.deepcopy(x).add_(1) + torch.Tensor(x),
    "statistics": lambda x: x.var(-1) + x.std(2) + x.norm(dim=-1) + x.logsumexp(2) + torch.var_mean(x, 2)[1],
    "extremes": lambda x: x.max(2).values + x.argmin(2) + x.topk(2).values.sum(2) + x.sort().values[..., 1],
    "running": lambda x: x.cumsum(0) + x.logcumsumexp(2) + x.flip(0) + x.roll(1, 2),
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.softplus(x) + F.elu(x) + F.log_softmax(x, 1) + x.clamp(0, 1),
    "picked": lambda x: x.gather(2, x.argmax(2, keepdim=True)) + x.index_select(2, torch.tensor([3])),
    "products": lambda x: torch.einsum("tbf,tbg->bfg", x, x).sum() + x[0] @ x[0, 0] + x[0, 0] @ x[0, 0],
    "padded": lambda x: F.pad(x, (1, 2)) + F.pad(x, (2, 1), "reflect") + F.pad(x, (0, 3), "replicate"),
    "norms": lambda x: F.layer_norm(x, x.shape[-1:]) + F.normalize(x, dim=2),
    "group norm": as_image(lambda x: F.group_norm(x, 2)),
    "convolution": as_image(lambda x: F.conv2d(x, TABLE[:3, :2, :9].reshape(3, 2, 3, 3), stride=2, padding=1)),
    "doubled": as_image(lambda x: F.interpolate(x, scale_factor=2) + F.adaptive_avg_pool2d(x, 2).sum()),
    "scaled": as_image(lambda x: F.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear")),
    "resized": as_image(lambda x: F.interpolate(x, (x.shape[3], 5), mode="bicubic", align_corners=True)),
    "indexed": lambda x: x[torch.arange(x.shape[0]), :, x[:, 0].argmax(1)] + x.mT[:, [0, 2]].sum(1).sum(1, True),
    "looked up": lambda x: TABLE.mT[:, x.argmax(2) % 10, x.argmin(2)],
    "steps": lambda x: x[..., ::3] * torch.arange(0, x.shape[2], 3) + torch.arange(x.shape[0], 0, -1).view(-1, 1, 1),
    "diagonal": lambda x: (x @ x.mT).diagonal(dim1=1, dim2=2),
    "distances": lambda x: F.mse_loss(x, x.sin()) + F.huber_loss(x, -x, "none") + F.smooth_l1_loss(x, x.cos()),
    "entropies": lambda x: F.cross_entropy(x, x.argmax(1)) + F.binary_cross_entropy_with_logits(x, x.sigmoid()),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos()),
    "heads": lambda x: F.scaled_dot_product_attention(
        *[torch.stack([x, x.sin()], 2).transpose(1, 2)] * 3, is_causal=True
    ),
    "poolings": as_image(lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2) + F.adaptive_max_pool2d(x, 1)),
}
# These need a size as a number, or take a branch, so some shapes are recorded again.
RECORDED_AGAIN = {
    "linspace": lambda x: x * torch.linspace(0, 1, x.shape[2]),
    "len": lambda x: x / len(x),
    "loop": lambda x: torch.stack([x[t] * t for t in range(x.shape[0])]),
    "branch": lambda x: x.sin() if x.shape[0] % 2 else x.cos() if x.shape[1] > 5 else x,
    "root": lambda x: x / math.sqrt(x.shape[-1]) + x.shape[0] ** -0.5,
    "infinity": lambda x: x + x.shape[0] % math.inf + (x.shape[1] < math.nan) + (x.shape[2] * math.inf >= math.inf),
    "numpy": lambda x: x + torch.from_numpy(np.arange(x.shape[2], dtype=np.float32)) * np.prod(x.shape),
    "list of sizes": lambda x: x + torch.tensor(x.shape).sum() + torch.tensor([x.shape[0] * 0.5]),
    "text": lambda x: x * len(f"{x.shape[0]}{x.shape[2]}") + int(str(x.shape[1])),
    "json": lambda x: x * len(json.dumps(x.shape[0])),
    "dict": lambda x: x * {6: 2, 7: 3}.get(x.shape[0], 5) * x.shape.numel(),
    "type": lambda x: x * isinstance(x.shape[0], int) + min(x.shape[0], 7) + round(x.shape[1] / 2),
    "no rule": lambda x: torch.fft.rfft(x).abs().sum(2) + x.median(2).values,
    "resampled": as_image(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True)),
}


def weighted_sum(top):
    """It depends on each element, and on its place."""
    return (top.flatten() * torch.arange(top.numel()).cos()).sum()


def net_of(function):
    class Mine(td.Layer):
        replayable = True

        def top_shapes(self, bottoms, tops):
            return [()]

        def forward(self, ctx, x):
            return weighted_sum(function(x))

    b = td.Builder()
    b.add(Mine(), b.input("x", SHAPES[0]), name="y")
    return b.build()


def assert_right_for_each_shape(function, reference=None):
    net, scope = net_of(function), td.Scope()
    with new_plans() as plans:
        for shape in SHAPES:
            x = torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))
            wanted = weighted_sum((reference or function)(x))
            assert_close(net.predict(scope, {"x": x})["y"], wanted, rtol=1e-4, atol=1e-3)
    return plans


@pytest.mark.parametrize("name", SHARED)
def test_one_plan_serves_all_sizes_above_1(name):
    assert len(assert_right_for_each_shape(SHARED[name])) == 3


@pytest.mark.parametrize("name", RECORDED_AGAIN)
def test_a_layer_that_needs_numbers_is_recorded_again(name):
    assert_right_for_each_shape(RECORDED_AGAIN[name])


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, operator.truediv])
def test_a_later_shape_that_divides_by_zero_names_the_layer(divide):
    net, scope = net_of(lambda x: x * divide(x.shape[0], x.shape[1] - 2)), td.Scope()
    net.predict(scope, {"x": torch.ones(6, 4, 3)})
    with pytest.raises(td.Error, match=r'"y" \(Mine\): ZeroDivisionError'):
        net.predict(scope, {"x": torch.ones(6, 2, 3)})


def positions(count):
    table = torch.zeros(count, 2)
    table[:, 1] = torch.arange(count).sin()
    return table[:, 1].view(-1, 1, 1)


def test_a_layer_may_cache_tables_by_their_size():
    cached = functools.cache(positions)
    assert_right_for_each_shape(lambda x: x + cached(x.shape[0]), lambda x: x + positions(len(x)))


@pytest.mark.parametrize("rows", [(6, 1), (1, 6)])
def test_a_cached_table_has_torchs_bits_whichever_shape_came_first(rows):
    @functools.cache
    def table():
        return (torch.arange(500.0) / 70).exp().tanh() / 3 + (torch.arange(500.0) / -9).exp()

    class Scaled(td.Layer):
        replayable = True

        def forward(self, ctx, x):
            return x * table()

    b = td.Builder()
    b.add(Scaled(), b.input("x", (6, 500)), name="y")
    net, scope = b.build(), td.Scope()
    for count in rows:
        assert torch.equal(net.predict(scope, {"x": torch.ones(count, 500)})["y"][0], table.__wrapped__())


@pytest.mark.parametrize("make", [lambda x: positions(x.shape[0]), lambda x: x.new_ones(x.shape[0], 1, 1).cumsum(0)])
def test_a_layer_may_keep_a_table_that_grows(make):
    kept = []

    def function(x):
        if not kept or kept[-1].shape[0] < x.shape[0]:
            kept.append(make(x))
        return x + kept[-1][: x.shape[0]]

    assert_right_for_each_shape(function, lambda x: x + make(x))
    assert kept[0].tolist() == make(torch.ones(SHAPES[0])).tolist()


def test_sizes_that_a_layer_has_kept_are_numbers_afterwards():
    kept = []
    net = net_of(lambda x: kept.append((x.shape, x.shape[0] / 4)) or x)
    net.predict(td.Scope(), {"x": torch.ones(6, 4, 10)})
    ((shape, ratio),) = kept
    assert (torch.ones(2) * shape[0] + ratio).tolist() == [7.5, 7.5]
    assert torch.zeros(shape).view(shape[1], -1).shape == (4, 60)
    assert pickle.loads(pickle.dumps([*shape, ratio])) == [6, 4, 10, 1.5]
    assert_right_for_each_shape(lambda x: x * shape[0] + torch.ones(shape[1]).sum(), lambda x: x * 6 + 4)


def test_a_layer_that_keeps_a_tensor_of_its_first_call_runs_in_python():
    kept = []

    def function(x):
        if not kept:
            kept.append(torch.zeros(x.shape).add_(x))
        return kept[0] + x

    net, scope, x = net_of(function), td.Scope(), torch.ones(SHAPES[0])
    with pytest.warns(UserWarning, match="has no values"):
        net.predict(scope, {"x": x})
    assert_close(net.forward(scope, {"x": 2 * x})["y"], weighted_sum(3 * x))


def test_masked_fill_in_place_refuses_a_later_shape_whose_mask_does_not_fit():
    def function(x):
        return x.clone().masked_fill_(x.transpose(0, 1) > 0, 1)

    net, scope, x = net_of(function), td.Scope(), torch.arange(-64.0, 64).view(4, 4, 8) / 64
    assert_close(net.predict(scope, {"x": x})["y"], weighted_sum(function(x)), rtol=1e-4, atol=1e-3)
    with pytest.raises(td.Error, match="must match"):
        net.predict(scope, {"x": torch.ones(6, 4, 8)})
