import copy
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, assert_trains_alike, close, gradients
from torch import nn
from torch_cells import loop
from torch_models import MODELS, Policy

import torchdag as td


class Classifier(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(dropout))
        self.head, self.scale = nn.Linear(6, 3), nn.Parameter(torch.tensor(2.0))

    def forward(self, x, label):
        hidden = self.body(x)
        scores = self.head(hidden * hidden.sigmoid()) * self.scale
        return {"loss": F.cross_entropy(scores, label), "scores": scores}


def batch(n=5):
    return {"x": torch.randn(n, 4), "label": torch.randint(3, (n,))}


def traced(dropout=0.0):
    model = Classifier(dropout)
    return model, *td.from_torch(model, **batch())


def descend(model, *losses):
    sum(losses).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def update(net, scope):
    td.Solver(net, scope, td.SGD(lr=0.1)).update()


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    model = MODELS[name]()
    assert_trains_alike(model, [model.inputs(n) for n in (3, 6, 2)])


def test_adamw_as_in_torch():
    model, settings = Policy(), {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}
    net, scope = td.from_torch(model, *model.inputs(5))
    solver, optimizer = td.Solver(net, scope, td.AdamW(**settings)), torch.optim.AdamW(model.parameters(), **settings)
    for _ in range(10):
        solver.step(inputs := model.inputs(5))
        optimizer.zero_grad()
        model(*inputs)["loss"].backward()
        optimizer.step()
    close(net.state_dict(scope), dict(model.state_dict()))


@pytest.mark.parametrize("name", ["policy", "physics", "tagger"])
def test_training_needs_no_autograd(name, monkeypatch):
    class Rigged:
        def run_backward(self, *args, **kwargs):
            raise AssertionError("autograd ran")

    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", Rigged())
    with pytest.raises(AssertionError, match="autograd ran"):
        torch.ones((), requires_grad=True).backward()
    model = MODELS[name]()
    inputs = model.inputs(4)

    def objective(*inputs):
        result = model(*inputs)
        return result if isinstance(result, dict) else {"loss": result.square().mean()}

    solver = td.Solver(*td.from_torch(objective, *inputs), td.AdamW(lr=1e-3))
    losses = [solver.step(inputs)["loss"] for _ in range(5)]
    assert losses[-1] < losses[0]


def test_it_shows_the_models_names():
    _, net, scope = traced()
    assert (net.inputs, net.outputs) == (["x", "label"], ["loss", "scores"])
    assert "Split" in {layer.type for layer in net.layers}
    solver, feeds = td.Solver(net, scope, td.SGD(lr=0.1)), batch()
    profile = td.profile(lambda: solver.step(feeds), warmup=1, runs=1)
    for shown in str(net), str(profile):
        assert "body.0/addmm" in shown
        assert "head/addmm" in shown
    assert {"body.0", "body.1", "head"} <= net.params(scope).keys()


def test_it_draws():
    pytest.importorskip("graphviz")
    assert "body.0/addmm" in td.draw(traced()[1]).source


def test_the_model_is_left_unchanged():
    model, net, scope = traced()
    before = copy.deepcopy(model.state_dict())
    td.Solver(net, scope, td.SGD(lr=0.1)).step(batch())
    net.with_state(phase="test").predict(scope, batch())
    close(model.state_dict(), before)
    assert model.training
    assert all(it.requires_grad and it.grad is None for it in model.parameters())


def test_python_values_are_read_once():
    model, factor, x = nn.LeakyReLU(0.5), [2.0], -torch.ones(2)
    net, scope = td.from_torch(lambda x, shift: model(x) * factor[0] + shift, x, 10)
    model.negative_slope, factor[0] = 0.1, 3.0
    close(net.predict(scope, {"x": x.repeat(2, 1)})["output"], torch.full((2, 2), 9.0))


def test_scores_need_no_label():
    model, net, scope = traced()
    for n in 5, 7:
        feeds = batch(n)
        close(net.predict(scope, {"x": feeds["x"]}, outputs=["scores"])["scores"], model(**feeds)["scores"])
    close(net.state_dict(scope), dict(model.state_dict()))
    with pytest.raises(td.Error, match="label"):
        net.predict(scope, {"x": feeds["x"]})


