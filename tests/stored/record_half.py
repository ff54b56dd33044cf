"""Writes snapshots, pickled modules and pickled solvers in the half types, with the numbers that they give."""

import os
import pickle
import sys
from pathlib import Path

import torch

import torchdag as td

FIRST = Path(__file__).resolve().with_name("0.1")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def new_solver(dtype):
    return td.Solver.load(FIRST / "solver.prototxt", dtype=dtype, progress=False)


def weights_of(solver):
    return [blob.data.clone() for blobs in solver.net.params(solver.scope).values() for blob in blobs]


def resumed_results(solver):
    weights, reports = weights_of(solver), []
    solver.solve(callbacks=[reports.append])
    return {"weights": weights, "losses": [report.loss for report in reports]}


def module_results(module, dtype):
    y = module(torch.linspace(0, 1, 216).view(2, 3, 6, 6).to(dtype))
    y.sum().backward()
    return [y.detach(), *(parameter.grad for parameter in module.parameters())]


def record(version):
    expected = {}
    for name, dtype in DTYPES.items():
        solver = new_solver(dtype)
        solver.solve(max_iter=4)
        solver.snapshot(name)
        if version != "0.1":
            Path(f"{name}.solver.pickle").write_bytes(pickle.dumps(solver))
        net, scope = td.Net.parse((FIRST / "image.prototxt").read_text(), phase="test"), td.Scope(dtype=dtype)
        net.load_weights(scope, FIRST / "image.caffemodel")
        torch.save(module := td.as_module(net, scope).eval(), f"{name}.module.pt")
        expected[name] = resumed_results(solver) | {"module": module_results(module, dtype)}
    torch.save(expected, "expected.pt")


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"{sys.argv[1]}-half")
    folder.mkdir(exist_ok=True)
    if any(folder.iterdir()):
        raise SystemExit(f"{folder} is recorded already.")
    os.chdir(folder)
    FIRST = Path("..", FIRST.name)  # a pickled solver holds the path of its file
    record(sys.argv[1])
