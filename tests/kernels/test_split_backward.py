import os

import numpy as np
import pytest
import torch

from torchdag.kernels import sum_diffs


def reference(tops):
    """Summed in order by numpy and rounded once, so a kernel has to match it exactly."""
    dtype = tops[0].dtype
    total = np.zeros(tops[0].shape, np.float64 if dtype == torch.float64 else np.float32)
    for top in tops:
        total += top.cpu().double().numpy().astype(total.dtype)
    return torch.from_numpy(total).to(tops[0].device, dtype)


def check(ops, tops, bottom):
    expected = reference(tops)
    ops.split_backward(tops, bottom)
    torch.testing.assert_close(bottom, expected, rtol=0, atol=0, equal_nan=True)


def test_every_small_size_and_nothing_beyond_it(ops, dtype, randn):
    for size in range(70):
        memory = randn(size + 64, dtype=dtype).fill_(7)
        check(ops, [randn(size, dtype=dtype) for _ in range(3)], memory[32 : 32 + size])
        assert (memory[:32] == 7).all() and (memory[32 + size :] == 7).all()


@pytest.mark.parametrize("count, size", [(1, 99), (2, 200_003), (8, 50_001), (128, 75), (129, 75), (1100, 203)])
def test_any_number_of_tops(ops, dtype, randn, count, size):
    tops = [randn(size, dtype=dtype) for _ in range(count)]
    before = torch.stack(tops)
    check(ops, tops, randn(size, dtype=dtype))
    assert torch.equal(torch.stack(tops), before)


def test_no_tops_give_zeros(ops, randn):
    for bottom in randn(4, 5), randn(4, 10)[:, ::2]:
        ops.split_backward([], bottom)
        assert not bottom.any()


@pytest.mark.parametrize("offsets", [(1, 1, 1), (0, 3, 0), (0, 0, 5)])
def test_any_alignment(ops, dtype, randn, offsets):
    *tops, bottom = (randn(1001, dtype=dtype, offset=offset) for offset in offsets)
    check(ops, tops, bottom)


LAYOUTS = {
    "contiguous": lambda make: make(2, 3, 4, 5),
    "channels_last": lambda make: make(2, 4, 5, 3).permute(0, 3, 1, 2),
    "strided": lambda make: make(2, 3, 4, 10)[..., ::2],
    "expanded": lambda make: make(1, 3, 1, 1).expand(2, 3, 4, 5),
}


@pytest.mark.parametrize("bottom_layout", ["contiguous", "channels_last", "strided"])
def test_any_layout(ops, dtype, randn, bottom_layout):
    def make(layout):
        return LAYOUTS[layout](lambda *shape: randn(*shape, dtype=dtype))

    for layout in LAYOUTS:
        check(ops, [make(layout), make(layout)], make(bottom_layout))
    check(ops, [make(layout) for layout in LAYOUTS], make(bottom_layout))


@pytest.mark.parametrize("count, position", [(1, 0), (3, 0), (3, 2), (300, 0), (300, 299)])
def test_the_bottom_may_be_a_top(ops, dtype, randn, count, position):
    tops = [randn(101, dtype=dtype) for _ in range(count)]
    check(ops, tops, tops[position])


def test_the_bottom_may_overlap_a_top(ops, randn):
    memory, square = randn(1000), randn(20, 20)
    check(ops, [memory[:-2], memory[2:]], memory[1:-1])
    check(ops, [square, square.t()], square)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_scalars_and_special_values(ops, dtype, randn, device):
    check(ops, [randn(dtype=dtype), randn(dtype=dtype)], randn(dtype=dtype))
    largest = torch.finfo(dtype).max
    tops = torch.tensor([[np.nan, np.inf, np.inf, largest], [1, 1, -np.inf, -largest]], dtype=dtype, device=device)
    check(ops, list(tops), randn(4, dtype=dtype))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_types_are_rounded_once(ops, device, half):
    # Adding 1 to 4096 changes nothing in either type.
    tops = [torch.full((40,), value, dtype=half, device=device) for value in [4096] + [1] * 256]
    ops.split_backward(tops, tops[0])
    assert (tops[0] == 4352).all()


def test_more_elements_than_an_int32_counts(native, device):
    roomy_gpu = device == "cuda" and torch.cuda.mem_get_info()[0] > 16 * 2**30
    if not roomy_gpu and not os.environ.get("TORCHDAG_TEST_HUGE"):
        pytest.skip("takes 4 GiB: set TORCHDAG_TEST_HUGE=1")
    diff = torch.ones(2**31 + 77, dtype=torch.bfloat16, device=device)
    diff[-1] = 2
    native.split_backward([diff, diff, diff], diff)
    assert diff[-1] == 6
    assert all(bound == 3 for part in diff[:-1].split(2**28) for bound in part.aminmax())


def test_bad_arguments(ops, randn):
    with pytest.raises(RuntimeError, match=r"shape \[1\], expected \[4\]"):
        ops.split_backward([randn(4), randn(1)], randn(4))
    with pytest.raises(RuntimeError, match="a top diff has dtype"):
        ops.split_backward([randn(4, dtype=torch.float64)], randn(4))
    with pytest.raises(RuntimeError, match="expected float32, float64, bfloat16 or float16"):
        ops.split_backward([randn(4).long()], randn(4).long())
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.split_backward([randn(4)], randn(1).expand(4))
    elsewhere = randn(4).cpu() if randn(4).is_cuda else randn(4).to("meta")
    with pytest.raises(RuntimeError, match="is on device"):
        ops.split_backward([elsewhere], randn(4))
    with pytest.raises(RuntimeError, match="is on device"):
        ops.split_backward([randn(4)], elsewhere)


@pytest.mark.parametrize("count", [3, 300])
def test_in_a_cuda_graph(capture, native, randn, count):
    tops, bottom = [randn(1001) for _ in range(count)], randn(1001)
    replay = capture(lambda: native.split_backward(tops, bottom))
    tops[-1].add_(1)
    replay()
    assert torch.equal(bottom, reference(tops))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sum_diffs_allocates_a_dense_result(randn, layout):
    tops = [LAYOUTS[layout](randn) for _ in range(2)]
    total = sum_diffs(tuple(tops))
    assert torch.equal(total, reference(tops))
    assert total.untyped_storage().nbytes() == total.nbytes
    assert total.is_contiguous(memory_format=torch.channels_last) == (layout == "channels_last")


def test_a_device_without_a_kernel_gets_the_twin():
    assert sum_diffs([torch.empty(2, 3, device="meta")] * 2).is_meta
