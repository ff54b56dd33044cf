import random

import damage
import h5py
import numpy as np
import pytest

import torchdag as td

COUNTS = {
    "net": 370,
    "unrolled": 60,
    "solver": 60,
    "binary_net": 50,
    "caffemodel": 80,
    "hdf5": 60,
    "safetensors": 60,
    "mean": 140,
    "state": 80,
    "hdf5_state": 40,
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return damage.samples(tmp_path_factory.mktemp("samples"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", COUNTS)
def test_a_damaged_file_works_or_is_refused_and_changes_nothing(samples, kind, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # each case takes snapshots
    assert samples[kind][0].survives(samples[kind][0].data)
    outcomes = set()
    for seed in range(COUNTS[kind]):
        generator = random.Random(f"{kind}{seed}")
        sample = generator.choice(samples[kind])
        try:
            outcomes.add(sample.survives(sample.damaged(generator)))
        except Exception as error:
            raise AssertionError(f"{sample.path.name} with seed {seed}") from error
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("hdf5", "data/rnn/0", np.dtype("f4")),
        ("hdf5_state", "history/0", np.dtype("f4")),
        ("hdf5_state", "iter", [np.inf]),
        ("hdf5_state", "learned_net", 10**12),
    ],
)
def test_an_hdf5_entry_of_another_kind_is_refused(samples, kind, name, value, tmp_path):
    sample, path = samples[kind][0], tmp_path / "odd.h5"
    path.write_bytes(sample.data)
    with h5py.File(path, "r+") as file:
        del file[name]
        file[name] = value
    with pytest.raises(td.Error, match="odd.h5: cannot be read as HDF5"):
        sample.use(path)
