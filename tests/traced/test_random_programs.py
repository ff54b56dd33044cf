"""Random torch programs against autograd. A failure shows the program's text."""

import os
import random

import pytest
import torch
from against_autograd import assert_agrees

import torchdag as td

SEEDS = range(int(os.environ.get("TORCHDAG_EXAMPLES", 25)))

# Every variable is a matrix of the inputs' shape, so any statement fits anywhere. The inputs are small multiples of a
# quarter, and the arithmetic on them is nearly always exact, so ties are common and the same for us as for torch.
# The clones and the `+ 0` are for autograd, which refuses a later write into a tensor that it has saved.
EXPRESSIONS = [
    "{a} + {b}",
    "{a} - 2 * {b}",
    "{a}.clone() * {b}.clone().clamp(-1, 1)",
    "{a} + {b}[:1]",
    "{a}.clone() * row.clone()",
    "{a} - {b}.sum(1, keepdim=True)",
    "{a} + {b}.detach()",
    "torch.maximum({a} + 0, {b} + 0)",
    "torch.minimum({a} + 0, row + 0)",
    "torch.where({a} > {b}, {a}, -{b})",
    "({a} + 0).amax(0) + {b}",
    "({a} + 0).max() - {b}",
    "({a} + 0).max(1, keepdim=True).values + {b}",
    "({a} + 0).abs()",
    "{a}.relu() + 0",
    "({a} + 0).clamp(-0.5, 0.5)",
    "{a}.flip(0).cumsum(1)",
    "torch.cat([{a}[:, 1:], {b}[:, :1]], 1)",
    "{a}.t().contiguous().t() + 0",
    "torch.zeros_like({a})",
]
ALIASES = ["{a}[:]", "{a}.t().t()", "{a}.unsqueeze(1).squeeze(1)", "{a}.view_as({a})"]
PARTS = ["", "[0]", "[1:]", "[:, ::2]", "[:, -1]", ".t()[1]", ".diagonal()", "[1:, :2].t()", ".narrow(1, 1, 2)[None]"]
WRITES = [
    "{a}{part}.add_({b}{part}.clone())",
    "{a}{part}.sub_({b}{part}.clone(), alpha=2)",
    "{a}{part}.copy_({b}{part}.clone())",
    "{a}{part}.mul_(-0.5)",
    "{a}{part}.zero_()",
    "{a}{part}.fill_({b}[0, 0].clone())",
    "{a}{part}.clamp_(min=0)",
    "{a}{part}.masked_fill_({b}{part} > 0, 0.5)",
    "{a}[{b} < 0] = 1",
    "{a}[1:] = row",
    "{a}.detach(){part}.add_(1)",
    "with torch.no_grad(): {a}{part}.add_({b}{part}.clone())",
]


def program_text(seed):
    draws, names = random.Random(seed), ["v0", "v1"]
    lines = ["v0, v1 = x.clone(), y * 1"]
    for _ in range(12):
        words = {"a": draws.choice(names), "b": draws.choice(names), "part": draws.choice(PARTS)}
        kind = draws.choices([EXPRESSIONS, ALIASES, WRITES], [4, 1, 4])[0]
        line = draws.choice(kind).format(**words)
        if kind is not WRITES:
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    lines.append(f"return {' + '.join(names)}, ({names[-1]} * x).tanh()")
    return "def program(x, y, row):\n    " + "\n    ".join(lines)


def quarters(shape, dtype):
    return [torch.randint(-4, 5, size).to(dtype) / 4 for size in (shape, shape, shape[1:])]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_at_two_shapes(seed, dtype):
    torch.manual_seed(seed)
    text, namespace = program_text(seed), {"torch": torch}
    print(text)
    exec(text, namespace)
    net, scope = td.from_torch(namespace["program"], *quarters((3, 4), dtype))
    tolerance = 1e-9 if dtype == torch.float64 else 1e-4
    for shape in ((3, 4), (6, 5)):
        assert_agrees(net, scope, namespace["program"], quarters(shape, dtype), rtol=tolerance, atol=tolerance)
