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
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchdag.errors import RunError

_GRACE = 10  # seconds in which a rank may notice by itself that another has died


def torchrun_place() -> int | None:
    """Under torchrun, this process's number on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if "WORLD_SIZE" in os.environ and "RANK" in os.environ else None


@contextmanager
def joined(device: torch.device, **meeting: Any) -> Iterator[Any]:
    """The process group. Without `meeting`, torchrun's variables say where the ranks meet."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **meeting)
    except (RuntimeError, ValueError) as error:
        raise RunError(f"The ranks could not meet: {error}") from None
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


@contextmanager
def started(devices: Sequence[str], follow: Callable[[str, dict[str, Any]], int]) -> Iterator[dict[str, Any]]:
    """This process is the root. Each other device gets one that calls `follow`. Gives the root's `meeting`."""
    if "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the ranks share a machine, so they listen on no network
    threads, context = max(torch.get_num_threads() // len(devices), 1), multiprocessing.get_context("spawn")
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        meeting = {"init_method": f"file://{Path(folder, 'store')}", "world_size": len(devices)}
        followers = [
            context.Process(target=_follow, args=(follow, device, meeting | {"rank": rank}, threads), daemon=True)
            for rank, device in enumerate(devices[1:], 1)
        ]
        for process in followers:
            process.start()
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
    """NCCL, or a meeting that a rank never reaches, would wait for many minutes."""
    wait([process.sentinel for process in followers])
    if not over.wait(_GRACE) and any(process.exitcode for process in followers):
        print("torchdag: error: Another rank has died. Start again from the last snapshot.", file=sys.stderr)
        os._exit(1)


def _follow(follow: Callable[[str, dict[str, Any]], int], device: str, meeting: dict[str, Any], threads: int) -> None:
    def outlive_no_root() -> None:
        wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        time.sleep(_GRACE)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the root hears Ctrl-C, and tells the others
    torch.set_num_threads(threads)
    threading.Thread(target=outlive_no_root, daemon=True).start()
    sys.exit(follow(device, meeting))
