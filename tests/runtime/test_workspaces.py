"""One net against many scopes."""

import gc
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from nets import assert_diffs_match, batch, leaves, ready, residual_net, residual_twin
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import BatchNorm, Dropout, EuclideanLoss, InnerProduct, TanH

needs_proc = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def values(net, scope):
    return {name: [blob.data.clone() for blob in blobs] for name, blobs in net.params(scope).items()}


def test_scopes_with_other_weights_and_dtypes_take_turns(device):
    net, feeds = residual_net(), batch()
    scopes = [td.Scope(device, torch.float32), td.Scope("cpu", torch.float64)]
    for seed, scope in enumerate(scopes):
        net.init(scope, seed)
        net.forward(scope, feeds)
    for scope in scopes:
        net.backward(scope)
        params = leaves(net, scope)
        residual_twin(params, feeds["x"].to(scope.dtype), feeds["label"])["loss"].backward()
        assert_diffs_match(net, scope, params)


def test_a_copy_has_the_values_and_diffs_and_goes_its_own_way(device):
    net = residual_net()
    scope = ready(net)
    net.forward(scope, batch())
    net.backward(scope)
    before, twin = values(net, scope), scope.child().copy(device, torch.float32)
    assert (twin.device.type, twin.dtype, twin.parent) == (device, torch.float32, None)
    for name, blobs in net.params(twin).items():
        for new, old in zip(blobs, net.params(scope)[name], strict=True):
            assert_close((new.data.cpu(), new.diff.cpu()), (old.data.float(), old.diff.float()))
    td.Solver(net, twin, td.SGD(lr=0.5)).step(batch())
    assert_close(values(net, scope), before)
    assert not torch.allclose(net.params(twin)["fc1"][0].data.cpu().double(), before["fc1"][0])


def test_a_copy_keeps_sharing_freezing_and_random_draws():
    b = td.Builder()
    top = b.input("x", (4, 3))
    for name in ("first", "second"):
        top = b.add(InnerProduct(num_output=3), top, name=name, params=[td.ParamSpec(name="w")])
    b.add(Dropout(), top, name="y", loss_weight=1)
    net, feeds = b.build(), {"x": torch.ones(4, 3)}
    scope = ready(net)
    scope.freeze("first", 1)
    twin = scope.copy()
    assert_close(net.forward(twin, feeds), net.forward(scope, feeds))
    net.backward(twin)
    params = net.params(twin)
    assert not params["first"][1].diff.any()
    assert params["second"][1].diff.any()
    params["first"][0].data = 7
    assert params["second"][0].data.eq(7).all()


@pytest.mark.parametrize("by_hand", [False, True])
def test_freezing_holds_in_one_scope_only(by_hand):
    net = residual_net()
    root = ready(net)
    child, before = root.child(), values(net, root)
    solvers = [td.Solver(net, scope, td.SGD(lr=0.1, momentum=0.9, weight_decay=0.1)) for scope in (child, root)]

    def moved_by(solver):
        before = values(net, root)
        if by_hand:
            net.forward(solver.scope, batch())
            net.backward(solver.scope)
            solver.update()
        else:
            solver.step(batch())
        after = values(net, root)
        return {(name, i) for name in before for i in (0, 1) if not torch.equal(before[name][i], after[name][i])}

    everything = {(name, index) for name in before for index in (0, 1)}
    assert moved_by(solvers[0]) == everything
    child.freeze("fc1")
    child.freeze("head", 0)
    assert moved_by(solvers[0]) == everything - {("fc1", 0), ("fc1", 1), ("head", 0)}
    assert moved_by(solvers[1]) == everything
    root.freeze("fc2")
    child.unfreeze("fc1")
    assert moved_by(solvers[0]) == everything - {("fc2", 0), ("fc2", 1), ("head", 0)}


def test_a_frozen_layer_passes_gradients_on():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    params = leaves(net, scope)
    params["fc2"] = [leaf.detach() for leaf in params["fc2"]]
    scope.freeze("fc2")
    net.forward(scope, feeds)
    net.backward(scope)
    residual_twin(params, **feeds)["loss"].backward()
    assert_diffs_match(net, scope, params)


def test_frozen_statistics_stay():
    b = td.Builder()
    b.add(BatchNorm(), b.input("x", (6, 5)), name="bn")
    net = b.build()
    root = ready(net)
    child = root.child()
    child.freeze("bn")
    net.forward(child, {"x": batch()["x"]})
    assert not net.params(root)["bn"][0].data.any()
    net.forward(root, {"x": batch()["x"]})
    assert_close(net.params(root)["bn"][0].data, batch()["x"].mean(0))


def test_freezing_what_is_not_there_is_refused():
    scope = ready(residual_net())
    with pytest.raises(td.Error, match='"fc".*"fc[12]"'):
        scope.freeze("fc")
    with pytest.raises(td.Error, match="parameter 2"):
        scope.freeze("fc1", 2)


