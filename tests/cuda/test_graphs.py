"""The cuda_graph executor: when it captures, what memory it holds, and what it does when it cannot."""

import gc
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from nets import batch, ready, residual_net
from on_gpu import NETS, moved, text_batch, text_net
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchdag as td
from torchdag.runtime.error_flag import RECORD_SIZE
from torchdag.runtime.replay import capture

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:A plan runs without a CUDA graph")]
close = partial(torch.testing.assert_close, check_device=False)


def graph_bytes():
    gc.collect()
    return sum(graph.bytes for graph in capture.residents)


@pytest.mark.parametrize("disable", [(), ["native_replay"]])
@pytest.mark.parametrize("name", NETS)
def test_a_step_is_one_graph_that_follows_new_batches_rates_and_draws(name, disable, captures):
    make, draw = NETS[name]

    def train(device):
        net, losses = make(executor="cuda_graph", disable=disable), []
        solver = td.Solver(net, ready(net, device), td.SGD(lr=0.1, momentum=0.9))
        for seed in range(5):
            solver.lr *= 0.7
            losses.append(solver.step(draw(seed)))
        return losses, net.state_dict(solver.scope)

    close(train("cuda"), train("cpu"))
    assert len(captures) == 1


def test_a_data_layer_runs_before_the_graph(captures):
    b = td.Builder()
    x, label = b.add(td.data.DummyData(shape=[(4, 3), (4,)]), tops=["x", "label"])
    b.add(td.layers.SoftmaxWithLoss(), b.add(td.layers.InnerProduct(num_output=2), x), label, name="loss")
    net = b.build(executor="cuda_graph")
    solvers = [td.Solver(net, ready(net, device), td.SGD(0.1)) for device in ("cuda", "cpu")]
    close(*([solver.step() for _ in range(4)] for solver in solvers))
    assert len(captures) == 1


def test_only_feeds_and_outputs_are_copied(captures):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "copy" in op.name() or "clone" in op.name():
                copied.extend(tuple(tensor.shape) for tensor in tree_leaves(args[0]))
            return op(*args, **(kwargs or {}))

    net, feeds, copied = residual_net(executor="cuda_graph"), moved(batch()), []
    scope = ready(net, "cuda")
    for watch in nullcontext, nullcontext, nullcontext, Copies:
        with watch():
            net.forward(scope, feeds)
            net.backward(scope)
    assert [shape for shape in copied if shape != (RECORD_SIZE,)] == [(6, 5), (6,), ()]  # x, label and loss
    assert len(captures) == 2


def test_a_blob_that_the_user_holds_is_not_overwritten_and_costs_no_more_captures(captures):
    net = residual_net(executor="cuda_graph")
    scope, twin, held, wanted = ready(net, "cuda"), ready(net), [], []
    for seed in range(5):
        for where, results in (scope, held), (twin, wanted):
            results.append((net.forward(where, batch(seed=seed)), where["h"].data))
    close(held, wanted)
    assert len(captures) == 1


def test_children_keep_their_own_values_of_a_loop(captures):
    cell, sequences = td.cells.gru(3, 4, batch=2), torch.randn(6, 3, 5, 2, 3)
    net = td.unroll(cell, td.cells.states(cell), ["h"]).with_state(executor="cuda_graph")

    def run(root, sequences):
        children = [root.child() for _ in sequences]
        tops = [net.forward(child, {"x": x})["h"] for child, x in zip(children, sequences, strict=True)]
        diffs = [net.backward(child, {"h": top}, wrt=["x"]) for child, top in zip(children, tops, strict=True)]
        return tops, diffs, net.params(root)["gru/h"][0].diff.clone()

    root, twin = ready(net, "cuda"), ready(net)
    for group in sequences:
        before = len(captures)
        close(run(root, group), run(twin, group))
    assert len(captures) == before >= 6  # a forward and a backward for each child


def test_a_child_with_its_own_parameters_gets_its_own_results():
    net, plain, root = residual_net(executor="cuda_graph"), residual_net(), td.Scope("cuda")
    for seed in range(2):
        net.init(child := root.child(), seed=seed)
        for _ in range(3):
            close(net.predict(child, batch()), plain.predict(child, batch()))


