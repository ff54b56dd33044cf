"""The layers of the text nets, against torch and plain loops."""

import itertools

import pytest
import torch
from single_layers import OneLayer, assert_matches, draw, randn
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import CTCGreedyDecoder, Lstm, Reverse, Transpose


def test_transpose_and_reverse():
    assert_matches(Transpose(dim=(2, 0, 1)), draw((2, 3, 4)), lambda x: [torch.einsum("abc->cab", x)])
    assert_matches(Reverse(axis=1), draw((2, 3, 4)), lambda x: [x[:, [2, 1, 0]]])
    with pytest.raises(td.Error, match="each of 3 axes"):
        OneLayer(Transpose(dim=(1, 0)), torch.zeros(2, 3, 4))


def test_lstm_is_torchs_with_other_gates_and_starts_each_call_afresh():
    def reference(x, *params):
        weight_x, weight_h, bias = (param.unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1) for param in params)
        zeros, weights = x.new_zeros(1, 2, 3), [weight_x, weight_h, bias, bias * 0]
        return torch.lstm(x.flatten(2), (zeros, zeros), weights, True, 1, 0, False, False, False)[:1]

    assert_matches(Lstm(num_output=3), draw((4, 2, 5, 1)), reference)
    td.check_gradients(Lstm(num_output=2), (3, 2, 2))


def test_lstm_clips_the_diffs_of_its_gates():
    tested = OneLayer(Lstm(num_output=2, clipping_threshold=0.5), randn(3, 2, 4))
    weight_x, weight_h, bias = (param.data.clone().requires_grad_() for param in tested.params)
    h = c = total = torch.zeros(2, 2)
    for x in tested.feeds["x0"]:
        gates = x @ weight_x.T + h @ weight_h.T + bias
        gates.register_hook(lambda diff: diff.clamp(-0.5, 0.5))
        i, f, o, g = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        total = total + (h := o.sigmoid() * c.tanh())
    (9 * total).sum().backward()
    tested.backward(torch.full_like(tested.forward(), 9))
    assert_close([param.diff for param in tested.params], [weight_x.grad, weight_h.grad, bias.grad])


@pytest.mark.filterwarnings("error")
def test_lstm_exports_for_any_number_of_frames(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    tested, x = OneLayer(Lstm(num_output=3, clipping_threshold=1), randn(4, 2, 5)), randn(6, 3, 5)
    td.export_onnx(tested.net, tested.scope, tmp_path / "net.onnx")
    (top,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x0": x.numpy()})
    assert_close(torch.from_numpy(top), tested.net.predict(tested.scope, {"x0": x})["y0"])


@pytest.mark.parametrize(
    ("options", "lengths", "blank"),
    [({}, None, 0), ({}, [9, 1, 5, 8], 2), ({"blank_index": 1, "ctc_merge_repeated": False}, None, 1)],
)
def test_ctc_decoding(options, lengths, blank):
    scores, bottoms = randn(9, 4, 3).round(), []  # with ties, which go to the first
    if lengths:
        bottoms.append(torch.tensor([[0 < frame != length for length in lengths] for frame in range(9)]).float())
    decoded = OneLayer(CTCGreedyDecoder(**options), scores, *bottoms).forward()
    assert decoded.shape == (4, 9, 1, 1)
    for row, length, labels in zip(scores.transpose(0, 1).tolist(), lengths or [9] * 4, decoded, strict=True):
        best = [frame.index(max(frame)) for frame in row[:length]]
        best = best if "ctc_merge_repeated" in options else [label for label, _ in itertools.groupby(best)]
        wanted = [label for label in best if label != blank]
        assert labels.flatten().tolist() == wanted + [-1] * (9 - len(wanted))


def test_the_decoder_refuses_labels_as_its_second_bottom():
    with pytest.raises(td.Error, match="cannot be labels"):
        OneLayer(CTCGreedyDecoder(), torch.zeros(9, 4, 3), torch.zeros(4, 5))
