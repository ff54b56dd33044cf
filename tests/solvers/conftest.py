from pathlib import Path

import h5py
import numpy as np
import pytest

NET = """
name: "classes"
layer {
  name: "rows" type: "HDF5Data" top: "data" top: "label" include { phase: TRAIN }
  hdf5_data_param { source: "rows.txt" batch_size: 7 shuffle: true }
}
layer {
  name: "rows" type: "HDF5Data" top: "data" top: "label" include { phase: TEST }
  hdf5_data_param { source: "rows.txt" batch_size: 10 }
}
layer {
  name: "hidden" type: "InnerProduct" bottom: "data" top: "hidden" param {} param { lr_mult: 0 }
  inner_product_param { num_output: 16 weight_filler { type: "xavier" } }
}
layer { name: "norm" type: "BatchNorm" bottom: "hidden" top: "hidden" }
layer { name: "relu" type: "ReLU" bottom: "hidden" top: "hidden" }
layer { name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" dropout_param { dropout_ratio: 0.2 } }
layer {
  name: "scores" type: "InnerProduct" bottom: "hidden" top: "scores"
  inner_product_param { num_output: 2 weight_filler { type: "xavier" } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "scores" bottom: "label" top: "accuracy" include { phase: TEST } }
"""


@pytest.fixture
def solver_file(tmp_path, monkeypatch):
    """Makes a working directory with a net and its data, and gives a function that writes a solver for them."""
    monkeypatch.chdir(tmp_path)
    with h5py.File("rows.h5", "w") as file:
        file["data"] = points = np.random.default_rng(0).normal(size=(50, 4))
        file["label"] = (points[:, 0] > 0).astype(float)
    Path("rows.txt").write_text("rows.h5\n")
    Path("net.prototxt").write_text(NET)

    def write(extra="", base='net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed"', path="solver.prototxt"):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(f"{base}\n{extra}")
        return path

    return write
