import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchdag as td
from torchdag.layers import InnerProduct, Softmax

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def last_line(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        with torch.random.fork_rng():
            runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    return run


def colours(path):
    with Image.open(path) as image:
        assert image.format == "PNG"
        return {colour for _, colour in image.convert("RGB").getcolors(1 << 24)}


def test_cell_in_torch(last_line, device):
    assert float(last_line(f"cell_in_torch.py --iterations 150 --device {device}").split()[-1]) > 0.95


def test_spiking_net(last_line, device):
    assert float(last_line(f"spiking_net.py --iterations 40 --device {device}").split()[-1]) > 0.7


def test_heat_equation(last_line, device):
    assert float(last_line(f"heat_equation.py --iterations 500 --device {device}").split()[-1]) < 0.05


def test_fine_tune_transformer(last_line, device):
    pytest.importorskip("transformers")
    assert float(last_line(f"fine_tune_transformer.py --iterations 8 --device {device}").split()[-1]) > 0.5


def test_training_curve(last_line):
    assert float(last_line("training_curve.py --iterations 60 --output plots/curve.png").split()[-1]) > 0.9
    assert {(31, 119, 180), (255, 127, 14)} < colours("plots/curve.png")  # those of matplotlib's first two lines


def test_tensorboard_logging(last_line):
    last_line("tensorboard_logging.py --iterations 40 --logdir logs")
    events = EventAccumulator("logs", {"histograms": 0}).Reload()
    losses, accuracies = events.Scalars("train/loss"), events.Scalars("test/accuracy")
    assert [it.step for it in losses] == list(range(40)) and losses[-1].value < losses[0].value / 4
    assert [it.step for it in accuracies] == [it.step for it in events.Histograms("scores/weights")] == [0, 20, 40]


def test_saliency_of_digits(last_line):
    classes = last_line("saliency.py --iterations 60").split()[-8:]
    labels = runpy.run_path(str(EXAMPLES / "train_digits.py"))["load_digits"]()[1][1][:8]
    assert sum(np.array(classes, int) == labels) >= 7
    assert len(colours("saliency.png")) > 256  # more than greys


def test_saliency_of_a_caffe_model(last_line):
    b = td.Builder()
    b.add(Softmax(), b.add(InnerProduct(num_output=3), b.input("data", (10, 3, 4, 4)), name="fc"))
    net, scope = b.build(), td.Scope()
    net.init(scope)
    weights = net.params(scope)["fc"][0].data.view(3, 3, 4, 4)
    weights[1, 2] += 1  # class 1 looks for red
    net.save("deploy.prototxt")
    net.save_weights(scope, "net.caffemodel")
    Image.new("RGB", (9, 7), (250, 10, 10)).save("red.png")
    line = "saliency.py --model deploy.prototxt --weights net.caffemodel --image red.png"
    assert last_line(f"{line} --mean 10 10 10").endswith("classes: 1")
    assert (250, 10, 10) in colours("saliency.png")

    saliency = runpy.run_path(str(EXAMPLES / "saliency.py"))["saliency"]
    classes, maps = saliency(net, scope, np.random.default_rng(0).normal(size=(5, 3, 4, 4)), "fc")
    np.testing.assert_allclose(maps, weights[classes].abs().amax(1))
    for mistake, message in (("--image blue.png", "blue.png: cannot be read"), ("--mean 1 2", "2 numbers")):
        with pytest.raises(SystemExit, match=message):
            last_line(f"{line} {mistake}")
