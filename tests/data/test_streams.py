"""What all data layers promise: a batch follows from the seed, the number of calls and the rank."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal, assert_equal
from sources import batches, net_of, pictures, source

import torchdag as td
from torchdag.layers import Accuracy, Filler, InnerProduct, SoftmaxWithLoss

KINDS = ["LMDB", "LEVELDB", "images", "hdf5"]
IMAGES = pictures(11)


def random_stream(kind, batch_size):
    """A net with every random option of its kind, and a fresh scope."""
    augment = {"batch_size": batch_size, "crop_size": 3, "mirror": True}
    if kind == "dummy":
        fillers = [Filler("gaussian"), Filler("uniform")]
        layer = td.data.DummyData(shape=[(batch_size, 2), (batch_size,)], data_filler=fillers)
    elif kind == "memory":
        layer = td.data.MemoryData(channels=3, height=3, width=3, **augment)
    elif kind == "hdf5":
        layer = source(kind, IMAGES, batch_size=batch_size, shuffle=True)
    else:
        layer = source(kind, IMAGES, rand_skip=9, **augment, **({"shuffle": True} if kind == "images" else {}))
    net, scope = net_of(layer), td.Scope()
    if kind == "memory":
        td.data.set_arrays(net, scope, IMAGES, np.arange(11), transform=True)
    return net, scope


def read(kind, batch_size, count, **cursor):
    net, scope = random_stream(kind, batch_size)
    return batches(net, count, scope, **cursor)


@pytest.mark.parametrize("batch_size", [1, 4, 11, 25])
@pytest.mark.parametrize("kind", KINDS)
def test_records_come_in_order_round_and_round(kind, batch_size, device):
    net = net_of(source(kind, IMAGES, batch_size=batch_size))
    assert dict(net.shapes) == {"data": (batch_size, 3, 6, 5), "label": (batch_size,)}
    order = np.arange(12 * batch_size) % 11
    assert_equal(batches(net, 12, td.Scope(device)), [IMAGES[order], order])


@pytest.mark.parametrize("kind", [*KINDS, "dummy", "memory"])
def test_any_call_can_come_next(kind):
    whole = read(kind, 4, 12)
    net, scope = random_stream(kind, 4)
    for calls in [7, 8, 8, 10, 0, 2, 1, 11, 5]:
        wanted = [array[4 * calls : 4 * calls + 4] for array in whole]
        assert_equal(batches(net, 1, scope, calls=calls), wanted)
    assert_equal(read(kind, 4, 3, calls=9), [array[36:] for array in whole])
    assert_equal(read(kind, 4, 1, calls=10**12 + 1)[0], read(kind, 4, 2, calls=10**12)[0][4:])


@pytest.mark.parametrize("kind", [*KINDS, "dummy", "memory"])
def test_a_new_seed_takes_effect_at_once(kind):
    net, scope = random_stream(kind, 4)
    batches(net, 1, scope)
    scope.seed(5)
    reseeded = batches(net, 5, scope)[0]
    assert_array_equal(reseeded, read(kind, 4, 6, seed=5)[0][4:])
    assert not np.array_equal(reseeded, read(kind, 4, 6)[0][4:])


@pytest.mark.parametrize("kind", [*KINDS, "dummy", "memory"])
def test_ranks_share_out_the_batch_of_one_process(kind):
    parts = [read(kind, 2, 5, rank=rank, ranks=3) for rank in range(3)]
    for top, whole in enumerate(read(kind, 6, 5)):
        steps = np.stack([part[top].reshape(5, -1) for part in parts], 1)
        assert_array_equal(steps.ravel(), whole.ravel())


def test_a_cursor_out_of_range_is_refused():
    with pytest.raises(td.Error, match='"source".*rank 2 and ranks 2'):
        read("dummy", 1, 1, rank=2, ranks=2)


@pytest.mark.parametrize("kind", ["images", "hdf5"])
def test_each_epoch_is_a_new_order_of_all_records(kind):
    data, labels = batches(net_of(source(kind, IMAGES, batch_size=4, shuffle=True)), 33)
    assert_array_equal(data, IMAGES[labels])
    epochs = labels.reshape(12, 11)
    assert (np.sort(epochs) == np.arange(11)).all()
    assert len(set(map(tuple, epochs))) == 12
    assert {0, 1} & set(epochs[:, 0]) and set(range(3, 11)) & set(epochs[:, 0])  # HDF5's files move too


@pytest.mark.parametrize("kind", ["LMDB", "images"])
def test_rand_skip_moves_the_start(kind):
    net = net_of(source(kind, IMAGES, batch_size=2, rand_skip=3))
    starts = {tuple(batches(net, 2, seed=seed)[1]) for seed in range(20)}
    assert starts == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)}


@pytest.mark.parametrize("kind", KINDS)
def test_paths_survive_a_change_of_directory(kind, monkeypatch):
    np.save("mean.npy", np.zeros((3, 6, 5)))
    net = net_of(source(kind, IMAGES, batch_size=3, **({} if kind == "hdf5" else {"mean_file": "mean.npy"})))
    text, scope = net.to_prototxt(), td.Scope()
    assert f'source: "{kind}"' in text
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    source(kind, IMAGES[::-1], batch_size=3)
    np.save("mean.npy", np.zeros((3, 6, 5)))
    assert_array_equal(batches(td.Net.parse(text), 1, scope)[0], IMAGES[::-1][:3])
    for same in (net, net.with_state(phase="test"), pickle.loads(pickle.dumps(net))):
        assert_array_equal(batches(same, 1, scope, calls=0)[0], IMAGES[:3])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_labels_stay_exact_in_any_dtype(kind, dtype, device):
    labels = [2049, 257, 2051, 3001]
    layer = source(kind, IMAGES[:4] / 2 if kind == "hdf5" else IMAGES[:4], labels, batch_size=4)
    alone = net_of(layer).predict(td.Scope(device, dtype))
    assert (alone["data"].dtype, alone["label"].tolist()) == (dtype, labels)

    b = td.Builder("scored")
    _, label = b.add(layer, tops=["data", "label"])
    scores = b.input("scores", (4, 3002))
    b.add(Accuracy(), scores, label, name="accuracy")
    b.add(SoftmaxWithLoss(), scores, label)
    assert b.build().forward(td.Scope(device, dtype), {"scores": torch.eye(3002)[labels]})["accuracy"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_training_equals_training_on_fed_batches(kind):
    def solver(b, data, label):
        b.add(SoftmaxWithLoss(), b.add(InnerProduct(num_output=11), data, name="fc"), label, name="loss")
        return td.Solver(b.build(), td.Scope(), td.SGD(lr=1e-6))

    a, b = td.Builder("a"), td.Builder("b")
    reading = solver(a, *a.add(source(kind, IMAGES, batch_size=4), tops=["data", "label"]))
    fed = solver(b, b.input("data", (4, 3, 6, 5)), b.input("label", (4,)))
    for rows in np.arange(20).reshape(5, 4) % 11:
        torch.testing.assert_close(reading.step(), fed.step([IMAGES[rows], rows]))
