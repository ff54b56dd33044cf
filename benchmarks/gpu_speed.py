"""The benchmarks of `make gpu-check`: times each job beside its peers, and sets the figures beside their targets.

    python benchmarks/gpu_speed.py TABLES.md [--device cpu] [--seconds 200] [--only JOB ...]

The tables are written anew after each job. torch.compile comes last, for as many jobs as there is time for.
"""

import argparse
import io
import math
import multiprocessing
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import split
import torch
import torch_code
import training
from gpu_build import fallback
from tables import Times, print_table, print_times
from timing import race
from workloads import CELLS, CLASSIFIERS

JOB_SECONDS, TURNS = 60, 7
SPLIT_FLOATS = 2**25  # 128 MiB for each blob, where an H100's cache holds 50 MB


@dataclass(frozen=True)
class Target:
    """`ours` should run at `least` times the speed of the fastest of `peers`."""

    ours: str
    peers: tuple[str, ...]
    least: float


@dataclass(frozen=True)
class Job:
    table: str
    contestants: Callable[..., dict[str, training.Iteration]]  # takes the device and `compiled`, and checks results
    targets: tuple[Target, ...] = ()


@dataclass
class Outcome:
    times: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failed: bool = False


def _classifier(name: str, device: torch.device, *, compiled: bool) -> dict[str, training.Iteration]:
    return training.classifier_iterations(CLASSIFIERS[name](), device, compiled=compiled)


def _cell(name: str, device: torch.device, *, compiled: bool) -> dict[str, training.Iteration]:
    return training.cell_iterations(name, CELLS[name](), device, compiled=compiled)


def _split(top_count: int, device: torch.device, *, compiled: bool) -> dict[str, training.Iteration]:
    return split.contestants(SPLIT_FLOATS, top_count, device)


CUSTOM_CELL = Target("cuda_graph", ("eager",), 15), Target("cuda_graph", ("graphed eager",), 1.5)
CONVOLUTIONAL = (  # like against like: a graph of ours does not get to race a torch that has none
    Target("torchdag", ("eager", "channels_last"), 0.95),
    Target("cuda_graph", ("graphed eager", "graphed channels_last"), 0.95),
)
SPLIT = "Split's backward"
JOBS = {
    "peephole": Job("Cells", partial(_cell, "peephole"), CUSTOM_CELL),
    "scan-exponential": Job("Cells", partial(torch_code.scan, "exponential"), CUSTOM_CELL),
    "mlp-small": Job("Steps", partial(_classifier, "mlp-small"), (Target("cuda_graph", ("eager",), 5),)),
    **{f"split-{it}": Job(SPLIT, partial(_split, it), (Target("torchdag", ("copy",), 0.85),)) for it in (2, 8)},
    "lstm": Job("Cells", partial(_cell, "lstm")),
    **{
        name: Job("Steps", partial(_classifier, name), CONVOLUTIONAL)
        for name in ("lenet", "resnet20", "resnet-wide", "mobile", "mobile-5x5", "inception")
    },
}


def measure(job: Job, device: torch.device, compiled: bool) -> Outcome:
    """With `compiled`, only torch.compile is timed."""
    if reason := fallback(device):
        return Outcome(notes=[reason], failed=True)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with warnings.catch_warnings(record=True) as caught:
        calls = job.contestants(device, compiled=compiled)
        calls = {name: call for name, call in calls.items() if ("torch.compile" in name) == compiled}
        times = race(calls, device, turns=TURNS) if calls else {}
    # torchdag warns like this when it takes a slower path, whose time would pass for that of the one asked for.
    fallbacks = [str(it.message) for it in caught if issubclass(it.category, RuntimeWarning)]
    absent = [str(it.message) for it in caught if it.category is training.PeerFailed]
    return Outcome(times, fallbacks + absent, failed=bool(fallbacks))


def _send(work: Callable[[], Outcome], pipe: Connection) -> None:
    try:
        pipe.send(work())
    except Exception as error:
        traceback.print_exc()
        pipe.send(Outcome(notes=[repr(error)], failed=True))


def apart(work: Callable[[], Outcome], seconds: float) -> Outcome:
    """Works in a process of its own, since a bad access or a failed capture spoils CUDA for the rest of a process."""
    if seconds <= 0:
        return Outcome(notes=["no time was left."], failed=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=_send, args=(work, sender))).start()
    sender.close()
    try:
        if receiver.poll(seconds):
            return receiver.recv()
        return Outcome(notes=[f"stopped after {seconds:.0f} s."], failed=True)
    except EOFError:
        process.join()
        return Outcome(notes=[f"crashed with status {process.exitcode}."], failed=True)
    finally:
        process.kill()
        process.join()


def verdict(target: Target, times: dict[str, float]) -> tuple[str, str, str]:
    """The ratio, the target and whether it is met. With a peer missing, the fastest is not known."""
    if not {target.ours, *target.peers} <= set(times):
        return "", f"{target.least:g}", "not measured"
    ratio = min(times[peer] for peer in target.peers) / times[target.ours]
    shown = math.floor(round(ratio * 100, 6)) / 100  # down, or a near miss would read as the target
    return f"{shown:.2f}", f"{target.least:g}", "met" if ratio >= target.least else "**missed**"


def markdown(times: Times, notes: list[str]) -> str:
    with redirect_stdout(text := io.StringIO()):
        print("Float32, with `cudnn.benchmark` and torch's own TF32 settings on both sides:", end=" ")
        print(f"{'on' if torch.backends.cudnn.allow_tf32 else 'off'} in cuDNN,", end=" ")
        print(f"{'on' if torch.backends.cuda.matmul.allow_tf32 else 'off'} in products.", end=" ")
        print("`torchdag` is the `simple` executor.")
        rows = [
            [name, target.ours, " or ".join(target.peers), *verdict(target, row)]
            for name, row in times.items()
            for target in JOBS[name].targets
        ]
        print_table(["Job", "Ours", "Against", "Times as fast", "Target on an H100", "Result"], rows)
        for table in dict.fromkeys(JOBS[name].table for name, row in times.items() if row):
            print_times(table, {name: row for name, row in times.items() if row and JOBS[name].table == table})
        print("", *(f"- {note}" for note in notes), sep="\n")
    return text.getvalue()


def run(names: list[str], device: torch.device, seconds: float, path: Path) -> bool:
    """Whether all of ours ran and agreed with torch. A missed target or a failed peer is only reported."""
    deadline, passed = time.monotonic() + seconds, True
    times: Times = {name: {} for name in names}
    notes: list[str] = []
    for name, compiled in [(it, False) for it in names] + [(it, True) for it in names if JOBS[it].table != SPLIT]:
        left = deadline - time.monotonic()
        if compiled and left <= 0:
            notes.append(f"No time was left for torch.compile from {name} on.")
            break
        title = f"{name} with torch.compile" if compiled else name
        outcome = apart(partial(measure, JOBS[name], device, compiled), min(JOB_SECONDS, left))
        print(title, outcome, flush=True)
        times[name] |= outcome.times
        notes += [f"{title}: {note[:300]}" for note in outcome.notes]
        passed &= compiled or not outcome.failed
        path.write_text(markdown(times, notes), "utf-8")
    path.write_text(markdown(times, notes), "utf-8")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="JOB", help=", ".join(JOBS))
    args = parser.parse_args()
    if not run(args.only, args.device, args.seconds, args.tables):
        sys.exit("Error: a job failed. The notes under the tables say why.")


if __name__ == "__main__":
    main()
