"""The names of pycaffe's that are not here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from torchdag.errors import Error, suggest

_PARALLEL = "To train on several GPUs, use torchdag.Solver or the torchdag command."
_HOOKS = "Run the net in parts, with start and end."
_REMEDIES = {
    "caffe": {
        "Detector": "Crop the windows yourself, and pass them to forward_all.",
        "detector": "Crop the windows yourself, and pass them to forward_all.",
        "coord_map": "Give the Crop layer its offset.",
        "draw": "Use the command torchdag draw.",
        "_caffe": "Take its names from caffe itself.",
        "pycaffe": "Take its names from caffe itself.",
        **dict.fromkeys(("NCCL", "has_nccl", "set_multiprocess"), _PARALLEL),
        **dict.fromkeys(("solver_count", "set_solver_count", "solver_rank", "set_solver_rank"), _PARALLEL),
    },
    "Net": {
        **dict.fromkeys(("before_forward", "after_forward", "before_backward", "after_backward"), _HOOKS),
        **dict.fromkeys(("_top_ids", "_bottom_ids"), "Use top_names and bottom_names."),
        **dict.fromkeys(("_inputs", "_outputs", "_blob_loss_weights", "_set_input_arrays"), "Leave out the first _."),
        "_batch": "Use forward_all.",
    },
}


class NoAttribute(Error, AttributeError):
    pass


def refuse(owner: str, name: str, known: Iterable[str]) -> NoReturn:
    if remedy := _REMEDIES.get(owner, {}).get(name):
        raise NoAttribute(f"pycaffe has {owner}.{name}, but torchdag.caffe does not. {remedy}")
    raise NoAttribute(f'{owner} has no attribute "{name}".{suggest(name, known)}')
