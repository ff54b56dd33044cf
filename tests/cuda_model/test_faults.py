"""Faults that can leave a real GPU unusable for the rest of the process, so only the emulator is given them."""

import sys

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("emulator.native" not in sys.modules, reason="needs the emulator")]


def test_new_memory_is_not_a_number():
    torch.zeros(5, device="cuda")
    assert all(torch.empty(5, dtype=dtype, device="cuda").isnan().all() for dtype in (torch.half, torch.double))


@pytest.mark.parametrize(
    "call", [lambda x: x[x + 2], lambda x: x.gather(0, x - 1), lambda x: torch._assert_async(x[0])]
)
def test_a_check_of_values_is_a_device_side_assert(call):
    with pytest.raises(RuntimeError, match="device-side assert"):
        call(torch.arange(3, device="cuda"))


def test_the_default_stream_cannot_capture():
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


@pytest.mark.parametrize("call", [lambda x: x.item(), lambda x: x.copy_(torch.ones(1), non_blocking=True)])
def test_the_host_spoils_a_capture(call):
    graph, x = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="when stream is capturing"):
            call(x)
        with pytest.raises(RuntimeError, match="previous error"):
            graph.capture_end()
        assert not torch.cuda.is_current_stream_capturing()


def test_a_capture_cannot_end_before_its_other_streams_rejoin():
    graph, origin, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(origin):
        graph.capture_begin()
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            torch.ones(1, device="cuda")
        with pytest.raises(RuntimeError, match="unjoined"):
            graph.capture_end()
