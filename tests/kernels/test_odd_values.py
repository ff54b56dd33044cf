"""Tensors that would crash a kernel are stopped at the public API, and the net and the scope go on working."""

import itertools
import sys

import pytest
import torch
from nets import batch, ready, residual_net

import torchdag as td


class Wrapper(torch.Tensor):
    """It has a shape but no memory, like a distributed or a fake tensor."""

    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return cls(args[0])


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


ODD = {
    "freed": lambda x: shrunk(x, 0),
    "short": lambda x: shrunk(x, 8),
    "freed and transposed": lambda x: shrunk(x.t().contiguous().t(), 0),
    "wrapper": Wrapper,
    "sparse with a wild index": lambda x: torch.sparse_coo_tensor(
        [[10**9], [0]], [1.0], x.shape, check_invariants=False
    ),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "expanded beyond any memory": lambda x: x[:1].expand(2**55, -1),
    "meta": lambda x: x.to("meta"),
    "complex": lambda x: x.cdouble(),
    "text": lambda x: "text",
}


def is_refused(call):
    """Unlike pytest.raises, this leaves no report that would print the tensor."""
    try:
        call()
    except td.Error:
        return True
    return False


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("disable", [(), ["native_replay"]], ids=str)
@pytest.mark.parametrize("kind", ODD)
def test_an_unreadable_tensor_is_refused(kind, disable):
    net = residual_net(disable=disable)
    scope, losses = ready(net), []
    weight = net.params(scope)["fc1"][0]
    for _ in ("to be planned", "replayed"):
        assert is_refused(lambda: net.forward(scope, batch() | {"x": ODD[kind](batch()["x"])}))
        losses.append(net.forward(scope, batch())["loss"])
        assert is_refused(lambda: net.backward(scope, {"h": ODD[kind](scope["h"].data.clone())}))
        net.backward(scope, {"h": scope["h"].data})
        assert is_refused(lambda: setattr(weight, "data", ODD[kind](weight.data.clone())))
    assert losses[0] == losses[1]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_tensor_under_a_transform_is_refused(transform):
    net = residual_net()
    scope, feeds = ready(net), batch()
    for _ in ("to be planned", "replayed"):
        with pytest.raises(td.Error):
            transform(lambda x: net.predict(scope, feeds | {"x": x})["loss"])(feeds["x"][None])
        assert net.predict(scope, batch())["loss"] > 0


@pytest.mark.parametrize("part", ["data", "diff"])
def test_parameters_keep_their_memory(device, part):
    net = residual_net()
    scope = ready(net, device)
    loss, weight = net.forward(scope, batch())["loss"], net.params(scope)["fc1"][0]
    with pytest.raises(RuntimeError, match="not resizable"):
        getattr(weight, part).untyped_storage().resize_(0)
    getattr(weight, part).resize_(0)
    getattr(weight, part).set_(torch.ones(1, dtype=torch.float64, device=device))
    net.backward(scope)
    net.zero_diffs(scope)
    assert getattr(weight, part).shape == (4, 5) and net.forward(scope, batch())["loss"] == loss


@pytest.mark.parametrize("way", ["in Python", "replayable", "dynamic"])
@pytest.mark.parametrize("kind", ["freed", "short"])
def test_a_layers_unreadable_top_is_refused(kind, way):
    class Odd(td.Layer):
        replayable, dynamic = way == "replayable", way == "dynamic"

        def forward(self, ctx, bottom):
            return ODD[kind](bottom + 1)

    builder = td.Builder()
    builder.add(Odd(), builder.input("x", (6, 5)))
    assert is_refused(lambda: builder.build().forward(td.Scope(), {"x": torch.ones(6, 5)}))


def test_backward_refuses_a_blob_whose_storage_was_freed():
    builder, scope, feeds = td.Builder(), td.Scope(dtype=torch.float64), {"x": torch.ones(1, 1, 3, 3)}
    top = builder.add(td.layers.Convolution(num_output=2, kernel_size=2), builder.input("x", (1, 1, 3, 3)), name="y")
    builder.add(td.layers.Reduction(operation="SUMSQ"), top, loss_weight=1.0)
    net = builder.build()
    net.init(scope)
    for _ in ("to be planned", "replayed"):
        net.forward(scope, feeds)
        shrunk(scope["y"].data, 0)
        assert is_refused(lambda: net.backward(scope))
        net.forward(scope, feeds)
        net.backward(scope)


@pytest.mark.parametrize("executor", ["simple", "dag", "in order"])
def test_an_interrupt_at_any_moment_leaves_the_scope_usable(executor):
    """Python raises KeyboardInterrupt as a built-in function returns, such as the one that takes the scope's lock."""
    td.register_executor("in order", lambda tasks: [tasks.run(task) for task in range(len(tasks))])
    net = residual_net(executor=executor)
    scope, feeds = ready(net), batch()
    loss = net.forward(scope, feeds)["loss"]
    for moment in itertools.count():
        countdown = iter(range(moment, -1, -1))

        def interrupt(frame, event, function, countdown=countdown):
            if event == "c_return" and next(countdown) == 0:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            net.forward(scope, feeds)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:  # which also ends the profiling
            assert net.forward(scope, feeds)["loss"] == loss
    assert moment > 10


def test_more_workers_than_the_executor_starts():
    net, simple = residual_net(executor="dag", workers=1024), residual_net()
    assert net.forward(ready(net), batch())["loss"] == simple.forward(ready(simple), batch())["loss"]
