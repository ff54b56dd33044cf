"""Recording sees no values, and tries an op that has no rule on zeros. No check may fail on those."""

import pytest
import torch
from nets import ready
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Add, Convolution, Pooling, SoftmaxWithLoss


class Inverse(td.Layer):
    replayable = True

    def forward(self, ctx, matrices):
        ctx.save(top := torch.linalg.inv(matrices))
        return top

    def backward(self, ctx, top_diff):
        return -ctx.saved[0].mT @ top_diff @ ctx.saved[0].mT


class Whitened(td.Layer):
    replayable = True

    def forward(self, ctx, matrices):
        left, _, right = torch.linalg.svd(matrices / matrices.norm())
        return left @ right


def matrices(*batch):
    return torch.rand(*batch, 3, 3, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(3)


def test_labels_may_be_pooled_and_then_shifted(device):
    b = td.Builder()
    label = b.add(Add(), b.add(Pooling(kernel_size=2, stride=2), b.input("map", (2, 1, 6, 6))), b.input("shift", (1,)))
    b.add(SoftmaxWithLoss(), b.input("x", (2, 3, 3, 3)), label, name="loss")
    net, scope = b.build(), td.Scope(device)
    feeds = {"x": matrices(2, 3), "map": torch.full((2, 1, 6, 6), 2), "shift": torch.tensor([-1])}
    wanted = F.cross_entropy(feeds["x"], torch.ones(2, 3, 3, dtype=torch.int64))
    assert_close(net.predict(scope, feeds)["loss"].cpu(), wanted)
    with pytest.raises(td.Error, match=r'"loss".*index 3'):
        net.forward(scope, feeds | {"shift": torch.tensor([1])})


@pytest.mark.parametrize("layer", [Inverse(), Whitened()], ids=lambda layer: layer.type)
def test_a_convolution_may_feed_linear_algebra(layer, device):
    b, x = td.Builder(), matrices(2, 1)
    b.add(layer, b.add(Convolution(num_output=1, kernel_size=1), b.input("x", x.shape), name="conv"), name="y")
    net = b.build()
    scope = ready(net, device, torch.float32)
    net.params(scope)["conv"][0].data = 2
    wanted = torch.linalg.inv(2 * x) if isinstance(layer, Inverse) else layer.forward(None, x)
    assert_close(net.predict(scope, {"x": x})["y"].cpu(), wanted)


@pytest.mark.parametrize("executor", ["simple", "dag", "cuda_graph"])
def test_a_step_may_invert_its_frame_and_every_run_reports_a_singular_one(executor, device):
    b, x = td.Builder(), matrices(4, 2).double().requires_grad_()
    b.add(Inverse(), b.input("x", x.shape[1:]), name="y")
    net, scope = td.unroll(b.build()).with_state(executor=executor), td.Scope(device, torch.float64)
    (y := torch.linalg.inv(x)).backward(x.detach())
    for _ in range(3):
        assert_close(net.forward(scope, {"x": x})["y"].cpu(), y)
        assert_close(net.backward(scope, {"y": x}, ["x"])["x"].cpu(), x.grad)
        with pytest.raises(td.Error, match=r'"y".*singular'):
            net.forward(scope, {"x": x.index_fill(0, torch.tensor(2), 0)})


def test_a_layer_may_return_a_tensor_from_outside_its_call():
    table = torch.arange(3.0)

    class Table(td.Layer):
        replayable = True

        def forward(self, ctx, bottom):
            return table

    b = td.Builder()
    b.add(Table(), b.input("x", (3,)), name="y")
    net, scope = b.build(), td.Scope()
    for run in net.forward, net.predict, net.forward:
        assert run(scope, {"x": torch.zeros(3)})["y"].add_(1).tolist() == [1, 2, 3]


def test_dropping_an_unused_dropout_leaves_later_masks_alone():
    b, feeds, masks = td.Builder(), {"x": torch.ones(1, 1, 1, 64)}, []
    x = b.input("x", (1, 1, 1, 64))
    b.add(
        td.layers.Convolution(num_output=1, kernel_size=1), b.add(td.layers.Dropout(), x, name="d"), x, tops=["a", "b"]
    )
    for disable in [], ["drop_dead_calls"]:
        net = b.build(disable=disable)
        net.init(scope := td.Scope())
        net.predict(scope, feeds, ["b"])
        masks.append(net.predict(scope, feeds, ["d"])["d"])
    assert torch.equal(*masks)
