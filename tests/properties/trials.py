"""One random net under one random setting, from `predict` to `Solver.step`, against its reference."""

import torch

import torchdag as td

from .growing import grown, normal, param_blobs, random_feeds, random_params
from .reference import Reference, assert_agrees

RATE, DECAY = 0.5, 0.125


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
    return {name: value.double().clone().requires_grad_() for name, value in feeds.items()}


def some(rng, names, share):
    return [name for name in names if rng.random() < share]


def labelled(label, tensors):
    return {(label, name): tensor for name, tensor in tensors.items()}


def blob_names(growth):
    return list(dict.fromkeys(top for formula in growth.formulas for top in formula.tops))


def gets_diff(growth, key, frozen):
    spec = growth.specs[key]
    return spec is not None and key not in frozen and (spec.lr_mult or growth.force_backward)


def descent(growth, key, param, gradient):
    """What SGD subtracts, before momentum."""
    return RATE * growth.specs[key].lr_mult * (gradient + DECAY * growth.specs[key].decay_mult * param)


def try_net(recipe, dtype, **setting):
    """Returns the net, and whether a result was sensitive to rounding."""
    growth = grown(recipe)
    net, generator = random_net(growth, **setting), torch.Generator().manual_seed(recipe.seed)
    actual, expect = make_calls(growth, net, td.Scope(dtype=dtype), growth.rng, generator)
    return net, assert_agrees(actual, expect, dtype)


def make_calls(growth, net, scope, rng, generator, batch=None, plane=None):
    """What the calls gave, and a function that gives what they should have."""
    net.init(scope)
    net.zero_diffs(scope)
    blobs = param_blobs(growth, net, scope)
    params, feeds = random_params(growth, blobs, generator), random_feeds(growth, generator, batch, plane)
    frozen = set()
    for layer in some(rng, growth.keys, 0.12):
        index = rng.choice([None, 0]) if growth.specs[growth.keys[layer][0]] else None
        scope.freeze(layer, index)
        frozen.update(growth.keys[layer][: None if index is None else 1])

    def start():
        for key, blob in blobs.items():
            blob.data = params[key]

    def read(part):
        return {key: getattr(blob, part).clone() for key, blob in blobs.items()}

    names = blob_names(growth)
    asked, stepped = some(rng, names, 0.3) or names[-1:], some(rng, names, 0.2)
    stepped += [name for name in net.outputs if name in names]  # or a BatchNorm might not run
    wrt = some(rng, [name for name, feed in growth.feeds.items() if not feed.classes], 0.7)
    wrt += some(rng, [name for name in names if name not in growth.feeds and "/" not in name], 0.15)
    fed = {name: value.clone() for name, value in feeds.items()}

    start()
    actual = labelled("predict", net.predict(scope, fed, asked))
    start()
    returned = net.forward(scope, fed)
    outputs = {name: top.clone() for name, top in returned.items() if name in names}
    for top in returned.values():
        top.fill_(torch.nan)  # it is the caller's
    seeds = {name: normal(scope[name].shape, generator) for name in some(rng, names, 0.25)}
    actual |= labelled("diff", net.backward(scope, seeds, wrt)) | labelled("param diff", read("diff"))
    actual |= labelled("forward", outputs) | labelled("blob", {name: scope[name].data.clone() for name in names})
    actual |= labelled("param", read("data")) | {"loss": net.loss(scope)}
    start()
    solver = td.Solver(net, scope, td.SGD(lr=RATE, weight_decay=DECAY))
    actual |= labelled("step", solver.step(fed, outputs=stepped)) | labelled("stepped param", read("data"))
    actual["step loss"] = net.loss(scope)
    assert all(torch.equal(fed[name], feeds[name]) for name in feeds)

    def expect(noise):
        reference, inputs = Reference(params, frozen, growth.force_backward, noise), leaves(feeds)
        values, loss = reference.run(growth.formulas, inputs)
        wanted = {"loss": loss, "step loss": loss}
        for label, group in (("predict", asked), ("forward", outputs), ("blob", names), ("step", stepped)):
            wanted |= labelled(label, {name: values[name] for name in group})
        total = loss + sum((values[name] * seed).sum() for name, seed in seeds.items())
        learned = {key: value for key, value in reference.params.items() if gets_diff(growth, key, frozen)}
        wanted |= labelled("param diff", {key: torch.zeros_like(value) for key, value in params.items()})
        ends = labelled("diff", {name: (values | inputs)[name] for name in wrt}) | labelled("param diff", learned)
        wanted |= reference.gradients(total, ends) | labelled("param", after := params | reference.statistics)
        for key, gradient in reference.gradients(loss, learned).items():
            after[key] = params[key] + noise(params[key]) - descent(growth, key, params[key], gradient)
        return wanted | labelled("stepped param", after)

    return actual, expect
