import pytest
import torch
from cells import CELLS, H, N, X, by_hand, feeds_for, gru, language_model, lstm, rnn, torch_loop
from nets import assert_diffs_match, leaves, ready

import torchdag as td
from torchdag.layers import LSTM, RNN, BatchNorm, Concat, Dropout, Eltwise, EuclideanLoss, InnerProduct, TanH


def unrolled(cell, **options):
    return td.unroll(cell.net, cell.states, cell.outputs, cell.static, **options)


def close(got, wanted):
    torch.testing.assert_close(got, wanted, check_device=False)


def reference(cell, net, scope, feeds, **options):
    """Autograd's values, loss and input diffs for random seeds. It leaves the parameters' grads in the last result."""
    params = leaves(net, scope)
    inputs = {name: value.clone().requires_grad_(value.is_floating_point()) for name, value in feeds.items()}
    values, loss = torch_loop(cell, params, inputs, **options)
    seeds = {name: torch.randn_like(value) for name, value in values.items()}
    (loss + sum((values[name] * seeds[name]).sum() for name in seeds)).backward()
    return values, loss, {name: leaf.grad for name, leaf in inputs.items() if leaf.requires_grad}, seeds, params


def check(cell, net, scope, feeds, flags=None, **options):
    values, loss, diffs, seeds, params = reference(cell, net, scope, feeds, **options, **(flags or {}))
    feeds = feeds | (flags or {})
    close(net.predict(scope, feeds, outputs=values), values)
    close(net.forward(scope, feeds, outputs=values), values)
    close(net.loss(scope), loss)
    net.zero_diffs(scope)
    close(net.backward(scope, seeds, wrt=diffs), diffs)
    assert_diffs_match(net, scope, params)


@pytest.mark.parametrize("frames", [1, 2, 7])
@pytest.mark.parametrize("name", CELLS)
def test_the_loop_by_hand_equals_autograd(name, frames, device):
    cell = CELLS[name]()
    scope, feeds = ready(cell.net, device), feeds_for(cell, frames)
    values, loss, diffs, seeds, params = reference(cell, cell.net, scope, feeds)
    close(by_hand(cell, scope, feeds, seeds, list(diffs)), (values, loss, diffs))
    assert_diffs_match(cell.net, scope, params)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"recompute": True}, {"reverse": True, "recompute": True}])
@pytest.mark.parametrize("name", CELLS)
def test_unroll_equals_autograd_for_any_length_and_batch(name, options, device):
    cell = CELLS[name]()
    net = unrolled(cell, **options)
    scope = ready(net, device)
    for frames, rows in [(1, N), (7, N), (2, 1), (70, 2)]:
        check(cell, net, scope, feeds_for(cell, frames, rows), reverse=options.get("reverse", False))


@pytest.mark.parametrize(
    "options", [*({"disable": name} for name in td.Net.OPTIMIZATIONS), {"executor": "dag"}], ids=str
)
@pytest.mark.parametrize("name", ["layer_norm_lstm", "language_model", "attention", "delay_line"])
def test_no_pass_or_executor_changes_a_loop(name, options):
    cell = CELLS[name]()
    net = unrolled(cell, recompute=name == "attention").with_state(**options)
    check(cell, net, ready(net), feeds_for(cell, 35))


@pytest.mark.parametrize("flags", [["reset"], ["mask"], ["reset", "mask"]], ids="+".join)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["lstm", "language_model", "attention", "delay_line"])
def test_reset_and_mask(name, reverse, flags, device):
    cell, generator = CELLS[name](), torch.Generator().manual_seed(1)
    net = unrolled(cell, reverse=reverse, **{flag: flag for flag in flags})
    values = {flag: torch.randint(2, (6, N), generator=generator).double() for flag in flags}
    check(cell, net, ready(net, device), feeds_for(cell, 6), values, reverse=reverse)


