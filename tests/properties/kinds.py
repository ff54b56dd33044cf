"""The kinds of layer in a random net, each with its formula. One that does not fit the bottom adds nothing."""

from math import log, prod

import torch
from torch.nn import functional

from torchdag import layers

from . import user_layers

MOST_LOSS = -log(torch.finfo(torch.float32).tiny)
WEIGHTS = {}  # how often each kind is tried


def kind(weight):
    def listed(function):
        WEIGHTS[function] = weight
        return function

    return listed


def along(vector, x):
    return vector.view(len(vector), *[1] * (x.dim() - 2))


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
    with_log = rng.random() < 0.5
    x = positive(net, x, pooled=not with_log)
    if with_log:
        net.add(layers.Log(shift=1), torch.log1p, x)


def positive(net, x, pooled=False):
    """Outside the pool, no inner feed can make it negative."""
    return net.add(layers.Exp(scale=0.5), lambda x: (x / 2).exp(), net.add(layers.TanH(), torch.tanh, x), pooled=pooled)


@kind(2)
def singular(net, rng, x, shape):
    """A function with no value or no slope at 0, of a blob that is 0 wherever a positive input is."""
    if len(shape) == 1:
        return
    factor = net.input(shape, positive=True)
    x = net.add(layers.Multiply(), torch.mul, factor, positive(net, x), pooled=False)
    way = rng.choice(["log", "power", "norm", "cosine"])
    if way == "log":
        net.add(layers.Log(), torch.log, x)
    elif way == "power":
        power = rng.choice([0.5, -0.5, -1])
        net.add(layers.Power(power=power), lambda x: x**power, x)
    elif way == "norm":
        squares = net.add(layers.Reduction(operation="SUMSQ", axis=1), squared_norms, x, pooled=False)
        inverse = net.add(layers.Power(power=-0.5), torch.rsqrt, squares, pooled=False)
        net.add(layers.Scale(axis=0), lambda x, scale: x * scale.view(len(x), *[1] * (x.dim() - 1)), x, inverse)
    else:
        layer = rng.choice(user_layers.COSINE_LOSSES)()
        net.add(layer, lambda a, b: (1 - functional.cosine_similarity(a, b)).sum(), x, factor, role="total")


def squared_norms(x):
    return x.square().flatten(1).sum(1)


@kind(3)
def dropout(net, rng, x, shape):
    ratio, scale_train = rng.choice([0.25, 0.5, 0.75]), rng.random() < 0.8
    layer = layers.Dropout(dropout_ratio=ratio, scale_train=scale_train)
    if net.training:
        net.add(layer, lambda x, draws: x * (draws >= ratio) / (1 - ratio * scale_train), x, role="random")
    else:
        net.add(layer, lambda x: x if scale_train else x * (1 - ratio), x)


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
        return x[..., None].flatten(axis) @ (weight if transpose else weight.t()) + bias

    if len(net.shape(x)) == 1:
        x = net.add(layers.Reshape(shape=(0, 1)), lambda x: x[:, None], x, role="selects", pooled=False)
    layer = layers.InnerProduct(num_output=outputs, axis=axis, bias_term=bias_term, transpose=transpose)
    return net.add(layer, function, x, params=1 + bias_term, **options)


@kind(6)
def inner_product(net, rng, x, shape):
    linear(net, x, rng.choice([1, 3, 4, shape[-1], shape[-1], 64]) or 1, rng.randrange(1, max(len(shape), 2)))


@kind(8)
def shared(net, rng, x, shape):
    fits = [(it, blob) for it in net.shareable for blob in net.pool if net.shape(blob)[1:] == it[2]]
    if fits:
        (layer, function, _, specs), x = rng.choice(fits)
        net.add(layer, function, x, specs=specs)


def labels(net, shape, classes):
    """Fed as they are, or computed from what is fed."""
    fed = net.input(shape, classes)
    if net.rng.random() < 0.6:
        return fed
    return net.add(layers.Power(scale=-1, shift=classes - 1), lambda x: classes - 1 - x, fed, role="labels")


