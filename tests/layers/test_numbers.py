"""Values that are easy to get wrong, and those where Caffe's rule is not torch's."""

import itertools
import math

import pytest
import torch
from single_layers import OneLayer, randn
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import (
    BNLL,
    ELU,
    LRN,
    MVN,
    AbsVal,
    Accuracy,
    BatchNorm,
    BatchReindex,
    Bias,
    Clip,
    ContrastiveLoss,
    Dropout,
    Eltwise,
    Embed,
    EuclideanLoss,
    Exp,
    HingeLoss,
    InfogainLoss,
    MultinomialLogisticLoss,
    Pooling,
    Power,
    PReLU,
    Reduction,
    Scale,
    SigmoidCrossEntropyLoss,
    SoftmaxWithLoss,
    Swish,
)

LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("options", "size", "expected"),
    [
        ({"kernel_size": 3, "stride": 2, "pad": 1}, 112, 57),
        ({"kernel_size": 3, "stride": 2, "pad": 1, "round_mode": "FLOOR"}, 112, 56),
        ({"kernel_size": 3, "stride": 2, "pad": 1, "ceil_mode": False}, 112, 56),
        ({"kernel_size": 3, "stride": 2, "pad": 1, "ceil_mode": True}, 112, 57),
        ({"kernel_size": 1, "stride": 2}, 6, 4),
        ({"kernel_size": 2, "stride": 2, "pad": 1}, 5, 3),
        ({"kernel_size": 3, "stride": 2, "pad": 2}, 5, 4),
        ({"kernel_size": 5, "stride": 3}, 3, 1),
        ({"kernel_size": 1, "stride": 2, "round_mode": "FLOOR"}, 6, 3),
    ],
)
def test_pooling_output_size(options, size, expected):
    assert OneLayer(Pooling(**options), torch.ones(1, 1, size, size)).forward().shape == (1, 1, expected, expected)


def test_ave_pooling_divides_by_padding_but_not_by_overhang():
    top = OneLayer(Pooling(pool="AVE", kernel_size=3, stride=2, pad=1), torch.ones(1, 1, 4, 4)).forward()
    assert_close(top[0, 0, 0], torch.tensor([4 / 9, 2 / 3, 1 / 3]))


def pool_by_windows(plane, counts, kernel, stride, pad):
    """The maximum, its index and the mean of each window, straight from the definition."""
    places = torch.arange(plane.numel()).view_as(plane)
    maxima, mask, means = torch.full(counts, LOWEST), torch.full(counts, -1.0), torch.zeros(counts)
    for at in itertools.product(*map(range, counts)):
        starts = [index * stride - margin for index, margin in zip(at, pad, strict=True)]
        ends = [
            min(start + kernel, size + margin) for start, size, margin in zip(starts, plane.shape, pad, strict=True)
        ]
        window = tuple(slice(max(start, 0), end) for start, end in zip(starts, ends, strict=True))
        if plane[window].numel():
            maxima[at], mask[at] = plane[window].max(), places[window].flatten()[plane[window].argmax()]
            means[at] = plane[window].sum() / ((ends[0] - starts[0]) * (ends[1] - starts[1]))
    return maxima, mask, means