def test_under_a_mask_totals_may_only_be_added():
    def masked(layer):
        b = td.Builder()
        totals = [b.add(td.layers.Reduction(operation="SUMSQ"), b.input(name, (2, 1))) for name in "xy"]
        b.add(layer, *totals, name="loss", loss_weight=1)
        return td.unroll(b.build(), mask="valid")

    feeds = {"x": torch.ones(3, 2, 1), "y": torch.full((3, 2, 1), 2), "valid": torch.eye(3, 2)}
    assert masked(td.layers.Eltwise()).predict(td.Scope(), feeds)["loss"] == 10
    with pytest.raises(td.Error, match='"loss".*after the batch is reduced'):
        masked(td.layers.Eltwise(operation="PROD"))


def test_padding_may_hold_anything():
    cell = language_model()
    net = unrolled(cell, mask="valid")
    scope, feeds = ready(net), feeds_for(cell, 5)
    feeds["valid"] = torch.arange(5)[:, None] < torch.tensor([5, 2, 0])

    def run():
        net.zero_diffs(scope)
        out = net.forward(scope, feeds)
        net.backward(scope)
        return out, [blob.diff.clone() for blobs in net.params(scope).values() for blob in blobs]

    clean = run()
    for name, junk in [("word", -1), ("label", 99), ("target", torch.nan)]:
        feeds[name][~feeds["valid"]] = junk
    close(run(), clean)


def test_states_start_as_zeros_and_carry_over_between_calls():
    cell = lstm()
    net = unrolled(cell)
    scope, x = ready(net), feeds_for(cell, 9, rows=2)["x"]
    assert (net.inputs, net.outputs) == (["x", "h_prev", "c_prev"], ["h"])
    zeros = torch.zeros(2, H, dtype=torch.float64)
    wanted, _ = torch_loop(cell, leaves(net, scope), {"x": x, "h_prev": zeros, "c_prev": zeros})
    first = net.forward(scope, {"x": x[:4]})["h"]
    rest = net.predict(scope, {"x": x[4:], "h_prev": scope["h_final"].data, "c_prev": scope["c_final"].data})["h"]
    close(torch.cat([first, rest]), wanted["h"])
    assert net.backward(scope, {"h": first}, wrt="c_prev")["c_prev"].abs().min() > 0


def test_no_frames_leave_the_states_as_they_were():
    cell = language_model()
    net = unrolled(cell)
    scope, feeds = ready(net), feeds_for(cell, 0)
    out = net.forward(scope, feeds, outputs=["h", "h_final", "loss"])
    assert out["h"].shape == (0, N, H) and out["loss"] == 0
    close(out["h_final"], feeds["h_prev"])
    close(net.backward(scope, {"h_final": feeds["h_prev"]}, wrt="h_prev")["h_prev"], feeds["h_prev"])


def test_labels_are_needed_only_for_the_losses():
    cell = language_model()
    net = unrolled(cell)
    scope, feeds = ready(net), feeds_for(cell, 4)
    inputs = {name: feeds[name] for name in ("word", "h_prev")}
    close(net.predict(scope, inputs, outputs="scores"), net.predict(scope, feeds, outputs="scores"))
    with pytest.raises(td.Error, match=r"label.*not fed"):
        net.predict(scope, inputs)


def test_a_solver_step_equals_the_loop_by_hand_and_update(device):
    cell = language_model()
    net, feeds = unrolled(cell), feeds_for(cell, 5)
    solvers = [td.Solver(each, td.Scope(device, torch.float64), td.Adam(0.01)) for each in (net, cell.net)]
    seeds = {"h": torch.zeros(5, N, H), "scores": torch.zeros(5, N, 3), "h_final": torch.zeros(N, H)}
    for _ in range(3):
        out = solvers[0].step(feeds, outputs=["h_final"])
        values, loss, _ = by_hand(cell, solvers[1].scope, feeds, seeds, ["h_prev"])
        solvers[1].update()
        close((out["h_final"], net.loss(solvers[0].scope)), (values["h_final"], loss))


