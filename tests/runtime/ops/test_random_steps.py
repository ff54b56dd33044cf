"""Steps wired at random, whose states need not depend on themselves, against the loop by hand."""

import random

import pytest
import torch
from nets import ready
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Add, Concat, InnerProduct, Multiply, ReLU, Sigmoid, Softmax, TanH

SHAPE = (3, 4)


def test_a_state_may_be_a_delay_line():
    b = td.Builder()
    b.add(Add(), b.add(ReLU(), b.input("x", (1, 1)), top="now"), b.input("before", (1, 1)), top="y")
    net = td.unroll(b.build(), {"before": "now"}, ["y"])
    assert net.predict(ready(net), {"x": torch.arange(1, 5).view(4, 1, 1)})["y"].flatten().tolist() == [1, 3, 5, 7]


def random_step(rng):
    b = td.Builder()
    states = [f"state{index}" for index in range(rng.randint(1, 3))]
    blobs = [b.input(name, SHAPE) for name in ("x", *states)]
    names = [f"blob{index}" for index in range(rng.randint(3, 9))]
    for name in names:
        layer = rng.choice([TanH(), Sigmoid(), Softmax(), Add(), Multiply(), InnerProduct(num_output=SHAPE[1])])
        bottoms = rng.choices(blobs, k=2 if isinstance(layer, Add | Multiply) else 1)
        if isinstance(layer, InnerProduct) and rng.random() < 0.5:
            bottoms = [b.add(Concat(), *rng.choices(blobs, k=2))]
        blobs.append(b.add(layer, *bottoms, name=name))
    return b.build(), dict(zip(states, rng.sample(names, len(states)), strict=True)), rng.sample(names, 2)


@pytest.mark.parametrize("seed", range(40))
def test_unroll_equals_the_loop_by_hand(seed):
    rng = random.Random(seed)
    step, states, outputs = random_step(rng)
    net = td.unroll(step, states, outputs, reverse=(reverse := rng.random() < 0.3), recompute=rng.random() < 0.3)
    scope, order = ready(net), range(5)[:: -1 if reverse else 1]
    x, seeds = torch.randn(5, *SHAPE), {name: torch.randn(5, *SHAPE).double() for name in outputs}
    first = {name: torch.randn(SHAPE) for name in states}

    by_hand = scope.copy()
    frames, values, state = {frame: by_hand.child() for frame in order}, {}, first
    for frame in order:
        values[frame] = step.forward(frames[frame], {"x": x[frame], **state}, {*outputs, *states.values()})
        state = {name: values[frame][source] for name, source in states.items()}
    diffs, later = {}, {}
    for frame in reversed(order):
        given = {name: seeds[name][frame] for name in outputs}
        given |= {source: later.get(name, 0) + given.get(source, 0) for name, source in states.items() if later}
        later = diffs[frame] = step.backward(frames[frame], given, ["x", *states])

    stacked = {name: torch.stack([values[frame][name] for frame in range(5)]) for name in outputs}
    assert_close(net.predict(scope, {"x": x, **first}, outputs), stacked)
    assert_close(
        net.forward(scope, {"x": x, **first}, [*outputs, *(f"{name}_final" for name in states.values())])[outputs[0]],
        stacked[outputs[0]],
    )
    assert_close(
        net.backward(scope, seeds, ["x", *states]),
        later | {"x": torch.stack([diffs[frame]["x"] for frame in range(5)])},
    )
    for name, blobs in net.params(scope).items():
        assert_close([blob.diff for blob in blobs], [blob.diff for blob in net.params(by_hand)[name]])
