"""One plan serves a family of shapes and any number of scopes, and what is cached stays bounded."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import cells
import numpy as np
import pytest
import torch
from nets import assert_diffs_match, batch, leaves, new_plans, ready, residual_net, residual_twin
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Filter, InnerProduct, Reduction, TanH
from torchdag.net import engine_of
from torchdag.runtime.plan import cache

SETTINGS = [{}, {"executor": "dag"}, {"executor": "cuda_graph"}, {"disable": ["native_replay"]}]


def predicting(net, scope):
    return lambda feeds: net.predict(scope, feeds)


def going_back(net, scope):
    return lambda feeds: (net.forward(scope, feeds), net.backward(scope))


def stepping(net, scope):
    return td.Solver(net, scope, td.Adam(lr=0.01)).step


def through_module(net, scope):
    module = td.as_module(net, scope, outputs=["loss"])
    return lambda feeds: module(**feeds).backward()


CALLERS = [predicting, going_back, stepping, through_module]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("caller", CALLERS)
def test_neither_a_new_batch_size_nor_a_new_root_scope_plans_again(caller, options, device):
    net = residual_net(**options)
    call = caller(net, ready(net, device))
    call(batch(6))
    with new_plans() as plans:
        call(batch(41))
        if (caller, options) != (through_module, {"executor": "cuda_graph"}):  # such a module makes a net of its own
            caller(net, ready(net, device))(batch(9))
    assert not plans


def test_root_scopes_that_share_a_plan_keep_their_own_weights(device):
    net = residual_net()
    scopes = [td.Scope(device, torch.float64) for _ in range(3)]
    for seed, scope in enumerate(scopes):
        net.init(scope, seed=seed)
    for size in (5, 8, 5):
        for scope in scopes:
            net.zero_diffs(scope)
            net.forward(scope, batch(size))
        for scope in scopes:
            net.backward(scope)
            residual_twin(params := leaves(net, scope), **batch(size))["loss"].backward()
            assert_diffs_match(net, scope, params)


def test_a_plan_does_not_keep_a_scope_alive():
    net = residual_net()
    net.forward(scope := ready(net), batch(6))
    net.backward(scope)
    weights = weakref.ref(next(iter(net.params(scope).values()))[0].data.untyped_storage())
    del scope
    gc.collect()
    assert weights() is None


def test_threads_may_run_one_plan_at_different_sizes():
    net = residual_net()
    root = ready(net)
    params = leaves(net, root)

    def check(size):
        feeds = batch(size)
        assert_close(net.predict(root.child(), feeds)["loss"], residual_twin(params, **feeds)["loss"].detach())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, [*range(2, 100)] * 2))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["lstm", "layer_norm_lstm", "language_model", "attention"])
def test_a_masked_loop_takes_any_length_and_batch(name, recompute, device):
    cell = cells.CELLS[name]()
    net = td.unroll(cell.net, cell.states, cell.outputs, cell.static, mask="mask", recompute=recompute)
    scope, rng = ready(net, device), random.Random(0)
    lengths = [2, 4, 7, 8, 9, 10, 11, 12, 33, 35, 40]
    with new_plans() as plans:
        for frames in rng.sample(lengths, len(lengths)):
            feeds = cells.feeds_for(cell, frames, rows := rng.randint(2, 9))
            mask = (
                torch.arange(frames)[:, None] < torch.tensor([rng.randint(1, frames) for _ in range(rows)])
            ).double()
            wanted, loss = cells.torch_loop(cell, params := leaves(net, scope), feeds, mask=mask)
            (loss + wanted["h"].square().sum() / 2).backward()
            net.zero_diffs(scope)
            got = net.forward(scope, feeds | {"mask": mask})
            net.backward(scope, {"h": got["h"]})
            assert_close(got["h"].cpu(), wanted["h"])
            assert_diffs_match(net, scope, params)
    # Recomputing cuts the frames into one chunk or several, and a rest of none, one or several.
    assert len(plans) <= 10 if recompute else len(plans) == 2


def test_the_counts_after_a_dynamic_layer_need_no_new_plans(device):
    b = td.Builder()
    rows = b.add(Filter(), b.add(InnerProduct(num_output=3), b.input("x", (9, 4)), name="a"), b.input("keep", (9,)))
    b.add(Reduction(operation="SUMSQ"), b.add(TanH(), rows), name="loss", loss_weight=1)
    net = b.build()
    scope, x = ready(net, device), torch.randn(9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    with new_plans() as plans:
        for count in range(2, 9):
            net.zero_diffs(scope)
            net.forward(scope, {"x": x, "keep": torch.arange(9) < count})
            net.backward(scope)
            params = leaves(net, scope)
            torch.nn.functional.linear(x, *params["a"])[:count].tanh().square().sum().backward()
            assert_diffs_match(net, scope, params)
    assert len(plans) == 3  # before the Filter, after it, and the backward


def test_without_symbolic_sizes_each_shape_has_a_plan():
    net = residual_net(disable=["symbolic_sizes"])
    scope = ready(net)
    with new_plans() as plans:
        for size in (4, 5, 4):
            net.predict(scope, batch(size))
    assert len(plans) == 2


def test_explain_shows_which_sizes_a_plan_leaves_open():
    net = residual_net()
    scope = ready(net)
    text = td.explain(lambda: [net.predict(scope, batch(size)) for size in (6, 1, 7)], "shapes")
    assert text == "plan 1, shapes:\nx: (s0, 5)\nlabel: (s0,)\n\nplan 2, shapes:\nx: (1, 5)\nlabel: (1,)"


class Positions(td.Layer):
    """Its table is a constant of the plan, and so ties that to one shape."""

    replayable = True

    def forward(self, ctx, x):
        return x + torch.from_numpy(np.arange(x.numel(), dtype=np.float32))


def test_constants_count_towards_the_bound_and_dropped_plans_come_back(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 8 << 20)
    b = td.Builder()
    b.add(Positions(), b.input("x", (1,)), name="y")
    net, scope, megabyte = b.build(), td.Scope(), 1 << 18
    with new_plans() as plans:
        for size in [*range(megabyte, megabyte + 24), megabyte]:
            assert torch.equal(net.predict(scope, {"x": torch.zeros(size)})["y"], torch.arange(float(size)))
    assert len(plans) == 25
    plans[:] = map(weakref.ref, plans)
    gc.collect()
    assert sum(plan() is not None for plan in plans) == len(engine_of(net).plans) == 7


def test_a_plan_beyond_the_bound_is_still_used_again(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1)
    net = residual_net()
    scope = ready(net)
    with new_plans() as plans:
        for size in (4, 5, 6):
            net.forward(scope, batch(size))
            net.backward(scope)
    assert len(plans) == 2


def test_a_large_table_that_plans_share_does_not_make_them_drop_each_other(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    table = torch.arange(float(1 << 20))

    class FromTable(td.Layer):
        replayable = True

        def forward(self, ctx, x):
            return x + table[: x.shape[0]]

    b = td.Builder()
    b.add(FromTable(), b.input("x", (1,)), name="y")
    net, scope = b.build(), td.Scope()
    with new_plans() as plans:
        for size in [1, 5] * 10:
            assert torch.equal(net.predict(scope, {"x": torch.zeros(size)})["y"], table[:size])
    assert len(plans) <= 3
