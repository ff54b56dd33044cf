"""Weights as torch saves them (.pt, .pth): a state dict, alone or somewhere inside a checkpoint."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from torchdag import limits
from torchdag.dense import dense
from torchdag.errors import FileError, RunError
from torchdag.formats.files import SAFETENSORS, FilePath, FileSource, holding, read_bytes, reading, replacing

SUFFIXES = (".pt", ".pth")
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")  # what DataParallel and torch.compile put before each key
_SAVE_AGAIN = "If you trust it, load it with torch, and write torch.save(model.state_dict(), path)."

Rekey = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def is_checkpoint(path: FileSource) -> bool:
    """torch writes a zip archive, and before 1.6 wrote a row of pickles."""
    head = read_bytes(path, 16)  # a safetensors file starts with a length, which may look like a pickle's start
    return re.match(rb"PK\x03\x04|\x80[\x02-\x05]", head) is not None and not re.match(SAFETENSORS, head)


def write_checkpoint(path: FilePath, state: Mapping[str, Tensor]) -> None:
    with replacing(path) as file:
        try:
            torch.save({key: tensor.cpu() for key, tensor in state.items()}, file)
        except RuntimeError as error:  # how torch reports a write that failed
            if limits.is_out_of_memory(error):
                raise
            raise OSError(str(error.__context__ or error)) from error


def read_checkpoint(path: FileSource, keys: Collection[str], rekey: Rekey) -> dict[str, Tensor]:
    """The one state dict in the file that has any of a net's `keys`, once `rekey` has renamed its own."""
    with reading(path) as file:
        content = _load(path, file)
    if not isinstance(content, Mapping):
        raise FileError(f"{path} holds a {type(content).__name__}, not a state dict. Save model.state_dict() instead.")
    found = dict(_state_dicts(content, "checkpoint", set()))
    fitting = {place: fitted for place, state in found.items() if (fitted := _unwrapped(state, keys, rekey))}
    if len(fitting) > 1:
        raise FileError(
            f"{path} holds several state dicts for this net: {', '.join(fitting)}. Read it with "
            "checkpoint = torch.load(path), and give one of them to net.load_state_dict."
        )
    if not fitting:
        largest = max(found.values(), key=len, default={})
        has = f'keys such as "{next(iter(largest))}"' if largest else "no tensors under names"
        raise FileError(
            f'{path} has {has}, and none of the net\'s keys, such as "{next(iter(keys))}". If these are its weights, '
            "read them with torch.load, rename them as in net.state_dict(scope), and use net.load_state_dict."
        )
    (state,) = fitting.values()
    try:
        return {key: dense(f'"{key}"', value) if key in keys else value for key, value in state.items()}
    except RunError as error:
        raise FileError(f"{path}: {error}") from None


def _load(path: FileSource, file: BinaryIO) -> Any:
    try:
        with holding(path):
            if zipfile.is_zipfile(file) and _is_torchscript(file):
                raise FileError(f"{path} is a TorchScript program, not a state dict. {_SAVE_AGAIN}")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except FileError:
        raise
    except Exception as error:  # torch lets errors of many types through
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise FileError(
                f"{path} holds a pickled {named[1]}, as a whole model or its training settings would. Only tensors "
                f"are read, since other objects can run code. {_SAVE_AGAIN}"
            ) from None
        raise FileError(
            f"{path} is cut short or damaged, or is a zip archive or a pickle that torch.save did not write with its "
            "default protocol. Unpack it, or download or save it again."
        ) from error


def _is_torchscript(file: BinaryIO) -> bool:
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _state_dicts(content: Mapping[Any, Any], place: str, seen: set[int]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The named tensors in a mapping and in each one inside it, with the Python expression that leads to them."""
    seen.add(id(content))  # one state dict may be listed twice
    yield place, {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    for key, value in content.items():
        if isinstance(value, Mapping) and id(value) not in seen:
            yield from _state_dicts(value, f"{place}[{key!r}]", seen)


def _unwrapped(state: dict[str, Tensor], keys: Collection[str], rekey: Rekey) -> dict[str, Tensor] | None:
    """The state dict as it is or without a wrapper's prefix, whichever has more of the keys, if either has any."""
    bare = {_WRAPPERS.sub("", key): value for key, value in state.items()}
    best = max(rekey(state), rekey(bare), key=lambda it: sum(key in keys for key in it))
    return best if any(key in keys for key in best) else None
