"""Each optional package is imported only when used, and a missing one names the extra that brings it."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import torchdag as td

SCRIPT = """
import importlib, sys
sys.modules.update(dict.fromkeys(["lmdb", "h5py", "PIL", "plyvel", "safetensors", "onnx", "graphviz"]))
for name in sys.argv[1:]:
    importlib.import_module(name)
import torchdag as td, torchdag.caffe as caffe

net, scope = td.cells.rnn(2, 2), td.Scope()
net.init(scope)
net.save_weights(scope, "w.caffemodel")
data = 'layer { type: "Data" top: "x" data_param { source: "%s" batch_size: 1 backend: %s } }'
for use in (
    lambda: td.Net.parse(data % ("lmdb", "LMDB")),
    lambda: td.Net.parse(data % ("leveldb", "LEVELDB")),
    lambda: net.save_weights(scope, "w.h5"),
    lambda: caffe.io.load_image("cat.png"),
    lambda: net.save_weights(scope, "w.safetensors"),
    lambda: td.export_onnx(net, scope, "net.onnx"),
    lambda: td.draw(net),
):
    try:
        use()
    except td.Error as error:
        print(error)
"""


def test_all_modules_import_without_them_and_each_use_names_its_extra(tmp_path, monkeypatch):
    for name in "lmdb/data.mdb", "leveldb/CURRENT", "cat.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"never read")
    modules = [it.name for it in pkgutil.walk_packages(td.__path__, "torchdag.") if not it.name.endswith("__main__")]
    monkeypatch.setenv("PYTHONPATH", str(Path(td.__file__).parents[1]))
    run = subprocess.run([sys.executable, "-c", SCRIPT, *modules], cwd=tmp_path, capture_output=True, text=True)
    assert re.findall(r'needs (\w+).*pip install "torchdag\[(\w+)\]"', run.stdout) == [
        ("lmdb", "data"),
        ("plyvel", "leveldb"),
        ("h5py", "data"),
        ("PIL", "data"),
        ("safetensors", "safetensors"),
        ("onnx", "onnx"),
        ("graphviz", "draw"),
    ], run.stdout + run.stderr
