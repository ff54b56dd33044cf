import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchdag as td

HERE = Path(__file__).parent
FOLDERS = sorted(path.name for path in HERE.glob("*-pickles"))
each_version = pytest.mark.parametrize("folder", [HERE / name for name in FOLDERS], ids=FOLDERS)


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*-pickles/*.net.pickle")), ids=lambda it: f"{it.parent.name}/{it.name}"
)
def test_a_pickled_net_and_module_give_what_they_gave(path, monkeypatch):
    folder, name = path.parent, path.name.removesuffix(".net.pickle")
    monkeypatch.syspath_prepend(HERE)
    net = pickle.loads((folder / f"{name}.net.pickle").read_bytes())
    module = torch.load(folder / f"{name}.module.pt", weights_only=False)
    found = runpy.run_path(str(HERE / "record_pickles.py"))["results"](net, module)
    torch.testing.assert_close(found, torch.load(folder / "expected.pt")[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("version", [*(name for name in FOLDERS if name != "0.1-pickles"), "unreleased"])
def test_a_pickled_scope_and_solver_train_on_as_they_did(version, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(HERE)
    script, folder = runpy.run_path(str(HERE / "record_pickles.py")), HERE / version
    if version == "unreleased":
        script["record"](folder := tmp_path)
    scope, solver = (pickle.loads((folder / f"{name}.pickle").read_bytes()) for name in ("scope", "solver"))
    expected = torch.load(folder / "expected.pt")["training"]
    torch.testing.assert_close(script["training_results"](scope, solver), expected, rtol=1e-4, atol=1e-4)


@each_version
def test_a_pickle_imports_all_that_it_needs(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(td.__file__).parents[1]))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).layers[-1].type)"
    command = [sys.executable, "-c", script, folder / "python.net.pickle"]
    assert subprocess.check_output(command, cwd=HERE, text=True).strip() == "Python"
