"""Grow a random net layer by layer, with the formulas of its reference beside it."""

import itertools
import random
import zlib
from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
from hypothesis import strategies as st

import torchdag as td
from torchdag import layers

from . import kinds
from .reference import Formula, Loop
from .user_layers import USER_LAYERS


class Recipe(NamedTuple):
    """Each gene seeds the choice of one layer, so hypothesis shrinks a net by dropping genes."""

    seed: int
    genes: list[int]
    ends_in_loop: bool = False


def recipes(salt, most=12, ends_in_loop=False):
    """The salt gives each test nets of its own."""
    numbers = st.integers(0, 2**16)
    lists = st.integers(1, most).flatmap(lambda least: st.lists(numbers, min_size=least, max_size=most))
    seeds = numbers.map(lambda number: zlib.crc32(salt.encode(), number))
    return st.builds(Recipe, seeds, lists, st.just(ends_in_loop))


class Feed(NamedTuple):
    shape: tuple[int, ...]
    classes: int | None  # for labels and flags
    batched: bool
    positive: bool = False
    begins: bool = False  # a `cont` whose first frame is 0, so that earlier calls do not matter
    unread: Callable | None = None  # given the feeds, where on its first axes it is padding


class Growth:
    """With `by_rows`, every blob in the pool has the batch as its first axis, so the batch may be masked or resized."""

    def __init__(self, rng, by_rows, outer=None):
        self.rng, self.by_rows, self.outer = rng, by_rows, outer
        self.is_masked = by_rows and outer is not None
        self.numbers = outer.numbers if outer else itertools.count()
        self.keys = outer.keys if outer else {}  # of each layer's parameters
        self.specs = outer.specs if outer else {}  # by key; None for statistics
        self.shareable = outer.shareable if outer else []
        self.features = outer.features if outer else set()  # what the survey counts
        self.training = outer.training if outer else rng.random() < 0.8
        self.builder = td.Builder(self.name("net"))
        self.formulas, self.feeds, self.pool = [], {}, []

    def name(self, kind):
        return f"{kind}{next(self.numbers)}"

    def shape(self, blob):
        return self.builder[blob].shape

    def input(self, shape, classes=None, batched=True, **options):
        name = self.name("in")
        self.feeds[self.builder.input(name, shape).name] = Feed(tuple(shape), classes, batched, **options)
        is_plain = classes is None and not any(options.values()) and (0 not in shape or not self.pool)
        self.pool += [name] * (is_plain and (batched or not self.by_rows))
        return name

    def like(self, shape):
        """A blob of this shape, mostly one that exists already."""
        alike = [blob for blob in self.pool if self.shape(blob) == tuple(shape)]
        return self.rng.choice(alike) if alike and self.rng.random() < 0.85 else self.input(shape)

    def add(self, layer, function, *bottoms, role="rounds", params=0, tops=1, pooled=True, specs=None, shared=True):
        """Later layers may read the tops if they are `pooled`, and use the parameters if they are `shared`."""
        rng, name = self.rng, self.name(layer.type.lower())
        pooled = pooled and role not in ("loss", "total", "labels")
        top_names = [f"{name}_{index}" for index in range(tops)]
        if pooled and bottoms and bottoms[0] in self.pool and layer.type != "Split" and rng.random() < 0.3:
            top_names[0] = bottoms[0]
        if role in ("loss", "total"):
            weights = [rng.choice([1, 1, 0.5, -2, 0])]
        elif role == "labels":
            weights = [0]
        else:
            weights = [rng.choice([0.5, -1, 1]) if rng.random() < 0.12 else 0 for _ in top_names]
        passes = [rng.random() > 0.05 for _ in bottoms]
        if specs is None:
            specs = [
                td.ParamSpec(name=f"{name}.{i}", lr_mult=rng.choice([1, 1, 1, 2, 0]), decay_mult=rng.choice([1, 0]))
                for i in range(params)
            ]
            if shared and params and bottoms and role != "statistics":
                self.shareable.append((layer, function, self.shape(bottoms[0])[1:], specs))
        keys = [spec.name for spec in specs]
        self.keys |= {name: keys} if keys else {}
        self.specs |= {spec.name: None if role == "statistics" else spec for spec in specs}
        options = {"loss_weight": weights, "propagate_down": passes, "params": () if role == "statistics" else specs}
        self.builder.add(layer, *bottoms, name=name, tops=top_names, **options)
        self.formulas.append(Formula(name, function, bottoms, top_names, weights, passes, keys, role))
        self.pool += [top for top in top_names if top not in self.pool and pooled]
        self.features |= _features(layer, role)
        return top_names[0]

    def grow(self):
        """Add a layer, or a few that belong together."""
        before = len(self.formulas)
        while len(self.formulas) == before:
            small = [blob for blob in self.pool if prod(self.shape(blob)) <= 3000] or self.pool
            bottom = small[-1] if self.rng.random() < 0.5 else self.rng.choice(small)
            kind = self.rng.choices(*zip(*kinds.WEIGHTS.items(), (unrolled, 5), strict=True))[0]
            kind(self, self.rng, bottom, self.shape(bottom))


