"""A scope's inside as plain data, for pickle and deepcopy. This is a stored format: later versions must read it."""

from __future__ import annotations

from typing import Any

import torch

from torchdag.blobs import ParamBlob, ParamBlock
from torchdag.dense import plain_tensors
from torchdag.errors import FileError
from torchdag.graph.parameters import Slot
from torchdag.layers.base import Cursor
from torchdag.runtime.params import seen_params
from torchdag.runtime.state import ScopeState, Shared

VERSION = 1


def pack(scope: ScopeState) -> dict[str, Any]:
    """What the scope itself holds, without its parent's part and without the blobs of its runs."""
    with scope.shared.lock, plain_tensors():
        # Each parameter is stored once, under its first slot. A slot that shares it names that one.
        owners = {blob.place: slot for slot, blob in seen_params(scope).items() if slot not in scope.params}
        blocks: dict[ParamBlock, dict[Slot, ParamBlob]] = {}
        shared = {}
        for slot, blob in scope.params.items():
            if owners.setdefault(blob.place, slot) == slot:
                blocks.setdefault(blob.block, {})[slot] = blob
            else:
                shared[slot] = owners[blob.place], blob.shape
        random = scope.shared.random
        return {
            "version": VERSION,
            # A tensor stands for the device and the dtype, so that torch.load's map_location moves the scope.
            "like": torch.empty(0, device=scope.device, dtype=scope.dtype),
            "random": (*random.pickled_position(), random.is_seeded) if scope.parent is None else None,
            "blocks": [
                {
                    "is_statistics": block.wide,
                    # In float32, if a half type has a master.
                    "data": {slot: blob.exact_data().clone() for slot, blob in blobs.items()},
                    "diffs": {slot: blob.exact_diff().clone() for slot, blob in blobs.items() if _has_diff(blob)},
                }
                for block, blobs in blocks.items()
            ],
            "shared": shared,
            "frozen": dict(scope.frozen),
            "cursors": {key: cursor.calls for key, cursor in scope.cursors.items()},
        }


def _has_diff(blob: ParamBlob) -> bool:
    """After an update all diffs are zeros, which need not double the size."""
    return blob.block.diff is not None and not blob.block.diff.is_meta and bool(blob.exact_diff().any())


def unpack(packed: dict[str, Any], parent: ScopeState | None) -> ScopeState:
    check_version(packed, "scope")
    like = packed["like"]
    scope = ScopeState(like.device, like.dtype, Shared() if parent is None else parent.shared, parent)
    if parent is None:
        seed, key, is_seeded = packed["random"]
        scope.shared.random.position = seed, key
        scope.shared.random.is_seeded = is_seeded
    with plain_tensors():
        for stored in packed["blocks"]:
            tensors = list(stored["data"].values())
            shapes = [tuple(tensor.shape) for tensor in tensors]
            block = ParamBlock(shapes, tensors[0].device, scope.dtype, wide=stored["is_statistics"])
            for (slot, tensor), blob in zip(stored["data"].items(), block.blobs(), strict=True):
                scope.params[slot] = blob
                blob.load(tensor, exact=tensor.dtype != block.data.dtype)
                if slot in stored["diffs"]:
                    blob.load_diff(stored["diffs"][slot])
    seen = seen_params(scope)
    scope.params |= {slot: seen[owner].shaped(shape) for slot, (owner, shape) in packed["shared"].items()}
    scope.frozen = dict(packed["frozen"])
    for key, calls in packed["cursors"].items():
        scope.cursors.setdefault(key, Cursor()).calls = calls
    return scope


def check_version(packed: dict[str, Any], what: str) -> None:
    if packed["version"] > VERSION:
        raise FileError(f"This {what} was pickled by a newer torchdag. Upgrade, or load its weights from a file.")
