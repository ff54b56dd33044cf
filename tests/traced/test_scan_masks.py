"""In td.scan, a row that has ended reaches neither a result nor a gradient."""

import copy

import pytest
import torch
from agreement import assert_same, close
from torch import nn

import torchdag as td


def on_live_rows(cell, xs, h, lengths, reverse=False, until=None):
    """The reference, which never computes a row that has ended."""
    ys, ended = xs.new_zeros(len(xs), *h.shape), torch.zeros(len(h), dtype=torch.bool)
    for t in range(len(xs))[:: -1 if reverse else 1]:
        rows = ((t < torch.as_tensor(lengths)) & ~ended).nonzero().flatten()
        if len(rows):
            ys[t, rows], new = cell(xs[t, rows], h[rows])
            h = h.index_copy(0, rows, new)
            ended[rows] = until(ys[t, rows], new) if until else False
    return ys, h


def padded(lengths, frames=5, width=4):
    xs = torch.rand(frames, len(lengths), width) + 0.5
    xs[torch.arange(frames)[:, None] >= torch.tensor(lengths)] = torch.nan
    return xs.requires_grad_(), (torch.rand(len(lengths), width) + 0.5).requires_grad_()


class Singular(nn.Module):
    def __init__(self, mix=lambda x: x):
        super().__init__()
        self.linear, self.mix = nn.Linear(8, 4), mix

    def forward(self, x, h):
        h = self.mix(self.linear(torch.cat([x.log(), h.sqrt()], 1))).sigmoid()
        return h / x.norm(dim=1, keepdim=True), h


class Model(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, xs, h, lengths):
        return td.scan(self.cell, xs, h, lengths)[0]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [[5, 2, 4], [0, 5, 3, 1], [0, 0, 0], [3]], ids=str)
def test_singular_functions_and_nan_padding(lengths, reverse):
    cell, (xs, h) = Singular(), padded(lengths)
    wanted = on_live_rows(cell, xs, h, lengths, reverse)
    assert_same(td.scan(cell, xs, h, lengths, reverse), wanted, [xs, h, *cell.parameters()])


def test_inside_from_torch():
    model, lengths = Model(Singular()), torch.tensor([0, 5, 3])
    xs, h = padded(lengths.tolist())
    net, scope = td.from_torch(model, xs.detach(), h.detach(), lengths)
    ys = net.forward(scope, {"xs": xs.detach(), "h": h.detach(), "lengths": lengths})["output"]
    diffs = net.backward(scope, {"output": torch.ones_like(ys)}, wrt=["xs", "h"])
    wanted = on_live_rows(model.cell, xs, h, lengths)[0]
    close(ys, wanted)
    got = [diffs["xs"], diffs["h"], *(blob.diff for blobs in net.params(scope).values() for blob in blobs)]
    close(got, list(torch.autograd.grad(wanted.sum(), [xs, h, *model.parameters()])))


def test_a_state_that_until_has_stopped_is_not_computed_with():
    rate = torch.ones(1, requires_grad=True)

    def drain(x, level):
        return level.log() * rate, level - x * rate

    def is_empty(y, level):
        return level[:, 0] <= 0

    xs, level = torch.ones(40, 3, 1), torch.tensor([[2.0], [19.5], [33.0]], requires_grad=True)
    wanted = on_live_rows(drain, xs, level, [40] * 3, until=is_empty)
    assert_same(td.scan(drain, xs, level, until=is_empty), wanted, [level, rate])


def test_padding_of_indices_may_be_out_of_range():
    embed, tokens = nn.Embedding(5, 2), torch.tensor([[1, -100, 2], [3, 99, -100]])
    ys, _ = td.scan(lambda token, h: (embed(token), h), tokens, torch.zeros(3), [2, 0, 1])
    close(ys, embed(tokens.clamp(0, 4)) * torch.tensor([[1, 0, 1], [1, 0, 0]])[..., None])


def test_a_sequence_without_rows_is_shared():
    ys, last = td.scan(
        lambda x, h: (h, h + x[0] * x[1]), (torch.ones(3, 2), torch.tensor([1.0, 2, 4])), torch.zeros(2), [3, 2]
    )
    assert last.tolist() == [7, 3] and ys.tolist() == [[0, 0], [1, 1], [3, 0]]


