"""Built-in layers that serve well-known Python layers, whose own modules need Python 2 or a compiler."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any

from torchdag.layers.base import Layer, require
from torchdag.layers.forks.proposal import Proposal


def _proposal(param_str: str, training: bool) -> Layer:
    """What `param_str` does not say has the default of py-faster-rcnn's configuration."""
    given = _settings(param_str)
    require(
        "feat_stride" in given and given.keys() <= {"feat_stride", "scales"},
        f"without its module, param_str must give feat_stride and at most scales, as in \"{{'feat_stride': 16, "
        f"'scales': [8, 16, 32]}}\", but it is {param_str!r}. For other settings, put a Proposal layer in its place.",
    )
    options = {"feat_stride": given["feat_stride"], "ratio": (0.5, 1, 2), "scale": given.get("scales", (8, 16, 32))}
    before, after = (12000, 2000) if training else (6000, 300)
    return Proposal(**options, pre_nms_topn=before, post_nms_topn=after)


def _settings(text: str) -> dict[str, Any]:
    """A YAML mapping of numbers and lists, which is almost a Python literal. Empty for any other text."""
    lines = text.replace("!!python/tuple", "").strip().removeprefix("{").removesuffix("}").splitlines()
    entries = ", ".join(line.rstrip(" ,") for line in lines if line.strip())
    try:
        settings = ast.literal_eval("{" + re.sub(r"\b(\w+) *:", r"'\1':", entries) + "}")
    except (SyntaxError, ValueError, TypeError):
        return {}
    return settings if isinstance(settings, dict) else {}


# By module and class. Each takes the layer's param_str, and whether the net is in the train phase.
STAND_INS: dict[tuple[str, str], Callable[[str, bool], Layer]] = {("rpn.proposal_layer", "ProposalLayer"): _proposal}
