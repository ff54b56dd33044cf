"""Whatever torch code does after a product, inference gives what float64 does, with packed weights and without."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td

CHANNELS = 20
PRODUCTS = {
    "1x1": lambda: nn.Conv2d(CHANNELS, CHANNELS, 1),
    "winograd": lambda: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False),
    "groups": lambda: nn.Conv2d(CHANNELS, CHANNELS, (1, 3), padding=(0, 1), groups=4),
    "depthwise": lambda: nn.Conv2d(CHANNELS, CHANNELS, 5, padding=2, groups=CHANNELS),
}
# y is the product of x. Both `row` and `m.norm` have numbers for each channel.
ENDINGS = {
    "residual": lambda m, x, y, row: (m.norm(y) + x).relu(),
    "in place": lambda m, x, y, row: y.mul_(row).add_(x).sub_(0.5).relu_(),
    "into its input": lambda m, x, y, row: x.add_(y),
    "two products": lambda m, x, y, row: F.relu6(m.norm(m.product(x.tanh())) + y),
    "scaled after a sum": lambda m, x, y, row: F.leaky_relu((y + x) * row - row, 0.2),
    "reversed": lambda m, x, y, row: row - 3 / (y.abs() + 1) + (2 - m.product(x)) / 4,
    "after the activation": lambda m, x, y, row: (F.prelu(y, row.flatten()) + row).clamp(max=0.5).clamp(min=0.1),
    "crossed bounds": lambda m, x, y, row: y.clamp(min=0.5, max=0.1) + m.product(x).clamp(max=0.1).relu(),
    "read twice": lambda m, x, y, row: y.relu() * y + (y + y),
    "not by channel": lambda m, x, y, row: (y * x[:, :1] + m.product(x).add(x[:1, :, :1])).relu(),
    "transposed": lambda m, x, y, row: (y.transpose(2, 3) + x).relu(),
    "a part": lambda m, x, y, row: torch.cat([y[:, 4:].relu(), m.product(x).relu(), x], 1),
    "chained": lambda m, x, y, row: m.product(m.product((y / 2).relu()).add(x).relu()),
}


class Block(nn.Module):
    def __init__(self, product, ending):
        super().__init__()
        self.first, self.product, self.norm, self.ending = (
            nn.Conv2d(3, CHANNELS, 1),
            product,
            nn.BatchNorm2d(CHANNELS),
            ending,
        )
        self.row = nn.Parameter(torch.randn(CHANNELS, 1, 1))
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2), self.norm.weight.data.normal_()

    def forward(self, image):
        x = self.first(image)
        return F.avg_pool2d(self.ending(self, x, self.product(x), self.row), 1)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_what_follows_a_convolution(product, ending):
    torch.manual_seed(0)
    block, x = Block(PRODUCTS[product](), ENDINGS[ending]).eval(), torch.randn(2, 3, 19, 19)
    net, scope = td.from_torch(block, x)
    wanted = block.double()(x.double()).float()
    assert_close([*net.predict(scope, {"image": x}).values()], [wanted], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("product", PRODUCTS)
def test_gradients_through_the_same_kernels(product):
    torch.manual_seed(0)
    block = Block(PRODUCTS[product](), lambda m, x, y, row: (m.norm(y) + x).tanh()).eval()
    x, seed = torch.randn(3, 3, 17, 18), torch.randn(3, CHANNELS, 17, 18)
    net, scope = td.from_torch(block, x)
    (name,) = net.forward(scope, {"image": x})
    diffs = net.backward(scope, {name: seed}, wrt=["image"])
    block.double()(x := x.double().requires_grad_()).backward(seed.double())
    assert_close(diffs["image"], x.grad.float(), rtol=1e-4, atol=1e-4)
    found = {tuple(blob.shape): blob.diff for blobs in net.params(scope).values() for blob in blobs}
    for weight in block.first.weight, block.product.weight:
        assert_close(found[tuple(weight.shape)], weight.grad.float(), rtol=1e-4, atol=1e-3)


class Dense(nn.Linear):
    def __init__(self, ending):
        super().__init__(CHANNELS, CHANNELS)
        self.ending = ending
        self.register_buffer("divisors", torch.arange(CHANNELS) % 2.0)

    def forward(self, x):
        return self.ending(self, super().forward(x))


@pytest.mark.parametrize(
    "ending",
    [lambda m, y: F.prelu(y, y[0]), lambda m, y: (y / m.divisors).clamp(-5, 5)],
    ids=["its own slope", "divided by zero"],
)
def test_what_follows_a_single_row(ending):
    torch.manual_seed(0)
    dense, x = Dense(ending), torch.randn(1, CHANNELS)
    net, scope = td.from_torch(dense, x)
    assert_close(net.predict(scope, {"x": x})["output"], dense(x))
