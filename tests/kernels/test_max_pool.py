import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

LOWEST = torch.finfo(torch.float32).min
# The height and width of the kernel, the stride and the pad.
WINDOWS = [(1, 1, 1, 1, 0, 0), (2, 2, 2, 2, 0, 0), (3, 3, 2, 2, 1, 1), (3, 2, 1, 3, 2, 0), (1, 4, 3, 1, 0, 3)]
WINDOWS += [(7, 8, 1, 1, 0, 0), (2, 2, 5, 5, 0, 0)]


@pytest.fixture
def device():
    """Pooling has no kernel for a GPU."""
    return "cpu"


def channels_last(values):
    """With a border around the image and more channels on both sides, so that no stride can be guessed."""
    n, channels, height, width = values.shape
    page = torch.full((n, height + 2, width + 2, channels + 2), 99.0)
    return page[:, 1:-1, 1:-1, 1:-1].permute(0, 3, 1, 2).copy_(values)


def assert_border_intact(blob):
    assert blob.new_empty(0).set_(blob.fill_(99).untyped_storage()).eq(99).all()


def reference(x, window, rounding):
    """The top, and each winner's place. Windows that hang over the edge see only the lowest number there."""
    kernel, stride, pad = window[:2], window[2:4], window[4:]
    sizes = [rounding((n + 2 * p - k) / s) + 1 for n, k, s, p in zip(x.shape[2:], kernel, stride, pad, strict=True)]
    padded = F.pad(x, (pad[1], 20, pad[0], 20), value=LOWEST)
    windows = padded.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1])[:, :, : sizes[0], : sizes[1]]
    top, winners = windows.flatten(4).max(4)
    return top, winners.masked_fill(top == LOWEST, -1).float()


def check(ops, x, window, rounding):
    leaf = x.clone().requires_grad_()
    wanted, places = reference(leaf, window, rounding)
    wanted.backward(top_diff := torch.arange(wanted.numel()).remainder(7).sub(3).float().view(wanted.shape))
    top, alone, winners, diff = (channels_last(torch.full_like(like, math.nan)) for like in (places,) * 3 + (x,))
    ops.max_pool(channels_last(x), window, top, winners)
    ops.max_pool(channels_last(x), window, alone, None)
    ops.max_pool_backward(channels_last(top_diff), winners, window, diff)
    assert_close([top, alone, winners, diff], [wanted, wanted, places, leaf.grad], rtol=0, atol=0)
    for blob in (top, alone, winners, diff):
        assert_border_intact(blob)


@pytest.mark.parametrize("rounding", [math.floor, math.ceil])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_the_first_maximum_wins_and_gets_the_diff(ops, window, rounding, randn):
    for channels in (1, 7, 8, 15, 16, 17, 40):
        check(ops, randn(2, channels, 7, 8).round() - 1, window, rounding)


def test_a_blob_that_threads_share(ops, randn, threads):
    threads(3)
    check(ops, randn(7, 33, 31, 29), (3, 3, 2, 2, 1, 1), math.ceil)


@pytest.mark.parametrize("channels", [1, 19])
def test_a_nan_spreads_and_minus_infinity_stays(ops, channels):
    rows = [[math.nan, 1], [1, math.nan], [math.inf, 1], [-math.inf, 1], [-math.inf, -math.inf]]
    x = channels_last(torch.tensor(rows).expand(1, channels, 5, 2))
    top, winners = (channels_last(torch.zeros(1, channels, 5, 1)) for _ in range(2))
    ops.max_pool(x, (1, 2, 1, 1, 0, 0), top, winners)
    wanted = torch.tensor([math.nan, math.nan, math.inf, 1, -math.inf])
    assert_close(top[0, :, :, 0], wanted.expand(channels, 5), rtol=0, atol=0, equal_nan=True)
    assert winners[0, :, :, 0].tolist() == [[0, 1, 0, 1, 0]] * channels


def test_an_infinite_diff_reaches_only_the_winner(ops):
    diff = torch.ones(1, 1, 1, 3)
    ops.max_pool_backward(torch.full((1, 1, 1, 1), math.inf), torch.ones(1, 1, 1, 1), (1, 3, 1, 1, 0, 0), diff)
    assert diff.flatten().tolist() == [0, math.inf, 0]


def test_blobs_that_do_not_fit_are_refused(native):
    x, top, window = channels_last(torch.ones(1, 3, 4, 4)), channels_last(torch.ones(1, 3, 2, 2)), (2, 2, 2, 2, 0, 0)
    for arguments in [
        (x.contiguous(), window, top, None),
        (x.double(), window, top, None),
        (x[:, :2], window, top, None),
        (x, window[:4], top, None),
        (x, window, top, x),
    ]:
        with pytest.raises(RuntimeError, match="max_pool"):
            native.max_pool(*arguments)
