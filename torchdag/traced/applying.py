"""The layer for `Builder.apply`: torch code on blobs, whose dtypes only that code can tell."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from torchdag.errors import DefinitionError
from torchdag.layers import Shape
from torchdag.runtime.tracer.body import values_in
from torchdag.runtime.tracer.capture import Blank
from torchdag.runtime.tracer.places import refuse
from torchdag.traced.code import Code
from torchdag.traced.layer import Traced

MOST_GUESSED = 3  # of one call's bottoms that are masks or indices


def applied(code: Code, shapes: Sequence[Shape], known: Sequence[torch.dtype | None]) -> tuple[Traced, list[Blank]]:
    """The layer, and what its tops are like. A bottom holds floats unless the code needs a mask or indices."""
    floats = [weight.values.dtype for weight in code.weights if weight.values.is_floating_point()]
    dtype, errors = floats[0] if floats else torch.get_default_dtype(), []

    def attempt(dtypes: Sequence[torch.dtype]) -> tuple[Traced, list[Blank]] | None:
        examples = tuple(Blank(shape, it, torch.device("cpu")) for shape, it in zip(shapes, dtypes, strict=True))
        layer = Traced(code=code, examples=examples, dtype=dtype, shows_inside=False)
        try:
            captured = layer.capture_for(shapes)
        except DefinitionError as error:
            errors.append(error)
            return None
        tops = captured.body.outputs[: len(captured.body.outputs) - len(captured.changed)]
        return layer, [captured.blanks[top] for top in values_in(tops)]

    for dtypes in _guesses(known, dtype):
        if found := attempt(dtypes):
            indices = [
                given or (torch.int64 if it == torch.bool else it) for given, it in zip(known, dtypes, strict=True)
            ]
            if indices != dtypes and attempt(indices):  # as in `~x`, whose results differ between the two
                refuse("A blob here may be a mask or whole numbers. Say which, with .bool() or .long().")
            return found
    raise errors[0]


def _guesses(known: Sequence[torch.dtype | None], dtype: torch.dtype) -> Iterator[list[torch.dtype]]:
    unknown = [index for index, it in enumerate(known) if it is None]
    for count in range(MOST_GUESSED + 1):
        for chosen in itertools.combinations(reversed(unknown), count):
            for kinds in itertools.product((torch.bool, torch.int64), repeat=count):
                guessed = dict(zip(chosen, kinds, strict=True))
                yield [it or guessed.get(index, dtype) for index, it in enumerate(known)]
