"""Caffe, OpenCV and onnxruntime, which read the files that torchdag saves."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchdag as td


class MissingPeer(Exception):
    """A peer is not installed."""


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


def opencv_predict(prototxt: Path, net: td.Net, scope: td.Scope, image: Tensor) -> Callable[[], object] | None:
    """None without OpenCV 4, the last to read Caffe's files."""
    try:
        read = opencv_reader()
    except MissingPeer:
        return None
    with tempfile.TemporaryDirectory() as folder:
        net.save_weights(scope, path := Path(folder, "net.caffemodel"))
        model = read(str(prototxt), str(path))

    def predict() -> object:
        model.setInput(image.numpy())
        return model.forward()

    (ours,) = net.predict(scope, {net.inputs[0]: image}).values()
    torch.testing.assert_close(torch.tensor(predict()).flatten(), ours.cpu().flatten(), rtol=1e-2, atol=1e-6)
    return predict


def onnx_session(net: td.Net, scope: td.Scope, outputs: list[str], *, threads: int) -> Any:
    try:
        import onnx  # noqa: F401 (the export needs it)
        import onnxruntime
    except ImportError as error:
        raise MissingPeer(f"{error}: pip install onnx onnxruntime") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3  # errors only
    with tempfile.TemporaryDirectory() as folder:
        td.export_onnx(net, scope, path := f"{folder}/net.onnx", outputs=outputs)
        return onnxruntime.InferenceSession(path, options)
