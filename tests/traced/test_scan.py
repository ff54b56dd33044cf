import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from agreement import assert_same, assert_scan_agrees, close, gradients
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torch_cells import CELLS, Exponential, RungeKutta, loop

import torchdag as td
from torchdag.runtime.plan import plan


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def decay(x, h):
    h = (0.5 * h + x).tanh()
    return h * x, h


@pytest.mark.parametrize("name", CELLS)
def test_cells(name):
    cell = CELLS[name](6)
    for length, batch, ragged, reverse in (5, 3, False, False), (1, 1, False, True), (7, 4, True, True):
        xs = cell.frames(length, batch).requires_grad_()
        state = tree_map(lambda zeros: torch.rand_like(zeros).requires_grad_(), cell.start(batch))
        lengths = torch.randint(length + 1, (batch,)) if ragged else None
        assert_scan_agrees(cell, xs, state, [xs, *state, *cell.parameters()], lengths=lengths, reverse=reverse)


def test_closures_get_gradients_and_nothing_goes_stale():
    inner = RungeKutta(4)
    for inner.dt, sharpness in (0.1, 1.0), (0.1, 1.0), (0.3, 1.0), (0.3, 3.0):
        memory = leaf(2, 5, 4)

        def attend(x, h, memory=memory, sharpness=sharpness):
            weights = (sharpness * memory @ h[..., None]).softmax(1)
            y, (h,) = inner(x + (weights * memory).sum(1), (h,))
            return y, h

        assert_scan_agrees(attend, torch.randn(6, 2, 4), torch.ones(2, 4), [memory, *inner.parameters()])
        inner.field[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_as_a_list_and_padding_that_is_never_read(reverse):
    xs, h, lengths = leaf(4, 3, 2), leaf(3, 2), [4, 0, 2]
    wanted = loop(decay, xs, h, lengths=torch.tensor(lengths), reverse=reverse)
    assert_same(td.scan(decay, xs, h, lengths, reverse), wanted, [xs, h])


def test_nested_and_dict_states():
    def cell(x, state):
        a, (b, c) = x["first"] * state["a"], state["rest"]
        return {"y": a + b, "z": (c,)}, {"rest": (c.sin(), b + x["second"]), "a": a.tanh()}

    xs = {"first": leaf(4, 2, 3), "second": leaf(4, 2, 3)}
    state = first = {"a": leaf(2, 3), "rest": (leaf(2, 3), leaf(2, 3))}
    ys = []
    for t in range(4):
        y, state = cell({name: it[t] for name, it in xs.items()}, state)
        ys.append(y)
    wanted = tree_map(lambda *frames: torch.stack(frames), *ys), {name: state[name] for name in first}
    assert_same(td.scan(cell, xs, first), wanted, tree_leaves((xs, first)))


def test_dicts_at_any_depth_may_come_back_in_another_order():
    def cell(x, state):
        return x, ({"b": state[0]["b"] * 2, "a": state[0]["a"] + 1},)

    _, last = td.scan(cell, torch.ones(3, 1), ({"a": torch.zeros(1), "b": torch.ones(1)},))
    close(last, ({"a": torch.tensor([3.0]), "b": torch.tensor([8.0])},))
    with pytest.raises(td.Error, match="keys"):
        td.scan(lambda x, state: (x, {"other": state["a"]}), torch.ones(3, 1), {"a": torch.zeros(1)})


def test_steps_without_xs():
    h, linear = leaf(2, 3), nn.Linear(3, 3)

    def cell(_, h):
        return h.sum(1), linear(h).tanh()

    assert_same(td.scan(cell, None, h, steps=5), loop(cell, torch.zeros(5), h), [h, *linear.parameters()])


def test_no_state_and_no_y():
    xs = leaf(4, 2, 3)
    assert_same(td.scan(lambda x, _: (x.sin(), None), xs, None)[0], xs.sin(), [xs])
    ys, total = td.scan(lambda x, total: (None, total + x), xs, torch.zeros(2, 3))
    assert ys is None
    assert_same(total, xs.sum(0), [xs])


@pytest.mark.parametrize("steps", [3, 40])
def test_decoding_stops_each_row_and_keeps_tokens_as_integers(steps):
    following = nn.Embedding.from_pretrained(torch.eye(30).roll(1, 1))

    def cell(_, token):
        token = following(token).argmax(1)
        return token, token

    first = torch.tensor([1, 18, 10])
    tokens, last = td.scan(cell, None, first, steps=steps, until=lambda y, _: y == 20)
    wanted = first + torch.arange(1, steps + 1)[:, None]
    torch.testing.assert_close((tokens, last), (wanted * (wanted <= 20), wanted[-1].clamp(max=20)))


def test_gradients_through_until():
    xs, h = torch.rand(20, 3, 1, requires_grad=True), torch.zeros(3, 1, requires_grad=True)

    def cell(x, h):
        return h + x, h + x

    lengths = (xs.cumsum(0) <= 9).sum((0, 2)) + 1
    assert_same(td.scan(cell, xs, h, until=lambda y, _: y[:, 0] > 9), loop(cell, xs, h, lengths=lengths), [xs, h])


@pytest.mark.parametrize("options", [{}, {"lengths": [0, 0]}, {"until": lambda y, _: y[:, 0] > 0}])
def test_zero_frames(options):
    h = leaf(2, 3)
    ys, last = td.scan(decay, leaf(0, 2, 3), h, **options)
    assert ys.shape == (0, 2, 3)
    assert_same(last, h, [h])


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_torchs_own_cells(kind):
    cell, xs = getattr(nn, f"{kind}Cell")(3, 4), leaf(5, 2, 3)
    state = (leaf(2, 4), leaf(2, 4)) if kind == "LSTM" else leaf(2, 4)

    def wrapped(x, state):
        state = cell(x, state)
        return tree_leaves(state)[0], state

    assert_same(td.scan(cell, xs, state), loop(wrapped, xs, state), [xs, *tree_leaves(state), *cell.parameters()])


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x, h):
        h = self.norm(x + h).tanh()
        return h, h


