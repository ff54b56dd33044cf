"""Layers as users write them. `in_both_modes` makes an ordinary and a replayable one of each class."""

import numpy as np
import torch

import torchdag as td
from torchdag.layers import Param


class NumpySine(td.Layer):
    """gain * sin(x). It is not replayable, so it runs in Python on every call."""

    def params(self, bottoms):
        return [Param((1,))]

    def forward(self, ctx, bottom):
        array = bottom.double().numpy()  # numpy has no bfloat16
        ctx.save(array)
        return torch.from_numpy(np.sin(array)).to(ctx.dtype) * ctx.params[0]

    def backward(self, ctx, top_diff):
        bottom = torch.from_numpy(ctx.saved[0]).to(ctx.dtype)
        if ctx.param_diffs[0] is not None:
            ctx.param_diffs[0].add_((top_diff * bottom.sin()).sum())
        return top_diff * bottom.cos() * ctx.params[0]


class Stutter(td.Layer):
    """Repeats the first row once or twice, as a flag says."""

    bottom_count, index_bottoms, dynamic = (2, 2), (1,), True

    def forward(self, ctx, bottom, flag):
        return stuttered(bottom, flag)

    def backward(self, ctx, top_diff):
        extra = len(top_diff) - ctx.bottom_shapes[0][0]
        diff = top_diff[extra:].clone()
        diff[:1] += top_diff[:extra].sum(0)
        return diff, None


def stuttered(x, flag):
    return torch.cat([x[:1]] * (1 + int(flag)) + [x])


class DerivedSine(td.Layer):
    """gain * sin(x), with no backward of its own."""

    def params(self, bottoms):
        return [Param((1,))]

    def forward(self, ctx, bottom):
        ctx.save(bottom)
        return bottom.sin() * ctx.params[0]


class WrittenSine(DerivedSine):
    def backward(self, ctx, top_diff):
        (bottom,) = ctx.saved
        if ctx.param_diffs[0] is not None:
            ctx.param_diffs[0].add_((top_diff * bottom.sin()).sum())
        return top_diff * bottom.cos() * ctx.params[0]


class Polar(td.Layer):
    """Two bottoms and two tops, of which a net may need only some."""

    bottom_count = top_count = (2, 2)

    def top_shapes(self, bottoms, tops):
        return bottoms

    def forward(self, ctx, radius, angle):
        ctx.save(radius, angle)
        return radius * angle.cos(), radius * angle.sin()

    def backward(self, ctx, x_diff, y_diff):
        radius, angle = ctx.saved
        cos, sin = angle.cos(), angle.sin()
        return x_diff * cos + y_diff * sin, radius * (y_diff * cos - x_diff * sin) if ctx.needs_diff[1] else None


class Jitter(td.Layer):
    """Its derived backward must get the forward's draws again."""

    random = True

    def forward(self, ctx, bottom):
        return bottom * (ctx.uniform(bottom.shape).to(ctx.dtype) + 0.5)


class Total(td.Layer):
    is_loss = True

    def top_shapes(self, bottoms, tops):
        return [()]


class CosineLoss(Total):
    """A sum over the rows, which is NaN for a row of zeros."""

    bottom_count = (2, 2)

    def forward(self, ctx, a, b):
        a, b = a.double(), b.double()  # each term cancels, so it would lose more than one layer's rounding
        return (1 - (a * b).sum(1) / (a * a).sum(1).sqrt() / (b * b).sum(1).sqrt()).sum().to(ctx.dtype)


class SoftMaximum(Total):
    """Neither a sum nor a mean over the rows."""

    def forward(self, ctx, bottom):
        return bottom.tanh().exp().sum().log1p()


def in_both_modes(layer):
    return [
        type(f"{mode}{layer.__name__}", (layer,), {"replayable": mode == "Replayable", "__module__": __name__})
        for mode in ("Ordinary", "Replayable")
    ]


SINES = [NumpySine, *in_both_modes(DerivedSine), *in_both_modes(WrittenSine)]
POLARS, JITTERS, COSINE_LOSSES, SOFT_MAXIMA = map(in_both_modes, (Polar, Jitter, CosineLoss, SoftMaximum))
USER_LAYERS = (Stutter, *SINES, *POLARS, *JITTERS, *COSINE_LOSSES, *SOFT_MAXIMA)
