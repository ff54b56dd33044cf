"""as_module as an nn.Module: its calls, parameters, modes, conversions and copies."""

import copy
import io
import os
import pickle
import socket
import subprocess
import sys
import weakref

import pytest
import torch
from module_twins import assert_alike, draw, forked_net, forked_pair, inputs, loss_of, normed_net
from nets import batch, leaves, ready, residual_net, residual_twin
from torch import nn
from torch.testing import assert_close

import torchdag as td
from torchdag.data import DummyData, MemoryData, set_arrays
from torchdag.layers import RNN, Accuracy, BatchNorm, Bias, Dropout, Filler, InnerProduct, Scale, SoftmaxWithLoss, TanH

TRAIN, TEST = td.Rule(phase="train"), td.Rule(phase="test")


def values(net, scope):
    return {name: [blob.data.clone() for blob in blobs] for name, blobs in net.params(scope).items()}


def test_inputs_go_in_order_or_by_name():
    (module, twin), (x, gain) = forked_pair(), inputs()
    for results in (module(x, gain), module(x, gain=gain), module(gain=gain.numpy(), x=x.tolist())):
        assert type(results) is tuple
        assert_close(results, twin(x, gain))
    assert_close(module(gained=gain), (twin.left(gain), twin.right(gain)))
    net = forked_net()
    assert_close(td.as_module(net, ready(net), "right")(x, gain), twin(x, gain)[1])


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda module, x, gain: module(x), "'gain'.* not fed"),
        (lambda module, x, gain: module(x, gain, x), r"\['x', 'gain'\], but got 3"),
        (lambda module, x, gain: module(x, gain, x=x), '"x" is given twice'),
        (lambda module, x, gain: module(x, gian=gain), 'Did you mean "gain"'),
        (lambda module, x, gain: module({"x": x}, gain), '"x" must be a tensor'),
        (lambda module, x, gain: module(gain, gain), '"trunk".*shapes'),
        (lambda module, x, gain: torch.func.functional_call(module, {"left.bias": x}, (x, gain)), r'"left".*\(3,\)'),
        (lambda module, x, gain: torch.vmap(module)(x[None], gain[None]), "vmap.*cannot enter"),
        (lambda module, x, gain: copy.deepcopy(module).copy_to(td.Scope()), "net.init"),
        (lambda module, x, gain: td.as_module(forked_net(), td.Scope(), ["lefft"]), 'Did you mean "left"'),
        (lambda module, x, gain: td.as_module(forked_net(), td.Scope(), []), "needs an output"),
        (lambda module, x, gain: td.as_module(td.Scope(), forked_net()), "not a Scope first"),
        (lambda module, x, gain: td.as_module(forked_net(), "cpu"), "torchdag.Scope"),
    ],
)
def test_mistakes(mistake, message):
    module, twin = forked_pair()
    with pytest.raises(td.Error, match=message):
        mistake(module, *inputs())
    assert_close(module(*inputs()), twin(*inputs()))


def test_parameters_share_the_scopes_memory(device):
    net = forked_net()
    module, twin = forked_pair(device, scope=(scope := ready(net, device)))
    net.params(scope)["left"][0].data = twin.left.weight.data.fill_(0.5)
    module.to(device).double()  # which changes nothing
    assert_alike(lambda it: (loss_of(it).backward(), torch.optim.SGD(it.parameters(), 0.1).step()), (module, twin))
    assert_close(values(net, scope), {name: list(layer.parameters()) for name, layer in twin.named_children()})
    assert module.left.bias.untyped_storage().nbytes() == 3 * 8  # so torch.save writes no more than that


def test_a_shared_parameter_appears_once():
    b = td.Builder()
    x = b.input("x", (2, 3))
    for name in ("first", "second"):
        x = b.add(InnerProduct(num_output=3, bias_term=False), x, name=name, params=td.ParamSpec(name="tied"))
    module = td.as_module(b.build(), td.Scope(dtype=torch.float64))
    assert list(module.state_dict()) == ["first.weight"]
    x, weight = draw(2, 3), module.first.weight
    assert_close(*(torch.autograd.grad(it.sum(), weight) for it in (module(x), x @ weight.T @ weight.T)))


def test_what_does_not_learn_starts_without_requires_grad():
    b = td.Builder()
    x = b.add(InnerProduct(num_output=4), b.input("x", (6, 5)), name="fc", params=[td.ParamSpec(lr_mult=0)])
    b.add(Scale(), b.add(BatchNorm(), x, name="norm"), name="scale")
    scope = ready(net := b.build())
    scope.freeze("scale")
    scope.freeze("norm")
    module, x = td.as_module(net, scope), draw(6, 5)
    assert [name for name, it in module.named_parameters() if it.requires_grad] == ["fc.bias"]
    params = list(module.requires_grad_().parameters())
    wanted = nn.functional.batch_norm(x @ params[0].T + params[1], None, None, params[2], training=True)
    assert_close(*(torch.autograd.grad(it.sin().sum(), params) for it in (module(x), wanted)))
    assert module.norm.count == 0


