"""Where in a user's code something happened."""

import inspect
import os
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

import torch

from torchdag import errors
from torchdag.errors import DefinitionError

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, errors.__file__))


def callers() -> Iterator[FrameType]:
    """The innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_globals.get("__name__") != "contextlib"


def _shown(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename}, line {line}"


def users_line() -> str:
    return next((_shown(frame, frame.f_lineno) for frame in callers() if is_users(frame)), "")


def raising_line(error: BaseException) -> str:
    """The last line of the user's that an error passed."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    return _shown(*frames[-1]) if frames else users_line()


def refuse(problem: str, place: str = "") -> NoReturn:
    raise DefinitionError(f"{place or users_line()}: {problem}")
