"""The commands other than train, predict and build."""

from __future__ import annotations

import os
from argparse import Namespace

import torch

from torchdag import kernels
from torchdag.cli import opening
from torchdag.data import read_mean
from torchdag.errors import RunError
from torchdag.formats.files import is_binary, read_bytes
from torchdag.formats.states import read_state
from torchdag.formats.weights import read_weights
from torchdag.graph.cut import loss_weights
from torchdag.graph.summary import align
from torchdag.interop import drawing
from torchdag.interop.onnx import export_onnx
from torchdag.layers import Shape
from torchdag.net import Net, graph_of
from torchdag.profiling import profile
from torchdag.scope import Scope
from torchdag.solvers.evaluation import Evaluator
from torchdag.solvers.progress import output_lines


def test(args: Namespace) -> None:
    """Score a net on its data: the mean of each output."""
    if not args.weights:
        raise RunError("-weights is empty. Give the trained weights to score.")
    net = opening.load_net(args, "test")
    opening.require_data_layers(net, args.model)
    evaluator = Evaluator((net, args.iterations), opening.load_scope(args, net))
    means = evaluator.score() or {}
    print(f"Loss: {evaluator.loss:.6g}", *output_lines(means), sep="\n")


def time(args: Namespace) -> None:
    """Time forward and backward by layer, and then predict."""
    net = opening.load_net(args, args.phase or "train")
    scope, graph = opening.load_scope(args, net), graph_of(net)
    feeds = {name: torch.zeros(graph.shapes[value], device=scope.device) for name, value in graph.inputs.items()}
    outputs = net.forward(scope, feeds)
    # Without a loss, backward would have nothing to do.
    seeded = [top for node in graph.nodes if node.bottoms and node.differentiable(0) for top in node.tops]
    seeded = [] if loss_weights(graph) else [name for name in outputs if name in seeded]

    def iteration() -> None:
        results = net.forward(scope, feeds)
        if seeded or loss_weights(graph):  # a detector's only output has no gradient
            net.backward(scope, {name: results[name] for name in seeded})

    print(profile(iteration, runs=args.iterations))
    print(f"{profile(lambda: net.predict(scope, feeds), runs=args.iterations).ms_per_iteration:.4f} ms per predict.")


def device_query(args: Namespace) -> None:
    """Describe the CPU and the GPUs."""
    numbers = opening.gpus(args) or range(torch.cuda.device_count())
    print(f"torch {torch.__version__}")
    capability, built = torch.backends.cpu.get_cpu_capability(), kernels.load_extension(Scope().device)
    print(f"CPU: {capability}, {torch.get_num_threads()} threads, {'with' if built else 'without'} the extension")
    for number in numbers:
        gpu = torch.cuda.get_device_properties(number)
        print(
            f"GPU {number}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
            f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.1f} GiB"
        )
    if not numbers:
        print("GPU: none")


def inspect(args: Namespace) -> None:
    """Show a net's layers, or what weights, a mean or a solver state hold. With -weights, check that they fit."""
    if args.file and ".solverstate" in os.path.basename(args.file):
        state = read_state(args.file)
        print(f"Iteration {state.iteration}, {len(state.history)} history blobs, weights in {state.learned_net}")
        return
    if args.file and args.file.endswith(".binaryproto"):
        mean = read_mean(args.file)
        print(f"A mean of shape {mean.shape}. By channel: {','.join(f'{value:.6g}' for value in mean.mean((1, 2)))}")
        return
    if args.file:
        role = "weights" if is_binary(read_bytes(args.file, 4096)) else "model"
        if getattr(args, role):
            raise RunError(f"{args.file} and -{role} both give the {role}. Leave one out.")
        setattr(args, role, [args.file] if role == "weights" else args.file)
    if args.model:
        print(net := opening.load_net(args, args.phase))
        if args.weights:
            opening.load_weights(args, net, Scope())
            print("The weights fill every layer.")
    elif args.weights:
        for path in args.weights:
            print(_weights_table(path))
    else:
        raise RunError("inspect needs a file: a net's prototxt, a weights file or a solver state.")


def _weights_table(path: str) -> str:
    blobs = [(layer, index, blob) for layer, group in read_weights(path).items() for index, blob in group.items()]
    rows = [
        (layer, str(index), " x ".join(map(str, blob.shape)), f"{blob.double().abs().mean().item():.4g}")
        for layer, index, blob in blobs
    ]
    total = f"{path}: {sum(blob.numel() for *_, blob in blobs):,} values"
    return "\n".join([*align([("layer", "blob", "shape", "mean magnitude"), *rows]), total])


def draw(args: Namespace) -> None:
    """Save a picture of a net."""
    drawing.draw(opening.load_net(args, args.phase), args.output, rankdir=args.rankdir)


def export(args: Namespace) -> None:
    """Write a trained net as an ONNX model."""
    net = opening.load_deployed(args)
    if graph_of(net).parameters and not args.weights:
        raise RunError(f"The net in {args.model} has parameters, so give its trained weights with -weights.")
    scope = opening.load_scope(Namespace(weights=args.weights, gpu=None, device=None), net)
    for source in (args.model, *(args.weights or ())):
        if os.path.exists(args.output) and os.path.samefile(args.output, source):
            raise RunError(f"-output would overwrite {source}. Give the path of a new file, such as net.onnx.")
    export_onnx(net, scope, args.output, args.blobs, shapes=_resized(net, args.size) if args.size else None)


def _resized(net: Net, size: tuple[int, int]) -> dict[str, Shape]:
    shapes = {name: graph_of(net).shapes[value] for name, value in graph_of(net).required_inputs.items()}
    images: dict[str, Shape] = {name: (*shape[:2], *size) for name, shape in shapes.items() if len(shape) == 4}
    if not images:
        raise RunError(f"-size is for inputs with the 4 axes of images, but the net takes {shapes}.")
    return images
