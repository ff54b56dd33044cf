"""Faults that need a process of their own. `python faults.py <name>` runs one, in the working directory."""

import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import damage
import h5py
import numpy as np
import pytest
import sources
import torch
import wire
from large_nets import INPUT, layer

import torchdag as td
from torchdag.data import read_mean

HUGE, LARGE = 10**12, 2**30  # past the limit; within it, but past the cap on memory


def input_of(*shape):
    return f'input: "x" input_shape {{ dim: {list(shape)} }}'


def one_layer(kind, options, shape=(2, 3, 4, 4), bottoms="x"):
    return td.Net.parse(input_of(*shape) + layer(kind, "y", bottoms, options=options))


def ready(net):
    net.init(scope := td.Scope())
    return scope


def hdf5_of(size):
    with h5py.File("hollow.h5", "w") as file:
        file.create_dataset("data/y/0", (size,), "f4", chunks=(1024,))
    return "hollow.h5"


def hollow_file(size):
    Path("hollow").write_bytes(b"\x0a\x01n")
    os.truncate("hollow", size)
    return "hollow"


def npy_of(size):
    with open("hollow.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (size,)})
    return "hollow.npy"


def written(content):
    Path("written").write_bytes(content.encode() if isinstance(content, str) else content)
    return "written"


def caffemodel_of(size):
    return written(wire.layer(wire.shape(size), name=b"y"))


def safetensors_of(size):
    header = f'{{"y/0":{{"dtype":"F32","shape":[{size}],"data_offsets":[0,{4 * size}]}}}}'.encode()
    return written(len(header).to_bytes(8, "little") + header)


def nested_loops(depth):
    net = one_layer("ReLU", "")
    for _ in range(depth):
        net = td.unroll(net, states={}, outputs=["y"])


def limits():
    scale = one_layer("Scale", "")
    scope = ready(scale)
    scale.predict(scope, {"x": torch.ones(2, 3, 4, 4)})
    loop = td.unroll(one_layer("ReLU", "", (1,)), states={}, outputs=["y"])
    tile = one_layer("Tile", f"tile_param {{ tiles: {LARGE} }}", (1, 1))
    wide = one_layer("InnerProduct", f"inner_product_param {{ num_output: {LARGE} }}", (1, 1))
    roomy = one_layer("Scale", "", (1, 2**25))  # fits, but not with Adam's history
    images = sources.source("images", sources.pictures(2), new_height=2**31, new_width=4)
    prior = "prior_box_param { min_size: 1 aspect_ratio: %s }"
    padding = "convolution_param { num_output: 1 kernel_size: 1 pad: 1000000 stride: 1000000 }"

    def load_weights(path):
        scale.load_weights(scope, path)

    def feed(x):
        scale.forward(scope, {"x": x})

    def solver(extra):
        td.Solver.load(written(damage.SOLVER.replace("iter_size: 1", extra)))

    past_a_limit = [
        ("elements", td.Net.parse, input_of(HUGE)),
        ("elements", td.Net.parse, input_of(0, HUGE)),
        ("axes", td.Net.parse, input_of(*[1] * 33)),
        ("elements", one_layer, "InnerProduct", "inner_product_param { num_output: 4000000000 }", (1, 300)),
        ("elements", one_layer, "Tile", "tile_param { tiles: 2000000000 }"),
        ("elements", one_layer, "Convolution", padding),
        ("elements", one_layer, "Pooling", "pooling_param { kernel_size: 1000000 stride: 1000000 }"),
        ("places", one_layer, "LRN", "lrn_param { local_size: 1000000001 }"),
        ("values", one_layer, "PriorBox", prior % list(range(2, 1000)), (1, 1, 2, 2), "xx"),
        ("elements", sources.net_of, images),
        ("records", lambda: td.data.ImageData(source="images", batch_size=10**9)),
        ("batches", lambda: td.data.Data(source="lmdb", batch_size=1, prefetch=10**9)),
        ("elements", feed, torch.ones(1).expand(HUGE, 3, 1, 1)),
        ("elements", feed, np.broadcast_to(1.0, (HUGE, 3, 1, 1))),
        ("frames", loop.predict, ready(loop), {"x": torch.ones(10**7 + 1, 0)}),
        ("elements", load_weights, hdf5_of(HUGE)),
        ("elements", lambda: load_weights(caffemodel_of(HUGE))),
        ("bytes", lambda: load_weights(hollow_file(2**31))),
        ("characters", td.Net.parse, " " * 2**25 + INPUT),
        ("braces", td.Net.parse, "layer { unroll_param { step { " * 5000),
        ("layers", td.Net.parse, "layer {} " * 100_001),
        ("loops", nested_loops, 9),
        ("workers", td.Net.parse, f"workers: 1000000 {INPUT}"),
        ("batches", solver, "iter_size: 2000000000"),
        ("test nets", solver, "test_iter: 1 " * 1000),
    ]
    others = [
        ("damaged", lambda: load_weights(safetensors_of(HUGE))),
        ("npy", read_mean, npy_of(HUGE)),
        ("pyramid_height", one_layer, "SPP", "spp_param { pyramid_height: 1000000000 }"),
        ("Out of memory", ready, wide),
        ("Out of memory", tile.forward, ready(tile), {"x": torch.ones(1, 1)}),
        ("Out of memory", feed, torch.ones(1).expand(LARGE, 3, 1, 1)),
        ("Out of memory", lambda: load_weights(hdf5_of(LARGE))),
        ("Out of memory", lambda: load_weights(hollow_file(LARGE))),
        ("Out of memory", lambda: td.Solver(roomy, ready(roomy), td.Adam(lr=0.1))),
    ]
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**28 + 2**26
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for pattern, call, *arguments in [*((f"{unit}.*limit is", *rest) for unit, *rest in past_a_limit), *others]:
        print(pattern, flush=True)
        signal.setitimer(signal.ITIMER_PROF, 20)  # of CPU time; it ends the process
        with pytest.raises(td.Error, match=pattern):
            call(*arguments)
    assert scale.predict(scope, {"x": torch.ones(1, 3, 1, 1)})["y"].sum() == 3


def in_a_child(action):
    """Its exit code, which is 3 for a td.Error and negative for a signal."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = 1
    try:
        action()
        code = 0
    except td.Error:
        code = 3
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def saves(parts=2):
    """Each kind of save over older files, stopped by a full disk or a kill after ever more bytes."""
    solver = td.Solver.load(written(damage.SOLVER))
    net, scope = solver.net, solver.scope
    deploy = one_layer("Scale", "")
    actions = {
        "prototxt": lambda: net.save("out/net.prototxt"),
        "drawing": lambda: td.draw(net, "out/net.dot"),
        "onnx": lambda: td.export_onnx(deploy, ready(deploy), "out/net.onnx"),
        **{end: lambda end=end: net.save_weights(scope, f"out/w.{end}") for end in ("caffemodel", "h5", "safetensors")},
        **{kind: lambda kind=kind: solver.snapshot("out/run", kind) for kind in ("BINARYPROTO", "HDF5")},
    }

    def stopped(save, size, kill):
        # The kernel sends this signal at the write that passes the size; by default it kills as SIGKILL does.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kill else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        save()

    def killed_before_renaming(save):
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        save()

    Path("out").mkdir()
    for name, save in actions.items():
        save()
        sizes = {path: path.stat().st_size for path in Path("out").iterdir()}
        for path in sizes:
            path.write_bytes(b"old")
        largest = max(sizes.values())
        for size, kill in itertools.product([(largest - 1) * (i + 1) // parts for i in range(parts)], (False, True)):
            code = in_a_child(lambda: stopped(save, size, kill))  # noqa: B023
            assert code == (-signal.SIGXFSZ if kill else 3), (name, size, kill, code)
            assert all(path.read_bytes() == b"old" for path in sizes), (name, size, kill)
            for draft in set(Path("out").iterdir()) - set(sizes):
                assert kill, f"{name} left {draft} behind"
                draft.unlink()
        assert in_a_child(lambda: killed_before_renaming(save)) == -signal.SIGKILL  # noqa: B023
        assert all(path.read_bytes() == b"old" for path in sizes), name
        shutil.rmtree("out")
        Path("out").mkdir()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"limits": limits, "saves": saves}[name]()
