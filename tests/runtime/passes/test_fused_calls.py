"""Each torch call that fusion rewrites, and near misses that it must leave alone, against running it eagerly."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td

aten = torch.ops.aten
NUMBERS = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 30.0, 1e-30, 1e25, math.inf, -math.inf, math.nan]
CALLS = {
    "add": lambda a, b: a.add(b, alpha=0.5),
    "sub": lambda a, b: a.sub(b, alpha=-3),
    "rsub": lambda a, b: torch.rsub(a, b, alpha=2),
    "div": lambda a, b: a / b,
    "floor_div": lambda a, b: a.div(2, rounding_mode="floor"),
    "reciprocal": lambda a, b: 2 / a,
    "sign_of_zero": lambda a, b: 1 / -a,
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=2),
    "clamp": lambda a, b: a.clamp(-1, 0.5),
    "clamp_crossed": lambda a, b: a.clamp(1, -1),
    "clamp_by_tensor": lambda a, b: a.clamp(max=b),
    "clamp_min": lambda a, b: a.clamp_min(b),
    "clamp_max": lambda a, b: a.clamp_max(0),
    **{f"pow_{power}": lambda a, b, power=power: a**power for power in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5)},
    "pow_of_a_number": lambda a, b: 2**a,
    **{name: lambda a, b, name=name: getattr(a, name)(b) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "eq_number": lambda a, b: a == 0.3,
    "logical_not": lambda a, b: a.logical_not(),
    "silu": lambda a, b: F.silu(a),
    "elu": lambda a, b: F.elu(a),
    "elu_scaled": lambda a, b: aten.elu(a, 0.5, 2, 3),
    "softplus": lambda a, b: F.softplus(a) + F.softplus(b, -2, 3),
    "gelu": lambda a, b: F.gelu(a.clamp(-99, 99)) + F.gelu(b.clamp(-99, 99), approximate="tanh"),
    "log1p_and_erf": lambda a, b: a.log1p() * b.erf(),
    "sign": lambda a, b: a.sign(),
    "leaky_relu": lambda a, b: F.leaky_relu(a, 0.2),
    "leaky_relu_backward": lambda a, b: aten.leaky_relu_backward(a, b, 0.2, False),
    "threshold_backward": lambda a, b: aten.threshold_backward(a, b, 0.3),
    "masked_fill_by_tensor": lambda a, b: a.masked_fill(b > 0, b[0, 4]),
    "fill_by_tensor": lambda a, b: a.clone().fill_(b[0, 4]) + a,
    "to_bool": lambda a, b: a.bool() * b,
    "sum_of_bools": lambda a, b: ((a > 0) + (b > 0)) * a,
    "through_half": lambda a, b: a.half().to(a.dtype) + b,
    "through_int": lambda a, b: a.clamp(-9, 9).nan_to_num().int() + b,
    "bits": lambda a, b: (a * 2).view(torch.uint8).bitwise_and(127).view(a.dtype) + b,
    "mean": lambda a, b: (a[:7] * b[:7]).mean(0),
    "count": lambda a, b: (a > b).sum(0, dtype=a.dtype),
    "sum_of_constants": lambda a, b: torch.ones_like(a).sum(0),
    "doubles_between_bools": lambda a, b: (a > 0).double() + 1e-10 > 1,
    "cat_of_mixed_dtypes": lambda a, b: torch.cat([a[:6] > 0, b[6:]]),
    "cat_with_nothing": lambda a, b: torch.cat([a[:0], a * 2, b[:0]]),
    "cat_of_many": lambda a, b: torch.cat([x + 1 for x in a.flatten().split(3)]).view(a.shape),
    "many_calls_and_operands": lambda a, b: sum(
        a.abs() * b[row, column].abs() for row in range(12) for column in range(2, 7)
    ),
    "shifted_in_place": lambda a, b: (x := a * 2)[1:].copy_(x[:-1] + b[1:]).sum(0),
    "transposed_in_place": lambda a, b: (x := a * 2).copy_(x.t() + b),
    "negative_pad": lambda a, b: F.pad(a, (2, -2)),
    "pad_of_nothing": lambda a, b: F.pad(a[:0], (0, 0, 5, 7), value=3),
}


class Apply(td.Layer):
    call: str
    bottom_count = (2, 2)
    replayable = True

    def forward(self, ctx, a, b):
        return CALLS[self.call](a, b).expand(a.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_equals_eager(call, dtype, device):
    numbers = torch.tensor(NUMBERS, dtype=dtype, device=device)
    a, b = (grid.contiguous() for grid in torch.meshgrid(numbers, numbers, indexing="ij"))
    builder = td.Builder()
    builder.add(Apply(call=call), builder.input("a", a.shape), builder.input("b", b.shape), name="y")
    y = builder.build().predict(td.Scope(device, dtype), {"a": a, "b": b})["y"]
    assert_close(y, CALLS[call](a, b).expand(a.shape).to(dtype), equal_nan=True)