def test_keys_are_readable_and_distinct():
    b = td.Builder()
    x = b.add(RNN(num_output=3), b.input("x", (2, 2, 3)), b.input("cont", (2, 2)), name="rnn")
    names = ["a/b", "a.b", "a_b", "train", "outputs", "é 1"]
    for name in names:
        x = b.add(Bias(), x, name=name)
    b.add(Scale(bias_term=True), b.add(BatchNorm(), x, name="bn"), name="scale")
    module = td.as_module(b.build(), td.Scope())
    assert list(module.state_dict()) == [
        *(f"rnn.{name}" for name in ("weight_x", "bias", "weight_h", "weight_output", "bias_output")),
        *(f"{key}.bias" for key in ("a/b", "a_b_", "a_b", "train_", "outputs_", "é 1")),
        *("bn.mean_sum", "bn.variance_sum", "bn.count", "scale.weight", "scale.bias"),
    ]
    assert all(module.get_parameter(name) is it for name, it in module.named_parameters())
    assert "(a/b): LayerParams(bias=(2,))" in repr(module)


def test_batch_norm_follows_the_mode_and_keeps_buffers(device):
    net = normed_net()
    module, norm = td.as_module(net, scope := ready(net, device)), nn.BatchNorm1d(4, momentum=None, affine=False)
    twin, parent = nn.Sequential(nn.Linear(5, 4), norm).to(device, torch.float64), nn.Sequential(module)
    twin[0].load_state_dict(module.fc.state_dict())
    assert [name for name, _ in module.named_buffers()] == ["norm.mean_sum", "norm.variance_sum", "norm.count"]
    for seed, training in enumerate((True, False, False)):
        x = draw(6, 5, seed=seed, device=device)
        results = [model.train(training)(x) for model in (parent, twin)]
        assert_close(*results)
        weights = module.fc.weight, twin[0].weight
        assert_close(*(torch.autograd.grad(it.sin().sum(), leaf) for it, leaf in zip(results, weights, strict=True)))
    assert_close(net.params(scope)["norm"][0].data, norm.running_mean)
    module.train()
    (module(x).sum() + module(x).sum()).backward()  # statistics may change before backward


def train_val(**options):
    b = td.Builder.from_net(residual_net())
    b.add(Accuracy(), b["head"], b["label"], name="accuracy", include=TEST)
    extra = b.add(InnerProduct(num_output=3), b.add(Dropout(), b["h"], include=TRAIN), name="extra", include=TRAIN)
    b.add(SoftmaxWithLoss(), extra, b["label"], name="extra_loss", include=TRAIN)
    return b.build(**options)


def test_outputs_keep_their_places_in_both_phases():
    net, feeds = train_val(), batch()
    scope = ready(net)
    wanted = residual_twin(leaves(net, scope), **feeds)
    accuracy = (wanted["head"].argmax(1) == feeds["label"]).double().mean()
    module = td.as_module(net, scope)
    assert module.training and module.outputs == ("loss", "extra_loss")
    assert_close(module.eval()(**feeds), (wanted["loss"], None))

    named = [td.as_module(train_val(phase=it), scope, ["accuracy", "extra_loss"]) for it in ("test", "train")]
    assert list(named[0].state_dict()) == list(named[1].state_dict())
    assert_close(named[0](**feeds), (accuracy, None))
    assert [it is None for it in named[0].train()(**feeds)] == [True, False]
    with pytest.raises(td.Error, match=r"test phase the net has none of .*extra_loss"):
        td.as_module(net, scope, "extra_loss").eval()(**feeds)


def test_an_input_of_the_other_phase_is_ignored_and_a_broken_phase_only_fails_when_used():
    text = """input: "x" input_shape { dim: 2 }
        layer { type: "Input" top: "y" input_param { shape { dim: 2 } } include { phase: TRAIN } }
        layer { type: "Eltwise" bottom: "x" bottom: "y" top: "z" include { phase: TRAIN } }
        layer { type: "TanH" bottom: "%s" top: "z" include { phase: TEST } }"""
    x, y = torch.randn(2, 2)
    module = td.as_module(td.Net.parse(text % "x"), td.Scope())
    assert_close([module(x, y), module(x), module.train()(x, y)], [x.tanh(), x.tanh(), x + y])
    module = td.as_module(td.Net.parse(text % "y", phase="train"), td.Scope())
    assert_close(module(x, y), x + y)
    with pytest.raises(td.Error, match=r'test phase.*reads the bottom "y"'):
        module.eval()(x)


def test_data_layers_keep_their_place_or_are_cut_off():
    b = td.Builder()
    data, _ = b.add(MemoryData(batch_size=1, channels=1, height=1, width=1), tops=["data", "label"], name="source")
    b.add(Scale(), data, name="scale")
    scope = ready(net := b.build(), dtype=torch.float32)
    set_arrays(net, scope, torch.arange(1.0, 5).view(4, 1, 1, 1), torch.zeros(4))
    module = td.as_module(net, scope, "scale")
    (module() + module(data=torch.full((1, 1, 1, 1), 10)) + module.double()()).backward()
    assert module.scale.weight.grad == 1 + 10 + 2
    assert net.predict(scope)["scale"] == 3


