"""The logic of `make gpu-check`, on parts of the tests' own. No time is looked at."""

import importlib
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):  # their names are common ones
        sys.modules.pop(path.stem, None)


@pytest.fixture
def parts(load):
    return load("gpu_parts")


@pytest.fixture
def check(load, parts, monkeypatch, tmp_path):
    """Runs some of these Python scripts as parts. Returns whether they passed, and the report."""
    gpu_check = load("gpu_check")

    def run(scripts, chosen, code="first", seconds=600):
        monkeypatch.setattr(gpu_check, "describe", lambda device: {"Code": code})
        table = {
            name: parts.Part(lambda run, script=script: run.execute(sys.executable, "-c", script), 1)
            for name, script in scripts.items()
        }
        return gpu_check.check(table, chosen, "cpu", seconds, tmp_path), (tmp_path / "report.md").read_text("utf-8")

    return run


def test_it_goes_on_past_a_failure_and_a_crash(check, tmp_path):
    scripts = {
        "a": "print('chatter'); raise ValueError('the cause')",
        "b": "import os; os.kill(os.getpid(), 9)",
        "c": "",
    }
    passed, report = check(scripts, list(scripts))
    assert not passed
    assert all(text in report for text in ("| a | **failed** |", "| b | **crashed** |", "| c | passed |"))
    assert "ValueError: the cause" in report
    assert "chatter" not in report
    assert "chatter" in (tmp_path / "a.log").read_text()


def test_a_timeout_ends_the_parts_children_too(check, tmp_path):
    lock = str(tmp_path / "lock")
    holds = f"import fcntl, os, time; fcntl.flock(it := open({lock!r}, 'w'), fcntl.LOCK_EX); os.fork(); time.sleep(90)"
    passed, report = check({"slow": holds, "next": ""}, ["slow", "next"], seconds=2)
    assert not passed
    assert "| slow | **timed out** |" in report
    assert "| next | not run |" not in report
    FileLock(lock).acquire(timeout=30)


def test_parts_run_apart_share_a_report_until_the_code_changes(check):
    scripts = {"a": "", "b": "1 / 0"}
    assert "| a | not run |" in check(scripts, ["b"])[1]
    passed, report = check(scripts, ["a"])
    assert passed
    assert "| a | passed |" in report
    assert "| b | **failed** |" in report
    assert "| a | not run |" in check(scripts, ["b"], code="second")[1]


def test_the_digest_follows_sources_and_not_bytecode(load, tmp_path):
    digest, source = partial(load("gpu_check").code_digest, tmp_path), tmp_path / "csrc" / "split.cu"
    (tmp_path / "csrc" / "__pycache__").mkdir(parents=True)
    source.write_text("a")
    first = digest()
    (tmp_path / "csrc" / "__pycache__" / "it.pyc").write_text("b")
    assert digest() == first
    source.write_text("b")
    assert digest() != first


def test_a_missing_package_leaves_a_module_out_and_a_fallback_is_no_pass(parts, tmp_path):
    files = {
        "test_lacks.py": "import a_missing_package",
        "folder/conftest.py": "import another_missing_package",
        "folder/test_below.py": "def test_it(): pass",
        "test_broken.py": "import torchdag.a_missing_module",
        "test_runs.py": "def test_right(): pass\ndef test_wrong(): assert 1 == 2",
    }
    (tmp_path / "folder").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    run = parts.Run("cpu", 600, tmp_path / "tests.log")
    result = parts.run_pytest(run, tmp_path, f"--rootdir={tmp_path}", TORCHDAG_EXTENSION="0")
    assert (result.status, result.summary) == ("failed", "2 left out, 2 failed, 1 passed")
    assert result.left_out == [
        "test_lacks.py (No module named 'a_missing_package')",
        "folder (No module named 'another_missing_package')",
    ]
    assert result.lines == [
        "Our library for cpu is not loaded, so torch's kernels stand in.",
        "test_broken.py: ModuleNotFoundError: No module named 'torchdag.a_missing_module'",
        "test_runs.py::test_wrong: assert 1 == 2",
    ]


@pytest.mark.parametrize(
    ("outcomes", "says", "status"),
    [
        (["passed"], "ERROR SUMMARY: 0 errors", "passed"),
        (["passed", "left out"], "ERROR SUMMARY: 0 errors", "passed"),
        (["passed", "fell back"], "ERROR SUMMARY: 0 errors", "failed"),
        (["skipped"], "ERROR SUMMARY: 0 errors", "failed"),
        (["passed"], "ERROR SUMMARY: 2 errors", "failed"),
        (["passed"], "COMPUTE-SANITIZER", "failed"),
        (["failed"], "Error: Device not supported", "skipped"),
    ],
)
def test_a_status_of_zero_is_not_yet_a_pass(parts, tmp_path, monkeypatch, outcomes, says, status):
    records = "".join(f"""echo '["{it}", "test", ""]' >> "{tmp_path}/it.jsonl"\n""" for it in outcomes)
    (program := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{records}echo '========= {says}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert parts.sanitizer(parts.Run("cuda", 600, tmp_path / "it.log")).status == status


def test_figures_stand_beside_their_targets_and_only_our_failures_count(load, monkeypatch, tmp_path):
    speed, path = load("gpu_speed"), tmp_path / "tables.md"
    lenet = {"torchdag": 1e-3, "cuda_graph": 1e-3, "eager": 2e-3, "channels_last": 0.949e-3, "graphed eager": 1e-3}
    measured = [speed.Outcome({"cuda_graph": 1e-4, "eager": 6e-4}), speed.Outcome(lenet)]
    failed = speed.Outcome(notes=["stopped."], failed=True)

    def run(*outcomes):
        waiting = iter(outcomes)
        monkeypatch.setattr(speed, "apart", lambda work, seconds: next(waiting))
        return speed.run(["mlp-small", "lenet"], torch.device("cpu"), 600, path)

    assert run(*measured, failed, failed)
    assert {
        "| mlp-small | cuda_graph | eager | 6.00 | 5 | met |",
        "| lenet | torchdag | eager or channels_last | 0.94 | 0.95 | **missed** |",
        "| lenet | cuda_graph | graphed eager or graphed channels_last |  | 0.95 | not measured |",
        "- lenet with torch.compile: stopped.",
    } <= set(path.read_text().splitlines())
    assert not run(failed, measured[1], failed, failed)

    path.unlink()
    with pytest.raises(StopIteration):  # as if it were killed in its second job
        run(measured[0])
    assert "| 6.00 | 5 | met |" in path.read_text()
