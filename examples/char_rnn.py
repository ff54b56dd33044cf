"""Train a recurrent cell of your own to predict text, with truncated backpropagation through time, then sample it."""

import argparse
import math
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from tqdm import tqdm

import torchdag as td
from torchdag.layers import (
    Add,
    Dropout,
    Eltwise,
    Embed,
    Filler,
    InnerProduct,
    LayerNorm,
    Multiply,
    Sigmoid,
    Slice,
    SoftmaxWithLoss,
    TanH,
)

BATCH, FRAMES = 32, 32  # the text is read in 32 places at once, and a gradient goes back at most 32 characters


def build_net(symbols: int, hidden: int) -> td.Net:
    """The step is an LSTM with normalised gates, of which one both forgets and writes."""
    b = td.Builder("chars")
    char, label = b.input("char", (BATCH,)), b.input("label", (BATCH,))
    h_prev, c_prev = b.input("h_prev", (BATCH, hidden)), b.input("c_prev", (BATCH, hidden))
    from_char = b.add(Embed(input_dim=symbols, num_output=3 * hidden, weight_filler=Filler("gaussian", std=0.5)), char)
    from_h = b.add(InnerProduct(num_output=3 * hidden, bias_term=False), h_prev)
    write, show, value = b.add(Slice(), b.add(LayerNorm(), b.add(Add(), from_char, from_h)), tops=3)
    change = b.add(Eltwise(coeff=(1, -1)), b.add(TanH(), value), c_prev)
    c = b.add(Add(), c_prev, b.add(Multiply(), b.add(Sigmoid(), write), change), top="c")
    h = b.add(Multiply(), b.add(Sigmoid(), show), c, top="h")
    scores = b.add(InnerProduct(num_output=symbols), b.add(Dropout(dropout_ratio=0.1), h), name="scores")
    b.add(SoftmaxWithLoss(), scores, label, name="loss")
    return td.unroll(b.build(), states={"h_prev": "h", "c_prev": "c"}, outputs=["scores"])


def read_text(path: Path | None) -> str:
    """Each paragraph once, however it is indented or wrapped, so that held-out ones are not trained on too."""
    try:
        text = path.read_text(encoding="utf-8") if path else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from None
    paragraphs = {" ".join(paragraph.split()): paragraph for paragraph in re.split(r"\n\s*\n", text)}
    return "\n\n".join(paragraphs.values())


def windows(codes: Tensor) -> list[dict[str, Tensor]]:
    """Batches of shape (FRAMES, BATCH), or shorter at the end. Each column goes on in the next batch."""
    columns = codes[: len(codes) // BATCH * BATCH].view(BATCH, -1).T
    chars, labels = columns[:-1].split(FRAMES), columns[1:].split(FRAMES)
    return [{"char": char, "label": label} for char, label in zip(chars, labels, strict=True)]


def carried(out: dict[str, Tensor]) -> dict[str, Tensor]:
    """One call's last states as the next one's first. They are plain tensors, so the gradient stops here."""
    return {"h_prev": out["h_final"], "c_prev": out["c_final"]}


def bits_per_character(net: td.Net, scope: td.Scope, batches: list[dict[str, Tensor]]) -> float:
    total, states = 0.0, {}
    for batch in batches:
        out = net.predict(scope, batch | states, outputs=["loss", "h_final", "c_final"])
        total, states = total + float(out["loss"]), carried(out)  # a mean over the batch, summed over the frames
    return total / sum(len(batch["char"]) for batch in batches) / math.log(2)


def sample(net: td.Net, scope: td.Scope, prompt: list[int], count: int, temperature: float = 0.6) -> list[int]:
    """The same net on a batch of one: first the whole prompt, then a frame at a time. Scores need no labels."""
    random, codes, states = torch.Generator().manual_seed(0), list(prompt), {}
    chars = torch.tensor(prompt)
    for _ in range(count):
        out = net.predict(scope, {"char": chars[:, None], **states}, outputs=["scores", "h_final", "c_final"])
        chars = torch.multinomial((out["scores"][-1, 0].cpu() / temperature).softmax(0), 1, generator=random)
        codes.append(int(chars))
        states = carried(out)
    return codes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="a UTF-8 file; default: Python's built-in help topics")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    text = read_text(args.text)
    if len(text) < 20 * BATCH:
        raise SystemExit(f"The text needs {20 * BATCH} characters besides repeated paragraphs, but has {len(text)}")
    alphabet = {char: code for code, char in enumerate(sorted(set(text)))}
    codes = torch.tensor([alphabet[char] for char in text])
    train, held_out = map(windows, codes.tensor_split([len(codes) - len(codes) // 10]))

    net, scope = build_net(len(alphabet), args.hidden), td.Scope(device=args.device)
    solver = td.Solver(net, scope, td.Adam(momentum2=0.99), clip_gradients=FRAMES)
    for _ in (progress := tqdm(range(args.epochs), desc="training", unit="epoch")):
        states = {}  # zeros
        for batch in train:
            solver.lr = 0.01 * (1 - solver.iteration / (args.epochs * len(train)))
            out = solver.step(batch | states, outputs=["loss", "h_final", "c_final"])
            states = carried(out)
        progress.set_postfix_str(f"{out['loss'] / len(batch['char']) / math.log(2):.2f} bits", refresh=False)

    twin, chars = net.with_state(phase="test"), list(alphabet)
    print("".join(chars[code] for code in sample(twin, scope, codes[:20].tolist(), 400)))
    print(f"held-out bits per character: {bits_per_character(twin, scope, held_out):.3f}")


if __name__ == "__main__":
    main()
