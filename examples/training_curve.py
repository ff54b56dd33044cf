"""Collect a solver's reports with a callback, and plot them. It needs matplotlib and scikit-learn."""

import argparse
from pathlib import Path

from digits_solver import digits_solver
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--output", type=Path, default="training_curve.png")
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)

    solver, batches, _ = digits_solver(args.iterations)
    reports = []
    solver.solve(batches, callbacks=[reports.append])

    def curve(phase: str, output: str) -> tuple[list[int], list[float]]:
        chosen = [report for report in reports if report.phase == phase]
        return [report.iteration for report in chosen], [float(report.outputs[output]) for report in chosen]

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    losses.plot(*curve("train", "loss"), label="training batch")
    losses.plot(*curve("test", "loss"), "o-", label="test set")
    losses.set(xlabel="iteration", ylabel="loss", yscale="log")
    losses.legend()
    accuracies.plot(*curve("test", "accuracy"), "o-", color="C1")
    accuracies.set(xlabel="iteration", ylabel="test accuracy")
    figure.savefig(args.output)
    print(f"wrote {args.output}; test accuracy: {float(reports[-1].outputs['accuracy']):.4f}")


if __name__ == "__main__":
    main()
