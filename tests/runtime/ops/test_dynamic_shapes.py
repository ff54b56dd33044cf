"""Layers whose shapes depend on values, and layers that bring their own data."""

import pytest
import torch
from nets import assert_diffs_match, leaves, ready
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Concat, Dropout, EuclideanLoss, InnerProduct, Reduction, TanH


class PositiveRows(td.Layer):
    dynamic = True

    def forward(self, ctx, x):
        ctx.save(chosen := x[:, 0] > 0)
        return x[chosen]

    def backward(self, ctx, diff):
        return diff.new_zeros(ctx.bottom_shapes[0]).index_put_(ctx.saved, diff)


class Counter(td.Layer):
    dynamic = True
    bottom_count, top_count = (0, 0), (2, 2)

    def top_shapes(self, bottoms, tops):
        return [(2, 3), (2, 1)]

    def forward(self, ctx):
        return torch.full((2, 3), ctx.cursor.calls), torch.ones(2, 1)


def sieve(**options):
    b = td.Builder("sieve")
    h = b.add(InnerProduct(num_output=3), b.input("x", (6, 4)), name="a")
    top = b.add(InnerProduct(num_output=3), b.add(PositiveRows(), b.add(TanH(), h)), name="b")
    top = b.add(Concat(axis=0), b.add(PositiveRows(), top, name="rows"), h)
    b.add(Reduction(operation="SUMSQ"), top, name="loss", loss_weight=1)
    return b.build(**options)


def sieve_twin(params, x):
    h = F.linear(x, *params["a"])
    top = F.linear(h.tanh()[h[:, 0] > 0], *params["b"])
    return top[top[:, 0] > 0], torch.cat([top[top[:, 0] > 0], h]).square().sum()


@pytest.mark.parametrize("options", [{}, {"executor": "dag"}, {"disable": td.Net.OPTIMIZATIONS}])
def test_shapes_follow_the_values_forward_and_backward(options, device):
    net, sizes = sieve(**options), set()
    root = ready(net, device)
    inputs = torch.randn(12, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs[0] = 0
    children = [root.child() for _ in inputs]
    for child, x in zip(children, inputs, strict=True):
        net.forward(child, {"x": x})
    for child, x in zip(children, inputs, strict=True):
        rows, loss = sieve_twin(params := leaves(net, root), leaf := x.clone().requires_grad_())
        loss.backward()
        net.zero_diffs(root)
        assert_close(net.backward(child, wrt=["x"])["x"].cpu(), leaf.grad)
        assert_diffs_match(net, root, params)
        assert_close([child["rows"].data, net.loss(child)], [rows, loss], check_device=False)
        assert_close(net.predict(root, {"x": x}, ["rows"])["rows"].cpu(), rows)
        sizes.add(len(rows))
    assert 0 in sizes
    assert len(sizes) > 2


def test_a_solver_trains_through_them(device):
    net = sieve()
    solver = td.Solver(net, ready(net, device), td.SGD(lr=0.01))
    params = leaves(net, solver.scope)
    optimizer = torch.optim.SGD([leaf for group in params.values() for leaf in group], 0.01)
    for x in torch.randn(5, 6, 4, dtype=torch.float64):
        solver.step({"x": x})
        optimizer.zero_grad()
        sieve_twin(params, x)[1].backward()
        optimizer.step()
    assert_close(leaves(net, solver.scope), params)


def test_draws_do_not_depend_on_a_dynamic_layer_that_runs_before():
    b = td.Builder()
    x = b.input("x", (8, 8))
    b.add(PositiveRows(), b.add(Dropout(), x), name="rows")
    b.add(Dropout(), x, name="late")
    net, scopes, feeds = b.build(), [td.Scope(), td.Scope()], {"x": torch.ones(8, 8)}
    for _ in range(2):
        both, alone = net.predict(scopes[0], feeds, ["rows", "late"]), net.predict(scopes[1], feeds, ["late"])
        assert_close(both["late"], alone["late"])


def counting():
    b = td.Builder("counting")
    x, target = b.add(Counter(), tops=["x", "target"], name="source")
    b.add(EuclideanLoss(), b.add(InnerProduct(num_output=1), b.add(Dropout(), x)), target, name="loss")
    b.add(TanH(), b.input("other", (1,)), name="aside")
    return b.build()


def test_a_cursor_belongs_to_its_scope_and_moves_only_when_its_layer_runs():
    net = counting()
    root, stranger = ready(net), ready(net)

    def count(scope):
        return net.predict(scope, outputs=["x"])["x"][0, 0]

    assert [count(root), count(root.child()), count(stranger)] == [0, 1, 0]
    net.predict(root, {"other": [1]}, ["aside"])
    net.forward(root, {"x": torch.ones(2, 3), "target": torch.ones(2, 1)}, ["loss"])
    assert count(root) == 2
    net.forward(root, end="source")
    td.Program(net).run(root, {"other": [1]})
    assert root["x"].data[0, 0] == 4
    net.cursor(root, "source").calls = 0
    assert count(root) == 0
    assert "source" in td.profile(lambda: count(root)).layers


def test_a_step_net_refuses_them():
    b = td.Builder("step")
    b.add(PositiveRows(), b.input("x", (2, 3)), top="y", name="rows")
    with pytest.raises(td.Error, match=r'"rows".*step net'):
        net = td.unroll(b.build(), {}, ["y"])
        net.predict(td.Scope(), {"x": torch.ones(4, 2, 3)})
