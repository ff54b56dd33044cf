"""The checks that each row of layer_cases.py gets."""

import pytest
import torch
from layer_cases import CASES, Case, Labels
from nets import new_plans

import torchdag as td
from torchdag.layers.registry import layer_types

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def run(case, dtype=torch.float64, device="cpu", layout=torch.clone, net=None):
    """Tops, diffs and parameters after a forward and a backward, from numbers that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(0)

    def prepared(tensor):
        exact = tensor.bfloat16().to(dtype) if tensor.is_floating_point() else tensor
        return layout(exact.to(device))

    net, scope = net or case.net(), td.Scope(device=device, dtype=dtype)
    net.init(scope, seed=0)
    params = net.params(scope).get("layer", [])
    for blob, values in zip(params, case.draw_params(generator), strict=True):
        blob.data.copy_(prepared(values))
    feeds = dict(zip(case.inputs, map(prepared, case.draw_bottoms(generator)), strict=True))
    results = dict(net.forward(scope, feeds))
    assert {name: top.dtype for name, top in results.items()} == dict.fromkeys(case.outputs, dtype)
    assert case.layer.dynamic or all(top.shape == net.shapes[name] for name, top in results.items())
    if case.wrt or params:
        diffs = {name: prepared(torch.randn(top.shape, generator=generator)) for name, top in results.items()}
        results |= net.backward(scope, diffs, wrt=case.wrt)
    for i, (blob, param) in enumerate(zip(params, case.layer.params(case.shapes), strict=True)):
        results[f"param{i}"] = blob.diff if param.learned else blob.data
    return {name: tensor.to("cpu", torch.float64) for name, tensor in results.items()}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        size = max(values.abs().max().item(), 1)
        torch.testing.assert_close({name: actual[name]}, {name: values}, rtol=0, atol=tolerance * size)


def test_every_built_in_type_has_a_row():
    built_in = {name for name, cls in layer_types().items() if cls.__module__.startswith("torchdag.layers.")}
    built_in -= {"AutoCrop", "Lstm"}  # a Crop and a loop stand in for them; tests/forks has them too
    # The bottoms or tops of these are no batches; tests/forks has them.
    built_in -= {"DetectionOutput", "PriorBox", "PriorBoxClustered", "Proposal", "Yolov3DetectionOutput"}
    # Input feeds every row, and loops are held against autograd and Caffe's values elsewhere.
    assert built_in == {case.layer.type for case in CASES.values()} | {"Input", "InitialState", "Unroll", "LSTM", "RNN"}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.wrt or case.layer.params(case.shapes)])
def test_gradients_match_finite_differences(name):
    case, generator = CASES[name], torch.Generator().manual_seed(0)
    bottoms, params = case.draw_bottoms(generator), case.draw_params(generator)
    td.check_gradients(case.layer, *bottoms, phase=case.phase, tops=case.tops, params=params, tolerance=case.tolerance)


@every_case
def test_every_dtype_is_close_to_float64(case, device):
    expected = run(case)
    for dtype, tolerance in TOLERANCE.items():
        assert_close(run(case, dtype, device), expected, tolerance)


@every_case
def test_strides_do_not_matter(case, device):
    expected = run(case, torch.float32, device)
    for layout in (channels_last, with_gaps):
        assert_close(run(case, torch.float32, device, layout), expected, TOLERANCE[torch.float32])


@every_case
def test_prototxt_round_trip(case):
    text = case.net().to_prototxt()
    parsed = td.Net.parse(text)
    assert parsed.to_prototxt() == text
    assert_close(run(case, net=parsed), run(case), TOLERANCE[torch.float32])


WITHOUT_BATCH_AXIS = {
    "add_fewer_axes",
    "bias_two_bottoms",
    "concat_dim",
    "convolution_no_batch",
    "infogain_loss",
    "infogain_loss_prob",
    "inner_product_no_batch",
    "layer_norm_no_batch",
    "lstm_unit",
    "matmul_matrices",
    "matmul_shared_a",
    "matmul_shared_b",
    "multiply_fewer_axes",
    "parameter",
    "reshape_to_scalar",
    "scale_all_axes",
    "scale_scalar_bottom",
    "scale_two_bottoms",
    "slice_dim",
}


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_BATCH_AXIS])
def test_an_empty_batch_gives_empty_tops_or_zeros(name, device):
    case = CASES[name]
    net, scope = case.net(), td.Scope(device=device)
    net.init(scope, seed=0)
    feeds = {name: torch.zeros(0, *shape[1:]) for name, shape in zip(case.inputs, case.shapes, strict=True)}
    tops = net.forward(scope, feeds)
    assert not any(top.any() for top in tops.values())
    if case.wrt:
        diffs = net.backward(scope, {name: torch.ones_like(top) for name, top in tops.items()}, wrt=case.wrt)
        assert all(diffs[name].shape == feeds[name].shape for name in case.wrt)


def with_batch(case, batch):
    def resized(bottom):
        if isinstance(bottom, Labels):
            return bottom._replace(shape=(batch, *bottom.shape[1:]))
        return type(bottom)((batch, *bottom[1:]))

    return Case(case.layer, *map(resized, case.bottoms), tops=case.tops, phase=case.phase)


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_BATCH_AXIS])
def test_another_batch_size_needs_no_new_plan_and_gives_the_same_bits_as_one(name, device):
    case, net = CASES[name], CASES[name].net()

    def results(batch, net):
        scope, generator = td.Scope(device=device), torch.Generator().manual_seed(0)
        net.init(scope, seed=0)
        tops = net.forward(scope, dict(zip(case.inputs, with_batch(case, batch).draw_bottoms(generator), strict=True)))
        diffs = net.backward(scope, tops, wrt=case.wrt) if case.wrt else {}
        return tops, diffs, [blob.diff for blob in net.params(scope).get("layer", [])]

    results(36, net)
    with new_plans() as plans:
        actual = results(24, net)
    assert not plans
    torch.testing.assert_close(actual, results(24, case.net()), rtol=0, atol=0, equal_nan=True)
