"""Solver states (.solverstate and .solverstate.h5), to and from arrays."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from torchdag.errors import FileError
from torchdag.formats.blobs import decode_blob, encode_blob, require_room, stored_bytes
from torchdag.formats.caffemodel import write_caffemodel
from torchdag.formats.files import FilePath, First, is_binary, read_checked, replacing
from torchdag.formats.hdf5 import create_hdf5, is_hdf5, open_hdf5, read_dataset
from torchdag.formats.hdf5_weights import write_hdf5_weights
from torchdag.formats.schema import binary_message
from torchdag.formats.stored import LayerWeights

ASIDE = ".old"  # ends the name of the folder that holds a snapshot while it is being replaced
_WEIGHTS = (
    "holds weights, as a caffemodel does, not a solver state. To resume, give the .solverstate file; "
    "to fine-tune, give this one as weights."
)


class SavedState(NamedTuple):
    iteration: int
    learned_net: str  # the path of the weights
    current_step: int
    history: Sequence[np.ndarray]
    progress: bytes  # ours alone: Caffe skips it


def write_state(path: FilePath, state: SavedState, layers: Sequence[LayerWeights], net_name: str) -> None:
    """Write the state and its weights. Wherever a kill stops this, no state lies beside other weights than its own.

    Both files are written before either is renamed. An old pair is set aside until the new one is in its place.
    """
    hdf5, model = os.fspath(path).endswith(".h5"), state.learned_net

    def set_old_pair_aside(new_weights: Path) -> None:
        has_weights = os.path.isfile(model)
        # A run that stops where it resumed writes the same weights again, so its old state stays right.
        if os.path.isfile(path) and not (has_weights and filecmp.cmp(new_weights, model, shallow=False)):
            shutil.rmtree(aside := _aside(path), ignore_errors=True)
            aside.mkdir()
            if has_weights:
                shutil.copy(model, aside)
            os.replace(os.path.realpath(path), aside / Path(path).name)

    def write_weights(new_state: Path) -> None:
        if hdf5:
            write_hdf5_weights(model, layers, set_old_pair_aside)
        else:
            write_caffemodel(model, net_name, layers, set_old_pair_aside)

    (_write_hdf5 if hdf5 else _write_binary)(path, state, write_weights)
    shutil.rmtree(_aside(path), ignore_errors=True)


def _aside(state: FilePath) -> Path:
    return Path(f"{os.path.realpath(state)}{ASIDE}")


def _write_hdf5(path: FilePath, state: SavedState, write_weights: First) -> None:
    with create_hdf5(path, write_weights) as file:
        file["iter"], file["current_step"] = np.array([[state.iteration], [state.current_step]], np.int32)
        file["learned_net"] = _c_string(os.fsencode(state.learned_net))
        file["progress"] = _c_string(state.progress)
        history = file.create_group("history")
        for index, array in enumerate(state.history):
            history[str(index)] = array


def _write_binary(path: FilePath, state: SavedState, write_weights: First) -> None:
    size = sum(stored_bytes(array) + 100 for array in state.history) + len(state.progress)
    require_room(path, size, "Set snapshot_format to HDF5.")
    message = binary_message("State")
    with replacing(path, write_weights) as file:
        # Messages laid end to end read as one, so only one blob's copy is in memory at a time.
        file.write(message(iter=state.iteration, learned_net=os.fsencode(state.learned_net)).SerializeToString())
        for array in state.history:
            file.write(message(history=[encode_blob(array)]).SerializeToString())
        file.write(message(current_step=state.current_step, progress=state.progress).SerializeToString())


def _c_string(text: bytes) -> np.ndarray:
    return np.array(text, f"S{len(text) + 1}")


def read_state(path: FilePath) -> SavedState:
    if is_hdf5(path):
        return _read_hdf5(path)
    data = read_checked(path)
    if not is_binary(data):
        raise FileError(f"{path} is text, such as a prototxt, not a solver state. Give the .solverstate file.")
    if not data.startswith(b"\x08"):  # a state starts with its iteration
        raise FileError(f"{path} {_WEIGHTS}")
    try:
        state = binary_message("State").FromString(data)
    except DecodeError:
        raise FileError(f"{path} is cut short, damaged or not a solver state. Use an earlier snapshot.") from None
    history = [decode_blob(blob, f"{path}: history blob {index}") for index, blob in enumerate(state.history)]
    return SavedState(state.iter, os.fsdecode(state.learned_net), state.current_step, history, state.progress)


def _text(file: Any, name: str) -> bytes:
    text = read_dataset(file[name]).item() if name in file else b""
    if not isinstance(text, bytes):
        raise ValueError(f'"{name}" is not text')
    return text


def _read_hdf5(path: FilePath) -> SavedState:
    with open_hdf5(path) as file:
        if "history" not in file:
            raise FileError(f"{path} {_WEIGHTS}")
        learned_net, progress = (_text(file, name) for name in ("learned_net", "progress"))
        iteration, current_step = (int(read_dataset(file[name]).item()) for name in ("iter", "current_step"))
        history = [read_dataset(file["history"][str(index)]) for index in range(len(file["history"]))]
        history = [array.astype(np.float64 if array.itemsize == 8 else np.float32) for array in history]
        return SavedState(iteration, os.fsdecode(learned_net), current_step, history, progress)
