"""Shows a training run on stderr: a bar with the loss, the rate and the time left, and lines to keep."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor

from torchdag.solvers.settings import Report, Settings

_SHOWN_VALUES = 20


def output_lines(outputs: Mapping[str, Tensor]) -> list[str]:
    def shown(value: Tensor) -> str:
        if value.numel() > _SHOWN_VALUES:
            return f"{value.double().mean().item():.6g} (the mean of {value.numel():,} values)"
        return " ".join(f"{number:.6g}" for number in value.flatten().tolist())

    return [f"{name} = {shown(value)}" for name, value in outputs.items()]


class Progress:
    """A log that fails must not end the run: Ctrl-C kills `tee` too, and SIGHUP means that the terminal is gone."""

    def __init__(self, settings: Settings, first: int, last: int | None, visible: bool, *, bar: bool = True) -> None:
        from tqdm.auto import tqdm  # it looks for a notebook, which takes a while

        self._display, self._visible, self._first, self._last = settings.display, visible, first, last
        self._start, self._described = time.monotonic(), 0.0
        # Where stderr is a log file, the lines say all that the bar would.
        hidden = True if not (visible and bar) else None if settings.display else False
        self._bar = tqdm(initial=first, total=last, disable=hidden, mininterval=0.5, dynamic_ncols=True)

    def __call__(self, report: Report) -> None:
        if not self._visible:
            return
        if report.phase == "test":
            title = f"Iteration {report.iteration}, Testing net (#{report.test_net})"
            self._show(f"{title}\n    Test loss: {report.loss:.6g}", "Test", report)
            return
        now, done = time.monotonic(), report.iteration + 1
        if self._is_stale(report.iteration):
            self._bar.set_postfix_str(f"loss={report.loss:.4g}, lr={report.rate:.4g}", refresh=False)
            self._described = now
        self.count()
        if self._is_due(report.iteration):
            pace = (now - self._start) / (done - self._first)
            timing = f"{1 / pace:.4g} iter/s"
            if self._last is not None:
                timing += f", {self._bar.format_interval(pace * (self._last - done))} left"
            title = f"Iteration {report.iteration} ({timing}), loss = {report.loss:.6g}, lr = {report.rate:.6g}"
            self._show(title, "Train", report)

    def shows(self, iteration: int) -> bool:
        """Whether the iteration's report would be shown. If not, `count` does as well."""
        return self._visible and (self._is_due(iteration) or (not self._bar.disable and self._is_stale(iteration)))

    def count(self) -> None:
        with suppress(OSError):
            self._bar.update()

    def _is_due(self, iteration: int) -> bool:
        return self._display > 0 and iteration % self._display == 0

    def _is_stale(self, iteration: int) -> bool:
        """Whether the loss beside the bar is to be renewed."""
        return time.monotonic() - self._described > 0.25 or iteration + 1 == self._last

    def _show(self, title: str, phase: str, report: Report) -> None:
        lines = output_lines(report.outputs)
        self.say("\n".join([title, *(f"    {phase} net output #{index}: {line}" for index, line in enumerate(lines))]))

    def say(self, text: str) -> None:
        if self._visible:
            with suppress(OSError):
                self._bar.write(text, file=sys.stderr)

    def close(self) -> None:
        with suppress(OSError):
            self._bar.close()
