"""The export command."""

from __future__ import annotations

import os
from argparse import Namespace

from torchdag.cli import opening
from torchdag.errors import RunError
from torchdag.interop.onnx import export_onnx
from torchdag.layers import Shape
from torchdag.net import Net, graph_of


def export(args: Namespace) -> None:
    """Write a trained net as an ONNX model."""
    net = opening.load_net(args, "test")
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
