"""Users' layers that call torch's convolutions, poolings and norms get our kernels, and torch's numbers."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import BatchNorm, Convolution, Param, Pooling, ReLU
from torchdag.runtime import passes
from torchdag.runtime.trace.ir import all_calls

aten = torch.ops.aten
needs_kernels = pytest.mark.skipif(
    "direct_convolution" not in passes.usable(frozenset(), torch.device("cpu")), reason="no kernels here"
)


@pytest.fixture
def calls(monkeypatch):
    """The calls that the passes leave, of all plans."""
    found = []
    monkeypatch.setattr(
        passes, "REQUIRED_PASSES", (*passes.REQUIRED_PASSES, lambda t: found.extend(all_calls(t.calls)))
    )
    monkeypatch.setattr(passes, "TRACE_PASSES", (*passes.TRACE_PASSES, passes.REQUIRED_PASSES[-1]))
    return found


def names(calls):
    return {call.op.overloadpacket.__name__ for call in calls}


def user_layer(function, gradients=None, shapes=()):
    """`function(x, *params)` gives the top and what to save; `gradients(diff, saved, *params)` gives all diffs."""

    class Mine(td.Layer):
        replayable = True

        def params(self, bottoms):
            return [Param(shape) for shape in shapes]

        def top_shapes(self, bottoms, tops):
            return [tuple(function(torch.zeros(bottoms[0]), *map(torch.zeros, shapes))[0].shape)]

        def forward(self, ctx, bottom):
            top, *saved = function(bottom, *ctx.params)
            ctx.save(*saved)
            return top

        def backward(self, ctx, top_diff):
            diff, *rest = gradients(top_diff, ctx.saved, *ctx.params)
            for total, gradient in zip(ctx.param_diffs, rest, strict=True):
                total.add_(gradient)
            return diff

    return Mine()


def check(function, gradients, shape, shapes=(), frames=0, **options):
    """Predict, forward with backward, and a solver's step against autograd. A 1 by 1 convolution comes first."""
    torch.manual_seed(0)
    b = td.Builder()
    stem = b.add(Convolution(num_output=shape[1], kernel_size=1, bias_term=False), b.input("x", shape), name="stem")
    b.add(user_layer(function, gradients, shapes), stem, name="y", loss_weight=0 if frames else 1)
    net = td.unroll(b.build(), outputs=["y"]) if frames else b.build()
    net, scope = net.with_state(**options), td.Scope()
    net.init(scope)
    blobs = [*net.params(scope)["stem"], *net.params(scope).get("y", [])]
    for blob in blobs:
        blob.data = torch.randn(blob.shape)
    x = torch.randn((frames, *shape) if frames else shape)
    leaves = [tensor.double().requires_grad_() for tensor in (x, *(blob.data for blob in blobs))]

    def reference(frame):
        return function(getattr(F, f"conv{len(shape) - 2}d")(frame, leaves[1]), *leaves[2:])[0]

    def same(ours, theirs):
        for got, wanted in zip(ours, theirs, strict=True):
            assert_close(got.double(), wanted, rtol=1e-4, atol=1e-4 * max(1, wanted.abs().max().item()))

    y = torch.stack([reference(frame) for frame in leaves[0]]) if frames else reference(leaves[0])
    same([net.predict(scope, {"x": x})["y"], net.forward(scope, {"x": x})["y"]], [y, y])
    if gradients is None:
        return
    seed = torch.randn(y.shape)
    diffs = [net.backward(scope, {"y": seed}, ["x"])["x"], *(blob.diff for blob in blobs)]
    same(diffs, torch.autograd.grad(y, leaves, seed if frames else seed + 1, retain_graph=True))
    if not frames:
        td.Solver(net, scope, td.SGD(lr=1)).step({"x": x})
        steps = [leaf - blob.data for leaf, blob in zip(leaves[1:], blobs, strict=True)]
        same(steps, torch.autograd.grad(y.sum(), leaves[1:]))


SETTINGS = [{}, {"frames": 3}, {"executor": "dag"}, {"disable": ["channels_last"]}, {"disable": ["elide_copies"]}]
every_setting = pytest.mark.parametrize("setting", SETTINGS, ids=str)


