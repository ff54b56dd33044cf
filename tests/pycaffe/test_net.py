import gc
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import torchdag as td
import torchdag.caffe as caffe
from torchdag.caffe import mode

DEPLOY = Path(__file__).parent / "scripts" / "deploy.prototxt"
CHAIN = """
input: "x" input_shape { dim: 2 dim: 3 }
layer { name: "first" type: "InnerProduct" bottom: "x" top: "hidden"
        inner_product_param { num_output: 40 weight_filler { type: "gaussian" } } }
layer { name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" }
layer { name: "second" type: "InnerProduct" bottom: "hidden" top: "y"
        inner_product_param { num_output: 2 weight_filler { type: "gaussian" } } }
"""
LOSS = """
input: "t" input_shape { dim: 2 dim: 2 }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "l" }
"""


def make(text=CHAIN, phase=caffe.TEST):
    Path("net.prototxt").write_text(text)
    return caffe.Net("net.prototxt", phase)


def weights(net, layer="first"):
    return net.params[layer][0].data


def test_every_form_of_the_constructor():
    (first := make()).save("w é.caffemodel")
    for net in (
        caffe.Net("net.prototxt", "w é.caffemodel", caffe.TEST),
        caffe.Net(Path("net.prototxt"), Path("w é.caffemodel"), phase=caffe.TRAIN),
        caffe.Net("net.prototxt", caffe.TEST, 0, None, "w é.caffemodel"),
        caffe.Net(network_file="net.prototxt", phase=caffe.TEST, weights="w é.caffemodel"),
    ):
        assert np.array_equal(weights(net), weights(first))
    for arguments, options in ((), {}), (("w é.caffemodel",), {}), ((2,), {}), ((1,), {"weigths": "w"}):
        with pytest.raises(td.Error, match="caffe.TRAIN or caffe.TEST"):
            caffe.Net("net.prototxt", *arguments, **options)
    with pytest.raises(td.Error, match="swapped"):
        caffe.Net("w é.caffemodel", "net.prototxt", caffe.TEST)


def test_absent_layers_stay_with_a_warning_and_a_misfit_changes_nothing():
    (source := make(CHAIN.replace("second", "other"))).save("partial.caffemodel")
    make(CHAIN.replace("num_output: 2", "num_output: 5")).save("misfit.caffemodel")
    net = make()
    before = weights(net, "second").copy()
    with pytest.warns(UserWarning, match=r"no weights for the layers \['second'\]"):
        net.copy_from("partial.caffemodel")
    with pytest.raises(td.Error, match=r'"second".*\(5, 40\).*\(2, 40\)'):
        net.copy_from("misfit.caffemodel")
    assert np.array_equal(weights(net), weights(source)) and np.array_equal(weights(net, "second"), before)


def test_a_forward_copies_only_the_blobs_that_are_held():
    text = 'input: "x" input_shape { dim: 250000 } layer { type: "TanH" bottom: "x" top: "a" }'
    net = make(text + 'layer { type: "Reduction" bottom: "a" top: "sum" }')
    net.blobs["x"].data[...] = 1
    net.forward()
    tracemalloc.start()  # it sees numpy's memory, and not torch's
    try:
        net.forward()
        assert net.blobs["a"].shape == (250000,) and tracemalloc.get_traced_memory()[1] < 500000
        part = net.blobs["a"].data[:3]
        assert tracemalloc.get_traced_memory()[1] > 1000000
    finally:
        tracemalloc.stop()
    net.forward(x=np.full(250000, 2))
    np.testing.assert_allclose(part, np.tanh(2), rtol=1e-6)


def test_a_dropped_net_frees_its_scope_and_its_arrays_stay_valid():
    net = make()
    y, first, scope = net.forward(x=np.ones((2, 3)))["y"], weights(net), weakref.ref(net._runner.scope)
    wanted = y.copy(), first.copy()
    del net
    gc.collect()
    make().forward()
    assert scope() is None and np.array_equal(y, wanted[0]) and np.array_equal(first, wanted[1])


def test_the_seed_decides_weights_and_masks_and_leaves_torch_alone():
    state = torch.get_rng_state()
    caffe.set_random_seed(3)
    first, second = make(phase=caffe.TRAIN), make()
    caffe.set_random_seed(3)
    assert np.array_equal(weights(make()), weights(first)) and not np.array_equal(weights(second), weights(first))
    outputs = []
    for seed in 5, 5, 6:
        caffe.set_random_seed(seed)
        outputs.append(first.forward(x=np.ones((2, 3)))["y"].tolist())
    assert outputs[0] == outputs[1] != outputs[2]
    assert torch.equal(state, torch.get_rng_state())


