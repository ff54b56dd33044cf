"""One table for all layers. A row buys checks of gradients, dtypes, layouts, empty batches and the prototxt."""

from typing import NamedTuple

import pytest
import torch

import torchdag as td
from torchdag.layers import (
    LRN,
    Accuracy,
    Add,
    BatchNorm,
    Concat,
    Convolution,
    Dropout,
    Eltwise,
    Embed,
    EuclideanLoss,
    Filler,
    Flatten,
    InnerProduct,
    LayerNorm,
    LSTMUnit,
    MatMul,
    Multiply,
    Permute,
    Pooling,
    Reduction,
    ReLU,
    Reshape,
    Scale,
    Sigmoid,
    Silence,
    Slice,
    Softmax,
    SoftmaxWithLoss,
    Split,
    TanH,
)
from torchdag.layers.registry import layer_types


class Labels(NamedTuple):
    """A bottom of whole numbers below `classes`."""

    shape: tuple
    classes: int


class Case:
    """A layer and its bottoms, each a shape or Labels."""

    def __init__(self, layer, *bottoms, tops=1, phase="train"):
        self.layer, self.bottoms, self.tops, self.phase = layer, bottoms, tops, phase
        self.shapes = [bottom.shape if isinstance(bottom, Labels) else bottom for bottom in bottoms]
        self.inputs = [f"bottom{i}" for i in range(len(bottoms))]
        self.outputs = [f"top{i}" for i in range(tops)]
        self.wrt = [name for i, name in enumerate(self.inputs) if tops and layer.differentiable(i)]

    def net(self):
        builder = td.Builder("case")
        handles = [builder.input(name, shape) for name, shape in zip(self.inputs, self.shapes, strict=True)]
        builder.add(self.layer, *handles, name="layer", tops=self.outputs)
        return builder.build(phase=self.phase)

    def draw_bottoms(self, generator):
        return [
            torch.randint(bottom.classes, bottom.shape, generator=generator)
            if isinstance(bottom, Labels)
            else torch.randn(bottom, generator=generator, dtype=torch.float64)
            for bottom in self.bottoms
        ]

    def draw_params(self, generator):
        """Statistics are positive, as a variance must be."""
        drawn = []
        for param in self.layer.params(self.shapes):
            values = torch.randn(param.shape, generator=generator, dtype=torch.float64)
            drawn.append(values if param.learned else values.abs() + 0.5)
        return drawn


IMAGE = (2, 4, 5, 3)

