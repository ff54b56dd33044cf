"""Finds the compilers for a build, and refuses at once those that cannot succeed."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from torchdag.kernels.build import Recipe, cuda_toolkit
from torchdag.version import __version__

# The variables that choose the tools, or the headers and libraries that they see.
_SETTINGS = ("CXX", "CC", "PYTORCH_NVCC", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Toolchain:
    """The tools for one build. A build that failed is worth another try once their ``identity`` changes."""

    compiler: str
    environment: dict[str, str]
    identity: str


def find_toolchain(recipe: Recipe) -> Toolchain:
    """Raises RuntimeError if a compiler is missing or of the wrong kind."""
    environment = _environment()
    compiler = environment.get("CXX") or "c++"
    if "-fopenmp" in recipe.cxx_flags and _has_wrong_openmp(compiler, environment):
        if environment.get("CXX") or not shutil.which("g++", path=environment["PATH"]):
            raise RuntimeError(
                f'g++ is needed: "{compiler}" is clang, whose code cannot run on the GNU OpenMP threads of this torch. '
                "Install g++ and set CXX=g++."
            )
        compiler = environment["CXX"] = "g++"
    compilers = [compiler, _nvcc(environment)] if recipe.nvcc_flags else [compiler]
    facts = (
        [_describe(command, environment) for command in compilers],
        [environment.get(name) for name in _SETTINGS],
        (shutil.which("ninja", path=environment["PATH"]), torch.__file__, __version__),
    )
    return Toolchain(compiler, environment, repr(facts))


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    # pip puts ninja beside the interpreter, which is not on PATH unless the virtual environment is activated.
    tool_folders = [*os.get_exec_path(), str(Path(sys.executable).parent), sysconfig.get_path("scripts")]
    environment["PATH"] = os.pathsep.join(tool_folders)
    # The build must see the very torch that this process imported.
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    if "CUDA_HOME" not in environment and "CUDA_PATH" not in environment and (toolkit := cuda_toolkit()):
        environment["CUDA_HOME"] = str(toolkit)
    return environment


def _nvcc(environment: dict[str, str]) -> str:
    """The command that cpp_extension will run."""
    toolkit = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    return environment.get("PYTORCH_NVCC") or (shlex.quote(f"{toolkit}/bin/nvcc") if toolkit else "nvcc")


def _has_wrong_openmp(compiler: str, environment: dict[str, str]) -> bool:
    """Whether the compiler is clang and torch lacks the OpenMP runtime that clang's code calls.

    Linking that runtime too would start a second pool of threads, which ``torch.set_num_threads`` does not govern.
    """
    if sys.platform != "linux" or "clang version" not in _version(compiler, environment):
        return False
    return not hasattr(ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")), "__kmpc_fork_call")


def _describe(command: str, environment: dict[str, str]) -> tuple[str, int, str]:
    # A wrapper script hides a new version of the compiler behind it, and the version hides an edit to the script.
    program = Path(_words(command, environment)[0]).resolve()
    return str(program), program.stat().st_mtime_ns, _version(command, environment)


def _version(command: str, environment: dict[str, str]) -> str:
    arguments = [*_words(command, environment), "--version"]
    result = subprocess.run(arguments, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return result.stdout.decode(errors="replace")


def _words(command: str, environment: dict[str, str]) -> list[str]:
    """A command such as ``ccache g++``, with the full path of its program."""
    name, *arguments = shlex.split(command) or [command]
    if program := shutil.which(name, path=environment["PATH"]):
        return [program, *arguments]
    raise RuntimeError(f'there is no compiler "{name}"')
