"""The whole jobs run and their contestants agree, at tiny sizes. No time is looked at."""

import importlib
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import torchdag as td

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    jobs = importlib.import_module("jobs")
    monkeypatch.setattr(jobs, "race", lambda calls, device: dict.fromkeys(calls, 1.0))
    yield jobs
    for path in FOLDER.glob("*.py"):  # their names are common ones
        sys.modules.pop(path.stem, None)


def test_the_jobs_whose_shapes_change(jobs, monkeypatch, capsys):
    shapes = jobs.changing_shapes
    monkeypatch.setattr(shapes, "topics", {"tiny": "One two. Three four five. Six. Seven eight nine ten."})
    monkeypatch.setitem(jobs.GROUPS["shapes"], "pyramid", partial(shapes.pyramid, photos=1))
    times = jobs.time_jobs(jobs.GROUPS["shapes"])
    assert list(times["sorted-epoch"]) == list(times["budget-epoch"]) == ["torchdag", "nn.LSTM"]
    skipped = capsys.readouterr().err
    assert "pyramid" in times or "pyramid is skipped: only OpenCV 4" in skipped
    assert "frame" in times or "pip install onnx onnxruntime" in skipped


def test_the_jobs_of_torch_code(jobs):
    small = {
        "scan": partial(jobs.torch_code.scan, "spiking", batch=2, width=4, frames=3),
        "train": partial(jobs.torch_code.train, "policy", 4),
    }
    assert [list(times) for times in jobs.time_jobs(small).values()] == [["torchdag", "eager"]] * 2


def test_inference_counts_its_work_and_its_peers_agree(jobs, tmp_path, capsys):
    inference, b = importlib.import_module("inference"), td.Builder()
    b.add(td.layers.Convolution(num_output=4, kernel_size=3), b.input("data", (2, 3, 6, 7)), name="y")
    (path := tmp_path / "deploy.prototxt").write_text(b.build().to_prototxt())
    net, scope, feeds = inference.load(path)
    assert inference.operations(net, scope) == 2 * (4 * 4 * 5) * (3 * 3 * 3)
    calls, skipped = inference.contestants(path, net, scope, feeds), capsys.readouterr().err
    assert all(peer in calls or f"{peer} is skipped" in skipped for peer in ("onnxruntime", "OpenVINO", "OpenCV"))


def test_training_is_compared_with_torch_before_it_is_timed(jobs, monkeypatch):
    training, workloads, cpu = *map(importlib.import_module, ("training", "workloads")), torch.device("cpu")
    cell = training.cell_iterations("peephole", workloads.peephole(2, 4), cpu, compiled=False)
    classifier = partial(training.classifier_iterations, workloads.mlp(4, 3, 5), cpu, compiled=False)
    assert list(cell) == list(classifier()) == ["torchdag", "eager"]
    monkeypatch.setattr(td, "SGD", lambda lr, momentum, sgd=td.SGD: sgd(lr=lr))
    with pytest.raises(AssertionError, match="disagree"):
        classifier()


def test_a_peer_that_fails_is_reported_and_left_out(jobs):
    training = importlib.import_module("training")
    with pytest.warns(training.PeerFailed, match="broken failed: ZeroDivisionError"):
        calls = training.prepare_peers({"broken": lambda: lambda: 1 / 0, "sound": lambda: int}, torch.device("cpu"))
    assert calls == {"sound": int}
