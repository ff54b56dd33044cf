"""Layers whose work shows only in a whole net: they pick items, read a file, hold a blob, or run in a loop."""

import pytest
import torch
import torch.nn.functional as F
from single_layers import OneLayer, randn
from torch.testing import assert_close

import torchdag as td
from torchdag import layers
from torchdag.formats.blobs import encode_blob


@pytest.mark.parametrize(("top_k", "expected"), [(1, [3]), (3, [3, 1, 2])])
def test_a_tie_in_argmax_goes_to_the_last(top_k, expected):
    assert OneLayer(layers.ArgMax(top_k=top_k), [[0.0, 2.0, 0.0, 2.0]]).forward().tolist() == [[expected]]


def test_argmax_refuses_indices_that_the_dtype_would_round():
    scores = torch.arange(300.0).eq(257)[None]
    assert OneLayer(layers.ArgMax(), scores, dtype=torch.float16).forward() == 257
    assert OneLayer(layers.ArgMax(axis=1, out_max_val=True), scores, dtype=torch.bfloat16).forward() == 1
    with pytest.raises(td.Error, match="tested.*wider dtype"):
        OneLayer(layers.ArgMax(), scores, dtype=torch.bfloat16).forward()


def filtered_loss():
    b = td.Builder("hard")
    bottoms = b.input("scores", (3, 1000)), b.input("label", (3,)), b.input("keep", (3,))
    b.add(layers.SoftmaxWithLoss(), *b.add(layers.Filter(), *bottoms, tops=["kept", "kept_label"]), name="loss")
    return b.build()


@pytest.mark.parametrize("keep", [[1, 0, -2], [0, 0, 0], [0, 1e-30, 0], [True, True, False, True]], ids=str)
def test_filter_passes_scores_and_their_exact_labels(keep, device):
    net, scope, keep = filtered_loss(), td.Scope(device, torch.bfloat16), torch.tensor(keep)
    scores, labels = randn(len(keep), 1000).bfloat16().float().requires_grad_(), torch.arange(len(keep)) * 2 + 991
    loss = F.cross_entropy(scores[keep != 0], labels[keep != 0], reduction="sum") / max(keep.count_nonzero(), 1)
    loss.backward()
    net.forward(scope, {"scores": scores, "label": labels, "keep": keep})
    assert scope["kept"].data.dtype == torch.bfloat16
    assert scope["kept_label"].data.tolist() == labels[keep != 0].tolist()
    got = net.loss(scope), net.backward(scope, wrt=["scores"])["scores"]
    assert_close(got, (loss.bfloat16(), scores.grad.bfloat16()), check_device=False, check_dtype=False)


def test_filter_refuses_a_selector_of_another_length_or_its_gradient():
    net, scope = filtered_loss(), td.Scope()
    feeds = {"scores": randn(3, 1000), "label": [0, 1, 2]}
    with pytest.raises(td.Error, match="Filter.*the selector's 2 items"):
        net.forward(scope, feeds | {"keep": [1, 1]})
    net.forward(scope, feeds | {"keep": [1, 1, 0]})
    with pytest.raises(td.Error, match="no gradient"):
        net.backward(scope, wrt=["keep"])


def test_a_parameter_layer_trains_and_its_top_is_the_value_before_the_update(device):
    b = td.Builder("fit")
    guess = b.add(layers.Parameter(shape=(1, 2)), name="guess")
    b.add(layers.EuclideanLoss(), guess, b.input("target", (1, 2)), name="loss")
    net, scope = b.build(), td.Scope(device)
    net.init(scope)
    solver, feeds = td.Solver(net, scope, td.SGD(lr=0.5)), {"target": [[4.0, -8.0]]}
    solver.step(feeds)
    net.forward(scope, feeds)
    net.backward(scope)
    solver.update()
    assert (scope["guess"].data.tolist(), net.params(scope)["guess"][0].data.tolist()) == ([[2, -4]], [[3, -6]])


def infogain_net(path, **options):
    text = f"""
        input: "x" input_shape {{ dim: 2 dim: 3 }} input: "label" input_shape {{ dim: 2 }}
        layer {{
            name: "gain" type: "InfogainLoss" bottom: "x" bottom: "label" top: "loss" include {{ phase: TRAIN }}
            infogain_loss_param {{ source: "{path.as_posix()}" }}
        }}
    """
    return td.Net.parse(text, **{"phase": "train"} | options)


