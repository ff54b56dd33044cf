"""Scopes and solvers that are pickled, deep-copied or blended."""

import copy
import gc
import io
import pickle
import pickletools
import weakref

import pytest
import torch

import torchdag as td
from torchdag.layers import LSTM, BatchNorm, EuclideanLoss, InnerProduct
from torchdag.scope import state_of


def through_torch(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, map_location="cpu")


def through_pickle(thing):
    return pickle.loads(pickle.dumps(thing))


each_way = pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch])


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def chain(*names, width=3, shared=None):
    b = td.Builder()
    top = b.input("x", (4, 3))
    for name in names:
        layer = BatchNorm() if name == "norm" else InnerProduct(num_output=width)
        top = b.add(layer, top, name=name, params=td.ParamSpec(name=shared) if shared else ())
    return b.build()


def filled(net, seed=0, dtype=torch.float32):
    net.init(scope := td.Scope(dtype=dtype), seed)
    net.forward(scope, {"x": torch.randn(4, 3)})
    return scope


@each_way
@pytest.mark.parametrize("kind, dtype", [("AdamW", torch.float32), ("Nesterov", torch.bfloat16)])
def test_a_copied_solver_trains_on_bit_for_bit(solver_file, duplicate, kind, dtype):
    options = f'type: "{kind}" momentum: 0.9 warmup_iter: 3 clip_gradients: 1 test_iter: 2 iter_size: 2 random_seed: 5'
    solver = td.Solver.load(solver_file(options), dtype=dtype, progress=False, snapshot_prefix=None, average_loss=3)
    solver.scope.freeze("scores", 1)
    solver.solve(max_iter=4)
    solver.scope.unfreeze("scores", 1)
    solver.scope.freeze("norm")
    solver.lr = 0.05
    twin = duplicate(solver)
    assert (twin.optimizer, twin.settings, twin.iteration) == (solver.optimizer, solver.settings, 4)
    assert twin.gradient_norm == solver.gradient_norm
    assert twin.tests[0].scope.parent is twin.scope
    reports = [], []
    for each, heard in zip((solver, twin), reports, strict=True):
        each.solve(max_iter=9, callbacks=[heard.append])
    assert [report.loss for report in reports[0]] == [report.loss for report in reports[1]]
    assert_same(twin.net.state_dict(twin.scope), solver.net.state_dict(solver.scope))


@each_way
def test_a_copied_solver_has_the_states_that_an_lstm_carries(duplicate):
    b = td.Builder()
    hidden = b.add(LSTM(num_output=2), b.input("x", (3, 2, 4)), b.input("cont", (3, 2)))
    b.add(EuclideanLoss(), hidden, b.input("y", (3, 2, 2)), name="loss")
    solver, batch = (
        td.Solver(b.build(), td.Scope(), td.Adam()),
        (torch.randn(3, 2, 4), torch.ones(3, 2), torch.ones(3, 2, 2)),
    )
    solver.step(batch)
    twin = duplicate(solver)
    assert_same(twin.step(batch), solver.step(batch))


@each_way
def test_a_copied_scope_has_its_diffs_its_parent_and_what_it_shares(duplicate):
    trunk, whole = chain("a", shared="tied"), chain("a", "b", "c", shared="tied")
    whole.init(child := filled(trunk, dtype=torch.float64).child())
    child.freeze("b", 1)
    feeds, diffs = {"x": torch.randn(4, 3)}, {"c": torch.ones(4, 3)}

    def accumulate(scope):
        whole.forward(scope, feeds)
        whole.backward(scope, diffs)
        return {name: [(blob.data, blob.diff) for blob in blobs] for name, blobs in whole.params(scope).items()}

    accumulate(child)
    twin, root = duplicate((child, child.parent))
    assert twin.parent is root
    assert "c" not in twin
    assert_same(accumulate(twin), accumulate(child))
    trunk.params(root)["a"][0].data.zero_()
    assert not whole.params(twin)["c"][0].data.any()
    assert whole.params(child)["c"][0].data.all()


