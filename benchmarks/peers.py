"""Caffe and OpenCV, which read the files that torchdag saves."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import torchdag as td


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


def opencv_predict(prototxt: Path, net: td.Net, scope: td.Scope, image: Tensor) -> Callable[[], object] | None:
    """None without OpenCV 4, the last to read Caffe's files."""
    try:
        import cv2

        read = cv2.dnn.readNetFromCaffe
    except (ImportError, AttributeError):
        return None
    cv2.setNumThreads(torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        net.save_weights(scope, path := Path(folder, "net.caffemodel"))
        model = read(str(prototxt), str(path))

    def predict() -> object:
        model.setInput(image.numpy())
        return model.forward()

    (ours,) = net.predict(scope, {net.inputs[0]: image}).values()
    torch.testing.assert_close(torch.tensor(predict()).flatten(), ours.cpu().flatten(), rtol=1e-2, atol=1e-6)
    return predict
