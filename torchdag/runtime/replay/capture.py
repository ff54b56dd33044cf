"""Captures CUDA graphs one at a time, and keeps their memory within a bound."""

from __future__ import annotations

import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Protocol, TypeVar
from weakref import WeakSet

import torch

MEMORY_SHARE = 0.25  # of a device, for all the graphs on it
T = TypeVar("T")

# Held for a capture, a replay or an eviction. While it captures, torch allows no other graph to be used.
lock = threading.RLock()
clock = itertools.count()


class Resident(Protocol):
    """A graph, as far as the bound is concerned."""

    device: torch.device
    bytes: int
    last_used: int

    def evict(self) -> None:
        """Have its owner let go of it."""


residents: WeakSet[Resident] = WeakSet()


def most_bytes(device: torch.device) -> int:
    return int(MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)


def make_room(device: torch.device, needed: int) -> None:
    """Evict the graphs that were used longest ago, until so many bytes more are within the bound."""
    graphs = sorted((graph for graph in residents if graph.device == device), key=lambda graph: graph.last_used)
    excess = needed + sum(graph.bytes for graph in graphs) - most_bytes(device)
    for graph in graphs:
        if excess > 0:
            excess -= graph.bytes
            residents.discard(graph)
            graph.evict()


def capture(device: torch.device, launch: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T, int]:
    """A graph of what the function launches, the function's result, and the bytes that the graph has to itself.

    Nothing runs. What the function allocates lies in the graph's memory.
    """
    with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)), _without_collector():
        _reset_stream(device)
        torch.cuda.empty_cache()  # Only this frees the memory of graphs that are gone, and a capture cannot call it.
        reserved = torch.cuda.memory_reserved(device)
        try:
            graph, result = _capture(device, launch)
            return graph, result, max(torch.cuda.memory_reserved(device) - reserved, 0)
        finally:
            _reset_stream(device)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Python's collector could destroy another graph at any moment, which spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture(device: torch.device, launch: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # Other threads may go on allocating.
    try:
        result = launch()
    except BaseException:
        with suppress(RuntimeError):  # The first error is the telling one.
            _end_capture(graph, pool, device)
        raise
    _end_capture(graph, pool, device)
    return graph, result


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Some versions of torch leave their allocator in the failed capture. The function has had two names.
        for name in "_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool":
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(device.index, pool)  # noqa: SLF001
        raise


def _reset_stream(device: torch.device) -> None:
    """Capture a graph of nothing much, and drop it, which has two effects.

    After a failed capture, torch's generator works again. And in the versions of torch that free a stream's cuBLAS
    workspace with any graph of that stream, each graph gets a workspace in its own memory, which no other can free.
    """
    graph, _ = _capture(device, lambda: torch.zeros(1, device=device))
    graph.reset()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
