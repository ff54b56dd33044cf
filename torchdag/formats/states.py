"""Solver states (.solverstate and .solverstate.h5), to and from arrays."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from torchdag.errors import FileError
from torchdag.formats import schema
from torchdag.formats.blobs import decode_blob, encode_blob, require_room, stored_bytes
from torchdag.formats.files import FilePath, read_bytes, replacing
from torchdag.formats.hdf5 import create_hdf5, is_hdf5, open_hdf5
from torchdag.formats.mistakes import is_binary, known_mistake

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


def write_state(path: FilePath, state: SavedState) -> None:
    if os.fspath(path).endswith(".h5"):
        with create_hdf5(path) as file:
            file["iter"], file["current_step"] = np.array([[state.iteration], [state.current_step]], np.int32)
            file["learned_net"] = _c_string(os.fsencode(state.learned_net))
            file["progress"] = _c_string(state.progress)
            history = file.create_group("history")
            for index, array in enumerate(state.history):
                history[str(index)] = array
        return
    size = sum(stored_bytes(array) + 100 for array in state.history) + len(state.progress)
    require_room(path, size, "Set snapshot_format to HDF5.")
    message = schema.messages("weights.proto")["State"](
        iter=state.iteration,
        learned_net=os.fsencode(state.learned_net),
        current_step=state.current_step,
        history=map(encode_blob, state.history),
        progress=state.progress,
    )
    with replacing(path) as file:
        file.write(message.SerializeToString())


def _c_string(text: bytes) -> np.ndarray:
    return np.array(text, f"S{len(text) + 1}")


def read_state(path: FilePath) -> SavedState:
    if is_hdf5(read_bytes(path, 8)):
        return _read_hdf5(path)
    data = read_bytes(path)
    if problem := known_mistake(data):
        raise FileError(f"{path} {problem}")
    if not is_binary(data):
        raise FileError(f"{path} is text, such as a prototxt, not a solver state. Give the .solverstate file.")
    if not data.startswith(b"\x08"):  # a state starts with its iteration
        raise FileError(f"{path} {_WEIGHTS}")
    try:
        state = schema.messages("weights.proto")["State"].FromString(data)
    except DecodeError:
        raise FileError(f"{path} is cut short, damaged or not a solver state. Use an earlier snapshot.") from None
    history = [decode_blob(blob, f"{path}: history blob {index}") for index, blob in enumerate(state.history)]
    return SavedState(state.iter, os.fsdecode(state.learned_net), state.current_step, history, state.progress)


def _read_hdf5(path: FilePath) -> SavedState:
    with open_hdf5(path) as file:
        if "history" not in file:
            raise FileError(f"{path} {_WEIGHTS}")
        learned_net, progress = (bytes(file[name][()]) if name in file else b"" for name in ("learned_net", "progress"))
        iteration, current_step = (int(file[name][...].item()) for name in ("iter", "current_step"))
        history = [file["history"][str(index)][...] for index in range(len(file["history"]))]
        history = [array.astype(np.float64 if array.itemsize == 8 else np.float32) for array in history]
        return SavedState(iteration, os.fsdecode(learned_net), current_step, history, progress)
