"""The layer that stands for a piece of torch code."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.blobs import is_half
from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError, Error, RunError
from torchdag.layers.base import Context, Param, Shape
from torchdag.layers.composite import Composite, Holding, Outline
from torchdag.runtime.trace.placeholders import Size, map_numbers, present_value
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.sizes import Assumptions
from torchdag.runtime.tracer.body import make_body
from torchdag.runtime.tracer.capture import Blank, Captured, capture
from torchdag.runtime.tracer.comparing import are_alike
from torchdag.runtime.tracer.flow import find_active
from torchdag.runtime.tracer.places import refuse
from torchdag.traced.code import Code
from torchdag.traced.outlines import holds_labels, outline_of


class _AsImported(NamedTuple):
    """A filler that gives the model's own values."""

    values: Tensor

    def draw(self, shape: Shape, generator: torch.Generator) -> Tensor:
        return self.values


class Traced(Composite):
    """What `from_torch` and `Builder.apply` make."""

    code: Code
    examples: tuple[Blank, ...]  # for the code's tensor arguments
    dtype: torch.dtype  # what was in this when the code was taken follows the scope's dtype
    names: tuple[str, ...] = ()  # of its results; none if they do not go by names
    shows_inside: bool = True
    prefix: str = ""
    training: bool = True
    has_bottom: tuple[bool, ...] | None = None  # for each example, if some are left out
    has_top: tuple[bool, ...] | None = None
    _spellings: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)  # of the first traces

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spellings": {}}

    @property
    def index_bottoms(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(index for index, it in enumerate(self._present(self.examples)) if not it.dtype.is_floating_point)

    def _present(self, items: Sequence[Any]) -> list[Any]:
        return list(items if self.has_bottom is None else compress(items, self.has_bottom))

    def placed(self, bottoms: tuple[str, ...], tops: tuple[str, ...], training: bool) -> Traced:
        return replace(self, training=training)

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return [Param(tuple(it.values.shape), _AsImported(it.values), it.learned) for it in self.code.weights]  # type: ignore[arg-type]

    def holdings(self) -> list[Holding]:
        return [
            Holding(
                (self.prefix + weight.layer, weight.position),
                weight.name.rpartition(".")[2],
                tuple(self.prefix + key for key in weight.keys),
                None if weight.values.is_floating_point() else weight.values.dtype,
            )
            for weight in self.code.weights
        ]

    def with_prefix(self, prefix: str) -> Traced:
        return replace(self, prefix=prefix + self.prefix)

    def restricted(self, bottoms: Sequence[bool], tops: Sequence[bool]) -> Traced:
        return replace(self, has_bottom=tuple(bottoms), has_top=tuple(tops))

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return self.outline(bottoms, [f"bottom{index}" for index in range(len(bottoms))]).top_shapes

    def outline(self, bottoms: Sequence[Shape], names: Sequence[str]) -> Outline:
        captured = self.capture_for(bottoms)
        learned = [index for index, it in enumerate(self.code.weights, len(bottoms)) if it.learned and it.trains]
        tops = captured.body.outputs[: len(captured.body.outputs) - len(captured.changed)]
        active = find_active(captured.body.operations, [captured.body.inputs[index] for index in learned], tops)
        outline = outline_of(captured, names, active)
        return outline if self.shows_inside else outline._replace(operators=[])

    def result_names(self, shapes: Sequence[Shape]) -> tuple[str, ...]:
        names: list[str] = []

        def run(*tensors: Tensor) -> list[Tensor]:
            names[:] = self.code.call(self.training, tensors, {})
            return []

        with Assumptions(()).active(), plain_tensors():
            capture(run, self._blanks(shapes), known=self._buffers())
        return tuple(names)

    def _blanks(self, shapes: Sequence[Shape]) -> list[Blank]:
        blanks = [example._replace(shape=tuple(shape)) for example, shape in zip(self.examples, shapes, strict=True)]
        if device := self.code.device():
            blanks = [blank._replace(device=device) for blank in blanks]
        return [*blanks, *(Blank.like(weight.values) for weight in self.code.weights)]

    def _buffers(self) -> dict[int, Tensor]:
        """By their places among the code's inputs."""
        return {index: it.values for index, it in enumerate(self.code.weights, len(self.examples)) if not it.learned}

    def capture_for(self, shapes: Sequence[Shape]) -> Captured:
        """A trace outside any plan. It must come out the same each time, or plans would differ by their age."""
        with Assumptions(()).active(), plain_tensors():
            captured = self._capture(self._blanks(shapes))
        first = self._spellings.setdefault((self.training, *map(tuple, shapes)), captured._replace(blanks={}))
        if not are_alike(first.body, captured.body, first.constants | captured.constants):
            raise DefinitionError(
                "The code no longer computes what it did when the net was made, so it reads something that has "
                "changed, such as a global variable, a clock or torch's default dtype. "
                "Undo that, or make the net again."
            )
        return captured

    def trace(self, ctx: Context, bottoms: Sequence[Tensor]) -> tuple[Captured, list[Tensor]]:
        def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            return tensor.to(ctx.device, ctx.dtype if dtype == self.dtype else dtype)

        for training, *shapes in list(self._spellings):
            if training == self.training:
                self.capture_for(shapes)
                break
        for index, (bottom, example) in enumerate(zip(bottoms, self._present(self.examples), strict=True)):
            _require_convertible(bottom, example.dtype, index)
        labels = self._float_labels() if is_half(ctx.dtype) else ()
        bottoms = [
            it.to(ctx.device, torch.float32) if index in labels else converted(it, example.dtype)
            for index, (it, example) in enumerate(zip(bottoms, self._present(self.examples), strict=True))
        ]
        # In a half type, a running mean would stop short of where it is heading.
        kept_wide = self.code.running_statistics() if is_half(ctx.dtype) else set()
        weights = [
            param if weight.values in kept_wide else converted(param, weight.values.dtype)
            for param, weight in zip(ctx.params, self.code.weights, strict=True)
        ]
        if self.has_bottom is None or all(self.has_bottom):
            return self._part(self._capture_for_plan([*bottoms, *weights])), [*bottoms, *weights]
        self._refuse_reading_absent_sizes(self.has_bottom)
        try:
            captured = self._capture_for_plan([*self._with_stand_ins(bottoms, ctx), *weights])
            return self._part(captured), [*bottoms, *weights]
        except Error as error:
            raise RunError(
                f"{error} The shapes of the inputs that were left out were guessed; feed them too."
            ) from None

    def _float_labels(self) -> list[int]:
        """The bottoms that a half type would turn into other classes."""
        body = self.capture_for([example.shape for example in self.examples]).body
        return [
            index
            for index, value in enumerate(self._present(body.inputs[: len(self.examples)]))
            if holds_labels(body, value)
        ]

    def _capture_for_plan(self, inputs: Sequence[Tensor | Blank]) -> Captured:
        """Raises if the code treats symbolic sizes otherwise than numbers. The plan is then made with numbers."""
        captured = self._capture(inputs)
        blanks = [Blank.like(it) if isinstance(it, Tensor) else it for it in inputs]
        if self.code.asks_for_types and any(isinstance(size, Size) for blank in blanks for size in blank.shape):
            plain = self._capture(map_numbers(present_value, blanks))
            body = map_numbers(present_value, captured.body)
            if not are_alike(plain.body, body, plain.constants | captured.constants):
                raise RunError("The code needs its sizes as plain numbers.")
        return captured

    def _capture(self, inputs: Sequence[Tensor | Blank]) -> Captured:
        """Writes into its arguments stay the code's own. Those into its buffers count."""
        count, module_names = len(self.examples), dict[int, str]()
        run: Callable[..., Any] = self.code.runner(self.training, self.names, module_names)
        buffers = self._buffers()
        body, changed, constants, blanks = capture(run, inputs, module_names if self.shows_inside else None, buffers)
        tops, new = body.outputs[: len(body.outputs) - len(changed)], body.outputs[len(body.outputs) - len(changed) :]
        updates = {index: value for index, value in zip(changed, new, strict=True) if index >= count}
        for index in updates.keys() - buffers.keys():
            refuse(
                f'It changes the parameter "{self.code.weights[index - count].name}" in place. '
                "Do that between steps, through net.params(scope)."
            )
        return Captured(
            make_body(body.inputs, body.operations, [*tops, *updates.values()]), [*updates], constants, blanks
        )

    def _refuse_reading_absent_sizes(self, has_bottom: Sequence[bool]) -> None:
        """The tops must come out the same for other sizes of the inputs that are left out, if the code takes others."""

        def with_grown(size: int | None) -> Captured:
            shapes = [
                tuple(it + (it == size and not is_there) for it in example.shape)
                for example, is_there in zip(self.examples, has_bottom, strict=True)
            ]
            with Assumptions(()).active(), plain_tensors(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch would warn of sizes that the user never gave
                return self._part(self._capture(self._blanks(shapes)))

        declared = with_grown(None)
        absent = compress(self.examples, [not is_there for is_there in has_bottom])
        for size in {size for example in absent for size in example.shape}:
            try:
                grown = with_grown(size)
            except Error:
                continue  # this size follows from the other inputs
            if not are_alike(declared.body, grown.body, declared.constants | grown.constants):
                raise RunError("The code computes an output from the shape of an input that was left out; feed it too.")

    def _with_stand_ins(self, bottoms: Sequence[Tensor], ctx: Context) -> list[Tensor | Blank]:
        """The code needs all of its arguments. One that is left out changes its sizes as the others have."""
        sizes: dict[int, int] = {}
        for example, bottom in zip(self._present(self.examples), bottoms, strict=True):
            for declared, size in zip(example.shape, bottom.shape, strict=False):
                sizes.setdefault(declared, size)
        rest, inputs = iter(bottoms), list[Tensor | Blank]()
        for example, is_there in zip(self.examples, self.has_bottom or (), strict=True):
            shape = tuple(sizes.get(size, size) for size in example.shape)
            dtype = ctx.dtype if example.dtype == self.dtype else example.dtype
            inputs.append(next(rest) if is_there else Blank(shape, dtype, ctx.device))
        return inputs

    def _part(self, captured: Captured) -> Captured:
        """What this layer's own tops need, as a body of its own bottoms and the parameters."""
        if self.has_top is None or self.has_bottom is None:
            return captured
        body, count = captured.body, len(self.examples)
        inputs = [*self._present(body.inputs[:count]), *body.inputs[count:]]

        def is_computable(value: Any) -> bool:
            return captured.constants.keys() >= set(make_body(inputs, body.operations, [value]).captured)

        tops = list(compress(body.outputs, self.has_top))
        updates = dict(zip(captured.changed, body.outputs[len(self.has_top) :], strict=True))
        if len(inputs) < len(body.inputs):
            if not all(map(is_computable, tops)):
                raise RunError("For these shapes, the code computes an output from an input that was not fed.")
            updates = {index: value for index, value in updates.items() if is_computable(value)}
        changed = [index - len(body.inputs) + len(inputs) for index in updates]
        return captured._replace(body=make_body(inputs, body.operations, [*tops, *updates.values()]), changed=changed)


def _require_convertible(bottom: Tensor, dtype: torch.dtype, index: int) -> None:
    """Labels and masks may be fed in any dtype, but each run checks that none loses a fraction or a range."""
    if not dtype.is_floating_point and torch.promote_types(bottom.dtype, dtype) != dtype:
        problem = (
            f"The code takes bottom {index} in {dtype}, but it holds other numbers. "
            "To compute with those, trace the code with a floating-point example."
        )
        aten._assert_async.msg((bottom.to(dtype).to(bottom.dtype) == bottom).all(), problem)
