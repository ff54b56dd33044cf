"""Times whole jobs beside the tool that a user would pick instead, after checking that both compute the same.

    python benchmarks/jobs.py [--only JOB-OR-GROUP ...]

A peer's column is its time over torchdag's. A job whose peer is not installed is skipped; the peers come from
pip install onnx onnxruntime 'opencv-python-headless<5'.
"""

import argparse
from collections.abc import Callable
from functools import partial

import changing_shapes
import torch
import torch_code
from peers import skipping
from tables import Times, print_speedups
from timing import race
from training import Iteration

# A job checks that its contestants agree, and returns a call for each.
Job = Callable[[], dict[str, Iteration]]

CELLS = ["exponential", "spiking", "mogrifier", "runge-kutta", "selective", "fast-weights"]
GROUPS: dict[str, dict[str, Job]] = {
    "shapes": {
        "sorted-epoch": partial(changing_shapes.first_epoch, rows=32),
        "budget-epoch": partial(changing_shapes.first_epoch, characters=1024),
        "pyramid": changing_shapes.pyramid,
        "frame": changing_shapes.frame,
    },
    "torch-code": {
        **{f"scan-{name}": partial(torch_code.scan, name) for name in CELLS},
        "train-policy": partial(torch_code.train, "policy", 64),
        "train-physics": partial(torch_code.train, "physics", 128),
        "train-residual": partial(torch_code.train, "residual", 32),
        "train-transformer": partial(torch_code.train, "transformer", 16),
    },
}


def time_jobs(jobs: dict[str, Job]) -> Times:
    times = {}
    for name, job in jobs.items():
        torch.manual_seed(0)
        with skipping(name):
            times[name] = race(job(), torch.device("cpu"))
    return times


def main() -> None:
    names = [name for group, jobs in GROUPS.items() for name in (group, *jobs)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # long training makes them
    print(f"torch {torch.__version__}, cpu, {args.threads} threads, float32")

    for group, jobs in GROUPS.items():
        if times := time_jobs({name: job for name, job in jobs.items() if {group, name} & set(args.only)}):
            print_speedups(group.capitalize(), times)


if __name__ == "__main__":
    main()