CASES = {
    "accuracy": Case(Accuracy(), (9, 3), Labels((9,), 3)),
    "accuracy_per_class": Case(Accuracy(top_k=2, ignore_label=4), IMAGE, Labels((2, 5, 3), 5), tops=2),
    "add": Case(Add(), IMAGE, (2, 1, 5, 1), IMAGE),
    "add_fewer_axes": Case(Add(), (3,), (2, 4, 1), ()),
    "batch_norm": Case(BatchNorm(moving_average_fraction=0.9), IMAGE),
    "batch_norm_rows": Case(BatchNorm(eps=0.01), (6, 3)),
    "batch_norm_one_axis": Case(BatchNorm(), (6,)),
    "batch_norm_test": Case(BatchNorm(), IMAGE, phase="test"),
    "batch_norm_test_one_axis": Case(BatchNorm(), (6,), phase="test"),
    "batch_norm_frozen": Case(BatchNorm(use_global_stats=True), (3, 2, 4)),
    "batch_norm_batch_statistics_in_test": Case(BatchNorm(use_global_stats=False), (3, 2, 4), phase="test"),
    "concat": Case(Concat(), IMAGE, (2, 1, 5, 3), (2, 2, 5, 3)),
    "concat_last_axis": Case(Concat(axis=-1), (2, 3, 2), (2, 3, 1)),
    "concat_dim": Case(Concat(concat_dim=0), (2, 3), (1, 3)),
    "concat_one": Case(Concat(), (2, 3)),
    "convolution": Case(Convolution(num_output=3, kernel_size=3, pad=1, stride=2), IMAGE),
    "convolution_1x1": Case(Convolution(num_output=3, kernel_size=1, bias_term=False), IMAGE),
    "convolution_group": Case(Convolution(num_output=6, kernel_size=2, group=2, dilation=[2, 1]), IMAGE),
    "convolution_depthwise": Case(Convolution(num_output=4, kernel_size=3, pad=1, group=4), IMAGE),
    "convolution_h_w": Case(Convolution(num_output=2, kernel_h=3, kernel_w=2, stride_h=2, stride_w=1, pad_w=1), IMAGE),
    "convolution_1d": Case(Convolution(num_output=2, kernel_size=3, weight_filler=Filler("msra")), (2, 3, 6)),
    "convolution_3d": Case(Convolution(num_output=2, kernel_size=(2, 1, 3), pad=(0, 0, 1)), (2, 2, 3, 2, 3)),
    "convolution_axis": Case(Convolution(num_output=2, kernel_size=2, axis=2), (2, 2, 2, 3, 3)),
    "convolution_no_batch": Case(Convolution(num_output=2, kernel_size=2, axis=0), (2, 3, 3)),
    "convolution_two_bottoms": Case(Convolution(num_output=2, kernel_size=2), (2, 2, 3, 3), (2, 2, 3, 3), tops=2),
    "dropout": Case(Dropout(dropout_ratio=0.3), IMAGE),
    "dropout_test": Case(Dropout(), (2, 3), phase="test"),
    "eltwise_sum": Case(Eltwise(), IMAGE, IMAGE),
    "eltwise_coeff": Case(Eltwise(coeff=[0.5, -1, 1]), (2, 3), (2, 3), (2, 3)),
    "eltwise_prod": Case(Eltwise(operation="PROD", stable_prod_grad=False), (2, 3), (2, 3), (2, 3)),
    "eltwise_max": Case(Eltwise(operation="MAX"), (4, 5), (4, 5), (4, 5)),
    "embed": Case(Embed(num_output=3, input_dim=4), Labels((3, 2), 4)),
    "embed_no_bias": Case(Embed(num_output=3, input_dim=4, bias_term=False), Labels((6,), 4)),
    "euclidean_loss": Case(EuclideanLoss(), (3, 4), (3, 4)),
    "euclidean_loss_other_shape": Case(EuclideanLoss(normalize=False), (3, 4), (3, 2, 1, 2)),
    "flatten": Case(Flatten(), IMAGE),
    "flatten_middle": Case(Flatten(axis=1, end_axis=-2), IMAGE),
    "inner_product": Case(InnerProduct(num_output=3), (2, 2, 3, 2)),
    "inner_product_transpose": Case(InnerProduct(num_output=3, transpose=True, bias_term=False), (2, 5)),
    "inner_product_last_axis": Case(InnerProduct(num_output=2, axis=-1), (2, 3, 4)),
    "inner_product_no_batch": Case(InnerProduct(num_output=2, axis=0), (3, 2)),
    "layer_norm": Case(LayerNorm(), (2, 3, 5)),
    "layer_norm_axis": Case(LayerNorm(axis=2, eps=0.01), IMAGE),
    "layer_norm_gain": Case(LayerNorm(bias_term=False), (3, 5)),
    "layer_norm_bias": Case(LayerNorm(axis=1, scale_term=False), (3, 2, 4)),
    "layer_norm_plain": Case(LayerNorm(scale_term=False, bias_term=False), (3, 5)),
    "layer_norm_no_batch": Case(LayerNorm(axis=0), (5,)),
    "lrn": Case(LRN(local_size=3, k=2), IMAGE),
    "lrn_wide_window": Case(LRN(local_size=9, alpha=0.5, beta=0.6), (2, 2, 3, 2)),
    "lrn_within": Case(LRN(local_size=3, norm_region="WITHIN_CHANNEL"), IMAGE),
    "lstm_unit": Case(LSTMUnit(), (1, 4, 2), (1, 4, 8), Labels((1, 4), 2), tops=2),
    "lstm_unit_rows": Case(LSTMUnit(), (3, 2), (3, 8), (3,), tops=2),
    "matmul": Case(MatMul(), (2, 3, 4), (2, 4, 5)),
    "matmul_transpose_a": Case(MatMul(transpose_a=True), (2, 4, 3), (2, 4, 5)),
    "matmul_broadcast": Case(MatMul(transpose_b=True), (2, 1, 3, 4), (2, 3, 2, 4)),
    "matmul_matrices": Case(MatMul(transpose_a=True, transpose_b=True), (4, 3), (2, 4)),
    "matmul_shared_a": Case(MatMul(), (3, 4), (2, 4, 5)),
    "matmul_shared_b": Case(MatMul(transpose_b=True), IMAGE, (2, 3)),
    "multiply": Case(Multiply(), IMAGE, (2, 1, 5, 1), (2, 4, 1, 3)),
    "multiply_fewer_axes": Case(Multiply(), (3,), (2, 4, 1), ()),
    "permute": Case(Permute(order=(0, 2, 3, 1)), IMAGE),
    "permute_some_axes": Case(Permute(order=[2]), IMAGE),
    "permute_nothing": Case(Permute(), (2, 3)),
    "pooling_max": Case(Pooling(kernel_size=2, stride=2), IMAGE),
    "pooling_max_floor": Case(Pooling(kernel_size=2, stride=2, round_mode="FLOOR"), IMAGE),
    "pooling_max_mask": Case(Pooling(kernel_size=3, stride=2, pad=2), IMAGE, tops=2),
    "pooling_max_global": Case(Pooling(global_pooling=True), IMAGE),
    "pooling_ave": Case(Pooling(pool="AVE", kernel_size=3, stride=2, pad=1), (2, 2, 4, 5)),
    "pooling_ave_large_pad": Case(Pooling(pool="AVE", kernel_size=4, stride=3, pad=3), (2, 2, 5, 4)),
    "pooling_ave_empty_window": Case(Pooling(pool="AVE", kernel_size=1, stride=2), (2, 2, 6, 3)),
    "pooling_ave_h_w": Case(
        Pooling(pool="AVE", kernel_h=3, kernel_w=2, stride_h=1, stride_w=2, pad_h=1, pad_w=0), IMAGE
    ),
    "pooling_ave_global": Case(Pooling(pool="AVE", global_pooling=True), IMAGE),
    "reduction_sum": Case(Reduction(), (2, 3)),
    "reduction_asum": Case(Reduction(operation="ASUM", axis=-1), (2, 3, 4)),
    "reduction_sumsq": Case(Reduction(operation="SUMSQ", axis=1, coeff=0.5), (2, 3, 4)),
    "reduction_mean": Case(Reduction(operation="MEAN", axis=2, coeff=-2), IMAGE),
    "relu": Case(ReLU(), IMAGE),
    "relu_leaky": Case(ReLU(negative_slope=0.1), (3, 4)),
    "relu_negative_slope": Case(ReLU(negative_slope=-0.5), (3, 4)),
    "reshape": Case(Reshape(shape=[0, -1, 6]), IMAGE),
    "reshape_insert_axis": Case(Reshape(shape=(1,), axis=-1, num_axes=0), (2, 3)),
    "reshape_to_scalar": Case(Reshape(), (1, 1)),
    "scale": Case(Scale(bias_term=True), IMAGE),
    "scale_filler": Case(Scale(axis=-2, num_axes=2, filler=Filler()), (2, 3, 2)),
    "scale_all_axes": Case(Scale(axis=0, num_axes=-1, bias_term=True), (2, 3)),
    "scale_scalar": Case(Scale(num_axes=0, bias_term=True), (2, 3)),
    "scale_two_bottoms": Case(Scale(axis=0, bias_term=True), IMAGE, (2, 4)),
    "scale_scalar_bottom": Case(Scale(), (3,), ()),
    "sigmoid": Case(Sigmoid(), IMAGE),
    "silence": Case(Silence(), (2, 3), (4,), tops=0),
    "slice": Case(Slice(), IMAGE, tops=2),
    "slice_points": Case(Slice(axis=-2, slice_point=[1, 3]), IMAGE, tops=3),
    "slice_dim": Case(Slice(slice_dim=0, slice_point=1), (3, 2), tops=2),
    "softmax": Case(Softmax(), IMAGE),
    "softmax_last_axis": Case(Softmax(axis=-1), (2, 3, 4)),
    "softmax_mask": Case(Softmax(), IMAGE, Labels(IMAGE, 2)),
    "softmax_mask_broadcast": Case(Softmax(axis=-1), (3, 2, 4), Labels((3, 1, 4), 3)),
    "softmax_loss": Case(SoftmaxWithLoss(), (5, 3), Labels((5,), 3)),
    "softmax_loss_ignore": Case(SoftmaxWithLoss(ignore_label=4), IMAGE, Labels((2, 1, 5, 3), 5)),
    "softmax_loss_full": Case(SoftmaxWithLoss(ignore_label=0, normalization="FULL"), (6, 3), Labels((6,), 3)),
    "softmax_loss_none": Case(SoftmaxWithLoss(axis=-1, normalization="NONE"), (2, 3, 4), Labels((2, 3), 4)),
    "softmax_loss_prob": Case(SoftmaxWithLoss(normalize=False), (2, 3, 4), Labels((2, 4), 3), tops=2),
    "split": Case(Split(), IMAGE, tops=3),
    "tanh": Case(TanH(), IMAGE),
}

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
    assert {name: (top.shape, top.dtype) for name, top in results.items()} == {
        name: (net.shapes[name], dtype) for name in case.outputs
    }
    if case.wrt or params:
        diffs = {name: prepared(torch.randn(net.shapes[name], generator=generator)) for name in case.outputs}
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
    # Input feeds every row, and loops are held against autograd and Caffe's values elsewhere.
    assert built_in == {case.layer.type for case in CASES.values()} | {"Input", "InitialState", "Unroll", "LSTM", "RNN"}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.wrt or case.layer.params(case.shapes)])
def test_gradients_match_finite_differences(name):
    case, generator = CASES[name], torch.Generator().manual_seed(0)
    bottoms, params = case.draw_bottoms(generator), case.draw_params(generator)
    td.check_gradients(case.layer, *bottoms, phase=case.phase, tops=case.tops, params=params)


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
    "concat_dim",
    "convolution_no_batch",
    "inner_product_no_batch",
    "layer_norm_no_batch",
    "lstm_unit",
    "matmul_matrices",
    "matmul_shared_a",
    "matmul_shared_b",
    "multiply_fewer_axes",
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
