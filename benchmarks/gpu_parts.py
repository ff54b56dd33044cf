"""The parts of `make gpu-check`: what each one runs, and how its result is read."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_LINES = 8


@dataclass
class Result:
    status: str  # "passed", "skipped", "failed", "crashed" or "timed out"
    summary: str = ""
    lines: list[str] = field(default_factory=list)  # those that tell what went wrong
    left_out: list[str] = field(default_factory=list)
    tables: str = ""
    seconds: float = 0

    def fail(self, lines: Sequence[str]) -> None:
        self.status = "failed" if self.status == "passed" else self.status
        self.lines = [*lines, *self.lines]


@dataclass(frozen=True)
class Run:
    """One part's turn. Its files are the log, and others of that name with another suffix."""

    device: str
    seconds: float
    log: Path

    def execute(self, *command: str | Path, **variables: str) -> Result:
        path = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | variables
        with self.log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            code = process.wait(self.seconds)
        except subprocess.TimeoutExpired:
            return Result("timed out", lines=self.lines()[-3:])
        finally:
            with suppress(ProcessLookupError):  # with its workers and compilers, which would slow the next part
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if code == 0:
            return Result("passed")
        errors = self.lines(r"(Error|error|Exception)( ?: |$)|^Fatal") or self.lines()
        return Result("crashed" if code < 0 else "failed", f"status {code}", errors[-MOST_LINES:])

    def lines(self, pattern: str = r"\S") -> list[str]:
        return [line for line in self.log.read_text("utf-8", "replace").splitlines() if re.search(pattern, line)]


def run_pytest(run: Run, *selection: str | Path, under: Sequence[str] = (), **variables: str) -> Result:
    (outcomes := run.log.with_suffix(".jsonl")).write_text("")
    workers = ["-p", "xdist", "--numprocesses=auto", "--maxprocesses=8"]
    options = ["-p", "gpu_outcomes", f"--outcomes={outcomes}", f"--kernels-for={run.device}", "-p", "no:cacheprovider"]
    options += ["--verbose", "--tb=short", "--continue-on-collection-errors"]
    options += workers if run.device == "cuda" and find_spec("xdist") else []
    variables |= {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # whatever else is installed stays out
    result = run.execute(*under, sys.executable, "-m", "pytest", *options, *selection, **variables)

    records: dict[tuple[str, str], str] = {}
    for line in outcomes.read_text("utf-8").split("\n")[:-1]:  # a kill may have cut the last one short
        outcome, name, reason = json.loads(line)
        records.setdefault((outcome, name), reason)

    def having(wanted: str) -> dict[str, str]:
        return {name: reason for (outcome, name), reason in records.items() if outcome == wanted}

    counts = Counter(outcome for outcome, _ in records if outcome != "fell back")
    result.summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or result.summary
    files: dict[str, set[str]] = defaultdict(set)
    for name, reason in having("left out").items():
        files[reason].add(name.partition("::")[0].removeprefix("tests/"))
    result.left_out = [f"{', '.join(sorted(names))} ({reason})" for reason, names in sorted(files.items())]
    if failures := having("failed"):
        result.lines = result.lines if result.status != "failed" else []
        by_reason = {reason: name for name, reason in reversed(failures.items())}  # one fault fails many tests
        result.fail([f"{name}: {reason}" for name, reason in failures.items() if by_reason[reason] == name])
    elif not having("passed"):
        result.fail(["No test ran."])
    if fallbacks := having("fell back"):
        result.fail([*fallbacks.values()])
    return result


def build(run: Run) -> Result:
    result = run.execute(sys.executable, "benchmarks/gpu_build.py", "--device", run.device)
    result.summary = " ".join(run.lines("^(Loaded|Registered) ")) or result.summary
    return result


def conformance(run: Run) -> Result:
    selection = ("-m", "gpu") if run.device == "cuda" else ("-k", "cpu and optimised and core/")
    return run_pytest(run, "tests/conformance", *selection)


def tests(run: Run) -> Result:
    if run.device == "cuda":
        return run_pytest(run, "tests", "-m", "gpu", "--ignore=tests/conformance")
    return run_pytest(run, "tests/kernels/test_split_backward.py", "tests/kernels/test_uniform.py", "-k", "cpu")


def sanitizer(run: Run) -> Result:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")
    if run.device != "cuda" or not program:
        return Result("skipped", "it needs CUDA and compute-sanitizer")
    # torch checks the status of its own calls, some of which fail on purpose.
    memcheck = program, "--tool=memcheck", "--target-processes=all", "--report-api-errors=no", "--padding=32"
    # Torch's allocator cuts tensors from large blocks, within which an overrun goes unseen. But graphs need it.
    selection = "tests/kernels", "-m", "gpu", "-k", "not graph"
    result = run_pytest(run, *selection, under=memcheck, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    if run.lines("^=+ .*Device not supported"):
        return Result("skipped", "compute-sanitizer does not support this device")
    if faults := run.lines(r"^=+ +(Invalid |Misaligned |at |ERROR SUMMARY: [1-9])"):
        result.fail(faults)
    elif result.status == "passed" and not run.lines("ERROR SUMMARY: 0 errors"):
        result.fail(["compute-sanitizer gave no verdict."])
    return result


def benchmarks(run: Run) -> Result:
    (tables := run.log.with_suffix(".md")).write_text("")
    seconds = run.seconds - 15  # it has to start, and to stop of its own accord
    only = [] if run.device == "cuda" else ["--only", "mlp-small", "peephole", "scan-exponential", "split-2", "lenet"]
    script = "benchmarks/gpu_speed.py", tables, f"--device={run.device}", f"--seconds={seconds}", *only
    result = run.execute(sys.executable, *script)
    result.tables = tables.read_text("utf-8")
    return result


@dataclass(frozen=True)
class Part:
    check: Callable[[Run], Result]
    share: float  # of the time

    def run(self, run: Run) -> Result:
        start = time.monotonic()
        try:
            result = self.check(run)
        except OSError as error:  # such as a program that cannot be started
            result = Result("failed", lines=[str(error)])
        result.seconds = time.monotonic() - start
        return result


PARTS = {
    "build": Part(build, 15),
    "conformance": Part(conformance, 7),
    "tests": Part(tests, 12),
    "sanitizer": Part(sanitizer, 7),
    "benchmarks": Part(benchmarks, 16),
}
