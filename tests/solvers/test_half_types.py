"""Sums and updates in the half types. bfloat16 cannot count past 256 by itself, nor float16 past 2048."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchdag as td
from torchdag import layers

HALF = torch.bfloat16
ONE = {"x": torch.ones(1, 1)}
each_half_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


class Product(td.Layer):
    """A user's layer, whose `addmm_` needs the diff in the scope's dtype."""

    def params(self, bottoms):
        return [layers.Param((1, 1), layers.Filler(value=1))]

    def forward(self, ctx, bottom):
        ctx.save(bottom)
        return bottom @ ctx.params[0]

    def backward(self, ctx, top_diff):
        ctx.param_diffs[0].addmm_(ctx.saved[0].t(), top_diff)
        return top_diff @ ctx.params[0].t()


class ReplayedProduct(Product):
    replayable = True


class DerivedProduct(ReplayedProduct):
    backward = td.Layer.backward


def summing(layer, shape=(1, 1)):
    """A net whose loss is the sum of the layer's top."""
    b = td.Builder("summing")
    b.add(layer, b.input("x", shape), name="layer", loss_weight=1)
    return b.build()


def ready(net, dtype=HALF, device="cpu"):
    net.init(scope := td.Scope(device, dtype))
    return scope


def weight(net, scope):
    return net.params(scope)["layer"][0]


def add_diffs(net, scope, *values):
    for value in values:
        net.forward(scope, {"x": torch.full((1, 1), value)})
        net.backward(scope)


@each_half_type
@pytest.mark.parametrize(
    "layer", [layers.Scale(), Product(), ReplayedProduct(), DerivedProduct()], ids=lambda it: it.type
)
def test_diffs_add_up_over_calls_and_children(layer, dtype, device):
    net = summing(layer)
    scope = ready(net, dtype, device)
    held = weight(net, scope).diff
    add_diffs(net, scope, 4096.0, *[1.0] * 16)
    add_diffs(net, scope.child(), *[1.0] * 16)
    assert (held.item(), held.dtype) == (4128, dtype)
    net.zero_diffs(scope)
    add_diffs(net, scope, 1.0)
    assert held.item() == 1


def test_a_write_into_a_diff_counts():
    net = summing(layers.Scale())
    solver = td.Solver(net, scope := td.Scope(dtype=HALF), td.SGD(lr=1))
    add_diffs(net, scope, 1024.0, 1.0)
    weight(net, scope).diff.fill_(3)
    add_diffs(net, scope, 1.0)
    weight(net, scope).diff.mul_(2)
    solver.update()
    assert (weight(net, scope).data.item(), weight(net, scope).diff.item()) == (1 - 8, 0)


def test_diffs_add_up_over_iter_size():
    net = summing(layers.Scale())
    solver = td.Solver(net, td.Scope(dtype=HALF), td.SGD(lr=1), iter_size=512, clip_gradients=1000)
    outputs = solver.step(*[ONE] * 512)
    assert (solver.gradient_norm.item(), weight(net, solver.scope).data.item(), outputs["layer"].item()) == (512, 0, 1)


def test_diffs_add_up_over_layers_that_share_a_parameter():
    b = td.Builder("shared")
    x = b.input("x", (1, 1))
    for index, loss_weight in enumerate([1024, *[1] * 8, 1024]):
        b.add(layers.Scale(), x, name=f"layer{index or ''}", params=td.ParamSpec(name="w"), loss_weight=loss_weight)
    b.add(layers.Scale(), x, name="last", params=td.ParamSpec(name="w"), loss_weight=8)
    scope = ready(net := b.build())
    add_diffs(net, scope, 1.0)
    assert weight(net, scope).diff.item() == net.loss(scope).item() == 2064


@pytest.mark.parametrize("options", [{}, {"disable": ["hoist_from_loops"]}, {"recompute": True}], ids=str)
@pytest.mark.parametrize(
    "layer", [layers.InnerProduct(num_output=1), layers.Scale(), Product(), ReplayedProduct()], ids=lambda it: it.type
)
def test_diffs_add_up_over_frames(layer, options, device):
    b = td.Builder("cell")
    b.add(layers.Add(), b.add(layer, b.input("x", (1, 1)), name="layer"), b.input("h_prev", (1, 1)), top="h")
    net = td.unroll(b.build(), {"h_prev": "h"}, ["h"], recompute="recompute" in options)
    net = net.with_state(disable=options.get("disable", []))
    net.forward(scope := ready(net, device=device), {"x": torch.ones(640, 1, 1)}, outputs=["h_final"])
    net.backward(scope, {"h_final": torch.ones(1, 1)})
    assert all(blob.diff.item() == 640 for blob in net.params(scope)["layer"])


