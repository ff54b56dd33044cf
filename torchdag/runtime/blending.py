"""Copy or blend one scope's parameters into another's, a whole stretch of their flat buffers at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from torchdag.blobs import ParamBlob, ParamBlock, unrounded
from torchdag.dense import plain_tensors
from torchdag.errors import RunError
from torchdag.runtime.params import seen_params
from torchdag.runtime.state import ScopeState


class _Pair(NamedTuple):
    block: ParamBlock  # the target's, and where in it the stretch lies
    span: slice
    source: ParamBlock
    source_span: slice


class _Pairing(NamedTuple):
    versions: tuple[int, int]  # of the two scopes, when it was made
    pairs: list[_Pair]


# By target, then by source. Both keys are weak, so that dropping either scope frees its memory.
_pairings: WeakKeyDictionary[ScopeState, WeakKeyDictionary[ScopeState, _Pairing]] = WeakKeyDictionary()


def blend(target: ScopeState, source: ScopeState, tau: float) -> None:
    if not (isinstance(tau, Real) and 0 <= tau <= 1):
        raise RunError(f"tau is the source's share, a number from 0 to 1, not {tau!r}.")
    first, second = sorted((target.shared.lock, source.shared.lock), key=id)  # one order, or two threads could deadlock
    with first, second, plain_tensors():
        known = _pairings.setdefault(target, WeakKeyDictionary())
        versions = target.shared.version, source.shared.version
        if source not in known or known[source].versions != versions:
            known[source] = _Pairing(versions, _pair_stretches(target, source))
        target.shared.writes.note(pair.block.data[pair.span] for pair in known[source].pairs)
        for block, span, other, other_span in known[source].pairs:
            mine, theirs = block.data[span], other.data[other_span]
            block.touch()
            if tau == 1 or block.wide:
                mine.copy_(theirs)
                if block.master is not None:
                    block.master[span].copy_(mine)
            elif block.is_half:  # it would round a small share away
                master = block.make_master()[span]
                torch.lerp(unrounded(mine, master), theirs.to(master), float(tau), out=master)
                mine.copy_(master)
            else:
                mine.lerp_(theirs.to(mine), float(tau))


@dataclass
class _Stretch:
    target: ParamBlob  # the first parameter in it, on each side
    source: ParamBlob
    length: int

    def goes_on_with(self, target: ParamBlob, source: ParamBlob) -> bool:
        return target.offset - self.target.offset == source.offset - self.source.offset and all(
            blob.place == (first.block, first.block.aligned(first.offset + self.length))
            for first, blob in ((self.target, target), (self.source, source))
        )

    def pair(self) -> _Pair:
        mine, theirs = (slice(first.offset, first.offset + self.length) for first in (self.target, self.source))
        return _Pair(self.target.block, mine, self.source.block, theirs)


def _pair_stretches(target: ScopeState, source: ScopeState) -> list[_Pair]:
    stretches: dict[ParamBlock, list[_Stretch]] = {}
    for mine, theirs in sorted(_pair_blobs(target, source), key=lambda pair: pair[0].offset):
        found, size = stretches.setdefault(mine.block, []), math.prod(mine.shape)
        if found and found[-1].goes_on_with(mine, theirs):
            found[-1].length = mine.offset + size - found[-1].target.offset
        else:
            found.append(_Stretch(mine, theirs, size))
    return [stretch.pair() for found in stretches.values() for stretch in found]


def _pair_blobs(target: ScopeState, source: ScopeState) -> list[tuple[ParamBlob, ParamBlob]]:
    """Each of the target's parameters, once, with the source's of the same name."""
    wanted, offered = seen_params(target), seen_params(source)
    if offered and not wanted:
        raise RunError("This scope has no parameters to copy into. Make it with source.copy(), or call net.init first.")
    pairs: dict[tuple[ParamBlock, int], tuple[ParamBlob, ParamBlob]] = {}
    for (layer, index), mine in wanted.items():
        if (theirs := offered.get((layer, index))) is None or theirs.shape != mine.shape:
            has = "lacks it" if theirs is None else f"has it in the shape {theirs.shape}"
            raise RunError(
                f'This scope has parameter {index} of layer "{layer}" in the shape {mine.shape}, but the source {has}. '
                "To copy the layers of one net, use net.load_state_dict(scope, net.state_dict(source))."
            )
        if math.prod(mine.shape) and pairs.setdefault(mine.place, (mine, theirs))[1].place != theirs.place:
            raise RunError(
                f'Layer "{layer}" shares parameter {index} with another layer in this scope, but not in the source. '
                "Fill both scopes from nets that share alike."
            )
    return [(mine, theirs) for mine, theirs in pairs.values() if mine.place != theirs.place]
