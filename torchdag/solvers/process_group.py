"""The processes that train one net together, over torch.distributed. Rank 0 is the root."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError, Error, RunError

T = TypeVar("T")
_REQUESTS = ("stop", "snapshot", "end", "steer")


class ProcessGroup:
    """One of torch's groups, with our errors. Every rank must make the same calls, in the same order."""

    def __init__(self, group: Any, device: torch.device) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise DefinitionError(
                "group must be a process group that this process is in, such as torch.distributed.group.WORLD "
                f"after init_process_group, not {group!r}."
            )
        self._group, self._root = group, dist.get_global_rank(group, 0)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # As in "cpu:gloo,cuda:nccl". A group that was made without naming a backend may serve GPUs alone.
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._device = torch.device("cpu") if "cpu" in self._backends else device

    def require_reach(self, devices: Iterable[torch.device]) -> None:
        if missing := [device for device in devices if device.type not in self._backends]:
            raise DefinitionError(
                f"The solver has tensors on {missing[0]}, but its group has only the backends {self._backends}. "
                "Move the scope, or give init_process_group a backend for that device, "
                'such as "gloo" or "cpu:gloo,cuda:nccl".'
            )

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            with plain_tensors():
                yield
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise RunError(
                f"Rank {self.rank} has lost the other ranks, so one has probably died ({reason}). "
                "Start them all again from the last snapshot."
            ) from error

    def from_root(self, make: Callable[[], T]) -> T:
        """What the function gives on the root. If it fails there, it fails on every rank."""
        message: list[Any] = [None]
        if self.rank == 0:
            try:
                message = [make()]
            except Error as error:
                message = [error]
        with self._talking():
            dist.broadcast_object_list(message, self._root, self._group, self._device)
        if isinstance(message[0], Error):
            raise message[0]
        return message[0]

    def require_same(self, what: str, value: object) -> None:
        if self.agree({"stop"} if value != self.from_root(lambda: value) else set()):
            raise DefinitionError(f"The ranks differ in {what}. Give every rank the same.")

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        with self._talking():
            for tensor in tensors:
                dist.broadcast(tensor, self._root, self._group)

    def agree(self, requests: set[str]) -> set[str]:
        """The requests that any rank has."""
        with self._talking():
            votes = torch.tensor([int(name in requests) for name in _REQUESTS], device=self._device)
            # It is kept, or gloo's thread would free the votes. That takes the GIL, which torch 2.6 holds while it
            # waits for that thread when the group ends.
            self._last_vote = self.start_sum(votes)
            self._last_vote.wait()
            return {name for name, count in zip(_REQUESTS, votes.tolist(), strict=True) if count}

    def start_sum(self, tensor: Tensor) -> Any:
        with self._talking():
            return dist.all_reduce(tensor, group=self._group, async_op=True)

    def finish(self, sums: Iterable[Any]) -> None:
        with self._talking():
            for work in sums:
                work.wait()
