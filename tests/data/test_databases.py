import os
import subprocess
import sys
from pathlib import Path

import lmdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sources import batches, datum, net_of, pictures, png, source, write_database

import torchdag as td

IMAGES = pictures(5)


def net_for(values, phase="test", **options):
    write_database("db", values)
    return net_of(td.data.Data(source=Path("db"), backend="LMDB", **{"batch_size": 1, **options}), phase)


def test_raw_float_and_encoded_records_in_one_batch():
    floats = IMAGES[1].astype(np.float32) / -7
    net = net_for([datum(IMAGES[0], 3), datum(floats, 70000), datum(png(IMAGES[2]), 2**64 - 1)], batch_size=3)
    data, labels = batches(net, 1)
    assert_array_equal(data, [IMAGES[0], floats, IMAGES[2]])
    assert labels.tolist() == [3, 70000, -1]


@pytest.mark.parametrize("option", ["force_color", "force_encoded_color", "force_gray", None])
def test_the_channels_of_encoded_records(option):
    grey, bgra = IMAGES[0, :1], pictures(1, (4, 6, 5))[0]
    net, scope = net_for([datum(png(grey)), datum(png(bgra))], **({option: True} if option else {})), td.Scope()
    wanted = {None: [grey, bgra], "force_gray": [grey, np.tensordot([[0.114, 0.587, 0.299]], bgra[:3], 1)]}
    for image in wanted.get(option, [grey.repeat(3, 0), bgra[:3]]):
        top = net.predict(scope)["data"][0].numpy()
        assert top.shape == image.shape
        assert abs(top - image).max() < 1


def test_sizes_may_differ_between_batches_or_under_a_crop():
    images = [pictures(1, (1, size, size + 2))[0] for size in (3, 7)]
    net, scope = net_for(map(datum, images)), td.Scope()
    for image in images:
        assert_array_equal(net.predict(scope)["data"][0], image)
    cropped = net_of(td.data.Data(source="db", backend="LMDB", batch_size=2, crop_size=3), "test")
    assert_array_equal(batches(cropped, 1)[0], [images[0][:, :, 1:4], images[1][:, 2:5, 3:6]])


@pytest.mark.parametrize("kind", ["LMDB", "LEVELDB"])
def test_shuffle_gives_each_record_once_in_each_epoch_and_resumes(kind):
    net = net_of(source(kind, images := pictures(10), batch_size=4, shuffle=True))
    data, labels = batches(net, 5)
    assert_array_equal(data, images[labels])
    first, second = labels.reshape(2, 10).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(10))
    assert_array_equal(batches(net, 2, calls=3)[1], labels[12:])


def test_the_labels_may_be_left_out():
    assert list(net_of(source("LMDB", IMAGES, batch_size=2), tops=["data"]).predict(td.Scope())) == ["data"]


@pytest.mark.parametrize("kind", ["LMDB", "LEVELDB"])
def test_many_readers_change_nothing_in_the_folder(kind):
    def contents():
        return {path.name: path.read_bytes() for path in Path(kind).iterdir()}

    source(kind, IMAGES, batch_size=1)
    for name in ("lock.mdb", "LOCK"):
        Path(kind, name).unlink(missing_ok=True)
    os.symlink(kind, "alias")
    before = contents()
    Path(kind).chmod(0o555)
    nets = [net_of(td.data.Data(source=path, backend=kind, batch_size=2)) for path in (kind, "alias", f"./{kind}/")]
    readers = [(net, td.Scope()) for net in nets * 2]
    while readers:
        assert {tuple(batches(net, 1, scope, calls=2)[1]) for net, scope in readers} == {(4, 0)}
        readers.pop(0)
    assert contents() == before
    Path(kind).chmod(0o755)


