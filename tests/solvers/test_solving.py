import io
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from nets import batch, residual_net, same_weights

import torchdag as td


def new_solver(**settings):
    return td.Solver(residual_net(), td.Scope(), td.SGD(lr=0.1, momentum=0.9), **settings)


def stems(pattern="*.solverstate"):
    return sorted(path.stem for path in Path().glob(pattern))


def test_a_run_tests_reports_and_snapshots_on_schedule(solver_file, capsys, device):
    text = "max_iter: 60 test_iter: 5 test_interval: 25 display: 20 snapshot: 40 average_loss: 3 iter_size: 2"
    solver, reports = td.Solver.load(solver_file(text), device), []
    solver.solve(callbacks=[reports.append])
    trains, tests = ([report for report in reports if report.phase == phase] for phase in ("train", "test"))
    assert [report.iteration for report in trains] == list(range(60))
    assert [report.iteration for report in tests] == [0, 25, 50, 60]
    losses = [report.outputs["loss"].item() for report in trains]
    assert [trains[0].loss, trains[9].loss] == pytest.approx([losses[0], sum(losses[7:10]) / 3])
    assert tests[-1].outputs["accuracy"] > 0.9
    assert tests[-1].loss == pytest.approx(solver.test()[0]["loss"].item())
    assert stems() == ["solver_iter_40", "solver_iter_60"]
    log = capsys.readouterr().err
    assert log.count("left), loss = ") == log.count("lr = 0.1\n") == 3
    assert f"accuracy = {tests[-1].outputs['accuracy']:.6g}" in log


def test_testing_does_not_change_training(solver_file):
    net = Path("net.prototxt")
    net.write_text(net.read_text().replace('type: "Dropout"', 'type: "Dropout" phase: TRAIN'))
    solvers = [td.Solver.load(solver_file(f"max_iter: 9 {tests}")) for tests in ("", "test_iter: 2 test_interval: 2")]
    for solver in solvers:
        solver.solve()
    assert same_weights(*solvers)


def test_debug_info_shows_the_displayed_iterations(solver_file, capsys):
    td.Solver.load(solver_file("max_iter: 7 display: 5 debug_info: true")).solve()
    assert capsys.readouterr().err.count("[forward] layer loss, loss:") == 2


@pytest.mark.parametrize(
    "wrap, max_iter, order",
    [
        (list, None, [0, 1, 2]),
        (list, 5, [0, 1, 2, 0, 1]),
        (list, 2, [0, 1]),
        (iter, 5, [0, 1, 2]),
        (iter, None, [0, 1, 2]),
    ],
)
def test_batches_are_taken_in_epochs(wrap, max_iter, order):
    solved, stepped = new_solver(), new_solver()
    solved.solve(wrap([batch(seed=seed) for seed in range(3)]), max_iter=max_iter)
    for seed in order:
        stepped.step(batch(seed=seed))
    assert solved.iteration == len(order)
    assert same_weights(solved, stepped)


def test_a_dataloader_feeds_training_and_tests(capsys):
    data = batch(48)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data["x"], data["label"]), 12)
    solver = new_solver(tests=[(residual_net(phase="test"), loader)], iter_size=2, max_iter=10)
    solver.solve(loader)
    assert solver.test()[0]["loss"].item() == pytest.approx(solver.net.predict(solver.scope, data)["loss"].item())
    assert "10/10" in (log := capsys.readouterr().err)
    assert "lr=0.1" in log
    solver.solve(loader, max_iter=12, progress=False)
    assert (solver.iteration, capsys.readouterr().err) == (12, "")


def at(iteration, action, phase="train"):
    return [lambda report: (report.phase, report.iteration) == (phase, iteration) and action()]


def test_ctrl_c_finishes_the_iteration_and_snapshots(solver_file):
    before = signal.getsignal(signal.SIGINT)
    solver = td.Solver.load(solver_file("max_iter: 50 snapshot_after_train: false"))
    solver.solve(callbacks=at(3, lambda: signal.raise_signal(signal.SIGINT)))
    assert (solver.iteration, stems()) == (4, ["solver_iter_4"])
    with pytest.raises(KeyboardInterrupt):
        solver.solve(callbacks=at(6, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]))
    assert signal.getsignal(signal.SIGINT) is before


