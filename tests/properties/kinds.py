"""The kinds of layer in a random net, each with its formula. One that does not fit the bottom adds nothing."""

from math import log, prod

import numpy as np
import torch
from torch.nn import functional

import torchdag as td
from torchdag import layers
from torchdag.layers import Param

MOST_LOSS = -log(torch.finfo(torch.float32).tiny)
WEIGHTS = {}  # how often each kind is tried


def kind(weight):
    def listed(function):
        WEIGHTS[function] = weight
        return function

    return listed


class NumpySine(td.Layer):
    """gain * sin(x). It is not replayable, so it runs in Python on every call."""

    def params(self, bottoms):
        return [Param((1,))]

    def forward(self, ctx, bottom):
        ctx.save(bottom.numpy())
        return torch.from_numpy(np.sin(bottom.numpy())) * ctx.params[0]

    def backward(self, ctx, top_diff):
        bottom = torch.from_numpy(ctx.saved[0])
        if ctx.param_diffs[0] is not None:
            ctx.param_diffs[0].add_((top_diff * bottom.sin()).sum())
        return top_diff * bottom.cos() * ctx.params[0]


class Stutter(td.Layer):
    """Repeats the first row once or twice, by the size of the first element."""

    dynamic = True

    def forward(self, ctx, bottom):
        return stuttered(bottom)

    def backward(self, ctx, top_diff):
        extra = len(top_diff) - ctx.bottom_shapes[0][0]
        return torch.cat([top_diff[: extra + 1].sum(0, keepdim=True), top_diff[extra + 1 :]])


USER_LAYERS = (NumpySine, Stutter)


def stuttered(x):
    return torch.cat([x[:1]] * (1 + int(x.flatten()[0].abs() > 0.4321)) + [x])


