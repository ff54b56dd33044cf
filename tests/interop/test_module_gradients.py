"""as_module under autograd, against plain torch."""

import gc
import weakref
from functools import partial

import pytest
import torch
from module_twins import assert_alike, draw, forked_net, forked_pair, grads, inputs, loss_of
from nets import batch, leaves, ready, residual_net, residual_twin
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchdag as td
from torchdag.layers import LSTM, Accuracy, Convolution, Dropout, EuclideanLoss, InnerProduct, Pooling, ReLU, TanH

OPTIMIZERS = [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["sgd", "adamw"])
@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_optimizers(optimizer, kind, set_to_none, device):
    def train(model):
        steps = optimizer(model.parameters(), lr=0.02, weight_decay=0.1, **kind)
        for seed in range(4):
            steps.zero_grad(set_to_none)
            (loss := loss_of(model, seed)).backward()
            steps.step()
        return loss

    assert_alike(train, forked_pair(device))


@pytest.mark.parametrize("options", [{}, {"executor": "dag"}, {"executor": "cuda_graph"}, {"disable": "native_replay"}])
def test_gradients_accumulate_and_earlier_ones_stay(options, device):
    def accumulate(model):
        first = torch.autograd.grad(loss_of(model), list(model.parameters()))
        assert all(it.grad is None for it in model.parameters())
        for seed, size in enumerate((6, 3, 6)):
            loss_of(model, seed, size).backward()
        return first

    assert_alike(accumulate, forked_pair(device, **options))


def test_several_calls_before_one_backward():
    def chain(model):
        x, gain = inputs()
        others = sum(loss_of(model, seed, size) for seed, size in enumerate((6, 6, 2)))
        for _ in range(3):
            x = torch.cat(model(x, gain), 1)
        (x.sum() + others).backward()

    assert_alike(chain, forked_pair())


def test_retain_graph():
    def thrice(model):
        left, right = model(*inputs())
        left.sum().backward(retain_graph=True)
        loss_of(model, 1).backward()
        right.sum().backward(retain_graph=True)
        (left.sum() + right.sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            left.sum().backward()

    assert_alike(thrice, forked_pair())


def test_hooks_on_parameters():
    def hooked(model):
        seen = []
        model.trunk.weight.register_hook(lambda grad: seen.append(grad.clone()) or grad.clamp(-0.1, 0.1))
        model.trunk.weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.clone()))
        (loss_of(model) + loss_of(model, 1)).backward()
        return seen

    assert len(assert_alike(hooked, forked_pair())) == 2


@pytest.mark.parametrize("wanting", [(), (0,), (1,), (0, 1)])
def test_any_mix_of_inputs_and_parameters_may_want_gradients(wanting):
    def run(model):
        results = []
        for frozen in ([], [model.trunk.weight, model.left.bias], [model.trunk, model.left], [model], []):
            model.requires_grad_().zero_grad()
            for part in frozen:
                part.requires_grad_(False)
            fed = [tensor.requires_grad_(index in wanting) for index, tensor in enumerate(inputs())]
            left, right = model(*fed)
            if right.requires_grad:
                (left.square().sum() + right.sum()).backward()
            results.append((left.requires_grad, right.requires_grad, grads(model), [it.grad for it in fed]))
        return results

    assert_alike(run, forked_pair())


def test_what_only_an_unused_output_needs_gets_no_gradient():
    module, twin = forked_pair()
    assert_alike(lambda model: model(*inputs())[0].square().sum().backward(), (module, twin))
    assert module.right.weight.grad is None


def test_inputs_and_outputs_may_be_strided_cast_and_changed_in_place(device):
    def run(model):
        x, gain = nn.Parameter(draw(5, 6, dtype=torch.float32)), draw(4, device=device).requires_grad_()
        fed = x.t() * 1 if model is module else x.t().to(device, torch.float64)
        left, right = model(fed, gain.expand(6, 4))
        if model is module:
            fed.zero_()
        (left.relu_().t()[1].sum() + right.sum()).backward()
        return x.grad, gain.grad

    module, twin = forked_pair(device)
    assert_alike(run, (module, twin))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_it_predicts(mode):
    def run(model):
        with mode():
            results = model(*inputs())
        assert not any(it.requires_grad for it in results)
        loss_of(model).backward()
        return results

    with mode():
        module = td.as_module(forked_net(), td.Scope(dtype=torch.float64))
    assert_alike(run, (module, forked_pair()[1]))


