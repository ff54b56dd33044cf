"""Unrolled nets in onnxruntime."""

import pytest
import torch
from cells import CELLS, H, N, X, feeds_for, torch_loop
from conformance.test_conformance import assert_matches
from interop.test_onnx_layers import Exported, filled

import torchdag as td
from torchdag.layers import LSTM, Add, Concat, Convolution, Dropout, Embed, InnerProduct, Permute, Reduction, Reshape

pytestmark = pytest.mark.filterwarnings("error")


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def unrolled(cell, **options):
    return td.unroll(cell, td.cells.states(cell), ["h"], **options)


@pytest.mark.parametrize("flags", [(), ("reset",), ("mask",), ("reset", "mask")], ids="-".join)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_equals_its_torch_loop_for_any_length_and_batch(name, reverse, flags, tmp_path):
    cell = CELLS[name]()
    net = td.unroll(cell.net, cell.states, cell.outputs, cell.static, reverse=reverse, **{it: it for it in flags})
    scope = filled(net)
    params = {layer: [blob.data.double() for blob in blobs] for layer, blobs in net.params(scope).items()}
    model = Exported(net, scope, tmp_path, [*cell.outputs, *(f"{state}_final" for state in cell.states.values())])
    assert "label" not in model.inputs and model.shapes["h"] == ["frames", "batch", H]
    for frames, rows, fed_states in ((1, 1, False), (7, 5, True), (4, 2, False)):
        feeds = feeds_for(cell, frames, rows)
        given = {flag: (draw(frames, rows, index + 1)[..., 0] > -0.3).double() for index, flag in enumerate(flags)}
        zeros = {} if fed_states else {state: feeds[state] * 0 for state in cell.states}
        wanted, _ = torch_loop(cell, params, feeds | zeros, reverse, **given)
        got = model({name: value for name, value in (feeds | given).items() if name not in zeros})
        assert_matches(
            got, {f"{name}_out" if name in net.inputs else name: top.float() for name, top in wanted.items()}
        )


def test_padding_may_hold_anything(tmp_path):
    net = td.unroll(CELLS["language_model"]().net, {"h_prev": "h"}, ["scores"], mask="valid")
    model, words = Exported(net, filled(net), tmp_path, ["scores"]), torch.tensor([[2, 1], [0, -1], [1, torch.nan]])
    model.assert_predicts({"word": words, "valid": words >= 0})
    with pytest.raises(Exception, match="out of data bounds"):
        model({"word": words[:2], "valid": torch.ones(2, 2)})


def test_stacked_loops_in_both_directions_between_other_layers(tmp_path):
    """Its input has the batch first, and declares 1 for both sizes."""
    b, lstm = td.Builder("tagger"), td.cells.lstm(X, H)
    embedded = b.add(Embed(input_dim=9, num_output=X), b.input("words", (1, 1)))
    smoothed = b.add(Convolution(num_output=X, kernel_size=3, pad=1), b.add(Permute(order=(0, 2, 1)), embedded))
    feeds = {"x": b.add(Permute(order=(2, 0, 1)), smoothed), "valid": b.input("valid", (1, 1))}
    ahead = b.embed(unrolled(lstm, mask="valid"), feeds, name="ahead")
    back = b.embed(unrolled(lstm, mask="valid", reverse=True), feeds, prefix="back/")
    upper = b.embed(unrolled(td.cells.gru(2 * H, H)), {"x": b.add(Concat(axis=2), ahead["h"], back["h"])})
    scores = b.add(InnerProduct(num_output=6, axis=2), upper["h"])
    b.add(Reshape(shape=(2, 3), axis=2), scores, name="pairs")
    b.add(Reshape(shape=(-1, 6)), scores, name="rows")
    b.add(Reshape(shape=(1,), num_axes=0), scores, name="shifted")
    net = b.build()
    model = Exported(net, filled(net), tmp_path, [*net.outputs, "ahead/c_final"])
    assert model.inputs == {"words": ["batch", "frames"], "valid": ["frames", "batch"]}
    for rows, frames in ((1, 1), (3, 7)):
        feeds = {"words": torch.randint(9, (rows, frames)), "valid": draw(frames, rows) > -1}
        model.assert_predicts(feeds)
        model.assert_predicts(feeds | {"ahead/h_prev": draw(rows, H)})