def test_backward_from_scores_without_the_label():
    (model, net, scope), feeds, seed = traced(), batch(), torch.randn(5, 3)
    net.forward(scope, {"x": feeds["x"]}, outputs=["scores"])
    diff = net.backward(scope, {"scores": seed}, wrt=["x"])["x"]
    feeds["x"].requires_grad_()
    close(diff, torch.autograd.grad(model(**feeds)["scores"], feeds["x"], seed)[0])


def test_the_dag_executor_and_child_scopes():
    model, net, scope = traced()
    net, batches, children = net.with_state(executor="dag", workers=2), [batch(4), batch(6)], []
    for feeds in batches:
        children.append(scope.child())
        net.forward(children[-1], feeds)
    for child in children:
        net.backward(child)
    update(net, scope)
    descend(model, *(model(**feeds)["loss"] for feeds in batches))
    close(net.state_dict(scope), dict(model.state_dict()))


def test_as_module():
    (model, net, scope), feeds = traced(), batch()
    module, x = td.as_module(net, scope), feeds["x"].requires_grad_()
    for training in True, False:
        got, wanted = module.train(training)(**feeds), tuple(model.train(training)(**feeds).values())
        close(got, wanted)
        close(gradients(got, [x, *module.parameters()]), gradients(wanted, [x, *model.parameters()]))
    close(net.state_dict(scope), dict(model.state_dict()))


