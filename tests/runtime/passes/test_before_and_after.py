"""Each pass fires on a small net: the calls of its printed trace just before that pass, and just after."""

import re

import pytest
import torch
from torch.nn import functional as F

import torchdag as td
from torchdag.runtime.passes import REQUIRED_PASSES, TRACE_PASSES, usable

PASSES = [function.__name__ for function in TRACE_PASSES]
WEIGHT, FILTERS, STATISTICS = torch.ones(4, 4), torch.ones(2, 2, 3, 3), (torch.zeros(2), torch.ones(2))
WIDE_FILTERS = torch.ones(16, 16, 3, 3)


def net_of(function, shape):
    top_shape = function(torch.ones(shape)).shape

    class Apply(td.Layer):
        replayable = True

        def top_shapes(self, bottoms, tops):
            return [top_shape]

        def forward(self, ctx, bottom):
            return function(bottom)

    b = td.Builder()
    b.add(Apply(), b.input("x", shape), name="y")
    return b.build()


def before_and_after(name, net, shape, device="cpu"):
    """The printed lines, without their origins."""
    if name not in {*usable(frozenset(), torch.device("cpu")), *(function.__name__ for function in REQUIRED_PASSES)}:
        pytest.skip("this machine lacks the pass's kernel")
    net.init(scope := td.Scope(device))
    text = td.explain(lambda: net.predict(scope, {"x": torch.ones(shape)}), "recorded", *PASSES)
    stages = {}
    for section in text.split("\n\n"):
        title, *lines = section.splitlines()
        stages[title.removeprefix("plan 1, ").removesuffix(":")] = [line.partition("| ")[2] for line in lines]
    return stages[list(stages)[list(stages).index(name) - 1]], stages[name]


def calls(lines):
    """The name of each call, with the steps of a fused one."""
    return " ".join(re.match(r"\w+", line.rpartition(" = ")[2].strip())[0] for line in lines)


def through_a_half_part(x):
    half, total, part = x.bfloat16(), x[:, :2].clone(), x.new_zeros((2, 2), dtype=torch.bfloat16)
    return total.add_(part.addmm_(half, half.t()))


