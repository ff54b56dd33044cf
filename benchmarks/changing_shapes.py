"""Jobs whose shapes keep changing, or whose calls are tiny. The former start from a new net, so planning is timed."""

import random
import re
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import peers
import torch
import workloads
from torch import Tensor, nn
from training import Iteration, new_scope

import torchdag as td

SYMBOLS, WIDTH, RATE = 128, 64, 0.01


def text_batches(rows: int, characters: int) -> list[Tensor]:
    """Sentences of Python's manual grouped by length, with a fixed number of rows or else of characters in a batch."""
    text = " ".join(" ".join(topics.values()).split())
    lines = [line.encode("ascii", "ignore")[:200] for line in re.split(r"(?<=[.:])\s+", text)]
    groups: list[list[bytes]] = [[]]
    for line in sorted((line for line in lines if len(line) > 3), key=len):
        if len(groups[-1]) >= (rows or characters // len(line)):
            groups.append([])
        groups[-1].append(line)
    random.Random(0).shuffle(groups)
    return [nn.utils.rnn.pad_sequence([torch.tensor(list(line)) for line in group]) for group in groups]


def our_epoch(batches: Sequence[Tensor]) -> list[float]:
    solver = td.Solver(workloads.language_model(SYMBOLS, WIDTH), td.Scope(), td.Adam(lr=RATE))
    return [solver.step({"x": text[:-1], "y": text[1:]})["loss"].item() for text in batches]


def torch_epoch(batches: Sequence[Tensor]) -> list[float]:
    embed, lstm, head = nn.Embedding(SYMBOLS, WIDTH), nn.LSTM(WIDTH, WIDTH), nn.Linear(WIDTH, SYMBOLS)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, lstm, head]).parameters(), RATE, fused=True)
    losses = []
    for text in batches:
        optimizer.zero_grad()
        scores = head(lstm(embed(text[:-1]))[0])
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), text[1:].flatten(), ignore_index=0)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def first_epoch(rows: int = 0, characters: int = 0) -> dict[str, Iteration]:
    """An LSTM learns to predict the next character, from batches of many lengths."""
    batches = text_batches(rows, characters)
    calls = {"torchdag": lambda: our_epoch(batches), "nn.LSTM": lambda: torch_epoch(batches)}
    final_losses = [statistics.mean(call()[-20:]) for call in calls.values()]
    torch.testing.assert_close(*final_losses, rtol=0.1, atol=0)  # they start from different weights
    return calls


def image_pyramids(photos: int) -> list[Tensor]:
    """Photos that all differ in size, each halved in area until it is smaller than the detector's window."""
    sizes, images = random.Random(0), []
    for _ in range(photos):
        height, width = sizes.uniform(180, 360), sizes.uniform(240, 480)
        while min(height, width) >= 12:
            images.append(torch.randn(1, 3, int(height), int(width)))
            height, width = height * 0.709, width * 0.709
    return images


def pyramid(photos: int = 12) -> dict[str, Iteration]:
    """A face detector's first stage is read from Caffe's files, and run on every scale of every photo."""
    read_with_opencv, images, outputs = peers.opencv_reader(), image_pyramids(photos), ["prob", "box"]
    folder, detector = tempfile.TemporaryDirectory(), workloads.face_proposals()

    def path(suffix: str) -> str:  # the calls keep the folder alive through this
        return f"{folder.name}/net.{suffix}"

    Path(path("prototxt")).write_text(detector.to_prototxt())
    detector.save_weights(new_scope(detector), path("caffemodel"))

    def ours() -> list[dict[str, Tensor]]:
        net, scope = td.Net.load(path("prototxt")), td.Scope()
        net.load_weights(scope, path("caffemodel"))
        return [net.predict(scope, {"data": image}) for image in images]

    def opencv() -> list[dict[str, Tensor]]:
        net, results = read_with_opencv(path("prototxt"), path("caffemodel")), []
        for image in images:
            net.setInput(image.numpy())
            results.append(dict(zip(outputs, map(torch.from_numpy, net.forward(outputs)), strict=True)))
        return results

    torch.testing.assert_close(ours(), opencv(), rtol=1e-3, atol=1e-4)
    return {"torchdag": ours, "OpenCV": opencv}


def frame(inputs: int = 40, width: int = 128) -> dict[str, Iteration]:
    """Streaming: one frame of an LSTM cell at batch 1."""
    cell = td.cells.lstm(inputs, width)
    scope, outputs = new_scope(cell), list(td.cells.states(cell).values())
    session = peers.onnx_session(cell, scope, outputs, threads=1)  # a frame is too small to share out
    feeds = {name: torch.randn(cell.shapes[name]) for name in cell.inputs}
    arrays = {name: tensor.numpy() for name, tensor in feeds.items()}

    def ours() -> dict[str, Tensor]:
        return cell.predict(scope, feeds, outputs)

    def onnxruntime() -> list:
        return session.run(outputs, arrays)

    torch.testing.assert_close([ours()[name] for name in outputs], [*map(torch.from_numpy, onnxruntime())])
    return {"torchdag": ours, "onnxruntime": onnxruntime}
