import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import torchdag as td

HERE = Path(__file__).parent
each_version = pytest.mark.parametrize(
    "folder", [path.parent for path in HERE.glob("*/expected.npz")], ids=lambda path: path.name
)


@each_version
@pytest.mark.parametrize("suffix", ["caffemodel", "h5", "safetensors"])
@pytest.mark.parametrize("name", ["image", "sequence"])
def test_a_net_and_its_weights_give_what_they_gave(folder, name, suffix):
    runpy.run_path(str(HERE / "record.py"))  # which registers a layer
    net, scope, expected = td.Net.load(folder / f"{name}.prototxt"), td.Scope(), np.load(folder / "expected.npz")
    net.load_weights(scope, folder / f"{name}.{suffix}")
    y = net.predict(scope, {blob: expected[f"{name}/{blob}"] for blob in net.inputs})["y"]
    np.testing.assert_allclose(y, expected[f"{name}/y"], rtol=1e-4, atol=1e-6)


@each_version
@pytest.mark.parametrize("suffix", ["solverstate", "solverstate.h5"])
def test_a_snapshot_goes_on_as_it_did(folder, suffix):
    solver, reports = td.Solver.load(folder / "solver.prototxt", progress=False), []
    solver.restore(folder / f"training_iter_4.{suffix}")
    solver.solve(callbacks=[reports.append])
    expected = np.load(folder / "expected.npz")["training/losses"]
    np.testing.assert_allclose([report.loss for report in reports], expected, rtol=1e-4)


@pytest.mark.parametrize("folder", sorted(HERE.glob("*-half")), ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_a_snapshot_and_a_module_in_a_half_type(folder, name):
    script, expected = runpy.run_path(str(HERE / "record_half.py")), torch.load(folder / "expected.pt")[name]
    dtype = script["DTYPES"][name]
    solver, rounding = script["new_solver"](dtype), 2 * torch.finfo(dtype).eps
    solver.restore(folder / f"{name}_iter_4.solverstate")
    found = script["resumed_results"](solver)
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=0)
    np.testing.assert_allclose(found["losses"], expected["losses"], rtol=rounding)
    module = torch.load(folder / f"{name}.module.pt", weights_only=False)
    torch.testing.assert_close(script["module_results"](module, dtype), expected["module"], rtol=rounding, atol=0)


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*-half/*.solver.pickle")), ids=lambda it: f"{it.parent.name}/{it.name}"
)
def test_a_solver_in_a_half_type_keeps_every_bit_of_its_weights(path, tmp_path):
    script, name = runpy.run_path(str(HERE / "record_half.py")), path.name.removesuffix(".solver.pickle")
    unpickled, restored = pickle.loads(path.read_bytes()), script["new_solver"](script["DTYPES"][name])
    restored.restore(path.with_name(f"{name}_iter_4.solverstate"))

    def in_float32(model):
        restored.net.load_weights(scope := td.Scope(), model)
        return restored.net.state_dict(scope)

    stored = in_float32(path.with_name(f"{name}_iter_4.caffemodel"))
    for solver in unpickled, restored:
        solver.snapshot(tmp_path / "again")
        torch.testing.assert_close(in_float32(tmp_path / "again_iter_4.caffemodel"), stored, rtol=0, atol=0)
    assert script["resumed_results"](unpickled)["losses"] == script["resumed_results"](restored)["losses"]
