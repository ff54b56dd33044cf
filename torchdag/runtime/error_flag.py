"""Errors that a GPU finds while the host has gone on, such as a label out of range.

A kernel cannot raise. It fills in a record on the device, which stops updates, and sets a notice in the host's memory,
which each call can look at without waiting. runtime/passes/checks.py has plans make their checks in this way.
"""

from __future__ import annotations

import struct
import threading
import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import RunError
from torchdag.kernels.twins.labels import bad_index
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.ir import Kind, Origin

RECORD_SIZE = 4  # int64s, as `flag_indices` in kernels/twins/labels.py describes them
_LATE = "The GPU found this after its call had returned. No update has been made since that call."


class Site(NamedTuple):
    """A check, with what it takes to word its error. It outlives its plan, so it holds nothing but names."""

    kind: Kind
    name: str
    type: str
    labels: tuple[str, ...]
    dtype: torch.dtype  # of the checked values
    wraps: bool  # whether they may count from the end
    problem: str  # empty for an index out of range


_sites: dict[Site, int] = {}
_sites_lock = threading.Lock()
# A kernel that is still queued may write to a notice after its scope is gone. So notices are reused, and never freed.
_idle: dict[torch.device, list[tuple[Tensor, Tensor]]] = defaultdict(list)


def site_number(site: Site) -> int:
    with _sites_lock:
        return _sites.setdefault(site, len(_sites))


class ErrorFlag:
    """The first failed check in a scope. It stays set until it has been raised."""

    def __init__(self, device: torch.device) -> None:
        with plain_tensors():
            try:
                self.record, self.notice = _idle[device].pop()
                self.record.zero_()
            except IndexError:
                self.record = torch.zeros(RECORD_SIZE, dtype=torch.int64, device=device)
                self.notice = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        weakref.finalize(self, _idle[device].append, (self.record, self.notice))
        self._noticed = self.notice.numpy()  # quicker to read than a tensor
        self.raised = 0  # how many errors so far

    def look(self) -> None:
        """Raise the error if the device has come to one by now. Unless it has, this does not wait."""
        if self._noticed[0]:
            self.wait()

    def wait(self, *, is_late: bool = True) -> None:
        """Wait for the queued checks, and raise the first one's error."""
        if self.record.is_meta:
            return
        has_failed, number, count, bits = self.record.tolist()
        self._noticed[0] = 0
        if not has_failed:
            return
        with plain_tensors():
            self.record.zero_()
        self.raised += 1
        site = list(_sites)[number]
        try:
            with blaming(Origin(site.kind, site.name, site.type, labels=site.labels)):
                raise _error(site, count, bits)
        except RunError as error:
            if is_late:
                raise RunError(f"{str(error).rstrip('.')}. {_LATE}") from None
            raise


def _error(site: Site, count: int, bits: int) -> Exception:
    if site.problem:
        return RunError(site.problem)
    value = struct.unpack("d", struct.pack("q", bits))[0] if site.dtype.is_floating_point else bits
    return bad_index(value, site.dtype, -count if site.wraps else 0, count)
