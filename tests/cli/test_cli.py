import io
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torchdag as td
from torchdag.cli import main

HEAD = """
layer { name: "pool" type: "Pooling" bottom: "data" top: "pool" pooling_param { pool: AVE global_pooling: true } }
layer { name: "scores" type: "InnerProduct" bottom: "pool" top: "scores" inner_product_param { num_output: 3 } }
"""
FILES = {
    "deploy.prototxt": 'input: "data" input_dim: [10, 3, 4, 4]' + HEAD,
    "train.prototxt": """layer { name: "noise" type: "DummyData" top: "data" top: "label" dummy_data_param {
            shape { dim: [2, 3, 4, 4] } shape { dim: 2 } data_filler { type: "uniform" } data_filler { value: 1 } } }"""
    + HEAD
    + """layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
    layer { name: "extra" type: "Accuracy" bottom: "scores" bottom: "label" top: "extra" include { stage: "on" } }""",
    "solver.prototxt": 'net: "train.prototxt" base_lr: 0.5 lr_policy: "fixed" max_iter: 6 snapshot: 4 display: 2',
    "fed.prototxt": 'net: "deploy.prototxt" base_lr: 0.5 lr_policy: "fixed" max_iter: 6',
    "sum.prototxt": """input: ["a", "b"] input_shape { dim: 2 } input_shape { dim: 2 }
        layer { type: "Eltwise" bottom: "a" bottom: "b" top: "file" }""",
    "names.txt": "\ufeffblue\r\nvert foncé\r\nred\r\n",
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text, "utf-8")
    Image.new("RGB", (9, 7), (10, 200, 30)).save("green.png")
    net, scope = td.Net.load("deploy.prototxt"), td.Scope()
    net.init(scope)
    net.params(scope)["scores"][0].data = torch.eye(3)
    net.save_weights(scope, "eye.caffemodel")

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as exit:
            found = exit.code
        output = capsys.readouterr()
        assert found == status, output.err
        return output.out + output.err

    return run


def test_train_resume_and_test(run):
    assert "Iteration 4 (" in run("train -solver solver.prototxt")
    unbroken = Path("solver_iter_6.caffemodel").read_bytes()
    assert "Iteration 2 (" not in run("train --solver=solver.prototxt --snapshot solver_iter_4.solverstate")
    assert Path("solver_iter_6.caffemodel").read_bytes() == unbroken
    assert "extra = 1\n" in run("test -model train.prototxt -weights solver_iter_6.caffemodel -iterations=3 -stage on")
    assert "extra = 1" in run("train -solver solver.prototxt -weights eye.caffemodel -stage on,other -level 1")
    assert Path("solver_iter_6.caffemodel").read_bytes() != unbroken
    assert "Iteration 4, 2 history blobs" in run("inspect solver_iter_4.solverstate")


def test_a_part_of_a_net_runs_without_its_data_or_its_unknown_layers(run):
    boxes = 'layer { name: "boxes" type: "Boxes" bottom: "scores" top: "boxes" }'
    Path("fork.prototxt").write_text(FILES["train.prototxt"].replace("DummyData", "ForkData") + boxes)
    message = run("inspect fork.prototxt", 1)
    assert "-blobs scores" in message and "-shape data=" in message
    flags = "-model fork.prototxt -weights eye.caffemodel -blobs scores -shape data=1,3,4,4"
    assert "200.0000  1\n" in run(f"predict {flags} green.png")
    assert "The weights fill every layer." in run(f"inspect {flags}")
    assert "such as data=1,3,227,227" in run("inspect fork.prototxt -shape 1,3,4,4", 2)


@pytest.mark.filterwarnings("ignore:.*no real shape")
@pytest.mark.parametrize("shape", ["", "input_dim: [1, 3, 1, 1]"])
def test_an_image_keeps_its_size_where_the_net_gives_none(run, shape):
    Path("open.prototxt").write_text(f'input: "x" {shape} layer {{ type: "ReLU" bottom: "x" top: "y" }}')
    assert "y (1, 3, 7, 9)" in run("predict -model open.prototxt green.png")


