import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import torchdag as td
import torchdag.caffe as caffe

LAYER = """
class Seven(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[...] = 7

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 7
"""


def write_net(module="own_layers", layer="Seven", more=""):
    Path("net.prototxt").write_text(f"""force_backward: true input: "x" input_shape {{ dim: 1 }}
        layer {{ name: "own" type: "Python" bottom: "x" top: "y" {more}
                 python_param {{ module: "{module}" layer: "{layer}" }} }}""")


@pytest.fixture(autouse=True)
def files(fresh_process, tmp_path, monkeypatch):
    Path("own_layers.py").write_text("import torchdag.caffe as caffe" + LAYER)
    Path("solver.prototxt").write_text('net: "net.prototxt" base_lr: 1 lr_policy: "fixed"')
    monkeypatch.syspath_prepend(tmp_path)
    write_net()


def test_nothing_is_imported_without_consent(monkeypatch):
    caffe.install()
    monkeypatch.setenv("TORCHDAG_ALLOW_PYTHON", "0")
    for call in (
        lambda: caffe.Net("net.prototxt", caffe.TEST),
        lambda: caffe.Classifier("net.prototxt", "w.caffemodel"),
        lambda: caffe.get_solver("solver.prototxt"),
    ):
        with pytest.raises(td.Error, match='"own".*module "own_layers".*allow_python=True'):
            call()
    monkeypatch.setenv("TORCHDAG_ALLOW_PYTHON", "1")
    with pytest.raises(td.Error, match="allow_python=True"):
        td.Net.load("net.prototxt")
    assert "own_layers" not in sys.modules


def test_an_imported_module_must_have_a_layer_class():
    write_net("collections", "Counter")
    with pytest.raises(td.Error, match="must extend caffe.Layer"):
        caffe.Net("net.prototxt", caffe.TEST)


def test_a_layer_of_another_phase_needs_no_consent():
    write_net(more="include { phase: TRAIN }")
    assert caffe.Net("net.prototxt", caffe.TEST).outputs == ["x"] and "own_layers" not in sys.modules


@pytest.mark.parametrize("way", ["net", "solver", "install", "environment", "import"])
def test_each_way_to_consent(way, monkeypatch):
    if way == "install":
        caffe.install(allow_python=True)
    elif way == "environment":
        monkeypatch.setenv("TORCHDAG_ALLOW_PYTHON", "1")
    elif way == "import":
        importlib.import_module("own_layers")
    if way == "solver":
        net = caffe.get_solver("solver.prototxt", allow_python=True).net
    else:
        net = caffe.Net("net.prototxt", caffe.TEST, allow_python=way == "net")
    assert isinstance(net.layers[1], sys.modules["own_layers"].Seven)
    assert net.forward()["y"] == net.backward()["x"] == 7


def test_the_command_runs_a_script_with_its_own_layer_and_arguments():
    write_net("__main__")
    script = f"""import sys, caffe.io
from caffe.proto.caffe_pb2 import TEST
{LAYER}
print(caffe.Net("net.prototxt", TEST).forward()["y"], sys.argv)
sys.exit(3)"""
    Path("my script.py").write_text(script)
    done = subprocess.run(
        [sys.executable, "-m", "torchdag.caffe", "my script.py", "--allow-python", "-h"],
        env=os.environ | {"PYTHONPATH": str(Path(td.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (3, "[7.] ['my script.py', '--allow-python', '-h']\n"), done.stderr
