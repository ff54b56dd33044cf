"""The device, net and scope that a command's flags ask for."""

from __future__ import annotations

from argparse import Namespace
from contextlib import suppress

import torch

from torchdag.errors import Error, FileError, RunError
from torchdag.net import Net, graph_of
from torchdag.scope import Scope
from torchdag.weights import FINE_TUNING_HINT


def gpus(args: Namespace) -> list[int]:
    if not args.gpu:
        return []
    count = torch.cuda.device_count()
    if not count:
        raise RunError(f"-gpu asks for a GPU, but torch {torch.__version__} sees none. Leave it out to use the CPU.")
    if args.gpu == ["all"]:
        return list(range(count))
    if not set(args.gpu) <= set(map(str, range(count))):
        raise RunError(f'-gpu takes "all" or numbers from 0 to {count - 1}, not {",".join(args.gpu)}.')
    return [int(number) for number in args.gpu]


def devices(args: Namespace) -> list[str]:
    if args.gpu and args.device:
        raise RunError("Give -gpu or --device, not both.")
    if "meta" in (args.device or ()):
        raise RunError("The meta device holds no values. Give one such as cpu or cuda:0.")
    return args.device or [f"cuda:{number}" for number in gpus(args)]


def device(args: Namespace) -> str | None:
    return next(iter(devices(args)), None)


def load_net(args: Namespace, phase: str | None) -> Net:
    return Net.load(
        args.model,
        phase=phase,
        level=args.level,
        stages=args.stage,
        allow_python=args.allow_python,
        outputs=args.blobs,
        shapes=dict(getattr(args, "shape", None) or ()),  # test has no such flag
    )


def load_deployed(args: Namespace) -> Net:
    """For the commands that pass -blobs on to each call. The whole net also has its Splits' tops and every input."""
    if args.blobs:
        with suppress(Error):
            return load_net(Namespace(**vars(args) | {"blobs": None}), "test")
    return load_net(args, "test")


def load_scope(args: Namespace, net: Net) -> Scope:
    scope = Scope(device(args) or "cpu")
    if args.weights:
        load_weights(args, net, scope)
    net.init(scope)
    return scope


def require_data_layers(net: Net, path: str) -> None:
    if inputs := list(graph_of(net).required_inputs):
        raise RunError(
            f"{path}: the {net.phase} net has the inputs {inputs}, which nothing feeds. Use a net with data layers, "
            "or `torchdag predict` for a deployed one."
        )


def load_weights(args: Namespace, net: Net, scope: Scope) -> None:
    try:
        net.load_weights(scope, args.weights)
    except FileError as error:  # the command line has no strict=False
        remedy = "Give the weights of this net, or fine-tune it with `torchdag train -weights`."
        raise FileError(str(error).replace(FINE_TUNING_HINT, remedy)) from None
