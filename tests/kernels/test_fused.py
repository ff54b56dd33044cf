import itertools
import math
import platform

import pytest
import torch
from torch.testing import assert_close

from torchdag.kernels import twins
from torchdag.kernels.formulas import NUMBERS, SUM

aten = torch.ops.aten
REFERENCES = {
    "copy": lambda a, b, c: a,
    "mul_add": lambda a, b, c: torch.addcmul(c, a, b),
    "where": lambda a, b, c: torch.where(a.bool(), b, c),
    "threshold_backward": lambda a, b, c: torch.where(b <= c, 0, a),
    **{
        name: lambda a, b, c, name=name: getattr(aten, name)(a)
        for name in ("relu", "abs", "sqrt", "rsqrt", "exp", "expm1", "log1p", "erf", "sigmoid", "tanh")
    },
    **{
        name: lambda a, b, c, name=name: getattr(aten, name)(a, b)
        for name in ("add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "gt", "ge")
    },
    "sigmoid_backward": lambda a, b, c: aten.sigmoid_backward(a, b),
    "tanh_backward": lambda a, b, c: aten.tanh_backward(a, b),
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 30.0, -200.0, math.inf, -math.inf, math.nan]
# A tile has 128 to 512 elements, they move in runs of 16, and the largest shapes are shared among threads.
SHAPES = [(1, 1), (1, 15), (3, 16), (40, 17), (700, 1), (600, 3), (2, 255), (3, 257), (2, 512), (3, 513), (1, 1100)]
SHAPES += [(3, 5, 7), (2, 3, 50, 33), (1, 70001), (2100, 33), (5, 41, 530)]


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def kernel(native, device):
    """For what the twin does not promise."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key("torchdag::fused", device.upper()):
        pytest.skip("this device runs the twin")
    return native


@pytest.fixture
def whole(randn, dtype):
    """Makes whole numbers, for which every order of summing gives the same result."""
    return lambda *shape: randn(*shape, dtype=dtype, offset=1).mul_(2).round_()


def code(*instructions):
    """Each is a formula, its result and its arguments."""
    return [
        number
        for name, result, *arguments in instructions
        for number in (SUM if name == "sum" else NUMBERS[name], result, *(arguments * 3)[:3])
    ]


def layouts(make, shape):
    *planes, rows, columns = shape
    return {
        "dense": make(*shape),
        "padded": make(*planes, rows + 1, columns + 3)[..., 1:, 2:-1],
        "gaps": make(*planes, rows, 2 * columns)[..., ::2],
        "reversed axes": make(*shape[::-1]).permute(*reversed(range(len(shape)))),
    }


@pytest.mark.parametrize("name", NUMBERS)
def test_each_formula_on_all_kinds_of_numbers(ops, name, dtype, device):
    inputs = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype, device=device)] * 3).t().contiguous()[:, None]
    out = torch.empty_like(inputs[0])
    ops.fused(code((name, 3, 0, 1, 2)), [], list(inputs), [out], [])
    assert_close(out, REFERENCES[name](*inputs).to(dtype), equal_nan=True)


@pytest.mark.parametrize("name", ["exp", "expm1", "sigmoid", "tanh", "log1p", "erf"])
def test_float32_functions_are_good_to_a_few_units_in_the_last_place(ops, name, device):
    if ops is twins and name == "erf" and platform.machine() != "x86_64":
        pytest.skip("torch's own erf has no digits near 0 on ARM")
    sizes = torch.logspace(-44, 38, 50_000, dtype=torch.float64).float()
    x = torch.cat([sizes, -sizes, torch.linspace(-110, 95, 200_000), torch.linspace(-2, 2, 200_000)])[None]
    out = torch.empty_like(x, device=device)
    ops.fused(code((name, 1, 0)), [], [x.to(device)], [out], [])
    exact, limits = getattr(torch, name)(x.double()), torch.finfo(torch.float32)
    exact[exact.float().isinf()] = math.inf
    # A sigmoid is 0 once exp(-x) overflows, but exp and tanh reach the subnormal numbers.
    floor = limits.tiny if name == "sigmoid" else limits.tiny * limits.eps
    assert_close(out.cpu().double(), exact, rtol=3 * limits.eps, atol=floor, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_inputs_may_be_strided_or_broadcast(ops, shape, whole):
    inputs = list(layouts(whole, shape).values())
    for kept in itertools.product([False, True], repeat=len(shape)):
        inputs.append(whole(*(size if keep else 1 for size, keep in zip(shape, kept, strict=True))).expand(shape))
    for first, second in zip(inputs, inputs[::-1], strict=True):
        out = whole(*shape)
        ops.fused(code(("mul_add", 2, 0, 3, 1)), [100], [first, second], [out], [])
        assert torch.equal(out, first * 100 + second)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_strided_output_may_be_its_input_and_nothing_around_it_is_written(ops, shape, whole):
    for name, out in layouts(whole, shape).items():
        memory = out.new_empty(0).set_(out.untyped_storage())
        wanted, other, old = memory.clone(), whole(*shape), whole(*shape)
        before = out.clone()
        wanted.as_strided(shape, out.stride(), out.storage_offset()).sub_(other)
        ops.fused(code(("copy", 3, 0), ("sub", 2, 0, 1)), [], [out, other], [out, old], [])
        assert torch.equal(memory, wanted), name
        assert torch.equal(old, before), name


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_inputs_and_outputs_may_be_bool(ops, shape, whole):
    def truths(*sizes):
        return whole(*sizes) > 0

    masks = [*layouts(truths, shape).values()]
    for mask, positive in zip(
        [*masks[1:], truths(shape[-1]).expand(shape)], layouts(truths, shape).values(), strict=True
    ):
        x, out = whole(*shape), whole(*shape)
        ops.fused(code(("where", 2, 0, 1, 4), ("gt", 3, 2, 5)), [-7, 0], [mask, x], [out, positive], [])
        assert torch.equal(out, x.masked_fill(~mask, -7))
        assert torch.equal(positive, mask & (x > 0))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("device", ["cpu"])  # the only one whose kernel sums
def test_sums_overwrite_their_targets_with_the_columns_totals(ops, shape, whole):
    axes = list(range(len(shape) - 1))
    for x in layouts(whole, shape).values():
        factor, out = whole(shape[-1]).expand(shape), whole(*shape)
        sums = [whole(shape[-1]), whole(shape[-1], 3)[:, 1]]
        ops.fused(code(("sum", 0, 0), ("mul", 2, 0, 1), ("sum", 1, 2)), [], [x, factor], [out], sums)
        assert_close([out, *sums], [x * factor, x.sum(axes), (x * factor).sum(axes)], rtol=0, atol=0)
        ops.fused(code(("abs", 1, 0), ("sum", 0, 1)), [], [x], [], sums[:1])
        assert torch.equal(sums[0], x.abs().sum(axes))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("device", ["cpu"])
def test_sums_along_a_planes_rows_and_columns_beside_one_of_all_rows(ops, shape, whole, threads):
    threads(3)
    x, y = whole(*shape), whole(*shape)
    pages = [whole(*shape[:-1], 3), whole(*shape[:-2], 3, shape[-1]), whole(3, shape[-1])]
    wanted = [page.clone() for page in pages]
    wanted[0][..., 1], wanted[1][..., 1, :], wanted[2][1] = (x * y).sum(-1), (x * y).sum(-2), x.flatten(0, -2).sum(0)
    sums = [pages[0][..., 1:2], pages[1][..., 1:2, :], pages[2][1]]
    ops.fused(code(("mul", 2, 0, 1), ("sum", 0, 2), ("sum", 1, 2), ("sum", 2, 0)), [], [x, y], [], sums)
    assert_close(pages, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3, 257), (90, 7)], ids=str)
def test_many_values_may_be_alive_at_once(ops, shape, whole):
    x, out = whole(*shape), whole(*shape)
    multiples = [("copy", 2, 0), *(("add", slot, slot - 1, 0) for slot in range(3, 22))]
    total = [("copy", 1, 2), *(("add", 1, 1, slot) for slot in range(3, 22))]
    ops.fused(code(*multiples, *total), [], [x], [out], [])
    assert torch.equal(out, x * sum(range(1, 21)))


@pytest.mark.parametrize("device", ["cpu"])
def test_the_number_of_threads_changes_no_bit(kernel, randn, threads):
    x, results = randn(5000, 67), []
    for count in (1, 2, 3):
        threads(count)
        results.append((out := torch.empty_like(x), total := torch.empty_like(x[0])))
        kernel.fused(code(("tanh", 1, 0), ("sum", 0, 1)), [], [x], [out], [total])
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    assert_close(total.double(), x.double().tanh().sum(0), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        ([0, 1, 0, 0], "ends inside"),
        ([SUM + 1, 1, 0, 0, 0], "malformed"),
        (code(("copy", 0, 1)), "malformed"),
        (code(("copy", 1, -1)), "malformed"),
        (code(("sum", 0, 0)), "malformed"),
    ],
)
def test_malformed_code_is_refused(kernel, randn, instructions, message):
    with pytest.raises(RuntimeError, match=message):
        kernel.fused(instructions, [], [randn(2, 3)], [randn(2, 3)], [])


def test_tensors_that_do_not_fit_are_refused(kernel, randn):
    x = randn(2, 3)
    for out, sums in [(randn(3, 2), []), (x.double(), []), (x.half(), []), (x, [randn(2)])]:
        with pytest.raises(RuntimeError, match="fused"):
            kernel.fused(code(("copy", 1, 0)), [], [x], [out], sums)