def test_it_saves_as_prototxt_with_its_weights(tmp_path):
    cell = language_model()
    net = unrolled(cell, mask="valid", reverse=True)
    scope, other = ready(net), td.Scope(dtype=torch.float64)
    net.save(tmp_path / "net.prototxt")
    net.save_weights(scope, tmp_path / "net.caffemodel")
    loaded = td.Net.load(tmp_path / "net.prototxt")
    loaded.load_weights(other, tmp_path / "net.caffemodel")
    feeds = feeds_for(cell, 3) | {"valid": torch.eye(3)}
    close(loaded.predict(other, feeds), net.predict(scope, feeds))
    assert loaded.to_prototxt() == net.to_prototxt()
    assert cell.net.load_weights(td.Scope(), tmp_path / "net.caffemodel") == []


@pytest.mark.parametrize("share", [False, True])
def test_a_bidirectional_layer_under_another(share, device):
    lower, upper = lstm(), gru(inputs=2 * H)
    b = td.Builder("stack")
    x = b.input("x", (1, N, X))
    ahead = b.embed(unrolled(lower), {"x": x}, name="ahead")
    back = b.embed(unrolled(lower, reverse=True), {"x": x}, prefix="" if share else "back/", share=share)
    both = b.add(Concat(axis=2), ahead["h"], back["h"])
    top = b.embed(unrolled(upper), {"x": both, "h_prev": back["c_final"]})["h"]
    b.add(EuclideanLoss(), top, b.input("target", top.shape), name="loss")
    net = td.Net.parse(b.build().to_prototxt())
    scope = ready(net, device)
    feeds = {"x": feeds_for(lower, 6)["x"], "target": torch.ones(6, N, H), "ahead/c_prev": torch.ones(N, H)}

    params, x = leaves(net, scope), feeds["x"].clone().requires_grad_()
    zeros = torch.zeros(N, H, dtype=torch.float64)
    first, _ = torch_loop(lower, params, {"x": x, "h_prev": zeros, "c_prev": zeros + 1})
    twin = lower if share else lstm("back/lstm")
    second, _ = torch_loop(twin, params, {"x": x, "h_prev": zeros, "c_prev": zeros}, reverse=True)
    third, _ = torch_loop(upper, params, {"x": torch.cat([first["h"], second["h"]], 2), "h_prev": second["c_final"]})
    loss = (third["h"] - 1).square().sum() / 12
    loss.backward()
    close(net.forward(scope, feeds), {"loss": loss})
    close(net.backward(scope, wrt="x")["x"], x.grad)
    assert_diffs_match(net, scope, params)


def test_two_cells_in_one_step_equal_two_loops():
    lower, upper = lstm(), rnn(inputs=H)
    b = td.Builder("two")
    first = b.embed(lower.net, {"x": b.input("x", (N, X))}, name="one")
    b.embed(upper.net, {"x": first["h"]}, name="two")
    step = b.build()
    net = td.unroll(step, td.cells.states(step), "two/h")
    scope, x = ready(net), feeds_for(lower, 6)["x"]
    params, zeros = leaves(net, scope), torch.zeros(N, H, dtype=torch.float64)
    middle = torch_loop(lower, params, {"x": x, "h_prev": zeros, "c_prev": zeros})[0]["h"]
    wanted = torch_loop(upper, params, {"x": middle, "h_prev": zeros})[0]["h"]
    wanted.square().sum().backward()
    close(net.forward(scope, {"x": x})["two/h"], wanted)
    net.backward(scope, {"two/h": 2 * wanted})
    assert_diffs_match(net, scope, params)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_loop_inside_a_loop_equals_one_long_loop(recompute):
    cell = lstm()
    inner = unrolled(cell)
    net = td.unroll(inner, {"h_prev": "h_final", "c_prev": "c_final"}, "h", recompute=recompute)
    scope, feeds = ready(net), feeds_for(cell, 15)
    values, _, diffs, seeds, params = reference(cell, net, scope, feeds)
    wanted = ["h", "h_final_final", "c_final_final"]
    out = net.forward(scope, feeds | {"x": feeds["x"].unflatten(0, (5, 3))}, outputs=wanted)
    close(out["h"].flatten(0, 1), values["h"])
    given = dict(zip(wanted, [seeds["h"].unflatten(0, (5, 3)), seeds["h_final"], seeds["c_final"]], strict=True))
    close(net.backward(scope, given, wrt="x")["x"].flatten(0, 1), diffs["x"])
    assert_diffs_match(net, scope, params)


