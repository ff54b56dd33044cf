"""Record a loop: the step runs once, on placeholders for one frame, and replay repeats it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchdag.runtime.trace.ir import Clock, Loop, View
from torchdag.runtime.trace.placeholders import as_number
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.views import frame_of, in_own_frame, stacked

Frame = Callable[[Tensor], Tensor]  # gives the present frame of a sequence
StepFunction = Callable[[list[Tensor], Frame], tuple[Sequence[Tensor], Sequence[Tensor]]]


def scan(
    step: StepFunction,
    count: int,
    carries: Sequence[Tensor],
    *,
    reverse: bool,
    batchable: bool = True,
    history: bool = True,
) -> tuple[list[Tensor], list[View]]:
    """Record `count` frames of a step. Returns the last carries, and the emitted tensors stacked over the frames.

    `step(carries, frame)` returns the next carries and the tensors to emit.
    With `history` each frame's carries have their own memory, which lets passes reorder the work. Without it the next
    carries must not be views of the present ones.
    """
    recorder, clock = Recorder.current(), Clock(as_number(count))

    def frame(sequence: Tensor) -> Tensor:
        return recorder.placeholder(frame_of(recorder.view(sequence), clock))

    if history:
        tracks = [assembled((count + 1, *carry.shape), carry) for carry in carries]
        for track, carry in zip(tracks, carries, strict=True):
            track.select(0, count if reverse else 0).copy_(carry)
        last = [track.select(0, 0 if reverse else count) for track in tracks]
        present = [frame(track[1:] if reverse else track[:-1]) for track in tracks]
        following = [frame(track[:-1] if reverse else track[1:]) for track in tracks]
    else:
        last = present = following = [carry.clone(memory_format=torch.contiguous_format) for carry in carries]

    outer_calls, recorder.trace.calls, made_before = recorder.trace.calls, [], len(recorder.made)
    results, emitted = step(present, frame)
    for target, result in zip(following, results, strict=True):
        target.copy_(result)
    loop, recorder.trace.calls = Loop(clock, reverse, recorder.trace.calls, batchable), outer_calls

    # Nothing is copied to stack it: a buffer that the step made gets room for every frame.
    views = [recorder.view(tensor) for tensor in emitted]
    widened = {view.buffer for view in views}.intersection(recorder.made[made_before:])

    def widen(view: View) -> View:
        return in_own_frame(view, clock) if view.buffer in widened else view

    if count:
        outer_calls.append(loop.with_views(widen))
    stacks = [stacked(widen(view), clock) for view in views]
    for buffer in widened:
        buffer.size *= clock.count
    return last, stacks


def assembled(shape: Sequence[int], like: Tensor) -> Tensor:
    """A new tensor whose parts will each be written once, before they are read."""
    tensor = like.new_empty(shape)
    Recorder.current().view(tensor).buffer.assembled = True
    return tensor