def test_two_ranks(tmp_path):
    worker = Path(__file__).with_name("two_ranks.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(worker.parents[2])}
    processes = [subprocess.Popen([sys.executable, worker, rank], cwd=tmp_path, env=env) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    alone = runpy.run_path(str(worker))["train"]()
    close([torch.load(tmp_path / f"{rank}.pt") for rank in "01"], [alone, alone])


@pytest.mark.parametrize("format", ["BINARYPROTO", "HDF5"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, format):
    first, second = (td.Solver(*traced(dropout=0.3)[1:], td.AdamW(lr=0.1)) for _ in range(2))
    first.step(batch())
    second.restore(first.snapshot(tmp_path / "run", format))
    feeds = batch()
    torch.testing.assert_close(first.step(feeds), second.step(feeds), rtol=0, atol=0)
    torch.testing.assert_close(*(it.net.state_dict(it.scope) for it in (first, second)), rtol=0, atol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copies_and_pickles(clone):
    solver, feeds = td.Solver(*traced(dropout=0.3)[1:], td.AdamW(lr=0.1)), batch()
    solver.step(feeds)
    other = clone(solver)
    close(other.step(feeds), solver.step(feeds))
    close(other.net.state_dict(other.scope), solver.net.state_dict(solver.scope))


def halved(x):
    return x / 2


def test_functions_pickle_by_name():
    net, scope = td.from_torch(halved, torch.ones(2))
    close(pickle.loads(pickle.dumps(net)).predict(scope, {"x": torch.ones(3)})["output"], torch.full((3,), 0.5))


@pytest.mark.parametrize("suffix", ["caffemodel", "h5", "safetensors", "pt"])
def test_weights_files(tmp_path, suffix):
    (_, net, scope), (model, other, other_scope) = traced(), traced()
    net.forward(scope, batch())
    net.save_weights(scope, path := tmp_path / f"weights.{suffix}")
    for target in other_scope, td.Scope(dtype=torch.float64):
        other.load_weights(target, path)
        close(other.state_dict(target), net.state_dict(scope))
    if suffix == "pt":
        model.load_state_dict(torch.load(path))
        close(dict(model.state_dict()), net.state_dict(scope))


def test_freezing():
    model, feeds = Classifier(), batch()
    model.head.bias.requires_grad_(False)
    net, scope = td.from_torch(model, **feeds)
    scope.freeze("body.0")
    model.body[0].requires_grad_(False)
    for _ in range(2):
        td.Solver(net, scope, td.SGD(lr=0.1)).step(feeds)
        model.zero_grad()
        descend(model, model(**feeds)["loss"])
        close(net.state_dict(scope), dict(model.state_dict()))
        scope.unfreeze("head")
        model.head.requires_grad_()


def test_prototxt_and_onnx_say_what_to_do(tmp_path):
    _, net, scope = traced()
    with pytest.raises(td.Error, match="save_weights"):
        net.save(tmp_path / "net.prototxt")
    pytest.importorskip("onnx")
    with pytest.raises(td.Error, match="torch.onnx.export"):
        td.export_onnx(net, scope, tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())


class Step(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.cell, self.reduction = nn.GRUCell(3, 4), reduction

    def forward(self, x, h, label):
        h = self.cell(x, h)
        return {"next": h, "y": h.sin(), "loss": F.cross_entropy(h, label, reduction=self.reduction)}


@pytest.mark.parametrize("mask, recompute", [(None, False), ("mask", False), (None, True)])
def test_unroll(mask, recompute):
    model, xs, labels = Step("none" if mask else "sum"), torch.randn(5, 2, 3), torch.randint(4, (5, 2))
    h, lengths = torch.randn(2, 4), torch.tensor([5, 3 if mask else 5])
    step, scope = td.from_torch(model, xs[0], h, labels[0])
    net = td.unroll(step, {"h": "next"}, ["y", "next_final"], mask=mask, recompute=recompute)
    live = torch.arange(5)[:, None] < lengths
    got = net.forward(scope, {"x": xs, "h": h, "label": labels} | ({"mask": live} if mask else {}))
    net.backward(scope)
    update(net, scope)
    hs, last = loop(lambda x, h: (model.cell(x, h),) * 2, xs, h, lengths=lengths)
    loss = F.cross_entropy(hs[live], labels[live], reduction="sum")
    close((got["y"], got["next_final"], net.loss(scope)), (hs.sin(), last, loss))
    descend(model, loss)
    close(net.state_dict(scope), dict(model.state_dict()))
    unlabelled = net.predict(scope, {"x": xs} | ({"mask": live} if mask else {}), outputs=["y"])
    close(unlabelled["y"], td.scan(model.cell, xs, h * 0, lengths)[0].sin())


def test_a_mask_refuses_a_loss_that_it_cannot_keep_padding_out_of():
    step, _ = td.from_torch(Step("mean"), torch.ones(2, 3), torch.ones(2, 4), torch.ones(2, dtype=torch.int64))
    with pytest.raises(td.Error, match='reduction="none"'):
        td.unroll(step, {"h": "next"}, mask="mask")


def test_code_that_asks_is_told_that_it_is_traced():
    def masked(x, mask):
        return x if not torch.compiler.is_compiling() and mask.all() else x * mask

    before, x, mask = torch.compiler.is_compiling, torch.ones(2), torch.tensor([True, False])
    net, scope = td.from_torch(masked, x, mask | True)
    close(net.predict(scope, {"x": x, "mask": mask})["output"], x * mask)
    assert torch.compiler.is_compiling is before


@pytest.mark.parametrize("share", [False, True])
def test_embed(share):
    first, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    second = first if share else copy.deepcopy(first)
    inner, scope = td.from_torch(first, x)
    b = td.Builder("outer")
    hidden = b.embed(inner, {"input": b.input("x", (2, 3))})["output"]
    result = b.embed(inner, {"input": hidden}, **({"share": True} if share else {"prefix": "second."}))["output"]
    b.apply(torch.sum, result, name="total", loss_weight=1)
    net = b.build()
    td.Solver(net, scope, td.SGD(lr=0.1)).step([x])
    descend(nn.ModuleList([first, second]), second(first(x)).sum())
    close(net.state_dict(scope), dict(first.state_dict()) | ({} if share else second.state_dict(prefix="second.")))


def test_an_output_may_have_an_inputs_name_or_be_an_input():
    x = torch.randn(3, requires_grad=True)
    net, scope = td.from_torch(lambda x: {"x": x * 2, "same": x, "again": x}, x)
    module = td.as_module(net, scope, ["x", "same", "again"])
    assert_same(module(x), (x * 2, x, x), [x])


def test_decoding_inside_a_model():
    following = nn.Embedding.from_pretrained(torch.eye(9).roll(1, 1))

    def decode(first):
        return td.scan(lambda _, it: (following(it).argmax(1),) * 2, None, first, steps=4, until=lambda y, _: y == 5)

    net, scope = td.from_torch(decode, torch.tensor([1, 2]))
    first = torch.tensor([3, 0, 4])
    torch.testing.assert_close(tuple(net.predict(scope, {"first": first}).values()), decode(first))


def test_blobs_stay_readable_and_a_refused_shape_leaves_the_net_working():
    (model, net, scope), feeds = traced(), batch()
    with pytest.raises(td.Error, match=r"test_from_torch.py, line \d+"):
        net.forward(scope, feeds | {"x": torch.ones(5, 7)})
    net.forward(scope, feeds)
    net.backward(scope)
    close(scope["scores"].data, model(**feeds)["scores"])


def test_a_result_that_the_code_computes_another_from_is_no_way_in():
    (_, net, scope), feeds = traced(), batch()
    with pytest.raises(td.Error, match="no effect"):
        net.forward(scope, feeds | {"scores": torch.zeros(5, 3)})
    with pytest.raises(td.Error, match="have that code return it"):
        net.forward(scope, feeds, ["head/addmm"])
    net.forward(scope, feeds)
    with pytest.raises(td.Error, match='"loss" from "scores"'):
        net.backward(scope, wrt=["scores"])
    net.backward(scope)
    with pytest.raises(td.Error, match='"loss" from "scores"'):
        scope["scores"].diff  # noqa: B018


def test_labels_may_be_floats_but_never_lose_a_fraction():
    (model, net, scope), feeds = traced(), batch()
    close(net.predict(scope, feeds | {"label": feeds["label"].float()}), model(**feeds))
    with pytest.raises(td.Error, match="floating-point example"):
        net.predict(scope, feeds | {"label": torch.full((5,), 0.5)})


def test_a_left_out_input_whose_shape_the_code_reads():
    net, scope = td.from_torch(lambda x, y: {"a": x / y.shape[1], "b": x + y.sum()}, torch.ones(3, 2), torch.ones(3, 5))
    close(net.predict(scope, {"x": torch.ones(4, 2), "y": torch.ones(4, 8)}, ["a"])["a"], torch.full((4, 2), 1 / 8))
    with pytest.raises(td.Error, match="feed"):
        net.predict(scope, {"x": torch.ones(4, 2)}, ["a"])


def test_a_tensor_that_is_an_argument_twice_and_writes_into_arguments():
    def bumped(a, b):
        return a.add_(1) * b

    x = torch.ones(2)
    net, scope = td.from_torch(bumped, x, x)
    close(net.predict(scope, {"a": x, "b": 3 * x})["output"], torch.full((2,), 6.0))
    close(x, torch.ones(2))


def test_a_model_in_eval_mode_and_a_part_that_stays_there():
    model, feeds = Classifier(), batch()
    net, scope = td.from_torch(model.eval(), **feeds)
    assert net.phase == "test"
    close(net.with_state(phase="train").predict(scope, feeds), model.train()(**feeds))
    model.body[1].eval()
    net, scope = td.from_torch(model, **feeds)
    close(net.predict(scope, feeds), model(**feeds))


def test_a_teacher_in_eval_mode_leaves_the_phase_to_its_student():
    fixed, student, x = nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3), torch.randn(4, 3)
    net, scope = td.from_torch(lambda x: fixed(x) - student(x), x)
    close(net.predict(scope, {"x": x})["output"], fixed(x) - student(x))
    close(net.with_state(phase="test").predict(scope, {"x": x})["output"], fixed(x) - student.eval()(x))


def test_a_cache_that_forward_fills_and_a_parametrized_weight():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.table = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), None

        def forward(self, x):
            if self.table is None or len(self.table) < len(x):
                self.table = torch.arange(len(x))[:, None].sin()
            return self.linear(x) + self.table[: len(x)]

    assert_trains_alike(Cached(), [(torch.randn(n, 3),) for n in (2, 5, 3)])


def test_another_dtype():
    (model, net, scope), feeds = traced(), batch()
    got = net.predict(scope.copy(dtype=torch.float32), feeds)
    torch.testing.assert_close(got, model.float()(feeds["x"].float(), feeds["label"]))


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda x: x if x.sum() > 0 else -x, "torch.where"),
        (lambda x: x * x.max().item(), "torch.where"),
        (lambda x: torch.from_numpy(x.numpy()), "torch.where"),
        (lambda x: x[x > 0], "torch.where"),
        (lambda x: x.nonzero(), "torch.where"),
        (lambda x: torch.fft.fft(x).real, "complex"),
        (lambda x: x.sum().backward(), "Return the loss"),
        (lambda x: x @ torch.ones(4, 4), "RuntimeError"),
        (lambda x: nn.utils.rnn.pack_padded_sequence(x, [2, 1, 1]).data, "lengths=lengths"),
    ],
)
def test_refusals_name_the_file_and_line(function, words):
    with pytest.raises(td.Error, match=f"test_from_torch.py, line {function.__code__.co_firstlineno}: .*{words}"):
        td.from_torch(function, torch.randn(2, 3))
