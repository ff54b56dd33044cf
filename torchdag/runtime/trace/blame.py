"""Errors that name the op they came from, be it while it is recorded, lowered or replayed."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchdag import limits
from torchdag.errors import Error, RunError
from torchdag.runtime.trace.ir import NO_ORIGIN, Origin


@contextmanager
def blaming(op: Origin) -> Iterator[None]:
    """Turn any error into a RunError that says which op it came from."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, Error)
        message = str(error) if ours or isinstance(error, IndexError) else f"{type(error).__name__}: {error}"
        if len(op.labels) == 1 and isinstance(error, IndexError) and "whole number" in message:
            message += f'. Check the values of its bottom "{op.labels[0]}", which count from 0.'
        if limits.is_out_of_memory(error):
            message = limits.out_of_memory(error)
        if op is not NO_ORIGIN and not (ours and f'"{op.name}"' in message):
            message = f"{op}: {message}"
        kind = type(error) if isinstance(error, RunError) else RunError
        raise kind(message) from (error.__cause__ if ours else error)