def _features(layer, role):
    found = {
        "Dropout": layer.type == "Dropout" and role == "random",
        "Caffe's LSTM": layer.type == "LSTM",
        "Caffe's RNN": layer.type == "RNN",
        "computed labels": role == "labels",
        "user's layer, ordinary": isinstance(layer, USER_LAYERS) and not layer.replayable,
        "user's layer, replayable": isinstance(layer, USER_LAYERS) and layer.replayable,
    }
    return {feature for feature, is_there in found.items() if is_there}


def unrolled(net, rng, bottom, shape):
    """A loop over the bottom's first axis."""
    if len(shape) < 2 or shape[0] > 40 or net.is_masked or (net.outer and (net.outer.outer or shape[0] > 4)):
        return
    reset = net.name("reset") if rng.random() < 0.35 else None
    mask = net.name("mask") if rng.random() < 0.5 else None
    step, (frames, batch) = Growth(rng, by_rows=bool(mask), outer=net), shape[:2]
    first = step.input(shape[1:])
    earlier = [step.input(rng.choice([shape[1:], (batch, rng.randint(1, 5))])) for _ in range(rng.randint(0, 2))]
    for _ in range(rng.randint(1, 5)):
        step.grow()
    if mask and rng.random() < 0.5:
        kinds.singular(step, rng, step.pool[-1], step.shape(step.pool[-1]))
    states = {state: _next_state(step, step.feeds[state].shape) for state in earlier}
    if len(set(states.values())) < len(states):
        states[earlier[1]] = step.add(layers.TanH(), torch.tanh, states[earlier[1]], pooled=False)
    static = [name for name in step.feeds if name not in (first, *states) and rng.random() < 0.4]
    sequences = [name for name in step.feeds if name not in (*static, *states)]

    step_net = step.builder.build()
    losses = {top: weight for it in step.formulas for top, weight in zip(it.tops, it.weights, strict=True)}
    losses = {top for top, weight in losses.items() if weight}
    written = {top for formula in step.formulas if formula.role != "labels" for top in formula.tops}
    outputs = [name for name in step_net.outputs if name in written and name not in losses]
    outputs += [name for name in step_net.shapes if name in written - {*outputs} and rng.random() < 0.3]
    outputs = outputs or [step.formulas[-1].tops[0]]
    reverse, recompute = rng.random() < 0.3, rng.random() < 0.3
    loop = td.unroll(step_net, states, outputs, static, reset, mask, reverse, recompute=recompute)

    sources = {first: bottom} | {flags: net.input((frames, batch), 2) for flags in (reset, mask) if flags}
    padding = {}  # where the loop must not read a sequence, a static input and a first state
    if mask and not net.outer:
        padding["sequence"] = lambda feeds: feeds[sources[mask]] == 0
        padding["static"] = lambda feeds: padding["sequence"](feeds).all(0)
    if reset and not net.outer:
        at_first = slice(-1, None) if reverse else slice(1)
        padding["state"] = lambda feeds: (feeds[sources[reset]][at_first] != 0).any(0)
    for name, feed in step.feeds.items():
        kind = "sequence" if name in sequences else "static" if name in static else "state"
        if name == first or (kind == "state" and rng.random() < 0.4):
            continue
        is_sequence = kind == "sequence"
        sized = (frames, *feed.shape) if is_sequence else feed.shape
        unread = padding.get(kind) if feed.shape[0] == batch and (feed.positive or rng.random() < 0.6) else None
        if feed.classes or feed.positive or unread or 0 in sized or (net.by_rows and not is_sequence):
            sources[name] = net.input(sized, feed.classes, is_sequence, positive=feed.positive, unread=unread)
        else:
            sources[name] = net.like(sized)
    name = net.name("loop")
    blobs = net.builder.embed(loop, sources, name=name)
    tops = [blobs[blob].name for blob in (*outputs, *(f"{state}_final" for state in states.values()))]
    shapes, outputs = {blob: it.shape for blob, it in step.feeds.items()}, {blob: step.shape(blob) for blob in outputs}
    function = Loop(name, step.formulas, [*sources], sequences, states, shapes, outputs, losses, reset, mask, reverse)
    passes = [True] * len(sources)
    net.formulas.append(Formula(name, function, [*sources.values()], tops, [0] * len(tops), passes, [], "loop"))
    net.pool += [
        top for top in (tops[: len(outputs)] if net.by_rows else tops) if net.shape(top) and prod(net.shape(top))
    ]
    net.features |= {"loop", *["mask"] * bool(mask)}


