"""Run a body's operations. Under a recorder, their calls become a part of its trace."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.errors import RunError
from torchdag.layers import Shape
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.scan import Frame, scan
from torchdag.runtime.tracer.body import CUSTOM, SCAN, UNIFORM, Body, Operation, Value, as_results, call, map_values
from torchdag.runtime.tracer.flow import made_in
from torchdag.runtime.tracer.masks import MaskedFrames

Tensors = dict[Value, Tensor]
Announce = Callable[[Operation], None]  # hears of each operation before its calls are made


class Forward:
    def __init__(self, to_save: Collection[Value] = (), announce: Announce = lambda _: None, salt: str = "") -> None:
        """`salt` keeps the random draws apart from those of other bodies."""
        self.shapes: dict[Value, Shape] = {}  # of every value; inside a loop, for one frame
        self._to_save, self._announce, self._salt = to_save, announce, zlib.crc32(salt.encode())

    def run(self, body: Body, tensors: Tensors, key: Tensor | None) -> list[Any]:
        """`tensors` has what the body reads, and gains what it computes. Values to save from a loop come stacked."""
        self.shapes.update((value, tuple(tensors[value].shape)) for value in (*body.inputs, *body.captured))
        for operation in body.operations:
            self._announce(operation)
            for value, result in zip(operation.results, self._results(operation, tensors, key), strict=True):
                if value is not None:
                    tensors[value], self.shapes[value] = result, tuple(result.shape)
        return [output and tensors[output] for output in body.outputs]

    def _results(self, operation: Operation, tensors: Tensors, key: Tensor | None) -> Sequence[Tensor]:
        op, args = operation.op, operation.args
        if op is SCAN:
            return self._scan(operation, tensors, key)
        if op is CUSTOM:
            return [tensors[value] for value in args[1]]
        if op is not UNIFORM:
            return as_results(call(op, op, map_values(tensors.__getitem__, args)))
        if key is None:
            raise RunError(f"{operation.place}: only a forward that is traced may draw. In a layer, use ctx.uniform.")
        return [kernels.uniform(key, self._stream(operation), args[0]).to(args[1])]

    def _stream(self, operation: Operation) -> int:
        return zlib.crc32(repr(operation.results).encode(), self._salt)

    def _scan(self, operation: Operation, tensors: Tensors, key: Tensor | None) -> list[Tensor]:
        sequences, carries, step, reverse, mask = operation.args
        if not Recorder.is_on():
            raise RunError(f"{operation.place}: a layer that holds a loop needs `replayable = True`, or a backward.")
        count, inner = tensors[sequences[0]].shape[0], made_in(step)
        saved = [value for value in self._to_save if value in inner]
        if key is not None:
            spacing = self._stream(operation) * 0x7F4A7C15 | 1  # far from the keys of other runs and loops
            keys = key + torch.arange(1, count + 1, device=key.device).unsqueeze(1) * spacing

        wholes, first = [tensors[value] for value in sequences], [tensors[value] for value in carries]
        masked = None if mask is None else MaskedFrames(mask, wholes, first, reverse)

        def run_frame(present: list[Tensor], frame: Frame) -> tuple[list[Tensor], list[Tensor]]:
            frames, start = [*map(frame, wholes)], len(Recorder.current().trace.calls)
            inputs = [*frames, *present] if masked is None else masked.inputs(frames, present)
            local = tensors | dict(zip(step.inputs, inputs, strict=True))
            outputs = self.run(step, local, None if key is None else frame(keys))
            self._announce(operation)
            if masked is not None:
                masked.refuse_mixed_rows(Recorder.current().trace.calls[start:], inputs, outputs[: len(carries)])
                outputs = masked.outputs(inputs, present, outputs)
            return outputs[: len(carries)], [*outputs[len(carries) :], *(local[value] for value in saved)]

        last, views = scan(run_frame, count, first, reverse=reverse)
        stacks, emitted = [*map(Recorder.current().placeholder, views)], len(step.outputs) - len(carries)
        tensors.update(zip(saved, stacks[emitted:], strict=True))
        return [*last, *stacks[:emitted]]
