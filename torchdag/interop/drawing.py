"""A net's picture, for the caller or for a file."""

from __future__ import annotations

import os
from typing import Any

from torchdag.dot import picture_of, render
from torchdag.errors import FileError, RunError
from torchdag.formats.files import FilePath, replacing
from torchdag.net import Net, graph_of

DIRECTIONS = ("TB", "LR", "BT", "RL")
_SOURCES, _IMAGES = ("dot", "gv"), ("svg", "png", "pdf", "jpg", "jpeg", "eps")


def draw(net: Net, path: FilePath | None = None, *, rankdir: str = "TB") -> Any:
    """The net as a `graphviz.Digraph`. With a `path` it is also saved, in the format that the suffix names."""
    if not isinstance(net, Net):
        raise RunError(f"draw takes a torchdag.Net, not a {type(net).__name__}. Load a file with Net.load first.")
    if rankdir not in DIRECTIONS:
        raise RunError(f"rankdir is one of {', '.join(DIRECTIONS)}, not {rankdir!r}.")
    picture = picture_of(graph_of(net), net.phase, rankdir)
    if path is not None:
        _save(picture, path)
    return picture


def _save(picture: Any, path: FilePath) -> None:
    format = os.path.splitext(path)[1][1:].lower()
    if format not in (*_IMAGES, *_SOURCES):
        raise FileError(f"{path}: the suffix picks the format. End the name in .{', .'.join((*_IMAGES, *_SOURCES))}.")
    with replacing(path) as file:
        file.write(picture.source.encode() if format in _SOURCES else render(picture, format))
