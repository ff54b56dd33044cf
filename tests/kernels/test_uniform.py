import pytest
import torch

from torchdag.kernels import twins, uniform


def draw(ops, device, key, stream, size):
    out = torch.empty(size, device=device)
    ops.uniform(torch.tensor([key], device=device), stream, out)
    return out.cpu()


def reference(key, stream, index):
    """The hash in Python's own integers."""

    def mix(bits, width, shifts, multipliers):
        for shift, multiplier in zip(shifts, (*multipliers, 1), strict=True):
            bits %= 2**width
            bits = (bits ^ (bits >> shift)) * multiplier
        return bits

    def mix64(bits):
        return mix(bits, 64, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))

    def mix32(bits):
        return mix(bits, 32, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))

    golden = 0x9E3779B97F4A7C15
    seed = mix64(mix64(mix64(key + golden) + stream * golden) + (index >> 32) * golden)
    return (mix32(mix32(index ^ seed) + (seed >> 32)) >> 8) / 2**24


@pytest.mark.parametrize("key, stream", [(0, 0), (1, 7), (-1, -1), (2**63 - 1, 2**63 - 1), (-(2**63), 2**40)])
def test_a_draw_depends_only_on_key_stream_and_index(ops, device, key, stream):
    expected = [reference(key, stream, index) for index in range(70)]
    for size in 0, 1, 17, 70:
        assert draw(ops, device, key, stream, size).tolist() == expected[:size]


def test_the_kernel_and_the_twin_give_the_same_bits(native, device):
    assert torch.equal(draw(native, device, 5, 3, 300_001), draw(twins, "cpu", 5, 3, 300_001))


def test_draws_are_uniform(ops, device):
    draws = draw(ops, device, 0, 0, 2**18)
    assert draws.min() >= 0 and draws.max() < 1
    # Consecutive pairs over a 16 by 16 grid. Chi-squared has mean 255 and deviation 23.
    cells = (draws * 16).long().view(-1, 2)
    counts = torch.bincount(cells[:, 0] * 16 + cells[:, 1], minlength=256)
    assert 165 < ((counts - 512) ** 2 / 512).sum() < 345


def test_neighbouring_keys_and_streams_are_independent(ops, device):
    size = 2**14
    rows = torch.stack([draw(ops, device, key, stream, size) for key in range(6) for stream in range(6)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 5 / size**0.5
    # Nor are they the same numbers in another order: only birthday collisions among 2**24 values repeat.
    assert len(rows.unique()) > 0.98 * rows.numel()


def test_bad_arguments(ops, device):
    key, out = torch.tensor([1], device=device), torch.empty(4, device=device)
    for arguments, message in [
        ((key.int(), 0, out), "key has dtype"),
        ((key[:0], 0, out), "key has 0 elements"),
        ((key.to("cpu" if key.is_cuda else "meta"), 0, out), "key is on device"),
        ((key, 0, out.double()), "out has dtype"),
        ((key, 0, out[::2]), "out must be contiguous"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.uniform(*arguments)


def test_in_a_cuda_graph(capture, ops):
    key, out = torch.tensor([1], device="cuda"), torch.empty(100, device="cuda")
    ops.uniform(key, 4, out)
    replay = capture(lambda: ops.uniform(key, 4, out))
    key.fill_(2)
    replay()
    assert torch.equal(out.cpu(), draw(twins, "cpu", 2, 4, 100))


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_the_wrapper_allocates_beside_the_key(device, shape):
    draws = uniform(torch.tensor(3, device=device), 1, shape)
    assert draws.shape == shape and draws.device.type == device
    assert draws.flatten().tolist() == [reference(3, 1, index) for index in range(draws.numel())]


def test_the_twin_reads_nothing_on_the_host():
    assert uniform(torch.tensor([3], device="meta"), 1, (5,)).is_meta