def test_squeezing_an_image_into_a_size_of_minus_one_warns(run):
    Path("line.prototxt").write_text('input: "x" input_dim: [1, 3, 4, -1] layer { type: "ReLU" bottom: "x" top: "y" }')
    assert "give one with -size" in run("predict -model line.prototxt green.png")
    assert "-size" not in run("predict -model line.prototxt -size 4,9 green.png")


def test_predict_lists_yolos_detections(run):
    Path("yolo.prototxt").write_text("""input: "x" input_dim: [1, 6, 1, 1]
        layer { type: "Yolov3DetectionOutput" bottom: "x" top: "found" yolov3_detection_output_param {
            num_classes: 1 num_box: 1 mask_group_num: 1 mask: 0 biases: [16, 8] anchors_scale: 32 } }""")
    np.save("map.npy", np.array([0, 0, 0, 0, 30, 0], np.float32).reshape(6, 1, 1))
    assert "0.5000  1  box 0.2500 0.3750 0.7500 0.6250" in run("predict -model yolo.prototxt map.npy")


def test_ctrl_c_snapshots_and_exits(run):
    Path("long.prototxt").write_text(FILES["solver.prototxt"].replace("6 snapshot: 4", "99999999"))
    root = Path(td.__file__).parent.parent
    command = f"import runpy, sys; sys.path.insert(0, {str(root)!r}); runpy.run_module('torchdag', run_name='__main__')"
    arguments = [sys.executable, "-c", command, "train", "-solver", "long.prototxt"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Iteration"))
        process.send_signal(signal.SIGINT)
        last = process.stderr.readlines()[-1]
    assert process.returncode == 0
    assert Path(f"long_iter_{last.removeprefix('Stopped at iteration ').rstrip().rstrip('.')}.solverstate").exists()


@pytest.mark.parametrize("model", ["train.prototxt", "deploy.prototxt"])
def test_time_covers_forward_and_backward(run, model):
    lines = run(f"time -model {model} -iterations 2 -phase test").splitlines()
    assert len(next(line for line in lines if line.startswith("scores")).split()) == 3
    assert lines[-1].endswith("ms per predict.")


def test_inspect_and_device_query(run):
    assert "InnerProduct" in run("inspect deploy.prototxt")
    assert "fill every layer" in run("inspect deploy.prototxt -weights eye.caffemodel")
    assert "eye.caffemodel: 12 values" in run("inspect eye.caffemodel")
    assert "CPU: " in run("device_query")


PREDICT = "predict -model deploy.prototxt -weights eye.caffemodel"


def test_predict_prepares_images_as_caffe_does(run):
    assert run(f"{PREDICT} green.png -labels names.txt -top 2").splitlines()[2:] == [
        "    200.0000  1 vert foncé",
        "    30.0000  0 blue",
    ]
    run(f"{PREDICT} green.png green.png -rgb -mean 1,2,3 -scale 0.5 -blobs scores,data -size 6,5 -output out.npz")
    saved = np.load("out.npz")
    np.testing.assert_allclose(saved["scores"], [[4.5, 99, 13.5]] * 2, rtol=1e-6)
    assert saved["data"].shape == (2, 3, 6, 5)
    np.save("mean.npy", np.full((3, 8, 8), 10))
    run(f"{PREDICT} green.png -mean mean.npy -output out.npy")
    np.testing.assert_allclose(np.load("out.npy"), [[20, 190, 0]])


def test_predict_takes_arrays(run):
    np.save("one.npy", np.ones((3, 2, 2)))
    assert "scores (1, 3)" in run(f"{PREDICT} one.npy")
    np.save("a.npy", [1, 2])
    run("predict -model sum.prototxt a=a.npy b=a.npy -output out.npz")
    assert np.load("out.npz")["file"].tolist() == [2, 4]


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("", 2, "COMMAND"),
        ("trian", 2, "invalid choice"),
        ("train", 2, "-solver"),
        ("time -model deploy.prototxt -iterations 0", 2, "1 or more"),
        ("train -solver gone.prototxt", 1, "gone.prototxt: cannot be read"),
        ("train -solver train.prototxt", 1, "belongs in a net"),
        ("train -solver fed.prototxt", 1, "nothing feeds"),
        ("train -solver solver.prototxt -snapshot eye.caffemodel", 1, "not a solver state"),
        ("train -solver solver.prototxt -snapshot a -weights b", 1, "not both"),
        ("train -solver solver.prototxt -gpu 99", 1, "-gpu"),
        ("test -model eye.caffemodel -weights train.prototxt", 1, "swapped"),
        ("inspect", 1, "needs a file"),
        ("predict -model deploy.prototxt green.png", 1, "-weights"),
        ("predict -model sum.prototxt a.npy", 1, "a=FILE b=FILE"),
        (f"{PREDICT} names.txt", 1, "not an image"),
        (f"{PREDICT} green.png -mean 1,2", 1, "2 channels"),
        (f"{PREDICT} green.png -blobs score", 1, 'Did you mean "scores"'),
        (f"{PREDICT} green.png -output gone/out.npz", 1, "cannot be written"),
        (f"{PREDICT} green.png -output green.png", 1, "ends in .npz or .npy"),
        (f"{PREDICT} green.png -labels green.png", 1, "not a list of labels"),
        (f"{PREDICT} green.png -labels sum.prototxt", 1, "not a list of labels"),
        (f"{PREDICT} green.png --device meta", 1, "holds no values"),
        ("test -model train.prototxt -weights=", 1, "-weights is empty"),
    ],
)
def test_a_mistake_gets_one_message(run, line, status, message):
    output = run(line, status)
    assert output.count("torchdag: error: ") == 1
    assert message in output


