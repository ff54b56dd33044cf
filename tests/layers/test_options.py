"""Options and shapes that a layer refuses, and the forms in which it accepts them."""

import numpy as np
import pytest

import torchdag as td
from torchdag import layers
from torchdag.layers import Convolution, Eltwise, Filler, Input, Reshape, Slice

IMAGE = (2, 4, 5, 3)
CONV = {"num_output": 2, "kernel_size": 2}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Accuracy", {"top_k": 0}, "top_k must be at least 1"),
        ("ArgMax", {"top_k": 0}, "top_k must be at least 1"),
        ("BatchNorm", {"eps": -1}, "eps"),
        ("BatchNorm", {"moving_average_fraction": "2"}, "moving_average_fraction"),
        ("Clip", {"min": 2, "max": 1}, "must not exceed"),
        ("Concat", {"axis": 2, "concat_dim": 2}, "not both"),
        ("Convolution", {"num_output": 2}, "give kernel_size"),
        ("Convolution", {"num_output": 2, "kernel_h": 2}, "both kernel_h and kernel_w"),
        ("Convolution", CONV | {"kernel_h": 2, "kernel_w": 2}, "not both"),
        ("Convolution", CONV | {"stride_w": 2}, "both stride_h and stride_w"),
        ("Convolution", CONV | {"stride": 1, "stride_h": 2, "stride_w": 2}, "not both"),
        ("Convolution", CONV | {"pad": 1, "pad_h": 0}, "not both"),
        ("Convolution", CONV | {"stride": (1, 0)}, "stride must be at least 1"),
        ("Convolution", CONV | {"pad": "same"}, "pad must be a whole number"),
        ("Convolution", CONV | {"group": 3}, "group 3 does not divide num_output 2"),
        ("Crop", {"offset": -1}, "offset must be at least 0"),
        ("Dropout", {"dropout_ratio": 1}, "below 1"),
        ("Eltwise", {"operation": "sum"}, 'Did you mean "SUM"'),
        ("Eltwise", {"operation": "PROD", "coeff": (1, 2)}, "coeff"),
        ("Embed", {"num_output": 2, "input_dim": 0}, "input_dim"),
        ("EuclideanLoss", {"normalization": "NONE"}, "always divides"),
        ("EuclideanLoss", {"normalize": True}, "always divides"),
        ("Exp", {"base": 0}, "base must be positive"),
        ("Filler", {"type": "gausian"}, 'Did you mean "gaussian"'),
        ("Filler", {"type": "xavier", "sparse": 3}, "sparse"),
        ("Filler", {"type": "uniform", "min": 2}, "min"),
        ("Filler", {"type": "gaussian", "std": -1}, "std"),
        ("Filler", {"variance_norm": "BOTH"}, "variance_norm"),
        ("HingeLoss", {"norm": "L3"}, "L1, L2"),
        ("HingeLoss", {"normalization": "NONE"}, "HingeLoss always divides"),
        ("InfogainLoss", {"source": 3}, "must be a path"),
        ("InnerProduct", {"num_output": 2.5}, "num_output must be a whole number"),
        ("InnerProduct", {"num_output": 2, "weight_filler": "xavier"}, "weight_filler must be a Filler"),
        ("Input", {"shape": (2, 3)}, "sequence of shapes"),
        ("Input", {"shape": [(-1, 3)]}, "at least 0"),
        ("LayerNorm", {"eps": -1}, "eps must not be negative"),
        ("Log", {"base": 1}, "base 1"),
        ("MVN", {"eps": -1}, "eps must not be negative"),
        ("LRN", {"local_size": 4}, "odd"),
        ("Permute", {"order": (1, 0, 1)}, "only once"),
        ("Permute", {"order": (-1,)}, "order must be at least 0"),
        ("Pooling", {}, "give kernel_size"),
        ("Pooling", {"pool": "MIN", "kernel_size": 2}, "MAX, AVE"),
        ("Pooling", {"kernel_size": 2, "pad": 2}, "smaller than the kernel"),
        ("Pooling", {"kernel_size": 2, "pad_h": 1}, "both pad_h and pad_w"),
        ("Pooling", {"kernel_size": 2, "kernel_h": 2, "kernel_w": 2}, "not both"),
        ("Pooling", {"global_pooling": True, "kernel_size": 2}, "global_pooling"),
        ("Pooling", {"global_pooling": True, "stride": 2}, "global_pooling"),
        ("Pooling", {"kernel_size": 2, "ceil_mode": True, "round_mode": "FLOOR"}, "contradicts"),
        ("PReLU", {"filler": 0.25}, "filler must be a Filler"),
        ("ReLU", {"negative_slope": "0.1"}, "must be a number"),
        ("Reshape", {"shape": (-1, -1)}, "only one -1"),
        ("Scale", {"num_axes": -2}, "num_axes"),
        ("Scale", {"filler": 1.0}, "filler must be a Filler"),
        ("Slice", {"slice_point": (2, 2)}, "must increase"),
        ("Slice", {"axis": 0, "slice_dim": 0}, "not both"),
        ("SoftmaxWithLoss", {"normalization": "MEAN"}, "normalization"),
        ("SPP", {"pyramid_height": 0}, "pyramid_height"),
        ("Tile", {"tiles": 0}, "tiles"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(td.Error, match=message):
        getattr(layers, kind)(**options)


@pytest.mark.parametrize(
    ("kind", "options", "bottoms", "tops", "message"),
    [
        ("Accuracy", {"top_k": 4}, [(2, 3), (2,)], 1, "top_k 4 exceeds the 3 classes"),
        ("Add", {}, [(2, 3), (1,), (2,)], 1, "do not broadcast: on axis -1"),
        ("ArgMax", {"top_k": 7}, [(2, 3, 2)], 1, "top_k 7 exceeds the 6"),
        ("BatchNorm", {}, [()], 1, "batch axis"),
        ("BatchReindex", {}, [(2, 3), (2, 1)], 1, "1 axis, not 2"),
        ("Bias", {}, [(2, 3), (2,)], 1, "must match"),
        ("Concat", {}, [(2, 3), (3, 3)], 1, "only on axis 1"),
        ("Concat", {}, [(2, 3), (2,)], 1, "only on axis 1"),
        ("ContrastiveLoss", {}, [(2, 3), (2, 4), (2,)], 1, "must agree"),
        ("ContrastiveLoss", {}, [(2, 3), (2, 3), (3,)], 1, "3 labels for 2 items"),
        ("Convolution", CONV, [(2,)], 1, "axis 1 is outside"),
        ("Convolution", CONV, [IMAGE], 2, "a top for each"),
        ("Convolution", CONV, [IMAGE, (2, 4, 5, 4)], 2, "one shape"),
        ("Convolution", CONV, [(2, 0, 3, 3)], 1, "empty"),
        ("Convolution", CONV | {"group": 2}, [(2, 3, 4, 4)], 1, "group 2 does not divide the 3 channels"),
        ("Convolution", CONV | {"dilation": 3}, [IMAGE], 1, "spans 4"),
        ("Convolution", CONV | {"pad": (1, 1, 1)}, [IMAGE], 1, "pad has 3 values for 2"),
        ("Convolution", CONV | {"pad_h": 1}, [(2, 3, 4)], 1, "2 spatial axes"),
        ("Crop", {"offset": 1}, [IMAGE, (1, 1, 4, 3)], 1, "3 entries from offset 1 do not fit the 3 of axis 3"),
        ("Crop", {"offset": (0, 0, 0)}, [IMAGE, IMAGE], 1, "3 values for the 2 axes"),
        ("Crop", {}, [IMAGE, (2, 2)], 1, "4 axes, not 2"),
        ("Deconvolution", CONV | {"pad": 2}, [IMAGE], 1, "leaves nothing"),
        ("Eltwise", {}, [(2, 3), (2, 1)], 1, "differ"),
        ("Eltwise", {"coeff": (1,)}, [(2,), (2,)], 1, "1 coeff values for 2 bottoms"),
        ("EuclideanLoss", {}, [(2, 3), (3, 2)], 1, "must agree"),
        ("Filter", {}, [(2, 3), (2,)], 2, "so 1, not 2"),
        ("Filter", {}, [(2, 3), (2, 2)], 1, "one value for each item"),
        ("Filter", {}, [(3, 3), (2,)], 1, "the selector's 2 items"),
        ("Flatten", {"axis": 3, "end_axis": 1}, [IMAGE], 1, "comes before"),
        ("HingeLoss", {}, [(2, 3), (2, 3)], 1, "6 labels for 2 items"),
        ("Im2col", {"kernel_size": 2}, [(2,)], 1, "axis 1 is outside"),
        ("InfogainLoss", {}, [(2, 3), (2,)], 1, "give source, or a third bottom"),
        ("InfogainLoss", {}, [(2, 3), (2,), (2, 2)], 1, "3 by 3, but the third bottom"),
        ("InnerProduct", {"num_output": 2}, [(3,)], 1, "axis 1 is outside"),
        ("Input", {"shape": [(1,), (2,)]}, [], 3, "2 shapes for 3 tops"),
        ("LayerNorm", {"axis": 2}, [(2, 3)], 1, "axis 2 is outside"),
        ("LayerNorm", {}, [(2, 0)], 1, "empty"),
        ("LRN", {}, [(2, 3)], 1, "4 axes"),
        ("LSTMUnit", {}, [(2, 3, 2), (2, 3, 8), (2, 3)], 2, "c_prev must be"),
        ("LSTMUnit", {}, [(2,), (8,), ()], 2, "c_prev must be"),
        ("LSTMUnit", {}, [(3, 2), (3, 6), (3,)], 2, "gates must be"),
        ("LSTMUnit", {}, [(1, 3, 2), (1, 3, 8), (3,)], 2, "cont must be"),
        ("MatMul", {}, [(2, 3), (3,)], 1, "at least 2 axes"),
        ("MatMul", {"transpose_b": True}, [(2, 3), (3, 4)], 1, "3 columns, but the second has 4 rows"),
        ("MatMul", {}, [(2, 2, 3), (3, 3, 4)], 1, "leading axes .* do not broadcast"),
        ("Multiply", {}, [(0, 3), (2, 3)], 1, "do not broadcast: on axis -2"),
        ("Permute", {"order": (0, 2)}, [(2, 3)], 1, "axis 2 is outside"),
        ("Pooling", {"kernel_size": 2}, [(2, 3, 4)], 1, "4 axes"),
        ("Pooling", {"kernel_size": 4}, [IMAGE], 1, "does not fit"),
        ("Pooling", {"kernel_size": 2, "pool": "AVE"}, [IMAGE], 2, "second top"),
        ("PReLU", {}, [(2,)], 1, "channel axis"),
        ("Reduction", {"axis": 2}, [(2, 3)], 1, "axis 2 is outside"),
        ("Reshape", {"shape": (4, -1)}, [(2, 3)], 1, "6 elements"),
        ("Reshape", {"shape": (0, 0, 0)}, [(2, 3)], 1, "no bottom axis to copy"),
        ("Reshape", {"axis": 1, "num_axes": 2}, [(2, 3)], 1, "outside"),
        ("Scale", {"num_axes": 2}, [(2, 3)], 1, "does not fit"),
        ("Scale", {}, [(2, 3), (2,)], 1, "must match"),
        ("SigmoidCrossEntropyLoss", {}, [(2, 3), (2,)], 1, "2 targets for 6 scores"),
        ("Slice", {}, [(2, 3)], 2, "do not divide"),
        ("Slice", {"slice_point": 1}, [(2, 3)], 3, "need 2 slice_point"),
        ("Slice", {"slice_point": 4}, [(2, 3)], 2, "beyond"),
        ("Softmax", {"axis": -3}, [(2, 3)], 1, "axis -3 is outside"),
        ("Softmax", {}, [(2, 3), (2,)], 1, "mask .* do not broadcast"),
        ("Softmax", {}, [(1, 3), (2, 3)], 1, "would enlarge"),
        ("Softmax", {}, [(2, 3), (1, 2, 3)], 1, "would enlarge"),
        ("SoftmaxWithLoss", {}, [(2, 3), (2, 3)], 1, "6 labels for 2 predictions"),
        ("SoftmaxWithLoss", {}, [(2, 0), (2,)], 1, "no classes"),
        ("SPP", {"pyramid_height": 3}, [IMAGE], 1, "size 5 cannot fill 4 equal bins"),
        ("SPP", {"pyramid_height": 2}, [(2, 3)], 1, "4 axes"),
    ],
)
def test_bad_shapes(kind, options, bottoms, tops, message):
    builder = td.Builder("net")
    handles = [builder.input(f"x{i}", shape) for i, shape in enumerate(bottoms)]
    with pytest.raises(td.Error, match=f"(?s)culprit.*{message}"):
        builder.add(getattr(layers, kind)(**options), *handles, name="culprit", tops=tops)
        builder.build()


@pytest.mark.parametrize(
    ("loose", "plain"),
    [
        (Convolution(num_output=np.int64(2), kernel_size=3), Convolution(num_output=2, kernel_size=(3,))),
        (Eltwise(coeff=[1, -1]), Eltwise(coeff=(1.0, -1.0))),
        (Input(shape=[[2, 3]]), Input(shape=((2, 3),))),
        (Reshape(shape=np.array([0, -1])), Reshape(shape=(0, -1))),
        (Slice(slice_point=[1, 2]), Slice(slice_point=(1, 2))),
        (Filler(value=1), Filler(value=1.0)),
    ],
)
def test_options_are_normalised(loose, plain):
    assert (loose, hash(loose), repr(loose)) == (plain, hash(plain), repr(plain))