MIXES = {
    "mean": lambda x: x - x.mean(0),
    "maximum": lambda x: x / (1 + x.abs().max()),
    "softmax": lambda x: x.softmax(0),
    "attention": lambda x: (x @ x.T).softmax(1) @ x,
    "roll": lambda x: x.roll(1, 0),
    "first row": lambda x: x + x[0],
    "cross entropy": lambda x: x + nn.functional.cross_entropy(x, x.argmin(1)),
    "layer norm": lambda x: nn.functional.layer_norm(x, x.shape),
    "padding": lambda x: x + nn.functional.pad(x, (0, 0, 1, 0))[:-1],
}


def written(x, *indices):
    result = torch.zeros(x.shape)
    result[indices] = x[indices]
    return result


def each_row(x):
    return torch.arange(x.shape[0])


# Each moves the rows, and keeps them apart.
MOVES = {
    "columns": lambda x: x[:, [1, 0, 3, 2]],
    "one of each row": lambda x: x[each_row(x), x.argmax(1)][:, None],
    "table": lambda x: torch.eye(4)[x.argmax(1)],
    "table by columns": lambda x: torch.eye(4)[:, x.argmax(1)].T,
    "indices apart": lambda x: x.T.reshape(2, 2, -1).transpose(1, 2)[[0, 1, 1, 0], :, [1, 1, 0, 0]].T,
    "written columns": lambda x: written(x, slice(None), [0, 2]),
    "one written in each row": lambda x: written(x, each_row(x), x.argmax(1)),
    "joined": lambda x: torch.cat([x, 2 * x]).tanh().chunk(2)[1],
    "repeated": lambda x: x.repeat(2, 1).tanh().chunk(2)[1],
}
MIXES |= {f"mean of {name}": lambda x, move=move: x + move(x).mean(0) for name, move in MOVES.items()}


@pytest.mark.parametrize("name", MOVES)
def test_rows_that_stay_apart_are_not_refused(name):
    model, lengths = Model(Singular(lambda x: x + MOVES[name](x))), torch.tensor([0, 5, 3, 4])
    xs, h = (tensor.detach() for tensor in padded(lengths.tolist()))
    net, scope = td.from_torch(model, xs, h, lengths)
    ys = net.predict(scope, {"xs": xs, "h": h, "lengths": lengths})["output"]
    close(ys, on_live_rows(model.cell, xs, h, lengths)[0])


@pytest.mark.parametrize("name", MIXES)
def test_a_cell_that_mixes_rows_gets_the_live_ones(name):
    cell, lengths, reverse = Singular(MIXES[name]), [0, 5, 3, 5], name == "mean"
    xs, h = padded(lengths)
    wanted = on_live_rows(cell, xs, h, lengths, reverse)
    assert_same(td.scan(cell, xs, h, lengths, reverse), wanted, [xs, h, *cell.parameters()])


def test_batch_norm_counts_the_live_rows():
    cell, lengths = Singular(nn.BatchNorm1d(4)), [5, 2, 5]
    twin, (xs, h) = copy.deepcopy(cell), padded(lengths)
    assert_same(td.scan(cell, xs, h, lengths), on_live_rows(twin, xs, h, lengths), [xs, h])
    close(cell.state_dict(), twin.state_dict())


def test_mixed_rows_with_until():
    def share(x, h):
        return h, h + x / h.sum()

    def is_full(y, h):
        return h[:, 0] > 3

    xs, h = torch.ones(9, 3, 1), torch.tensor([[2.9], [0.1], [2.0]], requires_grad=True)
    assert_same(td.scan(share, xs, h, until=is_full), on_live_rows(share, xs, h, [9] * 3, until=is_full), [h])


def test_mixed_rows_are_refused_where_the_live_ones_cannot_be_picked():
    (xs, h), context = padded([5, 1, 1]), torch.rand(3, 4)
    with pytest.raises(td.Error, match="needs all 3"):
        td.scan(Singular(lambda x: (x + context).softmax(0)), xs, h, [5, 1, 1])
    feeds = xs.detach(), h.detach(), torch.tensor([5, 1, 1])
    with pytest.raises(td.Error, match="mixes the rows"):
        net, scope = td.from_torch(Model(Singular(MIXES["mean"])), *feeds)
        net.predict(scope, dict(zip(net.inputs, feeds, strict=True)))
