import math
import re
import struct

import pytest
import torch

from torchdag.kernels import indices

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16]
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def convert(ops, labels, count, ignore_label=None):
    out = torch.full(labels.shape, 99, device=labels.device)
    ops.indices(labels, count, ignore_label, out)
    return out.tolist()


@pytest.mark.parametrize("label_dtype", INTEGERS + FLOATS, ids=str)
def test_any_dtype_and_strides(ops, device, label_dtype):
    labels = torch.tensor([[0, 9, 100], [3, 100, 1]], device=device).to(label_dtype)
    assert convert(ops, labels, 101) == [[0, 9, 100], [3, 100, 1]]
    assert convert(ops, labels.t(), 10, 100) == [[0, 3], [9, -1], [-1, 1]]
    assert convert(ops, labels[0, 1].expand(3), 10) == [9, 9, 9]
    assert convert(ops, labels[0, 1], 10) == 9
    assert convert(ops, labels[:0], 0) == []


def test_booleans(ops, device):
    assert convert(ops, torch.tensor([True, False], device=device), 2) == [1, 0]


@pytest.mark.parametrize("ignore_label", [-100, -1, 0, 255])
def test_any_label_can_be_ignored(ops, device, ignore_label):
    assert convert(ops, torch.tensor([1.0, ignore_label], device=device), 2, ignore_label) == [1, -1]


def test_the_ignored_label_is_not_rounded_to_the_labels_dtype(ops, device):
    assert convert(ops, torch.tensor([255], dtype=torch.uint8, device=device), 256, -1) == [255]
    assert convert(ops, torch.tensor([256], dtype=torch.bfloat16, device=device), 300, 257) == [256]
    assert convert(ops, torch.tensor([2**60], device=device), 2**61, 2**60 + 1) == [2**60]


@pytest.mark.parametrize(
    "shown", ["10", "12", "-1", "0.1", "-0.5", "2.0000002", "255.5", "1234567", "1e+30", "nan", "inf", "-inf"]
)
def test_a_bad_label_is_named(ops, device, shown):
    labels = torch.tensor([1, 255, float(shown), math.pi], device=device)
    with pytest.raises(IndexError, match=re.escape(f"index {shown} is not a whole number from 0 to 9")):
        convert(ops, labels, 10, 255)


@pytest.mark.parametrize("label", [-1, 10, 2**62 + 1])
def test_a_bad_integer_label_is_named(ops, device, label):
    with pytest.raises(IndexError, match=f"index {label} is not a whole number from 0 to 9"):
        convert(ops, torch.tensor([label], device=device), 10)


@pytest.mark.parametrize("mask_dtype", [torch.int64, torch.int8, *FLOATS], ids=str)
def test_a_mask_hides_its_zeros_unless_it_is_additive(ops, device, mask_dtype):
    mask = torch.tensor([[0, -1], [3, -9]], dtype=mask_dtype, device=device).t()
    ops.masked_places(mask, out := torch.empty(2, 2, dtype=torch.bool, device=device))
    assert out.tolist() == [[True, False], [False, False]]
    with pytest.raises(ValueError, match="-10 or less"):
        ops.masked_places(mask - 1, out)


def test_bad_arguments(ops, device):
    labels, out = torch.zeros(4, device=device), torch.zeros(8, dtype=torch.int64, device=device)
    for arguments, message in [
        ((labels, 2, None, out), "out has shape"),
        ((labels, 2, None, out[::2]), "out must be contiguous"),
        ((labels, 2, None, out[:4].int()), "out has dtype"),
        ((labels, 2, None, out[:4].to("meta")), "out is on device"),
        ((labels, -1, None, out[:4]), "count is -1"),
        ((labels.cfloat(), 2, None, out[:4]), "expected a real one"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.indices(*arguments)


def flag(ops, labels, count, wraps=False, ignore_label=None, site=7, record=None):
    """The indices, the record and the notice."""
    if not labels.is_cuda and ops is torch.ops.torchdag:
        pytest.skip("the CPU has no need of this kernel")
    out = torch.full(labels.shape, 99, device=labels.device)
    record = out.new_zeros(4) if record is None else record
    notice = torch.zeros(1, dtype=torch.int64, pin_memory=labels.is_cuda)
    ops.flag_indices(labels, count, wraps, ignore_label, -5, site, out, record, notice)
    return out.tolist(), record.tolist(), notice.item()


@pytest.mark.parametrize("label_dtype", INTEGERS + FLOATS, ids=str)
def test_good_labels_set_no_flag(ops, device, label_dtype):
    labels = torch.tensor([[0, 9, 100], [3, 100, 1]], device=device).to(label_dtype)
    assert flag(ops, labels.t(), 10, ignore_label=100) == ([[0, 3], [9, -5], [-5, 1]], [0] * 4, 0)
    assert flag(ops, labels[0, 1], 10) == (9, [0] * 4, 0)
    assert flag(ops, labels[:0], 0) == ([], [0] * 4, 0)


@pytest.mark.parametrize("label", [10, -1, 2**62 + 1, 10.0, 0.5, -0.5, 1e30, math.inf])
@pytest.mark.parametrize("size", [1, 1000])
def test_a_bad_label_becomes_zero_and_goes_on_record(ops, device, label, size):
    labels = torch.tensor([*[3] * (size - 1), label], dtype=type(label), device=device)
    bits = label if isinstance(label, int) else struct.unpack("q", struct.pack("d", label))[0]
    assert flag(ops, labels, 10) == ([*[3] * (size - 1), 0], [1, 7, 10, bits], 1)


def test_nan_and_true_can_be_bad_labels(ops, device):
    assert flag(ops, torch.tensor([math.nan], device=device), 10)[1][:3] == [1, 7, 10]
    assert flag(ops, torch.tensor([False, True], device=device), 1) == ([0, 0], [1, 7, 1, 1], 1)


def test_labels_may_count_from_the_end(ops, device):
    assert flag(ops, torch.tensor([-3, 2], device=device), 3, wraps=True) == ([-3, 2], [0] * 4, 0)
    assert flag(ops, torch.tensor([-4, 2], device=device), 3, wraps=True) == ([0, 2], [1, 7, 3, -4], 1)


def test_the_first_failure_stays_on_record(ops, device):
    record = torch.zeros(4, dtype=torch.int64, device=device)
    flag(ops, torch.tensor([5], device=device), 3, record=record)
    for label in 1, 9:
        assert flag(ops, torch.tensor([label], device=device), 4, site=8, record=record)[1] == [1, 7, 3, 5]


def test_the_wrapper_allocates_a_contiguous_result(device):
    result = indices(torch.tensor([[0.0, 1.0], [7.0, 2.0]], device=device).t(), 3, ignore_label=7)
    assert result.tolist() == [[0, -1], [1, 2]]
    assert result.is_contiguous() and result.dtype == torch.int64
    assert indices(torch.empty(3, device="meta"), 3).is_meta
