"""What `Solver.solve` does besides stepping, under the names of Caffe's solver files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torchdag.errors import DefinitionError, suggest
from torchdag.formats.files import FilePath
from torchdag.layers.options import check_choice, check_ints, whole_number

SnapshotFormat = Literal["BINARYPROTO", "HDF5"]
SignalEffect = Literal["stop", "snapshot", "none"]


class Report(NamedTuple):
    """What a callback hears after each iteration, and after each run of a test net."""

    phase: Literal["train", "test"]
    iteration: int  # the updates made before these values were computed
    loss: float  # in training, the mean of the last `average_loss` iterations
    rate: float
    outputs: Mapping[str, Tensor]
    test_net: int = 0


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_iter: int | None = None
    display: int = 0
    average_loss: int = 1
    debug_info: bool = False
    progress: bool = True
    callbacks: Sequence[Callable[[Report], object]] = ()
    test_interval: int = 0
    test_initialization: bool = True
    snapshot: int = 0
    snapshot_prefix: FilePath | None = None
    snapshot_format: SnapshotFormat = "BINARYPROTO"
    snapshot_after_train: bool = True
    sigint_effect: SignalEffect | None = "stop"
    sighup_effect: SignalEffect | None = None  # None leaves the process's own handler
    sigterm_effect: SignalEffect | None = None

    def __post_init__(self) -> None:
        check_ints(self, "display", "test_interval", "snapshot", least=0)
        check_ints(self, "average_loss", least=1)
        if self.max_iter is not None:
            whole_number("max_iter", self.max_iter, least=0)
        check_choice("snapshot_format", self.snapshot_format, SnapshotFormat)
        for name in ("sigint_effect", "sighup_effect", "sigterm_effect"):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), SignalEffect)
        if not (isinstance(self.callbacks, Sequence) and all(map(callable, self.callbacks))):
            raise DefinitionError(f"callbacks must be a list of functions, not {self.callbacks!r}.")
        if not isinstance(self.snapshot_prefix, str | os.PathLike | None):
            raise DefinitionError(f"snapshot_prefix must be a path, not {self.snapshot_prefix!r}.")
        if self.snapshot and self.snapshot_prefix is None:
            raise DefinitionError(f"snapshot={self.snapshot} needs a snapshot_prefix, which starts the files' paths.")

    def changed(self, options: Mapping[str, Any]) -> Settings:
        known = [field.name for field in fields(self)]
        for name in options.keys() - known:
            hint = suggest(name, known) or f" There are {', '.join(known)}."
            raise DefinitionError(f'There is no setting "{name}".{hint}')
        return replace(self, **options)