CASES = {
    "widen_half_kernels": (
        lambda x: F.fold(x.bfloat16(), 3, 2),
        (4, 4),
        "copy_ col2im copy_ copy_",
        "copy_ copy_ col2im copy_ copy_ copy_",
    ),
    "direct_convolution": (
        lambda x: F.conv2d(x, FILTERS),
        (1, 2, 3, 3),
        "convolution copy_",
        "gemm copy_ copy_",
    ),
    "direct_depthwise": (
        lambda x: F.conv2d(x, FILTERS[:, :1], groups=2),
        (1, 2, 3, 3),
        "convolution copy_",
        "copy_ copy_ gemm copy_ copy_",
    ),
    "winograd": (
        lambda x: F.conv2d(x, WIDE_FILTERS),
        (1, 16, 30, 30),
        "copy_ gemm copy_ copy_",
        "copy_ winograd_filters winograd copy_ copy_",
    ),
    "expand_matrix_vector": (lambda x: x.bmm(x[:, :, :1]), (2, 3, 3), "bmm copy_", "mul sum copy_"),
    "fuse_epilogues": (lambda x: (x @ WEIGHT * WEIGHT[0] + x).relu(), (2, 4), "gemm mul add relu", "gemm"),
    "direct_pooling": (
        lambda x: F.max_pool2d(x, 2),
        (1, 1, 2, 2),
        "max_pool2d_with_indices copy_",
        "max_pool copy_ copy_ copy_",
    ),
    "direct_layer_norm": (
        lambda x: F.layer_norm(x, (4,)),
        (2, 4),
        "native_layer_norm copy_",
        "normalize_rows copy_ copy_ copy_ copy_",
    ),
    "expand_batch_norm": (
        lambda x: F.batch_norm(x, *STATISTICS),
        (3, 2),
        "native_batch_norm copy_",
        "add rsqrt sub mul copy_ copy_",
    ),
    "accurate_batch_norm": (
        lambda x: F.batch_norm(x, None, None, training=True),
        (3, 2),
        "native_batch_norm copy_",
        "mean sub pow mean add rsqrt sub mul copy_ copy_ copy_ copy_",
    ),
    "drop_dead_calls": (lambda x: (x.sin(), x.cos())[1], (2,), "sin cos copy_", "cos copy_"),
    "sum_in_float32": (through_a_half_part, (2, 4), "copy_ copy_ fill_ addmm_ add_ copy_", "copy_ copy_ addmm_ copy_"),
    "round_half_products": (through_a_half_part, (2, 4), "copy_ copy_ addmm_ copy_", "copy_ copy_ mm add_ copy_"),
    "fold_sums": (lambda x: x @ WEIGHT + x, (2, 4), "mm add copy_", "addmm copy_"),
    "elide_copies": (lambda x: x.sin().clone(), (2,), "sin copy_ copy_", "sin"),
    "direct_gemm": (lambda x: x @ WEIGHT, (2, 4), "mm", "gemm"),
    "skip_zeroing": (lambda x: torch.zeros(2, 4).addmm_(x, WEIGHT), (2, 4), "fill_ gemm", "gemm"),
    "join_in_place": (lambda x: torch.cat([x.exp(), x.tanh()]), (2,), "exp tanh cat", "exp tanh copy_ copy_"),
    "fuse_elementwise": (lambda x: (x * x + x).tanh(), (2,), "mul add tanh", "fused mul_add tanh"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_changes_the_calls(name):
    function, shape, *expected = CASES[name]
    assert [calls(lines) for lines in before_and_after(name, net_of(function, shape), shape)] == expected


def test_hoist_from_loops():
    b = td.Builder()
    b.add(td.layers.Add(), b.add(td.layers.Exp(), b.input("x", (2, 4))), b.input("h_prev", (2, 4)), name="h")
    before, after = before_and_after("hoist_from_loops", td.unroll(b.build(), {"h_prev": "h"}), (5, 2, 4))
    assert calls(before) == "fill_ copy_ for exp add copy_ copy_"
    assert calls(after) == "fill_ copy_ exp for add copy_ copy_"


@pytest.mark.parametrize(
    ("mixes_rows", "expected"), [(False, "side for gemm fused tanh for gemm fused tanh"), (True, "")]
)
def test_split_rows(mixes_rows, expected):
    class Cell(td.Layer):
        replayable, bottom_count = True, (2, 2)

        def forward(self, ctx, x, h):
            return torch.addmm(x, h.t() if mixes_rows else h, torch.eye(8)).tanh()

    b = td.Builder()
    b.add(Cell(), b.input("x", (8, 8)), b.input("h_prev", (8, 8)), name="h")
    before, after = before_and_after("split_rows", td.unroll(b.build(), {"h_prev": "h"}), (5, 8, 8))
    assert "for gemm fused tanh" in calls(before)
    assert calls(after) == calls(before).replace("for gemm fused tanh", expected or "for gemm fused tanh")


def test_carry_in_place():
    b = td.Builder()
    total = b.add(td.layers.Add(), b.input("x", (2, 4)), b.input("h_prev", (2, 4)), name="h")
    b.add(td.layers.TanH(), total, name="y")
    before, after = before_and_after("carry_in_place", td.unroll(b.build(), {"h_prev": "h"}, ["y"]), (5, 2, 4))
    assert "h_final[2x4 at 8 +8/frame] = add(" in "".join(before)
    assert "h_final[2x4] = add(" in "".join(after)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pack_weights", ["gemm copy_", "zero_ copy_ gemm copy_"]),
        ("prepare_weights", ["zero_ copy_ gemm copy_", "gemm copy_"]),
    ],
)
def test_weights_are_packed_once(name, expected):
    b = td.Builder()
    b.add(td.layers.Convolution(num_output=3, kernel_size=2), b.input("x", (1, 2, 4, 4)), name="y")
    assert [calls(lines) for lines in before_and_after(name, b.build(), (1, 2, 4, 4))] == expected


def test_channels_last():
    shape = 1, 2, 4, 5
    before, after = before_and_after("channels_last", net_of(lambda x: F.conv2d(x, FILTERS).relu(), shape), shape)
    assert before[1] == "y[1x2x2x3] = relu(%1[1x2x2x3])"
    assert after[1] == "y[1x2x2x3 strides 12,1,6,2] = relu(%1[1x2x2x3 strides 12,1,6,2])"


def test_defer_checks():
    net = net_of(lambda x: x.gather(1, x.long()), (2, 4))
    before, after = before_and_after("defer_checks", net, (2, 4), "meta")
    assert calls(before) == "copy_ copy_ gather"
    assert calls(after) == "copy_ copy_ flag_indices gather masked_fill_"


def test_every_pass_has_a_case():
    apart = "hoist_from_loops", "split_rows", "carry_in_place", "pack_weights", "prepare_weights", "channels_last"
    assert {*CASES, *apart, "defer_checks"} == set(PASSES)
