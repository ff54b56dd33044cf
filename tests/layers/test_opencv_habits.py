"""Options and shapes that deploy files for OpenCV have."""

import pytest
import torch

import torchdag as td
from torchdag.layers import BatchNorm, Bias, Eltwise, Scale


def net_of(layer, *shapes, **options):
    b = td.Builder()
    b.add(layer, *(b.input(name, shape) for name, shape in zip("xg", shapes, strict=False)), name="y")
    return b.build(**options)


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (Scale(axis=0), torch.mul),
        (Scale(), torch.mul),
        (Bias(axis=0), torch.add),
        (Eltwise(operation="PROD"), torch.mul),
    ],
)
def test_a_gate_is_spread_over_each_plane(layer, reference):
    net, scope = net_of(layer, (2, 3, 2, 3), (2, 3, 1, 1)), td.Scope()
    for shape in ((2, 3, 2, 3), (4, 3, 5, 1), (1, 3, 1, 1)):
        x, g = torch.randn(shape, requires_grad=True), torch.randn(*shape[:2], 1, 1, requires_grad=True)
        wanted, diff = reference(x, g), torch.randn(shape)
        torch.testing.assert_close(net.forward(scope, {"x": x, "g": g})["y"], wanted)
        diffs = net.backward(scope, {"y": diff}, wrt=["x", "g"])
        torch.testing.assert_close((diffs["x"], diffs["g"]), torch.autograd.grad(wanted, (x, g), diff))


@pytest.mark.parametrize("layer", [Scale(axis=0), Scale(), Eltwise(operation="PROD")])
@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (1, 3, 1, 1), (2, 3, 4, 1), (2, 3, 1)])
def test_nothing_else_is_spread(layer, shape):
    with pytest.raises(td.Error, match='Layer "y"'):
        net_of(layer, (2, 3, 4, 4), shape)


def test_only_training_minds_the_moving_average_fraction():
    net, scope = net_of(BatchNorm(moving_average_fraction=999.982, eps=0), (2, 1), phase="test"), td.Scope()
    net.init(scope)
    for blob, value in zip(net.params(scope)["y"], (2.0, 8.0, 2.0), strict=True):
        blob.data = torch.tensor([value])
    feeds = {"x": torch.tensor([[3.0], [7.0]])}
    assert net.predict(scope, feeds)["y"].tolist() == [[1.0], [3.0]]
    with pytest.raises(td.Error, match='"y".*moving_average_fraction must be from 0 to 1, not 999.982'):
        net.with_state(phase="train").forward(scope, feeds)