def test_a_test_net_sees_what_the_train_net_learns():
    train = residual_net()
    test, scope = train.with_state(phase="test"), ready(train)
    test.predict(scope, batch())
    td.Solver(train, scope, td.SGD(lr=0.5)).step(batch())
    assert_close(test.predict(scope, batch())["loss"], residual_twin(leaves(train, scope), **batch())["loss"])


@pytest.mark.parametrize("executor", ["simple", "dag"])
def test_four_threads_give_the_serial_results(device, executor):
    net = residual_net(executor=executor)
    scope = ready(net, device)
    serial, batches = scope.copy(), [batch(size=2 + seed % 5, seed=seed) for seed in range(200)]

    def serve(root, feeds):
        child = root.child()
        return net.predict(child, feeds), net.forward(child, feeds), net.backward(child, wrt=["x"])

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(serve, [scope] * len(batches), batches))
    assert_close(results, [serve(serial, feeds) for feeds in batches], rtol=0, atol=0)
    for name, blobs in net.params(scope).items():
        assert_close([blob.diff for blob in blobs], [blob.diff for blob in net.params(serial)[name]])


@needs_proc
def test_memory_is_flat_over_ten_thousand_batches_of_fresh_children():
    b = td.Builder()
    x = b.input("x", (16, 64))
    h = b.add(TanH(), b.add(InnerProduct(num_output=64), x), name="h")
    b.add(EuclideanLoss(), h, x, name="loss")
    net = b.build()
    scope, first = ready(net, dtype=torch.float32), torch.randn(16, 64)
    solver = td.Solver(net, scope, td.SGD(lr=0.001))

    def train(batches):
        for _ in range(batches):
            steps, h, dh = [scope.child(), scope.child()], first, torch.zeros(16, 64)
            for step in steps:
                h = net.forward(step, {"x": h}, outputs=["h", "loss"])["h"]
            for step in reversed(steps):
                dh = net.backward(step, {"h": dh}, wrt=["x"])["x"]
            solver.update()

    train(200)
    before = resident_megabytes()
    train(10_000)
    assert resident_megabytes() - before < 2  # one blob kept from each batch would be 40
    tracemalloc.start()
    train(2000)
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 2000 * 8  # not even a pointer for each batch


@needs_proc
def test_predict_keeps_no_memory_for_each_frame():
    net = td.unroll(td.cells.lstm(1, 64, batch=64), {"h_prev": "h", "c_prev": "c"}, outputs=["h"])
    scope = ready(net, dtype=torch.float32)
    net.predict(scope, {"x": torch.ones(500, 64, 1)}, ["h_final"])
    before = resident_megabytes()
    net.predict(scope, {"x": torch.ones(5000, 64, 1)}, ["h_final"])
    assert resident_megabytes() - before < 20  # the pool still holds the run's memory; h alone would be 80


def test_a_layer_may_name_its_device(device):
    def build(**options):
        b = td.Builder()
        h = b.add(InnerProduct(num_output=4), b.input("x", (6, 5)), name="near")
        b.add(TanH(), b.add(InnerProduct(num_output=3), h, name="far", **options), name="y", loss_weight=1)
        return td.Net.parse(b.build().to_prototxt())

    plain, spread, feeds = build(), build(device="cpu"), {"x": batch()["x"]}
    scopes = ready(plain), ready(spread, device)
    assert [blobs[0].data.device.type for blobs in spread.params(scopes[1]).values()] == [device, "cpu"]
    for net, scope in zip((plain, spread), scopes, strict=True):
        td.Solver(net, scope, td.SGD(lr=0.1)).step(feeds)
    assert_close(values(spread, scopes[1]), values(plain, scopes[0]), check_device=False)


def test_a_layers_device_holds_its_parameters_and_tops():
    b = td.Builder()
    h = b.add(InnerProduct(num_output=4), b.input("x", (6, 5)), name="near")
    b.add(InnerProduct(num_output=3), h, name="far", device="meta")
    net = b.build()
    scope = ready(net)
    net.forward(scope, {"x": batch()["x"]}, outputs=["near"])
    assert [blobs[0].data.device.type for blobs in net.params(scope).values()] == ["cpu", "meta"]
    net.forward(scope, {"x": batch()["x"]}, outputs=["near"], end="far")
    assert [scope[name].data.device.type for name in ("near", "far")] == ["cpu", "meta"]


def test_nothing_is_made_on_another_device():
    """Mixing a meta tensor with one on the CPU fails as it would on a GPU."""
    b = td.Builder()
    rnn = td.unroll(td.cells.layer_norm_lstm(5, 4, batch=3), {"h_prev": "h", "c_prev": "c"}, ["h"], mask="mask")
    b.add(Dropout(), b.embed(rnn, {"x": b.input("x", (2, 3, 5)), "mask": b.input("mask", (2, 3))})["h"], loss_weight=1)
    for net in (b.build(), residual_net()):
        feeds = {name: torch.ones(net.shapes[name]) for name in net.inputs[:2]}
        assert all(top.is_meta for top in td.Solver(net, ready(net, "meta"), td.Adam()).step(feeds).values())