def along(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def any_axis(net, rng, shape):
    """None if there is none that may be changed."""
    return rng.choice([*range(net.by_rows, len(shape))] or [None])


SELECTING = [
    (layers.ReLU(), lambda x: torch.where(x > 0, x, 0)),
    (layers.ReLU(), lambda x: torch.where(x > 0, x, 0)),
    (layers.ReLU(negative_slope=0.25), lambda x: torch.where(x > 0, x, x / 4)),
    (layers.AbsVal(), torch.abs),
    (layers.Clip(min=-0.625, max=0.875), lambda x: x.clamp(-0.625, 0.875)),
    (layers.Dropout(dropout_ratio=0), lambda x: x),
    (layers.Power(), lambda x: x),
]
SMOOTH = [
    (layers.TanH(), torch.tanh),
    (layers.Sigmoid(), torch.sigmoid),
    (layers.ELU(), functional.elu),
    (layers.BNLL(), lambda x: torch.logaddexp(x, torch.zeros_like(x))),
    (layers.Swish(beta=1.5), lambda x: x * torch.sigmoid(1.5 * x)),
    (layers.Power(power=2, scale=0.25, shift=0.5), lambda x: (x / 4 + 0.5) ** 2),
    (layers.Power(scale=-1.5, shift=1), lambda x: 1 - 1.5 * x),
]


@kind(5)
def rectifier(net, rng, x, shape):
    net.add(*rng.choice(SELECTING), x, role="selects")


@kind(6)
def activation(net, rng, x, shape):
    net.add(*rng.choice(SMOOTH), x)


@kind(1)
def exponential(net, rng, x, shape):
    x = net.add(layers.Exp(scale=0.5), lambda x: (x / 2).exp(), net.add(layers.TanH(), torch.tanh, x))
    if rng.random() < 0.5:
        net.add(layers.Log(shift=1), torch.log1p, x)


@kind(2)
def softmax(net, rng, x, shape):
    if (axis := any_axis(net, rng, shape)) is not None:
        net.add(layers.Softmax(axis=axis), lambda x: x.softmax(axis), x)


@kind(7)
def eltwise(net, rng, x, shape):
    bottoms = [x, *(net.like(shape) for _ in range(rng.choice([1, 1, 2, 4])))]
    coeff = [rng.choice([1, -1, 0.5]) for _ in bottoms]
    layer, function = rng.choice(
        [
            (layers.Eltwise(), lambda *xs: sum(xs)),
            (layers.Eltwise(coeff=coeff), lambda *xs: sum(c * x for c, x in zip(coeff, xs, strict=True))),
            (layers.Add(), lambda *xs: sum(xs)),
            (layers.Eltwise(operation="PROD"), lambda *xs: prod(xs)),
            (layers.Multiply(), lambda *xs: prod(xs)),
            (layers.Eltwise(operation="MAX"), lambda a, b: torch.where(a > b, a, b)),
        ]
    )
    is_sum = layer.type == "Add" or getattr(layer, "operation", None) == "SUM"
    net.add(layer, function, *(bottoms if is_sum else bottoms[:2]))


@kind(2)
def broadcast(net, rng, x, shape):
    other = [size if rng.random() < 0.5 or axis < net.by_rows else 1 for axis, size in enumerate(shape)]
    bottoms = rng.sample([x, net.like(other)], 2)
    net.add(*rng.choice([(layers.Add(), torch.add), (layers.Multiply(), torch.mul)]), *bottoms)


@kind(1)
def parameter(net, rng, x, shape):
    if not net.by_rows:
        net.add(layers.Add(), torch.add, net.add(layers.Parameter(shape=shape), lambda p: p, params=1), x)


@kind(3)
def per_channel(net, rng, x, shape):
    choices = [
        (layers.Scale(), lambda x, gain: x * along(gain, x), 1),
        (layers.Scale(bias_term=True), lambda x, gain, bias: x * along(gain, x) + along(bias, x), 2),
        (layers.Bias(), lambda x, bias: x + along(bias, x), 1),
        (layers.PReLU(), lambda x, slope: torch.where(x > 0, x, x * along(slope, x)), 1),
    ]
    if len(shape) > 1:
        layer, function, params = rng.choice(choices)
        net.add(layer, function, x, params=params)


def linear(net, x, outputs, axis=1, **options):
    bias_term, transpose = net.rng.random() < 0.7, net.rng.random() < 0.2

    def function(x, weight, bias=0):
        return x.reshape(*x.shape[:axis], -1) @ (weight if transpose else weight.t()) + bias

    if len(net.shape(x)) == 1:
        x = net.add(layers.Reshape(shape=(0, 1)), lambda x: x[:, None], x, role="selects", pooled=False)
    layer = layers.InnerProduct(num_output=outputs, axis=axis, bias_term=bias_term, transpose=transpose)
    return net.add(layer, function, x, params=1 + bias_term, **options)


@kind(6)
def inner_product(net, rng, x, shape):
    linear(net, x, rng.choice([1, 3, 4, shape[-1], shape[-1], 64]), rng.randrange(1, max(len(shape), 2)))


@kind(8)
def shared(net, rng, x, shape):
    fits = [(it, blob) for it in net.shareable for blob in net.pool if net.shape(blob)[1:] == it[2]]
    if fits:
        (layer, function, _, specs), x = rng.choice(fits)
        net.add(layer, function, x, specs=specs)


@kind(1)
def embedding(net, rng, x, shape):
    if len(shape) > 1:
        layer = layers.Embed(num_output=shape[-1], input_dim=4, bias_term=False)
        rows = net.add(layer, lambda index, table: table[index.long()], net.input(shape[:-1], 4), params=1)
        net.shareable.pop()  # only labels may enter it
        net.add(layers.Add(), torch.add, rows, x)


@kind(1)
def matmul(net, rng, x, shape):
    if len(shape) > 1 + net.by_rows:
        net.add(layers.MatMul(transpose_b=True), lambda a, b: a @ b.mT, x, net.like(shape))


@kind(12)
def convolution(net, rng, x, shape):
    if len(shape) != 4:
        return
    kernel, group = rng.choice([1, 2, 3, 3]), rng.choice([1, 1, *(n for n in (2, shape[1]) if shape[1] % n == 0)])
    window = {"stride": rng.choice([1, 1, 2]), "padding": rng.randrange(kernel), "dilation": rng.choice([1, 1, 2])}
    reach, is_transposed = window["dilation"] * (kernel - 1) + 1, rng.random() < 0.2
    if min(shape[2:]) + 2 * window["padding"] * (-1 if is_transposed else 1) < reach:
        return
    convolve, bias_term = functional.conv_transpose2d if is_transposed else functional.conv2d, rng.random() < 0.7
    layer = (layers.Deconvolution if is_transposed else layers.Convolution)(
        num_output=rng.choice([shape[1], group, 2 * group, 18 if group < 3 else group]),
        kernel_size=kernel,
        stride=window["stride"],
        pad=window["padding"],
        dilation=window["dilation"],
        group=group,
        bias_term=bias_term,
    )
    net.add(layer, lambda *tensors: convolve(*tensors, groups=group, **window), x, params=1 + bias_term)


@kind(6)
def pooling(net, rng, x, shape):
    kernel = rng.choice([2, 3])
    if len(shape) == 4 and min(shape[2:]) >= kernel:
        stride, pad, is_max = rng.choice([1, 2]), rng.choice([0, 1]), rng.random() < 0.6
        layer = layers.Pooling(pool="MAX" if is_max else "AVE", kernel_size=kernel, stride=stride, pad=pad)
        pool, role = (functional.max_pool2d, "selects") if is_max else (functional.avg_pool2d, "rounds")
        net.add(layer, lambda x: pool(x, kernel, stride, pad, ceil_mode=True), x, role=role)


@kind(4)
def batch_norm(net, rng, x, shape):
    use_global_stats = rng.choice([None, None, None, True, False])
    is_stored = not net.training if use_global_stats is None else use_global_stats

    def function(x, means, variances, weight):
        axes, count = [0, *range(2, x.dim())], x.numel() // x.shape[1]
        if is_stored:
            mean, variance, after = means / weight, variances / weight, (means, variances, weight)
        else:
            mean, variance = x.mean(axes), x.var(axes, correction=0)
            after = 0.75 * means + mean, 0.75 * variances + variance * count / max(count - 1, 1), 0.75 * weight + 1
        return (x - along(mean, x)) / along(variance + 0.01, x).sqrt(), after

    if len(shape) > 1:
        layer = layers.BatchNorm(use_global_stats=use_global_stats, moving_average_fraction=0.75, eps=0.01)
        net.add(layer, function, x, role="statistics", params=3)


@kind(2)
def other_norm(net, rng, x, shape):
    if len(shape) == 4 and rng.random() < 0.5:
        net.add(layers.LRN(local_size=3), lambda x: functional.local_response_norm(x, 3, alpha=1), x)
    elif len(shape) > 1:
        net.add(layers.LayerNorm(eps=0.01), lambda x, *p: functional.layer_norm(x, shape[-1:], *p, 0.01), x, params=2)


@kind(1)
def reduction(net, rng, x, shape):
    if len(shape) > 1:
        axis, operation = rng.randrange(1, len(shape)), rng.choice(["SUM", "MEAN"])
        reduce = torch.sum if operation == "SUM" else torch.mean
        net.add(layers.Reduction(operation=operation, axis=axis), lambda x: reduce(x.flatten(axis), -1), x)


@kind(4)
def reshape(net, rng, x, shape):
    kept = net.by_rows or rng.random() < 0.5
    sizes, left = [], prod(shape[kept:])
    for _ in range(rng.randint(0, 3 - kept)):
        sizes.append(rng.choice([size for size in range(1, 8) if left % size == 0]))
        left //= sizes[-1]
    layer = layers.Reshape(shape=(*[0] * kept, *sizes, -1))
    net.add(layer, lambda x: x.reshape(*x.shape[:kept], *sizes, -1), x, role="selects")


@kind(2)
def flatten(net, rng, x, shape):
    if (axis := any_axis(net, rng, shape)) is not None:
        net.add(layers.Flatten(axis=axis), lambda x: x.flatten(axis), x, role="selects")


@kind(3)
def permute(net, rng, x, shape):
    order = [*range(net.by_rows), *rng.sample(range(net.by_rows, len(shape)), len(shape) - net.by_rows)]
    net.add(layers.Permute(order=order), lambda x: x.permute(order), x, role="selects")


@kind(4)
def slices(net, rng, x, shape):
    if (axis := any_axis(net, rng, shape)) is not None and shape[axis] > 1:
        points = sorted({rng.randrange(1, shape[axis]) for _ in range(rng.randint(1, 2))})
        layer = layers.Slice(axis=axis, slice_point=points)
        net.add(layer, lambda x: x.tensor_split(points, axis), x, role="selects", tops=len(points) + 1)


@kind(4)
def concat(net, rng, x, shape):
    if (axis := any_axis(net, rng, shape)) is not None:
        rest = [*shape[:axis], None, *shape[axis + 1 :]]
        fits = [it for it in net.pool if [None if i == axis else n for i, n in enumerate(net.shape(it))] == rest]
        bottoms = [x, *rng.choices(fits, k=rng.choice([0, 1, 1, 1, 2]))]
        net.add(layers.Concat(axis=axis), lambda *xs: torch.cat(xs, axis), *bottoms, role="selects")


@kind(2)
def crop(net, rng, x, shape):
    if (axis := any_axis(net, rng, shape)) is not None:
        sizes = [rng.randint(1, size) for size in shape[axis:]]
        offsets = [rng.randint(0, whole - size) for whole, size in zip(shape[axis:], sizes, strict=True)]
        window = (..., *(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True)))
        model = net.like((*shape[:axis], *sizes))
        net.add(layers.Crop(axis=axis, offset=offsets), lambda x, _: x[window], x, model, role="selects")


