import copy
import os
import shutil
from pathlib import Path

import h5py
import pytest
import torch
from nets import batch, residual_net, same_weights, weights_of

import torchdag as td

CAFFES = Path(__file__).parent.parent / "conformance" / "snapshot"
FORMATS = ["BINARYPROTO", "HDF5"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "kind, dtype",
    [
        ("SGD", torch.float32),
        ("Nesterov", torch.float64),
        ("AdaGrad", torch.float32),
        ("RMSProp", torch.float32),
        ("AdaDelta", torch.bfloat16),
        ("Adam", torch.float32),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(solver_file, kind, dtype, format, device):
    """With dropout, shuffled data, statistics and a test net that is midway through its data."""
    path = solver_file(
        f"""type: "{kind}" momentum: {0 if kind in ("AdaGrad", "RMSProp") else 0.9} max_iter: 20 average_loss: 4
        test_iter: 2 test_interval: 3 snapshot: 9 snapshot_format: {format} snapshot_prefix: "runs/" """
    )
    unbroken, reports, resumed_reports = td.Solver.load(path, device, dtype), [], []
    unbroken.solve(callbacks=[reports.append])
    shutil.move("runs", "moved")
    resumed = td.Solver.load(path, device, dtype)
    resumed.scope.seed(5)
    resumed.step()
    resumed.restore(*Path("moved").glob("solver_iter_9.solverstate*"))
    resumed.solve(callbacks=[resumed_reports.append])
    assert same_weights(unbroken, resumed)
    assert [report[:4] for report in resumed_reports] == [report[:4] for report in reports if report.iteration >= 9]


def test_a_list_of_batches_goes_on_at_its_place_with_the_carried_state(tmp_path):
    net = td.Net.parse("""
        input: "x" input_shape { dim: 3 dim: 2 dim: 4 } input: "cont" input_shape { dim: 3 dim: 2 }
        layer { name: "lstm" type: "LSTM" bottom: "x" bottom: "cont" top: "h" loss_weight: 1
                recurrent_param { num_output: 5 weight_filler { type: "xavier" } } }""")
    batches = [(x, torch.ones(3, 2)) for x in torch.randn(4, 3, 2, 4)]
    unbroken, resumed = (td.Solver(net, td.Scope(), td.Adam(lr=0.1), max_iter=7) for _ in range(2))
    unbroken.solve(batches, snapshot=5, snapshot_prefix=tmp_path / "run")
    resumed.restore(tmp_path / "run_iter_5.solverstate")
    resumed.solve(batches)
    assert same_weights(unbroken, resumed)


def test_a_solver_of_several_nets_saves_them_all(tmp_path):
    other = td.Net.parse("""layer { name: "p" type: "Parameter" top: "p" loss_weight: 1
                                    parameter_param { shape { dim: 2 } } }""")
    nets = [residual_net(), other]
    first, second = (td.Solver(nets, td.Scope(), td.SGD(0.1, 0.9)) for _ in range(2))
    for net, feeds in zip(nets, (batch(), {}), strict=True):
        net.forward(first.scope, feeds)
        net.backward(first.scope)
    first.update()
    second.restore(first.snapshot(tmp_path / "both"))
    first.update()
    second.update()
    assert same_weights(first, second)
    torch.testing.assert_close(other.params(second.scope)["p"][0].data, torch.full((2,), -0.19))


def test_an_hdf5_state_has_what_caffes_has(tmp_path):
    solver = td.Solver.load(CAFFES / "sgd_hdf5.prototxt")
    solver.restore(CAFFES / "sgd_hdf5_iter_4.solverstate.h5")
    with (
        h5py.File(solver.snapshot(tmp_path / "ours")) as ours,
        h5py.File(CAFFES / "sgd_hdf5_iter_4.solverstate.h5") as caffes,
    ):
        assert list(ours["history"]) == list(caffes["history"])
        for name in "iter", "current_step", *(f"history/{index}" for index in caffes["history"]):
            assert (ours[name].dtype, ours[name][...].tolist()) == (caffes[name].dtype, caffes[name][...].tolist())


def test_a_binary_state_is_caffes_with_one_more_field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    solver = td.Solver.load(CAFFES / "sgd_binaryproto.prototxt")
    solver.restore(caffes := CAFFES / "sgd_binaryproto_iter_4.solverstate")
    assert Path(solver.snapshot()).read_bytes().startswith(caffes.read_bytes())


@pytest.mark.parametrize("format", FORMATS)
def test_a_failed_restore_says_why_and_changes_nothing(solver_file, format):
    writer = td.Solver.load(solver_file(f"max_iter: 3 snapshot_format: {format}"))
    writer.solve()
    (state,), (model,) = Path().glob("*.solverstate*"), Path().glob("*.caffemodel*")
    solver = td.Solver.load(solver_file())
    before = weights_of(solver)

    def refused(path, message, solver=solver):
        with pytest.raises(td.Error, match=message):
            solver.restore(path)

    refused(model, "holds weights, as a caffemodel does, not a solver state")
    refused("solver.prototxt", "is text")
    refused("gone.solverstate", "cannot be read")
    refused(state, "7 history blobs.*Adam needs 14", td.Solver.load(solver_file('type: "Adam"')))
    Path("cut").write_bytes(state.read_bytes()[:-20])
    refused("cut", "cut short")
    Path("odd").write_bytes(state.read_bytes().replace(b'"draws"', b'"drawn"'))
    refused("odd", "data position is damaged")
    model.unlink()
    refused(state, "which are missing")
    assert solver.iteration == 0
    assert all(map(torch.equal, weights_of(solver), before))
    net = Path("net.prototxt")
    net.write_text(net.read_text().replace("num_output: 2", "num_output: 3"))
    refused(state, r'\(2, 16\) for layer "scores"', td.Solver.load(solver_file()))


def folders_during(action, folder, monkeypatch):
    """Copies of the folder as a kill would leave it: before and after each rename or removal."""
    copies = []

    def watched(change):
        def call(*args, **options):
            copies.append(shutil.copytree(folder, folder.with_name(f"killed{len(copies)}")))
            change(*args, **options)
            copies.append(shutil.copytree(folder, folder.with_name(f"killed{len(copies)}")))

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(Path, "unlink", watched(Path.unlink))
        action()
    return copies


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("overwrites", ["nothing", "another run", "itself"])
def test_a_kill_leaves_no_state_beside_other_weights(overwrites, format, tmp_path, monkeypatch):
    net, feeds, folder = residual_net(), batch(), tmp_path / "runs"
    old, new = (td.Solver(net, td.Scope(), td.SGD(lr, 0.9), snapshot_format=format) for lr in (0.01, 0.1))
    old.step(feeds), new.step(feeds)
    if overwrites != "nothing":
        (new if overwrites == "itself" else old).snapshot(folder / "run")
    folders = folders_during(lambda: new.snapshot(folder / "run"), folder, monkeypatch)

    def after_its_history(solver):
        solver.lr = 0
        solver.step(feeds)
        return solver

    runs, found = {"old": after_its_history(old), "new": after_its_history(new)}, []
    for killed in folders:
        resumed = td.Solver(net, td.Scope(), td.SGD(0, 0.9), snapshot_prefix=killed / "run")
        if resumed.restore() is None:
            found.append("none")
        else:
            after_its_history(resumed)
            found.append(next((name for name, run in runs.items() if same_weights(run, resumed)), "mixed"))
    expected = {"nothing": ["none", "new"], "another run": ["old", "new"], "itself": ["new"]}
    assert list(dict.fromkeys(found)) == expected[overwrites]


@pytest.mark.parametrize("test_net", [0, 1])
def test_a_run_stopped_among_its_tests_resumes_with_the_same_scores(solver_file, test_net):
    with h5py.File("rows.h5", "w") as file:
        file["x"], file["cont"] = torch.randn(50, 2, 4).numpy(), torch.ones(50, 2).numpy()
    Path("net.prototxt").write_text("""
        layer { name: "rows" type: "HDF5Data" top: "x" top: "cont"
                hdf5_data_param { source: "rows.txt" batch_size: 3 } }
        layer { name: "lstm" type: "LSTM" bottom: "x" bottom: "cont" top: "h" loss_weight: 1
                recurrent_param { num_output: 5 weight_filler { type: "xavier" } } }""")
    path = solver_file("max_iter: 4 test_iter: [2, 3] test_interval: 2")
    (unbroken, stopped, resumed), expected, found = (td.Solver.load(path) for _ in range(3)), [], []
    unbroken.solve(callbacks=[expected.append])
    moment = ("test", 2, test_net)
    stopped.solve(callbacks=[lambda report: (*report[:2], report.test_net) == moment and stopped.stop()])
    resumed.restore("solver_iter_2.solverstate")
    resumed.solve(callbacks=[found.append])
    assert [report[:4] for report in found] == [report[:4] for report in expected if report.iteration >= 2]


def stepping(stepvalue, warmup_iter=0):
    schedule = td.schedules.MultiStep(0.5, stepvalue)
    schedule = td.schedules.Warmup(warmup_iter, schedule) if warmup_iter else schedule
    return td.Solver(residual_net(), td.Scope(), td.SGD(lr=1, schedule=schedule))


@pytest.mark.parametrize("warmup_iter", [0, 3])
@pytest.mark.parametrize("stepvalue", [[1, 2, 6], [6], [5, 6, 7, 8], [1, 3, 4], []])
def test_multistep_goes_on_from_the_steps_that_the_snapshot_has_taken(tmp_path, stepvalue, warmup_iter):
    first, second = stepping([1, 2, 6], warmup_iter), stepping(stepvalue, warmup_iter)
    first.iteration = warmup_iter
    start = first.snapshot(tmp_path / "run")
    first.iteration += 4
    second.restore(first.snapshot(tmp_path / "run"))
    second = copy.deepcopy(second)
    current_step = 2
    for iteration in range(4, 10):  # as Caffe counts
        current_step += current_step < len(stepvalue) and iteration >= stepvalue[current_step]
        assert second.rate == 0.5**current_step
        second.iteration += 1
    third = stepping([], warmup_iter)
    third.restore(second.snapshot(tmp_path / "run"))
    assert third.rate == 0.5**current_step
    second.restore(start)
    second.iteration += 3
    assert second.rate == 0.5 ** sum(value <= 3 for value in stepvalue)
