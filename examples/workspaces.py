"""Run one net against many scopes: other weights, other dtypes, frozen layers, and a child scope for each thread."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import torchdag as td
from torchdag.layers import Accuracy, Dropout, InnerProduct, ReLU, SoftmaxWithLoss

BATCH = 64
Points = dict[str, Tensor]


def build_net() -> td.Net:
    b = td.Builder("quadrants")
    x, label = b.input("x", (BATCH, 2)), b.input("label", (BATCH,))
    hidden = b.add(ReLU(), b.add(InnerProduct(num_output=64), x, name="trunk"))
    scores = b.add(InnerProduct(num_output=2), b.add(Dropout(dropout_ratio=0.1), hidden), name="head", top="scores")
    b.add(SoftmaxWithLoss(), scores, label, name="loss")
    b.add(Accuracy(), scores, label, name="accuracy", include=td.Rule(phase="test"))
    return b.build()


def draw(task: str, count: int, seed: int) -> Points:
    """Points in the plane, labelled by whether their signs agree or whether they lie in a disc."""
    x = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "label": x.prod(1) > 0 if task == "signs" else x.norm(dim=1) < 1.2}


def train(net: td.Net, scope: td.Scope, task: str) -> None:
    solver = td.Solver(net, scope, td.Adam(lr=0.02))
    for seed in range(1, 401):
        solver.step(draw(task, BATCH, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    net = build_net()
    twin = net.with_state(phase="test")  # with Accuracy and without Dropout; in a scope, it finds net's parameters

    def report(name: str, scope: td.Scope) -> None:
        signs, disc = (twin.predict(scope, draw(task, 2000, seed=0))["accuracy"] for task in ("signs", "disc"))
        print(f"{name}: signs {signs:.3f}, disc {disc:.3f}")

    # The net holds no weights, so two scopes are two models.
    first, second = td.Scope(args.device), td.Scope(args.device, torch.float64)
    train(net, first, "signs")
    train(net, second, "disc")
    report("float32 scope", first)
    report("float64 scope", second)
    report("bfloat16 copy", first.copy(dtype=torch.bfloat16))

    # A copy is a model of its own too. The trunk is frozen in one copy, and goes on learning in the other.
    frozen, free = first.copy(), first.copy()
    frozen.freeze("trunk")
    for name, scope in (("frozen copy", frozen), ("free copy", free)):
        train(net, scope, "disc")
        report(name, scope)
        before, after = net.params(first), net.params(scope)
        changed = [layer for layer in before if not torch.equal(before[layer][0].data, after[layer][0].data)]
        print(f"{name} changed: {', '.join(changed)}")

    # One call at a time may run in a scope. A child shares its parent's weights and is cheap, so a request gets one.
    def serve(request: Tensor) -> Tensor:
        return twin.predict(first.child(), {"x": request}, outputs=["scores"])["scores"]

    requests = draw("signs", 2000, seed=0)["x"].split(10)
    with ThreadPoolExecutor(args.threads) as pool:
        answers = list(pool.map(serve, requests))
    same = sum(torch.equal(answer, serve(request)) for request, answer in zip(requests, answers, strict=True))
    print(f"{args.threads} threads answered as one does: {same} of {len(requests)} requests")


if __name__ == "__main__":
    main()
