import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nets import weights_of

import torchdag as td
from torchdag.cli import ranks

ROOT, WORKER = Path(__file__).parents[2], Path(__file__).with_name("ranks.py")
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "helpers"))),
}
TRAIN = ["-m", "torchdag", "train", "-solver", "solver.prototxt"]


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **{"env": ENVIRONMENT, **pipes, **options})


def finish(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def test_two_ranks(tmp_path):
    """One pair of processes serves all these checks, since each takes seconds to start."""
    logs = [finish(process) for process in [start(WORKER, rank, tmp_path, cwd=tmp_path) for rank in (0, 1)]]
    root, other = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    worker = runpy.run_path(str(WORKER))
    alone = worker["train"](worker["new_solver"](None, iter_size=2, clip_gradients=0.5))
    for executor in "simple", "dag":
        torch.testing.assert_close(root[executor], alone, rtol=0, atol=1e-14)
        torch.testing.assert_close(root[executor], other[executor], rtol=0, atol=0)

    assert root["events"] == [1024 * 1024 + 1024, "backward", 3 * 1024 + 1024]
    assert (root["uneven"], other["uneven"]) == ((3, ["train"] * 3 + ["test"]), (3, []))
    assert root["stopped"] == other["stopped"] == 5
    assert "Snapshot" in logs[0]
    assert "Snapshot" not in logs[1]
    assert not (tmp_path / "rank1").exists()
    for found in root, other:
        torch.testing.assert_close(*found["resumed"][:2], rtol=0, atol=0)
        assert found["resumed"][2] == 6
        torch.testing.assert_close(*found["adamw"])
        assert found["bfloat16"] == 1025 / 2
        assert "one of several ranks" in found["copied"]
        assert "gone: cannot be read" in found["errors"][0]
        assert "The ranks differ" in found["errors"][1]
        assert found["steered"][1] == 0.1 / 16
        assert found["steered"][0][0][0].tolist() == [0.3] * 5
        for words, message in zip(["cannot be made", "ranks differ", "tensors on meta"], found["refused"], strict=True):
            assert words in message
    torch.testing.assert_close(root["steered"], other["steered"], rtol=0, atol=0)
    assert not torch.equal(root["mask"], other["mask"])
    assert "has lost the other ranks" in root["errors"][2]


@pytest.fixture
def plain_net(solver_file):
    """Without what differs from rank to rank: BatchNorm's statistics and Dropout's masks."""
    lines = Path("net.prototxt").read_text().splitlines()
    text = "\n".join(line for line in lines if "BatchNorm" not in line and "Dropout" not in line)
    Path("net.prototxt").write_text(text)
    Path("whole.prototxt").write_text(text.replace("batch_size: 7", "batch_size: 14"))


def assert_equals_one_process(path, iterations):
    alone = td.Solver.load(Path("whole.solver"), max_iter=iterations, snapshot_after_train=False, progress=False)
    alone.solve()
    torch.testing.assert_close(weights_of(td.Solver.load("whole.solver", weights=path)), weights_of(alone))


def write_solvers(solver_file, extra):
    Path("whole.solver").write_text(Path(solver_file("momentum: 0.5")).read_text().replace("net.", "whole."))
    solver_file(f"momentum: 0.5 {extra}")


def test_torchrun_shards_the_data_layers(solver_file, plain_net):
    write_solvers(solver_file, "max_iter: 12 display: 100 test_iter: 1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    log = finish(start(*torchrun, *TRAIN))
    assert log.count("Iteration 0 (") == log.count("Testing net") == 1
    assert_equals_one_process("solver_iter_12.caffemodel", 12)


def follower_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    (follower,) = (pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return int(follower)


def test_sigterm_stops_all_ranks_with_a_snapshot_that_resumes_to_the_same_bits(solver_file):
    def stopped_by(send, *flags):
        process = start(*TRAIN, "--device", "cpu,cpu", *flags, start_new_session=True)
        next(line for line in process.stdout if line.startswith("Iteration"))
        send(process)
        return int(finish(process).rpartition("Stopped at iteration ")[2].rstrip(".\n"))

    solver_file("momentum: 0.5 max_iter: 99999999 display: 1")
    first = stopped_by(lambda process: os.kill(follower_of(process), signal.SIGTERM))
    last = stopped_by(lambda process: os.killpg(process.pid, signal.SIGTERM), "--resume")
    assert 0 < first < last
    solver_file(f'momentum: 0.5 max_iter: {last} snapshot_prefix: "unbroken"')
    finish(start(*TRAIN, "--device", "cpu,cpu"))
    assert Path(f"solver_iter_{last}.caffemodel").read_bytes() == Path(f"unbroken_iter_{last}.caffemodel").read_bytes()


def test_a_dead_rank_ends_the_run_which_then_resumes(solver_file, plain_net):
    write_solvers(solver_file, "max_iter: 99999999 display: 1000 snapshot: 20")
    process = start(*TRAIN, "--device", "cpu,cpu")
    next(line for line in process.stdout if line.startswith("Snapshot"))
    os.kill(follower_of(process), signal.SIGKILL)
    log = finish(process, 1)
    assert "from the last snapshot" in log
    assert "Traceback" not in log

    last = max(int(path.stem.rpartition("_")[2]) for path in Path().glob("*.solverstate"))
    write_solvers(solver_file, f"max_iter: {last + 7} display: 1")
    log = finish(start(*TRAIN, "--device", "cpu,cpu", "--resume"))
    assert log.count("Iteration ") == 7
    assert_equals_one_process(f"solver_iter_{last + 7}.caffemodel", last + 7)


def test_the_example():
    log = finish(start(ROOT / "examples" / "two_processes.py"))
    assert float(log.partition("test accuracy: ")[2].split()[0]) > 0.95


def test_nccl_is_chosen_only_if_each_rank_has_its_own_gpu():
    lists = "cuda:0,cuda:1", "cuda:0,cpu", "cuda,cuda:0", "cpu,cpu"
    assert [ranks.backend(names.split(",")) for names in lists] == ["nccl", *["gloo"] * 3]


def test_a_group_must_be_one():
    with pytest.raises(td.Error, match="init_process_group"):
        runpy.run_path(str(WORKER))["new_solver"]("world")