@each_way
def test_a_scope_that_was_never_seeded_still_takes_its_seed_from_init(duplicate):
    chain("a").init(scope := duplicate(td.Scope()), seed=7)
    assert state_of(scope).shared.random.seed == 7


def test_shallow_copies_share():
    solver = td.Solver(chain("a"), td.Scope(), td.SGD(0.1))
    copy.copy(solver).update()
    assert solver.iteration == 1
    solver.net.params(copy.copy(solver.scope))["a"][0].data.zero_()
    assert not solver.net.params(solver.scope)["a"][0].data.any()


def test_a_pickle_names_no_module_that_the_nets_does_not():
    def modules(thing):
        texts = [text for _, text, _ in pickletools.genops(pickle.dumps(thing)) if isinstance(text, str)]
        return {text for text in texts if text.startswith("torchdag")}

    optimizer = td.AdamW(schedule=td.schedules.Warmup(3, td.schedules.MultiStep(0.1, [5])))
    solver = td.Solver(net := chain("a", "norm"), td.Scope(), optimizer, tests=[(net, [])])
    assert modules(solver) == modules(net) | {"torchdag"}
    assert through_pickle(solver).optimizer == optimizer


def test_a_pickle_from_a_newer_version_is_refused():
    with pytest.raises(td.Error, match="newer torchdag"):
        td.Scope().__setstate__(td.Scope().__getstate__() | {"version": 2})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layers", [("a", "norm", "b", "c"), ("c", "b", "norm", "a"), ("a", "extra", "b", "norm", "c")])
def test_blending_averages_the_weights_and_copies_the_statistics(layers, dtype):
    net, other = chain("a", "norm", "b", "c"), chain(*layers)
    target, source = filled(net, 1), filled(other, 2, dtype)
    for tau in 0.25, 0, 0.5, 1:
        for blob in other.params(source)["b"]:
            blob.data += 1
        mine, theirs = net.state_dict(target), net.state_dict(source)
        target.copy_from(source, tau)
        shares = {key: 1 if key.startswith("norm") else tau for key in mine}
        wanted = {key: (1 - share) * mine[key] + share * theirs[key].float() for key, share in shares.items()}
        torch.testing.assert_close(net.state_dict(target), wanted)
        assert_same(net.state_dict(source), theirs)


def test_a_shared_parameter_is_blended_once_and_a_later_one_too():
    net = chain("a", "b", shared="tied")
    target, source = filled(net, 1), filled(net, 2)
    wanted = (net.state_dict(target)["a.weight"] + net.state_dict(source)["a.weight"]) / 2
    target.copy_from(source, 0.5)
    torch.testing.assert_close(net.state_dict(target)["a.weight"], wanted)
    later = chain("later")
    later.init(target, 1)
    later.init(source, 2)
    target.copy_from(source)
    assert_same(later.state_dict(target), later.state_dict(source))


@pytest.mark.parametrize(
    "other, tau, message",
    [
        (chain("a"), 1, 'layer "b" .* lacks it'),
        (chain("a", "b", width=2), 1, r"has it in the shape \(2, 3\)"),
        (chain("a", "b"), 1, "but not in the source"),
        (chain("a", "b", shared="tied"), 1.5, "from 0 to 1"),
    ],
)
def test_a_refused_blend_changes_nothing(other, tau, message):
    net = chain("a", "b", shared="tied")
    before = net.state_dict(target := filled(net))
    with pytest.raises(td.Error, match=message):
        target.copy_from(filled(other, 1), tau)
    assert_same(net.state_dict(target), before)
    with pytest.raises(td.Error, match=r"source\.copy\(\)"):
        td.Scope().copy_from(target)


def test_a_blend_keeps_neither_scope_alive():
    net = chain("a")
    target, source = filled(net), filled(net)
    target.copy_from(source)
    source.copy_from(target)
    memory = weakref.ref(net.params(source)["a"][0].block.data)
    del source
    gc.collect()
    assert memory() is None