@needs_kernels
@every_setting
@pytest.mark.parametrize(
    ("shape", "weight", "stride", "pad", "dilation"),
    [
        ((2, 4, 9), (6, 4, 3), 2, 1, 1),
        ((2, 4, 7, 6), (6, 2, 3, 2), 1, 2, 2),
        ((1, 4, 7, 6), (5, 4, 3, 3), 1, 0, 1),
        ((2, 3, 4, 5, 4), (4, 3, 2, 3, 1), 1, 1, 1),
    ],
)
def test_a_convolution_gets_our_kernel(shape, weight, stride, pad, dilation, setting, calls):
    axes, groups = len(shape) - 2, shape[1] // weight[1]

    def function(x, weight, bias):
        y = getattr(F, f"conv{axes}d")(x, weight, bias, stride, pad, dilation, groups).relu_()
        return y.contiguous().view(len(y), -1), x, y

    def gradients(diff, saved, weight, bias):
        x, y = saved
        arguments = [stride], [pad], [dilation], False, [0], groups
        return aten.convolution_backward(diff.view(y.shape) * (y > 0), x, weight, None, *arguments, [True] * 3)

    check(function, gradients, shape, [weight, weight[:1]], **setting)
    assert not names(calls) & {"convolution", "convolution_backward"}


@needs_kernels
@every_setting
@pytest.mark.parametrize(("pad", "dilation", "ceil_mode"), [(0, 1, False), (1, 1, True), (0, 1, True), (1, 2, True)])
def test_a_max_pooling_gets_our_kernel_unless_it_is_dilated(pad, dilation, ceil_mode, setting, calls):
    window = [3, 2], [2], [pad], [dilation], ceil_mode

    def function(x):
        y, indices = F.max_pool2d(x, *window, return_indices=True)
        return y.mul_(2), x, indices

    def gradients(diff, saved):
        return [aten.max_pool2d_with_indices_backward(2 * diff, saved[0], *window, saved[1])]

    check(function, gradients, (2, 19, 8, 7), **setting)
    ours, torchs = {"max_pool", "max_pool_backward"}, {"max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
    assert names(calls) & (ours | torchs) == (ours if dilation == 1 else torchs)


@needs_kernels
@every_setting
def test_a_layer_norm_gets_our_kernel(setting, calls):
    def function(x, gain, bias):
        y, mean, inverse_std = torch.native_layer_norm(x, gain.shape, gain, bias, 1e-5)
        return y.view(2, -1).mul_(2), x, mean, inverse_std

    def gradients(diff, saved, gain, bias):
        x, *statistics = saved
        return aten.native_layer_norm_backward(2 * diff.view(x.shape), x, [4, 5], *statistics, gain, bias, [True] * 3)

    check(function, gradients, (2, 3, 4, 5), [(4, 5), (4, 5)], **setting)
    assert not names(calls) & {"native_layer_norm", "native_layer_norm_backward"}


@needs_kernels
@every_setting
def test_a_batch_norm_becomes_arithmetic(setting, calls):
    def function(x, gain, bias):
        y, mean, inverse_std = torch.native_batch_norm(x, gain, bias, None, None, True, 0.1, 1e-5)
        return y.tanh_(), x, y, mean, inverse_std

    def gradients(diff, saved, gain, bias):
        x, y, *statistics = saved
        return aten.native_batch_norm_backward(
            diff * (1 - y * y), x, gain, None, None, *statistics, True, 1e-5, [True] * 3
        )

    check(function, gradients, (3, 4, 5, 2), [(4,), (4,)], **setting)
    assert any(call.origin.name.endswith("y") and call.op is torch.ops.torchdag.fused.default for call in calls)


def one_layer(layer, shape, dtype=torch.float32):
    """A training net from "x" to "y", and a scope for it."""
    b = td.Builder()
    b.add(layer, b.input("x", shape), name="y")
    net, scope = b.build(phase="train"), td.Scope(dtype=dtype)
    net.init(scope)
    return net, scope


@needs_kernels
def test_a_layer_norms_gain_gradient_keeps_its_digits_far_from_zero():
    def function(x, gain):
        y, *statistics = torch.native_layer_norm(x, [16], gain, None, 1e-5)
        return y, x, *statistics

    def gradients(diff, saved, gain):
        return aten.native_layer_norm_backward(diff, saved[0], [16], *saved[1:], gain, None, [True, True, False])[:2]

    torch.manual_seed(0)
    x, seed = 1e4 + torch.randint(-4, 5, (8, 16)) / 4, torch.randn(8, 16)  # float32 holds these rows' means exactly
    net, scope = one_layer(user_layer(function, gradients, [(16,)]), x.shape)
    net.forward(scope, {"x": x})
    net.backward(scope, {"y": seed})
    wanted = (F.layer_norm(x.double(), [16]) * seed).sum(0)
    assert_close(net.params(scope)["y"][0].diff, wanted.float())


@pytest.mark.parametrize("shape", [(6, 3), (2, 3, 2, 2)])
def test_a_batch_norm_without_eps_gives_zeros_for_a_constant_channel(shape):
    def function(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.1, 0.0)[:1]

    torch.manual_seed(0)
    x, seed = torch.randn(shape), torch.randn(shape)
    x[:, 1] = 2
    (wanted,) = function(x.requires_grad_())
    net, scope = one_layer(user_layer(function), shape)
    assert_close(net.predict(scope, {"x": x})["y"], wanted)
    net, scope = one_layer(BatchNorm(eps=0), shape)
    assert_close(net.forward(scope, {"x": x})["y"], wanted)
    assert_close(net.backward(scope, {"y": seed}, ["x"])["x"], torch.autograd.grad(wanted, x, seed)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1,), (1, 4), (1, 4, 1, 1)])
