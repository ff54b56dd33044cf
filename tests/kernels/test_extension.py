"""The loader, run on a one-line source folder so that each build takes seconds."""

import dataclasses
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from torchdag.cli import building, main
from torchdag.kernels import build, build_log, cache, extension, folders, load_extension, toolchain
from torchdag.kernels.build import cpu_recipe, cuda_recipe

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

    def program(self, name, version):
        """A compiler on no PATH, which can only print its version."""
        (path := self.folder / name).write_text(f"#!/bin/sh\necho '{version}'\n")
        path.chmod(0o755)
        return path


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


class FakeBuild:
    """Stands in for cpp_extension and the loader, which take seconds. A build runs the code given to `end_with`."""

    def __init__(self, folder):
        self.script, self.log, self.loaded = folder / "ending.py", folder / "builds", []
        self.log.touch()
        self.end_with("open('torchdag_cpu.so', 'w').write('a library')")

    def end_with(self, ending):
        self.script.write_text(f"import os, sys\nopen({str(self.log)!r}, 'a').write('.')\n{ending}")

    def count(self):
        return len(self.log.read_text())


@pytest.fixture
def fake(sandbox, monkeypatch):
    fake = FakeBuild(sandbox.folder)
    monkeypatch.setenv("CXX", str(sandbox.program("fake-g++", "g++ 12")))
    monkeypatch.setattr(build, "_BUILD_SCRIPT", f"exec(open({str(fake.script)!r}).read())")
    monkeypatch.setattr(torch.ops, "load_library", fake.loaded.append)
    monkeypatch.setattr(cache, "_load_in_another_process", lambda library: None)
    return fake


def load_afresh():
    """As the next process would."""
    extension._loaded.clear()
    return load_extension()


def warning_of_a_load():
    with pytest.warns(RuntimeWarning) as caught:
        assert not load_afresh()
    return str(caught[0].message)


@needs_compiler
def test_one_build_serves_every_thread_and_later_processes(sandbox, monkeypatch, capfd):
    # As in a virtual environment that is not activated.
    scripts = Path(sys.executable).parent
    monkeypatch.setenv("PATH", os.pathsep.join(entry for entry in os.get_exec_path() if Path(entry) != scripts))
    environment = dict(os.environ)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(load_extension, ["cpu"] * 4))
    assert dict(os.environ) == environment
    output = capfd.readouterr()
    before, after = output.err.splitlines()
    assert "building torchdag_cpu" in before and "minute" in before and str(sandbox.cache) in before
    assert after.startswith("torchdag: built torchdag_cpu in ") and output.out == ""

    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert sandbox.start().wait(120) == 0
    assert sandbox.compilations() == 1
    assert "torchdag" not in capfd.readouterr().err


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
    folder = folders.cache_folder(recipe := cpu_recipe(sandbox.sources))
    folder.mkdir(parents=True)
    truncated = cache._build_and_publish(recipe, folder, toolchain.find_toolchain(recipe))
    os.truncate(truncated, 2000)
    (folder / f"{folders.digest(b'intact, but no library')}.so").write_bytes(b"intact, but no library")
    assert load_extension()
    (library,) = sandbox.cached()
    assert library.stat().st_size > 2000


@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="quotes GNU's tools")
@pytest.mark.parametrize(
    "source, quoted",
    [
        ("#error out of tea", "tiny.cpp.*out of tea"),
        ('[[gnu::visibility("hidden")]] int tea(); int cup = tea();', "undefined .*tea"),
        ("extern int tea; int cup = tea;", "undefined symbol: tea"),
    ],
    ids=["compiler", "linker", "loader"],
)
def test_an_error_is_quoted_and_remembered(sandbox, source, quoted):
    (sandbox.sources / "tiny.cpp").write_text(source + "\n")
    for _ in range(2):
        assert re.search(quoted, message := warning_of_a_load())
    assert "not tried again" in message and "`torchdag build`" in message
    assert sandbox.compilations() == 1
    assert [path.suffix for path in sandbox.cached()] == [".txt"]


