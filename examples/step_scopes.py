"""Backpropagate through time by hand, with a child scope for each frame. The cell learns to add binary numbers."""

import argparse

import torch
from torch import Tensor
from tqdm import tqdm

import torchdag as td
from torchdag.layers import Concat, InnerProduct, SoftmaxWithLoss, TanH

BATCH, HIDDEN = 32, 16


def build_cell() -> td.Net:
    """It reads a bit of each number and writes a bit of their sum, so the carry has to pass through h."""
    b = td.Builder("adder")
    x, label, h_prev = b.input("x", (BATCH, 2)), b.input("label", (BATCH,)), b.input("h_prev", (BATCH, HIDDEN))
    h = b.add(TanH(), b.add(InnerProduct(num_output=HIDDEN), b.add(Concat(), x, h_prev)), top="h")
    b.add(SoftmaxWithLoss(), b.add(InnerProduct(num_output=2), h, name="scores"), label, name="loss")
    return b.build()


def draw_sums(count: int, bits: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Pairs of numbers (bits, count, 2) and their sums (bits, count), with the lowest bit first."""
    pairs, places = torch.randint(2 ** (bits - 1), (count, 2), generator=random), torch.arange(bits)
    return (pairs >> places[:, None, None]) & 1, (pairs.sum(1) >> places[:, None]) & 1


def forward_and_backward(cell: td.Net, scope: td.Scope, x: Tensor, labels: Tensor) -> float:
    """Add the gradient of all frames' losses to the parameters' diffs, and return the sum of those losses."""
    steps = [scope.child() for _ in x]  # each sees the parameters of `scope`, and keeps one frame's blobs
    h, h_diff = torch.zeros(BATCH, HIDDEN), torch.zeros(BATCH, HIDDEN)
    for step, frame, label in zip(steps, x, labels, strict=True):
        h = cell.forward(step, {"x": frame, "label": label, "h_prev": h}, outputs=["h", "loss"])["h"]
    for step in reversed(steps):  # the later frames' diff is added to that of this frame's own loss
        h_diff = cell.backward(step, {"h": h_diff}, wrt=["h_prev"])["h_prev"]
    return float(sum(cell.loss(step) for step in steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    cell, scope, random = build_cell(), td.Scope(device=args.device), torch.Generator().manual_seed(0)
    solver = td.Solver(cell, scope, td.Adam(lr=0.02))
    for _ in (progress := tqdm(range(args.iterations), desc="training", unit="batch")):
        loss = forward_and_backward(cell, scope, *draw_sums(BATCH, 8, random))
        solver.update()
        progress.set_postfix_str(f"loss {loss:.4f}", refresh=False)

    # td.unroll makes the same loop into one net, which finds the same parameters in the scope.
    x, labels = draw_sums(1000, 60, random)
    scores = td.unroll(cell, {"h_prev": "h"}, ["scores"]).predict(scope, {"x": x}, outputs=["scores"])["scores"]
    print(f"trained on 8 bits; exact sums of 60 bits: {(scores.argmax(2).cpu() == labels).all(0).float().mean():.3f}")


if __name__ == "__main__":
    main()