def test_a_leveldb_is_read_while_its_lock_is_held():
    layer = source("LEVELDB", IMAGES, batch_size=5)
    holder = pytest.importorskip("plyvel").DB("LEVELDB")
    assert_array_equal(batches(net_of(layer), 1)[0], IMAGES)
    holder.close()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"\xff\xff", "is not a Datum"),
        (b"", "is not a Datum"),
        (datum(b"no image"), "is not an image"),
        (datum(png(IMAGES[0])[:80]), "cannot be decoded"),
        (b"\x08\x03\x10\x06\x18\x05\x22\x02ab", r"holds 2 values, but its shape \(3, 6, 5\) needs 90"),
        (datum(IMAGES[0].reshape(3, 5, 6)), r"has the shape \(3, 5, 6\), but record '00000002' .* has \(3, 6, 5\)"),
    ],
    ids=range(6),
)
def test_a_bad_record_fails_the_forward_that_needs_it(record, message):
    good = list(map(datum, IMAGES, range(5)))
    net, scope = net_for([*good[:3], record, *good[3:]], batch_size=2), td.Scope()
    assert batches(net, 1, scope)[1].tolist() == [0, 1]
    for _ in range(2):
        with pytest.raises(td.Error, match=f"\"source\".*record '00000003' of .*db {message}"):
            net.predict(scope)
    assert batches(net, 1, scope, calls=2)[1].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("path", "backend", "message"),
    [
        ("LMDB", "LEVELDB", "Add backend: LMDB"),
        ("LEVELDB", "LMDB", "Set backend: LEVELDB"),
        (".", "LMDB", "cannot be read as an LMDB"),
        (".", "LEVELDB", "cannot be read as a LevelDB"),
        ("text", "LMDB", "cannot be read as an LMDB"),
        ("text", "LEVELDB", "cannot be read as a LevelDB"),
        ("cut", "LMDB", "cut short"),
        ("no LMDB", "LMDB", "holds no records"),
        ("no LEVELDB", "LEVELDB", "holds no records"),
        ("absent", "LMDB", "absent does not exist.*working directory"),
    ],
)
def test_a_wrong_source_is_named(path, backend, message):
    for kind in ("LMDB", "LEVELDB"):
        source(kind, pictures(200), batch_size=1)
        write_database(f"no {kind}", [], kind)
    Path("text").write_text("a.jpg 1\n")
    Path("cut").write_bytes(Path("LMDB/data.mdb").read_bytes()[:-4096])
    with pytest.raises(td.Error, match=f'"source".*{message}'):
        net_of(td.data.Data(source=path, backend=backend, batch_size=1))


@pytest.mark.parametrize(
    "layer",
    [
        'type: "Data" data_param { source: "LMDB" backend: LMDB batch_size: 2 } '
        "transform_param { crop_size: 4 mean_value: [1, 2, 3] }",
        'type: "Data" data_param { source: "LMDB" backend: LMDB batch_size: 2 } '
        "transform_param { crop_size: 4 force_color: true }",
        'type: "ImageData" image_data_param { source: "images" batch_size: 2 new_height: 4 new_width: 4 }',
    ],
)
def test_a_net_loads_without_its_data_where_the_options_give_the_shape(layer):
    with pytest.warns(UserWarning, match="does not exist"):
        net, scope = td.Net.parse(f'layer {{ top: "data" {layer} }}'), td.Scope()
    assert "2x3x4x4" in str(net)
    with pytest.raises(td.Error, match="(LMDB|images): cannot be read"):
        net.predict(scope)
    for kind in ("LMDB", "images"):
        source(kind, IMAGES, batch_size=1)
    assert net.predict(scope)["data"].shape == (2, 3, 4, 4)


def test_an_lmdb_that_is_written_meanwhile_is_refused():
    net, scope = net_for([datum(IMAGES[0], 1)], prefetch=1), td.Scope()
    net.predict(scope)
    write = "import lmdb\nwith lmdb.open('db').begin(write=True) as writer: writer.put(b'new', b'')"
    subprocess.run([sys.executable, "-c", write], check=True)
    with pytest.raises(td.Error, match="db was written while a net read it"):
        batches(net, 5, scope)  # more than were read ahead


def test_an_lmdb_can_be_rewritten_once_its_scope_is_dropped():
    net, scope = net_for([datum(IMAGES[0], 1)]), td.Scope()
    net.predict(scope)
    del scope
    with lmdb.open("db") as environment, environment.begin(write=True) as writer:
        writer.put(b"00000000", datum(IMAGES[0], 2))
    assert net.predict(td.Scope())["label"] == 2


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [
        ("LMDB", "lmdb", "data"),
        ("LEVELDB", "plyvel", "leveldb"),
        ("images", "PIL.Image", "data"),
        ("h", "h5py", "data"),
    ],
)
def test_a_missing_package_is_named(kind, module, extra, monkeypatch):
    layer = source(kind, IMAGES, batch_size=1)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(td.Error, match=rf"needs {module}.*torchdag\[{extra}\]"):
        net_of(layer)


def test_window_data_is_refused_by_name():
    with pytest.raises(td.Error, match='"w".*does not support WindowData'):
        td.Net.parse('layer { name: "w" type: "WindowData" top: "a" top: "b" window_data_param { source: "x" } }')
