"""Log a solver's reports for TensorBoard with a callback. It needs tensorboard and scikit-learn."""

import argparse

from digits_solver import digits_solver
from torch.utils.tensorboard import SummaryWriter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--logdir", help="default: a new folder under runs/")
    args = parser.parse_args()
    solver, batches, _ = digits_solver(args.iterations)

    with SummaryWriter(args.logdir) as writer:

        def log(report) -> None:
            for name, value in report.outputs.items():
                writer.add_scalar(f"{report.phase}/{name}", value.mean(), report.iteration)
            if report.phase == "train":
                writer.add_scalar("train/learning_rate", report.rate, report.iteration)
            else:
                weights = solver.net.params(solver.scope)["scores"][0]
                writer.add_histogram("scores/weights", weights.data, report.iteration)

        solver.solve(batches, callbacks=[log])
    print(f'Look at it with: tensorboard --logdir "{writer.log_dir}"')


if __name__ == "__main__":
    main()
