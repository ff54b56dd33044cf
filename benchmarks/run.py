"""Prints the tables of docs/performance.md.

    python benchmarks/run.py [--compile] [--caffe PROGRAM] [--models DEPLOY.PROTOTXT ...] [--only PART ...]

A model goes by its folder's name and gets random weights. The peers take part where they are installed:
pip install onnx onnxruntime openvino jax 'opencv-python-headless<5'.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import against_jax
import costs
import in_torch
import inference
import peers
import split
import torch
import torch_code
import training
from tables import print_speedups, print_table
from timing import race
from workloads import CELLS, CLASSIFIERS

WORKLOADS = [*CLASSIFIERS, *CELLS]
PARTS = ["start", *WORKLOADS, "as_module", "inference", "loops", "split", "memory", "shapes", "growth"]
PAUSE = 0.25  # seconds


def time_training(name: str, args: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    torch.compiler.reset()
    if name in CELLS:
        return race(training.cell_iterations(name, CELLS[name](), args.device, compiled=args.compile), args.device)
    net = CLASSIFIERS[name]()
    times = race(training.classifier_iterations(net, args.device, compiled=args.compile), args.device)
    return times | ({"Caffe": peers.caffe_seconds(args.caffe, net, backward=True)} if args.caffe else {})


def print_inference(models: dict[str, Path], args: argparse.Namespace) -> None:
    times, work = {}, {}
    for name, prototxt in models.items():
        net, scope, feeds = inference.load(prototxt)
        work[name] = inference.operations(net, scope)
        if args.device.type == "cpu":
            times[name] = race(inference.contestants(prototxt, net, scope, feeds), args.device, pause=PAUSE)
        else:
            times[name] = race({"torchdag": partial(net.predict, scope.copy(device=args.device), feeds)}, args.device)
        if args.caffe:
            times[name]["Caffe"] = peers.caffe_seconds(args.caffe, net, backward=False)
    print_speedups("Inference", times)
    if args.device.type == "cpu":
        peak = inference.peak()
        rows = [(name, count / 1e9, count / times[name]["torchdag"] / peak) for name, count in work.items()]
        print_table([f"Peak: {peak / 1e9:.0f} GFLOP/s", "GFLOP", "Share of the peak"], rows)


def print_loops() -> None:
    """Custom cells beside JAX, and those with a matrix as their state beside the eager loop."""
    cpu, times = torch.device("cpu"), {}
    for batch, width in (16, 64), (1, 32):
        with peers.skipping("JAX"):
            times[f"peephole, {batch} by {width}"] = race(against_jax.contestants(batch, width), cpu, pause=PAUSE)
    for name in "selective", "fast-weights":
        times[name] = race(torch_code.scan(name), cpu)
    print_speedups("Loops", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    parser.add_argument("--caffe", type=Path, default=shutil.which("caffe"), help="by default the one on PATH")
    parser.add_argument("--models", type=Path, nargs="+", default=[], help="classifiers, for inference")
    parser.add_argument("--chart", type=Path, help="where to draw the training table")
    parser.add_argument("--device", type=torch.device, default="cpu", help="for training and inference")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # training on one batch for this long makes them
    torch.backends.cudnn.benchmark = True
    models = {path.resolve().parent.name: path for path in args.models}
    print(f"torch {torch.__version__}, {args.device}, {args.threads} threads, float32")

    if models and "start" in args.only:
        print_table(["From prototxt to first result", "s"], costs.starts(models))
    if times := {name: time_training(name, args) for name in WORKLOADS if name in args.only}:
        print_speedups("Training", times)
        if args.chart:
            from chart import save_chart

            save_chart(times, args.chart)
    if "as_module" in args.only:
        print_speedups("In a torch model", {"lstm-small": race(in_torch.iterations(args.device), args.device)})
    if models and "inference" in args.only:
        print_inference(models, args)
    if "loops" in args.only:
        print_loops()
    if "split" in args.only:
        split.print_all(args.device)
    if "memory" in args.only:
        print_table(["Peak memory, MB", "First call", "Later calls"], costs.memory(models))
    if "shapes" in args.only:
        print_table(["New shapes, ms", "First call", "Later calls"], costs.new_shapes(models))
    if "growth" in args.only:
        print_table(["Growth", "First call", "Later calls", "Memory"], costs.growth())


if __name__ == "__main__":
    main()
