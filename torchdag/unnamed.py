"""The names of unnamed nets, and how what one of them stored finds the same net when it is built again.

Each unnamed Builder takes the next of `net1`, `net2`..., so that no two share parameters by accident. But the same
code then gives `net1/relu1` in one run of a notebook's cell and `net2/relu1` in the next.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

T = TypeVar("T")

_count = itertools.count(1)
_NUMBERED = re.compile(r"(?<![A-Za-z])net(\d{1,18})/")


def new_name() -> str:
    return f"net{next(_count)}"


def renumbered(
    stored: Mapping[str, T], wanted: Mapping[str, Hashable], size_of: Callable[[T], Hashable], *, strict: bool
) -> dict[str, T]:
    """What is stored, under the `wanted` names that differ only in the numbers of unnamed nets and have its size.

    Names that fit as they are stay so. Without `strict` it is enough that some do, as when a trunk gets a new head.
    """
    theirs = {name: size_of(value) for name, value in stored.items() if _is_numbered(name)}
    ours = {name: size for name, size in wanted.items() if _is_numbered(name)}
    common = theirs.keys() & ours.keys()
    if len(common) == min(len(theirs), len(ours)) or (common and not strict):
        return dict(stored)

    names: dict[str, str] = {}
    their_groups = _alike(theirs)
    for kind, new in _alike(ours).items():
        old = their_groups[kind]
        in_order = dict(zip(old, new, strict=False))
        by_age = dict(zip(sorted(old, key=_numbers), sorted(new, key=_numbers), strict=False))
        # Twins, such as two cells from one function, are told apart only by order. A wrong guess would swap them.
        if len(old) == len(new) and in_order == by_age:
            names |= in_order
    # A name that found no match stays only if it is not the net's, where it would now be a coincidence.
    return {names.get(name, name): value for name, value in stored.items() if name in names or name not in ours}


def _is_numbered(name: object) -> bool:
    return isinstance(name, str) and _NUMBERED.search(name) is not None


def _numbers(name: str) -> list[int]:
    return [int(number) for number in _NUMBERED.findall(name)]


def _alike(sizes: Mapping[str, Hashable]) -> dict[Hashable, list[str]]:
    """The names, in groups that differ only in their nets' numbers."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, size in sizes.items():
        groups[_NUMBERED.sub("net/", name), size].append(name)
    return groups