class Cube(td.Layer):
    """It runs in Python."""

    def forward(self, ctx, x):
        ctx.save(x)
        return x**3

    def backward(self, ctx, diff):
        return 3 * diff * ctx.saved[0] ** 2


def noisy_step():
    b = td.Builder("noisy")
    x = b.add(Dropout(), b.input("x", (8, H)), name="dropped")
    mixed = b.add(BatchNorm(), b.add(InnerProduct(num_output=H), b.input("h_prev", (8, H)), name="fc"), name="norm")
    b.add(Cube(), b.add(TanH(), b.add(Eltwise(), x, mixed)), top="h")
    return b.build()


def test_dropout_statistics_and_python_layers_in_a_step():
    def run(**options):
        net = td.unroll(noisy_step(), {"h_prev": "h"}, ["h", "dropped"], **options)
        scope = ready(net)
        out = net.forward(scope, {"x": torch.ones(7, 8, H), "h_prev": torch.eye(8, H)})
        diffs = net.backward(scope, {"h": torch.ones(7, 8, H)}, wrt="x")
        return out, diffs, [(blob.data, blob.diff) for blobs in net.params(scope).values() for blob in blobs]

    out, diffs, params = run()
    assert len({tuple(frame.flatten().tolist()) for frame in out["dropped"]}) == 7
    assert torch.equal(diffs["x"] == 0, out["dropped"] == 0)
    close(run(recompute=True), (out, diffs, params))

    step = noisy_step()
    scope, h = ready(step), torch.eye(8, H)
    for frame in out["dropped"]:
        h = step.forward(scope.child(), {"dropped": frame, "h_prev": h}, outputs="h")["h"]
    close(h, out["h"][-1])
    close([blob.data for blob in step.params(scope)["norm"]], [data for data, _ in params[2:]])


def test_the_step_follows_the_nets_phase():
    b = td.Builder("phased")
    h = b.add(Eltwise(), b.add(Dropout(), b.input("x", (N, H))), b.input("h_prev", (N, H)), top="h")
    b.add(EuclideanLoss(), h, "x", name="loss", include=td.Rule(phase="train"))
    net = td.unroll(b.build(), {"h_prev": "h"}, "h")
    test = net.with_state(phase="test")
    assert (net.outputs, test.outputs) == (["h", "loss"], ["h"])
    close(test.predict(td.Scope(), {"x": torch.ones(5, N, H)})["h"], torch.ones(5, N, H).cumsum(0))


@pytest.mark.parametrize("layer", [LSTM, RNN])
def test_caffes_layers_go_on_from_their_last_call_in_a_scope(layer, device):
    b = td.Builder()
    b.add(layer(num_output=H), b.input("x", (4, N, X)), b.input("cont", (4, N)), name="y")
    net = b.build()
    scope, x, cont = ready(net, device), torch.randn(8, N, X), torch.ones(8, N)
    wanted = net.predict(scope.child(), {"x": x, "cont": cont})["y"]
    halves = [net.forward(scope, {"x": half, "cont": cont[:4]})["y"] for half in x.chunk(2)]
    close(torch.cat(halves), wanted)
    close(net.predict(scope, {"x": x[:, :1], "cont": cont[:, :1]})["y"], wanted[:, :1])  # another batch starts anew
    cont[0] = 0
    close(net.predict(scope, {"x": x[:, :1], "cont": cont[:, :1]})["y"], wanted[:, :1])


