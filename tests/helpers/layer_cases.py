"""One table for all layers. A row buys checks of gradients, dtypes, layouts, empty batches and the prototxt."""

from typing import NamedTuple

import torch

import torchdag as td
from torchdag.layers import (
    BNLL,
    ELU,
    LRN,
    MVN,
    SPP,
    AbsVal,
    Accuracy,
    Add,
    ArgMax,
    BatchNorm,
    BatchReindex,
    Bias,
    Clip,
    Concat,
    ContrastiveLoss,
    Convolution,
    Crop,
    Deconvolution,
    Dropout,
    Eltwise,
    Embed,
    EuclideanLoss,
    Exp,
    Filler,
    Filter,
    Flatten,
    HingeLoss,
    Im2col,
    InfogainLoss,
    InnerProduct,
    LayerNorm,
    Log,
    LSTMUnit,
    MatMul,
    MultinomialLogisticLoss,
    Multiply,
    Parameter,
    Permute,
    Pooling,
    Power,
    PReLU,
    Reduction,
    ReLU,
    Reshape,
    Scale,
    Sigmoid,
    SigmoidCrossEntropyLoss,
    Silence,
    Slice,
    Softmax,
    SoftmaxWithLoss,
    Split,
    Swish,
    TanH,
    Threshold,
    Tile,
)


class Labels(NamedTuple):
    """A bottom of whole numbers below `classes`."""

    shape: tuple
    classes: int


class Positive(tuple):
    """The shape of a bottom whose values are at least 0.5."""


class Case:
    """A layer and its bottoms, each a shape or Labels. `tolerance` is that of the finite differences."""

    def __init__(self, layer, *bottoms, tops=1, phase="train", tolerance=1e-6):
        self.layer, self.bottoms, self.tops, self.phase, self.tolerance = layer, bottoms, tops, phase, tolerance
        self.shapes = [bottom.shape if isinstance(bottom, Labels) else bottom for bottom in bottoms]
        self.inputs = [f"bottom{i}" for i in range(len(bottoms))]
        self.outputs = [f"top{i}" for i in range(tops)]
        floats = [i for i, bottom in enumerate(bottoms) if not isinstance(bottom, Labels)]
        self.wrt = [self.inputs[i] for i in floats if tops and layer.differentiable(i)]

    def net(self):
        builder = td.Builder("case")
        handles = [builder.input(name, shape) for name, shape in zip(self.inputs, self.shapes, strict=True)]
        builder.add(self.layer, *handles, name="layer", tops=self.outputs)
        return builder.build(phase=self.phase)

    def draw_bottoms(self, generator):
        def draw(bottom):
            if isinstance(bottom, Labels):
                return torch.randint(bottom.classes, bottom.shape, generator=generator)
            values = torch.randn(bottom, generator=generator, dtype=torch.float64)
            return values.abs() + 0.5 if isinstance(bottom, Positive) else values

        return [draw(bottom) for bottom in self.bottoms]

    def draw_params(self, generator):
        """Statistics are positive, as a variance must be."""
        drawn = []
        for param in self.layer.params(self.shapes):
            values = torch.randn(param.shape, generator=generator, dtype=torch.float64)
            drawn.append(values if param.learned else values.abs() + 0.5)
        return drawn


IMAGE = (2, 4, 5, 3)