@pytest.mark.parametrize("recompute", [False, True])
def test_a_static_inputs_diff_adds_up_over_frames(recompute):
    b = td.Builder("cell")
    b.add(layers.Add(), *(b.input(name, (1, 1)) for name in ("x", "bias", "h_prev")), top="h")
    net = td.unroll(b.build(), {"h_prev": "h"}, ["h"], static=["bias"], recompute=recompute)
    net.forward(scope := ready(net), {"x": torch.ones(640, 1, 1), "bias": torch.ones(1, 1)}, outputs=["h_final"])
    assert net.backward(scope, {"h_final": torch.ones(1, 1)}, wrt=["bias"])["bias"].item() == 640


def test_a_loop_has_one_product_for_a_weights_diff():
    b = td.Builder("cell")
    b.add(layers.InnerProduct(num_output=3, bias_term=False), b.input("h_prev", (2, 3)), name="layer", top="g")
    b.add(layers.Add(), "g", b.input("x", (2, 3)), top="h")
    net = td.unroll(b.build(), {"h_prev": "h"}, ["h"])
    net.forward(scope := ready(net), {"x": torch.ones(5, 2, 3)})
    text = td.explain(lambda: net.backward(scope, {"h": torch.ones(5, 2, 3)}))
    assert "[3x10 bfloat16]" in text and "5x3x3" not in text


@each_half_type
def test_a_row_that_a_batch_looks_up_often(dtype, device):
    net = summing(layers.Embed(input_dim=2, num_output=1), (5120,))
    net.forward(scope := ready(net, dtype, device), {"x": torch.ones(5120)})
    net.backward(scope)
    assert weight(net, scope).diff.flatten().tolist() == [0, 5120]


@pytest.mark.parametrize("layer", [layers.Add(), layers.Eltwise()], ids=lambda it: it.type)
def test_many_bottoms_and_the_split_before_them(layer):
    b = td.Builder("many")
    b.add(layer, *[b.input("x", (1, 1))] * 320, name="y")
    scope = ready(net := b.build())
    assert net.forward(scope, ONE)["y"].item() == 320
    assert net.backward(scope, {"y": torch.ones(1, 1)}, wrt=["x"])["x"].item() == 320


def test_a_loss_is_weighted_before_it_is_rounded():
    b = td.Builder("large")
    b.add(layers.AbsVal(), b.input("x", (128,)), loss_weight=1 / 1024)
    scope = ready(net := b.build(), torch.float16)
    net.forward(scope, {"x": torch.full((128,), 1024.0)})
    assert net.loss(scope).item() == 128


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(1, 1), nn.Embedding(1, 1)

    def forward(self, xs, static):
        def step(x, h):
            return h, h + self.linear(x) + self.table(x.long()[:, 0] - 1) + static * x

        return {"loss": td.scan(step, xs, torch.zeros_like(static))[1].sum()}


def test_the_gradients_of_a_scan(device):
    cell, xs = Cell().to(device, HALF), torch.ones(640, 1, 1, dtype=HALF, device=device)
    static = xs[0].clone().requires_grad_()
    cell(xs, static)["loss"].backward()
    assert [tensor.grad.item() for tensor in (*cell.parameters(), static)] == [640] * 4

    net, scope = td.from_torch(cell, xs, static)
    net.forward(scope, {"xs": xs, "static": static})
    assert net.backward(scope, wrt=["static"])["static"].item() == 640
    assert [blob.diff.item() for blobs in net.params(scope).values() for blob in blobs] == [640] * 3


@pytest.mark.parametrize(
    "spread",
    [
        lambda x, index: x[index],
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.gather(0, index[:, None]),
        lambda x, index: x.take(index),
        lambda x, index: F.interpolate(x[None, None], (32, 20)),
        lambda x, index: F.interpolate(x[None, None], (32, 20), mode="bilinear"),
    ],
    ids=["index", "index_select", "gather", "take", "nearest", "bilinear"],
)
def test_traced_code_that_spreads_one_value_widely(spread):
    feeds = {"x": torch.ones(1, 1, dtype=HALF), "index": torch.zeros(640, dtype=torch.int64)}
    net, scope = td.from_torch(lambda x, index: {"loss": spread(x, index).sum()}, *feeds.values())
    net.forward(scope, feeds)
    assert net.backward(scope, wrt=["x"])["x"].item() == 640