@pytest.mark.parametrize("round_mode", ["CEIL", "FLOOR"])
@pytest.mark.parametrize(("kernel", "stride"), list(itertools.product([1, 2, 3, 4], [1, 2, 3])))
def test_pooling_matches_its_definition(kernel, stride, round_mode):
    plane = randn(6, 5) - 2  # Mostly negative, so that padding with zeros would win.
    for pad in {(0, 0), (kernel // 2, 0), (kernel - 1, kernel - 1), (0, kernel - 1)}:
        options = {"kernel_size": kernel, "stride": stride, "pad_h": pad[0], "pad_w": pad[1], "round_mode": round_mode}
        largest = OneLayer(Pooling(**options), plane[None, None], tops=2)
        top = largest.forward()
        maxima, mask, means = pool_by_windows(plane, top.shape[2:], kernel, stride, pad)
        assert_close(top[0, 0], maxima)
        assert_close(largest.forward("y1")[0, 0], mask)
        wins = torch.bincount(mask[mask >= 0].long(), minlength=plane.numel())
        assert_close(largest.backward(torch.ones_like(top)).flatten(), wins.float())
        assert_close(OneLayer(Pooling(pool="AVE", **options), plane[None, None]).forward()[0, 0], means)


def test_a_mask_that_the_dtype_would_round_is_refused():
    with pytest.raises(td.Error, match="wider dtype"):
        OneLayer(Pooling(kernel_size=2), torch.ones(1, 1, 20, 20), tops=2, dtype=torch.bfloat16).forward()


@pytest.mark.parametrize(("weight", "expected"), [(4, (5 - 2) / math.sqrt(9 + 7)), (0, 5 / math.sqrt(7))])
def test_batch_norm_divides_its_statistics_by_the_third_blob(weight, expected):
    norm = OneLayer(BatchNorm(eps=7), [[5.0]], phase="test")
    for blob, value in zip(norm.params, (8, 36, weight), strict=True):
        blob.data.fill_(value)
    assert norm.forward().item() == pytest.approx(expected)


def test_batch_norm_keeps_decaying_sums_with_an_unbiased_variance():
    bottom = randn(5, 3) * 2 + 1
    norm = OneLayer(BatchNorm(moving_average_fraction=0.5), bottom)
    norm.forward()
    norm.forward()
    assert_close([blob.data for blob in norm.params], [1.5 * bottom.mean(0), 1.5 * bottom.var(0), torch.tensor([1.5])])


def test_batch_norm_of_one_sample_is_zero():
    norm = OneLayer(BatchNorm(), [[3.0, -1.0]])
    assert_close(norm.forward(), torch.zeros(1, 2), atol=1e-4, rtol=0)
    assert_close(norm.params[1].data, torch.zeros(2))


def test_lrn_divides_alpha_by_a_window_wider_than_the_channels():
    bottom = randn(1, 2, 3, 3)
    expected = bottom / (2 + 3 / 7 * bottom.square().sum(1, keepdim=True)) ** 0.75
    assert_close(OneLayer(LRN(local_size=7, alpha=3, k=2), bottom).forward(), expected)


def test_lrn_ignores_k_within_a_channel():
    top = OneLayer(LRN(local_size=3, beta=1, k=5, norm_region="WITHIN_CHANNEL"), [[[[3.0]]]]).forward()
    assert top.item() == pytest.approx(3 / (1 + 9 / 9))


@pytest.mark.parametrize(
    ("layer", "bottoms"),
    [
        (LRN(alpha=1e-4), [torch.full((1, 3, 2, 2), 400.0)]),
        (Reduction(operation="SUMSQ", coeff=1e-3), [torch.full((4,), 400.0)]),
        (Reduction(operation="MEAN"), [torch.full((1000,), 400.0)]),
        (EuclideanLoss(), [torch.full((100, 1), 300.0), torch.zeros(100, 1)]),
        (SoftmaxWithLoss(ignore_label=2), [torch.tensor([[0.0, 50.0]] * 3000), torch.zeros(3000)]),
        (SigmoidCrossEntropyLoss(), [torch.full((3000,), 50.0), torch.zeros(3000)]),
        (HingeLoss(norm="L2"), [torch.full((100, 1), -200.0), torch.zeros(100)]),
        (ContrastiveLoss(), [torch.full((100, 1), 300.0), torch.zeros(100, 1), torch.ones(100)]),
        (MVN(), [torch.tensor([[[400.0, -400.0], [1.0, 1.0]]])]),
        (Accuracy(), [torch.tensor([[1.0, 0.0]]).expand(70000, 2), torch.zeros(70000)]),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_sums_beyond_float16_do_not_overflow(layer, bottoms):
    assert_close(OneLayer(layer, *bottoms, dtype=torch.float16).forward(), OneLayer(layer, *bottoms).forward().half())


@pytest.mark.parametrize(
    ("layer", "bottoms"),
    [
        (SoftmaxWithLoss(ignore_label=255), [[255] * 3]),
        (InfogainLoss(ignore_label=255), [[255] * 3, torch.ones(4, 4)]),
        (SigmoidCrossEntropyLoss(ignore_label=255, normalization="VALID"), [torch.full((3, 4), 255)]),
        (Accuracy(ignore_label=255), [[255] * 3]),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_every_label_ignored_gives_zeros(layer, bottoms):
    loss = OneLayer(layer, randn(3, 4), *bottoms)
    assert loss.forward() == 0
    assert_close(loss.backward(torch.ones(())), torch.zeros(3, 4))


@pytest.mark.parametrize("bad", [7, -3])
@pytest.mark.parametrize(
    "layer",
    [
        SoftmaxWithLoss(),
        Accuracy(ignore_label=9),
        Embed(num_output=2, input_dim=4),
        HingeLoss(),
        InfogainLoss(),
        MultinomialLogisticLoss(),
        BatchReindex(),
    ],
    ids=lambda layer: layer.type,
)
def test_an_index_out_of_range_names_the_layer_and_the_value(layer, bad):
    scores = [] if isinstance(layer, Embed) else [randn(2, 4)]
    matrix = [torch.eye(4)] if isinstance(layer, InfogainLoss) else []
    one = OneLayer(layer, *scores, [1, 0], *matrix)
    one.forward()  # so that the check has to be a part of the replay
    one.feeds[f"x{len(scores)}"][1] = bad
    with pytest.raises(td.Error, match=f"(?s)tested.*{bad}"):
        one.forward()


def test_the_loss_of_a_hopeless_label_is_capped_but_keeps_its_gradient():
    loss = OneLayer(SoftmaxWithLoss(), [[0.0, 1000.0]], [0])
    assert loss.forward().item() == pytest.approx(87.3365, abs=1e-4)
    assert_close(loss.backward(), torch.tensor([[-1.0, 1.0]]))


def test_ties_and_nans_count_against_accuracy():
    scores = [[1.0, 1.0], [math.nan, 0.0], [0.0, math.nan], [1.0, 0.0]]
    assert OneLayer(Accuracy(), scores, [0, 0, 0, 0]).forward() == 0.25


def test_a_tie_in_eltwise_max_has_one_winner():
    largest = OneLayer(Eltwise(operation="MAX"), [1.0, 1.0], [1.0, 0.0], [1.0, 1.0])
    diffs = []
    for name in largest.feeds:
        largest.forward()
        diffs.append(largest.backward(torch.ones(2), name).tolist())
    assert diffs == [[0, 1], [1, 0], [0, 0]]


def test_a_product_with_a_zero_has_a_gradient():
    product = OneLayer(Eltwise(operation="PROD", stable_prod_grad=False), [0.0], [3.0])
    product.forward()
    assert product.backward(torch.ones(1)) == 3


def test_scale_starts_at_one_and_accumulates_at_batch_size_one():
    bottom = randn(1, 3)
    scale = OneLayer(Scale(bias_term=True), bottom)
    for _ in range(2):
        assert_close(scale.forward(), bottom)
        scale.backward(torch.ones(1, 3))
    assert_close([blob.diff for blob in scale.params], [2 * bottom[0], torch.full((3,), 2.0)])


def test_dropout_in_training_keeps_the_mean_and_draws_a_new_mask_each_time():
    ones = torch.ones(100, 200)
    dropout = OneLayer(Dropout(dropout_ratio=0.75), ones)
    first, second = dropout.forward(), dropout.forward()
    assert first.unique().tolist() == [0, 4]
    assert first.mean().item() == pytest.approx(1, abs=0.05)
    assert (first * second).mean().item() == pytest.approx(1, abs=0.15)  # 4 if the masks were the same.
    assert_close(dropout.backward(ones), second)


@pytest.mark.parametrize(("ratio", "phase"), [(0.5, "test"), (0, "train")])
def test_dropout_is_otherwise_the_identity(ratio, phase):
    assert_close(OneLayer(Dropout(dropout_ratio=ratio), randn(4, 5), phase=phase).forward(), randn(4, 5))


def test_dropout_without_scale_train_scales_in_testing_instead():
    layer, ones = Dropout(dropout_ratio=0.75, scale_train=False), torch.ones(50, 40)
    top = OneLayer(layer, ones).forward()
    assert (top.unique().tolist(), top.mean().item()) == ([0, 1], pytest.approx(0.25, abs=0.05))
    assert_close(OneLayer(layer, ones, phase="test").forward(), ones / 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("layer", "bottom", "top", "diff"),
    [
        (Power(power=3), [0, 2], [0, 8], [0, 12]),
        (Power(power=0), [0, -1], [1, 1], [0, 0]),
        (Power(power=3, scale=0, shift=-2), [0, math.inf], [-8, -8], [0, 0]),
        (AbsVal(), [0, -2], [0, 2], [0, -1]),
        (BNLL(), [-1000, 1000], [0, 1000], [0, 1]),
        (ELU(), [-1000, 1000], [-1, 1000], [0, 1]),
        (ELU(alpha=0), [-1, 0], [0, 0], [0, 0]),
        (Swish(beta=100), [-1000, 1000], [0, 1000], [0, 1]),
        (Exp(shift=-1000), [0, 1000], [0, 1], [0, 1]),
        (PReLU(channel_shared=True), [[0, -4]], [[0, -1]], [[0.25, 0.25]]),
        (Clip(min=0, max=6), [-1, 0, 6, 7], [0, 0, 6, 6], [0, 1, 1, 0]),
        (Clip(min=0, max=3.4028235e38), [-1, 1000], [0, 1000], [0, 1]),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_activations_at_their_kinks_and_extremes(layer, bottom, top, diff, dtype):
    one = OneLayer(layer, bottom, dtype=dtype)
    assert one.forward().tolist() == top
    assert one.backward(torch.ones_like(one.feeds["x0"])).tolist() == diff


def test_bnll_in_place_has_the_true_gradient():
    net = td.Net.parse('input: "x" input_shape { dim: 5 } layer { type: "BNLL" bottom: "x" top: "x" }')
    net.forward(scope := td.Scope(), {"x": randn(5)})
    assert_close(net.backward(scope, {"x": torch.ones(5)}, wrt=["x"])["x"], randn(5).sigmoid())


@pytest.mark.parametrize(("layer", "once"), [(Bias(), [1.0, 1.0]), (PReLU(), [-3.0, 0.0])], ids=["Bias", "PReLU"])
def test_a_diff_accumulates_at_batch_size_one(layer, once):
    one = OneLayer(layer, [[-3.0, 2.0]])
    for _ in range(2):
        one.forward()
        one.backward(torch.ones(1, 2))
    assert_close(one.params[0].diff, 2 * torch.tensor(once))


def test_mvn_of_a_constant_plane_is_zero_with_a_finite_gradient():
    norm = OneLayer(MVN(eps=0.5), [[[3.0, 3.0]]])
    assert norm.forward().tolist() == [[[[0], [0]]]]
    assert norm.backward(torch.tensor([[[[1.0], [0.0]]]])).tolist() == [[[1, -1]]]


def test_a_dissimilar_pair_that_coincides_has_no_gradient():
    loss = OneLayer(ContrastiveLoss(margin=2), [[1.0, 2.0]], [[1.0, 2.0]], [0])
    assert (loss.forward(), loss.backward().tolist()) == (2, [[0, 0]])


def test_a_probability_of_zero_has_a_finite_loss():
    assert OneLayer(MultinomialLogisticLoss(), [[0.0, 1.0]], [0]).forward().item() == pytest.approx(46.0517)
    assert OneLayer(InfogainLoss(), [[0.0, 1000.0]], [0], torch.eye(2)).forward().item() == pytest.approx(46.0517)


def test_sigmoid_cross_entropy_is_exact_for_confident_scores():
    assert OneLayer(SigmoidCrossEntropyLoss(), [[1000.0, -1000.0]], [[0, 1]]).forward() == 2000
    right = OneLayer(SigmoidCrossEntropyLoss(), [[30.0, -30.0]], [[1, 0]]).forward()
    assert right.item() == pytest.approx(2 * math.exp(-30), rel=1e-5, abs=0)
