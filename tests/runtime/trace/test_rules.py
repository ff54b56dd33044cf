"""What the rules say of a call's results is what torch gives, for each layout of the arguments."""

import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from torchdag.runtime.trace import rules
from torchdag.runtime.trace.ir import Buffer, Call, View
from torchdag.runtime.trace.rules.trial import view_of
from torchdag.runtime.trace.schemas import describe_op
from torchdag.runtime.trace.sizes import Assumptions

SHAPES = [(2, 4, 4, 6), (1, 4, 4, 2), (2, 1, 4, 6), (2, 4, 1, 1), (2, 4, 6), (2, 4, 2, 3, 4)]
CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}

FUNCTIONS = {
    "convolution": lambda x, y: CONVOLUTIONS[x.dim()](x, y[:1].expand(3, *y.shape[1:]).clone(), padding=1, stride=2),
    "convolution by another": lambda x, y: CONVOLUTIONS[x.dim()](x, y, padding=1),
    "deconvolution": lambda x, y: x.dim() == 4 and F.conv_transpose2d(x, y.transpose(0, 1), stride=2, output_padding=1),
    "pooling": lambda x, y: x.dim() == 4 and F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(y, 3, 2, 1, True),
    "upsampling": lambda x, y: x.dim() == 4 and F.interpolate(x, (3, 5)) + F.interpolate(y, (3, 5), mode="bilinear"),
    "batch norm": lambda x, y: F.batch_norm(x, None, None, torch.ones(x.shape[1]), training=True),
    "layer norm": lambda x, y: F.layer_norm(x, x.shape[-2:], y[(0,) * (y.dim() - 2)]),
    "arithmetic": lambda x, y: torch.where(x > y, x * y[:1], y.exp() + x[:, :1]).clamp(min=0) / 2,
    "activations": lambda x, y: F.gelu(x) + F.elu(y) + F.leaky_relu(x) + F.hardswish(y) + F.softplus(x) + F.silu(y),
    "softmax": lambda x, y: x.softmax(1) + y.log_softmax(-1) + x.cumsum(0) + y.tril(),
    "reductions": lambda x, y: x.sum((0, 2)).sum() + y.mean(1, True).amax() + x.max(-1).values.sum() + y.logsumexp(1),
    "joins": lambda x, y: torch.cat([x, y], 1).sum() + torch.stack([x, y], 2).sum() + x.repeat(2, *[1] * x.dim()),
    "padding": lambda x, y: F.pad(x, (1, 2, 0, 1)).flip(1).roll(1, 2),
    "picking": lambda x, y: x.gather(1, y.argmax(1, True)) + y.index_select(1, torch.tensor([0])) + x.topk(1, 1).values,
    "indexing": lambda x, y: x.detach().contiguous()[:, torch.tensor([[0, 0]]), torch.tensor([[0], [0]])] + y.sum(),
    "losses": lambda x, y: (
        F.mse_loss(x, y) + F.smooth_l1_loss(x, y, reduction="none") + F.cross_entropy(x, y.argmax(1))
    ),
    "attention": lambda x, y: x.dim() == 4 and F.scaled_dot_product_attention(x, y, y),
    "products": lambda x, y: (x @ y.mT).sum() + x.flatten(1) @ y.flatten(1)[0],
    "views": lambda x, y: x[:, ::3].unsqueeze(1).expand(-1, 2, *x[:, ::3].shape[1:]).movedim(0, -1).squeeze().flatten(),
    "parts": lambda x, y: (
        x.split(3, 1)[0].unbind(0)[-1].unfold(0, 1, 2).sum() + x.diagonal().sum() + y.reshape(-1, 2).t()[1:]
    ),
    "group norm": lambda x, y: F.group_norm(x, 1, y.sum([0, *range(2, y.dim())]), y.mean([0, *range(2, y.dim())])),
    "edge padding": lambda x, y: (
        x.dim() < 5
        and F.pad(x, (0, x.shape[-1] // 2 - (x.shape[-1] == 2)) + (0, 0) * (x.dim() - 3), "reflect").sum()
        + F.pad(y, (1, 2) * (x.dim() - 2), "replicate")
    ),
    "adaptive pooling": lambda x, y: x.dim() == 4 and F.adaptive_avg_pool2d(x, 3) + F.adaptive_max_pool2d(y, 3),
    "other upsampling": lambda x, y: (
        x.dim() == 4 and F.interpolate(x, (3, 5), mode="bicubic") + F.interpolate(y, (3, 5), mode="nearest-exact")
    ),
    "pixel shuffle": lambda x, y: x.shape[-3] == 4 and F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2) * y,
    "shrinking": lambda x, y: F.hardshrink(x) + F.softshrink(y),
    "cross entropy": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()),
    "checks": lambda x, y: torch._assert_async((x == x).all(), "NaN") or x * (y > 0).any((0, 2), keepdim=True),
    "factories": lambda x, y: torch.ones_like(x) + x.new_full(x.shape, 2) + y.double() + torch.eye(1),
}


def described(value):
    """Strides mean nothing on an axis of size 1."""
    if not isinstance(value, torch.Tensor | View):
        return value
    strides = value.strides if isinstance(value, View) else value.stride()
    return value.dtype, [
        (size, stride if size > 1 else None) for size, stride in zip(value.shape, strides, strict=True)
    ]


def as_view(value):
    if not isinstance(value, torch.Tensor):
        return value
    return view_of(value, Buffer(value.untyped_storage().nbytes(), value.device))


class Comparing(TorchDispatchMode):
    compared = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results, info = op(*args, **(kwargs or {})), describe_op(op)
        if not info.returns_arguments:
            passed = dict(zip(info.defaults, args, strict=False)) | (kwargs or {})
            found = rules.find_results(Call(op, tree_map(as_view, passed), (), None))
            found = tree_leaves(found, is_leaf=lambda value: isinstance(value, View))
            assert [*map(described, found)] == [*map(described, tree_leaves(results))], (op, tree_map(described, args))
            self.compared += 1
        return results


def layouts(shape):
    blob = torch.randn(shape)
    return blob, blob.movedim(1, -1).contiguous().movedim(-1, 1), blob.mT.contiguous().mT


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rules_give_torchs_shapes_strides_and_dtypes(name):
    """Autograd makes the calls of the backward ops."""
    with Assumptions(()).active(), Comparing() as mode:
        for shape in SHAPES:
            for x, y in itertools.product(layouts(shape), repeat=2):
                result = FUNCTIONS[name](x.detach().requires_grad_(), y.detach().requires_grad_())
                if result is not False:
                    result.backward(torch.ones_like(result))
    assert mode.compared > 100
