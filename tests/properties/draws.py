"""A random layer's draws depend only on the seed, its name and its frame. So a net of one layer can tell them."""

from functools import lru_cache

import torch

import torchdag as td


class Draws(td.Layer):
    random = True

    def forward(self, ctx, bottom):
        return ctx.uniform(bottom.shape).to(ctx.dtype)


@lru_cache(maxsize=64)
def draws(seed, layer, shape, loops):
    """Of shape (*frames, *shape). `loops` has the name and length of each loop around the layer, outermost first."""
    b = td.Builder()
    top = b.add(Draws(), b.input("x", shape), name=layer)
    for name, count in reversed(loops):
        loop, b, shape = td.unroll(b.build()), td.Builder(), (count, *shape)
        top = b.embed(loop, {"x": b.input("x", shape)}, name=name)[top.name]
    scope = td.Scope()
    scope.seed(seed)
    return b.build(disable=td.Net.OPTIMIZATIONS).predict(scope, {"x": torch.zeros(shape)})[top.name].double()
