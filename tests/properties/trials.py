"""One random net under one random setting, from `predict` to `Solver.step`, against its reference."""

from contextlib import contextmanager
from unittest import mock

import torch

import torchdag as td
from torchdag.layers import registry
from torchdag.runtime.replay import executors

from .growing import grown, normal, param_blobs, random_feeds, random_params
from .reference import Reference, assert_agrees
from .user_layers import USER_LAYERS

RATE, DECAY = 0.5, 0.125


def latest_first(tasks):
    """As far from the plan's own order as its dependencies allow, so that a missing one shows on every run."""
    done = set()
    while len(done) < len(tasks):
        task = next(it for it in reversed(range(len(tasks))) if it not in done and done.issuperset(tasks.after[it]))
        tasks.run(task)
        done.add(task)


@contextmanager
def registered():
    """The executor and the layers that random nets name."""
    with mock.patch.dict(registry._types), mock.patch.dict(executors._executors):
        td.register_executor("latest_first", latest_first)
        for layer in USER_LAYERS:
            td.register_layer(layer)
        yield


def random_net(growth, optimizations=None, executor=None):
    rng, everything = growth.rng, td.Net.OPTIMIZATIONS
    disabled = {"all": (), "none": everything, "some": [name for name in everything if rng.random() < 0.3]}
    disable = disabled[optimizations or rng.choice(["all", "all", "none", "some", "some"])]
    growth.force_backward = rng.random() < 0.1
    net = growth.builder.build(
        phase="train" if growth.training else "test",
        force_backward=growth.force_backward,
        executor=executor or rng.choice(["simple", "simple", "dag", "latest_first"]),
        disable=disable,
    )
    return td.Net.parse(net.to_prototxt(), disable=disable) if rng.random() < 0.3 else net


def leaves(feeds):
    return {name: value.clone().requires_grad_(value.is_floating_point()) for name, value in feeds.items()}


def some(rng, names, share):
    return [name for name in names if rng.random() < share]


def labelled(label, tensors):
    return {(label, name): tensor for name, tensor in tensors.items()}


def blob_names(growth):
    return list(dict.fromkeys(top for it in growth.formulas if it.role != "labels" for top in it.tops))


def upstream(growth, wanted, inner, through_loops):
    """The blobs and the inputs that the wanted blobs need. A loop may need only some of its bottoms."""
    needed, blobs, later = set(wanted), set(), set()
    for formula in reversed(growth.formulas):
        last = set(formula.tops) - later
        blobs |= needed & last
        runs = needed.intersection(formula.tops) - last.intersection(inner)
        needed.difference_update(formula.tops)
        later |= last
        if runs and (through_loops or formula.role != "loop"):
            needed.update(formula.bottoms)
    return blobs, needed


def losses_in_loops(formulas):
    for loop in (it.function for it in formulas if it.role == "loop"):
        yield from (f"{loop.name}/{blob}" for blob in (*loop.losses, *losses_in_loops(loop.formulas)))


def inner_feeds(growth, rng, generator, batch, dtype):
    """For one net in four, a blob or two from its middle."""
    # The reference weighs a step's losses inside the loop, where no feed reaches them.
    excluded = {*growth.feeds, *losses_in_loops(growth.formulas)}
    # A first state that was left out is an input, and in feeds its name means that input.
    loops = [it.function for it in growth.formulas if it.role == "loop"]
    excluded.update(f"{loop.name}/{state}" for loop in loops for state in loop.states)
    blobs = [name for name in growth.pool if name not in excluded] if rng.random() < 0.25 else []
    shapes = {name: growth.shape(name) for name in rng.sample(blobs, min(len(blobs), rng.randint(1, 2)))}
    return {name: normal(it if batch is None else (batch, *it[1:]), generator, dtype) for name, it in shapes.items()}


def features_of(growth, feeds, inner, values):
    padded = [growth.feeds[name] for name, value in feeds.items() if value.isnan().any()]
    found = {
        "inner feed": inner,
        "empty blob": any(value.numel() == 0 for value in values),
        "NaN padding": padded,
        "singular at 0, under a mask with NaN padding": any(feed.positive for feed in padded),
    }
    return {feature for feature, is_there in found.items() if is_there}


def gets_diff(growth, key, frozen):
    spec = growth.specs[key]
    return spec is not None and key not in frozen and (spec.lr_mult or growth.force_backward)


def descent(growth, key, param, gradient):
    """What SGD subtracts, before momentum."""
    return RATE * growth.specs[key].lr_mult * (gradient + DECAY * growth.specs[key].decay_mult * param)


def try_net(recipe, dtype, batch=None, **setting):
    """Returns the net's features. With a `batch`, it is fed one of another size than it declares."""
    growth = grown(recipe, by_rows=batch is not None)
    net, generator = random_net(growth, **setting), torch.Generator().manual_seed(recipe.seed)
    actual, expect = make_calls(growth, net, td.Scope(dtype=dtype), growth.rng, generator, batch)
    is_sensitive = assert_agrees(actual, expect, dtype)
    return growth.features | {str(dtype).removeprefix("torch."), *["sensitive to rounding"] * is_sensitive}


