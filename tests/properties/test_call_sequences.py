"""Random sequences of calls on a random net, against a model that holds plain tensors."""

import random
import tempfile
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import torchdag as td

from .budget import examples
from .growing import grown, normal, param_blobs, random_feeds, random_params, recipes
from .reference import Reference, assert_agrees
from .trials import DECAY, RATE, blob_names, descent, gets_diff, labelled, leaves, random_net, some

MOMENTUM = 0.5
scopes = st.integers(0, 2)  # the root, its child, and the child's child
batches = st.sampled_from([None, None, 1, 6])
seeds = st.integers(0, 3)  # few, so that calls repeat and find their plans


class Forward(NamedTuple):
    feeds: dict
    params: dict
    blobs: dict
    seed: int


class Calls(RuleBasedStateMachine):
    """After each call the model takes over the parameters that it has just approved, so that errors do not add up."""

    @initialize(recipe=recipes("calls", most=6), dtype=st.sampled_from([torch.float64, torch.float32]))
    def start(self, recipe, dtype):
        self.growth, self.dtype = grown(recipe, by_rows=True), dtype
        self.net, self.names = random_net(self.growth), blob_names(self.growth)
        self.generator, root = torch.Generator().manual_seed(0), td.Scope(dtype=dtype)
        self.solver = td.Solver(self.net, root, td.SGD(lr=RATE, momentum=MOMENTUM, weight_decay=DECAY))
        self.scopes = [root, child := root.child(), child.child()]
        self.blobs = param_blobs(self.growth, self.net, root)
        self.arrays = {key: blob.data.numpy() for key, blob in self.blobs.items()}
        for key, value in random_params(self.growth, self.blobs, self.generator).items():
            self.blobs[key].data = value
        self.params, self.diffs = self.read("data"), self.read("diff")
        self.history, self.iteration, self.seed = defaultdict(int), 0, 0
        self.freezes, self.forwards, self.returned, self.snapshots = [{}, {}, {}], {}, [], []
        self.folder = tempfile.TemporaryDirectory()

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def read(self, part):
        return {key: getattr(blob, part).double().clone() for key, blob in self.blobs.items()}

    def frozen(self, scope):
        nearest = {layer: flag for freezes in self.freezes[: scope + 1] for layer, flag in freezes.items()}
        return {key for layer, flag in nearest.items() if flag for key in self.growth.keys[layer]}

    def learned(self, reference):
        return {key: it for key, it in reference.params.items() if gets_diff(self.growth, key, reference.frozen)}

    def check(self, scope, results, expect, forward=None):
        """`expect(reference)` gives the results, the parameters that change, and the diffs that do."""

        def with_state(noise):
            params, seed = (forward.params, forward.seed) if forward else (self.params, self.seed)
            reference = Reference(params, self.frozen(scope), self.growth.force_backward, noise, seed)
            wanted, changed, diffs = expect(reference)
            return wanted | labelled("param", self.params | changed) | labelled("param diff", self.diffs | diffs)

        after, diffs = self.read("data"), self.read("diff")
        assert_agrees(results | labelled("param", after) | labelled("param diff", diffs), with_state, self.dtype)
        self.params, self.diffs = after, diffs
        self.returned += [(tensor, tensor.clone()) for tensor in results.values()]

    def check_forward(self, scope, feeds, results):
        def expect(reference):
            values, loss = reference.run(self.growth.formulas, leaves(feeds))
            return {name: (values | {"loss": loss})[name] for name in results}, reference.statistics, {}

        self.check(scope, results, expect)

    def feeds(self, batch):
        """The model's, and a copy for the call. That also gets a new seed."""
        self.seed += 1
        self.scopes[0].seed(self.seed)
        feeds = random_feeds(self.growth, self.generator, batch)
        return feeds, {name: it.to(self.dtype, copy=True) for name, it in feeds.items()}

    def named(self, outputs):
        return {name: top for name, top in outputs.items() if name in self.names}

    @rule(scope=scopes, batch=batches)
    def predict(self, scope, batch):
        feeds, fed = self.feeds(batch)
        self.check_forward(scope, feeds, self.named(self.net.predict(self.scopes[scope], fed)))

    @rule(scope=scopes, batch=batches, seed=seeds, then_backward=st.booleans())
    def forward(self, scope, batch, seed, then_backward):
        (feeds, fed), params, place = self.feeds(batch), self.params, self.scopes[scope]
        if halves := self.halves(seed):
            self.net.forward(place, fed, end=halves[0])
            place.seed(self.seed)
            outputs = self.net.forward(place, start=halves[1])
        else:
            outputs = self.net.forward(place, fed)
        for tensor in fed.values():
            tensor.fill_(torch.nan)
        blobs = {name: place[name].data.clone() for name in self.names}
        self.check_forward(scope, feeds, blobs | self.named(outputs) | {"loss": self.net.loss(place)})
        self.forwards[scope] = Forward(feeds, params, blobs, self.seed)
        if then_backward:
            self.backward(scope, seed)

    def halves(self, seed):
        """For odd seeds, two layers in a row."""
        names = [layer.name for layer in self.net.layers if "_split" not in layer.name]
        index = random.Random(seed).randrange(len(names) - 1)
        return names[index : index + 2] if seed % 2 else None

    def can_go_back(self, scope):
        """Backward reads the parameters as they are now, so after a change it has no reference."""
        learned = [key for key, spec in self.growth.specs.items() if spec]
        last = self.forwards.get(scope)
        return last and all(torch.equal(last.params[key], self.params[key]) for key in learned)

    @precondition(lambda self: any(map(self.can_go_back, self.forwards)))
    @rule(scope=scopes, seed=seeds)
    def backward(self, scope, seed):
        scope = next(it % 3 for it in range(scope, scope + 3) if self.can_go_back(it % 3))
        last, place, rng = self.forwards[scope], self.scopes[scope], random.Random(seed)
        wrt = some(rng, [name for name, feed in self.growth.feeds.items() if not feed.classes], 0.6)
        if halves := self.halves(seed):
            given, wrt = {}, []
            self.net.backward(place, self.net.backward(place, end=halves[1]), start=halves[0])
            results = {}
        else:
            given = {name: normal(last.blobs[name].shape, self.generator) for name in some(rng, self.names, 0.3)}
            results = self.net.backward(place, given, wrt)

        def expect(reference):
            values, loss = reference.run(self.growth.formulas, inputs := leaves(last.feeds))
            total = loss + sum((values[name] * diff).sum() for name, diff in given.items())
            added = reference.gradients(total, self.learned(reference))
            diffs = {key: self.diffs[key] + reference.noise(self.diffs[key]) + it for key, it in added.items()}
            return reference.gradients(total, {name: inputs[name] for name in wrt}), {}, diffs

        self.check(scope, results, expect, last)

    def check_update(self, results, compute):
        """`compute(reference)` gives the results and the gradients."""
        before, trained = self.params, []

        def expect(reference):
            wanted, gradients = compute(reference)
            trained[:] = [key for key in self.learned(reference) if self.growth.specs[key].lr_mult]
            after = {
                key: before[key]
                + reference.noise(before[key])
                - MOMENTUM * self.history[key]
                - descent(self.growth, key, before[key], gradients[key])
                for key in trained
            }
            zeros = {key: torch.zeros_like(before[key]) for key in self.growth.specs if key not in reference.frozen}
            return wanted, after | reference.statistics, zeros

        self.check(0, results, expect)
        self.history |= {key: before[key] - self.params[key] for key in trained}
        self.iteration += 1

    @rule(batch=batches)
    def step(self, batch):
        feeds, fed = self.feeds(batch)
        outputs = self.named(self.solver.step(fed))
        self.forwards.pop(0, None)

        def compute(reference):
            values, loss = reference.run(self.growth.formulas, leaves(feeds))
            return {name: values[name] for name in outputs}, reference.gradients(loss, self.learned(reference))

        self.check_update(outputs, compute)
        self.tame()

    @rule()
    def update(self):
        self.solver.update()
        self.check_update({}, lambda reference: ({}, self.diffs))
        self.tame()

    def tame(self):
        """Keep the parameters far from overflow."""
        for key, blob in self.blobs.items():
            self.params[key] = blob.data.clamp_(-4, 4).double().clone()

    @precondition(lambda self: self.blobs)
    @rule(seed=st.integers(0, 99), way=st.sampled_from(["assign", "data", "numpy"]))
    def edit(self, seed, way):
        key = random.Random(seed).choice(list(self.blobs))
        value = random_params(self.growth, {key: self.blobs[key]}, self.generator)[key]
        if way == "assign":
            self.blobs[key].data = value
        elif way == "data":
            self.blobs[key].data.data.copy_(value)  # which no version counter sees
        else:
            self.arrays[key][...] = value.numpy()
        self.params = self.params | {key: value}

    @precondition(lambda self: self.blobs)
    @rule(scope=scopes, seed=st.integers(0, 99), flag=st.sampled_from([True, True, False]))
    def freeze(self, scope, seed, flag):
        layer = random.Random(seed).choice(list(self.growth.keys))
        (self.scopes[scope].freeze if flag else self.scopes[scope].unfreeze)(layer)
        self.freezes[scope][layer] = flag

    @precondition(lambda self: self.blobs)
    @rule(scope=scopes, seed=seeds)
    def freeze_between_backwards(self, scope, seed):
        self.forward(scope, None, seed, then_backward=False)
        for flag in (True, False):
            for layer in self.growth.keys:
                (self.scopes[scope].freeze if flag else self.scopes[scope].unfreeze)(layer)
                self.freezes[scope][layer] = flag
            self.backward(scope, seed)

    @rule(scope=scopes)
    def zero_diffs(self, scope):
        self.net.zero_diffs(self.scopes[scope])
        self.diffs = {key: torch.zeros_like(diff) for key, diff in self.diffs.items()}

    @rule()
    def new_child(self):
        self.scopes[2], self.freezes[2] = self.scopes[1].child(), {}
        self.forwards.pop(2, None)

    @rule(format=st.sampled_from(["BINARYPROTO", "HDF5"]))
    def snapshot(self, format):
        path = self.solver.snapshot(f"{self.folder.name}/{len(self.snapshots)}", format)
        self.snapshots.append((path, dict(self.params), self.history.copy(), self.iteration))

    @precondition(lambda self: self.snapshots)
    @rule(seed=seeds)
    def restore(self, seed):
        path, params, history, self.iteration = self.snapshots[seed % len(self.snapshots)]
        self.params, self.history = dict(params), history.copy()
        self.solver.restore(path)

    @rule(scope=scopes, mistake=st.sampled_from(["input", "output", "diff", "label"]), keep=st.booleans())
    def fail(self, scope, mistake, keep):
        (_, fed), place = self.feeds(None), self.scopes[scope]
        run = self.net.forward if keep else self.net.predict
        labels = [it.bottoms[-1] for it in self.growth.formulas if it.name.startswith(("softmaxwithloss", "embed"))]
        labels = [name for name in labels if name in fed]
        with pytest.raises(td.Error):
            if mistake == "output":
                run(place, fed, ["no such blob"])
            elif mistake == "diff":
                self.net.backward(place, {"last": torch.ones(11, 13)})
            elif mistake == "label" and labels:  # it fails in the middle of a replay
                self.forwards.pop(scope if keep else None, None)
                run(place, fed | {labels[-1]: fed[labels[-1]] - 1000})
            else:
                run(place, {})
        self.params = self.params | {key: it for key, it in self.read("data").items() if not self.growth.specs[key]}

    @invariant()
    def nothing_else_has_changed(self):
        assert self.solver.iteration == self.iteration
        for part, model in (("data", self.params), ("diff", self.diffs)):
            assert [key for key, value in self.read(part).items() if not torch.equal(value, model[key])] == []
        assert all(torch.equal(tensor, copy) for tensor, copy in self.returned)
        for scope, last in self.forwards.items():
            assert all(torch.equal(self.scopes[scope][name].data, blob) for name, blob in last.blobs.items())


TestCalls = Calls.TestCase
TestCalls.settings = examples(20, stateful_step_count=25)