def test_under_autocast_it_keeps_its_dtype(device):
    def run(model):
        x, gain = inputs(device=device, dtype=torch.float32)
        with torch.autocast(device, torch.bfloat16):
            mixed = x.requires_grad_() @ draw(5, 5, device=device, dtype=torch.float32)
            with torch.autocast(device, torch.bfloat16, enabled=model is module):
                left, _ = model(mixed if model is module else mixed.float(), gain)
                left.square().sum().backward()
        return left, x.grad

    module, twin = forked_pair(device, torch.float32)
    assert assert_alike(run, (module, twin), atol=1e-4, rtol=1e-2)[0].dtype == torch.float32


def test_a_weight_that_changes_before_backward_is_an_error():
    for model in forked_pair():
        loss = loss_of(model)
        with torch.no_grad():
            model.left.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("way", ["update", "load_weights", "load_state_dict", "copy_from", "copy_to"])
def test_a_weight_that_the_scope_changes_before_backward_is_an_error(way, tmp_path):
    net = forked_net()
    scope, other = ready(net), ready(net)
    net.save_weights(other, tmp_path / "other.pt")
    change = {
        "update": td.Solver(net, scope, td.SGD(lr=0.1, weight_decay=0.5)).update,
        "load_weights": lambda: net.load_weights(scope, tmp_path / "other.pt"),
        "load_state_dict": lambda: net.load_state_dict(scope, net.state_dict(other)),
        "copy_from": lambda: scope.copy_from(other),
        "copy_to": lambda: td.as_module(net, other).copy_to(scope),
    }[way]
    module, converted = td.as_module(net, scope), td.as_module(net, scope).float()
    stale, unshared = loss_of(module), loss_of(converted)
    change()
    with pytest.raises(td.Error, match='changed the parameters of layer "trunk"'):
        stale.backward()
    unshared.backward()
    loss_of(module).backward()


def test_a_change_to_another_weight_of_the_scope_is_no_error():
    net = forked_net()
    scope = ready(net)
    left, right = (td.as_module(net, scope, name) for name in ("left", "right"))
    result, twin = left(*inputs()), forked_pair()[1]
    with torch.no_grad():
        right.right.weight.zero_()
    net.load_state_dict(scope, {"right.bias": torch.ones(2)}, strict=False)
    (result.sum() + twin(*inputs())[0].sum()).backward()
    assert_close(left.trunk.weight.grad, twin.trunk.weight.grad)


def test_double_backward_is_refused():
    module, (x, gain) = forked_pair()[0], inputs()
    with pytest.raises(td.Error, match="no double backward.*create_graph"):
        torch.autograd.grad(module(x.requires_grad_(), gain)[0].sum(), x, create_graph=True)


@pytest.mark.parametrize(
    "weights", [{"loss": 3}, {"loss": 0}, {"head": 1}, {"loss": -1, "h": 2}, {"h": 1}], ids=lambda it: "+".join(it)
)
def test_only_the_callers_gradient_flows_from_a_loss(weights):
    net, feeds = residual_net(), batch()
    module = td.as_module(net, scope := ready(net), ["loss", "head", "h"])
    params = leaves(net, scope)
    for results in (dict(zip(module.outputs, module(**feeds), strict=True)), residual_twin(params, **feeds)):
        sum(weight * results[name].square().sum() for name, weight in weights.items()).backward()
    assert_close(list(grads(module).values()), [leaf.grad for group in params.values() for leaf in group])


def test_loss_weights_count_for_nothing_also_in_a_loop():
    b = td.Builder("cell")
    h = b.add(TanH(), b.add(InnerProduct(num_output=2), b.input("x", (3, 2)), name="fc"), top="h", loss_weight=5)
    b.add(EuclideanLoss(), h, b.input("target", (3, 2)), name="loss", loss_weight=0.3)
    cell = b.build()
    for net, shape in ((cell, (3, 2)), (td.unroll(cell, outputs=["h"]), (4, 3, 2))):
        module, x, target = td.as_module(net, ready(net), ["h", "loss"]), draw(*shape), draw(*shape, seed=1)
        hidden = nn.functional.linear(x, module.fc.weight, module.fc.bias).tanh()
        for pair in zip(module(x, target), (hidden, (hidden - target).square().sum() / 6), strict=True):
            assert_close(*pair)
            assert_close(*(torch.autograd.grad(it.sum(), module.fc.weight, retain_graph=True) for it in pair))