@kind(2)
def embedding(net, rng, x, shape):
    if len(shape) > 1:
        count = rng.choice([4, 4, 2500])  # the half types count only to 256 and 2,048
        layer = layers.Embed(num_output=shape[-1], input_dim=count, bias_term=False)
        rows = net.add(layer, lambda index, table: table[index], labels(net, shape[:-1], count), params=1, shared=False)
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
        if x.numel() == 0:
            return x, (means, variances, weight)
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
    kept = int(net.by_rows or rng.random() < 0.5)
    sizes, left = [], prod(shape[kept:])
    for _ in range(rng.randint(0, 3 - kept)):
        sizes.append(rng.choice([size for size in range(1, 8) if left % size == 0]))
        left //= sizes[-1]
    layer = layers.Reshape(shape=(*[0] * kept, *sizes, -1))
    net.add(layer, lambda x: x[..., None].flatten(kept).unflatten(-1, (*sizes, -1)), x, role="selects")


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
        losses = functional.cross_entropy(scores, labels, reduction="none")[..., None].flatten(1)
        return (losses - (losses.detach() - MOST_LOSS).clamp_min(0)).mean(1)  # the limit leaves the gradient be

    if len(shape) > 1 and rng.random() < 0.6:
        scores = net.add(layers.TanH(), torch.tanh, x, pooled=False) if rng.random() < 0.5 else x
        net.add(layers.SoftmaxWithLoss(), entropies, scores, labels(net, (shape[0], *shape[2:]), shape[1]), role="loss")
    else:
        net.add(
            layers.EuclideanLoss(), lambda a, b: squared_norms((a - b)[..., None]) / 2, x, net.like(shape), role="loss"
        )


@kind(4)
def users_sine(net, rng, x, shape):
    net.add(rng.choice(user_layers.SINES)(), lambda x, gain: x.sin() * gain, x, params=1)


@kind(3)
def users_other(net, rng, x, shape):
    way = rng.choice(["two tops", "random", "total"])
    if way == "two tops":
        layer = rng.choice(user_layers.POLARS)()
        net.add(layer, lambda a, b: torch.view_as_real(a * (1j * b).exp()).unbind(-1), x, net.like(shape), tops=2)
    elif way == "random":
        # Under a mask an ordinary layer draws for the live rows alone, so a net without the mask cannot tell its draws.
        jitters = [it for it in user_layers.JITTERS if it.replayable or not net.is_masked]
        net.add(rng.choice(jitters)(), lambda x, draws: x * (draws + 0.5), x, role="random")
    else:
        net.add(rng.choice(user_layers.SOFT_MAXIMA)(), lambda x: (1 + x.tanh().exp().sum()).log(), x, role="total")


@kind(2)
def dynamic(net, rng, x, shape):
    """The rows are cropped to the bottom's again, so that later layers can join the two."""
    if net.outer is None:
        flag = net.input((1,), 2, batched=False)
        longer = net.add(user_layers.Stutter(), user_layers.stuttered, x, flag, pooled=False)
        longer = net.add(*rng.choice(SMOOTH), longer, pooled=False)
        net.add(layers.Crop(axis=0), lambda x, model: x[: len(model)], longer, x, role="selects")


@kind(3)
def empty(net, rng, x, shape):
    """A branch of blobs with no elements. It joins the bottom again if its shape still fits."""
    if (axis := any_axis(net, rng, shape)) is None:
        return
    pool, hollow = net.pool, (*shape[:axis], 0, *shape[axis + 1 :])
    net.pool = []
    model = net.input(hollow)
    if rng.random() < 0.6:
        net.add(layers.Crop(axis=axis), lambda x, _: x.narrow(axis, 0, 0), x, model, role="selects")
    net.pool, by_rows, net.by_rows = net.pool[-1:], net.by_rows, True
    for _ in range(rng.randint(0, 3)):
        rng.choice(FOR_ANY_AXIS if axis else FOR_NO_ROWS)(net, rng, net.pool[-1], net.shape(net.pool[-1]))
    last, net.pool, net.by_rows = net.pool[-1], pool, by_rows
    if net.shape(last) == hollow:
        net.add(layers.Concat(axis=axis), lambda *xs: torch.cat(xs, axis), *rng.sample([x, last], 2), role="selects")


