"""Prints the tables of docs/performance.md.

    python benchmarks/run.py [--compile] [--caffe PROGRAM] [--models DEPLOY.PROTOTXT ...] [--only PART ...]

A model goes by its folder's name and gets random weights. OpenCV 4 takes part where it can be imported.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import costs
import in_torch
import peers
import torch
import training
from tables import print_speedups, print_table
from timing import race
from workloads import CELLS, CLASSIFIERS

import torchdag as td

WORKLOADS = [*CLASSIFIERS, *CELLS]
PARTS = ["start", *WORKLOADS, "as_module", "inference", "memory", "shapes", "growth"]


def time_training(name: str, args: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    torch.compiler.reset()
    if name in CELLS:
        return race(training.cell_iterations(name, CELLS[name](), args.device, compiled=args.compile), args.device)
    net = CLASSIFIERS[name]()
    times = race(training.classifier_iterations(net, args.device, compiled=args.compile), args.device)
    return times | ({"Caffe": peers.caffe_seconds(args.caffe, net, backward=True)} if args.caffe else {})


def time_inference(prototxt: Path, args: argparse.Namespace) -> dict[str, float]:
    net = td.Net.load(prototxt, phase="test")
    scope, (name,) = training.new_scope(net, args.device), net.inputs
    for blob in (blob for blobs in net.params(scope).values() for blob in blobs):  # deploy files have no fillers
        blob.data.uniform_(0.5, 1) if blob.data.dim() == 1 else blob.data.normal_(0, blob.data[0].numel() ** -0.5)
    image = torch.randn(1, *net.shapes[name][1:])
    calls = {"torchdag": partial(net.predict, scope, {name: image})}
    if opencv := peers.opencv_predict(prototxt, net, scope, image):
        calls["OpenCV"] = opencv
    times = race(calls, args.device)
    return times | ({"Caffe": peers.caffe_seconds(args.caffe, net, backward=False)} if args.caffe else {})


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
        print_speedups("Inference", {name: time_inference(path, args) for name, path in models.items()})
    if "memory" in args.only:
        print_table(["Peak memory, MB", "First call", "Later calls"], costs.memory(models))
    if "shapes" in args.only:
        print_table(["New shapes, ms", "First call", "Later calls"], costs.new_shapes(models))
    if "growth" in args.only:
        print_table(["Growth", "First call", "Later calls", "Memory"], costs.growth())


if __name__ == "__main__":
    main()
