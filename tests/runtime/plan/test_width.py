"""A Concat or a Slice of very many parts. Work is counted in function calls, which do not vary as time does."""

import cProfile
import pstats

import pytest
import torch
from nets import new_plans
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Concat, Slice, TanH


def sliced(width):
    b = td.Builder("sliced")
    parts = b.add(Slice(), b.input("x", (4, 2 * width)), tops=width)
    b.add(Concat(), *(b.add(TanH(), part) for part in parts), name="y")
    return b.build(executor="dag")


def joined(width):
    b = td.Builder("joined")
    b.add(TanH(), b.add(Concat(), *(b.input(f"x{index}", (4, 2)) for index in range(width))), name="y")
    return b.build(executor="dag")


def check(net, feeds):
    scope, wanted = td.Scope(), torch.cat(list(feeds.values()), 1).tanh()
    assert_close(net.forward(scope, feeds)["y"], wanted)
    diffs = net.backward(scope, {"y": wanted}, wrt=net.inputs)
    assert_close(torch.cat(list(diffs.values()), 1), wanted * (1 - wanted**2))


@pytest.mark.parametrize("make", [sliced, joined])
def test_planning_grows_linearly(make):
    def calls(width):
        net, profile = make(width), cProfile.Profile()
        profile.runcall(check, net, {name: torch.randn(net.shapes[name]) for name in net.inputs})
        return pstats.Stats(profile).total_calls

    calls(2)  # for what is done only once
    assert calls(420) < 3.3 * calls(140)


def test_many_feeds_may_change_their_shapes():
    net = joined(130)
    with new_plans() as plans:
        for rows in 5, 7:
            check(net, {name: torch.randn(rows, 2) for name in net.inputs})
    assert len(plans) == 2  # a forward and a backward
    check(net, {name: torch.randn(5, index % 13) for index, name in enumerate(net.inputs)})
