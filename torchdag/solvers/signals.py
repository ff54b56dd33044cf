"""Turns Ctrl-C, SIGHUP and SIGTERM into requests that a training loop meets between iterations."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torchdag.solvers.settings import Settings


@contextmanager
def listening(settings: Settings, requests: set[str]) -> Iterator[None]:
    """Each signal adds its effect to `requests`. Only the main thread can have handlers."""
    stopping, process = False, os.getpid()

    def hear(effect: str, number: int, frame: object) -> None:
        nonlocal stopping
        if number == signal.SIGTERM and os.getpid() != process:
            # A forked helper, such as a Python layer's loader, has no loop to stop. Its parent waits for it to end.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if stopping and number == signal.SIGINT:
            raise KeyboardInterrupt  # for an iteration that hangs
        stopping |= effect == "stop"
        requests.add(effect)

    effects = {"SIGINT": settings.sigint_effect, "SIGHUP": settings.sighup_effect, "SIGTERM": settings.sigterm_effect}
    with ExitStack() as handlers:
        for name, effect in effects.items():
            if effect and hasattr(signal, name) and threading.current_thread() is threading.main_thread():
                number = getattr(signal, name)
                handlers.callback(signal.signal, number, signal.signal(number, partial(hear, effect)) or signal.SIG_DFL)
        yield
