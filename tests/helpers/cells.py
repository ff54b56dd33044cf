"""Step nets, each with a twin in plain torch, and the three ways to run one over a sequence."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

import torchdag as td
from torchdag.layers import (
    Add,
    Concat,
    Eltwise,
    Embed,
    EuclideanLoss,
    InnerProduct,
    MatMul,
    Reshape,
    Softmax,
    SoftmaxWithLoss,
    TanH,
)

N, X, H = 3, 5, 4


class Cell(NamedTuple):
    net: td.Net
    twin: object  # (params, blobs) -> blobs, with the weighted sum of the losses as "total"
    states: dict
    outputs: tuple = ("h",)
    static: tuple = ()


def linear(params, name, x):
    return F.linear(x, *params[name])


def lstm_gates(gates, c_prev):
    i, f, o, g = gates.chunk(4, 1)
    return o.sigmoid(), f.sigmoid() * c_prev + i.sigmoid() * g.tanh()


def rnn(name="rnn", inputs=X):
    def twin(p, b):
        return {"h": torch.tanh(linear(p, f"{name}/x", b["x"]) + linear(p, f"{name}/h", b["h_prev"]))}

    return Cell(td.cells.rnn(inputs, H, batch=N, name=name), twin, {"h_prev": "h"})


def lstm(name="lstm", inputs=X):
    def twin(p, b):
        o, c = lstm_gates(linear(p, f"{name}/x", b["x"]) + linear(p, f"{name}/h", b["h_prev"]), b["c_prev"])
        return {"h": o * c.tanh(), "c": c}

    return Cell(td.cells.lstm(inputs, H, batch=N, name=name), twin, {"h_prev": "h", "c_prev": "c"})


def gru(name="gru", inputs=X):
    def twin(p, b):
        (w_x, b_x), (w_h, b_h) = p[f"{name}/x"], p[f"{name}/h"]
        return {"h": torch.gru_cell(b["x"], b["h_prev"], w_x, w_h, b_x, b_h)}

    return Cell(td.cells.gru(inputs, H, batch=N, name=name), twin, {"h_prev": "h"})


def layer_norm_lstm():
    def twin(p, b):
        def norm(name, x):
            return F.layer_norm(x, x.shape[1:], *p[f"lnlstm/{name}_norm"])

        gates = norm("x", linear(p, "lnlstm/x", b["x"])) + norm("h", linear(p, "lnlstm/h", b["h_prev"]))
        o, c = lstm_gates(gates, b["c_prev"])
        return {"h": o * norm("c", c).tanh(), "c": c}

    return Cell(td.cells.layer_norm_lstm(X, H, batch=N), twin, {"h_prev": "h", "c_prev": "c"})


def language_model():
    """Indices in, and two losses inside the step."""
    b = td.Builder("lm")
    word, label, target = b.input("word", (N,)), b.input("label", (N,)), b.input("target", (N, H))
    both = b.add(Concat(), b.add(Embed(input_dim=3, num_output=X), word, name="embed"), b.input("h_prev", (N, H)))
    h = b.add(TanH(), b.add(InnerProduct(num_output=H), both, name="mix"), top="h")
    scores = b.add(InnerProduct(num_output=3), h, name="scores")
    b.add(SoftmaxWithLoss(), scores, label, name="loss")
    b.add(EuclideanLoss(), h, target, name="distance", loss_weight=0.5)

    def twin(p, b):
        embedded = p["embed"][0][b["word"]] + p["embed"][1]
        h = torch.tanh(linear(p, "mix", torch.cat([embedded, b["h_prev"]], 1)))
        scores = linear(p, "scores", h)
        rows = F.cross_entropy(scores, b["label"], reduction="none") + 0.25 * (h - b["target"]).square().sum(1)
        return {"h": h, "scores": scores, "total": rows / len(h)}

    return Cell(b.build(), twin, {"h_prev": "h"}, ("h", "scores"))


def attention():
    """Static inputs: one that is projected, and one that every frame attends to."""
    b = td.Builder("attention")
    x, h_prev = b.input("x", (N, X)), b.input("h_prev", (N, H))
    memory, context = b.input("memory", (N, 6, H)), b.input("context", (N, 2))
    weights = b.add(Softmax(axis=2), b.add(MatMul(transpose_b=True), b.add(Reshape(shape=(0, 1, H)), h_prev), memory))
    read = b.add(Reshape(shape=(0, H)), b.add(MatMul(), weights, memory))
    parts = b.add(InnerProduct(num_output=H), x, name="in"), b.add(InnerProduct(num_output=H), context, name="fixed")
    b.add(TanH(), b.add(Add(), read, *parts), top="h")

    def twin(p, b):
        weights = torch.einsum("nh,nsh->ns", b["h_prev"], b["memory"]).softmax(1)
        read = torch.einsum("ns,nsh->nh", weights, b["memory"])
        return {"h": torch.tanh(read + linear(p, "in", b["x"]) + linear(p, "fixed", b["context"]))}

    return Cell(b.build(), twin, {"h_prev": "h"}, static=("memory", "context"))


def delay_line():
    """One state is another's earlier value, and an output is an input."""
    b = td.Builder("delay")
    x, last, before = b.input("x", (N, H)), b.input("last", (N, H)), b.input("before", (N, H))
    b.add(TanH(), b.add(Eltwise(), x, last, b.add(InnerProduct(num_output=H), before, name="back")), top="h")

    def twin(p, b):
        return {**b, "h": torch.tanh(b["x"] + b["last"] + linear(p, "back", b["before"]))}

    return Cell(b.build(), twin, {"last": "h", "before": "last"}, ("h", "before"))


