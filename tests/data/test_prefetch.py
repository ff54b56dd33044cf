import gc
import os
import subprocess
import sys
import threading
from pathlib import Path
from queue import SimpleQueue

import pytest
from sources import batches, net_of, pictures, png, source

import torchdag as td
from torchdag.data.databases import Database

IMAGES = pictures(9)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_that_many_batches_are_read_ahead_on_another_thread(prefetch, monkeypatch):
    def keys_at(self, positions):
        reads.put((positions.start, threading.current_thread()))
        return plain(self, positions)

    net, scope = net_of(source("LMDB", IMAGES, batch_size=2, prefetch=prefetch)), td.Scope()
    reads, plain = SimpleQueue(), Database.keys_at
    monkeypatch.setattr(Database, "keys_at", keys_at)
    batches(net, 2, scope)
    starts, threads = zip(*[reads.get(timeout=60) for _ in range(2 + prefetch)], strict=True)
    assert starts == tuple(range(0, 2 * (2 + prefetch), 2))
    assert threading.current_thread() not in threads
    del scope
    assert reads.empty()


@pytest.mark.parametrize("kind", ["LMDB", "LEVELDB", "images", "hdf5"])
def test_the_thread_ends_with_its_scope_without_the_collector(kind):
    net, before = net_of(source(kind, IMAGES, batch_size=2)), set(threading.enumerate())
    gc.disable()
    try:
        net.init(scope := td.Scope())
        assert set(threading.enumerate()) <= before
        net.forward(scope.child())
        net.forward(scope)
        (thread,) = set(threading.enumerate()) - before
        del scope
        thread.join(60)
        assert not thread.is_alive()
    finally:
        gc.enable()


def test_a_mended_file_is_read_by_the_next_forward():
    net, scope = net_of(source("images", IMAGES, batch_size=2)), td.Scope()
    Path("3.png").unlink()
    Path("4.png").unlink()
    net.predict(scope)
    with pytest.raises(td.Error, match='"source".*images, line 4: .*3.png: cannot be read'):
        net.predict(scope)
    for name in ("3.png", "4.png"):
        Path(name).write_bytes(png(IMAGES[0]))
    assert batches(net, 2, scope)[1].tolist() == [2, 3, 4, 5]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_other_processes_read_too_and_exit_while_a_read_hangs():
    script = """
import os, sys, threading, torch, torchdag as td
assert not {"lmdb", "plyvel", "h5py", "PIL"} & set(sys.modules)
torch.set_num_threads(1)
readers = [(td.Net.load(f"{kind}.prototxt"), td.Scope()) for kind in ("LMDB", "LEVELDB", "images", "hdf5")]
def labels():
    return {int(net.predict(scope)["label"]) for net, scope in readers}
assert labels() == {0}
for net, scope in readers:
    for batch in list(net.cursor(scope, "source").state[1]._ahead.values()):
        batch.result()  # no fork is safe while a thread is inside a library
if not (child := os.fork()):
    sys.exit(labels() != {1})
assert os.waitpid(child, 0)[1] == 0
assert [labels() for _ in range(9)] == [{count % 9} for count in range(1, 10)]
stuck, plain = threading.Event(), td.data.image_lists.read_image
def read_image(path, *options):
    if path.endswith("5.png"):
        stuck.set()
        threading.Event().wait()
    return plain(path, *options)
td.data.image_lists.read_image = read_image
assert labels() == {1} and stuck.wait(60)
"""
    readers = []
    for kind in ("LMDB", "LEVELDB", "images", "hdf5"):
        readers.append((net := net_of(source(kind, IMAGES, batch_size=1)), scope := td.Scope()))
        net.save(f"{kind}.prototxt")
        net.predict(scope)
    Path("temporary").mkdir()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": os.path.abspath("temporary")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)
    assert list(Path("temporary").glob("torchdag-*")) == []
