"""Fine-tune a Caffe model: keep its trunk, freeze the early layers, and train a new head.

To need no download, it first makes the model: a small net that knows the digits 0 to 4. It then learns 5 to 9.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

import torchdag as td
from torchdag.layers import Accuracy, Convolution, InnerProduct, ReLU, SoftmaxWithLoss


def digits(first: int) -> tuple[DataLoader, DataLoader]:
    """Five of the classes, for training and for testing."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    chosen, generator = (first <= labels) & (labels < first + 5), torch.Generator().manual_seed(0)
    data = TensorDataset(images[chosen].view(-1, 1, 8, 8) / 16, labels[chosen] - first)
    train, test = random_split(data, [0.8, 0.2], generator)
    return DataLoader(train, 32, shuffle=True, drop_last=True, generator=generator), DataLoader(test, len(test))


def with_new_head(trunk: td.Net, features: str, name: str) -> td.Net:
    b = td.Builder.from_net(trunk, upto=features)
    label = b.input("label", (32,))
    scores = b.add(InnerProduct(num_output=5), b[features], name=name)
    b.add(SoftmaxWithLoss(), scores, label, name="loss")
    b.add(Accuracy(), scores, label, name="accuracy", include=td.Rule(phase="test"))
    return b.build()


def make_model(folder: Path, device: str) -> None:
    b = td.Builder("low_digits")
    top = b.input("data", (32, 1, 8, 8))
    for index in (1, 2):
        top = b.add(Convolution(num_output=16 * index, kernel_size=3), top, name=f"conv{index}")
        top = b.add(ReLU(), top, name=f"relu{index}")
    net, scope = with_new_head(b.build(), "relu2", "low_scores"), td.Scope(device)
    td.Solver(net, scope, td.Adam(lr=0.005)).solve(digits(0)[0], max_iter=200, progress=False)
    net.save(folder / "model.prototxt")
    net.save_weights(scope, folder / "model.caffemodel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device

    with tempfile.TemporaryDirectory() as name:
        make_model(folder := Path(name), device)
        net, scope = with_new_head(td.Net.load(folder / "model.prototxt"), "relu2", "high_scores"), td.Scope(device)
        fresh = net.load_weights(scope, folder / "model.caffemodel", strict=False)
    print("starting afresh:", *fresh)
    scope.freeze("conv1")
    before = {layer: blobs[0].data.clone() for layer, blobs in net.params(scope).items()}

    train, test = digits(5)
    optimizer = td.SGD(lr=0.02, momentum=0.9, schedule=td.schedules.Poly(power=1, max_iter=300))
    solver = td.Solver(net, scope, optimizer, tests=[(net.with_state(phase="test"), test)])
    solver.solve(train, max_iter=300)
    print("changed:", *(layer for layer, blobs in net.params(scope).items() if not blobs[0].data.equal(before[layer])))
    print(f"test accuracy: {solver.test()[0]['accuracy']:.4f}")


if __name__ == "__main__":
    main()
