"""What makes a small call cheap changes none of its results."""

import gc
import runpy
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchdag as td
from torchdag import kernels
from torchdag import layers as L
from torchdag.runtime.replay import entry

TWINS = runpy.run_path(entry.__file__)  # as they are before the extension replaces them


@pytest.fixture(autouse=True, params=["native", "twins"])
def functions(request, monkeypatch):
    """With the twins, this is an extension that was built without Python's headers."""
    if kernels.load_extension():
        entry.use_native_functions()
    if request.param == "twins":
        for name in ("take_plain_feeds", "replay"):
            monkeypatch.setattr(entry, name, TWINS[name])
    elif not hasattr(torch.ops.torchdag, "add_python_functions"):
        pytest.skip("needs the extension, and Python's headers")
    else:
        assert entry.replay is not None


def classifier():
    b = td.Builder("small")
    b.add(L.Softmax(), b.add(L.InnerProduct(num_output=5), b.input("x", (1, 20)), name="scores"), name="y")
    net, scope = b.build(), td.Scope()
    net.init(scope)
    return net, scope


def expected(net, scope, x):
    weight, bias = (blob.data for blob in net.params(scope)["scores"])
    return (x @ weight.T + bias).softmax(1)


def test_feeds_that_need_another_plan_have_another_signature():
    x = torch.ones(2, 3)
    cases = [
        {},
        {"a": x},
        {"b": x},
        {"a": x.view(3, 2)},
        {"a": x.view(2, 3, 1)},
        {"a": x.double()},
        {"a": x.to("meta")},
        {"a": x, "b": x},
        {"b": x, "a": x},
        {"a": x[0, 0], "b": x},
        {"a": x, "b": x[0, 0]},
    ]
    signatures = [entry.take_plain_feeds(feeds)[1] for feeds in cases]
    assert len(set(signatures)) == len(cases)
    for feeds, signature in zip(cases, signatures, strict=True):
        tensors, again = entry.take_plain_feeds(copies := {name: it.clone() for name, it in feeds.items()})
        assert again == signature
        assert all(it is fed for it, fed in zip(tensors, copies.values(), strict=True))


def test_feeds_that_cannot_be_read_as_they_are_are_left():
    x = torch.ones(2, 3)
    for other in (x.T, x.to_sparse(), torch._neg_view(x), x.numpy(), [1.0], None):
        assert entry.take_plain_feeds({"a": x, "b": other}) is None
    assert entry.take_plain_feeds([x]) is None


def test_arrays_and_parameters_give_what_a_tensor_does():
    (net, scope), x = classifier(), torch.randn(3, 20)
    array, frozen = x.numpy(), x.numpy().copy()
    frozen.flags.writeable = False
    for value in (array, frozen, array.astype(">f4"), array.astype("f8"), array.T.copy().T, torch.nn.Parameter(x)):
        y = net.predict(scope, {"x": value})["y"]
        assert torch.equal(y, net.predict(scope, {"x": x})["y"]) and not y.requires_grad


def test_an_array_that_torch_refuses_is_our_error():
    net, scope = classifier()
    with pytest.raises(td.Error, match='"x" must be a tensor or an array'):
        net.predict(scope, {"x": np.ones((1, 20), np.float32)[::-1]})


def test_a_call_holds_neither_its_feeds_nor_its_results():
    (net, scope), x = classifier(), torch.randn(1, 20)
    results = [net.predict(scope, {"x": x})["y"] for _ in range(2)]
    assert results[0].data_ptr() != results[1].data_ptr()
    references = [weakref.ref(it) for tensor in (x, *results) for it in (tensor, tensor.untyped_storage())]
    del x, results
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_rows_and_parameters_may_change_from_call_to_call():
    net, scope = classifier()
    for rows in (1, 9, 6, 7, 2, 2000, 1):
        net.params(scope)["scores"][0].data.numpy()[:] = np.random.default_rng(rows).normal(size=(5, 20)) / 4
        x = torch.randn(rows, 20)
        assert_close(net.predict(scope, {"x": x})["y"], expected(net, scope, x))


def test_small_calls_leave_the_thread_count_even_when_they_fail():
    b = td.Builder("failing")
    b.add(Factor(), b.input("x", (2, 2)), name="y")
    net, scope, threads = b.build(), td.Scope(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(td.Error, match="positive-definite"):
            net.predict(scope, {"x": -torch.eye(2)})
        assert_close(net.predict(scope, {"x": 4 * torch.eye(2)})["y"], 2 * torch.eye(2))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


class Factor(td.Layer):
    replayable = True

    def forward(self, ctx, x):
        return torch.linalg.cholesky(x)