def test_a_copy_goes_on_in_the_data():
    b = td.Builder()
    b.add(DummyData(shape=[(3,)], data_filler=[Filler("gaussian")]))
    module = td.as_module(b.build(), td.Scope())
    first, twin = module(), copy.deepcopy(module)
    assert module().tolist() == twin().tolist() != first.tolist()


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    net = forked_net()
    module, twin = forked_pair(scope=(scope := ready(net)))
    loss_of(module)
    before = values(net, scope)
    twin.left.reset_parameters()
    module.load_state_dict(copy.deepcopy(twin.state_dict()), assign=assign)
    assert_alike(lambda model: loss_of(model).backward(), (module, twin))
    assert_close(values(net, scope)["left"], before["left"] if assign else list(twin.left.parameters()))
    module.copy_to(scope)
    assert_close(net.predict(scope, dict(zip(net.inputs, inputs(), strict=True)))["left"], twin(*inputs())[0])


def test_assign_brings_its_dtype_and_device():
    module, twin = td.as_module(forked_net(), td.Scope("meta")), forked_pair()[1]
    module.load_state_dict(copy.deepcopy(twin.state_dict()), assign=True)
    assert_alike(lambda model: loss_of(model).backward(), (module, twin))
    module.right.float()
    with pytest.raises(td.Error, match=r'"right" needs its weight.*float64.*float32'):
        loss_of(module)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_a_parent_converts_it_and_an_earlier_optimizer_goes_on(dtype, device):
    net = forked_net()
    scope = ready(net, dtype=torch.float32)
    before = values(net, scope)

    def train(model):
        optimizer, pending = torch.optim.SGD(model.parameters(), 0.01), loss_of(model)
        pending.backward()
        nn.Sequential(model).to(device, dtype)
        for seed in range(2):
            (loss := loss_of(model, seed)).backward()
            optimizer.step()
            model.zero_grad()
        return loss

    tolerance = max(4 * torch.finfo(dtype).eps, 1e-6)
    loss = assert_alike(train, forked_pair(dtype=torch.float32, scope=scope), atol=tolerance, rtol=tolerance)
    assert (loss.dtype, loss.device.type) == (dtype, device)
    assert_close(values(net, scope), before, atol=0, rtol=0)


def test_a_converted_module_lets_go_of_the_scope():
    net = forked_net()
    module = td.as_module(net, scope := ready(net))
    loss_of(module).backward()
    memory = weakref.ref(net.params(scope)["left"][0].data.untyped_storage())
    del scope
    assert memory() is not None
    module.float()
    assert memory() is None


def test_statistics_stay_wide_in_a_half_module():
    module = td.as_module(normed_net(), td.Scope())
    module.norm.variance_sum.fill_(1e6 + 1)
    nn.Sequential(module).half()
    assert module.norm.variance_sum.tolist() == [1e6 + 1] * 4
    assert module(draw(6, 5)).dtype == torch.float16 and module.norm.count == 1
    assert module.double().norm.count.dtype == torch.float64


def test_a_net_without_parameters_converts_too(device):
    b = td.Builder()
    b.add(TanH(), b.input("x", (3,)))
    module, x = td.as_module(b.build(), td.Scope()).to(device).double(), draw(3, device=device).requires_grad_()
    assert_close(module(x), x.tanh())
    assert torch.autograd.gradcheck(module, x)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), saved_and_loaded])
def test_a_copy_trains_on_its_own(clone):
    def run(model):
        before = loss_of(model)
        twin = clone(nn.Sequential(model))[0]
        loss_of(twin).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
        return before, loss_of(model), loss_of(twin)

    before, after, trained = assert_alike(run, forked_pair())
    assert before == after != trained
    original = td.as_module(normed_net(), td.Scope())
    (twin := clone(original))(draw(6, 5))
    assert (original.norm.count, twin.norm.count) == (0, 1)


RANK = """
import sys, torch
import torch.distributed as dist
from module_twins import assert_alike, draw, forked_pair, loss_of, normed_net
from torch.nn.parallel import DistributedDataParallel
import torchdag as td

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
module, twin = forked_pair()
module.left.bias.data += rank  # rank 0's parameters count
parallel = DistributedDataParallel(module, gradient_as_bucket_view=True)

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in range(3):
        optimizer.zero_grad()
        if model is module:
            loss_of(parallel, 2 * step + rank).backward()
        else:
            ((loss_of(twin, 2 * step) + loss_of(twin, 2 * step + 1)) / 2).backward()
        optimizer.step()

assert_alike(train, (module, twin))
normed = DistributedDataParallel(td.as_module(normed_net(), td.Scope()))
(normed(draw(6, 5, seed=rank)) + normed(draw(6, 5))).sum().backward()
assert 1.9 < normed.module.norm.count < 2
dist.barrier()  # torch aborts if Python exits while a thread of gloo still frees the last all-reduce
dist.destroy_process_group()
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_distributed_data_parallel(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    store = (tmp_path / "store").as_uri()
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, rank, store], env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
