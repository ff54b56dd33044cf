"""Peaks as torch's allocator reports them, and the planner's places against lives worked out here."""

import itertools
import random

import pytest
import torch
from nets import ready

import torchdag as td
from torchdag.layers import InnerProduct, TanH
from torchdag.runtime.plan.memory import Life, place
from torchdag.runtime.trace.ir import Buffer


def peak_bytes(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def test_predict_holds_a_few_blobs_however_deep_the_net():
    def blobs_held(**options):
        b = td.Builder("deep")
        top = b.input("x", (512, 64))
        for _ in range(30):
            top = b.add(TanH(), b.add(InnerProduct(num_output=64), top))
        net, x = b.build(**options), torch.ones(512, 64)
        scope = ready(net, dtype=torch.float32)
        return peak_bytes(lambda: net.predict(scope, {"x": x})) / x.nbytes

    assert blobs_held() < 4
    assert blobs_held(disable=["reuse_memory"]) > 30


@pytest.mark.parametrize(("recompute", "least", "most"), [(True, 2, 5), (False, 13, 17)])
def test_recomputing_makes_memory_grow_with_the_root_of_the_length(recompute, least, most):
    cell = td.cells.lstm(1, 64, batch=16)

    def peak(frames):
        net = td.unroll(cell, td.cells.states(cell), [], recompute=recompute)
        scope, x, diff = ready(net), torch.ones(frames, 16, 1), torch.ones(16, 64)
        return peak_bytes(lambda: (net.forward(scope, {"x": x}, ["h_final"]), net.backward(scope, {"h_final": diff})))

    assert least < peak(1024) / peak(64) < most


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    firsts = {Buffer(rng.randrange(3000), torch.device("cpu")): rng.randrange(40) for _ in range(60)}
    lives = {buffer: Life(first, first + rng.randrange(6)) for buffer, first in firsts.items()}
    offsets, size = place(lives, reuse=True)
    for step in range(46):
        alive = sorted((offsets[it], it.size) for it, life in lives.items() if life.first <= step <= life.last)
        assert all(start + count <= later for (start, count), (later, _) in itertools.pairwise([*alive, (size, 0)]))
    assert size < sum(buffer.size for buffer in lives) / 2
