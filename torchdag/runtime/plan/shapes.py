"""From the tensors of one run to the family of shapes that it belongs to."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from torchdag.runtime.refs import Ref
from torchdag.runtime.results import Kept, Result
from torchdag.runtime.trace.ir import Saved, View, map_views
from torchdag.runtime.trace.sizes import Number, assumptions, symbol
from torchdag.runtime.trace.views import contiguous_strides

MANY_FEEDS, MOST_OPEN_SIZES = 128, 8


class Passed(NamedTuple):
    """What a run is passed, as views that have a symbol for each size, and a device in the place of a buffer."""

    feeds: dict[str, View]
    carried: dict[Ref, View | Saved]
    earlier: Kept | None
    sizes: tuple[int, ...]  # this run's values of the symbols; the earlier run's come first

    def family(self) -> Hashable:
        """All but the sizes."""
        carried = [replace(it, layout=None) if isinstance(it, Saved) else it for it in self.carried.values()]
        return *self.feeds.items(), *self.carried, *carried, self.earlier


def describe(feeds: Mapping[str, Tensor], carried: Mapping[Ref, Any], earlier: Result | None) -> Passed:
    sizes = [] if earlier is None else list(earlier.sizes.given)

    def symbols(shape: tuple[int, ...]) -> tuple[Number, ...]:
        sizes.extend(shape)
        return _symbols(len(sizes) - len(shape), len(shape))

    def as_symbols(tensor: Tensor) -> View:
        if not tensor.is_contiguous():
            return exactly(tensor)
        shape = symbols(tensor.shape)
        return View(tensor.device, tensor.dtype, 0, shape, _strides(shape))

    def carry(value: Tensor | Saved) -> Any:
        if isinstance(value, Tensor):
            return as_symbols(value)
        if value.layout is not None:  # a loop's, whose tensors' sizes are tied to each other in many ways
            return Saved(
                map_views(exactly, value.tensors, Tensor), (*value.bottom_shapes,), (*value.top_shapes,), value.layout
            )
        bottoms, tops = tuple(map(symbols, value.bottom_shapes)), tuple(map(symbols, value.top_shapes))
        return Saved(map_views(as_symbols, value.tensors, Tensor), bottoms, tops, is_ticket=value.is_ticket)

    fed = {name: as_symbols(tensor) for name, tensor in feeds.items()}
    values = {ref: carry(value) for ref, value in carried.items()}
    return Passed(fed, values, None if earlier is None else earlier.kept, tuple(sizes))


def tie_sizes_of_many_feeds(passed: Passed) -> None:
    """Give the equal sizes among very many feeds one symbol, and leave only a few symbols open.

    A Concat would else place its nth feed at a sum of n symbols, which makes planning quadratic.
    """
    if len(passed.feeds) <= MANY_FEEDS:
        return
    known = assumptions()
    kinds: list[Number] = []
    for view in passed.feeds.values():
        for size in view.shape:
            if any(known.equal(size, kind) for kind in kinds):
                continue
            if len(kinds) < MOST_OPEN_SIZES:
                kinds.append(size)
            else:
                known.fixed(size)


@lru_cache(maxsize=256)
def _symbols(first: int, count: int) -> tuple[Number, ...]:
    return tuple(map(symbol, range(first, first + count)))


_strides = lru_cache(maxsize=256)(contiguous_strides)


def exactly(tensor: Tensor) -> View:
    return View(tensor.device, tensor.dtype, 0, tuple(tensor.shape), tensor.stride())