def test_infogain_reads_its_matrix_once_from_a_file(tmp_path, device):
    matrix, path = randn(3, 3).abs(), tmp_path / "coût par classe.binaryproto"
    path.write_bytes(encode_blob(matrix[None, None].numpy()))
    net, scope = td.Net.parse(infogain_net(path).to_prototxt()), td.Scope(device)
    path.unlink()
    for labels in ([2, 0], [1, 1, 0]):
        scores = randn(len(labels), 3).requires_grad_()
        (loss := F.cross_entropy(scores, matrix[labels])).backward()
        assert_close(net.forward(scope, {"x": scores, "label": labels})["loss"].cpu(), loss)
        assert_close(net.backward(scope, wrt=["x"])["x"].cpu(), scores.grad)


def test_infogain_names_a_file_that_is_missing_or_misshapen(tmp_path):
    path = tmp_path / "gains.binaryproto"
    assert "gain" not in [layer.name for layer in infogain_net(path, phase="test").layers]
    with pytest.raises(td.Error, match='"gain".*gains.binaryproto'):
        infogain_net(path)
    path.write_bytes(encode_blob(torch.eye(4).numpy()))
    with pytest.raises(td.Error, match=r'"gain".*3 by 3.*gains.binaryproto has the shape \(4, 4\)'):
        infogain_net(path)


def test_a_loop_of_them_equals_its_frames(device):
    b = td.Builder("step")
    h = b.add(layers.Add(), b.input("x", (2, 4, 2, 2)), b.input("h_prev", (2, 4, 2, 2)))
    h = b.add(layers.Add(), h, b.add(layers.Parameter(shape=(4, 1, 1))))
    h = b.add(layers.Deconvolution(num_output=2, kernel_size=2), b.add(layers.PReLU(), h))
    h = b.add(layers.Crop(axis=1, offset=1), b.add(layers.Tile(tiles=3), h), b.input("like", (1, 1, 2, 2)))
    h = b.add(layers.Im2col(kernel_size=2, pad=1, stride=2), b.add(layers.MVN(eps=0.1), b.add(layers.ELU(), h)))
    h = b.add(layers.BatchReindex(), b.add(layers.Swish(), h), b.input("order", (2,)), name="h")
    b.add(layers.HingeLoss(), b.add(layers.SPP(pyramid_height=2), h), b.input("label", (2,)), name="loss")
    step, scope = b.build(), td.Scope(device, torch.float64)
    step.init(scope)
    frames = {"x": randn(3, 2, 4, 2, 2), "label": torch.tensor([[0, 7], [19, 3], [5, 5]])}
    frames |= {"order": torch.tensor([[1, 0], [0, 0], [0, 1]]), "like": torch.zeros(3, 1, 1, 2, 2)}

    def diffs():
        found = [blob.diff.clone() for blobs in step.params(scope).values() for blob in blobs]
        step.zero_diffs(scope)
        return found

    children, state, state_diff = [scope.child() for _ in range(3)], torch.zeros(2, 4, 2, 2), torch.zeros(2, 4, 2, 2)
    for time, child in enumerate(children):
        feeds = {name: values[time] for name, values in frames.items()}
        state = step.forward(child, feeds | {"h_prev": state}, outputs=["h", "loss"])["h"]
    for child in reversed(children):
        state_diff = step.backward(child, {"h": state_diff}, wrt=["h_prev"])["h_prev"]
    wanted = diffs()

    loop = td.unroll(step, {"h_prev": "h"}, ["h"])
    assert_close(loop.forward(scope, frames)["h"][-1], state)
    loop.backward(scope)
    assert_close(diffs(), wanted)


def test_masked_frames_count_as_ignored_targets():
    b = td.Builder("step")
    loss = layers.SigmoidCrossEntropyLoss(ignore_label=-1, normalization="VALID")
    b.add(loss, b.input("x", (2, 3)), b.input("target", (2, 3)), name="loss")
    loop, scope = td.unroll(b.build(), {}, [], mask="valid"), td.Scope()
    scores, targets = randn(1, 2, 3), randn(1, 2, 3).cos().abs()
    loop.forward(scope, {"x": scores, "target": targets, "valid": [[1, 0]]})
    assert_close(loop.loss(scope), F.binary_cross_entropy_with_logits(scores[0, 0], targets[0, 0]))