CASES = {
    "abs_val": Case(AbsVal(), IMAGE),
    "accuracy": Case(Accuracy(), (9, 3), Labels((9,), 3)),
    "accuracy_per_class": Case(Accuracy(top_k=2, ignore_label=4), IMAGE, Labels((2, 5, 3), 5), tops=2),
    "add": Case(Add(), IMAGE, (2, 1, 5, 1), IMAGE),
    "add_fewer_axes": Case(Add(), (3,), (2, 4, 1), ()),
    "argmax": Case(ArgMax(), IMAGE),
    "argmax_axis": Case(ArgMax(axis=1, top_k=2), IMAGE),
    "argmax_axis_values": Case(ArgMax(axis=-2, out_max_val=True), IMAGE),
    "argmax_values": Case(ArgMax(top_k=3, out_max_val=True), (2, 2, 3)),
    "batch_norm": Case(BatchNorm(moving_average_fraction=0.9), IMAGE),
    "batch_norm_rows": Case(BatchNorm(eps=0.01), (6, 3)),
    "batch_norm_one_axis": Case(BatchNorm(), (6,)),
    "batch_norm_test": Case(BatchNorm(), IMAGE, phase="test"),
    "batch_norm_test_one_axis": Case(BatchNorm(), (6,), phase="test"),
    "batch_norm_frozen": Case(BatchNorm(use_global_stats=True), (3, 2, 4)),
    "batch_norm_batch_statistics_in_test": Case(BatchNorm(use_global_stats=False), (3, 2, 4), phase="test"),
    "batch_reindex": Case(BatchReindex(), (3, 2, 2), Labels((5,), 3)),
    "bias": Case(Bias(), IMAGE),
    "bias_scalar": Case(Bias(num_axes=0, filler=Filler("gaussian")), (2, 3)),
    "bias_gate": Case(Bias(), (2, 3, 4, 2), (2, 3, 1, 1)),
    "bias_two_bottoms": Case(Bias(axis=0), IMAGE, (2, 4)),
    "bnll": Case(BNLL(), IMAGE),
    "clip": Case(Clip(min=-0.5, max=1), IMAGE),
    "concat": Case(Concat(), IMAGE, (2, 1, 5, 3), (2, 2, 5, 3)),
    "concat_last_axis": Case(Concat(axis=-1), (2, 3, 2), (2, 3, 1)),
    "concat_dim": Case(Concat(concat_dim=0), (2, 3), (1, 3)),
    "concat_one": Case(Concat(), (2, 3)),
    "contrastive_loss": Case(ContrastiveLoss(margin=3), (8, 4), (8, 4), Labels((8,), 2), tolerance=1e-4),
    "contrastive_loss_legacy": Case(ContrastiveLoss(margin=9, legacy_version=True), (8, 4), (8, 4), Labels((8,), 2)),
    "convolution": Case(Convolution(num_output=3, kernel_size=3, pad=1, stride=2), IMAGE),
    "convolution_0d": Case(Convolution(num_output=2, kernel_size=1, axis=-1), (2, 3, 4)),
    "convolution_1x1": Case(Convolution(num_output=3, kernel_size=1, bias_term=False), IMAGE),
    "convolution_4d": Case(Convolution(num_output=4, kernel_size=2, pad=(1, 0, 0, 0), group=2), (2, 2, 1, 2, 3, 2)),
    "convolution_group": Case(Convolution(num_output=6, kernel_size=2, group=2, dilation=[2, 1]), IMAGE),
    "convolution_depthwise": Case(Convolution(num_output=4, kernel_size=3, pad=1, group=4), IMAGE),
    "convolution_h_w": Case(Convolution(num_output=2, kernel_h=3, kernel_w=2, stride_h=2, stride_w=1, pad_w=1), IMAGE),
    "convolution_1d": Case(Convolution(num_output=2, kernel_size=3, weight_filler=Filler("msra")), (2, 3, 6)),
    "convolution_3d": Case(Convolution(num_output=2, kernel_size=(2, 1, 3), pad=(0, 0, 1)), (2, 2, 3, 2, 3)),
    "convolution_axis": Case(Convolution(num_output=2, kernel_size=2, axis=2), (2, 2, 2, 3, 3)),
    "convolution_no_batch": Case(Convolution(num_output=2, kernel_size=2, axis=0), (2, 3, 3)),
    "convolution_two_bottoms": Case(Convolution(num_output=2, kernel_size=2), (2, 2, 3, 3), (2, 2, 3, 3), tops=2),
    "crop": Case(Crop(offset=1), IMAGE, (1, 1, 3, 2)),
    "crop_offsets": Case(Crop(axis=-3, offset=(2, 0, 1)), IMAGE, (2, 1, 4, 1)),
    "deconvolution": Case(Deconvolution(num_output=3, kernel_size=3, stride=2, pad=1), (2, 2, 3, 2)),
    "deconvolution_3d": Case(Deconvolution(num_output=2, kernel_size=2), (2, 1, 2, 1, 2), (2, 1, 2, 1, 2), tops=2),
    "deconvolution_4d": Case(Deconvolution(num_output=2, kernel_size=2, stride=2, bias_term=False), (2, 2, 1, 2, 1, 2)),
    "deconvolution_group": Case(Deconvolution(num_output=6, kernel_size=2, group=2, dilation=(2, 1)), (2, 4, 2, 3)),
    "dropout": Case(Dropout(dropout_ratio=0.3), IMAGE),
    "dropout_test": Case(Dropout(), (2, 3), phase="test"),
    "dropout_unscaled": Case(Dropout(scale_train=False), (2, 3), phase="test"),
    "eltwise_sum": Case(Eltwise(), IMAGE, IMAGE),
    "eltwise_coeff": Case(Eltwise(coeff=[0.5, -1, 1]), (2, 3), (2, 3), (2, 3)),
    "eltwise_prod": Case(Eltwise(operation="PROD", stable_prod_grad=False), (2, 3), (2, 3), (2, 3)),
    "eltwise_gate_prod": Case(Eltwise(operation="PROD"), (2, 3, 4, 2), (2, 3, 1, 1)),
    "eltwise_gates_first": Case(Eltwise(operation="PROD"), (2, 3, 1, 1), (2, 3, 1, 1), (2, 3, 4, 2)),
    "eltwise_max": Case(Eltwise(operation="MAX"), (4, 5), (4, 5), (4, 5)),
    "elu": Case(ELU(alpha=0.5), IMAGE),
    "elu_negative_alpha": Case(ELU(alpha=-1), (3, 4)),
    "embed": Case(Embed(num_output=3, input_dim=4), Labels((3, 2), 4)),
    "embed_no_bias": Case(Embed(num_output=3, input_dim=4, bias_term=False), Labels((6,), 4)),
    "euclidean_loss": Case(EuclideanLoss(), (3, 4), (3, 4)),
    "euclidean_loss_other_shape": Case(EuclideanLoss(normalize=False), (3, 4), (3, 2, 1, 2)),
    "exp": Case(Exp(base=2, scale=0.5, shift=-1), IMAGE),
    "filter": Case(Filter(), (6, 2, 2), (6,), Labels((6, 1), 2), tops=2),
    "flatten": Case(Flatten(), IMAGE),
    "flatten_middle": Case(Flatten(axis=1, end_axis=-2), IMAGE),
    "hinge_loss": Case(HingeLoss(), (4, 3), Labels((4,), 3)),
    "hinge_loss_l2": Case(HingeLoss(norm="L2"), (4, 3, 2), Labels((4, 1), 6)),
    "im2col": Case(Im2col(kernel_size=2, stride=2, pad=1, dilation=(3, 1)), IMAGE),
    "im2col_3d": Case(Im2col(kernel_size=2, axis=2), (2, 1, 2, 2, 3, 2)),
    "infogain_loss": Case(InfogainLoss(), (5, 3), Labels((5,), 3), (3, 3)),
    "infogain_loss_prob": Case(InfogainLoss(ignore_label=3), (2, 3, 4), Labels((2, 4), 4), (1, 1, 3, 3), tops=2),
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
    "log": Case(Log(base=10, scale=2, shift=9), IMAGE),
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
    "multinomial_logistic_loss": Case(MultinomialLogisticLoss(), Positive((4, 3)), Labels((4,), 3)),
    "multiply": Case(Multiply(), IMAGE, (2, 1, 5, 1), (2, 4, 1, 3)),
    "multiply_fewer_axes": Case(Multiply(), (3,), (2, 4, 1), ()),
    "mvn": Case(MVN(eps=0.5), IMAGE),
    "mvn_across_channels": Case(MVN(across_channels=True), (3, 4)),
    "mvn_mean_only": Case(MVN(normalize_variance=False), (2, 3, 4)),
    "parameter": Case(Parameter(shape=(2, 3))),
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
    "pooling_stochastic": Case(Pooling(pool="STOCHASTIC", kernel_size=3, stride=2), Positive((2, 2, 6, 4))),
    "pooling_stochastic_test": Case(Pooling(pool="STOCHASTIC", kernel_size=2, pad=1), Positive(IMAGE), phase="test"),
    "power": Case(Power(power=3, scale=0.5, shift=0.25), IMAGE),
    "power_affine": Case(Power(scale=-2, shift=1), (2, 3)),
    "power_constant": Case(Power(power=2, scale=0), (2, 3)),
    "power_fractional": Case(Power(power=-0.7), Positive((2, 3))),
    "prelu": Case(PReLU(), IMAGE),
    "prelu_shared": Case(PReLU(channel_shared=True, filler=Filler()), (3, 4)),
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
    "scale_gate": Case(Scale(axis=0), (2, 3, 4, 2), (2, 3, 1, 1)),
    "scale_scalar_bottom": Case(Scale(), (3,), ()),
    "sigmoid": Case(Sigmoid(), IMAGE),
    "sigmoid_cross_entropy": Case(SigmoidCrossEntropyLoss(), (3, 4), (3, 2, 2)),
    "sigmoid_cross_entropy_ignore": Case(
        SigmoidCrossEntropyLoss(ignore_label=2, normalize=True), (9,), Labels((9,), 3)
    ),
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
    "spp": Case(SPP(pyramid_height=3), (2, 2, 7, 4)),
    "spp_ave": Case(SPP(pyramid_height=2, pool="AVE"), IMAGE),
    "spp_one_level": Case(SPP(pyramid_height=1), IMAGE),
    "spp_stochastic": Case(SPP(pyramid_height=2, pool="STOCHASTIC"), Positive((2, 2, 3, 4))),
    "swish": Case(Swish(beta=1.5), IMAGE),
    "tanh": Case(TanH(), IMAGE),
    "threshold": Case(Threshold(threshold=0.5), IMAGE),
    "tile": Case(Tile(tiles=3), (2, 2, 3)),
    "tile_one_entry": Case(Tile(tiles=2, axis=-1), (2, 3, 1)),
}

