"""Inference keeps packed copies of the weights. However a parameter changes, the next call computes with that."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag import layers as L
from torchdag.runtime import prepared
from torchdag.runtime.passes import usable

pytestmark = pytest.mark.skipif(
    "direct_convolution" not in usable(frozenset(), torch.device("cpu")), reason="needs our kernels"
)
X = torch.linspace(-1, 1, 2 * 3 * 110).view(2, 3, 10, 11).sin()


def build(phase, last=None):
    """Each kind of copy: packed weights, a folded batch norm, Winograd's filters and a depthwise layer's."""
    b = td.Builder("packed")
    x = b.add(L.Convolution(num_output=16, kernel_size=1), b.input("x", X.shape), name="first")
    x = b.add(L.ReLU(), b.add(L.BatchNorm(), x, name="norm"))
    x = b.add(L.Convolution(num_output=16, kernel_size=3, pad=1), x, name="wide")
    y = b.add(L.Convolution(num_output=16, kernel_size=3, group=16), x, name="y")
    b.add(last or L.Reduction(operation="SUMSQ", coeff=1e-3), y, name="loss", loss_weight=1)
    return b.build(phase=phase)


def reference(net, scope):
    first, norm, wide, last = (
        [it.data.double() for it in net.params(scope)[name]] for name in ("first", "norm", "wide", "y")
    )
    x = F.batch_norm(F.conv2d(X.double(), *first), norm[0] / norm[2], norm[1] / norm[2]).relu()
    return F.conv2d(F.conv2d(x, *wide, padding=1), *last, groups=16).float()


def filled(net, seed):
    net.init(scope := td.Scope(), seed=seed)
    for blob in net.params(scope)["norm"]:
        blob.data = 1 + seed / 10
    return scope


class Case:
    def __init__(self, monkeypatch, folder):
        self.net, self.folder, self.computed = build("test"), folder, []
        self.scope, self.other = filled(self.net, 1), filled(self.net, 2)
        compute = prepared._compute

        def noting(*arguments):
            self.computed.append(weakref.ref(value := compute(*arguments)))
            return value

        monkeypatch.setattr(prepared, "_compute", noting)

    def blob(self, layer="wide"):
        return self.net.params(self.scope)[layer][0]

    def predict(self, x=X):
        return self.net.predict(self.scope, {"x": x}, ["y"])["y"]

    def settle(self):
        """Enough calls that copies are made, unless a parameter is held."""
        return [self.predict() for _ in range(prepared.PAYING_CALLS + 1)][-1]

    def copies(self):
        return sum(value() is not None for value in self.computed)

    def assert_sees(self, change):
        before = self.settle()
        change()
        after = self.predict()
        assert (after - before).abs().max() > 1e-3
        assert_close(after, reference(self.net, self.scope), rtol=1e-4, atol=1e-4)


@pytest.fixture
def case(monkeypatch, tmp_path):
    return Case(monkeypatch, tmp_path)


def by_solver(case):
    td.Solver(build("train"), case.scope, td.SGD(lr=0.1)).step({"x": X})


def by_loading(case):
    case.net.save_weights(case.other, case.folder / "other.caffemodel")
    case.net.load_weights(case.scope, case.folder / "other.caffemodel")


def by_restoring(case):
    solver = td.Solver(build("train"), case.other, td.SGD(lr=0.1))
    solver.snapshot(case.folder / "other")
    td.Solver(build("train"), case.scope, td.SGD(lr=0.1)).restore(case.folder / "other_iter_0.solverstate")


def by_a_torch_optimizer(case):
    module = td.as_module(case.net, case.scope, ["y"])
    module(X).square().mean().backward()
    torch.optim.SGD(module.parameters(), lr=0.1, fused=True).step()
    del module
    gc.collect()


CHANGES = {
    **{layer: lambda case, layer=layer: case.blob(layer).data.sub_(0.3) for layer in ("first", "norm", "wide", "y")},
    "assignment": lambda case: setattr(case.blob(), "data", 0.1),
    "numpy": lambda case: case.blob().data.numpy().fill(0.1),
    "a child": lambda case: case.net.params(case.scope.child())["y"][0].data.neg_(),
    "a state dict": lambda case: case.net.load_state_dict(case.scope, case.net.state_dict(case.other)),
    "a blend": lambda case: case.scope.copy_from(case.other, tau=0.5),
    "statistics": lambda case: build("train").predict(case.scope, {"x": 3 * X}),
    "a module's copy": lambda case: td.as_module(case.net, case.other).copy_to(case.scope),
    **{way.__name__: way for way in (by_solver, by_loading, by_restoring, by_a_torch_optimizer)},
}


@pytest.mark.parametrize("way", CHANGES)
def test_a_change_replaces_the_copies(case, way):
    for _ in range(
        1 if way in ("assignment", "numpy", "a state dict", "a module's copy", "by_loading", "by_restoring") else 2
    ):
        case.settle()
        assert case.copies() >= 4
        case.assert_sees(lambda: CHANGES[way](case))
    case.settle()
    assert case.copies() >= 4


HOLDERS = {
    "a tensor": lambda case: case.blob().data,
    "a detached slice": lambda case: case.blob().data[3:].detach(),
    "numpy": lambda case: case.blob().data.numpy(),
    "dlpack": lambda case: torch.from_dlpack(case.blob().data),
    "a module": lambda case: td.as_module(case.net, case.scope).wide.weight.data,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_there_is_no_copy_while_a_caller_holds_a_parameter(case, holder):
    case.predict()
    held = [HOLDERS[holder](case)]
    for value in 0.1, -0.2:
        case.assert_sees(lambda value=value: held[0].__setitem__(..., value))
        assert not case.copies()
    held.clear()
    gc.collect()
    case.settle()
    assert case.copies()


def test_a_storage_counts_as_held_and_so_does_shared_memory(case):
    storage = case.blob().data.untyped_storage()
    case.assert_sees(lambda: torch.empty(0).set_(storage).mul_(2))
    assert not case.copies()
    case.net.params(case.other)["y"][0].data.share_memory_()
    case.net.predict(case.other, {"x": X})
    assert not case.copies()


def test_a_warm_solver_changes_the_weights_in_every_step(case):
    solver = td.Solver(build("train"), case.scope, td.SGD(lr=0.05))
    for _ in range(3):
        case.assert_sees(lambda: solver.step({"x": X}))
        case.settle()
        assert case.copies()
    solver.step({"x": X})
    assert not case.copies()


def test_a_python_layer_may_keep_a_parameter_and_write_to_it_later(case):
    kept = []

    class Keeper(td.Layer):
        def params(self, bottoms):
            return [L.Param((1,))]

        def forward(self, ctx, bottom):
            kept.append(ctx.params[0])
            return bottom.clone()

    net = build("test", Keeper())
    case.scope = filled(net, 1)
    case.predict()
    net.predict(case.scope, {"x": X})
    case.assert_sees(lambda: torch.empty(0).set_(kept[0].untyped_storage()).mul_(2))


def test_a_users_op_on_a_parameter_runs_in_every_call():
    offset = [0]

    @torch.library.custom_op("prepared_weights::shifted", mutates_args=())
    def shifted(weight: torch.Tensor) -> torch.Tensor:
        return weight + offset[0]

    class Shift(td.Layer):
        replayable = True

        def params(self, bottoms):
            return [L.Param((3,))]

        def forward(self, ctx, bottom):
            return bottom + shifted(ctx.params[0])

    b = td.Builder()
    b.add(Shift(), b.input("x", (3,)), name="y")
    (net := b.build()).init(scope := td.Scope())
    for offset[0] in 1, 2:
        assert net.predict(scope, {"x": torch.zeros(3)})["y"].tolist() == offset * 3


def test_writing_to_the_top_of_a_parameter_layer_changes_no_parameter():
    b = td.Builder()
    b.add(L.Parameter(shape=(3,)), name="p")
    (net := b.build()).init(scope := td.Scope())
    net.forward(scope)
    scope["p"].data.fill_(5)
    assert not net.params(scope)["p"][0].data.any()


def test_weights_that_change_between_all_calls_are_packed_only_once(case):
    case.predict()
    count = len(case.computed)
    for _ in range(3):
        case.blob().data.add_(0.01)
        assert_close(case.predict(), reference(case.net, case.scope), rtol=1e-4, atol=1e-4)
    assert len(case.computed) == count


def test_calls_shapes_and_child_scopes_share_the_copies(case):
    case.predict()
    count = len(case.computed)
    for x in X, torch.cat([X, X]), torch.cat([X, X], 2)[:1]:
        case.predict(x)
    case.net.predict(case.scope.child(), {"x": X})
    assert len(case.computed) == count


def test_copies_of_a_scope_have_weights_of_their_own(case):
    before = case.predict()
    others = case.scope.copy(), copy.deepcopy(case.scope), pickle.loads(pickle.dumps(case.scope))
    case.assert_sees(lambda: case.blob().data.mul_(2))
    for scope in others:
        assert_close(case.net.predict(scope, {"x": X}, ["y"])["y"], before)
