"""LMDB and LevelDB, opened so that nothing in their folders is written or locked."""

from __future__ import annotations

import functools
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torchdag.errors import FileError
from torchdag.optional import need


@dataclass
class Database:
    """A database's records in the order of their keys, round and round."""

    path: str
    keys: Callable[[], Iterator[bytes]]
    get: Callable[[bytes], bytes]
    count: int | None = None  # a LevelDB's shows when its end is reached
    has_changed: Callable[[], bool] = lambda: False  # a LevelDB is read from a stand-in, which cannot
    _rest: Iterator[bytes] | None = field(default=None, init=False)
    _index: int = field(default=0, init=False)  # of the next key in `_rest`

    def values_of(self, keys: Sequence[bytes]) -> list[bytes]:
        values = list(map(self.get, keys))
        self._require_unchanged()
        return values

    def _require_unchanged(self) -> None:
        """We hold no lock, so a writer may reuse the pages that we read."""
        if self.has_changed():
            raise FileError(f"{self.path} was written while a net read it. Finish writing, then use a new scope.")

    def keys_at(self, positions: range) -> list[bytes]:
        self._require_unchanged()
        found: list[bytes] = []
        while missing := len(positions) - len(found):
            if self.count == 0:
                raise FileError(f"{self.path} holds no records. Make the database again.")
            index = positions[len(found)] % self.count if self.count else positions[len(found)]
            if self._rest is None or index < self._index:
                self._rest, self._index = self.keys(), 0
            rest, self._rest = self._rest, None  # after an error, nobody knows where it stands
            self._index += sum(1 for _ in islice(rest, index - self._index))
            keys = list(islice(rest, missing))
            self._index += len(keys)
            if len(keys) < missing:
                self.count = self._index
            self._rest = rest
            found += keys
        return found


@contextmanager
def open_lmdb(path: str) -> Iterator[Database]:
    if os.path.exists(os.path.join(path, "CURRENT")):
        raise FileError(f"{path} is a LevelDB, not an LMDB. Set backend: LEVELDB in data_param.")
    lmdb = need("lmdb", "data", f"Reading {path} as an LMDB")
    file = os.path.join(path, "data.mdb") if os.path.isdir(path) else path
    try:
        with _environment(lmdb, file) as environment:
            statistics = environment.stat()
            size, needed = os.path.getsize(file), (environment.info()["last_pgno"] + 1) * statistics["psize"]
            # LMDB does not write last pages that are free, so a short file may be whole.
            if size < needed and not _is_whole(file, size, os.path.getmtime(file), os.path.dirname(lmdb.__path__[0])):
                raise FileError(f"{file} is cut short: it has {size:,} of {needed:,} bytes. Copy or make it again.")
            with environment.begin() as reader:
                yield Database(
                    path,
                    lambda: reader.cursor().iternext(values=False),
                    reader.get,
                    statistics["entries"],
                    lambda: environment.info()["last_txnid"] != reader.id(),
                )
    except (lmdb.Error, OSError) as error:
        raise FileError(
            f"{path}: cannot be read as an LMDB: {error}. Check the path, and close the database if you have it open."
        ) from None


_READ_ALL = """
import sys
sys.path.insert(0, sys.argv[2])
import lmdb
with lmdb.open(sys.argv[1], subdir=False, readonly=True, lock=False).begin() as reader:
    for record in reader.cursor().iterprev():  # a cut takes the last records, as a rule
        pass
"""


@functools.lru_cache
def _is_whole(file: str, size: int, modified: float, packages: str) -> bool:
    """Whether every record can be read. Another process tries, since reading past a mapped file's end kills it."""
    if size % mmap.PAGESIZE:  # the rest of that page would read as zeros
        return False
    return subprocess.run([sys.executable, "-I", "-c", _READ_ALL, file, packages], capture_output=True).returncode == 0


# The lmdb package lets a process open a database only once, so readers share it and the last one closes it.
_environments: dict[tuple[int, int], tuple[Any, int]] = {}
_lock = threading.RLock()


@contextmanager
def _environment(lmdb: Any, file: str) -> Iterator[Any]:
    status = os.stat(file)
    identity = status.st_dev, status.st_ino
    with _lock:
        if identity not in _environments:
            _environments[identity] = lmdb.open(file, subdir=False, readonly=True, lock=False), 0
        environment, users = _environments[identity]
        _environments[identity] = environment, users + 1
    try:
        yield environment
    finally:
        with _lock:
            if users := _environments.pop(identity)[1] - 1:
                _environments[identity] = environment, users
            else:
                environment.close()


@contextmanager
def open_leveldb(path: str) -> Iterator[Database]:
    if os.path.exists(os.path.join(path, "data.mdb")):
        raise FileError(f"{path} is an LMDB, but the backend is LEVELDB, the default. Add backend: LMDB to data_param.")
    plyvel = need("plyvel", "leveldb", f"Reading {path} as a LevelDB")
    try:
        # LevelDB locks and rewrites any folder that it opens, but never changes a table. So it gets a stand-in.
        with ExitStack() as stack:
            stand_in = tempfile.mkdtemp(prefix="torchdag-")  # a forked child's exit would remove a TemporaryDirectory
            stack.callback(shutil.rmtree, stand_in, ignore_errors=True)
            for name in os.listdir(path):
                if name.endswith((".ldb", ".sst")):
                    os.symlink(os.path.join(path, name), os.path.join(stand_in, name))
                elif name.endswith(".log") or name.startswith(("CURRENT", "MANIFEST")):
                    shutil.copyfile(os.path.join(path, name), os.path.join(stand_in, name))
            with closing(plyvel.DB(stand_in, paranoid_checks=True, max_open_files=100)) as reader:
                yield Database(path, lambda: reader.iterator(include_value=False, verify_checksums=True), reader.get)
    except (plyvel.Error, OSError) as error:
        raise FileError(f"{path}: cannot be read as a LevelDB: {error}. Check the path, or make it again.") from None