def test_labels_and_accuracies_have_no_gradient():
    b = td.Builder.from_net(residual_net())
    b.add(Accuracy(), b["head"], b["label"], name="accuracy")
    x, label = batch()["x"], batch()["label"].double().requires_grad_()
    loss, accuracy = td.as_module(b.build(), td.Scope())(x, label)
    loss.backward()
    assert label.grad is None and not accuracy.requires_grad


@pytest.mark.parametrize("recompute", [False, True])
def test_an_unrolled_cell_in_a_torch_model(recompute, device):
    cell = td.cells.gru(3, 4)
    net = td.unroll(cell, td.cells.states(cell), ["h"], recompute=recompute)
    ours, theirs = td.as_module(net, ready(net, device), ["h", "h_final"]), nn.GRU(3, 4).to(device, torch.float64)
    embedding = nn.Embedding(7, 3).to(device, torch.float64)
    weight_x, bias_x, weight_h, bias_h = ours.parameters()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), (weight_x, weight_h, bias_x, bias_h), strict=True)))
    tokens, first = torch.randint(7, (9, 2), device=device), draw(2, 4, device=device).requires_grad_()

    def gradients(call, params):
        early, state = call(embedding(tokens[:4]), first)
        late, state = call(embedding(tokens[4:]), state)
        loss = early.sin().sum() + late.square().sum() + state.sum()
        return [torch.autograd.grad(loss, [embedding.weight, first, *params], retain_graph=True) for _ in range(2)]

    assert_close(
        gradients(ours, [weight_x, weight_h, bias_x, bias_h]),
        gradients(lambda x, state: theirs(x, state.view(1, 2, 4)), [*theirs.parameters()]),
    )
    assert_close(ours(embedding(tokens))[0], theirs(embedding(tokens))[0])


def test_caffes_lstm_goes_on_from_call_to_call():
    b = td.Builder()
    b.add(LSTM(num_output=4), b.input("x", (3, 2, 5)), b.input("cont", (3, 2)), name="lstm")
    module, twin = td.as_module(b.build(), td.Scope(dtype=torch.float64)), nn.LSTM(5, 4).double()
    assert list(module.state_dict()) == ["lstm.weight_x", "lstm.bias", "lstm.weight_h"]
    params = [module.lstm.weight_x, module.lstm.weight_h, module.lstm.bias]
    reordered = [it.unflatten(0, (4, 4))[[0, 1, 3, 2]].flatten(0, 1) for it in params]
    call = partial(
        torch.func.functional_call,
        twin,
        dict(zip(twin.state_dict(), [*reordered, torch.zeros(16).double()], strict=True)),
    )
    x = draw(6, 2, 5)
    early, state = call(x[:3])
    wanted = torch.cat([early, call((x[3:], tuple(it.detach() for it in state)))[0]])
    found = torch.cat([module(half, torch.ones(3, 2)) for half in x.chunk(2)])
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(it.square().sum(), params) for it in (found, wanted)))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_backbone_ends_at_an_inner_blob(memory_format, device):
    b = td.Builder()
    x = b.add(Convolution(num_output=4, kernel_size=3), b.input("data", (2, 3, 8, 8)), name="conv")
    x = b.add(Pooling(kernel_size=2, stride=2), b.add(ReLU(), x, top="conv"), name="pool")
    b.add(InnerProduct(num_output=9), x, name="classes")
    module = td.as_module(b.build(), td.Scope(device), ["pool"])
    twin = nn.Sequential()
    twin.conv, twin.rest = nn.Conv2d(3, 4, 3, device=device), nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    twin.load_state_dict(module.state_dict())

    def run(model):
        image = draw(2, 3, 8, 8, device=device, dtype=torch.float32).to(memory_format=memory_format).requires_grad_()
        with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
            result = model.to(memory_format=memory_format)(image)
        result.square().sum().backward()
        return result, image.grad

    assert_alike(run, (module, twin), atol=1e-3, rtol=1e-4)