def test_a_failure_is_forgotten_when_something_changes(sandbox, fake, monkeypatch):
    fake.end_with("sys.exit('error: out of tea')")
    changes = [
        lambda: None,
        lambda: sandbox.program("fake-g++", "g++ 13"),
        lambda: monkeypatch.setenv("CXX", str(sandbox.program("other-g++", "g++ 13"))),
        lambda: monkeypatch.setenv("CPATH", str(sandbox.folder)),
        lambda: monkeypatch.setattr(torch, "__version__", "99.0"),
        lambda: (sandbox.sources / "tiny.cpp").write_text("// Changed."),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert "out of tea" in warning_of_a_load() and "out of tea" in warning_of_a_load()
        assert fake.count() == count


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "raise KeyboardInterrupt", "raise MemoryError"])
def test_a_build_that_was_cut_short_is_not_remembered(sandbox, fake, ending):
    fake.end_with(ending)
    warning_of_a_load()
    assert sandbox.cached() == []


@pytest.mark.parametrize(
    "output",
    [
        "c++: fatal error: Killed signal terminated program cc1plus\n",
        "collect2: fatal error: ld terminated with signal 9 [Getötet]\n",
        "cc1plus: out of memory allocating 65536 bytes after a total of 1048576 bytes\n",
        "virtual memory exhausted: Cannot allocate memory\n",
        "tiny.cpp:1:1: fatal error: error writing to /tmp/cc.s: No space left on device\n",
        "/usr/bin/ld: final link failed: Disk quota exceeded\n",
        "",
    ],
)
def test_a_compiler_that_was_killed_or_starved_may_succeed_later(output):
    log = "[1/2] c++ -c tiny.cpp\nFAILED: tiny.o\nc++ -c tiny.cpp\n{}ninja: build stopped: subcommand failed.\n"
    assert build_log.is_transient(log.format(output))
    assert not output or build_log.telling_lines(log.format(output)) == output.strip()
    assert not build_log.is_transient(log.format("tiny.cpp:1:2: error: out of tea\n"))


def test_the_linkers_own_line_is_kept():
    lines = ["/usr/bin/ld: cannot find -lc10: No such file or directory", "collect2: error: ld returned 1 exit status"]
    assert build_log.telling_lines("\n".join(["c++ tiny.o -lc10", *lines, "ninja: build stopped"])) == "\n".join(lines)


def test_a_library_that_this_process_cannot_load_is_built_once(fake, monkeypatch):
    def refuse(library):
        raise OSError("Could not load this library") from OSError("version `GLIBCXX_3.4.30' not found")

    with monkeypatch.context() as patch:
        patch.setattr(torch.ops, "load_library", refuse)
        assert "GLIBCXX" in warning_of_a_load() and "GLIBCXX" in warning_of_a_load()
    assert load_afresh()
    assert fake.count() == 1


