"""How the benchmarks time rivals."""

import statistics
import time
from collections.abc import Callable

import torch

ROUNDS = 15
ROUND_SECONDS = 0.1
LONG_SECONDS, LONG_ROUNDS = 1, 5  # calls that take so long need no warming and no repeats


def seconds_per_call(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def race(
    calls: dict[str, Callable[[], object]], device: torch.device, *, pause: float = 0, turns: int = ROUNDS
) -> dict[str, float]:
    """Each call's median time. The calls take turns, so that a busy moment slows them all.

    A `pause` before each turn lets the threads of other engines stop spinning.
    """
    for call in calls.values():
        call()
    if min(seconds_per_call(call, 1, device) for call in calls.values()) > LONG_SECONDS:
        rounds = [{name: seconds_per_call(call, 1, device) for name, call in calls.items()} for _ in range(LONG_ROUNDS)]
        return {name: statistics.median(times[name] for times in rounds) for name in calls}
    repeats = {name: 1 + int(ROUND_SECONDS / seconds_per_call(call, 3, device)) for name, call in calls.items()}

    def turn(name: str) -> float:
        time.sleep(pause)
        calls[name]()  # untimed, while the last rival's threads go to sleep and caches fill
        return seconds_per_call(calls[name], repeats[name], device)

    rounds = [{name: turn(name) for name in calls} for _ in range(turns)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}
