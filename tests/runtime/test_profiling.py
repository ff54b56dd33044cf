"""Profiles and debug_info. Nothing here asserts a speed."""

import json

import pytest
import torch
from nets import batch, leaves, ready, residual_net, residual_twin

import torchdag as td
from torchdag.layers import InnerProduct, TanH


class Root(td.Layer):
    replayable = True

    def forward(self, ctx, bottom):
        return bottom.sqrt()


@pytest.mark.parametrize("options", [{}, {"executor": "dag"}, {"disable": td.Net.OPTIMIZATIONS}])
def test_a_profile_covers_layers_and_types(device, options, tmp_path):
    net = residual_net(**options)
    solver = td.Solver(net, ready(net, device), td.SGD(lr=0.1))
    profile = td.profile(lambda: solver.step(batch()), warmup=2, runs=5)
    assert solver.iteration == 7
    products = [profile.layers[name] for name in ("fc1", "fc2", "head")]
    assert all(times.forward > 0 and times.backward > 0 and not times.update for times in products)
    assert profile.types["InnerProduct"].backward == pytest.approx(sum(times.backward for times in products))
    assert any(times.update for times in profile.types.values())
    assert all(words in str(profile) for words in ("fc2", "InnerProduct", "ms per iteration"))

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    microseconds = sum(event["dur"] for event in events if (event["name"], event["cat"]) == ("fc1", "forward"))
    assert microseconds / 5e3 == pytest.approx(products[0].forward)


def test_a_profile_looks_inside_loops():
    net = td.unroll(td.cells.gru(4, 6, batch=3), {"h_prev": "h"}, ["h"])
    scope = ready(net)
    assert td.profile(lambda: net.predict(scope, {"x": torch.ones(5, 3, 4)})).layers["gru/h"].forward > 0


def test_debug_info_gives_mean_magnitudes(device, capsys):
    net = td.Net.parse(residual_net(debug_info=True).to_prototxt())
    scope = ready(net, device)
    blobs = residual_twin(leaves(net, scope), **batch())
    (diff,) = torch.autograd.grad(blobs["loss"], blobs["sum"])
    net.forward(scope, batch())
    net.backward(scope)
    means = {reading.blob: reading.mean for reading in scope.debug_info.magnitudes}
    assert means["h"] == pytest.approx(blobs["h"].abs().mean().item())
    assert means["diff(sum)"] == pytest.approx(diff.abs().mean().item())
    assert scope.debug_info.first_nan is None
    assert f"layer h, h: {means['h']:.6g}" in capsys.readouterr().err


@pytest.mark.parametrize("executor", ["simple", "dag"])
@pytest.mark.parametrize("unrolled", [False, True])
def test_debug_info_names_the_layer_of_the_first_nan(executor, unrolled, capsys):
    b = td.Builder()
    root = b.add(Root(), b.add(TanH(), b.input("x", (2, 3))), name="root")
    b.add(InnerProduct(num_output=2), root, name="y", loss_weight=1)
    net = td.unroll(b.build(), {}, ["y"]) if unrolled else b.build()
    net = net.with_state(debug_info=True, executor=executor)
    solver = td.Solver(net, ready(net), td.SGD(lr=0.1))
    solver.step({"x": -torch.ones((4, 2, 3) if unrolled else (2, 3))})
    assert solver.scope.debug_info.first_nan[:2] == ("forward", "root")
    assert 'NaN first appears in the forward of layer "root"' in capsys.readouterr().err