@kind(1)
def copies(net, rng, x, shape):
    if (axis := any_axis(net, rng, shape)) is not None and rng.random() < 0.5:
        net.add(layers.Tile(axis=axis, tiles=2), lambda x: torch.cat([x, x], axis), x, role="selects")
    else:
        net.add(layers.Split(), lambda x: [x, x], x, role="selects", tops=2)


@kind(3)
def loss(net, rng, x, shape):
    def entropies(scores, labels):
        losses = functional.cross_entropy(scores, labels.long(), reduction="none").reshape(len(scores), -1)
        return (losses - (losses.detach() - MOST_LOSS).clamp_min(0)).mean(1)  # the limit leaves the gradient be

    def distances(a, b):
        return (a - b).square().reshape(len(a), -1).sum(1) / 2

    if len(shape) > 1 and rng.random() < 0.6:
        scores = net.add(layers.TanH(), torch.tanh, x, pooled=False) if rng.random() < 0.5 else x
        labels = net.input((shape[0], *shape[2:]), shape[1])
        net.add(layers.SoftmaxWithLoss(), entropies, scores, labels, role="loss", pooled=False)
    else:
        net.add(layers.EuclideanLoss(), distances, x, net.like(shape), role="loss", pooled=False)


@kind(2)
def in_python(net, rng, x, shape):
    net.add(NumpySine(), lambda x, gain: x.sin() * gain, x, params=1)