def test_batch_norm_of_one_sample_is_exactly_zero(shape, dtype):
    torch.manual_seed(0)
    x = 3 * torch.randn(shape, dtype=dtype)
    net, scope = one_layer(BatchNorm(), shape, dtype)
    assert not net.forward(scope, {"x": x})["y"].any()
    assert not net.backward(scope, {"y": torch.randn(shape)}, ["x"])["x"].any()
    mean, variance, weight = (blob.data for blob in net.params(scope)["y"])
    assert (mean.tolist(), variance.any(), weight.item()) == (x.flatten().tolist(), False, 1)


@pytest.mark.parametrize("switch", ["direct_convolution", "channels_last"])
def test_blobs_are_contiguous_without_our_convolution_or_its_layout(switch):
    b, x = td.Builder(), torch.randn(2, 3, 8, 8)
    top = b.add(ReLU(), b.add(Convolution(num_output=4, kernel_size=3), b.input("x", x.shape), name="c"), name="r")
    b.add(Pooling(kernel_size=2, stride=2), top, name="p", loss_weight=1)
    net, scope = b.build(disable=[switch]), td.Scope()
    net.init(scope)
    weight, bias = (blob.data for blob in net.params(scope)["c"])
    weight.normal_()
    net.forward(scope, {"x": x})
    net.backward(scope)
    assert all(scope[name].data.is_contiguous() and scope[name].diff.is_contiguous() for name in "crp")
    assert_close(scope["p"].data, F.max_pool2d(F.conv2d(x, weight, bias).relu(), 2))


def with_running_statistics(x, training):
    mean, variance = x.new_full((4,), 0.5), x.new_full((4,), 2)
    y = F.batch_norm(x, mean, variance, training=training, momentum=0.3)
    return y + (mean * variance).view(4, 1, 1)


def changed_between(x, weight):
    x = x.clone()
    first = F.conv2d(x, weight, padding=1)
    x[:, 1].mul_(3)
    return first + F.conv2d(x, weight, padding=1)


FUNCTIONS = {
    "view": lambda x, w: F.conv2d(x, w).view(2, -1).cumsum(1),
    "rows": lambda x, w: F.conv2d(x, w).view(8, -1) * 2,
    "strided": lambda x, w: F.conv2d(x, w).as_strided((3, 5), (17, 3), 2) * 2,
    "slices": lambda x, w: F.conv2d(x, w)[1:, 1::2, :, 1:].transpose(1, 3) * 2,
    "split_channels": lambda x, w: F.conv2d(x, w).view(2, 2, 2, 4, 3).transpose(1, 2) * 2,
    "unbatched": lambda x, w: F.max_pool2d(F.conv2d(x[0], w, padding="same"), 2),
    "odd_operands": lambda x, w: F.conv2d(x[:1, :, :1].expand(3, 4, 5, 5), w.transpose(0, 1), w[:, 0, 0, 0]),
    "channels_last": lambda x, w: F.conv2d(x.contiguous(memory_format=torch.channels_last), w).movedim(1, 3).view(-1),
    "depthwise": lambda x, w: F.conv2d(x, w[:, :1], w[0, :, 0, 0], 2, 1, groups=4),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, stride=2, output_padding=1),
    "changed_between": changed_between,
    "indices": lambda x, w: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)[1].to(x.dtype),
    "unpooled": lambda x, w: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
    "pool1d": lambda x, w: F.max_pool1d(x.flatten(2), 3),
    "layer_norm": lambda x, w: F.layer_norm(x.movedim(1, 3), [4], w[0, :, 0, 0]).view(-1),
    "batch_norm_training": lambda x, w: with_running_statistics(x, True),
    "batch_norm_testing": lambda x, w: with_running_statistics(x, False),
}