CELLS = {make.__name__: make for make in (rnn, lstm, gru, layer_norm_lstm, language_model, attention, delay_line)}


def feeds_for(cell, frames, rows=N, seed=0):
    generator = torch.Generator().manual_seed(seed)
    feeds = {}
    for name in cell.net.inputs:
        shape = (frames,) * (name not in (*cell.states, *cell.static)) + (rows, *cell.net.shapes[name][1:])
        if name in ("word", "label"):
            feeds[name] = torch.randint(3, shape, generator=generator)
        else:
            feeds[name] = torch.randn(shape, dtype=torch.float64, generator=generator)
    return feeds


def torch_loop(cell, params, feeds, reverse=False, reset=None, mask=None):
    """The stacked outputs, the last states and the loss."""
    fixed = {name: feeds[name] for name in cell.static}
    states = {name: feeds[name] for name in cell.states}
    sequences = {name: value for name, value in feeds.items() if name not in (*fixed, *states)}
    count = len(next(iter(sequences.values())))
    stacks, loss = {name: [None] * count for name in cell.outputs}, torch.zeros((), dtype=torch.float64)
    for t in range(count)[:: -1 if reverse else 1]:
        if reset is not None:
            states = {name: state * (1 - reset[t, :, None]) for name, state in states.items()}
        blobs = cell.twin(params, {**fixed, **states, **{name: value[t] for name, value in sequences.items()}})
        valid = torch.ones(len(blobs["h"]), 1) if mask is None else mask[t, :, None]
        states = {name: valid * blobs[later] + (1 - valid) * states[name] for name, later in cell.states.items()}
        held = {later: states[name] for name, later in cell.states.items()}
        for name in cell.outputs:
            stacks[name][t] = held.get(name, valid * blobs[name])
        loss = loss + (blobs.get("total", 0) * valid[:, 0]).sum()
    finals = {f"{later}_final": states[name] for name, later in cell.states.items()}
    return {name: torch.stack(frames) for name, frames in stacks.items()} | finals, loss


def by_hand(cell, scope, feeds, seeds, wrt):
    """Forward and backward over fresh child scopes: the outputs, the loss and the inputs' diffs."""
    net, later = cell.net, list(cell.states.values())
    sequences = [name for name in feeds if name not in (*cell.states, *cell.static)]
    steps = [scope.child() for _ in feeds[sequences[0]]]
    blobs, frames = dict(feeds), []
    for t, step in enumerate(steps):
        blobs |= {name: feeds[name][t] for name in sequences}
        frames.append(net.forward(step, blobs, outputs={*net.outputs, *cell.outputs, *later}))
        blobs |= {name: frames[-1][source] for name, source in cell.states.items()}
    carried = {source: seeds[f"{source}_final"] for source in later}
    diffs = []
    for t, step in reversed(list(enumerate(steps))):
        given = {name: seeds[name][t] + carried.pop(name, 0) for name in cell.outputs}
        diffs.insert(0, net.backward(step, given | carried, wrt=wrt))
        carried = {source: diffs[0][name].cpu() for name, source in cell.states.items()}
    values = {name: torch.stack([frame[name] for frame in frames]) for name in cell.outputs}
    values |= {f"{source}_final": frames[-1][source] for source in later}
    stacked = {name: torch.stack([diff[name] for diff in diffs]) for name in wrt}
    totals = {name: stacked[name].sum(0) for name in cell.static} | {name: stacked[name][0] for name in cell.states}
    return values, sum(net.loss(step) for step in steps), stacked | totals
