"""Scripts run unchanged, against what they computed under real pycaffe."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from torchdag.caffe import mode, param_blobs

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.mark.filterwarnings("ignore:.*has no weights for the layers")
@pytest.mark.parametrize("params", ["in place", "copied"])
@pytest.mark.parametrize("name", ["classify", "features", "surgery", "ascent", "python_layer", "train"])
def test_same_numbers_as_pycaffe(name, params, device, monkeypatch):
    monkeypatch.setattr(mode, "_uses_gpu", device == "cuda")
    if params == "copied":  # as they are on a GPU
        monkeypatch.setattr(param_blobs, "_is_on_host", lambda param: False)
    monkeypatch.setattr(
        sys, "argv", ["", *["--allow-python"] * (name == "python_layer"), f"{SCRIPTS / name}.py", "out"]
    )
    runpy.run_module("torchdag.caffe", run_name="__main__")

    with np.load("out.npz") as ours, np.load(SCRIPTS / "recorded" / f"{name}.npz") as theirs:
        assert sorted(ours) == sorted(theirs)
        for key, wanted in theirs.items():
            assert (ours[key].shape, ours[key].dtype) == (wanted.shape, wanted.dtype), key
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(ours[key], wanted, rtol=1e-4, atol=1e-5, err_msg=key)
            else:
                assert ours[key].tolist() == wanted.tolist(), key