def test_memory_is_bounded_as_shapes_change(monkeypatch, captures):
    net = text_net(executor="cuda_graph")
    scope, twin = ready(net, "cuda"), ready(net)
    for _ in range(2):
        net.predict(scope, text_batch(0, frames=12))
    bound = 3 * max(graph.bytes for graph in capture.residents if graph.last_used == latest())
    monkeypatch.setattr(capture, "most_bytes", lambda device: bound)
    for _ in range(12):
        for frames in range(2, 12):
            close(net.predict(scope, text_batch(0, frames)), net.predict(twin, text_batch(0, frames)))
    assert 0 < graph_bytes() <= bound
    assert 10 < len(captures) <= 31  # Shapes that evict each other are captured ever more seldom.
    del scope
    assert graph_bytes() == 0


def test_graphs_come_back_after_many_were_evicted_at_once(captures):
    net, feeds = residual_net(executor="cuda_graph"), moved(batch())
    root = ready(net, "cuda")
    for _ in range(5):
        children = [root.child() for _ in range(7)]
        for child in children:
            net.forward(child, feeds)
    assert len(captures) == 7
    del children, child
    capture.make_room(root.device, capture.most_bytes(root.device))
    for _ in range(300):
        net.forward(root, feeds)
    assert len(captures) == 8


def latest():
    return max(graph.last_used for graph in capture.residents)


def runs_with_one_warning(net, reason):
    scope, twin = ready(net, "cuda"), ready(net)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        for seed in range(4):
            feeds = {name: batch(seed=seed)[name] for name in net.inputs}
            close(net.predict(scope, feeds), net.predict(twin, feeds))
    assert len(caught) == 1


def net_with(layer, **options):
    b = td.Builder()
    b.add(td.layers.TanH(), b.add(layer, b.input("x", (6, 5)), name="odd", **options), name="y")
    return b.build(executor="cuda_graph")


def test_a_graph_over_the_bound_is_not_made(monkeypatch):
    monkeypatch.setattr(capture, "most_bytes", lambda device: 100)
    runs_with_one_warning(residual_net(executor="cuda_graph"), "its graph would take")


def test_a_layer_in_python_is_named():
    class Twice(td.Layer):
        def forward(self, ctx, bottom):
            return 2 * bottom

    runs_with_one_warning(net_with(Twice()), '"odd".* runs in Python')


def test_a_layer_on_the_cpu_is_named():
    runs_with_one_warning(net_with(td.layers.Exp(), device="cpu"), '"odd".* uses a tensor on cpu')


def test_a_failed_capture_leaves_the_gpu_usable(monkeypatch):
    original = capture.capture

    def capture_with_a_wait(device, launch):
        return original(device, lambda: (launch(), torch.ones(1, device=device).item())[0])

    with monkeypatch.context() as patch:
        patch.setattr(capture, "capture", capture_with_a_wait)
        runs_with_one_warning(residual_net(executor="cuda_graph"), "its capture failed")
    assert torch.randn(3, device="cuda").isfinite().all()
    net = residual_net(executor="cuda_graph")
    scope = ready(net, "cuda")
    close([net.predict(scope, batch()) for _ in range(3)], [net.predict(ready(net), batch())] * 3)


def test_threads_on_streams_of_their_own():
    net, results = residual_net(executor="cuda_graph"), {}
    root = ready(net, "cuda")
    torch.cuda.synchronize()

    def serve(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            child = root.child()
            results[seed] = [net.predict(child, batch(seed=seed))["loss"].cpu() for _ in range(10)]

    threads = [threading.Thread(target=serve, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    close(results, {seed: [net.predict(ready(net), batch(seed=seed))["loss"]] * 10 for seed in range(3)})


def test_a_replay_on_another_stream_waits_for_the_last_one(monkeypatch):
    net, waits, wait_stream = residual_net(executor="cuda_graph"), [], torch.cuda.Stream.wait_stream
    scope, first, feeds = ready(net, "cuda"), torch.cuda.current_stream(), moved(batch())
    for _ in range(3):
        wanted = net.predict(scope, feeds)
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *pair: (waits.append(pair), wait_stream(*pair)))
    with torch.cuda.stream(second := torch.cuda.Stream()):
        close(net.predict(scope, feeds), wanted)
    assert waits == [(second, first)]


def test_a_change_of_precision_is_captured_anew(captures):
    net = residual_net(executor="cuda_graph")
    scope = ready(net, "cuda")
    for allow_tf32 in False, True, False:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
            for _ in range(3):
                net.predict(scope, batch())
    assert len(captures) == 2


def test_a_profile_sees_each_layer():
    net = residual_net(executor="cuda_graph")
    scope = ready(net, "cuda")
    assert "fc2" in str(td.profile(lambda: net.predict(scope, batch()), runs=2))
