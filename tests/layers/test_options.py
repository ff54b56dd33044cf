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
        ("BatchNorm", {"eps": -1}, "eps"),
        ("BatchNorm", {"moving_average_fraction": 2}, "moving_average_fraction"),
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
        ("Dropout", {"dropout_ratio": 1}, "below 1"),
        ("Eltwise", {"operation": "sum"}, 'Did you mean "SUM"'),
        ("Eltwise", {"operation": "PROD", "coeff": (1, 2)}, "coeff"),
        ("Embed", {"num_output": 2, "input_dim": 0}, "input_dim"),
        ("EuclideanLoss", {"normalization": "NONE"}, "always divides"),
        ("EuclideanLoss", {"normalize": True}, "always divides"),
        ("Filler", {"type": "gausian"}, 'Did you mean "gaussian"'),
        ("Filler", {"type": "xavier", "sparse": 3}, "sparse"),
        ("Filler", {"type": "uniform", "min": 2}, "min"),
        ("Filler", {"type": "gaussian", "std": -1}, "std"),
        ("Filler", {"variance_norm": "BOTH"}, "variance_norm"),
        ("InnerProduct", {"num_output": 2.5}, "num_output must be a whole number"),
        ("InnerProduct", {"num_output": 2, "weight_filler": "xavier"}, "weight_filler must be a Filler"),
        ("Input", {"shape": (2, 3)}, "sequence of shapes"),
        ("Input", {"shape": [(-1, 3)]}, "at least 0"),
        ("LayerNorm", {"eps": -1}, "eps must not be negative"),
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
        ("ReLU", {"negative_slope": "0.1"}, "must be a number"),
        ("Reshape", {"shape": (-1, -1)}, "only one -1"),
        ("Scale", {"num_axes": -2}, "num_axes"),
        ("Scale", {"filler": 1.0}, "filler must be a Filler"),
        ("Slice", {"slice_point": (2, 2)}, "must increase"),
        ("Slice", {"axis": 0, "slice_dim": 0}, "not both"),
        ("SoftmaxWithLoss", {"normalization": "MEAN"}, "normalization"),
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
        ("BatchNorm", {}, [()], 1, "batch axis"),
        ("Concat", {}, [(2, 3), (3, 3)], 1, "only on axis 1"),
        ("Concat", {}, [(2, 3), (2,)], 1, "only on axis 1"),
        ("Convolution", CONV, [(2, 3)], 1, "1 to 3 spatial axes"),
        ("Convolution", CONV, [IMAGE], 2, "a top for each"),
        ("Convolution", CONV, [IMAGE, (2, 4, 5, 4)], 2, "one shape"),
        ("Convolution", CONV, [(2, 0, 3, 3)], 1, "empty"),
        ("Convolution", CONV | {"group": 2}, [(2, 3, 4, 4)], 1, "group 2 does not divide the 3 channels"),
        ("Convolution", CONV | {"dilation": 3}, [IMAGE], 1, "spans 4"),
        ("Convolution", CONV | {"pad": (1, 1, 1)}, [IMAGE], 1, "pad has 3 values for 2"),
        ("Convolution", CONV | {"pad_h": 1}, [(2, 3, 4)], 1, "2 spatial axes"),
        ("Eltwise", {}, [(2, 3), (2, 1)], 1, "differ"),
        ("Eltwise", {"coeff": (1,)}, [(2,), (2,)], 1, "1 coeff values for 2 bottoms"),
        ("EuclideanLoss", {}, [(2, 3), (3, 2)], 1, "must agree"),
        ("Flatten", {"axis": 3, "end_axis": 1}, [IMAGE], 1, "comes before"),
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
        ("Reduction", {"axis": 2}, [(2, 3)], 1, "axis 2 is outside"),
        ("Reshape", {"shape": (4, -1)}, [(2, 3)], 1, "6 elements"),
        ("Reshape", {"shape": (0, 0, 0)}, [(2, 3)], 1, "no bottom axis to copy"),
        ("Reshape", {"axis": 1, "num_axes": 2}, [(2, 3)], 1, "outside"),
        ("Scale", {"num_axes": 2}, [(2, 3)], 1, "does not fit"),
        ("Scale", {}, [(2, 3), (2,)], 1, "must match"),
        ("Slice", {}, [(2, 3)], 2, "do not divide"),
        ("Slice", {"slice_point": 1}, [(2, 3)], 3, "need 2 slice_point"),
        ("Slice", {"slice_point": 4}, [(2, 3)], 2, "beyond"),
        ("Softmax", {"axis": -3}, [(2, 3)], 1, "axis -3 is outside"),
        ("Softmax", {}, [(2, 3), (2,)], 1, "mask .* do not broadcast"),
        ("Softmax", {}, [(1, 3), (2, 3)], 1, "would enlarge"),
        ("Softmax", {}, [(2, 3), (1, 2, 3)], 1, "would enlarge"),
        ("SoftmaxWithLoss", {}, [(2, 3), (2, 3)], 1, "6 labels for 2 predictions"),
        ("SoftmaxWithLoss", {}, [(2, 0), (2,)], 1, "no classes"),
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
