import sys

import numpy as np
import pytest

from torchdag.caffe import consent, mode


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    """pycaffe's interface is full of settings for the whole process. Undo them, and work in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(consent, "is_given", False)
    monkeypatch.setattr(mode, "_uses_gpu", False)
    monkeypatch.setattr(mode, "_log_level", None)
    for name in "TORCHDAG_ALLOW_PYTHON", "GLOG_minloglevel":
        monkeypatch.delenv(name, raising=False)
    mode.set_random_seed(0)
    np.random.seed(0)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("caffe", "common", "own_layers")]:
        del sys.modules[name]