def test_a_process_that_waits_says_so(sandbox, fake, monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    (folder := folders.cache_folder(cpu_recipe(sandbox.sources))).mkdir(parents=True)
    with ThreadPoolExecutor(1) as pool, FileLock(folder / "lock"):
        loading = pool.submit(load_extension)
        while not log.getvalue():
            assert not loading.done()
            time.sleep(0.05)
        assert "waiting for another process" in log.getvalue()
    assert loading.result()


def test_a_closed_stderr_does_not_stop_the_build(fake, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.close()
    assert load_extension()


def test_clang_gives_way_to_gcc_unless_it_was_asked_for(sandbox, fake, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(toolchain.ctypes, "CDLL", lambda path: object())  # A torch without clang's OpenMP.
    monkeypatch.setattr(toolchain, "_environment", lambda: {**os.environ, "PATH": str(sandbox.folder)})
    clang = sandbox.program("c++", "Debian clang version 14.0.6")
    monkeypatch.delenv("CXX")
    assert "g++ is needed" in warning_of_a_load()
    sandbox.program("g++", "g++ 12")
    monkeypatch.setenv("CXX", str(clang))
    assert "g++ is needed" in warning_of_a_load()
    assert fake.count() == 0

    monkeypatch.delenv("CXX")
    assert load_afresh()
    assert "with g++" in capsys.readouterr().err


@needs_compiler
def test_the_command_builds_against_a_torch_whose_path_has_a_space(sandbox, monkeypatch, capsys):
    (packages := sandbox.folder / "site packages").mkdir()
    (packages / "torch").symlink_to(Path(torch.__file__).parent)
    monkeypatch.syspath_prepend(packages)
    assert main(["build"]) == 0
    (library,) = sandbox.cached()
    assert capsys.readouterr().out == f"CPU: {library}\n"
    assert load_extension()
    assert (sandbox.compilations(), capsys.readouterr().err) == (1, "")


def test_the_command_gives_the_cause_and_retries(sandbox, fake, capsys):
    success = fake.script.read_text()
    fake.end_with("sys.exit('error: out of tea')")
    assert main(["build"]) == 1
    assert "out of tea" in capsys.readouterr().err
    fake.script.write_text(success)
    assert "out of tea" in warning_of_a_load()
    assert main(["build"]) == main(["build"]) == 0
    assert fake.count() == 2
    assert [path.suffix for path in sandbox.cached()] == [".so"]


@pytest.fixture
def environment(sandbox, monkeypatch):
    """The folder of a Python environment, for a user who has chosen no cache."""
    folder, get_path = sandbox.folder / "environment", sysconfig.get_path
    monkeypatch.delenv("TORCH_EXTENSIONS_DIR")
    monkeypatch.setattr(folders, "cache_root", lambda: sandbox.cache)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(folder) if name == "data" else get_path(name))
    return folder


def test_what_the_command_built_serves_a_user_with_no_cache(sandbox, fake, environment, monkeypatch, capsys):
    assert main(["build"]) == 0
    (library,) = environment.rglob("*.so")
    assert capsys.readouterr().out == f"CPU: {library}\n"
    shutil.rmtree(sandbox.cache)
    assert load_extension() and fake.loaded == [str(library)]
    assert not sandbox.cache.exists() and list(library.parent.iterdir()) == [library]

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(sandbox.cache))
    assert load_afresh() and fake.count() == 2


def test_the_command_makes_do_with_the_users_cache(sandbox, fake, environment, capsys):
    environment.write_text("a file in the folder's place")
    assert main(["build"]) == 0
    output = capsys.readouterr()
    assert str(sandbox.cache) in output.out and "other users will not find" in output.err


def test_the_command_builds_what_a_machine_with_that_gpu_looks_for(sandbox, monkeypatch, capsys):
    monkeypatch.setattr(building, "install_library", folders.cache_folder)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for version, cause in (None, "built without CUDA"), ("13.0", "sees no NVIDIA GPU"):
        monkeypatch.setattr(torch.version, "cuda", version)
        assert main(["build", "--cuda"]) == 1
        assert cause in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["build", "--cuda", "80"])
    assert main(["build", "--cuda", "8.0,12.0"]) == 0
    built = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert list(built) == ["CPU", "CUDA 8.0", "CUDA 12.0"]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (12, 0))
    assert built["CUDA 12.0"] == str(folders.cache_folder(cuda_recipe(sandbox.sources))) != built["CUDA 8.0"]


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
settings = [1.0], [0.0], rate, None, 0.0, 0.0, 0.0, False
torch.ops.torchdag.update("SGD", [data], [torch.ones(2)], [torch.zeros(2)], *settings, [])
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
        return folders.cache_folder(cpu_recipe(sandbox.sources))

    seen = [folder(), folders.cache_folder(dataclasses.replace(cpu_recipe(sandbox.sources), cxx_flags=("-O0",)))]
    assert folder() == seen[0]
    for change in [
        lambda: (sandbox.sources / "tiny.cpp").write_text("// Changed."),
        lambda: (sandbox.sources / "tiny.h").write_text("// New."),
        lambda: monkeypatch.setattr(torch, "__version__", "99.0"),
        lambda: monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX1024"),
        lambda: monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399"),
    ]:
        change()
        seen.append(folder())
    assert len(set(seen)) == len(seen)
