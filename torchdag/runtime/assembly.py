"""Turn a trace into a tape: give each buffer a home, and each call the overload that writes there."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from torchdag.kernels.tape import Invoke, Release, Step, Tape, View
from torchdag.runtime.memory import Life, place
from torchdag.runtime.op import Op
from torchdag.runtime.trace import Buffer, Call, Trace, aten, map_views, out_form


class Assembly:
    """A buffer is given, or made by a call that allocates, or lies in an arena: one that stays in the scope with
    the kept values, or a scratch one that goes back to the pool when the run ends.
    """

    def __init__(self, trace: Trace, *, reuse_memory: bool) -> None:
        self.bases: list[tuple[int, torch.device]] = []
        self.homes: dict[Buffer, tuple[int, int]] = {}  # base and offset in bytes
        self.steps: list[Step] = []
        self.origins: list[Op | None] = []  # for each step

        kept, returned = trace.kept_buffers(), {view.buffer: view for view in trace.returned}
        lasting = {*kept, *returned}
        lives = _lives(trace.calls, lasting)
        made = {view.buffer: None for call in trace.calls if not out_form(call.op) for view in call.results if view}
        for buffer in (*trace.given, *made, *(buffer for buffer in returned if buffer not in made)):
            self.homes[buffer] = self._add_base(buffer.size, buffer.device), 0

        arenas: dict[tuple[torch.device, bool], dict[Buffer, Life]] = defaultdict(dict)
        for buffer, life in lives.items():
            if buffer not in self.homes:
                arenas[buffer.device, buffer in lasting][buffer] = life
        pooled = [self._add_arena(device, group, reuse_memory) for (device, _), group in arenas.items()]

        dying = defaultdict(list)
        for buffer in made:
            if buffer not in lasting:
                dying[lives[buffer].last].append(self.homes[buffer][0])
        for buffer, view in returned.items():
            if buffer not in made:
                options = {"size": view.shape, "stride": view.strides, "dtype": view.dtype, "device": buffer.device}
                self._add_step(Invoke(aten.empty_strided.default, options, (self.locate(view),)), None)
        for index, call in enumerate(trace.calls):
            self._add_step(_invoke(call.with_views(self.locate)), call.origin)
            if index in dying:
                self._add_step(Release(dying[index]), None)

        # A run returns the caller's tensors, and then the bases that hold what is kept.
        kept_bases = {base: index for index, base in enumerate(dict.fromkeys(self.homes[buffer][0] for buffer in kept))}
        ends = [*(self.homes[buffer][0] for buffer in returned), *kept_bases]
        self.tape = Tape(self.bases, self.steps, len(trace.given), pooled, ends)

        def among_kept(view: View) -> View:
            view = self.locate(view)
            return view._replace(buffer=kept_bases[view.buffer])

        self.kept: dict[str, Any] = {name: map_views(among_kept, value) for name, value in trace.kept.items()}

    def locate(self, view: View) -> View:
        base, start = self.homes[view.buffer]
        return View(base, view.dtype, view.offset + start // view.dtype.itemsize, view.shape, view.strides)

    def _add_base(self, size: int, device: torch.device) -> int:
        self.bases.append((size, device))
        return len(self.bases) - 1

    def _add_arena(self, device: torch.device, lives: dict[Buffer, Life], reuse: bool) -> int:
        offsets, size = place(lives, reuse=reuse)
        base = self._add_base(size, device)
        self.homes.update((buffer, (base, offset)) for buffer, offset in offsets.items())
        return base

    def _add_step(self, step: Step, origin: Op | None) -> None:
        self.steps.append(step)
        self.origins.append(origin)


def _lives(calls: list[Call], lasting: set[Buffer]) -> dict[Buffer, Life]:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, call in enumerate(calls):
        for view in (*call.reads, *call.writes):
            first.setdefault(view.buffer, index)
            last[view.buffer] = index
    last.update(dict.fromkeys(lasting, len(calls)))
    return {buffer: Life(first.get(buffer, 0), end) for buffer, end in last.items()}


def _invoke(call: Call) -> Invoke:
    if call.results and (form := out_form(call.op)):
        return Invoke(form[0], {**call.args, form[1]: call.results[0]})
    return Invoke(call.op, call.args, call.results)
