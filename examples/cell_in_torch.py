"""Put a recurrent cell of your own inside a torch model, and train both with torch.optim. It learns to recall."""

import argparse

import torch
from torch import Tensor, nn
from tqdm import tqdm

import torchdag as td
from torchdag.layers import Concat, Eltwise, InnerProduct, Sigmoid, TanH

SYMBOLS, LAG, FRAMES, BATCH, WIDTH, HIDDEN = 8, 3, 20, 32, 16, 48


def build_cell() -> td.Net:
    """A minimal gated unit: one gate both hides the state from the candidate and mixes the two."""
    b = td.Builder("mgu")
    x, h_prev = b.input("x", (BATCH, WIDTH)), b.input("h_prev", (BATCH, HIDDEN))
    gate = b.add(Sigmoid(), b.add(InnerProduct(num_output=HIDDEN), b.add(Concat(), x, h_prev), name="gate"))
    gated = b.add(Eltwise(operation="PROD"), gate, h_prev)
    candidate = b.add(TanH(), b.add(InnerProduct(num_output=HIDDEN), b.add(Concat(), x, gated), name="candidate"))
    b.add(Eltwise(coeff=(1, -1, 1)), h_prev, gated, b.add(Eltwise(operation="PROD"), gate, candidate), top="h")
    return b.build()


def draw_task(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Symbols (frames, count), and for each frame from LAG on the symbol that came LAG frames before."""
    symbols = torch.randint(SYMBOLS, (FRAMES, count), device=device)
    return symbols, symbols[:-LAG]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)

    rnn = td.as_module(td.unroll(build_cell(), states={"h_prev": "h"}, outputs=["h"]), td.Scope())
    model = nn.Sequential(nn.Embedding(SYMBOLS, WIDTH), rnn, nn.Linear(HIDDEN, SYMBOLS)).to(args.device)
    print(model)

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in (progress := tqdm(range(args.iterations), desc="training", unit="batch")):
        symbols, wanted = draw_task(BATCH, args.device)
        loss = nn.functional.cross_entropy(model(symbols)[LAG:].flatten(0, 1), wanted.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix_str(f"loss {loss.item():.4f}", refresh=False)

    symbols, wanted = draw_task(1000, args.device)
    with torch.no_grad():
        recalled = model.eval()(symbols)[LAG:].argmax(2)
    print(f"symbols recalled after {LAG} frames: {(recalled == wanted).float().mean():.3f}")


if __name__ == "__main__":
    main()
