import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import torchdag as td

FOLDER = Path(__file__).parent
SOLVED = sorted([*FOLDER.glob("solver/*.prototxt"), *FOLDER.glob("snapshot/*.prototxt")])
RECORDED = sorted({path.with_suffix(".prototxt") for path in FOLDER.glob("*/*.npz")} - set(SOLVED))
REJECTED = sorted(FOLDER.glob("reject/*.prototxt"))
OPTIONS = {"optimised": {}, "plain": {"disable": td.Net.OPTIMIZATIONS}, "dag": {"executor": "dag"}}


@pytest.fixture(params=[*OPTIONS, "graphed"])
def options(request, device):
    if request.param == "graphed" and device == "cpu":
        pytest.skip("only a GPU has graphs")
    return OPTIONS.get(request.param, {"executor": "cuda_graph"})


def case_name(path):
    return f"{path.parent.name}/{path.stem}"


def section(arrays, prefix):
    return {key.partition("/")[2]: torch.tensor(arrays[key]) for key in arrays if key.startswith(f"{prefix}/")}


def assert_matches(got, wanted):
    assert sorted(got) == sorted(wanted)
    for name, value in wanted.items():
        tolerance = 2e-4 * float(value.abs().max() if value.numel() else 0) + 2e-6
        torch.testing.assert_close(got[name].cpu(), value, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}")  # noqa: B023


def decoys(tensors):
    """Other valid values, which expose a plan that froze what it first saw. Whole numbers are labels or flags."""
    return {name: value if torch.equal(value, value.round()) else value * 0.9 for name, value in tensors.items()}


def test_the_cases_are_all_here():
    assert Counter(path.parent.name for path in (*RECORDED, *SOLVED, *REJECTED)) == {
        "core": 64,
        "graph": 26,
        "hazard": 12,
        "layers": 76,
        "legacy": 6,
        "recurrent": 8,
        "reject": 22,
        "snapshot": 4,
        "solver": 21,
    }


@pytest.mark.parametrize("path", RECORDED, ids=case_name)
def test_net_gives_caffes_values(path, options, device):
    arrays = np.load(path.with_suffix(".npz"))
    net, scope = td.Net.load(path, **options), td.Scope(device=device)
    net.init(scope)
    if "layers" in arrays:
        assert [layer.name for layer in net.layers] == list(arrays["layers"])
    blobs = {f"{layer}/{i}": blob for layer, group in net.params(scope).items() for i, blob in enumerate(group)}
    inputs, seeds, outputs = (section(arrays, name) for name in ("input", "seed", "output"))
    input_diffs, param_diffs, after = (section(arrays, name) for name in ("input_diff", "param_diff", "param_after"))

    def set_params(factor):
        for key, value in section(arrays, "param").items():
            blobs[key].data = value * factor

    set_params(0.9)
    net.predict(scope, decoys(inputs))
    net.forward(scope, decoys(inputs))
    if input_diffs or param_diffs:
        net.backward(scope, decoys(seeds), wrt=list(input_diffs))

    set_params(1)
    assert_matches(net.predict(scope, inputs), outputs)
    set_params(1)
    assert_matches(net.forward(scope, inputs), outputs)
    assert_matches({"loss": net.loss(scope)}, {"loss": torch.tensor(arrays["loss"])})
    assert_matches({key: blobs[key].data for key in after}, after)
    if input_diffs or param_diffs:
        net.zero_diffs(scope)
        assert_matches(net.backward(scope, seeds, wrt=list(input_diffs)), input_diffs)
        assert_matches({key: blobs[key].diff for key in param_diffs}, param_diffs)
    assert_matches(inputs, section(arrays, "input"))


@pytest.mark.parametrize("path", SOLVED, ids=case_name)
def test_solver_ends_at_caffes_weights(path, options, device):
    arrays, solver = np.load(path.with_suffix(".npz")), td.Solver.load(path, device, **options)
    params = solver.net.params(solver.scope)
    blobs = {f"{layer}/{i}": blob for layer, group in params.items() for i, blob in enumerate(group)}
    if path.parent.name == "snapshot":
        solver.restore(*path.parent.glob(f"{path.stem}_iter_*.solverstate*"))
    else:
        for key, value in section(arrays, "param").items():
            blobs[key].data = value
    solver.solve([section(arrays, "input")], snapshot_after_train=False)
    after = section(arrays, "param_after")
    assert_matches({key: blobs[key].data for key in after}, after)


@pytest.mark.parametrize("path", REJECTED, ids=case_name)
def test_bad_net_is_refused_with_its_cause(path):
    words = re.search(r"^# mentions: (.+)$", path.read_text(), re.MULTILINE)[1].split(", ")
    with pytest.raises(td.Error) as caught:
        td.Net.load(path)
    assert str(path) in str(caught.value)
    message = str(caught.value).replace(str(path), "")
    assert [word for word in words if word not in message] == []
