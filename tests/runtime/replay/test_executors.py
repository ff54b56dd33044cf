"""Every executor gives what `simple` gives, bit for bit."""

import gc
import random
import threading
import time
from pathlib import Path

import pytest
import torch
from nets import batch, ready, residual_net
from torch.testing import assert_close

import torchdag as td
from torchdag import layers as L
from torchdag.runtime.plan import schedule


@pytest.fixture(autouse=True)
def one_thread_for_each_op():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def shuffled(tasks):
    """Any order that the dependencies allow, so a missing one shows without a race."""
    waiting, done, generator = set(range(len(tasks))), set(), random.Random(next(SEEDS))
    while waiting:
        free = sorted(task for task in waiting if done.issuperset(tasks.after[task]))
        task = free[-1] if generator.random() < 0.5 else generator.choice(free)
        tasks.run(task)
        waiting.remove(task)
        done.add(task)


SEEDS = iter(range(10**9))
td.register_executor("shuffled", shuffled)


def hazard_net(**options):
    """Towers that share weights and a bottom, write in place, draw random numbers and update statistics."""
    b = td.Builder("hazards")
    x, label = b.input("x", (8, 4, 6, 6)), b.input("label", (8,))
    stem = b.add(L.Convolution(num_output=4, kernel_size=3, pad=1), x, name="stem")
    tops = []
    for tower in range(4):
        top = b.add(L.Convolution(num_output=4, kernel_size=1), stem, params=[td.ParamSpec(name=f"w{tower % 2}")])
        for layer in (L.BatchNorm(), L.ReLU(), L.Dropout()):
            top = b.add(layer, top, top=top.name)
        tops.append(b.add(L.Eltwise(), top, stem, top))
        stem = b.add(L.TanH(), stem, top="stem")
    left, right = b.add(L.Slice(), b.add(L.Concat(), *tops), tops=2)
    for index, half in enumerate((left, right)):
        scores = b.add(L.InnerProduct(num_output=3), half, params=[td.ParamSpec(name="head")])
        b.add(L.SoftmaxWithLoss(), scores, label, name=f"loss{index}")
    return b.build(**options)


def hazard_batch():
    generator = torch.Generator().manual_seed(0)
    return {"x": torch.randn(8, 4, 6, 6, generator=generator), "label": torch.arange(8) % 3}


def history(net, device, runs):
    scope, feeds = ready(net, device, torch.float32), hazard_batch()
    solver, results = td.Solver(net, scope, td.SGD(lr=0.001, momentum=0.9)), []
    for run in range(runs):
        results += solver.step(feeds).values()
        if run % 10 == 0:
            results += [*net.forward(scope, feeds).values(), *net.backward(scope, wrt=["x"]).values()]
            results += net.predict(scope, feeds).values()
    results += [blob.data for blobs in net.params(scope).values() for blob in blobs]
    return torch.cat([result.flatten() for result in results])


@pytest.mark.parametrize(("executor", "workers", "runs"), [("dag", 4, 1000), ("dag", 1, 11), ("shuffled", 2, 31)])
def test_a_net_full_of_hazards_trains_as_under_simple(device, executor, workers, runs):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        wanted = history(hazard_net(), device, runs)
        assert wanted.isfinite().all()
        assert torch.equal(history(hazard_net(executor=executor, workers=workers), device, runs), wanted)


@pytest.mark.parametrize(("stretches", "reach"), [(1, 4096), (2, 9)])
def test_the_order_is_safe_beyond_what_the_planner_tells_apart(monkeypatch, stretches, reach):
    monkeypatch.setattr(schedule, "MOST_STRETCHES", stretches)
    monkeypatch.setattr(schedule, "REACH", reach)
    assert torch.equal(history(hazard_net(executor="shuffled"), "cpu", 9), history(hazard_net(), "cpu", 9))


@pytest.mark.parametrize("executor", ["simple", "shuffled"])
@pytest.mark.parametrize("part", ["data", "diff"])
def test_a_feed_may_be_memory_that_the_step_changes(executor, part):
    b = td.Builder()
    x = b.input("x", (4, 4))
    b.add(L.Reduction(operation="SUMSQ"), b.add(L.InnerProduct(num_output=4), x, name="fc"), loss_weight=1)
    b.add(L.TanH(), b.input("beside", (4, 4)))
    net = b.build(executor=executor)

    def train(take):
        solver, results = td.Solver(net, ready(net), td.SGD(lr=0.1)), []
        weight = net.params(solver.scope)["fc"][0]
        for _ in range(8):
            weight.diff.fill_(0.5)
            fed = take(getattr(weight, part))
            results += [solver.step({"x": fed, "beside": fed}), weight.data.clone()]
        return results

    assert_close(train(torch.Tensor.numpy), train(torch.clone), rtol=0, atol=0)