def test_sigterm_stops_a_run_only_where_that_was_asked_for(solver_file):
    before, handlers = signal.getsignal(signal.SIGTERM), []
    solver = td.Solver.load(solver_file("max_iter: 50 snapshot_after_train: false"))
    solver.solve(max_iter=1, callbacks=at(0, lambda: handlers.append(signal.getsignal(signal.SIGTERM))))
    twice = at(3, lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])  # as a launcher and a cluster do
    solver.solve(sigterm_effect="stop", callbacks=twice)
    assert (solver.iteration, stems()) == (4, ["solver_iter_4"])
    assert handlers == [before] == [signal.getsignal(signal.SIGTERM)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigterm_still_ends_a_process_that_the_run_has_forked():
    context = multiprocessing.get_context("fork")
    helper = context.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
    new_solver(progress=False).solve([batch()], sigterm_effect="stop", callbacks=at(0, helper.start))
    helper.join()
    assert helper.exitcode == -signal.SIGTERM


def test_a_signal_can_snapshot_and_go_on(solver_file):
    solver = td.Solver.load(solver_file("max_iter: 8"))
    solver.solve(sighup_effect="snapshot", callbacks=at(2, lambda: os.kill(os.getpid(), signal.SIGHUP)))
    assert stems() == ["solver_iter_3", "solver_iter_8"]


def test_another_thread_can_solve_and_be_stopped():
    solver = new_solver(max_iter=100, progress=False)
    thread = threading.Thread(target=lambda: solver.solve([batch()], callbacks=at(4, solver.stop)))
    thread.start()
    thread.join()
    assert solver.iteration == 5


@pytest.mark.parametrize(
    "schedule, factors",
    [
        (td.schedules.Step(0.5, 2), [1, 1, 0.5, 0.5, 0.25]),
        (td.schedules.MultiStep(0.5, [1, 3, 3]), [1, 0.5, 0.5, 0.125, 0.125]),
        (td.schedules.Poly(0.5, 2), [1, 0.5**0.5, 0, 0, 0]),
        (td.schedules.Sigmoid(-1000, 2), [1, 1, 0.5, 0, 0]),
        (lambda iteration: iteration, [0, 1, 2, 3, 4]),
    ],
)
def test_a_schedule_scales_the_rate(schedule, factors):
    scheduled, by_hand = td.Solver(residual_net(), td.Scope(), td.SGD(0.1, 0.9, schedule=schedule)), new_solver()
    for factor in factors:
        assert scheduled.rate == pytest.approx(0.1 * factor)
        by_hand.lr = scheduled.rate
        scheduled.step(batch())
        by_hand.step(batch())
    assert same_weights(scheduled, by_hand)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: new_solver().solve(), "give solve an iterable"),
        (lambda: new_solver().solve(batch()), "not a dict"),
        (lambda: new_solver().solve([batch()], max_iters=1), 'Did you mean "max_iter"'),
        (lambda: new_solver(snapshot=10), "needs a snapshot_prefix"),
        (lambda: new_solver().snapshot(), "needs a prefix"),
        (lambda: new_solver().solve([batch()], snapshot_prefix=f"{__file__}/run"), "cannot be made"),
        (lambda: new_solver(tests=[residual_net()]), "paired with its batches"),
        (lambda: new_solver(tests=[(residual_net(), iter([]))]).test(), "generator"),
        (lambda: td.SGD(0.1, schedule=0.5), "A schedule is a function"),
        (lambda: td.schedules.Exp(-1), "gamma"),
        (
            lambda: td.Solver(residual_net(), td.Scope(), td.SGD(0, schedule=td.schedules.Exp(1e200))).solve(
                [batch()] * 3
            ),
            "overflows at iteration 2",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(td.Error, match=message):
        call()


@pytest.mark.parametrize("rest", ["}", 'top: "loss" } layer { type: "Power" bottom: "loss" top: "copy" }'])
def test_a_test_counts_a_loss_that_has_no_top_or_is_read(rest, capsys):
    net = td.Net.parse(f"""input: "x" input_shape {{ dim: [1, 2] }} input: "y" input_shape {{ dim: [1, 2] }}
        layer {{ type: "EuclideanLoss" bottom: "x" bottom: "y" loss_weight: 3 {rest}""")
    batches = [(torch.full((1, 2), value), torch.zeros(1, 2)) for value in (1.0, 2.0)]
    new_solver(tests=[(net, batches)]).solve([batch()])
    assert "Test loss: 7.5\n" in capsys.readouterr().err


@pytest.mark.parametrize("display", [0, 1])
def test_a_log_that_breaks_does_not_lose_the_snapshot(solver_file, monkeypatch, display):
    class Pipe(io.StringIO):
        def write(self, text):
            if solver.iteration > 2:
                raise BrokenPipeError
            return len(text)

    solver = td.Solver.load(solver_file(f"max_iter: 50 display: {display}"))
    monkeypatch.setattr(sys, "stderr", Pipe())
    solver.solve(callbacks=at(3, solver.stop))
    assert stems() == ["solver_iter_4"]


def test_a_missing_h5py_is_found_before_training(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "h5py", None)
    solver = new_solver(snapshot_prefix=tmp_path / "run", snapshot_format="HDF5")
    with pytest.raises(td.Error, match="h5py"):
        solver.solve([batch()])
    assert solver.iteration == 0


def test_a_solver_file_with_no_test_iterations_and_paths_from_elsewhere(solver_file, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    base = r'net: "C:\\models\\net.prototxt" base_lr: 0.1 lr_policy: "fixed"'
    solver = td.Solver.load(solver_file('max_iter: 1 test_iter: 0 test_interval: 9 snapshot_prefix: "~/run"', base))
    solver.solve()
    assert (solver.tests, stems("home/*.solverstate")) == ((), ["run_iter_1"])
