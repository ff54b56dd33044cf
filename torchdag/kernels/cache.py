"""Keeps built libraries on disk, safe against killed builds, concurrent builds and damaged files."""

from __future__ import annotations

import contextlib
import glob
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from torchdag.kernels.build import LastingFailure, Recipe, build
from torchdag.kernels.build_log import telling_lines
from torchdag.kernels.folders import cache_folder, digest, shared_folder
from torchdag.kernels.toolchain import Toolchain, find_toolchain

# Raises OSError for a library that cannot be loaded.
_Loader = Callable[[str], None]


def load_library(recipe: Recipe) -> None:
    """Loads the recipe's library into this process, building it first unless the cache has it."""
    _cached_or_built(recipe, torch.ops.load_library, retry=False)


def install_library(recipe: Recipe) -> Path:
    """Builds the library unless the cache has it, even if that failed before, and returns its path.

    If it can, it leaves a copy in the Python environment, because other users do not look in this one's cache.
    """
    library = _cached_or_built(recipe, _load_in_another_process, retry=True)
    shared = shared_folder(recipe)
    if shared is None or shared == library.parent:
        return library
    try:
        shared.mkdir(parents=True, exist_ok=True)
        with _scratch(shared) as directory:
            return _publish(Path(shutil.copy(library, directory)), shared)
    except OSError as error:
        _say(f"other users will not find the library ({error}). Set TORCH_EXTENSIONS_DIR to a folder that they share.")
        return library


def _cached_or_built(recipe: Recipe, load: _Loader, *, retry: bool) -> Path:
    if not recipe.sources:
        raise RuntimeError("its sources are missing from this installation")
    # A library that is there is only read, so the folders may be read-only, and the user need not have a home.
    if (shared := shared_folder(recipe)) and (library := _load_cached(shared, load)):
        return library
    folder = cache_folder(recipe)
    if library := _load_cached(folder, load):
        return library
    with _locked(folder):
        return _load_cached(folder, load) or _build_unless_it_failed(recipe, folder, load, retry=retry)


def _load_cached(folder: Path, load: _Loader) -> Path | None:
    for name in glob.glob("*.so", root_dir=folder):  # Path.glob raises if the folder is in another user's home.
        library = folder / name
        try:
            # A library is named by its digest, because loading a truncated one can crash the process.
            if digest(library.read_bytes()) == library.stem:
                load(str(library))
                return library
        except OSError:
            continue  # Just removed by another process, or linked against something that is gone.
    return None


def _load_in_another_process(library: str) -> None:
    """One process cannot hold the libraries for two kinds of GPU, which register the same kernels."""
    script = "import ctypes, sys, torch; ctypes.CDLL(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, library], capture_output=True, check=False)
    if result.returncode != 0:
        raise OSError(telling_lines(result.stderr.decode(errors="replace")))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    # The system releases this lock when its holder dies, unlike the one that cpp_extension takes.
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)  # Long enough for a holder that only finds a failure on record.
        except Timeout:
            _say(f"waiting for another process, which is building in {folder}")
            lock.acquire()
    except OSError as error:
        raise RuntimeError(f"{error}. Set TORCH_EXTENSIONS_DIR to a folder that can be written.") from error
    try:
        yield
    finally:
        lock.release()


def _build_unless_it_failed(recipe: Recipe, folder: Path, load: _Loader, *, retry: bool) -> Path:
    tools = find_toolchain(recipe)
    # The folder's name stands for the sources and torch, and the record's for the tools.
    record = folder / f"failed-{digest(tools.identity.encode())}.txt"
    if retry:
        record.unlink(missing_ok=True)
    if record.exists():
        raise RuntimeError(f"it failed before, so it was not tried again. Then, {record.read_text('utf-8')}")
    _remove_leftovers(folder)
    try:
        library = _build_and_publish(recipe, folder, tools)
        _load_new(library, load)
    except LastingFailure as failure:
        with contextlib.suppress(OSError), _scratch(folder) as directory:
            Path(directory, "cause").write_text(str(failure), "utf-8")
            Path(directory, "cause").replace(record)
        raise
    for outdated in folder.glob("failed-*.txt"):
        outdated.unlink()
    return library


def _load_new(library: Path, load: _Loader) -> None:
    try:
        load(str(library))
    except OSError as error:  # torch leaves the loader's own words in the cause.
        raise LastingFailure(f"the library was built but cannot be loaded: {error.__cause__ or error}") from error


def _remove_leftovers(folder: Path) -> None:
    for library in folder.glob("*.so"):
        library.unlink()
    for directory in folder.glob("build-*"):
        shutil.rmtree(directory, ignore_errors=True)


def _build_and_publish(recipe: Recipe, folder: Path, tools: Toolchain) -> Path:
    _say(f"building {recipe.name} with {tools.compiler} in {folder}. This happens once, and takes a minute or two.")
    start = time.monotonic()
    with _scratch(folder) as directory:
        library = _publish(build(recipe, Path(directory), tools.environment), folder)
    _say(f"built {recipe.name} in {time.monotonic() - start:.0f} s.")
    return library


def _scratch(folder: Path) -> tempfile.TemporaryDirectory[str]:
    # A fresh directory each time: the compilers of a killed build may still be writing to the last one.
    return tempfile.TemporaryDirectory(prefix="build-", dir=folder, ignore_cleanup_errors=True)


def _publish(library: Path, folder: Path) -> Path:
    return library.replace(folder / f"{digest(library.read_bytes())}.so")


def _say(message: str) -> None:
    if sys.stderr is not None:  # print would fall back to stdout
        with contextlib.suppress(OSError, ValueError):  # A closed stream must not cost the extension.
            print(f"torchdag: {message}", file=sys.stderr, flush=True)
