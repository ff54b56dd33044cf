from pathlib import Path

import pytest
import torch
from nets import same_weights, weights_of

import torchdag as td

INLINE = 'layer { name: "%s" type: "DummyData" top: "x" loss_weight: 1 dummy_data_param { shape { dim: 1 } } }'


def test_test_nets_come_in_caffes_order_with_their_states(solver_file):
    Path("own.prototxt").write_text('name: "file" state { stage: "own" level: 2 }' + INLINE % "x")
    solver = td.Solver.load(
        solver_file(
            f"""test_net: "own.prototxt" test_net_param {{ name: "inline" {INLINE % "x"} }}
            test_iter: [1, 2, 3, 4] train_state {{ stage: "a" level: 1 }}
            test_state {{}} test_state {{ stage: "b" }} test_state {{ phase: TRAIN }} test_state {{ level: 5 }}"""
        ),
        stages=["c"],
    )
    found = [(test.net.name, test.net.phase, test.batches) for test in solver.tests]
    assert found == [("inline", "test", 1), ("file", "test", 2), ("classes", "train", 3), ("classes", "test", 4)]
    texts = [" ".join(net.to_prototxt().split()) for net in (solver.net, *(test.net for test in solver.tests))]
    assert 'state { phase: TRAIN level: 1 stage: "a" stage: "c" }' in texts[0]
    assert 'state { level: 2 stage: "own" stage: "b" }' in texts[2]
    assert "state { level: 5 }" in texts[4]


def test_a_net_saved_in_the_train_phase_is_tested_in_the_test_phase(solver_file):
    td.Net.load("net.prototxt", phase="train").save("net.prototxt")
    solver = td.Solver.load(solver_file("test_iter: 1"))
    assert (solver.net.phase, solver.tests[0].net.phase) == ("train", "test")


@pytest.mark.parametrize("named", ["beside.prototxt", "models/old/beside.prototxt", "net.prototxt"])
def test_a_net_is_found_from_the_working_directory_or_else_beside_the_solver(solver_file, named):
    path = solver_file(base=f'net: "{named}" base_lr: 1 lr_policy: "fixed"', path="modèle s/solver.prototxt")
    for name in "beside", "net":
        Path(f"modèle s/{name}.prototxt").write_text('name: "beside"' + INLINE % "x")
    assert td.Solver.load(path).net.name == ("classes" if named == "net.prototxt" else "beside")


def test_a_file_from_windows_reads_like_a_clean_one(solver_file):
    path = Path(solver_file("max_iter: 3 # caf\n\nmomentum: 0.9\n"))
    clean = td.Solver.load(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").replace(b"caf", b"caf\xe9"))
    loaded = td.Solver.load(path)
    assert (loaded.optimizer, loaded.settings) == (td.SGD(lr=0.1, momentum=0.9), clean.settings)


def test_the_seed_decides_the_run(solver_file):
    runs = [td.Solver.load(solver_file(f"random_seed: {seed} max_iter: 5")) for seed in (1, 1, 2)]
    for solver in runs:
        solver.solve()
    assert same_weights(*runs[:2])
    assert not same_weights(*runs[1:])


def test_weights_fill_the_layers_that_they_fit_and_name_the_rest(solver_file):
    trained = td.Solver.load(solver_file("max_iter: 5"))
    trained.solve()
    net = Path("net.prototxt")
    net.write_text(net.read_text().replace("num_output: 2", "num_output: 3"))
    with pytest.warns(UserWarning, match=r"\['scores'\], which start afresh"):
        solver = td.Solver.load(solver_file('weights: "solver_iter_5.caffemodel" test_iter: 1'))
    assert all(map(torch.equal, weights_of(solver)[:5], weights_of(trained)[:5]))
    assert solver.iteration == 0
    assert same_weights(td.Solver.load("solver.prototxt", weights=[]), td.Solver.load(solver_file()))

    net.write_text(net.read_text().replace('name: "', 'name: "new_'))
    with pytest.raises(td.Error, match="fills none of the net's layers"):
        td.Solver.load(solver_file(), weights="solver_iter_5.caffemodel")


def test_gpu_mode_falls_back_only_when_no_device_was_asked_for(solver_file, monkeypatch, recwarn):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    td.Solver.load(solver_file())
    td.Solver.load(solver_file("solver_mode: GPU"), device="cpu")
    assert not recwarn
    with pytest.warns(UserWarning, match="Running on the CPU"):
        assert td.Solver.load("solver.prototxt").scope.device.type == "cpu"
    with pytest.raises(td.Error, match="cuda:99"):
        td.Solver.load("solver.prototxt", device="cuda:99")


NET, RATE = 'net: "net.prototxt" ', 'base_lr: 0.1 lr_policy: "fixed" '


@pytest.mark.parametrize(
    "text, message",
    [
        (RATE, "exactly one of net"),
        (NET + RATE + 'train_net: "net.prototxt"', "exactly one of net"),
        (RATE + 'net: "gone.prototxt"', 'its net "gone.prototxt" is not at'),
        (NET + RATE + 'weights: "gone.caffemodel"', 'its weights file "gone.caffemodel" is not at'),
        (NET + RATE + "\nmomentun: 0.9", 'line 3: a solver has no field "momentun". Did you mean "momentum"'),
        (INLINE % "x", "belongs in a net"),
        (NET + RATE + 'type: "adam"', 'Did you mean "Adam"'),
        (NET + RATE + 'type: "Adam" solver_type: ADAM', "both type and the older solver_type"),
        (NET + RATE + 'type: "AdaGrad" momentum: 0.9', "AdaGrad has no momentum"),
        (NET + "base_lr: 0.1", "no lr_policy"),
        (NET + 'lr_policy: "fixed"', "no base_lr"),
        (NET + 'base_lr: 0.1 lr_policy: "step" gamma: 0.1', "stepsize must be at least 1"),
        (NET + RATE + 'regularization_type: "L3"', "use one of L2, L1"),
        (NET + RATE + "average_loss: 0", "average_loss must be at least 1"),
        (NET + RATE + 'test_net: "net.prototxt"', r"1 test net\(s\) but 0 test_iter"),
        (NET + RATE + "test_iter: 1 test_state {} test_state {}", "but 2 test_state"),
        (RATE + 'net_param { layer { name: "odd" type: "Odd" } }', 'layer type "Odd"'),
    ],
)
def test_mistakes_are_named(solver_file, text, message):
    with pytest.raises(td.Error, match=f"(?s)solver.prototxt.*{message}"):
        td.Solver.load(solver_file(text, base=""))