def test_batch_norm_counts_each_frame_and_follows_the_mode():
    cell, xs, h = Normalized(), leaf(5, 4, 3), torch.zeros(4, 3)
    twin = copy.deepcopy(cell)
    for training in True, True, False:
        got, wanted = td.scan(cell.train(training), xs, h), loop(twin.train(training), xs, h)
        close(got, wanted)
        close(gradients(got, [xs, *cell.parameters()]), gradients(wanted, [xs, *twin.parameters()]))
        close(cell.state_dict(), twin.state_dict())


def test_a_scan_inside_a_cell():
    xs, h, weight = leaf(3, 4, 2, 5), leaf(2, 5), leaf(5)

    def outer(inner):
        def cell(words, h):
            ys, h = inner(lambda x, h: decay(x * weight, h), words, h)
            return ys.mean(0), h

        return cell

    assert_same(td.scan(outer(td.scan), xs, h), loop(outer(loop), xs, h), [xs, h, weight])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    cell = Exponential(3)
    with mode():
        xs, state = cell.frames(4, 2), cell.start(2)
        got = td.scan(cell, xs, state)
        close(got, loop(cell, xs, state))
    assert not got[0].requires_grad
    assert_scan_agrees(cell, cell.frames(4, 2), cell.start(2), [*cell.parameters()])


def test_float32():
    torch.set_default_dtype(torch.float32)
    cell = Exponential(8)
    xs, state = cell.frames(6, 3), cell.start(3)
    got, wanted = td.scan(cell, xs, state), loop(cell, xs, state)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(gradients(got, cell.parameters()), gradients(wanted, cell.parameters()))


def test_a_cell_may_write_into_its_arguments_and_return_them():
    def cell(x, state):
        h, before = state
        x = x.clone().mul_(2)
        return before, ((h * 1).add_(x).sin(), h)

    xs, h = leaf(4, 2, 3), leaf(2, 3)
    assert_scan_agrees(cell, xs, (h, h), [xs, h])
    with torch.no_grad():
        before = h.clone()
        close(td.scan(lambda x, h: (h.add_(x), h), xs, h)[0], xs.cumsum(0) + before)
        close(h, before)


def test_views_of_inputs_closed_over_and_results_changed_in_place():
    xs, h = leaf(2, 4, 3), leaf(3)

    def run(scan):
        ys, last = scan(lambda x, h: decay(x * xs[:, 0], h), xs.transpose(0, 1), h.expand(2, 3))
        return ys.mul_(2), last

    assert_same(run(td.scan), run(loop), [xs, h])


def test_dropout_draws_for_each_frame_and_call_and_follows_the_mode():
    dropout, xs = nn.Dropout(0.5), torch.ones(2, 2, 50, requires_grad=True)
    first, second = (td.scan(lambda x, h: (dropout(x), h), xs, None)[0] for _ in range(2))
    assert len({tuple(frame.flatten().tolist()) for frame in (*first, *second)}) == 4
    close(torch.autograd.grad(first.sum(), xs)[0], first)
    dropout.eval()
    close(td.scan(lambda x, h: (dropout(x), h), xs, None)[0], xs)