@kind(2)
def dynamic(net, rng, x, shape):
    """The rows are cropped to the bottom's again, so that later layers can join the two."""
    if net.outer is None:
        longer = net.add(*rng.choice(SMOOTH), net.add(Stutter(), stuttered, x, pooled=False), pooled=False)
        net.add(layers.Crop(axis=0), lambda x, model: x[: len(model)], longer, x, role="selects")


def branches(net, rng, x, shape):
    """A residual block or an inception block, whose branches keep the plane's size."""
    layer = layers.Convolution(num_output=shape[1], kernel_size=3, pad=1)
    other = net.add(layer, lambda *tensors: functional.conv2d(*tensors, padding=1), x, params=2, pooled=False)
    if rng.random() < 0.5:
        net.add(layers.Eltwise(), torch.add, x, other)
    else:
        net.add(layers.Concat(), lambda *xs: torch.cat(xs, 1), x, other, role="selects")


def global_pooling(net, rng, x, shape):
    pool, function, role = rng.choice(
        [("MAX", functional.adaptive_max_pool2d, "selects"), ("AVE", functional.adaptive_avg_pool2d, "rounds")]
    )
    layer = layers.Pooling(pool=pool, global_pooling=True)
    net.add(layers.Add(), torch.add, x, net.add(layer, lambda x: function(x, 1), x, role=role, pooled=False))


FOR_ANY_PLANE = [
    *(convolution, convolution, convolution, pooling, pooling, branches, branches, global_pooling),
    *(rectifier, activation, per_channel, batch_norm, softmax, copies, in_python),
]