@pytest.mark.parametrize("executor", ["dag", "shuffled"])
def test_loops_run_side_by_side(device, executor):
    def run(executor):
        b = td.Builder()
        x = b.input("x", (5, 3, 4))
        for name, reverse in (("ahead", False), ("back", True)):
            rnn = td.unroll(td.cells.gru(4, 6, batch=3, name=name), {"h_prev": "h"}, ["h"], reverse=reverse)
            b.add(L.TanH(), b.embed(rnn, {"x": x})["h"], name=name, loss_weight=1)
        net = b.build(executor=executor)
        solver = td.Solver(net, ready(net, device), td.SGD(lr=0.01))
        return [solver.step({"x": torch.ones(5, 3, 4)}) for _ in range(10)]

    assert_close(run(executor), run("simple"), rtol=0, atol=0)


def test_the_prototxt_names_the_executor():
    seen = []
    td.register_executor("watched", lambda tasks: (seen.append(tasks.workers), shuffled(tasks)))
    text = residual_net(executor="watched", workers=3).to_prototxt()
    assert 'executor: "watched"' in text
    for options in ({}, {"workers": 5}, {"executor": "simple"}):
        net = td.Net.parse(text, **options)
        net.predict(ready(net), batch())
    assert seen == [3, 5]


class Calls(td.Layer):
    """Runs a function of the test's on the host."""

    def forward(self, ctx, bottom):
        self.function()
        return bottom + 1


def side_by_side(*functions, chain=(), **options):
    b = td.Builder()
    x = b.input("x", (2,))
    for function in functions:
        b.add(type("Calls", (Calls,), {"function": staticmethod(function)})(), x, execution_chain=chain)
    net = b.build(executor="dag", **options)
    return lambda scope: net.predict(scope, {"x": torch.zeros(2)})


def test_independent_layers_run_at_once():
    barrier = threading.Barrier(3, timeout=20)
    assert len(side_by_side(*[barrier.wait] * 3, workers=3)(td.Scope())) == 3


def test_an_execution_chain_runs_its_layers_in_order():
    order = []
    run = side_by_side(lambda: (time.sleep(0.05), order.append("slow")), lambda: order.append("fast"), chain="log")
    run(td.Scope())
    assert order == ["slow", "fast"]


def test_workers_share_torchs_threads_and_leave_its_setting():
    torch.set_num_threads(4)
    barrier, counts = threading.Barrier(2, timeout=20), []
    side_by_side(*[lambda: (barrier.wait(), counts.append(torch.get_num_threads()))] * 2)(td.Scope())
    later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert [*counts, torch.get_num_threads()] == [2, 2, 4, 4]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's /proc")
def test_an_op_that_raises_leaves_no_hang_and_no_thread():
    def threads():
        gc.collect()
        return {path.name for path in Path("/proc/self/task").iterdir()}

    def fail():
        if failing:
            raise ValueError("on purpose")

    def slow():
        running.append(1)
        time.sleep(0.002)
        running.pop()

    before, scope, running, failing = threads(), td.Scope(), [], True
    run = side_by_side(slow, fail, slow, slow, workers=4)
    for _ in range(50):
        with pytest.raises(td.Error, match="on purpose"):
            run(scope)
        assert not running
    failing = False
    assert [top.tolist() for top in run(scope).values()] == [[1, 1]] * 4
    assert len(threads() - before) <= 3
    del scope
    time.sleep(0.05)  # /proc may list a thread for a moment after it is joined
    assert threads() <= before


def test_a_kernel_that_fails_in_a_worker_names_its_layer():
    net = hazard_net(executor="dag", workers=4)
    scope = ready(net)
    with pytest.raises(td.Error, match='"loss[01]"'):
        net.forward(scope, hazard_batch() | {"label": torch.full((8,), 3)})
    assert net.forward(scope, hazard_batch())["loss0"].isfinite()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda tasks: None, "unfinished"),
        (lambda tasks: [tasks.run(0), tasks.run(0)], "twice"),
        (lambda tasks: tasks.run(max(range(len(tasks)), key=lambda task: len(tasks.after[task]))), "before the task"),
    ],
)
def test_a_faulty_executor_is_stopped(function, words):
    td.register_executor("faulty", function)
    net = residual_net(executor="faulty")
    with pytest.raises(td.Error, match=words):
        net.forward(ready(net), batch())


def test_bad_options_are_refused():
    with pytest.raises(td.Error, match='no executor "dga"'):
        residual_net(executor="dga")
    with pytest.raises(td.Error, match="workers"):
        residual_net(workers=0)
    with pytest.raises(td.Error, match="name other than"):
        td.register_executor("simple", shuffled)
