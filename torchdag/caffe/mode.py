"""What pycaffe sets for the whole process: the device, the random seed and the log. torch's own settings stay."""

from __future__ import annotations

import os
import random
import sys
import time
import warnings
from weakref import WeakKeyDictionary

import torch

from torchdag.errors import RunError
from torchdag.runtime.random import whole_seed
from torchdag.scope import Scope, state_of

_uses_gpu, _gpu = False, 0
_seeds = random.Random()
_scopes: WeakKeyDictionary[Scope, None] = WeakKeyDictionary()
_log_level: int | None = None


def set_mode_cpu() -> None:
    global _uses_gpu
    _uses_gpu = False


def set_mode_gpu() -> None:
    """For the nets and solvers that are made from now on."""
    global _uses_gpu
    _uses_gpu = torch.cuda.is_available()
    if not _uses_gpu:
        warnings.warn("set_mode_gpu: torch sees no GPU. Running on the CPU.", stacklevel=2)


def set_device(device: int) -> None:
    global _gpu
    if (count := torch.cuda.device_count()) and device not in range(count):
        raise RunError(f"set_device takes the number of one of the {count} GPU(s), from 0, not {device!r}.")
    _gpu = device


def set_random_seed(seed: int) -> None:
    """Decides the first weights of later nets, and the Dropout masks of all."""
    _seeds.seed(seed := whole_seed(seed))
    for scope in list(_scopes):
        # Not scope.seed, which would also shuffle the data anew in the middle of an epoch.
        stream = state_of(scope).shared.random
        stream.position = stream.seed, random.Random(seed).getrandbits(60)


def new_scope(seed: int | None = None) -> Scope:
    """Seeded, and on the device of the mode."""
    scope = Scope(f"cuda:{_gpu}" if _uses_gpu else "cpu")
    scope.seed(_seeds.getrandbits(31) if seed is None else seed)
    _scopes[scope] = None
    return scope


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """A level above 0 silences the log, which always goes to stderr."""
    global _log_level
    _log_level = level


def is_logging() -> bool:
    return str(os.environ.get("GLOG_minloglevel", 0) if _log_level is None else _log_level) == "0"  # noqa: SIM112


def log(message: str) -> None:
    if is_logging():
        print(message, file=sys.stderr)


class Timer:
    def __init__(self) -> None:
        self._start = 0.0
        self._stop: float | None = 0.0

    def start(self) -> None:
        if self._stop is not None:
            self._start, self._stop = _now(), None

    def stop(self) -> None:
        if self._stop is None:
            self._stop = _now()

    @property
    def ms(self) -> float:
        self.stop()
        return 1000 * ((self._stop or 0.0) - self._start)


def _now() -> float:
    if _uses_gpu:
        torch.cuda.synchronize(_gpu)
    return time.perf_counter()
