"""Random ops, made of uniform draws from our own streams. torch's generators are neither read nor moved."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.body import UNIFORM, signature
from torchdag.runtime.tracer.gradients.table import overloads
from torchdag.runtime.tracer.places import refuse
from torchdag.runtime.tracer.rewrites.table import REWRITES, rewrite, tracer

_STEPS = 2**24  # of a uniform draw


def _uniform(shape: Sequence[int], device: Any) -> Tensor:
    """float32, from [0, 1)."""
    with tracer().paused():
        example = aten.full.default(shape, 0.5, dtype=torch.float32, device=device)
    (value,) = tracer().add(UNIFORM, (tuple(shape), example.device), [example], False)
    return tracer().tensor(value)


def _exponential(shape: Sequence[int], device: Any) -> Tensor:
    """Never 0 or infinite."""
    return -(_uniform(shape, device) * (1 - 2 / _STEPS) + 0.5 / _STEPS).log()


def _normal(shape: Sequence[int], device: Any) -> Tensor:
    """By Box and Muller's method."""
    return (2 * _exponential(shape, device)).sqrt() * (2 * math.pi * _uniform(shape, device)).cos()


def _refuse_generator(generator: Any) -> None:
    if generator is not None:
        refuse("Traced code draws from torchdag's streams, so it cannot use a generator. Leave that argument out.")


def _factory(names: Sequence[str], draw: Callable[..., Tensor] | None, *args: Any) -> Tensor:
    """Without `draw`, it gives whole numbers."""
    named = dict(zip(names, args, strict=True))
    _refuse_generator(named.get("generator"))
    like, dtype, device = named.get("self"), named["dtype"], named["device"]
    if like is not None:
        dtype, device = dtype or like.dtype, device or like.device
    shape = named["size"] if "size" in named else named["self"].shape
    if draw is not None:
        dtype = dtype or torch.get_default_dtype()
        draws = draw(shape, device).to(dtype)
        # Rounding to a half type must not give 1.
        return draws.clamp(max=1 - torch.finfo(dtype).eps / 2) if draw is _uniform and dtype.itemsize < 4 else draws
    low, high = named.get("low", 0), named["high"]
    fine = _uniform(shape, device).double() + _uniform(shape, device).double() / _STEPS
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.int64  # the schema gives its default as a number
    return ((fine * (high - low)).floor() + low).to(dtype)


for _names, _draw in (
    ("rand rand.generator rand_like", _uniform),
    ("randn randn.generator randn_like", _normal),
    ("randint randint.low randint.generator randint.low_generator randint_like randint_like.low_dtype", None),
):
    for _op in overloads(_names):
        REWRITES[_op] = partial(_factory, signature(_op).names, _draw)


@rewrite("uniform")
def _between(like: Tensor, low: float, high: float, generator: Any) -> Tensor:
    _refuse_generator(generator)
    return torch.rand_like(like) * (high - low) + low


@rewrite("normal_")
def _normal_in_place(target: Tensor, mean: float, std: float, generator: Any) -> Tensor:
    _refuse_generator(generator)
    return tracer().assign(target, torch.randn_like(target) * std + mean)


@rewrite("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor")
def _around(mean: Any, std: Any, generator: Any) -> Tensor:
    """As in torch, no gradient flows through it."""
    _refuse_generator(generator)
    return (mean + std * torch.randn_like(mean + std)).detach()


@rewrite("normal.float_float")
def _of_shape(mean: float, std: float, shape: Any, generator: Any, dtype: Any, _: Any, device: Any, __: Any) -> Tensor:
    _refuse_generator(generator)
    return torch.randn(shape, dtype=dtype, device=device) * std + mean


@rewrite("exponential")
def _waiting_times(like: Tensor, rate: float, generator: Any) -> Tensor:
    _refuse_generator(generator)
    return (_exponential(like.shape, like.device) / rate).to(like.dtype)


@rewrite("bernoulli.p bernoulli.Tensor")
def _coins(like: Tensor, chance: Any, generator: Any) -> Tensor:
    _refuse_generator(generator)
    return (_uniform(like.shape, like.device) < chance).to(like.dtype)


@rewrite("bernoulli")
def _coins_by_chances(chances: Tensor, generator: Any) -> Tensor:
    return _coins(chances, chances, generator)


@rewrite("dropout")
def _dropout(tensor: Tensor, ratio: float, training: bool) -> Tensor:
    if not training or ratio == 0:
        return tensor
    return tensor * (_uniform(tensor.shape, tensor.device) >= ratio) * (1 / (1 - ratio) if ratio < 1 else 0)


@rewrite("multinomial")
def _choice(weights: Tensor, count: int, replacement: bool, generator: Any) -> Tensor:
    """The first to finish a race in which each runs at the rate of its weight."""
    _refuse_generator(generator)
    if count == 1:
        return (weights / _exponential(weights.shape, weights.device)).argmax(-1, keepdim=True)
    if not replacement:
        return (weights / _exponential(weights.shape, weights.device)).topk(count).indices
    races = _exponential((*weights.shape[:-1], count, weights.shape[-1]), weights.device)
    return (weights.unsqueeze(-2) / races).argmax(-1)
