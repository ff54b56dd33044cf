from pathlib import Path

import numpy as np
import pytest

import torchdag as td
import torchdag.caffe as caffe

NET = """
input: "x" input_shape { dim: 2 dim: 3 } input: "t" input_shape { dim: 2 dim: 1 }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
        inner_product_param { num_output: 1 weight_filler { type: "gaussian" } } }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "loss" }
"""


def make(more="", cls=caffe.get_solver, net=NET):
    Path("net.prototxt").write_text(net)
    Path("solver.prototxt").write_text(f'net: "net.prototxt" base_lr: 0.125 lr_policy: "fixed" {more}')
    solver = cls("solver.prototxt")
    solver.net.blobs["x"].data[...] = [[1, 2, 3], [0, -1, 1]]
    return solver


def weights(net):
    return net.params["fc"][0].data


def test_an_update_by_hand_at_a_changed_rate():
    solver = make()
    solver.param.base_lr = 0.5
    before, x = weights(solver.net).copy(), solver.net.blobs["x"].data
    solver.net.forward()
    solver.net.backward()
    solver.apply_update()
    np.testing.assert_allclose(weights(solver.net), before - 0.5 * before @ x.T @ x / 2, atol=1e-5)
    assert (solver.iter, solver.lr) == (1, 0.5)


def test_the_file_or_the_class_gives_the_type():
    assert type(make("solver_type: ADAGRAD")) is caffe.AdaGradSolver
    with pytest.warns(UserWarning, match="asks for Adam, but this is SGD"):
        solver = make('type: "Adam"', caffe.SGDSolver)
    before, x = weights(solver.net).copy(), solver.net.blobs["x"].data
    solver.step(1)
    np.testing.assert_allclose(solver.net.params["fc"][0].diff, 0.125 * before @ x.T @ x / 2, atol=1e-5)
    with pytest.raises(td.Error, match='"Newton"; use one of SGD'):
        make('type: "Newton"')


def test_the_files_seed_and_weights():
    first = make("random_seed: 4")
    assert np.array_equal(weights(make("random_seed: 4").net), weights(first.net))
    assert not np.array_equal(weights(make().net), weights(first.net))
    first.net.save("first.caffemodel")
    more = 'layer { name: "extra" type: "PReLU" bottom: "y" top: "z" }'
    with pytest.warns(UserWarning, match=r"lack the layers \['extra'\]"):
        tuned = make('weights: "first.caffemodel"', net=NET + more)
    assert np.array_equal(weights(tuned.net), weights(first.net))


def test_another_net_shares_what_is_trained():
    solver = make("test_iter: 1")
    other = caffe.Net("net.prototxt", caffe.TEST)
    with pytest.raises(td.Error, match=r"other.share_with\(solver.net\)"):
        solver.net.share_with(other)
    solver.share_weights(other)
    solver.test_nets[0].share_with(solver.net)
    solver.step(2)
    for net in other, solver.test_nets[0]:
        wanted = weights(solver.net)[:, :2] + solver.net.params["fc"][1].data
        np.testing.assert_allclose(net.forward(["y"], x=np.eye(2, 3))["y"].T, wanted, atol=1e-6)


def test_solve_resumes_and_needs_a_max_iter():
    whole = make("max_iter: 4 snapshot: 2 momentum: 0.5")
    whole.solve()
    resumed = make("max_iter: 4 momentum: 0.5")
    resumed.solve("solver_iter_2.solverstate")
    assert np.array_equal(weights(resumed.net), weights(whole.net))
    with pytest.raises(td.Error, match="needs a max_iter"):
        make().solve()


def test_the_log_and_its_silencing(capsys, monkeypatch):
    solver = make("display: 2 test_iter: 2 test_interval: 5")
    solver.test_nets[0].blobs["t"].data[...] = 3
    solver.step(3)
    lines = capsys.readouterr().err.splitlines()
    assert lines[:3] == ["Iteration 0, Testing net (#0)", "    Test loss: 4.5", "    Test net output #0: loss = 4.5"]
    assert lines[5].startswith("Iteration 2 (")
    assert lines[5].endswith(f" iter/s), loss = {solver.net.blobs['loss'].data:.6g}, lr = 0.125")
    monkeypatch.setenv("GLOG_minloglevel", "2")
    solver.step(3)
    assert capsys.readouterr().err == ""