def _next_state(step, shape):
    """Bounded, so that a long loop cannot blow up."""
    alike = [blob for blob in step.pool if step.shape(blob) == shape and blob not in step.feeds]
    rows = [blob for blob in step.pool if step.shape(blob)[:1] == shape[:1]] or [step.input(shape)]
    if alike and step.rng.random() < 0.6:
        source = step.rng.choice(alike)
    else:
        flat = kinds.linear(step, step.rng.choice(rows[-3:]), prod(shape[1:]), pooled=False)
        layer = layers.Reshape(shape=step.rng.choice([shape, (0, *shape[1:])]))
        source = step.add(layer, lambda x: x.reshape(len(x), *shape[1:]), flat, role="selects", pooled=False)
    return step.add(layers.TanH(), torch.tanh, source, pooled=False)


def grown(recipe, by_rows=False):
    rng = random.Random(recipe.seed)
    net = Growth(rng, by_rows)
    batch, channels = rng.choice([1, 2, 3, 3, 4, 5]), rng.choice([1, 2, 3, 4, 6, 17])
    image = (batch, channels, rng.randint(2, 7), rng.randint(2, 7))
    frames = (rng.choice([batch] * 6 + [9, 35]), rng.randint(1, 4), rng.choice([2, 3, 8]))
    net.input(rng.choice([image, image, image, (batch, rng.choice([1, 4, 6, 33, 70])), frames, frames]))
    for gene in recipe.genes:
        net.rng = random.Random(f"{recipe.seed} {gene}")
        net.grow()
    net.rng = rng
    if recipe.ends_in_loop:
        unrolled(net, rng, net.pool[-1], net.shape(net.pool[-1]))
    _end_in_a_loss(net)
    return net


def _end_in_a_loss(net):
    """So that it can train."""
    weight = net.builder.add(layers.Power(), net.pool[-1], name="last", loss_weight=0.25).name
    net.formulas.append(Formula("last", lambda x: x, net.pool[-1:], [weight], [0.25], [True], [], "selects"))


def normal(shape, generator, dtype=torch.float32):
    """Numbers that the dtype holds exactly."""
    return torch.randn(shape, generator=generator).to(dtype).double()


def grown_for_images(recipe):
    """A net of one input, which takes other heights and widths too."""
    net = Growth(random.Random(recipe.seed), by_rows=True)
    net.input((2, net.rng.choice([1, 3, 4, 17]), 12, 13))
    for gene in recipe.genes:
        net.rng = random.Random(f"{recipe.seed} {gene}")
        bottom = net.rng.choice(net.pool[-2:])
        net.rng.choice(kinds.FOR_ANY_PLANE)(net, net.rng, bottom, net.shape(bottom))
    _end_in_a_loss(net)
    return net


def random_feeds(growth, generator, batch=None, plane=None, dtype=torch.float32, goes_on=False):
    """Padding is NaN, or a label out of range. With `goes_on`, Caffe's loops may go on from the call before."""
    feeds = {}
    for name, feed in growth.feeds.items():
        shape = (batch, *feed.shape[1:]) if batch is not None and feed.batched else feed.shape
        if plane is not None:
            shape = (*shape[:2], *plane)
        if feed.classes:
            feeds[name] = torch.randint(feed.classes, shape, generator=generator)
        elif feed.positive:
            feeds[name] = (torch.rand(shape, generator=generator) + 0.5).to(dtype).double()
        else:
            feeds[name] = normal(shape, generator, dtype)
        if feed.begins and not goes_on:
            feeds[name][:1] = 0
        if feed.unread:
            feeds[name][feed.unread(feeds)] = 12345 if feed.classes else torch.nan
    return feeds


def param_blobs(growth, net, scope):
    """By key."""
    found = net.params(scope)
    assert found.keys() == growth.keys.keys()
    return {key: blob for layer, keys in growth.keys.items() for key, blob in zip(keys, found[layer], strict=True)}


def random_params(growth, blobs, generator, dtype=torch.float32):
    """Of a size that keeps activations near 1, and positive for statistics."""
    values = {key: normal(blob.shape, generator) / prod(blob.shape[1:]) ** 0.5 for key, blob in blobs.items()}
    values = {key: value if growth.specs[key] else value.abs() + 0.5 for key, value in values.items()}
    return {key: value.float().to(dtype).double() for key, value in values.items()}
