"""Memory, the cost of planning, and how both grow."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import workloads
from torch_twin import TorchTwin
from training import Iteration, new_scope, our_step, random_batch, through_time, torch_step

import torchdag as td


def peak_megabytes(call: Iteration) -> tuple[float, float]:
    """The most that torch's allocator holds beyond what it did before: in the first call, and in the next two."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
        with torch.profiler.record_function("later"):
            call(), call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = list(itertools.accumulate(event.nbytes() for event in events))
    later = [event.name() for event in events].index("later")
    return max(held[:later]) / 1e6, max(held[later:]) / 1e6


def seconds(call: Iteration) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _lstm(**options: bool) -> Callable[[int], Iteration]:
    cell = workloads.CELLS["lstm-small"]()
    net, scope = td.unroll(cell, td.cells.states(cell), ["h"], **options), new_scope(cell)
    return lambda frames: partial(through_time, net, scope, *torch.randn(2, frames, 16, 64))


def _predict(prototxt: Path) -> Callable[[int], Iteration]:
    """By the number of an image size: 0 is the declared one, and up to 3 they lack a row, a column or both."""
    net = td.Net.load(prototxt, phase="test")
    scope, (name,) = new_scope(net), net.inputs
    channels, height, width = net.shapes[name][1:]
    return lambda less: partial(
        net.predict, scope, {name: torch.randn(1, channels, height - less // 2, width - less % 2)}
    )


def memory(models: dict[str, Path]) -> Iterator[tuple[str, float, float]]:
    net = workloads.resnet20()
    batch = random_batch(net)
    yield "resnet20, Solver.step", *peak_megabytes(our_step(net, batch))
    yield "resnet20, eager torch", *peak_megabytes(torch_step(TorchTwin(net, new_scope(net)), batch))
    for name, prototxt in models.items():
        yield f"{name}, predict", *peak_megabytes(_predict(prototxt)(0))
    for frames, recompute in itertools.product((100, 1600), (False, True)):
        yield f"lstm-small, {frames=}, {recompute=}", *peak_megabytes(_lstm(recompute=recompute)(frames))


def _first_and_later(calls: list[Iteration]) -> tuple[float, float]:
    """Medians, in milliseconds."""
    times = [(seconds(call), min(seconds(call) for _ in range(5))) for call in calls]
    return tuple(1e3 * statistics.median(column) for column in zip(*times, strict=True))


def new_shapes(models: dict[str, Path]) -> Iterator[tuple[str, float, float]]:
    yield "lstm-small, a new length", *_first_and_later([*map(_lstm(), range(60, 69))])
    for name, prototxt in models.items():
        yield f"{name}, a new size", *_first_and_later([*map(_predict(prototxt), range(4))])


def starts(models: dict[str, Path]) -> Iterator[tuple[str, float]]:
    for name, prototxt in models.items():
        yield name, seconds(lambda: _predict(prototxt)(0)())  # noqa: B023


def growth() -> Iterator[tuple[str, float, float, float]]:
    """The first call, a later one and memory, as multiples of those at a tenth of the size."""

    def deep(layers: int) -> Iteration:
        net = workloads.mlp(32, *[64] * (layers + 1))
        return our_step(net, random_batch(net))

    def measure(make: Callable[[int], Iteration], size: int) -> tuple[float, ...]:
        return *_first_and_later([make(size) for _ in range(5)]), peak_megabytes(make(size))[1]

    for name, make, size in (("layers", deep, 50), ("frames", lambda frames: _lstm()(frames), 64)):
        small, large = measure(make, size), measure(make, 10 * size)
        yield f"{size} to {10 * size} {name}", *(after / before for before, after in zip(small, large, strict=True))
