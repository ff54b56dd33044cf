"""Worker processes draw apart from each other, and a seeded run of them repeats."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import torchdag as td

SCRIPT = """
import multiprocessing, torch, torchdag as td
from torchdag.layers import Dropout, Filler

torch.set_num_threads(1)
b = td.Builder("noisy")
b.add(Dropout(), b.input("x", (1, 64)), name="mask")
b.add(td.data.DummyData(shape=((1, 4),), data_filler=(Filler("uniform"),)), name="noise")
net, scope = b.build(), td.Scope()

def draw(_=None):
    return [tuple(top.flatten().tolist()) for top in net.predict(scope, {"x": torch.ones(1, 64)}).values()]

def run(seed, epochs):
    scope.seed(seed)
    net.cursor(scope, "noise").calls = 0
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=draw, timeout=100, multiprocessing_context="fork"
    )
    draws = [batch for _ in range(epochs) for batch in loader] + [draw()]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return draws + [pool.apply(draw)]

first = run(1, 2)
assert [len(set(kind)) for kind in zip(*first, *run(2, 1))] == [16, 16]
assert run(1, 2) == first
assert run(1, 0)[0] == first[8], "workers have changed what their parent draws"
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers():
    environment = os.environ | {"PYTHONPATH": str(Path(td.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_spawned_workers(tmp_path):
    class Packed:
        """The scope as a spawned process gets it. The process only writes that down, so it need not import torch."""

        def __reduce__(self):
            return bytes, (pickle.dumps(scope),)

    def spawned():
        process = multiprocessing.get_context("spawn").Process(target=path.write_bytes, args=(Packed(),))
        process.start()
        process.join()
        return draw(pickle.loads(path.read_bytes()))

    def draw(scope):
        return tuple(net.predict(scope, {"x": [1.0] * 64})["y"].tolist())

    b, scope, path = td.Builder("noisy"), td.Scope(), tmp_path / "scope"
    b.add(td.layers.Dropout(), b.input("x", (64,)), name="y")
    net = b.build()
    scope.seed(1)
    draws = [spawned(), spawned(), draw(scope)]
    assert len(set(draws)) == 3
    scope.seed(1)
    assert [spawned(), draw(pickle.loads(pickle.dumps(scope)))] == draws[::2]