def test_an_encoder_and_a_decoder_have_lengths_of_their_own(tmp_path):
    b, attention = td.Builder("translator"), CELLS["attention"]()
    encoder = b.embed(unrolled(td.cells.gru(X, H, batch=N)), {"x": b.input("source", (6, N, X))})
    connected = {
        "x": b.input("target", (6, N, X)),
        "memory": b.add(Permute(order=(1, 0)), encoder["h"]),
        "context": b.input("context", (N, 2)),
        "h_prev": encoder["h_final"],
    }
    b.embed(unrolled(attention.net, static=attention.static), connected)
    net = b.build()
    model = Exported(net, filled(net), tmp_path)
    assert model.inputs == {
        "source": ["frames", "batch", X],
        "target": ["frames_2", "batch", X],
        "context": ["batch", 2],
    }
    model.assert_predicts({"source": draw(4, 2, X), "target": draw(9, 2, X), "context": draw(2, 2)})


def test_a_loop_in_a_loop(tmp_path):
    b = td.Builder("sentences")
    words = b.embed(unrolled(td.cells.lstm(X, H, batch=N)), {"x": b.input("x", (2, N, X))})
    b.add(Add(), words["h_final"], b.input("h_prev", (N, H)), top="h")
    net = td.unroll(b.build(), {"h_prev": "h"}, ["h"], reverse=True)
    model = Exported(net, filled(net), tmp_path)
    assert model.inputs == {"x": ["frames", "frames_2", "batch", X]}
    model.assert_predicts({"x": draw(3, 5, 2, X), "h_prev": draw(2, H)})
    model.assert_predicts({"x": draw(2, 4, N, X)})


def test_a_masked_total_is_summed_over_the_frames(tmp_path):
    b = td.Builder("totals")
    b.add(
        Reduction(operation="SUMSQ"), b.add(InnerProduct(num_output=2), b.input("x", (N, X))), name="y", loss_weight=1
    )
    net = td.unroll(b.build(), mask="valid")
    Exported(net, filled(net), tmp_path).assert_predicts({"x": draw(5, 4, X), "valid": draw(5, 4) > 0})


def test_only_the_last_state_of_a_reversed_loop(tmp_path):
    net = unrolled(td.cells.rnn(X, H), reverse=True)
    Exported(net, filled(net), tmp_path, "h_final").assert_predicts({"x": draw(5, 4, X)})


def test_caffes_lstm_carries_exposed_states(tmp_path):
    b = td.Builder("caffe")
    shapes = {"x": (2, 3, X), "cont": (2, 3), "h0": (1, 3, H), "c0": (1, 3, H)}
    b.add(LSTM(num_output=H, expose_hidden=True), *(b.input(*item) for item in shapes.items()), tops=["y", "h", "c"])
    net = b.build()
    feeds = {"x": draw(6, 2, X), "cont": draw(6, 2) > -1, "h0": draw(1, 2, H), "c0": draw(1, 2, H).flip(2)}
    Exported(net, filled(net), tmp_path).assert_predicts(feeds)


def test_layers_of_a_step_are_refused_by_name(tmp_path):
    b = td.Builder("noisy")
    h = b.embed(CELLS["language_model"]().net, {"h_prev": b.input("h_prev", (N, H))}, name="lm")["h"]
    b.add(Dropout(), h, name="drop", top="h")
    net = td.unroll(b.build(phase="train"), {"h_prev": "h"}, ["h"])
    with pytest.raises(td.Error, match=r'(?s)"lm/loss" \(SoftmaxWithLoss\).*"lm/distance".*"drop" \(Dropout\)'):
        td.export_onnx(net, filled(net), tmp_path / "net.onnx")
