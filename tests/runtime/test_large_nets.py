"""Nets deeper than Python's stack, wide fan-outs and long sequences."""

import sys

import large_nets
import pytest
import torch
from large_nets import INPUT, layer
from torch.testing import assert_close

import torchdag as td

X = torch.arange(1.0, 7.0).reshape(2, 3)


def run_every_way(net, feeds, loss, diff, folder):
    scope = td.Scope(dtype=torch.float64)
    net.init(scope)
    net.save(folder / "net.prototxt")
    td.draw(net, folder / "net.dot")
    td.export_onnx(net, scope.copy(), folder / "net.onnx")
    assert len(str(net).splitlines()) > len(net.layers)
    for outputs in net.forward(scope, feeds), net.predict(scope, feeds):
        assert outputs["loss"].sum().item() == pytest.approx(loss)
    assert_close(net.backward(scope, wrt=["x"])["x"], diff.double())
    assert td.Solver(net, scope, td.SGD(lr=1e-9)).step(feeds)["loss"].sum().item() == pytest.approx(loss)


@pytest.fixture
def short_stack():
    """With this, a small net finds the recursion that 10,000 layers would."""
    import onnx  # noqa: F401  # imports go deep

    depth, frame, limit = 0, sys._getframe(), sys.getrecursionlimit()
    while frame := frame.f_back:
        depth += 1
    sys.setrecursionlimit(depth + 140)
    yield
    sys.setrecursionlimit(limit)


@pytest.mark.filterwarnings("ignore:.*float32")
@pytest.mark.parametrize(
    ("make", "executor"), [("chain", "simple"), ("in_place_chain", "dag"), ("residual", "simple"), ("residual", "dag")]
)
def test_a_net_deeper_than_the_stack(make, executor, tmp_path, short_stack):
    net = td.Net.parse(getattr(large_nets, make)(200), executor=executor)
    run_every_way(net, {"x": X}, 21, torch.ones(2, 3), tmp_path)


@pytest.mark.filterwarnings("ignore:.*float32")
def test_a_fan_out_of_1000(tmp_path):
    net = td.Net.parse(large_nets.fan_out(1000), executor="dag")
    run_every_way(net, {"x": X}, 21_000, torch.full((2, 3), 1000), tmp_path)


@pytest.mark.filterwarnings("ignore:.*float32")
@pytest.mark.parametrize("executor", ["simple", "dag"])
def test_10000_frames_of_a_running_sum(executor, tmp_path):
    step = td.Net.parse(
        INPUT
        + INPUT.replace('"x"', '"before"')
        + layer("Scale", "scaled", ["x"])
        + layer("Eltwise", "sum", ["scaled", "before"])
        + layer("Reduction", "loss", ["sum"], options="loss_weight: 1"),
        executor=executor,
    )
    net = td.unroll(step, states={"before": "sum"}, outputs=["sum"]).with_state(executor=executor)
    later_frames = torch.arange(10_000, 0, -1).reshape(-1, 1, 1).expand(-1, 2, 3)
    run_every_way(net, {"x": X.expand(10_000, 2, 3)}, 21 * 10_000 * 10_001 / 2, later_frames, tmp_path)


@pytest.mark.parametrize("executor", ["simple", "dag"])
def test_10000_frames_of_caffes_lstm_equal_their_halves(executor):
    options = 'recurrent_param { num_output: 3 weight_filler { type: "xavier" } }'
    net = td.Net.parse(
        'input: "x" input_shape { dim: [10000, 2, 3] } input: "cont" input_shape { dim: [10000, 2] }'
        + layer("LSTM", "h", ["x", "cont"], options=options),
        executor=executor,
    )
    net.init(scope := td.Scope(dtype=torch.float64))
    x, cont = torch.randn(10_000, 2, 3, generator=torch.Generator().manual_seed(0)), torch.ones(10_000, 2)
    cont[[0, 5000]] = 0

    def run(frames):
        h = net.forward(scope, {"x": x[frames], "cont": cont[frames]})["h"]
        return torch.cat([h, net.backward(scope, {"h": h}, wrt=["x"])["x"]], 2)

    assert_close(run(slice(None)), torch.cat([run(slice(5000)), run(slice(5000, None))]))