CASES |= {
    "axpy": Case(td.layers.Axpy(), (2, 4), IMAGE, IMAGE),
    "batch_norm_scale_bias": Case(BatchNorm(scale_bias=True), IMAGE),
    "bn_frozen": Case(td.layers.BN(frozen=True), IMAGE),
    "bn_inference": Case(td.layers.BN(bn_mode="INFERENCE"), IMAGE),
    "bn_momentum": Case(td.layers.BN(momentum=0.5), IMAGE),
    "convolution_depthwise_type": Case(td.layers.ConvolutionDepthwise(num_output=4, kernel_size=3, pad=1), IMAGE),
    "ctc_greedy_decoder": Case(td.layers.CTCGreedyDecoder(), (4, 5, 3), Labels((4, 5), 5)),
    "depthwise_convolution": Case(td.layers.DepthwiseConvolution(num_output=4, kernel_size=2, group=4), IMAGE),
    "interp": Case(td.layers.Interp(height=3, width=7), IMAGE),
    "interp_cropped": Case(td.layers.Interp(zoom_factor=2, pad_beg=-1), IMAGE),
    "interp_two_bottoms": Case(td.layers.Interp(), IMAGE, (2, 1, 2, 4)),
    "mish": Case(td.layers.Mish(), (3, 4)),
    "normalize": Case(td.layers.Normalize(), IMAGE),
    "normalize_channels": Case(td.layers.Normalize(across_spatial=False, channel_shared=False, eps=0.1), IMAGE),
    "normalize_rows": Case(td.layers.Normalize(channel_shared=False), (3, 4)),
    "relu6": Case(td.layers.ReLU6(), IMAGE),
    "psroi_pooling": Case(
        td.layers.PSROIPooling(spatial_scale=2, output_dim=1, group_size=2), IMAGE, Labels((6, 5), 2)
    ),
    "roi_align": Case(td.layers.ROIAlign(pooled_h=2, pooled_w=3, pad_ratio=0.2), IMAGE, Labels((6, 5), 2)),
    "roi_pooling": Case(td.layers.ROIPooling(pooled_h=2, pooled_w=3, spatial_scale=3), IMAGE, Labels((6, 5), 2)),
    "reorg": Case(td.layers.Reorg(stride=2), (2, 4, 2, 6)),
    "reverse": Case(td.layers.Reverse(), (3, 4)),
    "selu": Case(td.layers.SeLu(), (3, 4)),
    "selu_dropout": Case(td.layers.SeLuDropout(dropout_ratio=0.4), (3, 4)),
    "shuffle_channel": Case(td.layers.ShuffleChannel(group=2), (2, 6, 2, 3)),
    "smooth_l1_loss": Case(td.layers.SmoothL1Loss(), (3, 4), (3, 2, 2)),
    "smooth_l1_loss_one_weight": Case(td.layers.SmoothL1Loss(sigma=0.5), (3, 4), (3, 4), (3, 4)),
    "smooth_l1_loss_weights": Case(td.layers.SmoothL1Loss(sigma=2), (3, 4), (3, 4), (3, 4), (3, 4)),
    "transpose": Case(td.layers.Transpose(dim=(2, 0, 1)), (2, 3, 4)),
    "upsample": Case(td.layers.Upsample(scale=3), (2, 2, 2, 3)),
    "upsample_mask": Case(td.layers.Upsample(pad_out_w=True), (2, 2, 2, 3), Labels((2, 2, 2, 3), 20)),
}