@pytest.mark.parametrize(("layer", "states"), [(LSTM, 2), (RNN, 1)])
def test_caffes_layers_pass_finite_differences_through_their_states_too(layer, states):
    x, static, *first = (
        torch.randn(shape, dtype=torch.float64) for shape in [(3, 2, X), (2, 3), *[(1, 2, H)] * states]
    )
    cont = torch.tensor([[1, 0], [1, 1], [0, 1]])
    td.check_gradients(layer(num_output=H, expose_hidden=True), x, cont, static, *first, tops=1 + states)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"states": {"h_prv": "h"}}, 'no input "h_prv".*"h_prev"'),
        ({"states": {"h_prev": "hh"}}, 'no blob "hh"'),
        ({"states": {"h_prev": "x"}}, r'"h_prev" has the shape \(3, 4\), but "x" has \(3, 5\)'),
        ({"states": {"h_prev": "h"}, "outputs": ["y"]}, 'no blob "y"'),
        ({"states": {"h_prev": "h"}, "static": ["x"]}, "no input that is a sequence"),
        ({"states": {"h_prev": "h"}, "mask": "h"}, "cannot be a blob that the step computes"),
        ({"states": ["h"]}, "mapping"),
        ({"mask": True}, "mask is the name of an input"),
        ({"reverse": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(td.Error, match=words):
        td.unroll(rnn().net, **options)


def test_bad_feeds_are_refused_and_the_net_goes_on():
    cell = language_model()
    net = unrolled(cell)
    scope, feeds = ready(net), feeds_for(cell, 4)
    with pytest.raises(td.Error, match=r"same length.*4, 3, 4"):
        net.forward(scope, feeds | {"label": feeds["label"][:3]})
    with pytest.raises(td.Error, match="Concat"):
        net.forward(scope, feeds | {"h_prev": feeds["h_prev"][:2]})
    with pytest.raises(td.Error, match=r'"embed".*index 7'):
        net.forward(scope, feeds | {"word": feeds["word"].index_fill(0, torch.tensor(2), 7)})
    check(cell, net, scope, feeds)


@pytest.mark.parametrize("shape", [(4, 1, 2, 3), (2, 3, 5, 3)])
def test_the_first_state_of_a_loop_around_a_loop_follows_the_batch(shape):
    def adding(value, state, total):
        return f"""input: "{state}" input_shape {{ dim: [2, 3] }}
            layer {{ name: "{total}" type: "Eltwise" bottom: "{value}" bottom: "{state}" top: "{total}" }}"""

    row = td.Net.parse('name: "row" input: "x" input_shape { dim: [2, 3] }' + adding("x", "left", "sum"))
    step = td.unroll(row, states={"left": "sum"}, outputs=["sum_final"]).to_prototxt()
    grid = td.unroll(
        td.Net.parse(step + adding("sum_final", "above", "total")), states={"above": "total"}, static=["left"]
    )
    x = torch.randn(shape)
    got = grid.predict(td.Scope(), {"x": x, "left": torch.zeros(shape[2:])})["total"]
    torch.testing.assert_close(got, x.sum(1).cumsum(0))


def test_an_omitted_state_of_another_size_must_be_fed():
    b = td.Builder()
    both = b.add(Concat(), b.input("x", (2, 1, 6, 6)), b.input("h_prev", (2, 4, 6, 6)))
    b.add(td.layers.Convolution(num_output=4, kernel_size=3, pad=1), both, top="h")
    net, feeds = td.unroll(b.build(), {"h_prev": "h"}, ["h"]), {"x": torch.randn(3, 5, 1, 7, 9)}
    scope = ready(net)
    with pytest.raises(td.Error, match="h_prev.*feed them"):
        net.predict(scope, feeds)
    assert net.predict(scope, feeds | {"h_prev": torch.zeros(5, 4, 7, 9)})["h"].shape == (3, 5, 4, 7, 9)
