"""The net and the data of train_digits.py in a solver, for the examples that watch it train or look into it."""

from train_digits import BATCH, Split, build_net, load_digits

import torchdag as td


def batches(split: Split) -> list[tuple]:
    images, labels = split
    starts = range(0, len(labels) - BATCH + 1, BATCH)
    return [(images[start : start + BATCH], labels[start : start + BATCH]) for start in starts]


def digits_solver(iterations: int) -> tuple[td.Solver, list[tuple], list[tuple]]:
    """A solver that tests every 20 iterations, and the batches for training and for testing."""
    train, test = map(batches, load_digits())
    net = build_net((1, 8, 8), classes=10)
    tests = [(net.with_state(phase="test"), test)]
    return (
        td.Solver(net, td.Scope(), td.Adam(lr=0.003), tests=tests, test_interval=20, max_iter=iterations),
        train,
        test,
    )
