"""A bad label on a GPU is reported by name, a little late, and harms no weight."""

import pickle

import pytest
import torch
from nets import ready, weights_of
from on_gpu import NETS, moved, no_waiting
from single_layers import one_layer
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag import layers as L
from torchdag.runtime.error_flag import ErrorFlag

pytestmark = pytest.mark.gpu
residual_net, draw = NETS["residual"]


def spoiled(batch, name="label", value=7):
    batch = moved(batch)
    batch[name].view(-1)[-1] = value
    return batch


@pytest.fixture
def slow_device(monkeypatch):
    """As if the host were always far ahead, so that no call finds the notice set."""
    monkeypatch.setattr(ErrorFlag, "look", lambda self: None)


@pytest.mark.parametrize("executor", ["simple", "cuda_graph"])
@pytest.mark.parametrize(
    ("name", "blob", "message"),
    [
        ("residual", "label", r'"loss" \(SoftmaxWithLoss\): index 7 is not a whole number from 0 to 2.*bottom "label"'),
        ("text", "word", r"\(Embed\): index 7 is not a whole number"),
        ("tagger", "label", "index 7 is not a whole number from 0 to 2"),
        ("tagger", "word", "index 7 is not a whole number from 0 to 6"),
    ],
)
def test_the_next_call_raises_and_training_goes_on_as_if_unharmed(name, blob, message, executor):
    make, draw = NETS[name]
    net, optimizer = make(executor=executor), td.AdamW(0.01, schedule=td.schedules.Exp(0.5))
    solver, twin = (td.Solver(net, ready(net, device), optimizer) for device in ("cuda", "cpu"))
    for seed in range(3):
        solver.step(moved(draw(seed)))
    bad = spoiled(draw(9), blob)
    with no_waiting():
        outputs = solver.step(bad)
    assert all(output.isnan().all() for output in (*outputs.values(), net.loss(solver.scope)))
    with pytest.raises(td.Error, match=f"{message}.*No update has been made since"):
        solver.step(moved(draw(3)))
    assert solver.iteration == 3
    solver.step(moved(draw(3)))
    for seed in range(4):
        twin.step(draw(seed))
    assert_close(weights_of(solver), weights_of(twin))


