"""Train a small net with residual blocks and two heads on scikit-learn's digits, or on MNIST-style IDX files."""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np
from tqdm import tqdm

import torchdag as td
from torchdag.layers import (
    Accuracy,
    BatchNorm,
    Convolution,
    Dropout,
    Eltwise,
    InnerProduct,
    Pooling,
    ReLU,
    Scale,
    SoftmaxWithLoss,
)

BATCH = 64
Split = tuple[np.ndarray, np.ndarray]  # images (count, 1, height, width) from 0 to 1, and their labels


def build_net(image_shape: tuple[int, ...], classes: int) -> td.Net:
    b = td.Builder("digits")
    image, label = b.input("image", (BATCH, *image_shape)), b.input("label", (BATCH,))

    def convolve(x, width):
        x = b.add(Convolution(num_output=width, kernel_size=3, pad=1, bias_term=False), x)
        return b.add(Scale(bias_term=True), b.add(BatchNorm(moving_average_fraction=0.9), x))

    def stage(x, width):
        x = b.add(Pooling(kernel_size=2, stride=2), b.add(ReLU(), convolve(x, width)))
        return b.add(ReLU(), b.add(Eltwise(), x, convolve(x, width)))  # x is used twice, so it gets a Split

    early = stage(image, 16)
    late = b.add(Dropout(dropout_ratio=0.2), stage(early, 32))
    scores = b.add(InnerProduct(num_output=classes), late, name="scores")
    b.add(SoftmaxWithLoss(), scores, label, name="loss")
    b.add(Accuracy(), scores, label, name="accuracy", include=td.Rule(phase="test"))

    # A second head, only in training, sends a gradient straight to the first stage.
    training = td.Rule(phase="train")
    early_scores = b.add(InnerProduct(num_output=classes), early, include=training)
    b.add(SoftmaxWithLoss(), early_scores, label, name="early_loss", loss_weight=0.3, include=training)
    return b.build()


def load_digits() -> tuple[Split, Split]:
    from sklearn import datasets

    digits = datasets.load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    order = np.random.default_rng(0).permutation(len(labels))
    train, test = order[len(order) // 5 :], order[: len(order) // 5]
    return (images[train], labels[train]), (images[test], labels[test])


def read_idx(folder: Path, name: str, axes: int) -> np.ndarray:
    """An IDX file of bytes, gzipped or not: a type code, the number of axes, their sizes, the data."""
    path = next((path for path in sorted(folder.glob(f"{name}[-.]idx{axes}-ubyte*")) if path.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has no file {name}-idx{axes}-ubyte or {name}-idx{axes}-ubyte.gz")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] != bytes([0, 0, 8, axes]):
            raise ValueError(f"it does not start as an array of bytes with {axes} axes does")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(np.frombuffer(content, ">u4", axes, 4))
    except (OSError, EOFError, ValueError) as error:
        raise SystemExit(f"{path} is not a whole IDX file: {error}") from None


def load_idx(folder: Path, prefix: str) -> Split:
    images, labels = read_idx(folder, f"{prefix}-images", 3), read_idx(folder, f"{prefix}-labels", 1)
    if len(images) != len(labels):
        raise SystemExit(f"The {prefix} files in {folder} have {len(images)} images but {len(labels)} labels")
    return images[:, None] / np.float32(255), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder with train-* and t10k-* IDX files")
    parser.add_argument("--epochs", type=int, help="default: 20 on the digits, 2 on IDX files")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    train, test = (load_idx(args.data, "train"), load_idx(args.data, "t10k")) if args.data else load_digits()
    (images, labels), epochs = train, args.epochs or (2 if args.data else 20)

    net = build_net(images.shape[1:], classes=int(max(labels.max(), test[1].max())) + 1)
    print(net, flush=True)
    scope = td.Scope(device=args.device)
    solver = td.Solver(net, scope, td.Adam())
    random, count = np.random.default_rng(0), math.ceil(len(labels) / BATCH)
    orders = (random.permutation(len(labels)) for _ in range(epochs))
    batches = [order[start : start + BATCH] for order in orders for start in range(0, len(order), BATCH)]
    for chosen in (progress := tqdm(batches, desc="training", unit="batch")):
        solver.lr = 0.005 * (1 - solver.iteration / len(batches))
        loss = solver.step({"image": images[chosen], "label": labels[chosen]})["loss"]
        progress.set_postfix_str(f"epoch {(solver.iteration - 1) // count + 1}, loss {loss:.4f}", refresh=False)

    twin, (images, labels), correct = net.with_state(phase="test"), test, 0.0
    for start in range(0, len(labels), 500):
        part = {"image": images[start : start + 500], "label": labels[start : start + 500]}
        correct += float(twin.predict(scope, part, outputs=["accuracy"])["accuracy"]) * len(part["label"])
    print(f"test accuracy: {correct / len(labels):.4f}")


if __name__ == "__main__":
    main()
