"""Times the dag executor against the simple one on a wide net, at one thread for each op.

python benchmarks/dag.py [--workers 2]
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from timing import race

import torchdag as td
from torchdag.layers import Concat, InnerProduct, ReLU, SoftmaxWithLoss

TOWERS, DEPTH, WIDTH, BATCH = 8, 3, 256, 128


def wide_net(executor: str, workers: int) -> td.Net:
    b = td.Builder("wide")
    tops = [b.input("x", (BATCH, WIDTH))] * TOWERS
    for _ in range(DEPTH):
        tops = [b.add(ReLU(), b.add(InnerProduct(num_output=WIDTH), top)) for top in tops]
    b.add(SoftmaxWithLoss(), b.add(InnerProduct(num_output=10), b.add(Concat(), *tops)), b.input("label", (BATCH,)))
    return b.build(executor=executor, workers=workers)


def on_threads(count: int, call: Callable[[], object]) -> None:
    torch.set_num_threads(count)
    call()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    batch = {"x": torch.randn(BATCH, WIDTH), "label": torch.randint(10, (BATCH,))}
    simple, dag = (td.Solver(wide_net(name, workers), td.Scope(), td.SGD(lr=1e-4)) for name in ("simple", "dag"))

    actions = {
        "Solver.step": lambda solver: solver.step(batch),
        "predict": lambda solver: solver.net.predict(solver.scope, batch),
    }
    for title, action in actions.items():
        calls = {
            "simple": partial(on_threads, 1, partial(action, simple)),
            f"dag, {workers} workers": partial(on_threads, 1, partial(action, dag)),
            f"simple, {workers} threads for each op": partial(on_threads, workers, partial(action, simple)),
        }
        seconds = race(calls, torch.device("cpu"))
        for name, time in seconds.items():
            print(f"{title:12} {name:32} {time * 1e3:7.2f} ms {seconds['simple'] / time:6.2f}x")


if __name__ == "__main__":
    main()