@kind(5)
def caffe_loop(net, rng, x, shape):
    """Caffe's LSTM or RNN over the bottom's first axis."""
    if len(shape) < 3 or shape[0] > 40 or net.is_masked:
        return
    is_lstm, size, has_static = rng.random() < 0.75, rng.choice([1, 3, 8]), rng.random() < 0.3
    is_exposed, state_count = net.outer is not None or rng.random() < 0.5, 1 + is_lstm

    def function(x, cont, *rest, states=None):
        rest = list(rest)
        static = rest.pop(0) if has_static else None
        if is_exposed:
            states = [rest.pop(0)[0] for _ in range(state_count)]
        states = states or [x.new_zeros(x.shape[1], size)] * state_count
        from_x = x.flatten(2) @ rest.pop(0).t() + rest.pop(0)
        if has_static:
            from_x = from_x + static @ rest.pop(0).t()
        tops = [x.new_zeros(0, x.shape[1], size)]
        for drive, goes_on in zip(from_x, cont, strict=True):
            states = [torch.where(goes_on[:, None] != 0, state, 0.0) for state in states]
            gates = drive + states[0] @ rest[0].t()
            if is_lstm:
                i, f, o, g = gates.chunk(4, 1)
                c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
                states = [top := o.sigmoid() * c.tanh(), c]
            else:
                states = [gates.tanh()]
                top = (states[0] @ rest[1].t() + rest[2]).tanh()
            tops.append(top[None])
        return [torch.cat(tops), *(state[None] if is_exposed else state for state in states)]

    bottoms = [x, cont := net.input(shape[:2], 2, begins=not is_exposed)]
    if has_static:
        bottoms.append(net.input((shape[1], 2), batched=False))
    if is_exposed:
        unread = None if net.outer else lambda feeds: (feeds[cont][:1] == 0).any(0, keepdim=True)
        bottoms += [net.input((1, shape[1], size), batched=False, unread=unread) for _ in range(state_count)]
    layer = (layers.LSTM if is_lstm else layers.RNN)(num_output=size, expose_hidden=is_exposed)
    role, tops = ("rounds", 1 + state_count) if is_exposed else ("remembers", 1)
    top = net.add(
        layer, function, *bottoms, role=role, params=5 - 2 * is_lstm + has_static, tops=tops, pooled=False, shared=False
    )
    net.pool.append(top)


def branches(net, rng, x, shape):
    """A residual block or an inception block, whose branches keep the plane's size."""
    if len(shape) != 4:
        return
    layer = layers.Convolution(num_output=shape[1], kernel_size=3, pad=1)
    other = net.add(layer, lambda *tensors: functional.conv2d(*tensors, padding=1), x, params=2, pooled=False)
    if rng.random() < 0.5:
        net.add(layers.Eltwise(), torch.add, x, other)
    else:
        net.add(layers.Concat(), lambda *xs: torch.cat(xs, 1), x, other, role="selects")


def global_pooling(net, rng, x, shape):
    if len(shape) != 4:
        return
    pool, function, role = rng.choice(
        [("MAX", functional.adaptive_max_pool2d, "selects"), ("AVE", functional.adaptive_avg_pool2d, "rounds")]
    )
    layer = layers.Pooling(pool=pool, global_pooling=True)
    net.add(layers.Add(), torch.add, x, net.add(layer, lambda x: function(x, 1), x, role=role, pooled=False))


FOR_ANY_PLANE = [
    *(convolution, convolution, convolution, pooling, pooling, branches, branches, global_pooling),
    *(rectifier, activation, per_channel, batch_norm, softmax, copies, users_sine),
]
FOR_ANY_AXIS = [rectifier, activation, eltwise, broadcast, dropout, softmax, permute, copies, users_sine, users_other]
FOR_NO_ROWS = [*FOR_ANY_AXIS, *FOR_ANY_PLANE, inner_product, other_norm, reduction, embedding, matmul, slices, loss]
