"""Caffe, OpenCV, onnxruntime and OpenVINO, which read the files that torchdag saves."""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchdag as td


class MissingPeer(Exception):
    """A peer is not installed."""


@contextmanager
def skipping(what: str) -> Iterator[None]:
    try:
        yield
    except MissingPeer as reason:
        print(f"{what} is skipped: {reason}", file=sys.stderr)


def caffe_seconds(caffe: Path, net: td.Net, *, backward: bool) -> float:
    """By `caffe time`, which makes no update. Without `backward` it is at batch 1."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(torch.get_num_threads()))
    with tempfile.TemporaryDirectory() as folder:
        text = net.to_prototxt()
        if not backward:  # the input's batch size is the first `dim`
            text = re.sub(r"dim: \d+", "dim: 1", text, count=1)
        (path := Path(folder, "net.prototxt")).write_text(text)
        command = [caffe, "time", "-model", path, "-phase", net.phase.upper(), "-iterations", "20"]
        log = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True, check=True).stderr
    return float(re.findall(f"Average Forward{'-Backward' if backward else ' pass'}: (.*) ms", log)[0]) / 1e3


def opencv_reader() -> Callable[[str, str], Any]:
    """OpenCV's function that reads a prototxt and its weights. Its nets will use as many threads as torch."""
    try:
        import cv2

        read = cv2.dnn.readNetFromCaffe
    except (ImportError, AttributeError) as error:
        raise MissingPeer("only OpenCV 4 reads Caffe's files: pip install 'opencv-python-headless<5'") from error
    cv2.setNumThreads(torch.get_num_threads())
    return read


def opencv_predict(prototxt: Path, net: td.Net, scope: td.Scope, image: Tensor) -> Callable[[], object]:
    read = opencv_reader()
    with tempfile.TemporaryDirectory() as folder:
        net.save_weights(scope, path := Path(folder, "net.caffemodel"))
        model = read(str(prototxt), str(path))

    def predict() -> object:
        model.setInput(image.numpy())
        return model.forward()

    return predict


def _imported(*names: str) -> Any:
    """The last of these packages."""
    try:
        return [importlib.import_module(name) for name in names][-1]
    except ImportError as error:
        raise MissingPeer(f"{error}: pip install {' '.join(names)}") from error


def onnx_session(net: td.Net, scope: td.Scope, outputs: Sequence[str], *, threads: int) -> Any:
    onnxruntime = _imported("onnx", "onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3  # errors only
    with tempfile.TemporaryDirectory() as folder:
        td.export_onnx(net, scope, path := f"{folder}/net.onnx", outputs=outputs)
        return onnxruntime.InferenceSession(path, options)


def onnx_predict(net: td.Net, scope: td.Scope, image: Tensor) -> Callable[[], object]:
    session = onnx_session(net, scope, net.outputs, threads=torch.get_num_threads())
    return lambda: session.run(None, {net.inputs[0]: image.numpy()})[0]


def openvino_predict(net: td.Net, scope: td.Scope, image: Tensor) -> Callable[[], object]:
    core = _imported("onnx", "openvino").Core()
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        td.export_onnx(net, scope, path := f"{folder}/net.onnx")
        model = core.read_model(path)
        model.reshape(list(image.shape))
        request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([image.numpy()])[0]