class Cube(td.Layer):
    def forward(self, ctx, bottom):
        ctx.save(bottom)
        return bottom**3

    def backward(self, ctx, top_diff):
        return 3 * ctx.saved[0] ** 2 * top_diff


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "layer, function", [(TanH(), torch.tanh), (Cube(), lambda x: x**3)], ids=["replayed", "python"]
)
def test_dropout_follows_torchs_seed_so_checkpoints_work(layer, function, reentrant):
    b = td.Builder()
    b.add(Dropout(), b.add(layer, b.input("x", (8, 8))))
    module, x = td.as_module(b.build(), td.Scope(dtype=torch.float64)), draw(8, 8).requires_grad_()
    with torch.random.fork_rng():
        torch.manual_seed(1)
        first, second = module(x), module(x)
        torch.manual_seed(1)
        checkpoint(module, x, use_reentrant=reentrant).sum().backward()
    assert not torch.equal(first, second)
    assert_close(x.grad, torch.autograd.grad((function(x) * 2 * (first != 0)).sum(), x)[0])


def test_functional_call_and_parametrizations():
    def run(model):
        params = {name: (it.detach() * 2).float().requires_grad_() for name, it in model.named_parameters()}
        left, right = torch.func.functional_call(model, params, inputs(dtype=torch.float32))
        (left.sum() + right.sum()).backward()
        nn.utils.parametrizations.weight_norm(model.trunk)
        loss_of(model).backward()
        return left, [it.grad for it in params.values()]

    assert_alike(run, forked_pair())


@pytest.mark.skipif(not torch._dynamo.is_dynamo_supported(), reason="needs torch.compile")
def test_torch_compile_goes_around_it():
    def run(model):
        x, gain = inputs()
        torch.compile(lambda: model(2 * x, gain)[0].square().sum(), backend="eager")().backward()

    assert_alike(run, forked_pair())


def test_the_scopes_diffs_and_blobs_stay_as_they_were():
    net = residual_net()
    scope = ready(net)
    net.forward(scope, batch())
    net.backward(scope)

    def state():
        return [scope["h"].data.clone(), *(blob.diff.clone() for it in net.params(scope).values() for blob in it)]

    before, module = state(), td.as_module(net, scope)
    module(**batch(seed=1)).backward()
    module.zero_grad(set_to_none=False)
    assert_close(state(), before, atol=0, rtol=0)
    net.backward(scope)
    assert_close(state()[1:], [2 * diff for diff in before[1:]])


@pytest.mark.parametrize("backward", [True, False])
def test_memory_is_flat_without_the_collector(backward):
    module, kept = forked_pair()[0], []

    def iterate():
        loss = loss_of(module, size=512)
        if backward:
            module.zero_grad()
            loss.backward()
            kept.append(loss)  # as a careless log does: its graph stays, but not what that saved

    for _ in range(3):
        iterate()
    gc.disable()
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            for _ in range(50):
                iterate()
        weight = weakref.ref(module.trunk.weight)
        kept.clear()
        module = None
        assert weight() is None
    finally:
        gc.enable()
    assert sum(event.nbytes() for event in profile.profiler.kineto_results.events()) < 512 * 5 * 8


def small_module():
    return td.as_module(td.cells.rnn(3, 4), td.Scope())


@pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript, which forward mode uses too
def test_what_would_give_no_derivative_or_a_fixed_trace_is_refused():
    module, x, h = small_module(), torch.ones(2, 3), torch.ones(2, 4)
    with torch.autograd.forward_ad.dual_level():
        module(x, h)
        with pytest.raises(td.Error, match="forward-mode"):
            module(torch.autograd.forward_ad.make_dual(x, x), h)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        with pytest.raises(td.Error, match="export_onnx"):
            torch.jit.trace(module, (x, h))
    with pytest.raises(td.Error, match="vectorize"):
        torch.autograd.functional.jacobian(module, (x, h), vectorize=True)


def test_a_pruned_weight_trains():
    module, x, h = small_module(), torch.ones(2, 3), torch.zeros(2, 4)
    layer = prune.l1_unstructured(getattr(module, "rnn/x"), "weight", 0.5)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):
        module(x, h).sum().backward()
        optimizer.step()
    torch.testing.assert_close(module(x, h), torch.tanh(x @ (layer.weight_orig * layer.weight_mask).t() + layer.bias))
