"""The loader, run on a one-line source folder so that each build takes seconds."""

import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from torchdag.kernels import cache, extension, load_extension
from torchdag.kernels.build import cpu_recipe

needs_compiler = pytest.mark.skipif(shutil.which("c++") is None, reason="needs a compiler")

LOAD = """
import pathlib, sys
from torchdag.kernels import extension
extension.SOURCE_FOLDER = pathlib.Path(sys.argv[1])
sys.exit(0 if extension.load_extension() else 1)
"""

# Logs each compilation, and stalls while there is a file that tells it to.
COMPILER = """#!/bin/sh
case " $* " in *" -c "*)
    echo compiled >> "{folder}/compilations"
    if [ -e "{folder}/stall" ]; then sleep 120; fi
esac
exec c++ "$@"
"""


class Sandbox:
    """A source folder, a cache and a compiler of a test's own."""

    def __init__(self, folder):
        self.folder, self.sources, self.cache = folder, folder / "tiny sources", folder / "cache"
        self.sources.mkdir()
        (self.sources / "tiny.cpp").write_text("int tiny() { return 1; }\n")
        self.compiler = folder / "logging-g++"
        self.compiler.write_text(COMPILER.format(folder=folder))
        self.compiler.chmod(0o755)
        self.processes = []

    def start(self, script=LOAD):
        command = [sys.executable, "-c", script, str(self.sources)]
        self.processes.append(subprocess.Popen(command, start_new_session=True))
        return self.processes[-1]

    def compilations(self):
        log = self.folder / "compilations"
        return len(log.read_text().split()) if log.exists() else 0

    def cached(self):
        return [path for path in self.cache.glob("*/*") if path.name != "lock"]


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(sandbox.cache))
    monkeypatch.setenv("CXX", str(sandbox.compiler))
    monkeypatch.setenv("PYTHONPATH", str(Path(extension.__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.delenv("TORCHDAG_EXTENSION", raising=False)
    monkeypatch.setattr(extension, "SOURCE_FOLDER", sandbox.sources)
    monkeypatch.setattr(extension, "_loaded", {})
    yield sandbox
    for process in sandbox.processes:
        if process.poll() is None:
            kill(process)


@needs_compiler
def test_one_build_serves_every_thread_and_later_processes(sandbox, monkeypatch):
    # As in a virtual environment that is not activated.
    scripts = Path(sys.executable).parent
    monkeypatch.setenv("PATH", os.pathsep.join(entry for entry in os.get_exec_path() if Path(entry) != scripts))
    environment = dict(os.environ)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(load_extension, ["cpu"] * 4))
    assert dict(os.environ) == environment

    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert sandbox.start().wait(120) == 0
    assert sandbox.compilations() == 1


@needs_compiler
def test_two_processes_may_build_at_once(sandbox):
    processes = [sandbox.start(), sandbox.start()]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert sandbox.compilations() == 1


@needs_compiler
def test_a_killed_build_does_not_hang_the_next(sandbox):
    (sandbox.folder / "stall").touch()
    process = sandbox.start()
    while sandbox.compilations() == 0:
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGKILL)  # Its compiler lives on, as it would after a notebook's kernel is killed.
    process.wait()
    try:
        (sandbox.folder / "stall").unlink()
        assert sandbox.start().wait(100) == 0
    finally:
        os.killpg(process.pid, signal.SIGTERM)
    assert [path.suffix for path in sandbox.cached()] == [".so"]


@needs_compiler
def test_a_damaged_library_is_rebuilt(sandbox):
    folder = cache.cache_folder(cpu_recipe(sandbox.sources))
    folder.mkdir(parents=True)
    truncated = cache._build_and_publish(cpu_recipe(sandbox.sources), folder)
    os.truncate(truncated, 2000)
    (folder / f"{cache._digest(b'intact, but no library')}.so").write_bytes(b"intact, but no library")
    assert load_extension()
    (library,) = sandbox.cached()
    assert library.stat().st_size > 2000


@needs_compiler
def test_a_compile_error_is_quoted_and_nothing_is_published(sandbox):
    (sandbox.sources / "tiny.cpp").write_text("#error out of tea\n")
    with pytest.warns(RuntimeWarning, match="tiny.cpp.*out of tea"):
        assert not load_extension()
    assert sandbox.cached() == []


def test_without_a_compiler_there_is_one_warning_and_the_ops_work(sandbox, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    script = """
import warnings, torch
from torchdag import kernels
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert not kernels.load_extension() and not kernels.load_extension("cuda")
(message,) = [str(warning.message) for warning in caught]
assert "slower" in message and "install a C++ compiler" in message and "no-such-compiler" in message
assert kernels.sum_diffs([torch.ones(2)] * 3).tolist() == [3, 3]
assert kernels.indices(torch.ones(2), 2).tolist() == [1, 1]
assert kernels.uniform(torch.tensor([1]), 0, (9,)).max() < 1
data, rate = torch.ones(2), torch.ones(1, dtype=torch.float64)
torch.ops.torchdag.update("SGD", [data], [torch.ones(2)], [torch.zeros(2)], [1.0], [0.0], rate, None, 0.0, 0.0, 0.0)
assert data.tolist() == [0, 0]
"""
    assert sandbox.start(script).wait(120) == 0


def test_an_unusable_cache_is_a_warning(sandbox):
    sandbox.cache.write_text("a file in the folder's place")
    with pytest.warns(RuntimeWarning, match="TORCH_EXTENSIONS_DIR"):
        assert not load_extension()


def test_a_failed_cuda_library_warns_once_and_leaves_the_cpu_one(sandbox, monkeypatch):
    monkeypatch.setattr(extension, "_loaded", {"cpu": True})
    with pytest.warns(RuntimeWarning, match="CUDA kernels") as caught:
        assert load_extension("cuda:0") and load_extension(torch.device("cuda"))
    assert len(caught) == 1


def test_it_can_be_turned_off_silently(sandbox, monkeypatch):
    monkeypatch.setenv("TORCHDAG_EXTENSION", "0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not load_extension()
    assert not sandbox.cache.exists()


def test_importing_builds_nothing(sandbox):
    script = "import sys, torchdag, torchdag.kernels; assert 'torch.utils.cpp_extension' not in sys.modules"
    assert sandbox.start(script).wait(120) == 0
    assert not sandbox.cache.exists()


def test_the_cache_is_keyed_on_what_the_library_depends_on(sandbox, monkeypatch):
    def folder():
        return cache.cache_folder(cpu_recipe(sandbox.sources))

    folders = [folder(), cache.cache_folder(dataclasses.replace(cpu_recipe(sandbox.sources), cxx_flags=("-O0",)))]
    assert folder() == folders[0]
    for change in [
        lambda: (sandbox.sources / "tiny.cpp").write_text("// Changed."),
        lambda: (sandbox.sources / "tiny.h").write_text("// New."),
        lambda: monkeypatch.setattr(torch, "__version__", "99.0"),
        lambda: monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX1024"),
        lambda: monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399"),
    ]:
        change()
        folders.append(folder())
    assert len(set(folders)) == len(folders)