WAITS = {
    "solve": lambda solver, folder: solver.solve([moved(draw(0))], progress=False),
    "test": lambda solver, folder: solver.test(),
    "snapshot": lambda solver, folder: solver.snapshot(folder / "run"),
    "pickle": lambda solver, folder: pickle.dumps(solver),
    "pickled scope": lambda solver, folder: pickle.dumps(solver.scope),
    "save_weights": lambda solver, folder: solver.net.save_weights(solver.scope, folder / "net.caffemodel"),
    "state_dict": lambda solver, folder: solver.net.state_dict(solver.scope),
    "forward": lambda solver, folder: solver.net.forward(solver.scope, draw(0)),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_steps_that_are_queued_behind_it_make_no_update(wait, slow_device, tmp_path):
    net = residual_net()
    solver = td.Solver(net, ready(net, "cuda"), td.Adam(0.1), iter_size=2)
    solver.step(draw(0), draw(1))
    before = weights_of(solver)
    solver.step(spoiled(draw(2)), draw(3))
    solver.step(draw(4), spoiled(draw(5), value=8))
    solver.update()
    with pytest.raises(td.Error, match="index 7"):
        wait(solver, tmp_path)
    assert solver.iteration == 1 and not list(tmp_path.iterdir())
    assert_close(weights_of(solver), before, rtol=0, atol=0)
    assert solver.step(draw(0), draw(1))["loss"].isfinite()


@pytest.mark.parametrize("executor", ["simple", "cuda_graph"])
@pytest.mark.parametrize("value", [-1, 0.5, float("nan")])
def test_forward_and_a_module_raise_at_once_since_a_backward_may_follow(value, executor):
    net = residual_net(executor=executor)
    scope, good = ready(net, "cuda"), moved(draw(0))
    good["label"] = good["label"].float()
    module = td.as_module(net, scope)
    for call in (lambda feeds: net.forward(scope, feeds)["loss"]), (lambda feeds: module(**feeds)):
        for _ in range(3):
            assert call(good).isfinite()
            with pytest.raises(td.Error, match=f"index {value} is not a whole number from 0 to 2[^.]*. Check [^.]*.$"):
                call(spoiled({name: it.clone() for name, it in good.items()}, value=value))


def test_another_scope_of_the_same_root_is_not_affected():
    net = residual_net()
    root = ready(net, "cuda")
    first, second = root.child(), root.child()
    assert net.predict(first, spoiled(draw(0)))["loss"].isnan()
    assert net.predict(second, draw(0))["loss"].isfinite()
    del first  # with its error, which the scope that gets its flag must not inherit
    assert net.predict(root.child(), draw(0))["loss"].isfinite()


def test_a_test_net_reports_its_own_labels():
    net = residual_net()
    solver = td.Solver(net, ready(net, "cuda"), td.SGD(0.1), tests=[(net, [spoiled(draw(0))])])
    with pytest.raises(td.Error, match="index 7"):
        solver.test()


INDEXING = {
    "gather": lambda x, index: x.gather(1, index[:, None].expand(4, 2)),
    "index": lambda x, index: x[:, index],
    "index_add": lambda x, index: x.index_add(1, index, x @ x.t()),
    "index_put": lambda x, index: x.t().index_put((index,), x.new_ones(()), accumulate=True),
    "one_hot": lambda x, index: F.one_hot(index, 3) * x,
    "nll_loss": lambda x, index: F.nll_loss(x, index, ignore_index=1),
    "embedding_bag": lambda x, index: F.embedding_bag(index[:, None], x.t()),
    "multi_margin_loss": lambda x, index: F.multi_margin_loss(x, index),
    "max_unpool": lambda x, index: F.max_unpool2d(x[:, :1, None], index[:, None, None], (1, 3)),
    "integers": lambda x, index: (x * 10).long().gather(1, index[:, None]),
}


@pytest.mark.parametrize("function", INDEXING.values(), ids=INDEXING)
def test_torch_code_gets_no_device_side_assert(function):
    x, index = torch.randn(4, 3, device="cuda"), torch.tensor([2, 0, 1, 2], device="cuda")
    net, scope = td.from_torch(function, x, index)
    assert_close(net.predict(scope, {"x": x, "index": index})["output"], function(x, index))
    output = net.predict(scope, {"x": x, "index": index + 1})["output"]
    assert (output.isnan() if output.is_floating_point() else output == -(2**63)).all()
    with pytest.raises(td.Error, match="index 3 is not a whole number"):
        net.predict(scope, {"x": x, "index": index})


@pytest.mark.parametrize("value", [1.5, -0.1, float("nan")])
@pytest.mark.parametrize(("name", "called"), [("x", "input"), ("y", "target")])
def test_binary_cross_entropy_gets_no_device_side_assert(name, called, value):
    feeds = {"x": torch.rand(4, device="cuda"), "y": torch.tensor([0, 1, 0.5, 1], device="cuda")}
    net, scope = td.from_torch(lambda x, y: F.binary_cross_entropy(x, y), **feeds)
    assert_close(net.predict(scope, feeds)["output"], F.binary_cross_entropy(*feeds.values()))
    with pytest.raises(td.Error, match=f"all elements of {called} should be between 0 and 1"):
        net.forward(scope, spoiled(feeds, name, value))


def test_solve_reports_the_same_mean_loss_after_a_bad_batch_as_on_the_cpu(slow_device):
    net, reports = residual_net(), []
    for device in "cuda", "cpu":
        solver = td.Solver(net, ready(net, device), td.SGD(0.1), average_loss=5, progress=False)
        with pytest.raises(td.Error, match="index 7"):
            solver.solve([draw(0), draw(1), spoiled(draw(2)), draw(3)])
        solver.solve([draw(4)], callbacks=[reports.append])
    assert reports[0].iteration == 2 and reports[0].loss == pytest.approx(reports[1].loss)


def test_indices_count_from_the_end_where_they_do_in_torch():
    x, index = torch.randn(4, 3, device="cuda"), torch.tensor([-1, -3], device="cuda")
    net, scope = td.from_torch(INDEXING["index"], x, index)
    assert_close(net.predict(scope, {"x": x, "index": index})["output"], x[:, index])
    with pytest.raises(td.Error, match="index -4 is not a whole number from -3 to 2"):
        net.forward(scope, {"x": x, "index": index - 1})


def test_a_result_that_cannot_be_marked_as_spoiled_is_waited_for():
    x, index = torch.randn(4, 3, device="cuda"), torch.tensor([2, 0], device="cuda")
    net, scope = td.from_torch(lambda x, index: x[:, index] > 0, x, index)
    with pytest.raises(td.Error, match="index 3"):
        net.predict(scope, {"x": x, "index": index + 1})


@pytest.mark.parametrize(
    ("layer", "bottoms", "message"),
    [
        (L.Softmax(), [torch.ones(2, 3), torch.full((2, 3), -1e9)], "additive masks"),
        (L.Pooling(pool="STOCHASTIC", kernel_size=2), [-torch.ones(1, 1, 2, 2)], "negative"),
    ],
)
def test_other_checks_of_values_are_late_too(layer, bottoms, message):
    net, scope, feeds = one_layer(layer, bottoms, device="cuda")
    assert net.predict(scope, feeds)["y0"].isnan().all()
    with pytest.raises(td.Error, match=f'"tested".*{message}'):
        net.predict(scope, feeds)