def test_a_cell_that_sets_attributes_which_it_never_reads():
    class Watched(nn.Module):
        def forward(self, x, h):
            self.seen = x + h
            return decay(x, self.seen)

    xs, h = leaf(4, 2, 3), leaf(2, 3)
    assert_scan_agrees(Watched(), xs, h, [xs, h])


def test_a_tensor_that_the_cell_changes_in_place_is_carried():
    xs, total = torch.randn(4, 2, 3), torch.zeros(2, 3)
    close(td.scan(lambda x, _: (total.add_(x).clone(), None), xs, None)[0], xs.cumsum(0))
    close(total, xs.sum(0))


def test_threads():
    def work(seed):
        for length in range(1, 6):
            xs, h = leaf(length, 2 + seed, 3), leaf(2 + seed, 3)
            assert_scan_agrees(decay, xs, h, [xs, h])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_two_calls_before_one_backward_and_two_backwards():
    first, second, h = leaf(4, 2, 3), leaf(4, 2, 3), leaf(2, 3)
    got, wanted = (scan(decay, second, scan(decay, first, h)[1])[0].sum() for scan in (td.scan, loop))
    wanted = torch.autograd.grad(wanted, [first, second, h])
    for _ in range(2):
        close(torch.autograd.grad(got, [first, second, h], retain_graph=True), wanted)


def test_a_new_length_or_batch_needs_no_new_plan(monkeypatch):
    cell, plans, optimize = Exponential(5), [], plan.optimize
    assert_scan_agrees(cell, cell.frames(6, 3), cell.start(3), [*cell.parameters()])
    monkeypatch.setattr(plan, "optimize", lambda *args: plans.append(optimize(*args)))
    for length, batch in (9, 3), (6, 4), (11, 7):
        assert_scan_agrees(cell, cell.frames(length, batch), cell.start(batch), [*cell.parameters()])
    assert not plans


class Counting(nn.Module):
    count = 0

    def forward(self, x, h):
        self.count += 1
        return x * self.count, h


class Remembering(nn.Module):
    def __init__(self, as_buffer=False):
        super().__init__()
        (self.register_buffer if as_buffer else self.__setattr__)("memory", torch.zeros(2, 3))

    def forward(self, x, h):
        self.memory = self.memory + x
        return self.memory, h


@pytest.mark.parametrize("make", [Counting, Remembering, lambda: Remembering(as_buffer=True)])
def test_a_cell_with_a_state_of_its_own_is_refused(make):
    for xs in torch.ones(4, 2, 3), torch.zeros(4, 2, 3), torch.arange(4.0).view(4, 1, 1).expand(4, 2, 3):
        with pytest.raises(td.Error, match="state of its own"):
            td.scan(make(), xs, torch.zeros(2, 3))
    cell = make()
    with pytest.raises(td.Error, match="state of its own"):
        td.from_torch(lambda xs: td.scan(cell, xs, xs[0]), torch.ones(4, 2, 3))


def test_a_cell_with_a_state_of_its_own_is_refused_after_one_that_computes_the_same():
    xs, h, memory = torch.ones(4, 2, 3), torch.zeros(2, 3), torch.zeros(2, 3)
    td.scan(lambda x, h: (memory + x, h), xs, h)
    with pytest.raises(td.Error, match="state of its own"):
        td.scan(Remembering(), xs, h)


XS, H = torch.ones(4, 2, 3).double(), torch.ones(2, 3).double()


@pytest.mark.parametrize(
    "arguments, words",
    [
        ((decay, nn.utils.rnn.pack_padded_sequence(XS, [4, 2]), H), "PackedSequence.*lengths=lengths"),
        ((decay, XS, H, torch.ones(4, 2, dtype=torch.bool)), r"mask.sum\(0\)"),
        ((decay, XS, H, [1, 2, 3]), "2 whole numbers"),
        ((decay, XS, H[None]), r"state\[0\]"),
        ((nn.LSTM(3, 3), XS, H), "nn.LSTMCell"),
        ((nn.LSTMCell(3, 3).double(), XS, None), "first state"),
        ((decay, None, H), "steps=n"),
        ((decay, (XS, XS[1:]), H), "same number of frames"),
        ((decay, XS, 0.0), "holds a float"),
        ((decay, XS, H[0]), "first state like"),
        ((lambda x, h: x + h, XS, H), "returns a pair"),
        ((lambda x, h: (x if x.sum() > 0 else -x, h), XS, H), r"test_scan.py, line \d+: .*torch.where"),
        ((lambda x, h: (x if h.sum() > 0 else -x, h), XS, H), r"test_scan.py, line \d+: .*torch.where"),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(td.Error, match=words):
        td.scan(*arguments)