@pytest.mark.filterwarnings("default:.*names, so")
def test_labels_must_be_as_many_as_the_classes(run):
    Path("spaced.txt").write_text("\nblue\n\ngreen\n\nred\n\n")
    assert "200.0000  1 green\n" in run(f"{PREDICT} green.png -labels spaced.txt")
    Path("titled.txt").write_text("colours\nblue\ngreen\nred\n")
    output = run(f"{PREDICT} green.png -labels titled.txt")
    assert "200.0000  1\n" in output
    assert "has 4 names" in output


@pytest.mark.parametrize(("name", "encoding"), [("狗", "gbk"), ("кот", "cp1251"), ("été", "cp1252")])
def test_labels_that_are_not_utf8_are_refused_at_their_line(run, name, encoding):
    Path("other.txt").write_bytes(f"blue\r\n{name}\r\nred".encode(encoding))
    assert "other.txt, line 2: this is not UTF-8" in run(f"{PREDICT} green.png -labels other.txt", 1)


def test_an_empty_flag_is_not_given_and_help_has_one_dash_too(run):
    assert "scores (1, 3)" in run(f"{PREDICT} green.png -blobs= -output out.npy")
    assert "-sigint_effect" in run("train -help")


def test_weights_that_do_not_fit_get_a_remedy_for_the_command_line(run):
    Path("other.prototxt").write_text(FILES["deploy.prototxt"].replace('name: "scores"', 'name: "other"'))
    assert "torchdag train -weights" in run("inspect other.prototxt -weights eye.caffemodel", 1)


def test_time_takes_a_net_whose_output_has_no_gradient(run):
    best = 'layer { name: "best" type: "ArgMax" bottom: "scores" top: "best" }'
    Path("best.prototxt").write_text(FILES["deploy.prototxt"] + best)
    assert "ms per predict" in run("time -model best.prototxt -iterations 1")


def test_inspect_shows_a_mean(run):
    # A BlobProto with num 1, channels 2, height 1, width 1 and two floats.
    Path("mean.binaryproto").write_bytes(b"\x08\x01\x10\x02\x18\x01\x20\x01\x2a\x08" + np.float32([3, 4.5]).tobytes())
    assert "(2, 1, 1). By channel: 3,4.5" in run("inspect mean.binaryproto")


def test_a_label_that_the_terminal_cannot_show_is_escaped(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    run(f"{PREDICT} green.png -labels names.txt")
    assert rb"vert fonc\xe9" in terminal.buffer.getvalue()
