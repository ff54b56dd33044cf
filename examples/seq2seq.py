"""Train an encoder and an attention decoder to reverse strings of unequal lengths, then decode unseen ones."""

import argparse
import random
import string

import torch
from torch import Tensor
from tqdm import tqdm

import torchdag as td
from torchdag.layers import Concat, Embed, InnerProduct, MatMul, Permute, Reshape, Softmax, SoftmaxWithLoss, TanH

SYMBOLS = "_^$" + string.ascii_lowercase
PAD, START, END = range(3)
BATCH, EMBEDDING, HIDDEN = 64, 24, 64


def build_encoder() -> td.Net:
    """From "source" and "valid", both (S, batch), to "memory" (batch, S, 2 * HIDDEN) and its mask "visible"."""
    b = td.Builder("encoder")
    source, valid = b.input("source", (1, BATCH)), b.input("valid", (1, BATCH))
    x = b.add(Embed(input_dim=len(SYMBOLS), num_output=EMBEDDING), source)
    halves = []
    for name in ("ahead", "back"):  # the mask keeps the second from reading the padding before the string
        cell = td.cells.gru(EMBEDDING, HIDDEN, batch=BATCH, name=name)
        loop = td.unroll(cell, {"h_prev": "h"}, ["h"], mask="valid", reverse=name == "back")
        halves.append(b.embed(loop, {"x": x, "valid": valid})["h"])
    b.add(Permute(order=(1, 0, 2)), b.add(Concat(axis=2), *halves), top="memory")
    b.add(Permute(order=(1, 0)), valid, top="visible")
    return b.build()


def build_decoder() -> td.Net:
    """One frame: from the last symbol and what attention last read, to "scores" for the next symbol."""
    b = td.Builder("decoder")
    memory, visible = b.input("memory", (BATCH, 1, 2 * HIDDEN)), b.input("visible", (BATCH, 1))
    symbol = b.add(Embed(input_dim=len(SYMBOLS), num_output=EMBEDDING), b.input("previous", (BATCH,)))
    x = b.add(Concat(), symbol, b.input("read_prev", (BATCH, 2 * HIDDEN)))
    cell = td.cells.gru(x.shape[1], HIDDEN, batch=BATCH, name="writer")
    h = b.embed(cell, {"x": x, "h_prev": b.input("h_prev", (BATCH, HIDDEN))}, name="writer")["h"]

    as_row = Reshape(shape=(0, 1, -1))
    query = b.add(as_row, b.add(InnerProduct(num_output=2 * HIDDEN), h))
    matches = b.add(MatMul(transpose_b=True), query, memory)  # (batch, 1, S)
    weights = b.add(Softmax(axis=2), matches, b.add(as_row, visible))  # exactly 0 on the padding
    read = b.add(Reshape(shape=(0, -1)), b.add(MatMul(), weights, memory), top="read")
    mixed = b.add(TanH(), b.add(InnerProduct(num_output=HIDDEN), b.add(Concat(), h, read)))
    b.add(InnerProduct(num_output=len(SYMBOLS)), mixed, name="scores")
    states = {"h_prev": h.name, "read_prev": "read"}
    return td.unroll(b.build(), states, ["scores"], static=["memory", "visible"])


def build_trainer(encoder: td.Net, decoder: td.Net) -> td.Net:
    """Both as one net, with their parameters. The loss is outside the loop, so it is a mean over real symbols."""
    b = td.Builder("seq2seq")
    source, valid, previous, label = (b.input(name, (1, BATCH)) for name in ("source", "valid", "previous", "label"))
    encoded = b.embed(encoder, {"source": source, "valid": valid})
    decoded = b.embed(decoder, {"previous": previous, "memory": encoded["memory"], "visible": encoded["visible"]})
    b.add(SoftmaxWithLoss(axis=2, ignore_label=PAD), decoded["scores"], label, name="loss")
    return b.build()


def padded(words: list[str]) -> Tensor:
    """Their symbols, as (the longest length, batch)."""
    length = max(map(len, words))
    return torch.tensor([[SYMBOLS.index(char) for char in word.ljust(length, SYMBOLS[PAD])] for word in words]).T


def source_feeds(words: list[str]) -> dict[str, Tensor]:
    source = padded(words)
    return {"source": source, "valid": source != PAD}


def translate(encoder: td.Net, decoder: td.Net, scope: td.Scope, words: list[str], limit: int) -> list[str]:
    """Greedy decoding: each frame is fed the decoder's own last choice. An answer stops before its first END."""
    encoded = encoder.predict(scope, source_feeds(words))
    symbols, states = [torch.full((1, len(words)), START)], {}
    for _ in range(limit):
        feeds = {"previous": symbols[-1], **encoded, **states}
        out = decoder.predict(scope, feeds, outputs=["scores", "writer/h_final", "read_final"])
        symbols.append(out["scores"].argmax(2))
        states = {"h_prev": out["writer/h_final"], "read_prev": out["read_final"]}
    rows = torch.cat(symbols[1:]).T.tolist()
    return ["".join(SYMBOLS[code] for code in row).partition(SYMBOLS[END])[0] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--longest", type=int, default=12, choices=range(4, 41), metavar="4..40", help="in letters")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    draw = random.Random(0)

    def draw_word() -> str:
        return "".join(draw.choices(string.ascii_lowercase, k=draw.randint(3, args.longest)))

    encoder, decoder, scope = build_encoder(), build_decoder(), td.Scope(device=args.device)
    solver = td.Solver(build_trainer(encoder, decoder), scope, td.Adam(), clip_gradients=1)
    test = [draw_word() for _ in range(1000)]
    held_out = set(test)
    train = (word for word in iter(draw_word, None) if word not in held_out)
    for _ in (progress := tqdm(range(args.iterations), desc="training", unit="batch")):
        words = [next(train) for _ in range(BATCH)]
        target = padded([SYMBOLS[START] + word[::-1] + SYMBOLS[END] for word in words])
        solver.lr = 0.01 * (1 - solver.iteration / args.iterations)
        loss = solver.step(source_feeds(words) | {"previous": target[:-1], "label": target[1:]})["loss"]
        progress.set_postfix_str(f"loss {loss:.4f}", refresh=False)

    pairs = list(zip(test, translate(encoder, decoder, scope, test, limit=args.longest + 1), strict=True))
    for word, answer in pairs[:5]:
        print(f"{word} -> {answer}")
    print(f"unseen strings reversed exactly: {sum(answer == word[::-1] for word, answer in pairs) / len(pairs):.3f}")


if __name__ == "__main__":
    main()
