"""The predict command: images or arrays in; classes, detections or arrays out."""

from __future__ import annotations

import io
import os
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Sequence

import numpy as np

from torchdag.cli import opening
from torchdag.data import read_image, read_mean
from torchdag.errors import FileError, RunError
from torchdag.formats.files import is_binary, read_checked, read_npy, replacing
from torchdag.graph.graph import Graph
from torchdag.graph.open_inputs import is_placeholder
from torchdag.layers import DetectionOutput, Shape, Yolov3DetectionOutput
from torchdag.net import Net, graph_of
from torchdag.scope import state_of


def predict(args: Namespace) -> None:
    """Run a trained net on images or .npy files."""
    if args.output and not args.output.lower().endswith((".npz", ".npy")):
        raise RunError(f"-output takes a name that ends in .npz or .npy, not {args.output}.")
    net = opening.load_deployed(args)
    if graph_of(net).parameters and not args.weights:
        raise RunError(f"The net in {args.model} has parameters, so give its trained weights with -weights.")
    runs, scope = _runs(net, args.inputs), opening.load_scope(args, net)
    labels = _read_labels(args.labels) if args.labels else []
    detectors = DetectionOutput, Yolov3DetectionOutput
    detections = {node.tops[0] for node in graph_of(net).nodes if isinstance(node.layer, detectors)}
    saved: dict[str, list[np.ndarray]] = {}
    for files in runs:
        feeds = {name: _read(path, graph_of(net), name, args) for name, path in files.items()}
        print(", ".join(files.values()))
        outputs = net.predict(scope, feeds, args.blobs)
        state_of(scope).wait_for_checks()
        for name, tensor in outputs.items():
            values = tensor.cpu().numpy()
            lines = _detections(values, labels, args) if name in detections else _classes(values, labels, args)
            print(f"  {name} {values.shape}", *(f"    {line}" for line in lines), sep="\n")
            if args.output:
                saved.setdefault(name, []).append(values)
    if args.output:
        _save(args.output, saved, detections)


def _runs(net: Net, arguments: Sequence[str]) -> list[dict[str, str]]:
    """The file for each input, in each run."""
    inputs = list(graph_of(net).required_inputs)
    if not inputs:
        raise RunError(
            "The net has no inputs. Give the deployed net; or feed a data layer's blob, as with "
            "-shape data=1,3,227,227; or use `torchdag test`."
        )
    pairs = [argument.partition("=") for argument in arguments]
    if all(name in net.inputs and path for name, _, path in pairs):
        if len({name for name, *_ in pairs}) < len(pairs):
            raise RunError("An input is named twice. Give each one file.")
        return [{name: path for name, _, path in pairs}]
    if len(inputs) > 1:
        raise RunError(f"The net has several inputs, so name each: {' '.join(f'{name}=FILE' for name in inputs)}")
    return [{inputs[0]: path} for path in arguments]


def _read(path: str, graph: Graph, name: str, args: Namespace) -> np.ndarray:
    declared = graph.shapes[graph.inputs[name]]
    if path.lower().endswith(".npy"):
        array = read_npy(path)
        if args.mean or args.scale != 1 or args.rgb or args.size:
            raise RunError(f"{path} is fed as it is. Leave out -mean, -scale, -rgb and -size, which are for images.")
        return array[None] if array.ndim == len(declared) - 1 else array
    if len(declared) != 4 or declared[1] not in (1, 3):
        raise RunError(f"The net's input has the shape {declared}, which no image fits. Give a .npy file, not {path}.")
    size = None if name in graph.assumed_inputs or is_placeholder(declared) else (declared[2], declared[3])
    if size and 1 in size and not args.size:  # a size of -1 was read as 1
        warnings.warn(f"Images are resized to {size}. If the net takes other sizes, give one with -size.", stacklevel=1)
    image = read_image(path, args.size or size, color=declared[1] == 3).astype(np.float32)
    if args.rgb:
        image = image[::-1]
    return ((image - _mean(args.mean, image.shape) if args.mean else image) * args.scale)[None]


def _mean(given: str, shape: Shape) -> np.ndarray:
    try:
        mean = np.array(given.split(","), np.float32).reshape(-1, 1, 1)
    except ValueError:
        mean = read_mean(given)
    if len(mean) not in (1, shape[0]):
        raise RunError(f"The mean has {len(mean)} channels, but the net takes {shape[0]}.")
    return mean if mean.shape[1:] == shape[1:] else mean.mean((1, 2), keepdims=True)


def _read_labels(path: str) -> list[str]:
    data = read_checked(path)
    if is_binary(data) or path.endswith(".prototxt"):
        raise FileError(f"{path} is not a list of labels. Give a text file with one class name on each line.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().rstrip().split("\n")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise FileError(f"{path}, line {line}: this is not UTF-8 text. Save the labels as UTF-8.") from None


def _labels_for(classes: int, labels: Sequence[str], path: str) -> Sequence[str]:
    """The class names, or none: a list of another length, with a title or without the background, would mislead."""
    names = labels if len(labels) == classes else [name for name in labels if name.strip()]
    if names and len(names) != classes:
        warnings.warn(f"{path} has {len(names)} names, so an output of {classes} classes shows none.", stacklevel=1)
        return ()
    return names


def _label(index: int, labels: Sequence[str]) -> str:
    return f"{index} {labels[index].strip()}".strip() if 0 <= index < len(labels) else str(index)


def _detections(values: np.ndarray, labels: Sequence[str], args: Namespace) -> Iterator[str]:
    rows = [row for row in values.reshape(-1, 7).tolist() if row[1] >= 0 and row[2] >= args.threshold]
    for image, label, score, *box in rows:
        corners = " ".join(f"{side:.4f}" for side in box)
        yield f"{score:.4f}  {_label(int(label), labels)}  box {corners}" + (f"  in image {image:.0f}" if image else "")
    if not rows:
        yield f"no detection scores {args.threshold} or more"


def _classes(values: np.ndarray, labels: Sequence[str], args: Namespace) -> Iterator[str]:
    """The highest scores where each item has one for each class, and otherwise a summary."""
    if values.ndim >= 2 and values.size == values.shape[0] * values.shape[1] and values.size:
        labels = _labels_for(values.shape[1], labels, args.labels)
        for item, scores in enumerate(values.reshape(values.shape[:2])):
            for index in np.argsort(-scores, kind="stable")[: args.top]:
                yield (f"item {item}: " if len(values) > 1 else "") + f"{scores[index]:.4f}  {_label(index, labels)}"
    elif values.size:
        yield f"min {values.min():.6g}, mean {values.mean():.6g}, max {values.max():.6g}"


def _save(path: str, results: dict[str, list[np.ndarray]], detections: set[str]) -> None:
    """The runs are joined along the batch, or numbered where that cannot be."""
    arrays = {}
    for name, parts in results.items():
        if len(parts) == 1:
            arrays[name] = parts[0]
        elif name not in detections and parts[0].ndim and len({part.shape[1:] for part in parts}) == 1:
            arrays[name] = np.concatenate(parts)
        else:
            arrays.update({f"{name}/{index}": part for index, part in enumerate(parts)})
    with replacing(path) as file:
        if os.path.splitext(path)[1].lower() == ".npy":
            if len(arrays) > 1:
                raise RunError(f"A .npy file holds one array, but there are {list(arrays)}. Save to a .npz file.")
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take a blob named "file" for its argument
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
