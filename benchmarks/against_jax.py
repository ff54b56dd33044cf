"""A custom cell's parameter gradients, beside JAX's compiled scan. JAX's compiling is not on the clock."""

from functools import partial

import torch
from peers import MissingPeer
from training import Iteration, new_scope, through_time
from workloads import FRAMES, peephole

import torchdag as td


def contestants(batch: int, width: int) -> dict[str, Iteration]:
    try:
        import jax
        import jax.numpy as jnp
    except ImportError as error:
        raise MissingPeer(f"{error}: pip install jax") from error
    cell = peephole(batch, width)
    net, scope = td.unroll(cell, td.cells.states(cell), ["h"]), new_scope(cell)
    x, h_diff = torch.randn(2, FRAMES, batch, width)
    blobs = [blob for blobs in cell.params(scope).values() for blob in blobs]

    def frame(weight: jax.Array, state: tuple, from_x: jax.Array) -> tuple:
        h, c = state
        keep, show, value = jnp.split(from_x + h @ weight, 3, 1)
        value = jnp.tanh(value)
        c = value + jax.nn.sigmoid(keep + c) * (c - value)
        h = jax.nn.sigmoid(show + c) * jnp.tanh(c)
        return (h, c), h

    def objective(params: list, x: jax.Array, h_diff: jax.Array) -> jax.Array:
        x_weight, bias, h_weight = params
        _, hs = jax.lax.scan(partial(frame, h_weight), (jnp.zeros((batch, width)),) * 2, x @ x_weight + bias)
        return (hs * h_diff).sum()

    params = [jnp.array(blob.data.t().numpy()) for blob in blobs]
    gradients = partial(jax.jit(jax.grad(objective)), params, jnp.array(x.numpy()), jnp.array(h_diff.numpy()))
    through_time(net, scope, x, h_diff)
    for blob, gradient in zip(blobs, gradients(), strict=True):
        torch.testing.assert_close(blob.diff.t(), torch.tensor(gradient.tolist()), rtol=1e-3, atol=1e-3)
    return {"torchdag": partial(through_time, net, scope, x, h_diff), "JAX": lambda: jax.block_until_ready(gradients())}