def peaked(shape):
    """Zeros and ones in turn, with one maximum in the middle."""
    x = torch.arange(torch.Size(shape).numel()).remainder(2).float().view(shape)
    x[tuple(size // 2 for size in shape)] = 2
    return x


def assert_near(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        assert_close(mine.double().cpu(), theirs.cpu(), rtol=0.01, atol=0.01)


def diffs_in(dtype, net, scope, x):
    """Of the input and the parameters, for the sum of the output."""
    scope = scope.copy(dtype=dtype)
    ((name, top),) = net.forward(scope, {net.inputs[0]: x}).items()
    diffs = net.backward(scope, {name: torch.ones_like(top)}, wrt=net.inputs)
    return [*diffs.values(), *(blob.diff for blobs in net.params(scope).values() for blob in blobs)]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (layers.Convolution(num_output=2, kernel_size=2), (1500, 2, 3, 3)),
        (layers.Convolution(num_output=2, kernel_size=2, dilation=2), (1500, 2, 3, 3)),
        (layers.Deconvolution(num_output=2, kernel_size=2), (1500, 2, 2, 2)),
        (layers.Pooling(pool="AVE", kernel_size=30), (1, 1, 60, 60)),
        (layers.Pooling(kernel_size=30), (1, 1, 60, 60)),
    ],
    ids=["convolution", "dilated", "deconvolution", "average", "maximum"],
)
def test_a_layer_whose_kernel_sums_many_diffs(layer, shape, device):
    net, x = summing(layer, shape), peaked(shape)
    scope = ready(net, device=device)
    assert_near(diffs_in(HALF, net, scope, x), diffs_in(torch.float64, net, scope, x))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (nn.Conv1d(2, 2, 2), (1500, 2, 3)),
        (nn.LayerNorm(2), (1500, 2)),
        (nn.MaxPool1d(900, 1), (1, 1, 1800)),
        (nn.AdaptiveAvgPool2d(30), (1, 1, 1, 1)),
        (nn.AdaptiveMaxPool3d(10), (1, 1, 1, 1, 1)),
        (nn.ReplicationPad1d(400), (1, 1, 1)),
        (nn.Unfold(24, padding=23), (1, 1, 1, 1)),
        (lambda x: x.unfold(0, 400, 1) * 2, (800,)),
        (lambda x: x.cummax(0).values, (1500,)),
        (lambda x: F.grid_sample(x, x.new_zeros(1, 30, 30, 2), align_corners=False), (1, 1, 1, 1)),
    ],
    ids=["conv", "norm", "max", "adaptive_avg", "adaptive_max", "pad", "im2col", "unfold", "cummax", "grid_sample"],
)
def test_traced_code_whose_kernel_sums_many_diffs(function, shape, device):
    x = peaked(shape)
    net, scope = td.from_torch(function, x)
    parameters = [*function.to(HALF).double().parameters()] if isinstance(function, nn.Module) else []
    leaf = x.double().requires_grad_()
    expected = torch.autograd.grad(function(leaf).sum(), [leaf, *parameters])
    assert_near(diffs_in(HALF, net, scope.copy(device=device), x), expected)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm1d(2, momentum=0.01),
        nn.BatchNorm1d(2, momentum=0.01, affine=False),
        nn.InstanceNorm1d(2, momentum=0.01, affine=True, track_running_stats=True),
    ],
    ids=["batch", "plain", "instance"],
)
def test_the_running_statistics_of_a_traced_norm(norm, device):
    x, diff = torch.randn(2, 4, 2, 5, generator=torch.Generator().manual_seed(0)).to(HALF).float()
    norm.running_mean.fill_(10), norm.running_var.fill_(10)
    x = x + 8
    net, scope = td.from_torch(norm, x)
    scope = scope.copy(device=device, dtype=HALF)
    x = x.to(HALF).float().requires_grad_()
    for phase in ["train"] * 50 + ["test"]:
        if phase == "test":
            net, norm = net.with_state(phase="test"), norm.eval()
        found, expected = net.forward(scope, {"input": x})["output"], norm(x)
    assert_close(net.state_dict(scope)["running_mean"].cpu(), norm.running_mean, rtol=2e-3, atol=0)
    assert_close(net.state_dict(scope)["running_var"].cpu(), norm.running_var, rtol=2e-3, atol=0)
    assert_close(found.float().cpu(), expected, rtol=0.02, atol=0.02)
    gradient = net.backward(scope, {"output": diff}, wrt=["input"])["input"]
    assert_close(gradient.float().cpu(), torch.autograd.grad(expected, x, diff)[0], rtol=0.02, atol=0.02)


