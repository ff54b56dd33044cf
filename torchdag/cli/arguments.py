"""The commands and their flags, each spelt `-flag x` as in Caffe or `--flag=x`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from torchdag.cli import building, commands, predicting, training
from torchdag.interop.drawing import DIRECTIONS
from torchdag.version import __version__

_EFFECTS = ("stop", "snapshot", "none")


def _names(text: str) -> list[str] | None:
    return [name.strip() for name in text.split(",") if name.strip()] or None  # as in Caffe, empty means not given


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be 1 or more, not {text}")
    return int(text)


def size(text: str) -> tuple[int, int]:
    height, width = map(count, text.replace("x", ",").split(","))
    return height, width


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"\d+([,x]\d+)*", sizes):
        raise argparse.ArgumentTypeError(f"it takes a blob's name and its shape, such as data=1,3,227,227, not {text}")
    return name, tuple(map(int, re.split("[,x]", sizes)))


def capabilities(text: str) -> list[tuple[int, int]]:
    if not re.fullmatch(r"\d+\.\d(,\d+\.\d)*", text):
        raise argparse.ArgumentTypeError(f"it takes compute capabilities such as 8.0,9.0, not {text}")
    return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", text)]


_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"help": "the solver's prototxt"},
    "model": {"help": "the net's prototxt"},
    "weights": {"type": _names, "help": "weights files, separated by commas"},
    "snapshot": {"help": "a solver state to resume from"},
    "resume": {"action": "store_true", "help": "resume from the solver's last snapshot, if there is one"},
    "gpu": {"type": _names, "help": "the number of the GPU to use; train takes several, or all"},
    "phase": {"type": str.upper, "choices": ("TRAIN", "TEST"), "help": "the net's phase"},
    "level": {"type": int, "help": "the net's level"},
    "stage": {"type": _names, "help": "the net's stages, separated by commas"},
    "iterations": {"type": count, "default": 50, "help": "how many to run (default: 50)"},
    "sigint_effect": {"choices": _EFFECTS, "default": "stop", "help": "what Ctrl-C does (default: stop)"},
    "sighup_effect": {"choices": _EFFECTS, "default": "snapshot", "help": "what SIGHUP does (default: snapshot)"},
    "sigterm_effect": {"choices": _EFFECTS, "default": "stop", "help": "what SIGTERM does (default: stop)"},
    "device": {"type": _names, "help": "a torch device, such as cpu or cuda:1; train takes several"},
    "allow_python": {"action": "store_true", "help": "let Python layers import the modules that the net names"},
    "rankdir": {"type": str.upper, "choices": DIRECTIONS, "default": "TB", "help": "the way data flows (default: TB)"},
    "mean": {"help": "to subtract from images: a .binaryproto or .npy file, or numbers such as 104,117,123"},
    "scale": {"type": float, "default": 1.0, "help": "to multiply images by, after the mean"},
    "rgb": {"action": "store_true", "help": "give images in RGB order instead of BGR"},
    "size": {"type": size, "help": "HEIGHT,WIDTH to resize images to (default: the net's)"},
    "blobs": {"type": _names, "help": "the blobs to compute instead of the net's outputs, separated by commas"},
    "shape": {
        "type": shape,
        "action": "append",
        "help": "BLOB=N,C,H,W makes that blob an input, in place of its data layer; give one flag for each blob",
    },
    "labels": {"help": "a text file with a class name on each line"},
    "top": {"type": count, "default": 5, "help": "how many classes to show (default: 5)"},
    "threshold": {"type": float, "default": 0.25, "help": "the least score of a detection to show (default: 0.25)"},
    "output": {"help": "a .npz or .npy file to save the results in"},
    "cuda": {
        "type": capabilities,
        "nargs": "?",
        "const": [],
        "metavar": "CAPABILITIES",
        "help": "build the CUDA kernels too: for the GPUs present, or for compute capabilities such as 8.0,9.0",
    },
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(add_help=False, **options)
        self.add_argument("-h", "-help", "--help", action="help", help="show this help")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchdag: error: {message}. See `{self.prog} --help`.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchdag", description="Run and train Caffe's nets on torch.", allow_abbrev=False)
    parser.add_argument(
        "-version", "--version", action="version", version=f"torchdag {__version__}", help="show the version"
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None], required: str, optional: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        sub.set_defaults(run=run)
        for name in (*required.split(), *optional.split()):
            spellings = dict.fromkeys((f"-{name}", f"--{name}", f"--{name.replace('_', '-')}"))
            sub.add_argument(*spellings, required=name in required.split(), **_FLAGS[name])
        return sub

    state, place = "level stage allow_python", "gpu device"
    signals = "sigint_effect sighup_effect sigterm_effect"
    command(training.train, "solver", f"snapshot resume weights {signals} {state} {place}")
    command(commands.test, "model weights", f"iterations {state} {place} blobs")
    command(commands.time, "model", f"weights iterations phase {state} {place} blobs shape")
    command(commands.device_query, "", "gpu")
    inspect = command(commands.inspect, "", f"model weights phase {state} blobs shape")
    inspect.add_argument("file", nargs="?", help="a net's prototxt, a weights file or a solver state")
    draw = command(commands.draw, "", f"rankdir phase {state} blobs shape")
    draw.add_argument("model", **_FLAGS["model"])
    draw.add_argument("output", help="the file to write, such as net.svg, net.png, net.pdf or net.dot")
    image = "mean scale rgb size"
    results = "blobs labels top threshold output"
    predict = command(predicting.predict, "model", f"weights {image} {results} {state} {place} shape")
    predict.add_argument("inputs", nargs="+", help="images or .npy files; NAME=FILE for a net with several inputs")
    export = command(commands.export, "model", f"weights blobs size {state} shape")
    export.add_argument("-output", "--output", required=True, help="the .onnx file to write")
    command(building.build, "", "cuda")
    return parser
