"""Ways to run one layer by itself."""

import torch
from torch.testing import assert_close

import torchdag as td


class OneLayer:
    """A net of one layer, with bottoms x0, x1... and tops y0, y1..."""

    def __init__(self, layer, *bottoms, tops=1, phase="train", dtype=torch.float32):
        self.feeds = {f"x{i}": torch.as_tensor(bottom) for i, bottom in enumerate(bottoms)}
        builder = td.Builder("one")
        handles = [builder.input(name, tuple(bottom.shape)) for name, bottom in self.feeds.items()]
        builder.add(layer, *handles, name="tested", tops=[f"y{i}" for i in range(tops)])
        self.net, self.scope = builder.build(phase=phase), td.Scope(dtype=dtype)
        self.net.init(self.scope, seed=0)
        self.params = self.net.params(self.scope).get("tested", [])

    def forward(self, top="y0"):
        return self.net.forward(self.scope, self.feeds)[top]

    def backward(self, top_diff=None, wrt="x0"):
        return self.net.backward(self.scope, {} if top_diff is None else {"y0": top_diff}, wrt=[wrt])[wrt]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def one_layer(layer, bottoms, dtype=torch.float64, device="cpu", **options):
    """A net with bottoms x0, x1... and tops y0, y1..., its scope and its feeds."""
    feeds = {f"x{i}": bottom for i, bottom in enumerate(bottoms)}
    builder, scope = td.Builder("one"), td.Scope(device=device, dtype=dtype)
    handles = [builder.input(name, bottom.shape) for name, bottom in feeds.items()]
    tops = [f"y{i}" for i in range(layer.top_count[0])]
    builder.add(layer, *handles, name="tested", tops=tops, **options)
    net = builder.build()
    net.init(scope, seed=0)
    return net, scope, feeds


def assert_matches(layer, bottoms, reference):
    """`reference` takes the bottoms and then the parameters, and returns a list of the tops."""
    net, scope, feeds = one_layer(layer, bottoms, loss_weight=[0.0] * layer.top_count[0])  # the seeds alone count
    blobs = net.params(scope).get("tested", [])
    for blob, values in zip(blobs, draw(*(blob.shape for blob in blobs)), strict=True):
        blob.data = values
    leaves = [tensor.clone().requires_grad_() for tensor in (*bottoms, *(blob.data for blob in blobs))]
    tops = {f"y{i}": top for i, top in enumerate(reference(*leaves))}
    seeds = dict(zip(tops, (seed.cos() for seed in draw(*(top.shape for top in tops.values()))), strict=True))
    torch.autograd.backward(list(tops.values()), list(seeds.values()))
    diffs = {name: leaves[i].grad for i, name in enumerate(feeds) if layer.differentiable(i)}

    assert_close(net.predict(scope, feeds), tops)
    assert_close(net.forward(scope, feeds), tops)
    assert_close(net.backward(scope, seeds, wrt=list(diffs)), diffs)
    assert_close([blob.diff for blob in blobs], [leaf.grad for leaf in leaves[len(bottoms) :]])
    for name, diff in diffs.items():
        assert_close(net.backward(scope, seeds, wrt=[name])[name], diff)