def test_gpu_mode_without_a_gpu_warns(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no GPU"):
        caffe.set_mode_gpu()
    assert mode.new_scope().device.type == "cpu"


def test_a_diff_reaches_the_parameters_without_a_loss():
    net, x, dy = make(), np.random.randn(2, 3), np.random.randn(2, 2)
    hidden = net.forward(["hidden"], x=x)["hidden"]
    assert not net.backward(y=dy)["x"].any()
    np.testing.assert_allclose(net.params["second"][0].diff, dy.T @ hidden, atol=1e-5)


def test_a_head_runs_alone_on_a_written_blob():
    net, hidden = make("force_backward: true" + CHAIN), np.random.randn(5, 40)
    net.blobs["hidden"].reshape(5, 40)
    net.blobs["hidden"].data = hidden
    np.testing.assert_allclose(net.forward(start="second")["y"], hidden @ weights(net, "second").T, atol=1e-4)
    diffs = net.backward(["hidden"], y=np.ones((5, 2)))
    np.testing.assert_allclose(diffs["hidden"], np.ones((5, 2)) @ weights(net, "second"), atol=1e-5)


def test_forward_all_gives_a_loss_for_each_batch():
    net, x, t = make(CHAIN + LOSS), np.random.randn(4, 3), np.random.randn(4, 2)
    out = net.forward_all(["y"], x=x, t=t)
    np.testing.assert_allclose(out["l"], ((out["y"] - t) ** 2).reshape(2, 4).sum(1) / 4, rtol=1e-5)


def test_a_classifier_averages_ten_crops():
    net = caffe.Net(DEPLOY, caffe.TEST)
    for blob in (blob for blobs in net.params.values() for blob in blobs):
        blob.data[...] = np.random.default_rng(0).uniform(0.01, 0.2, blob.shape)
    net.save("w.caffemodel")
    images = np.random.rand(3, 10, 9, 3)
    crops = net.forward_all(data=caffe.io.oversample(images, (8, 8)).transpose(0, 3, 1, 2))["prob"]
    scores = caffe.Classifier(DEPLOY, "w.caffemodel", image_dims=(10, 9)).predict(images)
    np.testing.assert_allclose(scores, crops.reshape(3, 10, 5).mean(1), rtol=1e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda net: net.forward(x=np.ones((3, 3))), r'\(2, 3\), but got \(3, 3\).*blobs\["x"\].reshape'),
        (lambda net: net.forward(x=np.ones((2, 4))), r"\(2, 3\), but got \(2, 4\)"),
        (lambda net: net.forward(hidden=np.ones((2, 40))), r"no input of the net; those are \['x', 't'\]"),
        (lambda net: net.forward(end="secnd"), 'Did you mean "second"'),
        (lambda net: net.forward(start="second", end="first"), "Swap start and end"),
        (lambda net: net.forward(blobs=["hiden"]), 'Did you mean "hidden"'),
        (lambda net: net.forward_all(x=np.ones((3, 3)), t=np.ones((2, 2))), "same number of rows"),
        (lambda net: net.backward(), "needs a forward"),
        (lambda net: (net.forward(end="first"), net.backward()), 'did not run its layer "loss"'),
        (lambda net: net.blobs["x"].reshape(2, -3), "whole numbers"),
        (lambda net: net.params["first"][0].reshape(3, 40), r"\(40, 3\) cannot become \(3, 40\)"),
        (lambda net: net.share_with(make(CHAIN.replace("40", "4"))), r'"first".*\(40, 3\).*\(4, 3\)'),
        (lambda net: net.set_input_arrays(np.ones((2, 1, 1, 1)), np.ones(2)), "MemoryData"),
    ],
)
def test_a_wrong_call_is_explained_and_the_net_goes_on(call, message):
    net, x = make(CHAIN + LOSS), np.ones((2, 3))
    with pytest.raises(td.Error, match=message):
        call(net)
    wanted = x @ weights(net).T @ weights(net, "second").T
    np.testing.assert_allclose(net.forward(["y"], x=x)["y"], wanted, atol=1e-4)


def test_a_lacking_name_says_so():
    with pytest.raises(AttributeError, match="pycaffe has caffe.Detector, but torchdag.caffe does not"):
        _ = caffe.Detector
    with pytest.raises(AttributeError, match="pycaffe has Net.after_forward, but"):
        _ = make().after_forward
    with pytest.raises(AttributeError, match='no attribute "param". Did you mean "params"'):
        _ = make().param
    assert {"Convolution", "Python"} <= set(caffe.layer_type_list())