@pytest.mark.parametrize("frames", [0, 3])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_use_of_these_calls_means_what_it_means_in_torch(name, frames):
    check(lambda x, w: [FUNCTIONS[name](x, w)], None, (2, 4, 6, 5), [(4, 4, 3, 3)], frames)


def test_what_a_users_layer_saves_keeps_its_strides():
    def function(x):
        x = x.contiguous()
        return x * x, x

    check(function, lambda diff, saved: [2 * (diff.view(2, -1) * saved[0].view(2, -1)).view(diff.shape)], (2, 4, 3, 3))


@needs_kernels
def test_pooling_keeps_the_cheapest_winners_that_serve(calls):
    b, feeds = td.Builder(), {"x": torch.randn(2, 3, 6, 6)}
    top = b.add(ReLU(), b.add(BatchNorm(), b.add(Convolution(num_output=4, kernel_size=3), b.input("x", (2, 3, 6, 6)))))
    b.add(Pooling(kernel_size=2, stride=2), top, loss_weight=1)
    net, scope = b.build(phase="train"), td.Scope()
    net.init(scope)
    net.predict(scope, feeds)
    net.forward(scope, feeds)
    td.Solver(net, scope, td.SGD(lr=1)).step(feeds)
    winners = [call.args["winners"] for call in calls if call.op is torch.ops.torchdag.max_pool.default]
    assert [view and view.dtype for view in winners] == [None, torch.int64, torch.float32]
    assert not names(calls) & {"native_batch_norm", "native_batch_norm_backward"}


def test_torch_refuses_arguments_that_do_not_fit():
    class Wrong(td.Layer):
        replayable = True

        def forward(self, ctx, bottom):
            return F.conv2d(bottom, bottom.new_ones(3, 5, 1, 1))

    b = td.Builder()
    b.add(Wrong(), b.input("x", (2, 3, 4, 4)), name="y")
    with pytest.raises(td.Error, match=r'"y".*\[2, 3, 4, 4\] to have 5 channels'):
        b.build().predict(td.Scope(), {"x": torch.ones(2, 3, 4, 4)})


@pytest.mark.parametrize("channels", [3, 19])
def test_the_twins_and_the_kernels_give_torchs_indices_and_means(channels):
    torch.manual_seed(0)
    x = torch.randn(2, 7, 6, channels).round().movedim(3, 1)
    wanted, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    wanted_diff = aten.max_pool2d_with_indices_backward(wanted, x, [3], [2], [1], [1], False, indices)
    rows = torch.randn(5, channels) + 3
    norm = aten.native_layer_norm(rows, [channels], None, None, 1e-5)
    norm_diff = aten.native_layer_norm_backward(
        rows.sin(), rows, [channels], *norm[1:], None, None, [True, False, False]
    )
    for ops in td.kernels.twins, torch.ops.torchdag:
        top, winners, diff = map(torch.empty_like, (wanted, indices, x))
        ops.max_pool(x, (3, 3, 2, 2, 1, 1), top, winners)
        ops.max_pool_backward(wanted, winners, (3, 3, 2, 2, 1, 1), diff)
        assert_close([top, winners, diff], [wanted, indices, wanted_diff])
        top, mean, inverse_std, diff = map(torch.empty_like, (*norm, rows))
        ops.normalize_rows(rows, 1e-5, top, inverse_std, mean)
        ops.normalize_rows_backward(rows.sin(), rows, inverse_std, diff, mean)
        assert_close([top, mean, inverse_std, diff], [*norm, norm_diff[0]], rtol=1e-4, atol=1e-4)
