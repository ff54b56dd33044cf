"""Recomputing and hoisting keep a loop's meaning. The reference is the loop by hand."""

import pytest
import torch
from nets import ready
from torch.testing import assert_close

import torchdag as td
from torchdag import layers as L


class RunningScale(td.Layer):
    def params(self, bottoms):
        return [L.Param(bottoms[0][1:], L.Filler(value=1), learned=False)]

    def forward(self, ctx, x):
        scale = ctx.params[0].lerp_(x.abs().mean(0), 0.3).clone()
        ctx.save(scale)
        return x / scale

    def backward(self, ctx, top_diff):
        return top_diff / ctx.saved[0]


class ReplayedRunningScale(RunningScale):
    replayable = True


class TorchDropout(td.Layer):
    def forward(self, ctx, x):
        kept = (torch.rand_like(x) > 0.5) * 2.0
        ctx.save(kept)
        return x * kept

    def backward(self, ctx, top_diff):
        return top_diff * ctx.saved[0]


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"recompute": True, "reverse": True}], ids=str)
@pytest.mark.parametrize("layer", [RunningScale, ReplayedRunningScale, TorchDropout])
def test_draws_and_statistics_are_those_of_the_loop_by_hand(layer, options):
    b = td.Builder("cell")
    x, h = b.add(layer(), b.input("x", (4, 3)), name="outer"), b.input("h_prev", (4, 5))
    drive = b.add(L.InnerProduct(num_output=5), b.add(L.Concat(), x, h), name="fc")
    b.add(L.TanH(), b.add(layer(), drive, name="inner"), top="h")
    cell, xs = b.build(), torch.randn(11, 4, 3)
    net = td.unroll(cell, {"h_prev": "h"}, ["h"], **options)
    scope, by_hand = ready(net), ready(cell)

    torch.manual_seed(0)
    last = net.forward(scope, {"x": xs}, outputs=["h_final"])["h_final"]
    net.backward(scope, {"h_final": torch.ones(4, 5)})
    torch.manual_seed(0)
    steps, h, h_diff = [by_hand.child() for _ in xs], torch.zeros(4, 5), torch.ones(4, 5)
    for step, x in zip(steps, xs.flip(0) if options.get("reverse") else xs, strict=True):
        h = cell.forward(step, {"x": x, "h_prev": h})["h"]
    for step in reversed(steps):
        h_diff = cell.backward(step, {"h": h_diff}, wrt=["h_prev"])["h_prev"]

    assert_close(last, h)
    assert_close(cell.params(scope)["fc"][0].diff, cell.params(by_hand)["fc"][0].diff)
    assert_close(cell.state_dict(scope), cell.state_dict(by_hand))


def test_python_layers_run_frame_by_frame_in_both_directions():
    log = []

    class Logged(td.Layer):
        tag: str = ""

        def forward(self, ctx, x):
            log.append(self.tag)
            return x

        def backward(self, ctx, top_diff):
            log.append(self.tag.upper())
            return top_diff

    b = td.Builder("cell")
    x = b.add(Logged(tag="a"), b.add(L.InnerProduct(num_output=1), b.input("x", (1, 1))), execution_chain="io")
    h = b.add(Logged(tag="b"), b.add(L.Add(), x, b.input("h_prev", (1, 1))), top="h", execution_chain="io")
    b.add(Logged(tag="c"), b.add(L.TanH(), h), top="y", execution_chain="io")
    net = td.unroll(b.build(), {"h_prev": "h"}, ["y"])
    scope = ready(net)
    net.forward(scope, {"x": torch.ones(3, 1, 1)})
    net.backward(scope, {"y": torch.ones(3, 1, 1)})
    assert "".join(log) == "abc" * 3 + "CBA" * 3