@each_half_type
@pytest.mark.parametrize(
    "optimizer", [td.SGD(lr=1e-4), td.Adam(lr=1e-4), td.AdamW(lr=1e-4)], ids=["SGD", "Adam", "AdamW"]
)
def test_small_updates_add_up(optimizer, dtype, device):
    net = summing(layers.Scale())
    half, full = (td.Solver(net, td.Scope(device, it), optimizer) for it in (dtype, torch.float32))
    program, programmed = td.Program(net, optimizer), ready(net, dtype, device)
    for _ in range(100):
        half.step(ONE), full.step(ONE), program.run(programmed, ONE)
    expected = weight(net, full.scope).data.to(dtype)
    assert expected < 0.995
    assert weight(net, half.scope).data == weight(net, programmed).data == expected


def test_a_change_to_a_parameter_counts_at_once():
    net = summing(layers.Scale())
    solver = td.Solver(net, scope := td.Scope(dtype=HALF), td.SGD(lr=2**-10))
    blob = weight(net, scope)
    solver.step(ONE)
    blob.data.fill_(4)
    assert [solver.step(ONE)["layer"].item() for _ in range(17)][::16] == [4, 4 - 2**-6]

    # Whatever gives a parameter values starts it afresh, even if they are the ones that it shows.
    start = ready(net)
    for restart in (
        lambda: setattr(blob, "data", 1.0),
        lambda: net.load_state_dict(scope, net.state_dict(start)),
        lambda: scope.copy_from(start),
    ) * 2:
        restart()
        solver.step(ONE)
        assert blob.data.item() == 1


def test_an_average_takes_small_shares():
    net = summing(layers.Scale())
    average, source = ready(net), ready(net)
    weight(net, source).data = 2.0
    for _ in range(200):
        average.copy_from(source, tau=0.001)
    assert weight(net, average).data == torch.tensor(2 - 0.999**200).to(HALF)


def classifier():
    b = td.Builder("classifier")
    top = b.add(layers.InnerProduct(num_output=32), b.input("x", (32, 16)), name="hidden")
    top = b.add(layers.ReLU(), b.add(layers.Scale(bias_term=True), b.add(layers.BatchNorm(), top)))
    scores = b.add(layers.InnerProduct(num_output=4), top, name="scores")
    b.add(layers.SoftmaxWithLoss(), scores, b.input("label", (32,)), name="loss")
    return b.build()


def examples(count):
    generator = torch.Generator().manual_seed(0)
    teacher, x = torch.randn(16, 4, generator=generator), torch.randn(count, 16, generator=generator)
    return x, (x @ teacher).argmax(1)


@pytest.mark.parametrize("optimizer", [td.SGD(lr=0.004), td.Adam(lr=2e-4)], ids=["SGD", "Adam"])
def test_bfloat16_reaches_the_accuracy_of_float32(optimizer):
    """With rates so low that most steps are too small for bfloat16."""
    net, (x, labels), accuracies = classifier(), examples(8000), []
    batches = list(zip(x[:4000].split(32), labels[:4000].split(32), strict=True))
    for dtype in (torch.float32, HALF):
        solver = td.Solver(net, td.Scope(dtype=dtype), optimizer)
        for batch in batches * 20:
            solver.step(batch)
        scores = net.with_state(phase="test").predict(solver.scope, {"x": x[4000:]}, ["scores"])["scores"]
        accuracies.append((scores.argmax(1) == labels[4000:]).double().mean().item())
    assert accuracies[0] > 0.8
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.01)


@each_half_type
def test_snapshots_and_copies_go_on_as_the_original_does(dtype, tmp_path):
    net, batch = classifier(), examples(32)
    original, restored = (td.Solver(net, td.Scope(dtype=dtype), td.Adam(lr=1e-4)) for _ in range(2))
    for _ in range(5):
        original.step(batch)
    restored.restore(original.snapshot(tmp_path / "run"))
    solvers = [original, restored, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    for solver in solvers:
        for _ in range(20):
            solver.step(batch)
    for solver in solvers[1:]:
        assert_close(net.state_dict(solver.scope), net.state_dict(original.scope), rtol=0, atol=0)


def test_copies_of_a_scope_keep_the_exact_diffs():
    net = summing(layers.Scale())
    add_diffs(net, scope := ready(net), 1024.0, 3.0)
    for twin in scope.copy(), pickle.loads(pickle.dumps(scope)):
        add_diffs(net, twin, 3.0)
        assert weight(net, twin).diff.item() == 1032  # the nearest to 1030
