"""Training in several processes: those that torchrun starts, or one of our own for each device."""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchdag.errors import RunError

_GRACE = 10  # seconds in which a rank may notice by itself that another has died
_PATIENCE = timedelta(days=7)  # for the root's tests; a death among our own processes needs no timeout to be noticed


def torchrun_place() -> int | None:
    """Under torchrun, this process's number on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if "WORLD_SIZE" in os.environ and "RANK" in os.environ else None


def backend(devices: Sequence[str]) -> str:
    """The process group's backend. NCCL needs a GPU for each rank."""
    gpus = {name.removesuffix(":0") for name in devices if name.startswith("cuda")}
    return "nccl" if len(gpus) == len(devices) else "gloo"


@contextmanager
def joined(device: torch.device, backend: str, **meeting: Any) -> Iterator[Any]:
    """The process group. Without `meeting`, torchrun's variables say where the ranks meet."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group(backend, **meeting)
    except (RuntimeError, ValueError) as error:
        raise RunError(f"The ranks could not meet: {error}") from None
    try:
        yield dist.group.WORLD
    except BaseException:
        if backend != "nccl":  # which may wait for sums that the other ranks will never join
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


@contextmanager
def started(devices: Sequence[str], follow: Callable[[str, dict[str, Any]], int]) -> Iterator[dict[str, Any]]:
    """This process is the root. Each other device gets one that calls `follow`. Gives the root's `meeting`."""
    shared = {"backend": backend(devices), "world_size": len(devices), "timeout": _PATIENCE}
    if "lo" in dict(socket.if_nameindex()).values():
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(name, "lo")  # the ranks share a machine, so they listen on no network
    threads, context = max(torch.get_num_threads() // len(devices), 1), multiprocessing.get_context("spawn")
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        meeting = {"init_method": f"file://{Path(folder, 'store')}", **shared}
        followers = [
            context.Process(target=_follow, args=(follow, device, meeting | {"rank": rank}, threads), daemon=True)
            for rank, device in enumerate(devices[1:], 1)
        ]
        # They inherit this, so it holds while they import torch too. The root hears Ctrl-C, and tells the others.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for process in followers:
                process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        over = threading.Event()
        threading.Thread(target=_watch, args=(followers, over), daemon=True).start()
        try:
            yield meeting | {"rank": 0}
            for process in followers:
                process.join(_GRACE)
        finally:
            over.set()
            for process in followers:
                process.kill()


def _watch(followers: Sequence[Any], over: threading.Event) -> None:
    """Ends the root when a follower dies. NCCL, or a meeting that a rank never reaches, would wait many minutes."""
    wait([process.sentinel for process in followers])
    if not over.wait(_GRACE) and any(process.exitcode for process in followers):
        print("torchdag: error: Another rank has died. Start again from the last snapshot.", file=sys.stderr)
        os._exit(1)


def _follow(follow: Callable[[str, dict[str, Any]], int], device: str, meeting: dict[str, Any], threads: int) -> None:
    def outlive_no_root() -> None:
        wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        time.sleep(_GRACE)
        os._exit(1)

    torch.set_num_threads(threads)
    threading.Thread(target=outlive_no_root, daemon=True).start()
    sys.exit(follow(device, meeting))