def make_calls(growth, net, scope, rng, generator, batch=None, plane=None):
    """What the calls gave, and a function that gives what they should have."""
    net.init(scope)
    net.zero_diffs(scope)
    blobs, dtype, seed = param_blobs(growth, net, scope), scope.dtype, rng.randrange(2**32)
    params = random_params(growth, blobs, generator, dtype)
    feeds = random_feeds(growth, generator, batch, plane, dtype, goes_on=True)
    inner = inner_feeds(growth, rng, generator, batch, dtype) if plane is None else {}
    # Caffe's loops go on from an earlier batch.
    remembering = [it for it in growth.formulas if it.role == "remembers"]
    earlier = random_feeds(growth, generator, batch, plane, dtype) if remembering else None
    frozen = set()
    for layer in some(rng, growth.keys, 0.12):
        index = rng.choice([None, 0]) if growth.specs[growth.keys[layer][0]] else None
        scope.freeze(layer, index)
        frozen.update(growth.keys[layer][: None if index is None else 1])

    def set_params():
        for key, blob in blobs.items():
            blob.data = params[key]

    def start():
        if earlier:
            set_params()
            scope.seed(seed)
            net.predict(scope, earlier, blob_names(growth))
        set_params()
        scope.seed(seed)

    # With inner feeds, only some of the layers run.
    names, compared = blob_names(growth), blobs
    if inner:
        computed, _ = upstream(growth, net.outputs, inner, through_loops=False)
        names = [name for name in names if name in computed or name in inner]
        compared = {key: blob for key, blob in blobs.items() if growth.specs[key]}

    def read(part):
        return {key: getattr(blob, part).clone() for key, blob in compared.items()}

    asked, stepped = some(rng, names, 0.3) or names[-1:], some(rng, names, 0.2)
    stepped += [name for name in net.outputs if name in names]  # or a BatchNorm might not run
    wrt = some(rng, [*(name for name, feed in growth.feeds.items() if not feed.classes), *inner], 0.7)
    wrt += some(rng, [name for name in names if name not in feeds | inner and "/" not in name], 0.15)
    fed = {name: value.clone() for name, value in (feeds | inner).items()}

    start()
    _, needed = upstream(growth, asked, inner, through_loops=True)
    enough = {name: value for name, value in fed.items() if not inner or name in inner or name in needed}
    actual = labelled("predict", net.predict(scope, enough, asked))
    start()
    returned = net.forward(scope, fed)
    outputs = {name: top.clone() for name, top in returned.items() if name in names}
    for top in returned.values():
        top.fill_(torch.nan)  # it is the caller's
    seeds = {name: normal(scope[name].shape, generator, dtype) for name in some(rng, names, 0.25)}
    actual |= labelled("diff", net.backward(scope, seeds, wrt)) | labelled("param diff", read("diff"))
    actual |= labelled("forward", outputs) | labelled("blob", {name: scope[name].data.clone() for name in names})
    actual |= labelled("param", read("data")) | {"loss": net.loss(scope)}
    start()
    solver = td.Solver(net, scope, td.SGD(lr=RATE, weight_decay=DECAY))
    actual |= labelled("step", solver.step(fed, outputs=stepped)) | labelled("stepped param", read("data"))
    actual["step loss"] = net.loss(scope)
    torch.testing.assert_close(fed, feeds | inner, rtol=0, atol=0, equal_nan=True)
    growth.features |= features_of(growth, feeds, inner, actual.values())

    def expect(noise):
        reference, inputs = Reference(params, frozen, growth.force_backward, noise, seed), leaves(feeds | inner)
        if earlier:
            reference.run(growth.formulas, earlier)
            reference.statistics.clear()
        values, loss = reference.run(growth.formulas, inputs, inner)
        wanted = {"loss": loss, "step loss": loss}
        for label, group in (("predict", asked), ("forward", outputs), ("blob", names), ("step", stepped)):
            wanted |= labelled(label, {name: values[name] for name in group})
        total = loss + sum((values[name] * seed).sum() for name, seed in seeds.items())
        learned = {key: value for key, value in reference.params.items() if gets_diff(growth, key, frozen)}
        wanted |= labelled("param diff", {key: torch.zeros_like(params[key]) for key in compared})
        ends = labelled("diff", {name: (values | inputs)[name] for name in wrt}) | labelled("param diff", learned)
        after = {key: reference.statistics.get(key, params[key]) for key in compared}
        wanted |= reference.gradients(total, ends) | labelled("param", after)
        for key, gradient in reference.gradients(loss, learned).items():
            after[key] = params[key] + noise(params[key]) - descent(growth, key, params[key], gradient)
        return wanted | labelled("stepped param", after)

    return actual, expect
